"""The ways in which models take a mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from tracer.user_models.calling.conventions import PLAIN_MASK, is_named

Side = Literal["source", "target"]
Encoding = Literal["keep", "hide", "keep_float", "hide_float", "additive", "lengths"]

HIDDEN = -1e3  # a score at or below this is a masked one

# A layout has one letter an axis: batch, queries, keys, or 1.
_PADDING = ("bk", "b11k", "b1k")
_SQUARE = ("b1qk", "bqk", "qk")
_RARE = ("1qk", "11qk", "qkb", "qk1", "kb", "1kb")
_FLOATS = ("keep_float", "hide_float", "additive")
_AXES = {"b": "batch", "1": "1", "q": "queries", "k": "keys"}
_ENCODINGS: dict[Encoding, str] = {
    "keep": "True to keep",
    "hide": "True to hide",
    "keep_float": "1 to keep",
    "hide_float": "1 to hide",
    "additive": "-inf to hide",
    "lengths": "the real lengths",
}


@dataclass(frozen=True)
class Mask:
    """One mask argument: whose keys it hides, and in what form."""

    name: str
    side: Side
    layout: str = "bk"
    encoding: Encoding = "keep"
    required: bool = False
    implied: bool = False  # given None, the model makes a causal mask of its own
    causal: bool | None = None  # whether the user's own hides the future; None if it is ours
    dtype: torch.dtype | None = None  # of the user's own
    blank: bool = False  # the user's own is all zeros, so it doesn't show how it would hide a key

    @property
    def pads(self) -> bool:
        return "b" in self.layout

    @property
    def square(self) -> bool:
        return "q" in self.layout

    @property
    def is_for_padding_only(self) -> bool:
        """Whether it is named for padding, and no caller could put a causal mask in it."""
        if "pad" in self.name.lower():
            return self.pads and not self.square
        return self.layout in ("bk", "b") and is_named(self.name, PLAIN_MASK)

    def make(self, real: Tensor, queries: int, causal: bool) -> Tensor:
        """The mask for keys that are `real` (batch, keys) and not padding."""
        if self.encoding == "lengths":
            return real.sum(1)
        visible = real[:, None, :].repeat(1, queries if self.square else 1, 1)
        visible = visible.tril() if causal and self.square else visible
        # Put the axes in the layout's order, with those that it lacks last, at a size of 1.
        order = sorted(range(3), key=lambda axis: (self.layout + "bqk").index("bqk"[axis]))
        sizes = {"b": len(real), "1": 1, "q": queries, "k": real.shape[1]}
        visible = visible[: len(real) if self.pads else 1].permute(order)
        visible = visible.reshape([sizes[axis] for axis in self.layout])
        if self.encoding == "additive":
            return torch.zeros_like(visible, dtype=torch.get_default_dtype()).masked_fill(
                ~visible, -torch.inf
            )
        encoded = visible if self.encoding.startswith("keep") else ~visible
        is_float = self.encoding.endswith("float")
        return encoded.to(torch.get_default_dtype() if is_float else self.dtype or torch.bool)

    def forms(self, may_be_causal: bool, is_needed: bool = False) -> Iterator["Mask"]:
        """The forms that this argument may take, the likeliest first.

        An `attention_mask` is usually for padding. If it `is_needed` to hide the future, the square
        forms come straight after (batch, keys).
        """
        name = self.name.lower()
        if "mask" not in name and "len" in name:
            yield replace(self, layout="b", encoding="lengths")
            return
        layouts: tuple[str, ...]
        layouts = _SQUARE + _PADDING if may_be_causal and "pad" not in name else _PADDING + _SQUARE
        if name.endswith("attention_mask"):
            layouts = (*dict.fromkeys(("bk", *layouts)),) if is_needed else _PADDING + _SQUARE
        for group in (layouts, _RARE):
            for encoding in ("keep", "keep_float", "additive"):
                yield from (replace(self, layout=layout, encoding=encoding) for layout in group)

    def spelled(self) -> str:
        """The form, in words."""
        axes = ", ".join(_AXES[axis] for axis in self.layout)
        return f"`{self.name.lstrip('*')}` as ({axes}), {_ENCODINGS[self.encoding]}"

    def inverted(self) -> "Mask":
        return replace(self, encoding="hide" if self.encoding == "keep" else "hide_float")


def recognise(mask: Mask, tensor: Tensor, reals: list[Tensor], queries: int) -> Mask | None:
    """Return the form in which we would make the user's own mask, so that it can be resized.

    `reals` are the ways in which the example's keys may be padded. The polarity is the one that
    the user's mask has, even if the model reads it the other way.
    """
    is_float = tensor.is_floating_point()
    mask = replace(mask, required=True, dtype=None if is_float else tensor.dtype)
    forms = [form for form in mask.forms(True) if (form.encoding in _FLOATS) == is_float]
    forms += [form.inverted() for form in forms if form.encoding.startswith("keep")]
    values = tensor.masked_fill(tensor <= HIDDEN, -torch.inf) if is_float else tensor
    for form in (form for form in forms if len(form.layout) == tensor.ndim):
        for real, causal in product(reals, (False, True)):
            made = form.make(real, queries, causal)
            if made.shape == tensor.shape and torch.equal(made.to(values), values):
                return replace(form, causal=causal, blank=is_float and not tensor.any())
    return None
