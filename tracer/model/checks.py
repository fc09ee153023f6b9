"""Run-time shape checks: `@checked` for a method's signature, `step` for the values inside it.

Both go through jaxtyping and beartype, with the config's sizes bound. The tracer listens in on
the same calls (see `observing`); at any other time nothing is recorded.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from math import prod
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeVar, cast, get_args

from beartype.door import is_bearable
from jaxtyping import Shaped, jaxtyped
from torch import Tensor, nn

from tracer.errors import ShapeError

Method = TypeVar("Method", bound=Callable[..., Any])


class Part(nn.Module):
    """A module that knows its place in the model, and the sizes that its annotations name."""

    kind: ClassVar[str]

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.path = type(self).__name__  # until a Transformer adopts it


class Call:
    """One call of a checked method, and the size that each axis has in it."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.sizes = dict(part.sizes)

    def check(self, name: str, value: object, hint: Any) -> str | None:
        """Raise a ShapeError unless `value` fits `hint`. For a tensor, return its axes."""
        axes = _axes(hint, value.ndim) if isinstance(value, Tensor) else None
        if not self._fits(value, hint):
            where = f"{self.part.path}.{name}".lstrip(".")
            raise ShapeError(f"{where}: {self._mismatch(value, hint, axes)}")
        if axes and isinstance(value, Tensor):
            for axis, size in zip(axes.split(), value.shape, strict=False):
                self.sizes.setdefault(axis, size)
        return axes

    def _fits(self, value: object, hint: Any) -> bool:
        """Every layer asks the same questions, so remember those that jaxtyping has said yes to."""
        if not isinstance(value, Tensor):
            return is_bearable(value, hint)
        question = (hint, value.shape, value.dtype, *self.sizes.items())
        if question in _answered:
            return True
        with jaxtyped("context"):
            # jaxtyping takes any size for a name that it hasn't met, so show it the known ones.
            known = {axis: size for axis, size in self.sizes.items() if axis.isidentifier()}
            shape = SimpleNamespace(shape=tuple(known.values()), dtype="")
            isinstance(shape, _annotation(Any, " ".join(known)))
            if not is_bearable(value, hint):
                return False
        if len(_answered) > 10_000:
            _answered.clear()
        _answered.add(question)
        return True

    def _mismatch(self, value: object, hint: Any, axes: str | None) -> str:
        if not (axes and isinstance(value, Tensor)):
            return f"expected {hint}, got {type(value).__name__}"
        names, shape = axes.split(), tuple(value.shape)
        shapes = f"expected ({', '.join(names)}), got {shape}"
        if len(names) != len(shape):
            return f"it should have {len(names)} axes but has {len(shape)}; {shapes}"
        sizes = dict(self.sizes)
        for axis, size in zip(names, shape, strict=True):
            if axis.isidentifier():
                sizes.setdefault(axis, size)
            if (expected := evaluate(axis, sizes)) != size:
                return f"axis {axis} should be {expected} but is {size}; {shapes}"
        return f"expected {hint}, got {value.dtype}"


class Observer(Protocol):
    """Hears of each checked call, and of each tensor in it with its axes."""

    def enter(self, call: Call, inputs: Mapping[str, tuple[Tensor, str]]) -> None: ...
    def step(self, call: Call, name: str, value: Tensor, axes: str, over: str) -> None: ...
    def leave(self, call: Call, output: object, axes: str | None) -> None: ...


_answered: set[tuple[object, ...]] = set()
_call: ContextVar[Call] = ContextVar("call")
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def checked(method: Method) -> Method:
    """Check a Part's method against its annotations, on every call."""
    hints = inspect.get_annotations(method, eval_str=True)
    names = list(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def checked_method(part: Part, *args: object, **kwargs: object) -> object:
        call, observer = Call(part), _observer.get()
        outer = _call.set(call)
        try:
            inputs = {}
            for name, value in (*zip(names, args, strict=False), *kwargs.items()):
                if axes := call.check(name, value, hints.get(name, Any)):
                    inputs[name] = (cast(Tensor, value), axes)
            if observer:
                observer.enter(call, inputs)
            output = method(part, *args, **kwargs)
            axes = call.check("output", output, hints["return"])
            if observer:
                observer.leave(call, output, axes)
            return output
        except RuntimeError as error:  # torch met the wrong shape first, and knows no paths
            if not hasattr(error, "__notes__"):
                error.add_note(f"in {part.path or 'the model'}, where the sizes were {call.sizes}")
            raise
        finally:
            _call.reset(outer)

    return cast(Method, checked_method)


def step(name: str, value: Tensor, axes: str, over: str = "") -> Tensor:
    """Name a value inside a checked method, and check its axes.

    If it is the product of two computed tensors, `over` is the axis that was summed away.
    """
    call = _call.get()
    call.check(name, value, _annotation(Tensor, axes))
    if observer := _observer.get():
        observer.step(call, name, value, axes, over)
    return value


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    outer = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(outer)


def observed() -> bool:
    return _observer.get() is not None


def evaluate(axis: str, sizes: Mapping[str, Any]) -> Any:
    """The size of an axis such as "d_k", "heads*d_v" or "kv_rank+d_rope"."""
    return sum(
        prod(int(name) if name.isdigit() else sizes[name] for name in term.split("*"))
        for term in axis.split("+")
    )


@cache
def _annotation(array: Any, axes: str) -> Any:
    return Shaped[array, axes]


@cache
def _axes(hint: Any, ndim: int) -> str | None:
    """A hint's axes. Of a union's members, take the one with the right number of them."""
    members = [m.dim_str.strip() for m in get_args(hint) or [hint] if hasattr(m, "dim_str")]
    return min(members, key=lambda axes: len(axes.split()) != ndim, default=None)
