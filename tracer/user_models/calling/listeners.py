"""What a trial pass shows: how far it got, which tables it read, and what its masks hid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from tracer.user_models.calling.masks import HIDDEN
from tracer.user_models.graph.intercept import Interceptor
from tracer.user_models.graph.operations import (
    FUSED,
    RECURRENT,
    TorchFunction,
    name_of,
    operands,
    tensors_in,
)
from tracer.user_models.preserve import tensors

# What a tensor was made from. A result takes the first of these that any operand has.
_ORIGINS = ("data", "guess", "target", "source")
_NONE = torch.tensor(False, device="cpu")  # no score is hidden


class Progress(Interceptor):
    """Follows the arguments through a pass. `origins` says which are tokens, vectors or guesses."""

    def __init__(self, arguments: Mapping[str, object], origins: Mapping[str, str]) -> None:
        super().__init__()
        self.steps = 0  # the operations that ran
        self.values = 0  # in all their results
        self.has_read = False  # whether an input was looked up or computed with
        self.tables: dict[str, int] = {}  # the rows of the first table that each side indexed
        self.keys = 0  # how many the first attention had
        self.failed_on_guess = False
        self.failed_on_input = False  # at the first use of one, or on looking floats up
        # The tensors are kept, so that their ids are not reused.
        self._origins = {
            id(value): (origins.get(name, "guess"), value)
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        origins = {self._origin(tensor) for tensor in operands(args, kwargs)}
        is_lookup = self._note_table(name, args, kwargs)
        self.failed_on_guess = "guess" in origins
        is_first_use = not self.has_read and not origins.isdisjoint(("data", "source", "target"))
        is_first_use |= name == "linear" and not origins.isdisjoint(("source", "target"))
        is_float_lookup = name in ("embedding", "one_hot") and "data" in origins and not self.tables
        self.failed_on_input = (is_first_use and not is_lookup) or is_float_lookup
        if name in RECURRENT:
            _check_recurrent_width(args)
        result = func(*args, **kwargs)
        self.failed_on_guess = self.failed_on_input = False
        if name in ("get", "size", "dim"):
            return result
        self.steps += 1
        self.values += result.numel() if isinstance(result, Tensor) and not result._is_view() else 0
        self.has_read |= is_lookup or "data" in origins
        self.keys = self.keys or _keys(name, args)
        if origin := "data" if is_lookup else next((o for o in _ORIGINS if o in origins), ""):
            self._origins |= {id(tensor): (origin, tensor) for tensor in tensors_in(result)}
        return result

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)  # type: ignore[no-untyped-call]
        self._origins.clear()

    def _origin(self, value: object) -> str:
        return self._origins[id(value)][0] if id(value) in self._origins else ""

    def _note_table(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether this operation looks tokens up, and note the size of the table."""
        if name == "embedding" and len(args) > 1:
            ids, rows = args[0], len(args[1])
        elif name == "one_hot":
            ids, rows = args[0], args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        elif name in ("getitem", "index_select") and args[0].requires_grad and args[0].ndim:
            # einx looks up in a flat view of the table, whose length is no vocabulary.
            table = args[0]._base if args[0].ndim == 1 and args[0]._is_view() else args[0]
            ids, rows = next(tensors_in(args[-1]), None), len(table)
        else:
            return False
        side = self._origin(ids)
        if side in ("source", "target") and rows > 0:
            self.tables.setdefault(side, rows)
        return side in ("source", "target")


def _check_recurrent_width(args: Sequence[Any]) -> None:
    """Raise if an LSTM's input has the wrong width. torch may not, for a packed sequence."""
    weights = [arg for arg in args if isinstance(arg, list)][-1]
    if (given := args[0].shape[-1]) != (wanted := weights[0].shape[-1]):
        raise RuntimeError(f"a recurrent layer that reads {wanted} features was given {given}")


def _keys(name: str, args: Sequence[Any]) -> int:
    """Return how many keys an operation attends to, or 0 if it is no attention."""
    if name == "softmax" and args[0].ndim > 2:
        return int(args[0].shape[-1])
    if name == FUSED:
        return int(args[1].shape[-2])
    return len(args[1]) if name == "multi_head_attention_forward" else 0


class HiddenScores(Interceptor):
    """Counts the masked scores that each operation gives. More padding must give more of them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[int] = []
        self.in_self_attention = False  # whether any was in a square matrix
        self.scores = 0, 0  # the axes and the cells of the largest softmax

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.in_self_attention |= bool(kwargs.get("is_causal"))
        if name_of(func) == "softmax":
            self.scores = max(self.scores, (result.ndim, result.numel()))
        if (hidden := _hidden(func, args, kwargs, result)) is not None:
            self.counts.append(0 if hidden is _NONE else int(hidden.count_nonzero()))
            is_square = hidden.ndim > 1 and hidden.shape[-1] == hidden.shape[-2]
            self.in_self_attention |= is_square and self.counts[-1] > 0
        return result


class Triangles(Interceptor):
    """Looks for a mask that parts earlier positions from later ones, rightly or not."""

    def __init__(self) -> None:
        super().__init__()
        self.made = False
        self.applied: set[bool] = set()  # for each that hid scores, whether it hid just the future

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = name_of(func)
        self.made |= name in ("tril", "triu")
        if isinstance(result, Tensor) and result.dtype == torch.bool:
            self.made |= is_triangle(result)
        if kwargs.get("is_causal"):
            self.applied.add(True)
        hidden = _hidden(func, args, kwargs, result)
        if name == "masked_fill" and len(args) > 1 and args[0].is_floating_point():
            hidden = args[1]
        if hidden is not None and is_triangle(hidden):
            self.applied.add(torch.equal(corner := _corner(hidden), corner.new_ones(5, 5).triu(1)))
        return result


def _hidden(
    func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any], result: object
) -> Tensor | None:
    """Return which scores an operation masks, if it gives any."""
    if name_of(func) == FUSED:
        result = kwargs.get("attn_mask")
        if isinstance(result, Tensor) and result.dtype == torch.bool:
            return ~result
    if "empty" in name_of(func):  # it may hold any numbers
        return None
    if isinstance(result, Tensor) and result.is_floating_point() and not result.is_meta:
        with suppress(RuntimeError):  # an empty tensor has no minimum, and vmap lets none be read
            if result.min().item() > HIDDEN:  # most are, and this is quicker
                return _NONE
        return result <= HIDDEN
    return None


def is_triangle(mask: Tensor) -> bool:
    """Whether the nonzero entries make a triangle, either way up and up to one diagonal off."""
    mask = mask.squeeze()
    if mask.is_meta or mask.ndim < 2 or not 4 < mask.shape[-1] == mask.shape[-2]:
        return False
    corner = _corner(mask)
    shapes = (corner.new_ones(5, 5).tril(diagonal) for diagonal in (-2, -1, 0, 1))
    return any(torch.equal(corner, shape) or torch.equal(~corner, shape) for shape in shapes)


def holds_a_triangle(module: nn.Module) -> bool:
    return any(is_triangle(held) for held in tensors(module).values() if not held.requires_grad)


def _corner(mask: Tensor) -> Tensor:
    mask = mask.squeeze()[..., :5, :5]
    return mask[(0,) * (mask.ndim - 2)] != 0
