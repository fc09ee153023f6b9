"""Someone else's module as a plain flow of boxes, in the order in which its parts ran."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.render.diagram.parts import Beside, Box, Column, Stage, first_shape, frame, inside
from tracer.render.palette import FILLS
from tracer.render.rows import View
from tracer.tracing.trace import Trace
from tracer.tracing.tree import Node, Pass, Value


def columns(trace: Trace, view: View) -> list[Column]:
    """One column, or two if the model reads a source and then a target."""
    parts = [
        (run, given, nodes)
        for run in trace.shown
        for given, nodes in _by_input(run.tree.expanded() if view.expand else run.tree)
    ]
    names = ("Encoder", "Decoder") if len(parts) == 2 else ("",) * len(parts)
    found = []
    for name, (run, given, nodes) in zip(names, parts, strict=True):
        reader = _Reader(run, view.detail, crosses=name == "Decoder")
        stages, shape = tuple(reader.column(nodes, given)), first_shape(given, run.sizes)
        found.append(Column(name, 0, "Input", "", shape, stages, loops=bool(run.step)))
    return found


def _by_input(tree: Node) -> list[tuple[tuple[Value, ...], Sequence[Node]]]:
    """The parts, split where the second of two unequal inputs is first read."""
    nodes, given = tree.children or (tree,), tree.inputs
    if len(given) > 1 and given[0].axes != given[1].axes:
        for index, node in enumerate(nodes):
            if node.inputs and node.inputs[0].axes == given[1].axes:
                first = [(given[:1], nodes[:index])] if index else []
                return [*first, (given[1:], nodes[index:])]
    return [(given, nodes)]


class _Reader(NamedTuple):
    run: Pass
    detail: bool
    crosses: bool  # there is an encoder's column for K and V to come from

    def column(self, nodes: Sequence[Node], stream: tuple[Value, ...]) -> Iterator[Stage]:
        """An embedding that can't have read the stream, such as of positions, stands beside it."""
        for node in nodes:
            reads = {value.axes for value in node.inputs} & {value.axes for value in stream}
            if (node.kind == "embedding" and not reads) or not (node.inputs or node.outputs):
                yield Beside(self.box(node, node.path))
            else:
                stream = node.outputs
                yield from self.stages(node, "")

    def stages(self, node: Node, within: str) -> Iterator[Stage]:
        """Each layer is opened, and whatever holds one."""
        if not (node.children and any(below.kind == "layer" for below in node.walk())):
            stages: list[Stage] = [self.box(node, node.path.removeprefix(within))]
        else:
            own = Node(node.path, node.kind, weights=node.weights)
            stages = [Beside(self.box(own, "its own weights"))] if own.params else []
            inner = node.path + "." if node.indices else within
            stages += [stage for child in node.children for stage in self.stages(child, inner)]
        yield from [frame(node, tuple(stages))] if node.indices else stages

    def box(self, node: Node, title: str) -> Box:
        fill, sizes = node.kind if node.kind in FILLS else "paper", self.run.sizes
        output, rows = first_shape(node.outputs, sizes), inside(node, sizes, self.detail)
        box = Box(node.path, title or "model", fill, node.params, output, (), rows)
        if not (attends := node.attends):
            return box
        if attends.cross:
            return box._replace(notes=("cross-attention",), reads="cross" * self.crosses)
        return box._replace(
            notes=("masked " * bool(attends.causal) + "self-attention",), reads="self"
        )
