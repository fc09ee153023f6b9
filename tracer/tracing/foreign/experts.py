"""A mixture of experts as one stack of weights, whichever experts this input happened to meet."""

from collections.abc import Iterator
from math import prod

from torch import nn

from tracer.tracing.foreign.tape import Learned, Seen, Step


def expert_lists(holder: nn.Module, count: int) -> list[nn.Module]:
    """The lists of `count` parts that all have the same weights' shapes."""

    def shapes(part: nn.Module) -> tuple[object, ...]:
        return tuple((name, weight.shape) for name, weight in part.named_parameters())

    lists = (m for m in holder.modules() if isinstance(m, nn.ModuleList | nn.ModuleDict))
    return [m for m in lists if len(m) == count and len({*map(shapes, m.children())}) == 1]


def stacked(
    holder: nn.Module, count: int, learned: dict[int, Learned]
) -> Iterator[tuple[nn.Parameter, Learned]]:
    """Each parameter of the experts in `holder`, with the stack that it is, or is a slice of."""
    for experts in expert_lists(holder, count):
        for same in zip(*(expert.parameters() for expert in experts.children()), strict=True):
            members = {learned.get(id(weight)) for weight in same}
            if len(members) == count and len({weight.requires_grad for weight in same}) == 1:
                first = learned[id(same[0])]
                stack = Learned(first.path, (count, *first.dims), first.trainable, routed=True)
                yield from ((weight, stack) for weight in same)
    for part in holder.modules():
        own = [w for w in part.parameters(recurse=False) if w.ndim > 1 and len(w) == count]
        if any(weight.ndim == 3 for weight in own):
            for weight in own:
                learned[id(weight)].routed = True
                yield weight, learned[id(weight)]


def gather(step: Step, earlier: Step | None) -> Step:
    """Add one expert's product to the others', as rows of routed tokens."""
    rows = prod(step.output.dims[:-1]) + (earlier.output.dims[0] if earlier else 0)
    whole = earlier or step
    whole.inputs = (Seen((rows, step.inputs[0].dims[-1]), whole.inputs[0].width),)
    whole.output = Seen((rows, step.output.dims[-1]), whole.output.width)
    whole.work = ((*whole.output.dims, step.work[0][-1]),)
    return whole
