"""Find a model's parts in its graph by how they are wired, never by what they are called."""

from bisect import bisect
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal

from tracer.user_models.graph.attention import RecordedAttention, find_attention
from tracer.user_models.graph.experts import Mixture, find_mixtures
from tracer.user_models.graph.graph import (
    Graph,
    ModuleCall,
    Op,
    by_index,
    carried,
    readers,
    upstream,
)
from tracer.user_models.graph.operations import CASTS, NORMS, SCALINGS, SPREADS, SQUARES
from tracer.user_models.graph.recurrent import find_mixers


@dataclass(eq=False, repr=False)
class Sublayer:
    """An attention or a feed-forward, with the sum that joins it to its input."""

    kind: Literal["attention", "feed-forward"]
    openings: list[Op]  # the projections that read its input
    output: Op  # its last projection; if it has none, what it hands on
    heads: list[RecordedAttention] = field(default_factory=list)  # several, if each is a module

    @property
    def first(self) -> Op:
        return self.openings[0]

    @cached_property
    def entry(self) -> Op:
        """What it reads. Queries of low rank come through two projections.

        A short convolution may stand before any sublayer, with a residual of its own, and a
        condition may scale and shift its input, as in a DiT.
        """
        entry = self.first.inputs[0]
        sides = entry.origin.inputs if entry.origin.name == "add" else ()
        ahead = [op.origin for op in sides if op.origin.name == "conv1d"]
        ahead += [entry.origin] if self.heads and entry.origin.is_projection else []
        behind = upstream(entry, lambda op: op.is_product or op.normalises or op.is_residual)
        above = [op.inputs[0] for op in ahead] + [op for op in behind[::-1] if not op.is_residual]
        return next((op for op in (entry, *above) if _residual_sum(op, self.output)), entry)

    @cached_property
    def total(self) -> Op | None:
        """The residual sum."""
        return _residual_sum(self.entry, self.output)

    @cached_property
    def addends(self) -> tuple[Op, Op]:
        """The two sides of the residual sum: what went around, and what went through."""
        assert self.total
        around = next(op for op in self.total.inputs if _carries(self.entry.origin, op))
        return around, next(op for op in self.total.inputs if _carries(self.output, op))

    @property
    def growth(self) -> float:
        """A feed-forward's hidden width over its output's."""
        return prod(self.first.shape) / max(prod(self.output.shape), 1)


@dataclass(eq=False, repr=False)
class Norm:
    """A norm, whether it is torch's or written out."""

    core: Op  # the operation that normalises
    entry: Op  # the tensor that it reads
    output: Op  # after its gain and its shift

    @property
    def ops(self) -> list[Op]:
        behind = upstream(self.output, lambda op: op.index <= self.entry.index)
        return [op for op in behind if op.index > self.entry.index]

    @property
    def gains(self) -> list[Op]:
        """The learned tensors that multiply it."""
        fused = self.core.learned[:1] if self.core.name in NORMS else []
        return fused + [w for op in self.ops if op.name in SCALINGS for w in op.learned]

    @property
    def shifts(self) -> list[Op]:
        """The learned tensors that are added to it."""
        return [w for op in self.ops for w in op.learned if w not in self.gains]


class Structure:
    """The parts of a whole graph, or only those that lead to `output`."""

    def __init__(self, graph: Graph, output: Op | None = None) -> None:
        self.graph = graph
        self.ops = graph.link(output)

    @cached_property
    def attentions(self) -> list[RecordedAttention]:
        found = {a.context: a for op in self.ops if (a := find_attention(op))}
        return list(found.values())

    @cached_property
    def attention_sublayers(self) -> list[Sublayer]:
        """Heads that are modules of their own share one output, and so make one sublayer."""
        found: dict[Op, Sublayer] = {}
        for head in self.attentions:
            output = _attention_output(head)
            found.setdefault(output, Sublayer("attention", [head.first], output)).heads.append(head)
        return list(found.values())

    @cached_property
    def outputs(self) -> dict[RecordedAttention, Op]:
        """Each attention's heads, merged and projected."""
        return {head: own.output for own in self.attention_sublayers for head in own.heads}

    @cached_property
    def readers_of_an_encoder(self) -> list[RecordedAttention]:
        """The attentions whose keys come from one stack of attentions, and queries from a later.

        This shows an encoder and a decoder even where both begin with the same input.
        """
        places = [head.core.index for head in self.attentions]
        return [
            head
            for head in self.attentions
            if 0 < bisect(places, head.memory.index) < bisect(places, head.entry.index)
        ]

    @cached_property
    def mixtures(self) -> list[Mixture]:
        """The mixtures of experts."""
        return find_mixtures(self.graph)

    @cached_property
    def mixers(self) -> list[ModuleCall]:
        """The recurrent and convolutional sublayers."""
        routers = (op for mixture in self.mixtures for op in mixture.routers)
        return find_mixers(self.ops, (*(head.core for head in self.attentions), *routers))

    @cached_property
    def feed_forwards(self) -> list[Sublayer]:
        """Those of each expert too."""
        taken = {op for head in self.attentions for op in (*head.projections, self.outputs[head])}
        routers = {op for mixture in self.mixtures for op in mixture.routers}
        found: list[Sublayer] = []
        for op in self.ops:
            if op.is_projection and op not in taken and (ups := _openings(op, taken, routers)):
                sublayer = Sublayer("feed-forward", ups, op)
                if sublayer.total or (sublayer.growth > 1 and not self._is_head(sublayer, found)):
                    found.append(sublayer)
                    taken |= {*ups, op}
        return found

    def _is_head(self, mlp: Sublayer, earlier: list[Sublayer]) -> bool:
        """Whether an MLP comes after the last layer's own feed-forward, as a classifier does."""
        last = max((head.context.index for head in self.attentions), default=mlp.first.index)
        sums = (sublayer.total.index for sublayer in earlier if sublayer.total)
        return any(last < index <= mlp.entry.origin.index for index in sums)

    @cached_property
    def fused_feed_forwards(self) -> list[Sublayer]:
        """Those that open with an attention's own projection, as PaLM's do."""
        fused = {op for head in self.attentions for op in head.projections}
        return [
            Sublayer("feed-forward", list(ups), op)
            for op in self.ops
            if op.is_projection and op not in fused and (ups := op.inputs[0].products)
            if fused.issuperset(ups) and ups[0].inputs[0].shape == op.shape
        ]

    @cached_property
    def sublayers(self) -> list[Sublayer]:
        found = [*self.attention_sublayers, *self.feed_forwards]
        return sorted(found, key=lambda sublayer: sublayer.output.index)

    @cached_property
    def norms(self) -> list[Norm]:
        return [norm for op in self.ops if op.normalises and (norm := _norm(op))]


def _residual_sum(entry: Op, output: Op) -> Op | None:
    """Return the sum that first joins `output` to a path that goes around it from `entry`."""
    through: set[Op] = set()
    for op in carried(output):
        others = (source for source in op.inputs if source not in through)
        may_join = through and op.name != "cat"
        if may_join and any(_carries(entry.origin, source) for source in others):
            return None if op.name in SCALINGS else op  # a product of the two is a gate
        through.add(op)
    return None


def _carries(start: Op, end: Op) -> bool:
    """Return whether `start` reaches `end` without going through a product."""
    return start in upstream(end, lambda op: op.is_product or op.index <= start.index)


def _attention_output(attention: RecordedAttention) -> Op:
    """Return the projection of the merged heads, or the heads themselves if there is none."""
    if joined := _residual_sum(attention.entry, attention.context):
        return next(op for op in joined.inputs if _carries(attention.context, op))
    merged, entry = list(carried(attention.context)), attention.entry
    stream = entry.projection.inputs[0] if entry.projection else entry  # queries of low rank
    for op in readers(merged):
        widest = max(prod(other.shape) for other in (op.inputs[0], entry, stream))
        if op.is_projection and prod(op.shape) <= widest:  # a wider one opens the next part
            return _second_projection(entry, op) or op
    return merged[-1]


def _second_projection(entry: Op, first: Op) -> Op | None:
    """Return one more projection before the sum, as a linear layer after torch's attention is."""
    if _residual_sum(entry, first):
        return None
    following = (op for op in readers(carried(first)) if op.is_projection)
    return next((op for op in following if _residual_sum(entry, op)), None)


def _openings(last: Op, taken: set[Op], routers: set[Op]) -> list[Op]:
    """Return the projections that open the feed-forward that `last` closes, if it closes one."""
    ups = sorted(set(last.inputs[0].products) - routers, key=by_index)
    for _ in range(4):  # there may be more hidden layers
        if not all(op.is_projection and op not in taken for op in ups):
            break
        if all(op.inputs[0].shape == last.shape for op in ups):
            return ups
        read = {op.inputs[0].products for op in ups}
        ups = list(*read) if len(read) == 1 else []
    return []


def _norm(core: Op) -> Norm | None:
    entry = core.inputs[0].inputs[0] if core.name in ("tanh", "erf") else _fork(core)
    if len(entry.inputs) == 2 and entry.name == "sub" and entry.inputs[1].is_statistic:
        entry = _fork(entry)  # it subtracts the mean first
    norm = Norm(core, entry, core)
    if core.name in SCALINGS and not any(map(_measures_spread, norm.ops)):
        return None  # dividing by a plain sum makes a softmax, or the shares of experts
    if any(op.name == "softmax" for op in norm.ops):
        return None  # it is weighted by attention, in products that are written out as sums
    while len(norm.output.users) == 1 and _is_affine(norm.output.users[0]):
        norm.output = norm.output.users[0]
    return norm


def _fork(op: Op) -> Op:
    """Return the latest tensor that all of an operation's inputs are made from."""
    waiting = set(op.inputs)
    while len(waiting) > 1 and (latest := max(waiting, key=by_index)).inputs:
        waiting = (waiting - {latest}) | set(latest.inputs)
    return min(waiting, key=by_index)


def _measures_spread(op: Op) -> bool:
    is_square = (
        op.name == "mul" and len(op.inputs) == 2 and op.inputs[0].shape == op.inputs[1].shape
    )
    return is_square or op.name in SPREADS or op.name in SQUARES or op.name == "abs"


def _is_affine(op: Op) -> bool:
    """Return whether an operation is a cast, or applies a constant or a learned vector."""
    others = [operand for operand in op.operands if not operand.is_data]
    is_vector = all(prod(o.shape) in o.shape or not o.shape for o in others)
    is_elementwise = op.name in CASTS or op.name in SCALINGS or op.name in ("add", "addcmul")
    is_own = all(o.weights or prod(o.shape) == 1 for o in others)
    return is_elementwise and len(op.inputs) == 1 and is_vector and is_own
