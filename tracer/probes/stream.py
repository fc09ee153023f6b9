"""Probes of what each sublayer reads from the residual stream, and of what is done to it."""

import math

from tracer.probes.gradients import cells_at, gradient
from tracer.probes.layers import in_layers
from tracer.probes.run import Run, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply, Unusual
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.components import looks_up_tokens
from tracer.user_models.graph.graph import Op, upstream
from tracer.user_models.graph.operations import ACTIVATIONS, RECURRENT, SCALINGS
from tracer.user_models.graph.structure import Sublayer

_SUMS_IN_A_LAYER = 3
_NAMES = ("queries", "keys", "values")


def _joined(subject: Subject) -> list[Sublayer]:
    if joined := [sublayer for sublayer in subject.structure.sublayers if sublayer.total]:
        return joined
    raise DoesNotApply("it has no sublayer with a residual")


def wrong_input(subject: Subject) -> str:
    sublayers = in_layers(subject, _joined(subject))
    branches = {sublayer.output.origin: sublayer for sublayer in sublayers}
    totals = {sublayer.total for sublayer in sublayers}
    for sublayer in sublayers:
        read, stream = sublayer.entry.origin, sublayer.addends[0].origin
        is_cross = any(head.is_cross for head in sublayer.heads)
        name = "cross-attention" if is_cross else sublayer.kind
        if read is not stream and read in branches:
            seen = f"this {name} reads the bare output of the {branches[read].kind} before it"
            raise Bug(f"{seen}, and not its sum with the stream", sublayer.first)
        if read is not stream and is_cross:  # a feed-forward may, in a parallel layer
            seen = "this cross-attention takes its queries from before the self-attention"
            raise Bug(seen, sublayer.first)
        if read is not stream and stream in totals and sublayer.addends[0].last_norm:
            seen = f"this {name} reads the stream from before the last sum and its norm"
            raise Bug(seen, sublayer.first)
        for head in sublayer.heads:
            _check_same_norm(head)
    return "each sublayer reads the stream, and Q, K and V read the same norm of it"


def _check_same_norm(head: RecordedAttention) -> None:
    read = [head.read_by(operand) for operand in range(3)]
    if len(head.projections) < 2 or len({op.origin for op in read}) > 1:
        return
    normed = [name for name, op in zip(_NAMES, read, strict=True) if op.last_norm]
    if 0 < len(normed) < 3:
        raw = " and ".join(name for name in _NAMES if name not in normed)
        cure = (
            "Normalise once, and make all three from that: `h = norm(x)`, then `attend(h, h, h)`."
        )
        seen = f"the {' and '.join(normed)} read the normed input, but the {raw} the raw stream"
        raise Bug(seen, head.first, cure)


def embedding_scale(subject: Subject) -> str:
    firsts = {side_of(s.output): s.addends[0] for s in reversed(_joined(subject))}
    checked = False
    for stream in firsts.values():
        behind = upstream(stream, lambda op: op.is_product or op.normalises)
        lookups = [op for op in behind if looks_up_tokens(op) and op.learned]
        if len(lookups) == 1:
            _check_factor(stream, lookups[0])
            checked = True
    if not checked:
        raise DoesNotApply("no token's vector goes straight into the stream")
    return "the tokens' vectors are scaled as usual"


def _check_factor(stream: Op, lookup: Op) -> None:
    """Raise for the factors that slips give. Designs choose others, such as 10 or 12."""
    factor = float(gradient(stream, cells_at(stream, (0,) * len(stream.shape)), lookup).sum())
    d_model = stream.shape[-1]
    twice = "added twice, as by `x + f(x)` where f adds the positions to x already"
    slips = {
        d_model: "multiplied by d_model, not by its root",
        d_model**-0.5: "divided by √d_model, not multiplied by it",
        2: twice,
        2 * d_model**0.5: twice,
    }
    for slip, seen in slips.items() if not math.isclose(factor, d_model**0.5) else ():
        if math.isclose(factor, slip, rel_tol=1e-4):
            steps = [op for op in upstream(stream) if op.name in (*SCALINGS, "add")]
            scalings = [op for op in steps if op.name in SCALINGS and seen != twice]
            raise Unusual(f"the tokens' vectors are {seen}", [lookup, *steps, *scalings][-1])


def doubled_residual(subject: Subject) -> str:
    sublayers = _joined(subject)
    streams = {sublayer.addends[0].origin for sublayer in sublayers}
    totals = {sublayer.total for sublayer in sublayers}
    for op in subject.structure.ops:
        if op.name != "add" or len(op.inputs) != 2 or op in totals:
            continue
        early, late = sorted(op.inputs, key=lambda addend: addend.origin.index)
        # Designs that join two depths of the stream on purpose give the two sides weights.
        is_weighted = any(step.name in SCALINGS for step in early.since_origin)
        is_weighted |= late.origin.name == "sub"  # x + a·(f(x) − x) is a weighted mean
        is_branch = any(s.name in RECURRENT or "fft" in s.name for s in late.since_origin)
        is_inside = early.origin in streams and late.origin in totals
        is_inside &= not (is_weighted or is_branch)
        if is_inside and _sums_between(early.origin, late.origin, totals) <= _SUMS_IN_A_LAYER:
            raise Unusual("the stream is added again to a sum that already holds it", op)
    return "the stream is added once around each sublayer"


def _sums_between(early: Op, late: Op, totals: set[Op | None]) -> float:
    """Return how many residual sums carry `early` on to `late`, or infinity if none does."""
    behind = upstream(late, lambda op: op.is_product or op.index <= early.index)
    return len(totals.intersection(behind) - {early}) if early in behind else math.inf


def misplaced_dropout(subject: Subject) -> str:
    sublayers = _joined(subject)
    totals = {sublayer.total for sublayer in sublayers}
    carried = [sublayer.addends[0] for sublayer in sublayers]
    # Many models drop once more, between the last layer and the head.
    for end in carried if subject.is_whole else [*carried, subject.base.ops[-1]]:
        for op in end.since_origin if end.origin in totals else ():
            if op.drops:
                raise Unusual("dropout is applied to the residual stream, after the sum", op)
    for head in subject.structure.attentions:
        for op in (op for op in head.core.since_origin if op.drops and head.scores):
            cure = "Drop from the attention weights, after the softmax."
            raise Unusual("dropout is applied to the scores, before the softmax", op, cure)
    if subject.is_whole and subject.predicts_tokens:
        for op in (op for op in subject.base.ops[-1].since_origin if op.drops):
            cure = "Return the output layer's logits as they are."
            raise Unusual("dropout is applied to the logits", op, cure)
    _check_dropout_is_used(subject.base)
    return "no dropout is applied to the residual stream, the scores or the logits"


def _check_dropout_is_used(run: Run) -> None:
    """Raise if the model goes on with a tensor as it was before its dropout."""
    live, graph = set(run.ops), run.graph
    used = {*graph.returned, *(operand for op in graph.ops for operand in op.operands)}
    for op in (op for op in graph.ops if op.drops and op not in used and op not in live):
        if live.intersection(op.inputs) and not op.options.get("inplace"):
            cure = "Go on with what dropout returns: `x = self.dropout(x)`."
            raise Unusual("the result of this dropout is never used", op, cure)


def activated_branch(subject: Subject) -> str:
    for sublayer in _joined(subject):
        for op in sublayer.addends[1].since_origin:
            if op.name in ACTIVATIONS and op.origin is sublayer.output:
                raise Unusual(
                    f"{op.name} is applied after this {sublayer.kind}'s last projection", op
                )
    return "each sublayer ends with its projection, not with an activation"


def no_output_projection(subject: Subject) -> str:
    several = [s for s in _joined(subject) if s.heads and _count_heads(subject.base, s) > 1]
    if not several:
        raise DoesNotApply("it has no layer with several heads")
    for sublayer in several:
        if not sublayer.output.is_projection:
            seen = "the merged heads are added to the stream with no output projection"
            raise Unusual(seen, sublayer.total)
    return "the merged heads go through an output projection"


def _count_heads(run: Run, sublayer: Sublayer) -> int:
    """Return how many heads an attention has, whether they are modules or an axis."""
    head = sublayer.heads[0]
    batch, length = run.call.extent(run.inputs, side_of(head.context))
    return len(sublayer.heads) * round(head.rows / (batch * length))
