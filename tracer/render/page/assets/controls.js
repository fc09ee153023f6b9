// The controls set `state`, and everything else is drawn from it.

const form = byId("controls");
const field = (name) => form.elements.namedItem(name);

function draw(refold) {
  const before = scene;
  const capped = data.ranges[data.decoderAxis]?.capped && state.mode === "infer";
  const first = capped && Number(evaluate(data.lengthAtStep, { ...chosenSizes(), step: 1n }));
  const most = capped ? data.ranges[data.decoderAxis].most - first + 1 : data.mostSteps;
  state.steps = Math.min(state.steps, most);
  state.step = Math.min(state.step, state.steps);
  const suited = data.scenes.filter(
    (s) => s.mode === state.mode && (!s.step || s.cached === state.cached),
  );
  scene = suited.findLast((s) => s.step <= state.step);
  sizes = sizesOf(scene);
  drawControls({ ...data.ranges, steps: { least: 1, most, capped } });
  drawDiagram();
  if (refold || scene !== before) drawTree();
  else updateTree();
  drawRun();
  drawCharts();
}

function drawControls(ranges) {
  for (const [name, { least, most, capped }] of Object.entries(ranges)) {
    const input = Object.assign(field(name), {
      min: least,
      max: most,
      disabled: data.fixed || least === most,
    });
    const limit = capped ? ", since max_len allows no more" : "";
    input.dataset.rule = `${name} must be a whole number from ${commas(least)} to ${commas(most)}${limit}`;
    if (input !== document.activeElement) input.value = state[name];
  }
  // Of someone else's module, only the steps that were traced can be shown.
  const stop = data.fixed ? data.scenes.indexOf(scene) + 1 : state.step;
  Object.assign(field("step"), {
    max: data.fixed ? data.scenes.length : state.steps,
    value: stop,
    ariaValueText: state.step,
  });
  byId("step-number").value = commas(state.step);
  field("cached").disabled = data.fixed;
  for (const name of ["steps", "step", "cached"]) field(name).parentElement.hidden = !scene.step;
  if (field("tgt_len")) field("tgt_len").parentElement.hidden = Boolean(scene.step);
  byId("predictions")
    ?.querySelectorAll("tr")
    .forEach((row, index) => {
      row.classList.toggle(
        "current",
        Boolean(scene.step) && data.start.mode === "infer" && index === state.step,
      );
    });
}

function read(input) {
  if (input.type === "checkbox") return input.checked;
  if (input.type === "radio") return input.value;
  return input.name === "step" && data.fixed
    ? data.scenes[input.value - 1].step
    : input.valueAsNumber;
}

document.addEventListener("input", ({ target }) => {
  if (target.form !== form) return;
  const { valid } = target.validity;
  byId("problem").textContent = valid
    ? ""
    : `${target.dataset.rule}. The page still shows ${commas(state[target.name])}.`;
  if (!valid) return;
  state[target.name] = read(target);
  if (target.name === "detail") toggled.clear();
  const refold = ["mode", "detail", "expand"].includes(target.name);
  draw(refold);
  if (refold) scrollToSelected();
});
form.addEventListener("submit", (event) => event.preventDefault());

for (const input of form.elements) {
  if (input.type === "checkbox") input.checked = state[input.name];
  if (input.type === "radio") input.checked = input.value === state.mode;
}
draw();
scrollToSelected();
if (data.maps.length) startMaps();
