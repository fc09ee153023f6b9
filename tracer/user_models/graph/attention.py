"""Find a softmax attention in a graph: its queries, keys and values, and its mask."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tracer.user_models.graph.graph import Op, by_index, carried, readers
from tracer.user_models.graph.operations import FUSED, SOFTMAXES


class SeenMask(NamedTuple):
    causal: bool | None = None  # None if the mask can't be seen, or has no name
    windowed: bool = False
    hidden: Tensor | None = None  # queries by keys, if it is causal or windowed


@dataclass(eq=False, repr=False)
class RecordedAttention:
    """One attention. `scores` and `weights` are None where torch computes them out of sight."""

    core: Op  # the softmax, or the fused call
    context: Op
    operands: tuple[Op, Op, Op]  # queries, keys and values
    scores: Op | None = None
    weights: Op | None = None
    key_axis: int = -1  # of the core, counted from the end

    @property
    def is_torchs(self) -> bool:
        """Whether it ran inside nn.MultiheadAttention."""
        return bool(self.core.torch_heads)

    @property
    def is_cross(self) -> bool:
        return "target" in self.operands[0].sides and "target" not in self.operands[1].sides

    @property
    def has_learned_queries(self) -> bool:
        """Whether its queries depend on none of the model's inputs."""
        return not self.operands[0].sides

    @property
    def first(self) -> Op:
        """The projection of the queries."""
        return self.operands[0].projection or self.scores or self.core

    @property
    def entry(self) -> Op:
        """What the queries are made from."""
        return self.read_by(0)

    @property
    def memory(self) -> Op:
        """What the keys are made from."""
        return self.read_by(1).origin

    def read_by(self, operand: int) -> Op:
        """Return the tensor that is projected into the queries (0), keys (1) or values (2)."""
        projection = self.operands[operand].projection
        return projection.inputs[0] if projection else self.operands[operand]

    @cached_property
    def projections(self) -> dict[Op, str]:
        """The projections into it, each with what it makes: "q", "kv", "qkv" and so on."""
        found: dict[Op, str] = {}
        for letter, operand in zip("qkv", self.operands, strict=True):
            for op in operand.products:
                if op.is_projection:
                    found[op] = found.get(op, "") + letter
        return found

    @property
    def keys(self) -> int:
        """How many keys each query has."""
        product = self.context.product
        return prod(product.summed) if product else self.operands[1].shape[-2]

    @property
    def rows(self) -> int:
        """How many queries there are, in all the examples and heads."""
        return prod(self.core.shape) // (self.keys if self.scores else self.core.shape[-1])

    @cached_property
    def mask(self) -> SeenMask:
        """The mask that was applied. One position shows none."""
        core = self.core
        if self.keys < 2:
            return SeenMask()
        if core.options.get("is_causal"):
            return SeenMask(True)
        if core.hidden is None:
            return SeenMask(False)
        if core.is_made_up or core.hidden.is_meta:
            return SeenMask()
        return _read_mask(torch.atleast_2d(core.hidden).movedim(self.key_axis, -1))  # type: ignore[no-untyped-call]


def find_attention(op: Op) -> RecordedAttention | None:
    """Return the attention that has this operation at its core, if there is one."""
    if op.name == FUSED:
        queries, keys, values = op.operands[:3]
        return RecordedAttention(op, op, (queries, keys, values)) if values.is_data else None
    if op.name not in SOFTMAXES:
        return None
    if not (data_products := [other for other in op.products if other.is_data_product]):
        return None
    # Residual attention adds the scores of earlier layers, which this layer's are made from.
    latest = max(data_products, key=by_index)
    own = (p for p in data_products if p is latest or p.ancestors & ~latest.ancestors)
    scores, after = min(own, key=by_index), list(carried(op))
    context = next((other for other in readers(after) if other.is_data_product), None)
    if not context or not context.product or all(factor in after for factor in context.factors):
        return None
    place = int(context.factors[0] not in after)
    # The keys' axis is the one that is summed away when the weights meet the values.
    axes = _axis_back_to(scores, context.factors[place], context.product.summed_axis(place))
    queries, keys = scores.factors
    if scores.product and (letters := scores.product.letters) and -axes[scores] <= len(letters[2]):
        key = letters[2][axes[scores]]
        queries, keys = (keys, queries) if key not in letters[1] else (queries, keys)
    weights = op if op.name == "softmax" else next((o for o in after if o.normalises), op)
    operands = queries, keys, context.factors[1 - place]
    key_axis = max(axes.get(op, -1), -len(op.shape))
    return RecordedAttention(op, context, operands, scores, weights, key_axis)


def _axis_back_to(scores: Op, op: Op, axis: int) -> dict[Op, int]:
    """Follow one axis of `op` back to the scores, and return where it is at each step."""
    axes = {op: axis}
    while op is not scores:
        behind = (source for source in op.inputs if scores in source.products)
        if not (source := min(behind, key=lambda source: source.is_statistic, default=None)):
            return axes | {scores: axis}
        op, axis = source, op.axis_in(source, axis)
        axes[op] = axis
    return axes


def _read_mask(hidden: Tensor) -> SeenMask:
    """Name the pattern in which scores are hidden. The keys are on the last axis."""
    if not hidden.any():
        return SeenMask(False)
    length = hidden.shape[-1]
    queries = [axis for axis, size in enumerate(hidden.shape[:-1]) if size == length]
    if not queries or length < 2:
        return SeenMask()
    always = hidden.movedim(queries[-1], -2).reshape(-1, length, length).all(0)
    if always.diagonal().any():
        return SeenMask()
    causal, windowed = not (~always).triu(1).any(), bool(always[-1, 0])
    windowed = windowed and (causal or (bool(always[0, -1]) and not always[1, 0]))
    if causal or windowed:
        return SeenMask(causal, windowed, always)
    return SeenMask(None if always.any() else False)
