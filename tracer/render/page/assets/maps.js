// Attention weights from a run with trained weights, by kind, layer and head.

const NUMBERED = 32; // with more keys than this, cells are too small for their numbers
let head = "mean";

function startMaps() {
  const kinds = [...new Set(data.maps.map((map) => map.kind))];
  offer(byId("map-kind"), kinds);
  byId("map-kind").addEventListener("change", drawHeads);
  byId("map-layer").addEventListener("change", drawHeads);
  drawHeads();
}

// Keep the choice if it is still on offer, and otherwise take the last.
function offer(select, values) {
  const kept = values.find((value) => String(value) === select.value);
  select.replaceChildren(...values.map((value) => new Option(value)));
  select.value = kept ?? values.at(-1);
}

function drawHeads() {
  const maps = data.maps.filter((map) => map.kind === byId("map-kind").value);
  offer(
    byId("map-layer"),
    maps.map((map) => map.layer),
  );
  const map = maps[byId("map-layer").selectedIndex];
  const grids = new Map(map.heads.map((number, index) => [`head ${number}`, map.weights[index]]));
  if (grids.size > 1) grids.set("mean", meanOf(map.weights));
  if (!grids.has(head)) head = [...grids.keys()].at(-1);
  const choice = ([name, grid]) => {
    const input = Object.assign(make("input"), {
      type: "radio",
      name: "head",
      value: name,
      checked: name === head,
    });
    input.addEventListener("change", () => drawMap(map, grids.get((head = name))));
    return make("label", "", input, thumbnail(grid), name);
  };
  byId("heads").replaceChildren(...[...grids].map(choice));
  drawMap(map, grids.get(head));
}

function meanOf(grids) {
  const mean = (query, key) =>
    grids.reduce((sum, grid) => sum + grid[query][key], 0) / grids.length;
  return grids[0].map((row, query) => row.map((_, key) => mean(query, key)));
}

function thumbnail(grid) {
  const canvas = Object.assign(make("canvas"), { width: grid[0].length, height: grid.length });
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(document.body).getPropertyValue("--heat");
  grid.forEach((row, query) =>
    row.forEach((weight, key) => {
      context.globalAlpha = weight;
      context.fillRect(key, query, 1, 1);
    }),
  );
  return canvas;
}

function drawMap({ queries, keys }, grid) {
  const numbered = keys.length <= NUMBERED;
  const cell = (query) => (weight, key) => {
    const element = make(
      "td",
      weight > 0.7 ? "hot" : "",
      numbered && weight >= 0.005 && (100 * weight).toFixed(0),
    );
    element.title = `${queries[query]} → ${keys[key]}: ${weight.toFixed(4)}`;
    element.style.setProperty("--share", `${100 * weight}%`);
    return element;
  };
  const top = make(
    "tr",
    "keys",
    make("th"),
    keys.map((key) => make("th", "", make("span", "", key))),
  );
  const body = grid.map((row, query) =>
    make("tr", "", make("th", "", queries[query]), row.map(cell(query))),
  );
  byId("map").replaceChildren(make("table", numbered ? "numbered" : "", top, body));
}
