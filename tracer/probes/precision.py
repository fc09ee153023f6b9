"""Run a model in one dtype with its dropout off, so that a difference between runs is real."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tracer.user_models.graph.intercept import Interceptor
from tracer.user_models.graph.operations import (
    FUSED,
    TorchFunction,
    drops,
    name_of,
    overwrites,
    writes,
)

_CASTS = ("double", "float", "half", "bfloat16")


class InOneDtype(Interceptor):
    """If `faithful`, dropout stays on and NaNs are left to happen."""

    opens_attention = True

    def __init__(self, dtype: torch.dtype, faithful: bool = False) -> None:
        super().__init__()
        self.dtype, self.faithful = dtype, faithful
        self.saw_a_write = False

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if name == "set" or overwrites(func, kwargs):
            self.saw_a_write = True
        if name in ("get", "size", "dim") or (_is_plain(name) and self._fit(args, kwargs)):
            return func(*args, **kwargs)
        if not self.faithful and drops(name, args, kwargs):
            if name != FUSED:
                return args[0].clone()  # a new tensor, so that the graph shows where dropout stands
            kwargs = kwargs | {"dropout_p": 0.0}
        kept = 1 if writes(func) or name in ("set", "requires_grad") else 0
        wide: list[Any] = [*args[:kept], *map(self._cast, args[kept:])]
        if name == "softmax" and not self.faithful:
            # A row with every key at -inf would give NaN, and hide all other bugs behind it.
            wide[0] = wide[0].clamp(min=torch.finfo(self.dtype).min / 2)
        if name in _CASTS and func is not Tensor.__float__:
            return wide[0].to(self.dtype)
        func = _grouped_mm if name == "grouped_mm" else func
        return func(*wide, **{key: self._cast(value) for key, value in kwargs.items()})

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether no argument can need a cast, as in nearly every call."""
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is Tensor or kind is nn.Parameter:
                if value.dtype is not self.dtype:
                    return False
            elif kind not in (int, float, bool):
                return False
        return True

    def _cast(self, value: object) -> Any:
        """Cast the tensors that `.double()` can't reach, and the dtypes written into the code."""
        if isinstance(value, Tensor):
            is_other = value.dtype != self.dtype and value.is_floating_point()
            return value.to(self.dtype) if is_other else value
        if isinstance(value, torch.dtype):
            return self.dtype if value.is_floating_point else value
        return list(map(self._cast, value)) if type(value) is list else value


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Have `checkpoint(f, x)` just call f. A backward pass would rerun it outside our dtype.

    Users import that function by its name, so what it calls is replaced.
    """
    names = getattr(sys.modules.get("torch.utils.checkpoint"), "__dict__", {})
    plain = {
        "CheckpointFunction": SimpleNamespace(apply=lambda function, _, *args: function(*args)),
        "_checkpoint_without_reentrant_generator": lambda *_, **__: (step for step in [None]),
    }
    own = {name: names[name] for name in plain if name in names}
    names.update({name: plain[name] for name in own})
    try:
        yield
    finally:
        names.update(own)


@cache
def _is_plain(name: str) -> bool:
    """Return whether an operation runs as it is, once its arguments have the right dtype."""
    return name not in (FUSED, "softmax", "grouped_mm", *_CASTS) and "dropout" not in name


def _grouped_mm(rows: Tensor, matrices: Tensor, offs: Tensor, **_: object) -> Tensor:
    """Multiply each expert's rows by its matrix. torch's own has no float64 form."""
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
