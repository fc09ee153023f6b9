"""Note each call of a model and of a loss function, and work out which of them a loss came from."""

import inspect
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from tracer.user_models.calling.results import floats
from tracer.user_models.failure import is_out_of_memory, user_line
from tracer.user_models.loading.source_files import is_installed
from tracer.user_models.stated import Example
from tracer.user_models.watching.labels import Loss, read_loss, wrong_input

_METHODS = {"forward", "encode", "decode"}
_LOSSES = {F.cross_entropy.__code__, F.nll_loss.__code__}
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_KEPT = 16  # calls; each holds its graph

TraceFunction = Callable[[FrameType, str, Any], Any]


@dataclass(eq=False)
class ModelCall:
    """A call of a module that no other module made."""

    module: nn.Module
    method: str
    given: Example  # the very objects
    copied: Example  # as they were at the time, since a model may write to them
    location: str | None
    result: object = None
    raised: bool = False


@dataclass(eq=False)
class LossCall:
    """A call of torch's `cross_entropy` or `nll_loss`."""

    function: str
    input: Tensor
    location: str | None


@dataclass
class Watcher:
    """Listens through Python's tracing, which sees `model.forward(x)` and `model.encode(x)`."""

    calls: deque[ModelCall] = field(default_factory=lambda: deque(maxlen=_KEPT))
    losses: deque[LossCall] = field(default_factory=lambda: deque(maxlen=_KEPT))
    is_inside: bool = False  # a model is running

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Listen to this thread."""
        earlier = sys.gettrace()
        sys.settrace(self.on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def on_call(self, frame: FrameType, event: str, _: object) -> TraceFunction | None:
        code = frame.f_code
        if code.co_name in _METHODS and not self.is_inside and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nn.Module) and _is_model(module):
                return self._enter(module, frame)
        elif code.co_name in ("cross_entropy", "nll_loss") and code in _LOSSES:
            given = frame.f_locals["input"]
            if given.requires_grad:
                self.losses.append(LossCall(code.co_name, given, line_of(frame)))
        return None

    def _enter(self, module: nn.Module, frame: FrameType) -> TraceFunction:
        method = frame.f_code.co_name
        given = _arguments(getattr(module, method), frame)
        copies = tree_map_only(Tensor, lambda t: t.detach().clone(), (given.args, given.kwargs))
        call = ModelCall(module, method, given, Example(*copies), line_of(frame.f_back))
        self.calls.append(call)
        self.is_inside, frame.f_trace_lines = True, False

        def on_event(frame: FrameType, event: str, value: object) -> TraceFunction:
            if event == "return":
                self.is_inside, call.result = False, value
                call.raised = call.raised and value is None
            call.raised |= event == "exception"
            return on_event

        return on_event

    def calls_behind(self, loss: Tensor) -> list[ModelCall]:
        """Return the calls whose results a loss depends on, in order."""
        nodes = autograd_nodes(loss)
        return [c for c in self.calls if any(t.grad_fn in nodes for t in floats(c.result))]

    def read(self, loss: Tensor, result: object, location: str | None) -> Loss | None:
        """Return what a loss does with the logits in a model's result."""
        nodes = autograd_nodes(loss)
        behind = [call for call in self.losses if call.input.grad_fn in nodes]
        candidates = [*floats(result), *(c.input for c in behind if c.input.ndim == 2)]
        fault = wrong_input(behind[0].function, behind[0].input) if behind else ""
        location = behind[0].location if behind else location
        found = (read_loss(loss, logits, location, fault) for logits in candidates)
        return next(filter(None, found), None)


def line_of(frame: FrameType | None) -> str | None:
    """Return the line of the user's own files that is running in this frame, or that led to it."""
    frames = list(takewhile(_is_below_the_probes, traceback.walk_stack(frame)))
    own = (pair for pair in frames if not is_installed(pair[0].f_code.co_filename))
    return user_line(own) or user_line(frames)


def _is_below_the_probes(place: tuple[FrameType, int]) -> bool:
    """Return False at a probe's frame. What lies beyond it asked for the check, and is no model."""
    return not place[0].f_globals.get("__name__", "").startswith("tracer.probes")


def is_from_a_loss(error: BaseException) -> bool:
    """Return whether torch's `cross_entropy` or `nll_loss` refused what it was given."""
    frames = traceback.walk_tb(error.__traceback__)
    return not is_out_of_memory(error) and any(frame.f_code in _LOSSES for frame, _ in frames)


def _is_model(module: nn.Module) -> bool:
    is_wrapper = isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod")
    return not is_wrapper and next(module.parameters(), None) is not None


def _arguments(method: Callable[..., object], frame: FrameType) -> Example:
    """Return the arguments of a frame that has just started, without those left at a default."""
    names, starred, keywords, values = inspect.getargvalues(frame)
    defaults = {name: p.default for name, p in inspect.signature(method).parameters.items()}
    count = frame.f_code.co_argcount if starred else max(frame.f_code.co_posonlyargcount, 1)
    args = (*(values[name] for name in names[1:count]), *values.get(starred or "", ()))
    kwargs = {n: values[n] for n in names[count:] if values[n] is not defaults.get(n, ...)}
    return Example(args, kwargs | values.get(keywords or "", {}))


def autograd_nodes(*tensors: Tensor) -> set[Any]:
    """Return every node of autograd's graph behind some tensors."""
    nodes = set()
    queue = [tensor.grad_fn for tensor in tensors]
    for node in queue:
        if node is not None and node not in nodes:
            nodes.add(node)
            queue += [earlier for earlier, _ in node.next_functions]
    return nodes


def tensors_given(example: Example) -> list[Tensor]:
    leaves = tree_leaves((example.args, example.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
