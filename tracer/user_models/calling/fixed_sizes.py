"""Tell a crash that comes of our batch size or length, in a model that was written for its own."""

import re
from collections.abc import Iterator
from math import prod
from types import CodeType, FunctionType, ModuleType

from torch import nn

from tracer.user_models.calling.call import Call
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import BATCH_SIZE, is_named
from tracer.user_models.calling.sizes import settings, size_name
from tracer.user_models.failure import is_users
from tracer.user_models.preserve import submodules, tensors

_WHOLE_SHAPE = re.compile(r"shape '\[([\d, ]+)\]' is invalid")  # a reshape with no -1
_NUMBER = re.compile(r"(?<!dimension )\b\d+\b")


def wants_other_sizes(built: Built, call: Call, error: BaseException) -> bool:
    """Return whether torch's error names a batch size or a length that the model has fixed."""
    if not isinstance(error, RuntimeError):
        return False
    if shape := _WHOLE_SHAPE.search(str(error)):
        count = prod(int(size) for size in shape[1].split(","))
        positions = (call.lengths["batch"] * call.lengths[side] for side in call.vocabs)
        # A shape too small for one vector is wrong at any size.
        if count >= max(call.width, 2) and all(count % n for n in positions):
            return True  # it was not worked out from the input's shape
    return not {*_other_sizes(built, call, error)}.isdisjoint(_fixed_sizes(built.module))


def written_sizes(built: Built, call: Call, error: BaseException) -> list[int]:
    """Return the sizes in torch's error that the model's code spells out, as in `arange(20)`."""
    if not isinstance(error, RuntimeError) or not (named := _other_sizes(built, call, error)):
        return []
    written = {*_fixed_sizes(built.module), *_numbers_in_code(built.module)}
    return [size for size in named if size in written]


def _other_sizes(built: Built, call: Call, error: BaseException) -> list[int]:
    """Return the numbers in an error that are neither our sizes nor the model's widths."""
    ours = set(call.lengths.values())
    widths = {size for name, size in built.sizes.items() if name != "max_len"}
    widths.add(call.width // (built.sizes.get("heads") or 1))
    clash = str(error).partition("Target sizes")[0]  # the rest lists the axes that do fit
    named = dict.fromkeys(int(number) for number in _NUMBER.findall(clash))
    if call.width in named and "must match" in str(error) and ours.isdisjoint(named):
        return []  # the features don't fit, and no batch size or length changes them
    return [size for size in named if size > 1 and size not in ours | widths]


def _fixed_sizes(module: nn.Module) -> Iterator[int]:
    """Yield the rows of its constant tables, and the lengths and batch sizes that it names."""
    for tensor in tensors(module).values():
        if not tensor.requires_grad:
            yield from tensor.shape[:-1]
    for part in submodules(module).values():
        if is_users(type(part).__module__):
            constants = getattr(type(part).forward, "__globals__", {})
            for name, value in (*constants.items(), *settings(part).items()):
                if type(value) is int and _is_a_length_or_batch(name):
                    yield value


def _is_a_length_or_batch(name: str) -> bool:
    return size_name(name) == "max_len" or is_named(name, BATCH_SIZE)


def _numbers_in_code(module: nn.Module) -> Iterator[int]:
    """Yield the literals in its methods, and the globals that they read, unless named as widths."""
    kinds = {type(part) for part in submodules(module).values() if is_users(type(part).__module__)}
    for method in (f for kind in kinds for f in vars(kind).values() if isinstance(f, FunctionType)):
        codes = [method.__code__]
        for code in codes:  # the list grows
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        constants = [c if type(c) is tuple else (c,) for code in codes for c in code.co_consts]
        yield from (number for numbers in constants for number in numbers if type(number) is int)
        names = {name for code in codes for name in code.co_names}
        used = [method.__globals__.get(name) for name in names]
        files = (vars(v) for v in used if isinstance(v, ModuleType) and is_users(v.__name__))
        for scope in (method.__globals__, *files):
            numbers = (name for name in names if type(scope.get(name)) is int)
            yield from (scope[name] for name in numbers if size_name(name) in (None, "max_len"))
