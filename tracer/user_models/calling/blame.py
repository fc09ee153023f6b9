"""Tell a fault in a model from a fault in our guess at how to build it or call it."""

import dis
import inspect
import linecache
import re
from difflib import get_close_matches
from traceback import walk_tb
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from tracer.user_models.calling.sizes import stand_in
from tracer.user_models.failure import is_users
from tracer.user_models.loading.neighbours import files_near
from tracer.user_models.loading.related import related_text
from tracer.user_models.loading.usage import namespace_of

_OWN_SLIP = re.compile(
    r"before Module.__init__\(\) call|required positional argument|unexpected keyword argument"
    r"|positional arguments? but \d+ w|list is not a Module subclass"
    r"|cannot assign '.*' as parameter|Dimension out of range .* but got -?\d\d"
)
_TYPE_CHECKERS = ("jaxtyping", "beartype", "typeguard")
_TOO_SHORT = re.compile(
    "Kernel size can't be greater|Output size is too small|computed output size"
)
_PLAIN_VALUE = re.compile(r"'(int|float|str|bool|dict|Unknown|Vocabulary|AnyConfig)'")


def missing_keywords(error: BaseException) -> list[str]:
    """Return the arguments that a call such as `super().__init__(**kwargs)` lacked."""
    found = re.search(r"missing \d+ required [\w-]+ arguments?: (.*)", str(error))
    return (
        re.findall(r"'(\w+)'", found[1]) if found and _ended_at(error, "CALL_FUNCTION_EX") else []
    )


def is_precondition(error: BaseException) -> bool:
    """Whether the model's own `assert`, `raise`, checked annotation or kernel refused the call."""
    if type(error).__module__.partition(".")[0] in _TYPE_CHECKERS or _TOO_SHORT.search(str(error)):
        return True
    return _ended_at(error, "RAISE_VARARGS") and not isinstance(error, NotImplementedError)


def _ended_at(error: BaseException, instruction: str) -> bool:
    """Whether an error arose at this bytecode instruction, in the user's own code."""
    if not (frames := [frame for frame, _ in walk_tb(error.__traceback__)]):
        return False
    last = frames[-1]
    is_there = dis.opname[last.f_code.co_code[last.f_lasti]] == instruction
    return is_there and is_users(last.f_globals.get("__name__", ""))


def fails_on_any_input(error: BaseException) -> bool:
    """Whether no other argument could have helped, as with a misspelt name or an unwritten part."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    if "super().__init__()" in str(error):
        return True
    if not any(is_users(frame.f_globals.get("__name__", "")) for frame in frames):
        return False
    if type(error) is NameError:  # a size may be a global that another file sets
        *_, (frame, _) = walk_tb(error.__traceback__)
        name = error.name or ""
        return stand_in(name) is None and not _is_set_elsewhere(name, frame.f_globals)
    if isinstance(error, UnboundLocalError):
        return _is_read_too_soon(error)
    if isinstance(error, AttributeError) and _is_never_set(error):
        return True
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return not is_users(error.obj.__name__)  # another library's may be in another version
    if isinstance(error, AttributeError) and isinstance(error.obj, nn.Module | Tensor):
        cutoff = 0.75 if isinstance(error.obj, nn.Module) else 0.93  # it may want no tensor here
        return bool(get_close_matches(error.name or "", dir(error.obj), cutoff=cutoff))
    is_unwritten = isinstance(error, NotImplementedError) and "backend" not in str(error)
    return is_unwritten or _OWN_SLIP.search(str(error)) is not None


def _is_read_too_soon(error: UnboundLocalError) -> bool:
    """Whether no earlier line sets the variable, so that no other branch would have."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    steps = (step for step in dis.get_instructions(frame.f_code) if step.offset < frame.f_lasti)
    return not any("STORE" in step.opname and repr(step.argval) in str(error) for step in steps)


def _is_never_set(error: AttributeError) -> bool:
    """Whether one of the user's modules lacks an attribute that none of their code sets."""
    kind = error.obj if isinstance(error.obj, type) else type(error.obj)
    if not (issubclass(kind, nn.Module) and is_users(kind.__module__) and error.name):
        return False
    bases = (base for base in kind.__mro__ if is_users(base.__module__))
    methods = (inspect.unwrap(f) for base in bases for f in vars(base).values() if callable(f))
    codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
    for step in (step for code in codes for step in dis.get_instructions(code)):
        is_stored = step.argval == error.name and step.opname in ("STORE_ATTR", "LOAD_CONST")
        if is_stored or step.argval in ("setattr", "__setattr__", "__dict__", "vars", "add_module"):
            return False
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    running = (frame.f_code for frame in frames if is_users(frame.f_globals.get("__name__", "")))
    files = {code.co_filename for code in (*codes, *running)}
    texts = ["".join(linecache.getlines(file)) for file in files]
    if any("setattr(" in text for text in texts):
        return False
    return not _is_set_elsewhere(error.name, namespace_of(kind), *texts)


def _is_set_elsewhere(name: str, names: dict[str, Any], *own: str) -> bool:
    """Whether a file of the project sets an attribute or a global from outside, to set it up."""
    texts = [*own, *(text for _, text in files_near(names))]
    texts += [related_text(names["__scope__"])] if "__scope__" in names else []
    by_name = r"setattr\([^,()]+, *|(?<!self)\.(register_\w+|add_module)\( *"
    setter = re.compile(rf"(?<!self)\.{name} *=[^=]|({by_name})['\"]{name}['\"]")
    return any(map(setter.search, texts))


def is_the_machines(error: BaseException) -> bool:
    """Whether it failed for want of a library, a file or a device."""
    return isinstance(error, ImportError | OSError) or bool(
        re.search("CUDA|MPS|No such file", str(error))
    )


def may_be_about_an_argument(error: BaseException) -> bool:
    """Whether Python objects to a value that we may have passed, or to a field that we left out."""
    if isinstance(error, AttributeError) and error.obj is not None:
        return type(error.obj) is not tuple  # we pass none, but many a part returns one
    is_about_a_value = isinstance(error, TypeError) and _PLAIN_VALUE.search(str(error))
    return isinstance(error, KeyError | NameError) or bool(is_about_a_value)
