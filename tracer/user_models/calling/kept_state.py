"""Call a model that adds to a cache or a memory at every call, with nothing to switch that off."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.trials import attempt, same
from tracer.user_models.preserve import preserved, random_state_kept, submodules, tensors


def starting_afresh(call: Call) -> Call:
    """Return a call that undoes each pass, if the model would read an earlier pass otherwise."""
    return replace(call, warm_up=_undone) if not call.warm_up and _remembers(call) else call


def starts_afresh(call: Call) -> bool:
    return call.warm_up is _undone


@contextmanager
def _undone(call: Call, _: Inputs) -> Iterator[Call]:
    with preserved(call.module):
        yield call


def _remembers(call: Call) -> bool:
    """Return whether a pass after `eval()` stores something that changes the next one's result."""
    before = _extent(call.module)
    with preserved(call.module):
        alone = _pass(call, seed=0)
        if alone is None or _extent(call.module) == before:
            return False
    with preserved(call.module):
        _pass(call, seed=1)
        later = _pass(call, seed=0)
    return later is None or not same(alone, later)


def _pass(call: Call, seed: int) -> Tensor | None:
    call.module.eval()
    with random_state_kept(), torch.no_grad():
        return attempt(call, call.sample(seed=seed))


def _extent(module: nn.Module) -> list[object]:
    """Return the shapes of a model's tensors and its integers, since a cache grows or counts."""
    attributes = (value for part in submodules(module).values() for value in vars(part).values())
    held = tensors(module).values()
    counts = [int(t) for t in held if t.numel() == 1 and t.dtype == torch.long]
    return [*(t.shape for t in held), *counts, *(n for n in attributes if type(n) is int)]
