"""The model under examination: our own copy, in float64, with its weights drawn afresh."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tracer.coursework.probes.anatomy import Anatomy
from tracer.coursework.probes.graph import Op
from tracer.coursework.probes.recorder import Recorder, Steady
from tracer.coursework.probes.verdicts import CannotCheck
from tracer.tracing.foreign.calling import Call, Inputs
from tracer.tracing.foreign.construct import Built
from tracer.tracing.foreign.failure import FAILURES
from tracer.tracing.foreign.masks import Side
from tracer.tracing.foreign.preserve import submodules, tensors

TOLERANCE = 1e-6  # float64 rounds near 1e-15, and the faintest real leak is near 1e-3


def gap(one: Tensor, other: Tensor) -> float:
    """The largest difference between two tensors, or 0 if rounding can explain it."""
    one, other = (t.detach().nan_to_num(0, 0, 0) for t in (one, other))
    largest = float((one - other).abs().max())
    return largest if largest > TOLERANCE * float(one.abs().median() + other.abs().median()) else 0


@dataclass
class Run:
    """One recorded pass."""

    inputs: Inputs
    result: object  # all that the model returned
    logits: Tensor
    recorder: Recorder
    ops: list[Op]  # the data that leads to the logits
    sequence_first: bool

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.ops)

    def by_position(self, op: Op, tensor: Tensor | None = None) -> Tensor | None:
        """An op's value, or a tensor shaped like it, as (batch, length, width) if it can be."""
        tensor = op.value if tensor is None else tensor
        batch, length = self.inputs.of(side_of(op)).shape[:2]
        if tensor.ndim == 2 and len(tensor) == batch * length:
            tensor = tensor.reshape(
                *((length, batch) if self.sequence_first else (batch, length)), -1
            )
        lengths = (self.inputs.source.shape[1], self.inputs.of("target").shape[1])
        if tensor.ndim != 3 or tensor.shape[2] in lengths:
            return None
        layouts = (tensor, tensor.transpose(0, 1))
        return next((t for t in layouts if len(t) == batch and 0 <= length - t.shape[1] <= 1), None)

    def last(self, name: str) -> Op | None:
        return next((op for op in self.ops[::-1] if op.name == name), None)


def side_of(op: Op) -> Side:
    return "target" if "target" in op.sides else "source"


class Subject:
    """Takes over `call.module`, which must not be the user's own."""

    def __init__(self, built: Built, call: Call, twin: Built | None, resizable: bool) -> None:
        self.built, self.call = built, call
        self.resizable = resizable  # it runs at other batch sizes and lengths
        self.module = call.module
        self.parts = submodules(self.module)
        self.trainable = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self._redraw(tensors(twin.module) if twin else {})
        self.inputs = call.sample()
        # Some models apply their causal mask only in training, so look there if it can be done.
        self.training = True
        self.repeatable = self._repeats()
        if not self.repeatable:
            self.training = False
            self.repeatable = self._repeats()

    def _redraw(self, twins: dict[str, Tensor]) -> None:
        """At a usual initialisation a real leak can be too faint to see, or exactly zero."""
        generator = torch.Generator().manual_seed(0)
        buffers = {id(b) for part in self.parts.values() for b in part.buffers(recurse=False)}
        for path, tensor in tensors(self.module).items():
            if not tensor.is_floating_point() or not tensor.is_leaf:
                continue
            # A plain tensor that another seed changes is a weight that was never registered.
            is_stray = id(tensor) not in buffers and not torch.equal(
                tensor, twins.get(path, tensor)
            )
            tensor.data = tensor.detach().double()
            if tensor.requires_grad:
                noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32).double()
                is_matrix = tensor.squeeze().ndim > 1
                tensor.data = noise / self.call.width**0.5 if is_matrix else tensor.data + noise / 5
            tensor.requires_grad_(
                tensor.requires_grad or is_stray or isinstance(tensor, torch.nn.Parameter)
            )

    def _repeats(self) -> bool:
        try:
            return not gap(self.logits(self.inputs), self.logits(self.inputs, seed=1))
        except FAILURES:
            return False

    @contextmanager
    def _running(self, training: bool | None, seed: int) -> Iterator[None]:
        self.module.train(self.training if training is None else training)
        torch.default_generator.manual_seed(seed)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(default)

    def logits(
        self, inputs: Inputs, *, training: bool | None = None, dropout: bool = False, seed: int = 0
    ) -> Tensor:
        with self._running(training, seed), torch.no_grad(), Steady(dropout):
            return self.call(inputs)

    def record(self, inputs: Inputs, *, training: bool | None = None, dropout: bool = False) -> Run:
        given = {side: inputs.of(side).detach() for side in self.call.vocabs}
        for tensor in given.values():
            tensor.requires_grad_(tensor.is_floating_point())
        inputs = replace(inputs, **given)  # type: ignore[misc]
        recorder = Recorder({**given}, dropout)
        with ExitStack() as hooks, self._running(training, 0):
            for path, part in self.parts.items():
                for hook in recorder.follow(path, part):
                    hooks.enter_context(hook)
            with recorder:
                result = self.call.run(inputs)
                logits = self.call.read(result, inputs)
        return Run(
            inputs, result, logits, recorder, recorder.graph(logits), self.call.sequence_first
        )

    @cached_property
    def base(self) -> Run:
        return self.record(self.inputs)

    @property
    def anatomy(self) -> Anatomy:
        return self.base.anatomy

    @property
    def reads_tokens(self) -> bool:
        return any(self.call.vocabs.values())

    @property
    def pad(self) -> int | None:
        """The source's padding id: the one that it compares tokens with, or that it states."""
        if not self.call.vocabs["source"]:
            return None
        return next(iter(self.base.recorder.compared), self.call.pad)

    def states(self, inputs: Inputs, training: bool | None = None) -> Tensor:
        """The logits by position; or, if there is one set a row, the last vectors before them."""
        if self.base.logits.ndim == 3:
            usual = inputs is self.inputs and training in (None, self.training)
            logits = self.base.logits if usual else self.logits(inputs, training=training)
            if logits.ndim == 3:
                return logits
        run = self.record(inputs, training=training)
        for op in run.ops[::-1]:
            if (states := run.by_position(op)) is not None:
                return states
        raise CannotCheck("found no output for each position")

    def told_to_be_causal(self) -> "Subject":
        """The same model, given a causal mask as its argument."""
        other = copy.copy(self)
        other.call = replace(self.call, causal=True)
        other.base = other.record(self.inputs)
        return other

    def edited(self, side: Side, edit: Callable[[Tensor], Tensor]) -> Inputs:
        return replace(self.inputs, **{side: edit(self.inputs.of(side))})

    def changed(self, side: Side, *index: slice | int) -> Inputs:
        """The usual inputs, with other tokens at this index."""
        tokens = self.inputs.of(side).clone()
        tokens[index] = tokens.roll(1, 1)[index]  # neighbours always differ
        return self.edited(side, lambda _: tokens)
