"""A method such as `setup_caches`, which makes a model's KV cache for one batch size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import nn

from tracer.user_models.calling.arguments import EMPTY, parameters
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.conventions import EXTRAS, is_named, meaning
from tracer.user_models.calling.feed import Extra
from tracer.user_models.preserve import preserved

_METHOD = r"(setup|set_up|set|init|initiali[sz]e|allocate|prepare)_\w*caches?"
_ARGUMENTS = {
    "batch": r"(max_)?(batch(_size)?|bsz)",
    "length": r"(decoder_)?(max_)?(seq_?|cache_)?len(gth)?",
    "dtype": r"dtype",
    "device": r"device",
}


def cache_set_up(module: nn.Module) -> Callable[[int, int], None] | None:
    """Return a function that sets a model's cache up for a batch size and a length, if it can."""
    names = (name for name in dir(type(module)) if is_named(name, _METHOD))
    for method in filter(callable, (getattr(module, name) for name in names)):
        wanted = parameters(method).items()
        roles = {name: role for name, _ in wanted if (role := meaning(name, _ARGUMENTS))}
        if roles and all(name in roles or p.default is not EMPTY for name, p in wanted):
            return partial(_set_up, method, roles, next(module.parameters()))
    return None


def _set_up(
    method: Callable[..., object],
    roles: dict[str, str],
    weight: nn.Parameter,
    batch: int,
    length: int,
) -> None:
    values = {"batch": batch, "length": length, "dtype": weight.dtype, "device": weight.device}
    method(**{name: values[role] for name, role in roles.items()})


def with_set_up(call: Call) -> Iterator[Call]:
    """Yield the calls that set a cache up afresh for each pass, and then give it positions."""
    if not cache_set_up(call.module):
        return
    yield (call := replace(call, warm_up=_with_a_new_cache))
    for name in parameters(call.module.forward):
        if meaning(name, EXTRAS) == "positions":
            roles, extras = {**call.roles, name: "positions"}, {name: Extra("source", "row")}
            yield replace(call, roles=roles, extras=extras)


@contextmanager
def _with_a_new_cache(call: Call, inputs: Inputs) -> Iterator[Call]:
    with preserved(call.module):
        if set_up := cache_set_up(call.module):
            set_up(*call.extent(inputs, call.last))
        yield call
