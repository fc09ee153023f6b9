"""One way to call any model: batch-first inputs in, batch-first logits out."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from tracer.user_models.calling import feed
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.conventions import (
    CROSS_MASK,
    EMBEDDING,
    MASK,
    MEMORY,
    TARGET,
    is_named,
)
from tracer.user_models.calling.feed import Extra, Given, Role
from tracer.user_models.calling.masks import Mask, Side
from tracer.user_models.calling.results import LossInput, floats, logits_in
from tracer.user_models.calling.templates import fill
from tracer.user_models.stated import Example


@dataclass(frozen=True)
class Inputs:
    """Tokens (batch, length), or for a part vectors (batch, length, d_model)."""

    source: Tensor  # the only input of a model with one stack
    target: Tensor | None = None
    real: Tensor | None = None  # False where the source is padding

    def of(self, side: Side) -> Tensor:
        return self.target if side == "target" and self.target is not None else self.source


@dataclass(frozen=True)
class Call:
    """How one model is called."""

    module: nn.Module
    roles: Mapping[str, Role]  # what each argument is given
    vocabs: Mapping[Side, int | None]  # one entry for each input; None if it takes vectors
    lengths: Mapping[str, int]  # a batch, a source and a target length unlike the model's sizes
    width: int  # of the model's own vectors
    masks: tuple[Mask, ...] = ()
    methods: tuple[str, ...] = ("forward",)  # or the two halves, such as encode and decode
    head: str | None = None  # the attribute that gives logits, if forward stops short of them
    sequence_first: bool = False
    unbatched: bool = False  # it takes one sequence with no batch axis, so our batch is always 1
    causal: bool | None = None  # whether the last stack is meant to be; None if nothing tells
    pad: int | None = None
    signal: tuple[int, ...] = ()  # one example's shape, if the source is an image or a sound
    heads: int = 0  # if it is a bare attention that takes its inputs already split into heads
    fixed: Mapping[str, object] = field(default_factory=dict)  # arguments to pass as they are
    target_pad: int | None = None
    d_k: int = 0  # for a table of rotary angles
    features: int = 0  # the width of the source's vectors, if it isn't the model's own
    target_features: int = 0
    extras: Mapping[str, Extra] = field(default_factory=dict)  # for positions and segments
    given: Mapping[str, Given] = field(default_factory=dict)
    template: Example | None = None  # where the arguments go, if they are not plain keywords
    returns_loss: bool = False  # and nothing else, so the logits are taken from cross-entropy
    needs: Literal["", "equal lengths", "these lengths", "these sizes"] = ""  # see `lengths`
    example: Mapping[str, int] = field(default_factory=dict)  # the sizes that the user stated
    is_users: bool = False  # every argument is as the user passed it, masks included
    warm_up: "WarmUp | None" = None  # makes or fills the cache that a pass needs

    @property
    def two_stacks(self) -> bool:
        return "target" in self.vocabs

    @property
    def is_whole(self) -> bool:
        """Whether it is a whole model. A part reads vectors of the model's own width."""
        is_raw = bool(self.signal) or self.features not in (0, self.width)
        is_raw = is_raw and not has_no_matrix(self.module)
        return (any(self.vocabs.values()) or is_raw) and not self.is_table

    @property
    def is_table(self) -> bool:
        """Whether it only embeds tokens or positions, by its name and its lack of layers."""
        is_named_so = is_named(type(self.module).__name__, EMBEDDING)
        return is_named_so and not any(isinstance(p, nn.Linear) for p in self.module.modules())

    @property
    def last(self) -> Side:
        """The input whose positions the output has."""
        return "target" if self.two_stacks else "source"

    @property
    def memories(self) -> list[str]:
        """The arguments that take the encoder's output."""
        return [
            name for name, role in self.roles.items() if role == "source" and is_named(name, MEMORY)
        ]

    def __call__(self, inputs: Inputs) -> Tensor:
        """The logits as (batch, length, vocab), or as (batch, vocab) if there is one a row."""
        return self.read(self.run(inputs), inputs)

    def extent(self, inputs: Inputs, side: Side) -> tuple[int, int]:
        """The batch size, and how many positions this side has."""
        batch, length = inputs.of(side).shape[:2]
        return batch, self.lengths["source"] if self.signal and side == "source" else length

    def nearest(self, batch: int, source_len: int, target_len: int) -> tuple[int, int, int]:
        """Return these sizes, but for any that the model doesn't let vary."""
        if self.needs == "equal lengths":
            return batch, source_len, source_len
        batch = self.lengths["batch"] if self.needs == "these sizes" else batch
        if self.needs:
            return batch, self.lengths["source"], self.lengths["target"]
        return batch, source_len, target_len

    def sample(
        self, batch: int = 0, source_len: int = 0, target_len: int = 0, seed: int = 0
    ) -> Inputs:
        """Random inputs with no padding in them. A size left at 0 is taken from `lengths`."""
        generator = torch.Generator().manual_seed(seed)
        batch = 1 if self.unbatched else batch or self.lengths["batch"]
        lengths = {"source": source_len, "target": target_len}
        rows = (
            feed.draw(self, side, batch, lengths[side] or self.lengths[side], generator)
            for side in self.vocabs
        )
        return Inputs(*rows)

    def weight(self) -> Tensor:
        """Return a tensor with the model's device and dtype."""
        return next((p for p in self.module.parameters() if p.is_floating_point()), torch.ones(0))

    def run(self, inputs: Inputs) -> object:
        """Return whatever the model returns."""
        with self.warmed_up(inputs) as call:
            return call.invoke(call.arguments(inputs))

    def warmed_up(self, inputs: Inputs) -> AbstractContextManager["Call"]:
        """Return a block in which the model is ready for one pass, by the call that it gives."""
        return (
            self.warm_up(replace(self, warm_up=None), inputs) if self.warm_up else nullcontext(self)
        )

    def invoke(self, arguments: Mapping[str, object]) -> object:
        """Call the model on arguments that `arguments` made."""
        if not self.returns_loss:
            result = self._through_methods(arguments)
            return getattr(self.module, self.head)(next(floats(result))) if self.head else result
        with LossInput() as loss:
            result = self._through_methods(arguments)
        return loss.logits, result

    def invoke_with(self, inputs: Inputs, extra: Mapping[str, object]) -> object:
        """Call the model with other values for some arguments, such as its labels or its cache."""
        if self.warm_up:
            with self.warmed_up(inputs) as call:
                return call.invoke_with(inputs, extra)
        call = self
        if self.template:
            given = dict(zip(parameters(self.module.forward), self.template.args, strict=False))
            call = replace(self, template=Example((), {**given, **self.template.kwargs, **extra}))
        return call.invoke({**self.arguments(inputs), **extra})

    def _through_methods(self, arguments: Mapping[str, object]) -> object:
        if self.template:
            example = fill(self.template, arguments)
            return self.module(*example.args, **example.kwargs)
        result: object = None
        for method in self.methods:
            names = argument_names(self.module, method)
            if result is not None:
                arguments = {**arguments, **dict.fromkeys(self.memories, next(floats(result)))}
            passed = {own: arguments[name] for name, own in names.items() if name in arguments}
            result = (self.module if method == "forward" else getattr(self.module, method))(
                **passed
            )
        return result

    def arguments(self, inputs: Inputs) -> dict[str, object]:
        """Return the model's arguments, by its own names."""
        return feed.arguments(self, inputs)

    def queries(self, mask: Mask, inputs: Inputs) -> int:
        """Return how many rows a square mask has."""
        is_cross = is_named(mask.name, CROSS_MASK) or [*self.roles.values()].count("source") > 1
        return self.extent(inputs, self.last if is_cross else mask.side)[1]

    def read(self, result: object, inputs: Inputs) -> Tensor:
        return logits_in(self, result, *self.extent(inputs, self.last))

    def unflattened(self, rows: Tensor, batch: int, length: int) -> Tensor:
        return rows.reshape(*((length, batch) if self.sequence_first else (batch, length)), -1)


WarmUp = Callable[[Call, Inputs], AbstractContextManager[Call]]


def has_no_matrix(module: nn.Module) -> bool:
    """Whether it takes vectors of any width, as a bare attention or a sum of two tensors does."""
    return all(weight.ndim < 2 for weight in module.parameters())


def method_of(module: nn.Module, name: str) -> Callable[..., object]:
    """Return a method, or the `forward` of a submodule such as `encoder`."""
    found: Callable[..., object] = getattr(module, name)
    return found.forward if isinstance(found, nn.Module) else found


def argument_names(module: nn.Module, method: str) -> dict[str, str]:
    """Return a method's parameters, each under a name that says which half it belongs to."""
    names = [*parameters(method_of(module, method))]
    if method not in ("decode", "decoder"):
        return {name: name for name in names}
    tokens = [name for name in names if not is_named(name, f"{MEMORY}|{MASK}")]
    is_clear = any(is_named(name, TARGET) for name in tokens)  # as in decode(src, memory, tgt)
    renamed = {"mask", *([] if is_clear else tokens[:1])}
    return {f"tgt_{name}" if name in renamed else name: name for name in names}
