"""What to tell someone whose model we couldn't call, so that doing it gives a verdict."""

import re
from dis import get_instructions
from inspect import isfunction
from traceback import walk_tb
from types import ModuleType

from torch import Tensor, nn

from tracer.options import option
from tracer.user_models.calling import blame, conventions, stand_ins
from tracer.user_models.calling.arguments import EMPTY, parameters
from tracer.user_models.calling.construct import SUPPLY_IT, Built, watch_it
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.calling.signature import state_shapes
from tracer.user_models.calling.trials import Trial
from tracer.user_models.failure import Crash, source_line
from tracer.user_models.loading.source_files import is_installed
from tracer.user_models.preserve import tensors


def cure_for(built: Built, tried: Trial) -> str:
    """Return what to do about a call that failed, and may have failed by our fault."""
    error = tried.error
    assert error
    holder = error.obj if isinstance(error, AttributeError) else None
    if isinstance(error, OSError | ImportError):
        return SUPPLY_IT
    if type(error) is NameError:
        return f"Set it with {option('args', {error.name: 'VALUE'})}"
    if _uses_our_tokenizer(error) and not tried.seen.tables:
        return "It reads text, and we pass token ids: name the part of it that takes those"
    if isinstance(holder, Tensor) and hasattr(dict, getattr(error, "name", "")):
        return _state_keys(built)
    if isinstance(holder, ModuleType) and is_installed(vars(holder).get("__file__") or ""):
        return f"Install a version of {holder.__name__.partition('.')[0]} that has it"
    if isinstance(holder, nn.Module):
        return _set_it_up(built, error)
    if may_need_set_up(built, error) and tried.seen.tables and not tried.call.masks:
        return _set_it_up(built, error)  # it has read its tokens, so no shape can help
    is_unready = blame.is_precondition(error) or isinstance(error, AttributeError | TypeError)
    if is_unready and _set_up_methods(type(built.module), error):
        return f"{_set_it_up(built, error)}. {state_shapes(built)}"
    return state_shapes(built)


def may_need_set_up(built: Built, error: BaseException) -> bool:
    """Whether an error is about None, or about an empty tensor that the model holds."""
    held = tensors(built.module).values()
    is_empty = re.search(r"(?<!dimension )\b0\b", str(error)) and any(t.shape == (0,) for t in held)
    return bool(is_empty) or "NoneType" in str(error)


def _uses_our_tokenizer(error: BaseException) -> bool:
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == stand_ins.__name__ for frame in frames)


def _state_keys(built: Built) -> str:
    names = [name for name, p in parameters(built.module.forward).items() if p.default is EMPTY]
    shapes = {f"{name}.KEY": "SHAPE" for name in names}
    return f"It takes a dict: give each of its keys, as in {option('inputs', shapes)}"


def _set_it_up(built: Built, error: BaseException) -> str:
    kind = type(built.module)
    steps = [f"m.{method}(...)" for method in _set_up_methods(kind, error)]
    is_unset = isinstance(error, AttributeError) and error.obj is built.module
    step = steps[0] if steps else f"m.{getattr(error, 'name', '')} = ..." if is_unset else "..."
    return (
        f"If it must be set up first, name the steps, as in 'FILE.py:m = {kind.__name__}(...); "
        f"{step}; m', or {watch_it()}"
    )


def _set_up_methods(kind: type, error: BaseException) -> list[str]:
    """Return the methods that set an attribute which the failing line reads, then any set-up."""
    own = {
        n: f for n, f in vars(kind).items() if isfunction(f) and n[:2] != "__" and n != "forward"
    }
    read = set(re.findall(r"\.(\w+)", source_line(Crash("", error).location)))
    setters = [
        name
        for name, method in own.items()
        if any(i.opname == "STORE_ATTR" and i.argval in read for i in get_instructions(method))
    ]
    return setters + [name for name in vars(kind) if is_named(name, conventions.SET_UP)]
