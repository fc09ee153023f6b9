"""Make the tensors that a call feeds a model: its inputs, and all that goes with them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tracer.user_models.calling.masks import Mask, Side

if TYPE_CHECKING:
    from tracer.user_models.calling.call import Call, Inputs

Rotary = Literal["turns", "cosines", "sines"]  # a table for each position and pair of features
Role = Literal["source", "target", "labels", "segments", "positions", "zero", "mode", Rotary]


class Extra(NamedTuple):
    """How an argument that goes with the tokens is made: their positions or their segments."""

    side: Side
    # (batch, length), (1, length), (length,) or (batch, length, width)
    form: Literal["ids", "shared", "row", "vectors"] = "ids"


class Given(NamedTuple):
    """A tensor of the user's whose meaning we don't know, which is cut to the size of each run."""

    tensor: Tensor
    axes: tuple[str, ...]  # batch, source, target, or empty for one that stays as it is

    def resized(self, sizes: Mapping[str, int]) -> Tensor:
        tensor = self.tensor
        for axis, name in enumerate(self.axes):
            if name:
                index = torch.arange(sizes[name], device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, index)
        return tensor.clone()


def draw(call: "Call", side: Side, batch: int, length: int, rng: torch.Generator) -> Tensor:
    """Return one side's random input, with the batch first."""
    weight, vocab = call.weight(), call.vocabs[side]
    signal = call.signal if side == "source" else ()
    if vocab is None:
        features = call.features if side == "source" else call.target_features
        shape = signal or (length, features or call.width)
        return torch.randn(batch, *shape, generator=rng).to(weight.device, weight.dtype)
    if signal:
        return torch.randint(vocab, (batch, *signal), generator=rng).to(weight.device)
    # The first few ids and the last are often special, and neighbours must differ.
    vocab = min(filter(None, call.vocabs.values()))  # so the wrong table is no crash
    usual = range(4, min(vocab - 1, 1000)) if vocab > 12 else range(int(vocab > 3), vocab)
    ids = [token for token in usual if token not in (call.pad, call.target_pad)] or [0]
    order = torch.rand(batch, len(ids), generator=rng).argsort()
    return torch.tensor(ids)[order[:, torch.arange(length) % len(ids)]].to(weight.device)


def arguments(call: "Call", inputs: "Inputs") -> dict[str, object]:
    """Return the model's arguments, by its own names."""
    made = {name: _argument(call, name, role, inputs) for name, role in call.roles.items()}
    made |= {mask.name: _mask(call, mask, inputs) for mask in call.masks}
    for name, given in call.given.items():
        sizes: dict[str, int] = {side: inputs.of(side).shape[1] for side in call.vocabs}
        tensor = given.resized({**sizes, "batch": len(inputs.source)})
        made[name] = tensor.to(call.weight().dtype) if tensor.is_floating_point() else tensor
    return made | {**call.fixed}


def _argument(call: "Call", name: str, role: Role, inputs: "Inputs") -> object:
    if role == "zero":
        return 0
    if role == "mode":
        return call.module.training
    if role == "source" and call.signal:
        return inputs.source.clone()
    if role == "source" or role == "target":
        return _laid_out(call, inputs.of(role))
    side, form = call.extras.get(name, Extra(call.last))
    tokens = inputs.of(side)
    if role == "labels":
        return _laid_out(call, tokens.roll(-1, 1))
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    if role in get_args(Rotary):
        angles = positions[:, None] * 1e-4 ** (
            torch.arange(0, call.d_k, 2).to(tokens.device) / call.d_k
        )
        turns = torch.polar(torch.ones_like(angles), angles)
        return {"turns": turns, "cosines": turns.real, "sines": turns.imag}[role].contiguous()
    if form == "row":
        return positions
    ids = (positions if role == "positions" else 0 * positions).expand(len(tokens), -1)
    if form != "vectors":
        return _laid_out(call, ids[:1] if form == "shared" else ids)
    speeds = torch.linspace(0.1, 2, call.width, device=tokens.device)
    return _laid_out(call, torch.sin(ids[..., None] * speeds).to(call.weight().dtype))


def _laid_out(call: "Call", tensor: Tensor) -> Tensor:
    """Return a tensor in the model's layout. It is a copy, since models write to inputs."""
    tensor = tensor.transpose(0, 1) if call.sequence_first else tensor
    tensor = tensor.squeeze(0) if call.unbatched else tensor
    if call.heads:
        tensor = tensor.reshape(*tensor.shape[:2], call.heads, -1).transpose(1, 2)
    return tensor.clone(memory_format=torch.contiguous_format)


def _mask(call: "Call", mask: Mask, inputs: "Inputs") -> Tensor | None:
    real = inputs.real if mask.side == "source" and mask.pads else None
    causal = bool(call.causal) and mask.side == call.last if mask.causal is None else mask.causal
    if real is None and not mask.required and (mask.implied or not (causal and mask.square)):
        return None
    if real is None:
        extent = call.extent(inputs, mask.side)
        real = torch.ones(extent, dtype=torch.bool, device=inputs.source.device)
    return mask.make(real, call.queries(mask, inputs), causal)
