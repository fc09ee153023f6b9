"""Match the inputs that a user states to the arguments of `forward`."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from tracer.errors import InputError, quote, suggest
from tracer.options import option
from tracer.user_models.calling import signature
from tracer.user_models.calling.arguments import EMPTY, parameters, takes
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.shapes import parse_inputs
from tracer.user_models.stated import Example


def as_arguments(built: Built) -> Example:
    """Return the stated inputs as a call's arguments, with a StatedShape for each text or size."""
    inputs, forward = built.stated.inputs, built.module.forward
    if isinstance(inputs, Example):
        return inputs
    if signature.has_no_forward(built.module):
        raise InputError(f"{option('inputs')} is for a forward method, and {built.name} has none")
    if isinstance(inputs, Mapping):
        pairs = [(str(name), _read(value)) for name, value in inputs.items()]
    else:
        items = inputs if type(inputs) in (list, tuple) and not _is_size(inputs) else [inputs]
        assert isinstance(items, list | tuple)
        is_text = all(isinstance(item, str) for item in items)
        pairs = parse_inputs(items) if is_text else [("", _read(item)) for item in items]
    args = tuple(value for name, value in pairs if not name)
    kwargs: dict[str, Any] = {}
    for path, value in (pair for pair in pairs if pair[0]):
        name, _, key = path.partition(".")  # `batch.tokens` is an item of the dict `batch`
        held = kwargs.get(name)
        kwargs[name] = {**(held if isinstance(held, dict) else {}), key: value} if key else value
    wanted = parameters(forward)
    required = [name for name, parameter in wanted.items() if parameter.default is EMPTY]
    is_unlike = not any(name in wanted or suggest(name, wanted) for name in kwargs)
    if kwargs and not args and len(required) == 1 and is_unlike:
        return Example((kwargs,))  # it takes them in one dict
    for name in kwargs.keys() - wanted.keys() if not takes(forward, Parameter.VAR_KEYWORD) else ():
        raise InputError(f"{built.name} takes no input {quote(name)}{suggest(name, wanted)}")
    if len(args) > len(wanted) and not takes(forward, Parameter.VAR_POSITIONAL):
        raise InputError(f"{built.name} takes only {', '.join(wanted)}, not {len(args)} inputs")
    stated = {*list(wanted)[: len(args)], *kwargs}
    if len(stated) < len(args[: len(wanted)]) + len(kwargs):
        raise InputError(f"{option('inputs')} gives an input both by its place and by its name")
    if missing := [name for name in required if name not in stated and not signature.is_mask(name)]:
        shapes = dict.fromkeys(missing, "SHAPE")
        raise InputError(f"{built.name} takes more inputs: add {option('inputs', shapes)}")
    return Example(args, kwargs)


def _is_size(value: object) -> bool:
    return isinstance(value, tuple) and len(value) > 1 and all(type(n) is int for n in value)


def _read(value: object) -> object:
    """Return a StatedShape for a size such as (2, 7) or "2x7", and anything else as it is."""
    if _is_size(value):
        value = str(tuple(value))  # type: ignore[arg-type]
    is_shape = isinstance(value, str) and value.lstrip("([")[:1].isdigit()
    return parse_inputs([str(value)])[0][1] if is_shape else value
