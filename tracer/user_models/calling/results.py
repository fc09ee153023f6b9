"""Find the logits in whatever a model returns."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from inspect import getsource
from textwrap import dedent
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional as F

from tracer.user_models.graph.intercept import Interceptor

if TYPE_CHECKING:
    from tracer.user_models.calling.call import Call


class Unreadable(ValueError):
    """The model ran, but what it returned has no logits of a known shape."""


class NoTensor(Unreadable):
    """The model returns a layer or a function, or its `forward` has no `return` with a value."""


class LossInput(Interceptor):
    """Keeps what cross-entropy is first given."""

    logits: Tensor | None = None

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.logits is None and func in (F.cross_entropy, F.nll_loss):
            self.logits = args[0]
        return func(*args, **kwargs)


def floats(result: object) -> Iterator[Tensor]:
    """The floating-point tensors in a tuple, dict or dataclass; any named logits come first."""
    if isinstance(result, Tensor):
        if result.is_floating_point():
            yield result
        return
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = {item.name: getattr(result, item.name) for item in fields(result)}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    elif hasattr(result, "logits") and not isinstance(result, Mapping):
        result = [result.logits]
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result, key=lambda key: "logit" not in str(key))]
    if isinstance(result, tuple | list) and set(map(type, result)) - {int, float}:  # no `tolist()`
        for item in result:
            yield from floats(item)


def logits_in(call: "Call", result: object, batch: int, length: int) -> Tensor:
    """Find the logits in what the model returned, and put the batch first."""
    found = [tensor for tensor in floats(result) if tensor.ndim or batch == 1]
    found.sort(key=lambda tensor: not tensor.ndim)  # a scalar is mostly a loss
    widths = {call.vocabs[call.last]}  # it may return its hidden states before its logits
    for tensor in sorted(found, key=lambda tensor: not widths & {*tensor.shape[-1:]}):
        if (logits := _batch_first(call, tensor, batch, length)) is not None:
            return logits
    if call.is_whole and not call.vocabs[call.last] and found and len(found[0]) == batch:
        return found[0].flatten(1)  # a forecast or an image, which has a length of its own
    if callable(result) or (result is None and _returns_nothing(call)):
        what = "None" if result is None else f"the {type(result).__name__} itself"
        raise NoTensor(f"it returns {what}, not a tensor")
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in found[:3]) or "no logits"
    raise Unreadable(f"it returns {shapes} for a batch of {batch} and a length of {length}")


def _returns_nothing(call: "Call") -> bool:
    with suppress(OSError, TypeError, SyntaxError):
        nodes = ast.walk(ast.parse(dedent(getsource(call.module.forward))))
        return not any(isinstance(node, ast.Return) and node.value for node in nodes)
    return False


def _batch_first(call: "Call", tensor: Tensor, batch: int, length: int) -> Tensor | None:
    if call.heads and tensor.ndim == 4:
        tensor = tensor.transpose(1, 2).flatten(2)
    if tensor.ndim == 2 and len(tensor) in {batch * length, batch * max(length - 1, 2)}:
        tensor = call.unflattened(tensor, batch, len(tensor) // batch)  # for cross-entropy
    if tensor.shape[:-1] in ((1, length), (length,)) and batch != length and call.is_table:
        return tensor.expand(batch, -1, -1)  # a table of positions, to be added by its caller
    if tensor.ndim < 3:
        is_squeezed = batch == 1 and tensor.ndim == 1
        return tensor.reshape(batch, -1) if len(tensor) == batch or is_squeezed else None
    if tensor.ndim > 3:
        return None
    orders = [(0, 1, 2), (1, 0, 2), (0, 2, 1)]
    for order in [orders[1], *orders] if call.sequence_first else orders:
        examples, positions, _ = (tensor.shape[axis] for axis in order)
        if examples == batch and positions in (length, length - 1):  # some shift the target
            return tensor.permute(order)
        if examples == batch and positions == length + 1 and not call.signal:
            return tensor.permute(order)[:, 1:]  # it puts a start token or a class token first
        if examples == batch and positions == 1:
            return tensor.permute(order)[:, 0]
    return None
