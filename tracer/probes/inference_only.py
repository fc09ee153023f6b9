"""Make a model that was written only to generate, as Meta's Llama is, fit to be probed."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType

from torch import Tensor

from tracer.probes.one_token import after_a_past
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.kept_state import starting_afresh
from tracer.user_models.decoding.caches import kept
from tracer.user_models.preserve import preserved


def fit_to_probe(built: Built, call: Call) -> Call:
    """Return the call to probe it by. The module is changed, so it must be our own copy."""
    if "zero" in call.roles.values():  # it must be given a position, so every pass is cached
        forward = type(call.module).forward
        if getattr(forward, "__globals__", {}).get("__name__") == "torch.utils._contextlib":
            # This takes `no_grad` or `inference_mode` off it.
            vars(call.module)["forward"] = MethodType(inspect.unwrap(forward), call.module)
        call = replace(call, warm_up=call.warm_up or _with_buffers_of_its_own)
    return starting_afresh(after_a_past(built, call))


@contextmanager
def _with_buffers_of_its_own(call: Call, _: Inputs) -> Iterator[Call]:
    """Give a pass a copy of the cache, so that no later pass writes over what its graph holds."""
    copies: dict[int, Tensor] = {}
    with preserved(call.module):
        for part, name, value in kept(call.module):
            if isinstance(value, Tensor):
                setattr(part, name, copies.setdefault(id(value), value.detach().clone()))
        yield call
