"""The model under examination: our own copy, with its weights drawn afresh.

It runs in float64, or in float32 if it insists.
"""

import copy
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tracer.probes.capacity import lift_capacities
from tracer.probes.run import Run, compute, gap, record, record_graph
from tracer.probes.verdicts import CannotCheck
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.masks import Mask, Side
from tracer.user_models.failure import FAILURES
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.structure import Structure
from tracer.user_models.preserve import submodules, tensors

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Subject:
    """Takes over `call.module`, which must not be the user's own."""

    def __init__(self, built: Built, call: Call, twin: Built | None) -> None:
        self.built, self.call = built, call
        self.module = call.module
        self.parts = submodules(self.module)
        self.trainable = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        # A norm's gain is known by starting at 1, so look before the weights are redrawn.
        self.gains = [n for n, p in self.trainable.items() if not is_lazy(p) and p.eq(1).all()]
        self.zeros = {id(p) for p in self.trainable.values() if not is_lazy(p) and not p.any()}
        self.fresh = twin.module if twin and not _was_loaded(self.module, twin.module) else None
        self._redraw(tensors(twin.module) if twin else {})
        self.inputs = call.sample()
        lift_capacities(self.parts.values(), self._runs)
        # Some models apply their causal mask only in training, so look there if it can be done.
        self.training = True
        self.repeatable = self._repeats()
        if not self.repeatable and not self._runs():
            for tensor in tensors(self.module).values():
                if tensor.dtype == torch.float64 and tensor.is_leaf:
                    tensor.data = tensor.detach().float()
            self.inputs = call.sample()
            self.repeatable = self._repeats()
        if not self.repeatable:
            self.training = False
            self.repeatable = self._repeats()

    def _redraw(self, twins: dict[str, Tensor]) -> None:
        """Draw larger weights. With the usual ones a real leak can be too faint to see."""
        generator = torch.Generator().manual_seed(0)
        buffers = {id(b) for part in self.parts.values() for b in part.buffers(recurse=False)}
        gains = {id(part.weight) for part in self.parts.values() if isinstance(part, nn.LayerNorm)}
        for path, tensor in tensors(self.module).items():
            if not tensor.is_floating_point() or not tensor.is_leaf:
                continue
            # A plain tensor that another seed changes is a weight that was never registered.
            twin = twins.get(path, tensor)
            is_unset = twin is not tensor and not is_lazy(twin) and bool(twin.isnan().any())
            is_random = not is_unset and not torch.equal(tensor, twin)
            is_weight = isinstance(tensor, nn.Parameter) or (
                is_random and id(tensor) not in buffers
            )
            tensor.data = tensor.detach().double()
            if is_unset:
                tensor.data = tensor.data.masked_fill(twin.isnan(), 0)
            if tensor.requires_grad and (is_random or not _may_be_sinusoids(tensor)):
                noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32).double()
                is_matrix = tensor.squeeze().ndim > 1 and id(tensor) not in gains
                tensor.data = noise / self.call.width**0.5 if is_matrix else tensor.data + noise / 5
            tensor.requires_grad_(tensor.requires_grad or is_weight)

    def _runs(self) -> bool:
        with suppress(*FAILURES):
            self.logits(self.inputs, training=False)
            return True
        return False

    def _repeats(self) -> bool:
        """Return whether two seeds give the same logits, and in training with no random choice."""
        python, is_same = random.getstate(), False
        with suppress(*FAILURES):
            other = self.logits(self.inputs, seed=1)
            with suppress(*FAILURES):  # the recorded pass is needed anyway, so it goes first
                is_same = not gap(other, self.base.logits)
            is_same = is_same or not gap(other, self.logits(self.inputs))
        if is_same and not (self.training and _drew_at_random(python)):
            return True
        vars(self).pop("base", None)
        return False

    def logits(
        self, inputs: Inputs, *, training: bool | None = None, faithful: bool = False, seed: int = 0
    ) -> Tensor:
        self._set_mode(training)
        return compute(self.call, inputs, faithful, seed)

    def value_of(self, op: Op, inputs: Inputs) -> Tensor:
        """Return what an op of the usual run gives for other inputs. Nothing after it is run."""
        self._set_mode(None)
        twin = record_graph(self.call, inputs, ops=op.index)[1].ops[: op.index][-1]
        if (twin.name, twin.shape) != (op.name, op.shape):
            raise CannotCheck("it runs other operations on other tokens")
        return twin.value

    def resized(self, inputs: Inputs) -> Tensor | None:
        """Return the logits at these other sizes, if they can be compared with the usual ones."""
        with suppress(*FAILURES):  # a crash is not this probe's to report
            return self.logits(inputs) if self.repeatable else None
        return None

    def record(
        self, inputs: Inputs, *, training: bool | None = None, faithful: bool = False
    ) -> Run:
        self._set_mode(training)
        return record(self.call, inputs, faithful)

    def _set_mode(self, training: bool | None) -> None:
        wanted = self.training if training is None else training
        # In training a batch norm mixes examples by design. Only in a decoder is that a leak.
        predicts = self.call.causal and all(self.call.vocabs.values())
        frozen = [p for p in self.parts.values() if isinstance(p, _BATCH_NORMS) and not predicts]
        if any(p.training != (wanted and p not in frozen) for p in self.parts.values()):
            self.module.train(wanted)
            for norm in frozen:
                norm.eval()

    @cached_property
    def base(self) -> Run:
        return self.record(self.inputs)

    @cached_property
    def structure(self) -> Structure:
        held = {id(tensor) for tensor in tensors(self.module).values()}
        if self.base.graph.unseen - held:
            raise CannotCheck("part of it is compiled, so its operations can't be followed")
        return self.base.structure

    @property
    def is_whole(self) -> bool:
        """Whether it is a whole model. A part reads vectors."""
        return self.call.is_whole

    @property
    def predicts_tokens(self) -> bool:
        return self.base.logits.shape[-1] == self.call.vocabs["source"]

    @property
    def pad(self) -> int | None:
        """The source's padding id: the one that it states, or that it compares tokens with."""
        ids = (self.call.pad, *self.base.compared())
        return next((pad for pad in ids if pad in range(self.call.vocabs["source"] or 0)), None)

    @property
    def takes_padding_mask(self) -> bool:
        return any(mask.side == "source" and mask.pads for mask in self.call.masks)

    def padded(self, hidden: slice) -> Inputs:
        """Masked here, and filled with the padding id if there is one.

        The first row stays whole, so that a mask meant for another row shows.
        """
        real = torch.ones(self.inputs.source.shape[:2], dtype=torch.bool)
        real[1:, hidden] = False
        tokens = self.inputs.source
        source = tokens if self.pad is None else tokens.masked_fill(~real, self.pad)
        return replace(self.inputs, source=source, real=real)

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

    def told_to_be_causal(self, **switches: bool) -> "Subject":
        """The same model, given a causal mask as its argument, or else these switches."""
        other = copy.copy(self)
        other.call = replace(self.call, causal=not switches, fixed={**self.call.fixed, **switches})
        other.base = other.record(self.inputs)
        return other

    def given_padding(self, masks: list[Mask]) -> "Subject":
        """The same model, always given these masks. With one stack, they hide some last tokens."""
        other = copy.copy(self)
        # Any other mask that it can do without is left out, as ours might do the model's job.
        needed = (m for m in self.call.masks if m not in masks and (m.required or not m.implied))
        always = (replace(mask, required=True) for mask in masks)
        other.call = replace(self.call, masks=(*needed, *always))
        if not self.call.two_stacks:
            other.inputs = replace(self.inputs, real=self.padded(slice(-1, None)).real)
        other.base = other.record(other.inputs)
        return other

    def edited(self, side: Side, edit: Callable[[Tensor], Tensor]) -> Inputs:
        return replace(self.inputs, **{side: edit(self.inputs.of(side))})

    def changed(self, side: Side, *index: slice | int) -> Inputs:
        """The usual inputs, with other tokens at this index."""
        tokens = self.inputs.of(side).clone()
        fresh = self.call.sample(seed=1).of(side)
        tokens[index] = fresh.where(fresh != tokens, tokens.roll(1, 1))[index]  # neighbours differ
        if torch.equal(tokens, self.inputs.of(side)):
            raise CannotCheck("its vocabulary has no second token to change to")
        return self.edited(side, lambda _: tokens)


def _drew_at_random(python: object) -> bool:
    """Whether the last pass made a random choice, as of layers to drop, that two runs may share.

    `python` is the state that Python's generator had before it.
    """
    unused = torch.Generator().manual_seed(0).get_state()
    return random.getstate() != python or not torch.equal(torch.get_rng_state(), unused)


def _may_be_sinusoids(tensor: Tensor) -> bool:
    """Whether a weight has a cosine's largest value. A table may be left to learn from there."""
    return tensor.squeeze().ndim == 2 and bool(tensor.max() == 1 and -1 <= tensor.min() < 0)


def _was_loaded(module: nn.Module, twin: nn.Module) -> bool:
    """Whether some weight is uneven, and yet the same under another seed, as a trained one is."""
    pairs = zip(module.parameters(), twin.parameters(), strict=False)
    learned = ((own, other) for own, other in pairs if own.requires_grad and not is_lazy(other))
    return any(
        torch.equal(own, other) and len(torch.unique(own.detach())) > own.numel() / 2 > 1
        for own, other in learned
    )
