"""Someone else's module as a plain flow of boxes, in the order in which its parts ran."""

from collections.abc import Iterator

from tracer.render.diagram.parts import Box, Column, Stage, first_shape, frame
from tracer.render.palette import FILLS
from tracer.render.rows import View
from tracer.tracing.trace import Trace
from tracer.tracing.tree import Node, Pass


def columns(trace: Trace, view: View) -> list[Column]:
    """A column for each pass."""
    found = []
    for run in trace.shown:
        tree = run.tree.expanded() if view.expand else run.tree
        stages = [s for node in tree.children or [tree] for s in _stages(node, run, view.detail)]
        title = f"Step {run.step:,}" if run.step else run.name.title()
        given = first_shape(tree.inputs, run.sizes)
        found.append(Column("", title, 0, "Input", "", given, tuple(stages)))
    return found


def _stages(node: Node, run: Pass, detail: bool, within: str = "") -> Iterator[Stage]:
    """Open whatever holds layers, and each layer; with `detail`, everything."""
    opens = node.children and (detail or any(below.indices for below in node.walk()))
    inner = node.path + "." if node.indices and opens else within
    if opens:
        stages = [s for child in node.children for s in _stages(child, run, detail, inner)]
    else:
        title = node.path.removeprefix(within) or "model"
        fill = node.kind if node.kind in FILLS else "paper"
        stages = [Box(node.path, title, fill, node.params, first_shape(node.outputs, run.sizes))]
    yield from [frame(node, tuple(stages))] if node.indices else stages
