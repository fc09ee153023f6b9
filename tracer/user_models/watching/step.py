"""A training step, seen as far as its backward pass: the real model, its call and its loss."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tracer.errors import CannotTell
from tracer.user_models.failure import Crash
from tracer.user_models.loading.guard import Stopped, side_effects_stopped
from tracer.user_models.stated import Observed, WatchedStep
from tracer.user_models.watching.joining import joined
from tracer.user_models.watching.labels import Loss
from tracer.user_models.watching.watcher import ModelCall, Watcher, line_of


class Watch(WatchedStep):
    """Runs a block as far as its first backward pass, and skips the rest of it."""

    def __init__(self) -> None:
        self.watcher = Watcher()
        self._exits = ExitStack()

    def __enter__(self) -> "Watch":
        others = set(threading.enumerate()) - {threading.current_thread()}
        self._exits.enter_context(stopping(self._leave_block, others))
        self._exits.enter_context(self.watcher.listening())
        return self

    def _leave_block(self, loss: Tensor) -> NoReturn:
        self.take(loss)
        self._exits.enter_context(side_effects_stopped())  # the block's `finally` may try to save
        raise Stopped("would train")

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        self._exits.close()
        if self.observed is None:
            self.take_last_call()
        return isinstance(error, Stopped)

    def take(self, loss: Tensor) -> None:
        """Keep the model, the call and the labels that a loss came from."""
        sys.settrace(None)
        location = line_of(sys._getframe())
        if not (calls := self.watcher.calls_behind(loss)):
            advice = (
                "it is cut off from the model, as by `detach`, `item` or `no_grad`"
                if self.watcher.calls
                else "no model was called before it, so take it out, or name the model as FILE:NAME"
            )
            raise CannotTell(f"{location}: this loss comes from no nn.Module; {advice}")
        self._keep(calls, self.watcher.read(loss, calls[-1].result, location))

    def take_last_call(self, loss_crash: Crash | None = None) -> None:
        """With no backward pass, keep the last call of a model, if there was one."""
        if self.watcher.calls:
            self._keep([self.watcher.calls[-1]], None, loss_crash)

    def _keep(self, calls: list[ModelCall], loss: Loss | None, crash: Crash | None = None) -> None:
        self.model, self.inputs = joined(calls)
        self.observed = Observed(calls[0].location, loss, crash)
        self.watcher.calls.clear()
        self.watcher.losses.clear()


@contextmanager
def stopping(stop: Callable[[Tensor], None], spared: set[threading.Thread]) -> Iterator[None]:
    """Call `stop` in place of a backward pass, in all threads but these."""
    backward, grad = torch.autograd.backward, torch.autograd.grad

    def stopped(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() in spared:
            return backward(tensors, *args, **kwargs)
        return stop(tensors if isinstance(tensors, Tensor) else tensors[0])

    def stopped_for_weights(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> object:
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        is_training = any(isinstance(given, nn.Parameter) for given in tree_leaves(inputs))
        if is_training and threading.current_thread() not in spared:
            stopped(outputs)
        return grad(outputs, inputs, *args, **kwargs)

    with patch.multiple(torch.autograd, backward=stopped, grad=stopped_for_weights):
        yield
