"""Checks of a model that reads an image: how it cuts its patches, and whether it places them."""

import torch

from tracer.probes.gradients import cells_at, sources
from tracer.probes.heads import rotations
from tracer.probes.run import gap
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.operations import CONVOLUTIONS


def reads_an_image(subject: Subject) -> bool:
    return len(subject.call.signal) == 3 and not subject.call.vocabs["source"]


def check_patches(subject: Subject) -> None:
    """Raise unless a patch that is cut by hand is one rectangle, in all the channels."""
    run, side = subject.base, subject.built.sizes.get("patch_size")
    first = next((op for op in run.ops if op.is_product), None)
    if not (side and first and first.is_projection) or first.name in CONVOLUTIONS:
        return
    patches, image = first.inputs[0], run.graph.root.inputs[0]
    is_cut = patches.shape[-1] == image.shape[1] * side**2
    if not is_cut or any(op.normalises or op.is_statistic for op in patches.since_origin):
        return
    read = sources(patches, cells_at(patches, (0,) * (len(patches.shape) - 1)), image)[0]
    rows, columns = (int(read.any(0).any(axis).sum()) for axis in (1, 0))
    if read.any() and (rows, columns) != (side, side):
        seen = f"a patch is cut from {rows} rows and {columns} columns, not {side} of each"
        cure = "Split both axes, and move the patches' own axes last before you flatten them."
        raise Bug(seen, patches, cure)


def check_positions(subject: Subject) -> str:
    """Raise if a blank image gives every patch the same vector, and nothing else places them."""
    heads = subject.structure.attentions
    convolutions = [op for op in subject.base.ops if op.name in CONVOLUTIONS]
    if not heads or any(map(may_place, heads)) or len(convolutions) > 1:
        raise DoesNotApply("its scores or its convolutions may place the patches")
    if (placed := has_positions(subject)) is None:
        raise DoesNotApply("its patches can't be told apart")
    if placed:
        return "each patch has a position of its own"
    entry = heads[0].entry
    has_a_table = any(op.name == "add" and op.learned for op in entry.since_origin)
    if has_a_table and "image_size" in map(size_name, subject.built.invented):
        raise DoesNotApply("the size that we chose for the image leaves it one position")
    raise Bug("nothing tells one patch's place from another's", entry.origin)


def has_positions(subject: Subject) -> bool | None:
    """Return whether a blank input's positions differ at the first attention, if that shows."""
    entry = subject.structure.attentions[0].entry
    blank = subject.value_of(entry, subject.edited("source", torch.ones_like))
    rows = subject.base.by_position(entry, blank)
    if rows is None or rows.shape[1] < 6:
        return None
    return bool(gap(rows[:, 2:-2], rows[:, 3:-1]))


def may_place(head: RecordedAttention) -> bool:
    """Return whether its queries are turned, or its scores have a bias or a mask."""
    steps = [head.core, *head.core.since_origin]
    is_biased = len(head.core.operands) > 3 or any(op.name in ("add", "sub") for op in steps)
    return is_biased or bool(rotations(head.operands[0])) or head.mask.causal is not False
