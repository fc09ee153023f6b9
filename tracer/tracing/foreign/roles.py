"""The part that each step plays, and so the names of sizes. Only the flow of data is consulted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

from tracer.tracing.foreign.tape import Attention, Step, Tape, Width
from tracer.tracing.terms import Formula
from tracer.tracing.tree import Attends, Component


def assign_roles(tape: Tape, one_stack: str) -> dict[str, int]:
    """Label the tape, and return the model's sizes. `one_stack` names a model's only stack."""
    steps = list(tape.root.steps())
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step in (step for step in steps if step.work and step.weighted):
        for source in step.after:
            readers[source].append(step)
    sublayers: list[tuple[Component, list[Step]]] = []
    for attention in tape.attentions:
        sublayers.append(("attention", _attention(attention, readers[attention.context])))
        _attends(attention, "seq_len" in tape.lengths and one_stack)
    reads_tokens = any(step.looks_up for step in steps)
    head = _unclaimed(tape.result.after) if tape.result and reads_tokens else []
    _claim(head, "output")
    sublayers += [("feed_forward", found) for step in steps if (found := _feed_forward(step))]
    while head:  # and what leads up to it, such as a pooler
        head = _claim(_unclaimed([s for step in head for s in step.after]), "output")
    for component, members in sublayers:
        _claim_module(component, members)
    _claim_the_rest(steps)
    return _name_sizes(tape, steps, readers)


def _unclaimed(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if step.weighted and step.component is None]


def _claim(steps: list[Step], component: Component, name: str = "") -> list[Step]:
    for step in steps:
        step.component, step.name = component, step.name or name
    return steps


def _attention(attention: Attention, readers: list[Step]) -> list[Step]:
    """The scores, with the projections into them and out of them."""
    operands = (attention.q, attention.k, attention.v)
    projections = _unclaimed([step for operand in operands for step in operand.after])
    for step in projections:
        letters = "".join(operand.name for operand in operands if step in operand.after)
        _claim([step], "attention", f"{letters}_proj")
    width = projections[0].inputs[0].dims[-1] if projections else None
    # Where there is no output projection, what reads the context is of another width.
    back = [step for step in readers if step.output.dims[-1] == width]
    return [attention.scores, *projections, *_claim(back, "attention", "output")]


def _attends(attention: Attention, one_stack: str | bool) -> None:
    stacks = {"source": str(one_stack or "encoder"), "target": "decoder"}
    queries, keys = (stacks[side] for side in attention.sides)
    causal, windowed = attention.mask if queries == keys or not any(attention.mask) else (None, 0)
    scope = attention.scores.scope
    scope.attends = scope.attends or Attends(queries, keys, causal, bool(windowed))


def _feed_forward(down: Step) -> list[Step]:
    """A projection that brings what others made back to the width that they read."""
    if not (down.work and _unclaimed([down])):
        return []
    width = _widths(down)[1]
    made = (s for s in down.after if s.weighted and s.component in (None, "feed_forward"))
    ups = [
        step
        for step in made
        if _widths(step) == (width, _widths(down)[0])
        or (_widths(step) == (width, 2 * _widths(down)[0]))
    ]
    if not ups or any(step.name == "output" for step in ups):
        return []
    return [*_claim(ups, "feed_forward", "up"), *_claim([down], "feed_forward", "output")]


def _widths(step: Step) -> tuple[int, int]:
    """What a projection reads and what it makes. A convolution has its channels second."""
    axis = 1 if step.op.startswith("conv") else -1
    return (step.inputs[0].dims or (0,))[axis], (step.output.dims or (0,))[axis]


def _claim_module(component: Component, members: list[Step]) -> None:
    """Modules that hold a sublayer's steps, and no other sublayer's, are that sublayer."""
    lineages = [step.scope.lineage() for step in members]
    holder = next(scope for scope in lineages[0] if all(scope in other for other in lineages))
    inner = lineages[0][: lineages[0].index(holder)] if component == "attention" else []
    for scope in (*inner, holder):
        steps = list(scope.steps())
        others = {step.component for step in steps} - {component, None}
        if others or any(step.looks_up for step in steps):
            return
        scope.component = component


def _claim_the_rest(steps: list[Step]) -> None:
    previous: Step | None = None
    for step in steps:
        around = next((s.component for s in step.scope.lineage() if s.component), None)
        is_vector = bool(step.weights) and all(len(w.dims) - w.routed == 1 for w in step.weights)
        follows_norm = previous and previous.component == "norms" and previous.scope is step.scope
        if step.component or step.op == "residual":
            pass
        elif step.op == "norm" or (is_vector and follows_norm and not step.work):
            step.component = "norms"
        elif around:
            step.component = around
        elif step.op == "embedding" or (step.weights and not step.weighted):
            step.component = "embeddings"  # no product comes before it
        elif is_vector and len(step.after) == 1:  # a bias
            step.component = step.after[0].component
        previous = step


def _name_sizes(tape: Tape, steps: list[Step], readers: dict[Step, list[Step]]) -> dict[str, int]:
    """A name is given only if everything that plays its part has the same size."""
    widths = [*_stream(tape, steps), *_hidden(steps)]
    found: dict[str, set[int]] = defaultdict(set)
    for name, size in (*_vocabularies(steps), *((name, w.size) for name, w in widths)):
        found[name].add(size)
    for attention in tape.attentions:
        for name, size in _head_sizes(attention, tape.lengths):
            found[name].add(size)
    sizes = {name: min(own) for name, own in found.items() if len(own) == 1} | tape.routing
    named = [(Formula.of(name), width) for name, width in widths if name in sizes]
    for attention in tape.attentions:
        named += _projected(attention, readers[attention.context], sizes)
    vocab = "vocab" if "vocab" in sizes else "tgt_vocab"
    heads = (step.output.width for step in steps if step.component == "output" and step.work)
    last = [width for width in heads if width][-1:]
    for formula, width in (*named, *((Formula.of(vocab), width) for width in last)):
        if formula.names <= sizes.keys() and formula(sizes) == width.size:
            width.root.name = width.root.name or formula
    return sizes


def _vocabularies(steps: list[Step]) -> Iterator[tuple[str, int]]:
    """The first table that each side's tokens look up."""
    lookups = [step for step in reversed(steps) if step.looks_up and len(step.weights) == 1]
    tables = {step.looks_up: step for step in lookups}
    is_one = len({step.weights[0].dims[0] for step in tables.values()}) == 1
    for side, step in sorted(tables.items()):
        step.name = "vocab" if is_one else "src_vocab" if side == "source" else "tgt_vocab"
        yield step.name, step.weights[0].dims[0]


def _stream(tape: Tape, steps: list[Step]) -> Iterator[tuple[str, Width]]:
    """d_model is the width that sublayers read, and are added to."""
    sums = (step.output for step in steps if step.op == "residual")
    firsts = (s for s in steps if s.name in ("q_proj", "qkv_proj", "up") and "conv" not in s.op)
    for seen in list(sums) or [step.inputs[0] for step in firsts]:
        if seen.width:
            yield "d_model", seen.width


def _hidden(steps: list[Step]) -> Iterator[tuple[str, Width]]:
    for step in steps:
        is_down = (step.component, step.name) == ("feed_forward", "output")
        if is_down and "conv" not in step.op and (width := step.inputs[0].width):
            yield "d_expert" if any(w.routed for w in step.weights) else "d_ff", width


def _head_sizes(attention: Attention, lengths: dict[str, int]) -> Iterator[tuple[str, int]]:
    q, k, v = (step.output for step in (attention.q, attention.k, attention.v))
    if not (q.hints and k.hints and v.hints):
        return
    axes = {"source": "seq_len" if "seq_len" in lengths else "src_len", "target": "tgt_len"}
    for name, seen, side in zip(("heads", "kv_heads"), (q, k), attention.sides, strict=True):
        heads, rest = divmod(prod(seen.dims[:-1]), lengths["batch"] * lengths[axes[side]])
        if not rest and (heads > 1 or len(seen.dims) > 3):
            yield name, heads
    yield from (("d_k", q.dims[-1]), ("d_v", v.dims[-1]))


def _projected(
    attention: Attention, readers: list[Step], sizes: dict[str, int]
) -> Iterator[tuple[Formula, Width]]:
    """The widths that are split into heads, and that they are merged into."""
    heads = Formula.of("heads" if "heads" in sizes else 1)
    shared = Formula.of("kv_heads") if sizes.get("kv_heads") != sizes.get("heads") else heads
    parts = {"q": heads * Formula.of("d_k"), "k": shared * Formula.of("d_k")}
    parts["v"] = shared * Formula.of("d_v")
    for step in (*attention.q.after, *attention.k.after, *attention.v.after):
        if step.name.endswith("_proj") and step.output.width:
            letters = step.name.removesuffix("_proj")
            yield sum((parts[letter] for letter in letters), Formula()), step.output.width
    for step in readers:
        if step.inputs[0].width:
            yield heads * Formula.of("d_v"), step.inputs[0].width
