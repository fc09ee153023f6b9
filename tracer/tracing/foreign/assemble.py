"""From a labelled tape to a tree with the author's own paths, and every layer on its own."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tracer.tracing.foreign.tape import Learned, Scope, Seen, Step, Tape, Width
from tracer.tracing.terms import Formula
from tracer.tracing.tree import Kind, Matmul, Node, Value, Weight

_SUBLAYERS = ("attention", "feed_forward")
_CORE = ("q", "k", "v", "scores", "weights", "context")


def assemble(tape: Tape) -> tuple[Node, tuple[Weight, ...]]:
    """The tree, and the parameters that the pass didn't use."""
    assembler = _Assembler()
    tree = assembler.module(tape.root, inside=False)
    unused = (weight for weight in tape.parameters if weight not in assembler.owners)
    return tree, tuple(_weight(weight, weight.path, weight.dims) for weight in unused)


class _Assembler:
    def __init__(self) -> None:
        self.owners: dict[Learned, tuple[Scope, str]] = {}

    def module(self, scope: Scope, inside: bool) -> Node:
        """`inside` a sublayer, the parts are details that the short view leaves out."""
        items = list(_unwrapped(scope))
        steps = [item for item in items if isinstance(item, Step)]
        is_leaf = len(steps) == len(items) and sum(map(_has_row, steps)) < 2 and scope.parent
        is_leaf = is_leaf and not any(step.op == "residual" for step in steps)
        inside_here = inside or scope.component in _SUBLAYERS
        weights: list[Weight] = []
        children: list[Node] = []
        names = _Names(scope, items)
        for item in items:
            if isinstance(item, Scope):
                children += _hidden(item, scope, names)
                children.append(self.module(item, inside_here))
            elif is_leaf or not (_has_row(item) or _is_lone_norm(item, steps)):
                weights += self.weights(item, scope.path)
            else:
                children += _hidden(item, scope, names)
                children.append(self.row(item, names.path(_name(item)), inside_here))
        matmuls = tuple(m for step in steps for m in _matmuls(step)) if is_leaf else ()
        return Node(
            scope.path,
            _kind(scope, children, inside),
            tuple(map(_value, scope.inputs)),
            tuple(map(_value, scope.outputs)),
            tuple(weights),
            matmuls,
            tuple(children),
            attends=scope.attends,
        )

    def row(self, step: Step, path: str, inside: bool) -> Node:
        kinds: dict[str, Kind] = {"residual": "residual", "norm": "norm", "embedding": "embedding"}
        kind = kinds.get(step.op, "value" if inside or step.name in _CORE else "module")
        inputs, outputs = tuple(map(_value, step.inputs)), (_value(step.output),)
        return Node(path, kind, inputs, outputs, tuple(self.weights(step, path)), _matmuls(step))

    def weights(self, step: Step, path: str) -> Iterator[Weight]:
        for learned in step.weights:
            is_new = learned not in self.owners
            scope, owner = self.owners.setdefault(learned, (step.scope, path))
            if is_new or scope is not step.scope:  # one call may use a weight piece by piece
                yield replace(_used(learned, step), shares="" if is_new else owner)


class _Names:
    """Paths for a module's rows that differ from each other and from its parts'."""

    def __init__(self, scope: Scope, items: Sequence[Scope | Step]) -> None:
        self.prefix = f"{scope.path}." if scope.path else ""
        parts = (item.path.removeprefix(self.prefix) for item in items if isinstance(item, Scope))
        self.taken = Counter({part.partition(".")[0] for part in parts})
        self.sums = sum(isinstance(item, Step) and item.op == "residual" for item in items)

    def path(self, name: str) -> str:
        self.taken[name] += 1
        count = self.taken[name]
        if name == "residual" and self.sums > 1:
            return f"{self.prefix}{name}{count}"
        return self.prefix + name + (f"#{count}" if count > 1 else "")


def _unwrapped(scope: Scope) -> Iterator[Scope | Step]:
    for item in scope.items:
        yield from _unwrapped(item) if isinstance(item, Scope) and item.is_wrapper else (item,)


def _has_row(step: Step) -> bool:
    return bool(step.work) or step.op in (*_CORE, "residual", "embedding")


def _is_lone_norm(step: Step, steps: list[Step]) -> bool:
    """A norm that is a function and not a module gets a row, unless it is all that there is."""
    return step.op == "norm" and any(map(_has_row, steps))


def _name(step: Step) -> str:
    if any(weight.routed for weight in step.weights):
        return f"experts_{step.name or step.op}"
    return step.name if step.name and step.op != "embedding" else step.op


def _hidden(item: Scope | Step, scope: Scope, names: _Names) -> list[Node]:
    """The wide tensor inside a feed-forward, which has no module of its own to show it."""
    steps = [item] if isinstance(item, Step) else [s for s in item.items if isinstance(s, Step)]
    down = [s for s in steps if (s.component, s.name) == ("feed_forward", "output")]
    is_whole = isinstance(item, Scope) and item.component
    if not down or is_whole or scope.component != "feed_forward":
        return []
    read = tuple(_value(step.inputs[0]) for step in down[0].after[:1])
    return [Node(names.path("hidden"), "value", read, (_value(down[0].inputs[0]),))]


def _kind(scope: Scope, children: list[Node], inside: bool) -> Kind:
    if not scope.parent:
        return "model"
    steps = list(scope.steps())
    components = {
        step.component for step in steps if step.work or step.weights or step.op == "norm"
    }
    if scope.component in ("attention", "feed_forward"):
        return "attention" if scope.component == "attention" else "feed_forward"
    if inside and not children:
        return "value"
    if len(components) == 1 and not children:
        kinds: dict[object, Kind] = {"norms": "norm", "embeddings": "embedding", "output": "head"}
        return kinds.get(components.pop(), "module")
    holds_layers = any(node.kind == "layer" for child in children for node in child.walk())
    is_layer = {"attention", "feed_forward"} <= components and not holds_layers
    return "layer" if is_layer else "module"


def _axis(size: int, width: Width | None) -> Formula:
    name = width.root.name if width and width.size == size else None
    return name or Formula.of(size)


def _value(seen: Seen) -> Value:
    """Its axes are hints as yet: `axes.py` keeps those that other runs confirm."""
    axes = [*map(Formula.of, seen.hints or seen.dims)]
    if seen.dims and not seen.hints:
        axes[-1] = _axis(seen.dims[-1], seen.width)
    return Value(tuple(axes), seen.dims)


def _matmuls(step: Step) -> tuple[Matmul, ...]:
    found = []
    for dims in step.work:
        axes = tuple(map(Formula.of, dims))
        if dims[:-1] == step.output.dims:
            is_last = step.inputs[0].dims[-1:] == dims[-1:]
            axes = (
                *_value(step.output).axes,
                (_value(step.inputs[0]).axes if is_last else axes)[-1],
            )
        component = step.component or "other"
        found.append(Matmul(axes, dims, "", "", component, step.weighted, step.gradients))
    return tuple(found)


def _weight(learned: Learned, name: str, dims: tuple[int, ...]) -> Weight:
    axes = [*map(Formula.of, dims)]
    if learned.routed:
        axes[0] = Formula.of("experts")
    return Weight(tuple(axes), dims, name, "", "other", learned.trainable, routed=learned.routed)


def _used(learned: Learned, step: Step) -> Weight:
    """A weight takes its axes' names from what it reads and what it makes."""
    dims, start = learned.dims, int(learned.routed)
    is_matrix = len(dims) - start == 2
    if is_matrix and step.op == "linear":
        dims = (*dims[:start], dims[-1], dims[-2])
    weight = _weight(learned, learned.path.rpartition(".")[2], dims)
    axes, ends = list(weight.axes), [step.output.width]
    if step.work and len(dims) - start > 1:
        ends.insert(0, step.inputs[0].width)
    for width in filter(None, ends):
        free = [i for i in range(start, len(dims)) if dims[i] == width.size and not axes[i].names]
        if free and (is_matrix or len(free) == 1) and "conv" not in step.op:
            axes[free[-1 if width is step.output.width else 0]] = _axis(width.size, width)
    if step.looks_up and step.name:
        axes[0] = Formula.of(step.name)
    has_rows = step.component == "embeddings" or any("vocab" in str(axis) for axis in axes)
    is_table = has_rows and sum(size > 1 for size in dims) == 2
    return replace(weight, axes=tuple(axes), component=step.component or "other", table=is_table)
