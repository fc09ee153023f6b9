"""Probes of how the sublayers are joined: residuals, norms and activations."""

import re
from collections import Counter
from itertools import islice
from math import prod

from torch.nn.functional import silu

from tracer.probes.layers import in_layers, sublayers_of
from tracer.probes.run import gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.user_models.graph.graph import (
    ModuleCall,
    Op,
    carried,
    common_calls,
    downstream,
    readers,
    upstream,
)
from tracer.user_models.graph.operations import ACTIVATIONS, LINEAR, SCALINGS
from tracer.user_models.graph.structure import Sublayer

_ACTIVATED_GATE = re.compile(r"(swi|ge|re)_?glu", re.IGNORECASE)
_SWIGLU_STEPS = ("sigmoid", "silu", "relu", "mul", "add")
_MOST_STREAMS = 8
_NORM = re.compile(r"Norm(ali[sz]ation)?$")


def _counted(sublayers: list[Sublayer]) -> str:
    """Say which sublayers were found, since one of an unknown design would be missed."""
    counts = Counter(sublayer.kind for sublayer in sublayers).items()
    return " and ".join(f"the {n} {kind}s" if n > 1 else f"the {kind}" for kind, n in counts)


def missing_residual(subject: Subject) -> str:
    sublayers = in_layers(subject, sublayers_of(subject))
    for sublayer in sublayers:
        if not sublayer.total:
            if _mixes_streams(sublayer):
                raise DoesNotApply("it mixes several residual streams, as hyper-connections do")
            if _has_a_shortcut(sublayer):
                continue
            seen = f"the input of this {sublayer.kind} is never added to its output"
            raise Bug(seen, _call_site(sublayer, sublayers))
        around = sublayer.addends[0]
        if around.origin.learns and not around.learns:
            seen = f"the residual around this {sublayer.kind} is detached, so no gradient takes it"
            raise Bug(seen, sublayer.total, "Add the input as it is, with no `detach()`.")
        if _skips_from_norm(subject, sublayer):
            seen = f"the residual around this {sublayer.kind} is taken after its norm, not before"
            raise Bug(seen, sublayer.total)
    return f"a residual goes around {_counted(sublayers)}"


def _mixes_streams(sublayer: Sublayer) -> bool:
    """Return whether it reads a mix of several streams, or of the earlier sublayers' outputs.

    Those lie on a short axis beside a stream's usual three.
    """
    entry, op = sublayer.entry, sublayer.entry.origin
    is_short = op.product is not None and prod(op.product.summed) <= _MOST_STREAMS
    is_mixed = is_short and any(
        len(f.shape) == 4 and f.shape[-1] == entry.shape[-1] for f in op.inputs
    )
    is_stacked = any(op.name == "stack" for op in upstream(entry, lambda op: op.is_residual))
    joins_a_stack = any(user.name == "stack" for user in sublayer.output.users)
    return len(entry.shape) == 3 and (is_mixed or (is_stacked and joins_a_stack))


def _has_a_shortcut(sublayer: Sublayer) -> bool:
    """Return whether its input joins its output by `cat`, or is added through a projection."""
    stream = list(carried(sublayer.entry.origin))
    own = {*sublayer.openings, *(op for head in sublayer.heads for op in head.projections)}
    shortcuts = [op for op in readers(stream) if op.is_projection and op not in own]
    around = {"cat": set(stream), "add": {op for start in shortcuts for op in carried(start)}}
    after = islice(carried(sublayer.output), 1, None)
    return any(around.get(op.name, set()).intersection(op.inputs) for op in after)


def _call_site(sublayer: Sublayer, sublayers: list[Sublayer]) -> Op | ModuleCall:
    """Return the layer's call of a sublayer, which is where a missing sum belongs."""
    calls = common_calls(sublayer.first, sublayer.output)
    others = {call for other in sublayers if other is not sublayer for call in other.output.calls}
    return calls[-1] if calls and calls[-1].path and calls[-1] not in others else sublayer.output


def _unnormed(start: Op) -> list[Op]:
    return list(downstream(start, lambda op: op.is_product or op.normalises))


def _post_norm(start: Op) -> Op | None:
    """The norm that everything made from `start` must pass through."""
    raw = _unnormed(start)
    branches = set(downstream(start)) - set(raw)
    is_bypassed = any(other in branches for op in raw for other in op.inputs)
    if is_bypassed or readers(raw) or not all(op.users for op in raw):
        return None
    return next(user for op in raw for user in op.users if user.normalises)


def _has_own_norm(sublayer: Sublayer) -> bool:
    """Return whether its branch has a norm: before it (pre-LN), or after it, ahead of the sum."""
    around, through = sublayer.addends
    before = sublayer.entry.last_norm
    return bool(through.last_norm) or (before is not None and before is not around.last_norm)


def _skips_from_norm(subject: Subject, sublayer: Sublayer) -> bool:
    """Return whether it is `x = norm(x); x = x + f(x)`, in a layer that isn't post-LN."""
    norm = sublayer.addends[0].last_norm
    if not sublayer.total or not norm or _has_own_norm(sublayer):
        return False
    layer = set(common_calls(norm, sublayer.total))
    after = _post_norm(sublayer.total)
    if after and layer <= set(after.calls):
        return False
    sums = {s.total for s in subject.structure.sublayers if s.total and layer <= set(s.total.calls)}
    norms = [op for op in subject.base.ops if op.normalises and layer <= set(op.calls)]
    on_stream = [op for op in norms if not op.origin.is_product]
    return len(sums) <= min(3, len(on_stream))


def missing_norm(subject: Subject) -> str:
    sublayers = in_layers(subject, sublayers_of(subject))
    for sublayer in sublayers:
        if not _is_normed(subject, sublayer):
            if _starts_switched_off(subject, sublayer):
                raise DoesNotApply("its branches start at 0, as in ReZero, which needs no norm")
            if not (subject.structure.norms or subject.gains or _norm_modules(subject)):
                raise Unusual(
                    "it has no norm at all, which suits a shallow model only", sublayer.output
                )
            seen = f"this {sublayer.kind} has no norm, neither before it nor after its sum"
            raise Bug(seen, sublayer.total or sublayer.output)
    if subject.is_whole:
        _check_last_norms(subject, sublayers)
    return f"there is a norm for {_counted(sublayers)}"


def _check_last_norms(subject: Subject, sublayers: list[Sublayer]) -> None:
    """Raise if a pre-LN stack leaves its last norm idle. Some designs have none, and they pass."""
    lasts = {side_of(sublayer.output): sublayer for sublayer in sublayers}
    for last in reversed(lasts.values()):
        reading = readers(_unnormed(last.total)) if last.total else []
        if reading and (idle := _idle_norms(subject)):
            seen = f"the stack's output is read with no norm, and {idle[0]} is never used"
            raise Bug(seen, reading[0])


def _starts_switched_off(subject: Subject, sublayer: Sublayer) -> bool:
    """Whether its output is multiplied by a learned factor that starts at 0."""
    steps = sublayer.addends[1].since_origin if sublayer.total else []
    factors = (w for op in steps if op.name in SCALINGS for w in op.learned)
    return any(subject.zeros.intersection(factor.weights) for factor in factors)


def _norm_modules(subject: Subject) -> list[str]:
    return [path for path, part in subject.parts.items() if _NORM.search(type(part).__name__)]


def _idle_norms(subject: Subject) -> list[str]:
    """Return the norms that don't lead to the output, known by their class or a gain of 1."""
    ran, used = subject.base.paths, subject.base.weights
    gains = [name for name in subject.gains if id(subject.trainable[name]) not in used]
    return [path for path in _norm_modules(subject) if path not in ran] + gains


def _is_normed(subject: Subject, sublayer: Sublayer) -> bool:
    if not sublayer.total:
        ends = (sublayer.output, *readers(carried(sublayer.output)))  # as in `linear(cat(x, y))`
        return bool(sublayer.entry.last_norm) or any(map(_post_norm, ends))
    is_normed = _has_own_norm(sublayer) or bool(_post_norm(sublayer.total))
    # The embedding's norm may serve the first of several layers, as in ModernBERT.
    first, *later = subject.structure.attention_sublayers or [sublayer]
    is_normed |= sublayer is first and bool(later and sublayer.entry.last_norm)
    return is_normed or _skips_from_norm(subject, sublayer)


def missing_activation(subject: Subject) -> str:
    feed_forwards = subject.structure.feed_forwards or subject.structure.fused_feed_forwards
    if not feed_forwards:
        refusal = CannotCheck if subject.is_whole else DoesNotApply
        raise refusal("found no feed-forward")
    bilinear = []
    for feed_forward in in_layers(subject, feed_forwards, to_the_sum=False):
        hidden = upstream(feed_forward.output.inputs[0], lambda op: op.is_product)
        # A low-rank pair is meant to be linear, and a gated unit has its activation further on.
        needs_one = feed_forward.growth >= 1 and not _opens_a_gate(feed_forward)
        if needs_one and all(op.is_product or is_linear(op) for op in hidden):
            seen = "no activation is applied between the feed-forward's projections"
            if not _may_be_bilinear(feed_forward, hidden):
                raise Bug(seen, feed_forward.output)
            bilinear.append(feed_forward)
        _check_swiglu(feed_forward, hidden)
        _check_gate(feed_forward)
    if bilinear:
        seen = "the feed-forward multiplies two projections, and neither has an activation"
        cure = "A bilinear layer needs none. For SwiGLU or GEGLU, apply one to the gate."
        raise Unusual(seen, bilinear[0].output, cure)
    return f"there is an activation in {_counted(feed_forwards)}"


def _opens_a_gate(feed_forward: Sublayer) -> bool:
    """Return whether its last projection is one factor of a gated unit, as in `SwiGLU(up(x))`."""
    hidden = feed_forward.output.inputs[0].origin
    after = downstream(feed_forward.output, lambda op: op.is_product or op.is_residual)
    gates = (op.products for op in after if op.name == "mul" and len(op.products) > 1)
    return any(all(op.inputs[0].origin is hidden for op in factors) for factors in gates)


def _check_swiglu(feed_forward: Sublayer, hidden: list[Op]) -> None:
    """Raise if a class named SwiGLU uses only its usual steps, and yet computes something else."""
    names = (type(call.module).__name__.lower() for call in feed_forward.output.calls)
    steps = [op for op in hidden if not op.is_product]
    is_usual = all(op.name in _SWIGLU_STEPS and not (op.learned or op.constants) for op in steps)
    if "swiglu" in names and is_usual and len(feed_forward.openings) == 2:
        a, b = (op.value.detach() for op in feed_forward.openings)
        made = feed_forward.output.inputs[0].value
        is_pair = a.shape == b.shape == made.shape and gap(a, b)  # a swish may project twice
        if is_pair and gap(made, silu(a) * b) and gap(made, silu(b) * a):
            cure = "Write `w2(silu(w1(x)) * w3(x))`, where silu(a) is `a * sigmoid(a)`."
            seen = "the hidden layer is not the SiLU of one projection times the other"
            raise Bug(seen, feed_forward.output.inputs[0], cure)


def _check_gate(feed_forward: Sublayer) -> None:
    """Raise if a feed-forward's two projections are multiplied first, and activated afterwards."""
    made, pair = feed_forward.output.inputs[0], {*feed_forward.openings}
    for op in (op for op in made.since_origin if op.name in ACTIVATIONS):
        if len(pair) == 2 and op.inputs[0].name == "mul" and {*op.inputs[0].inputs} == pair:
            cure = "Activate only the gate: `w2(silu(w1(x)) * w3(x))`."
            raise Unusual(f"{op.name} is applied to the product of the two projections", op, cure)


def _may_be_bilinear(feed_forward: Sublayer, hidden: list[Op]) -> bool:
    """Return whether it multiplies data by data, in a class that is named for no activation."""
    names = (type(call.module).__name__ for call in feed_forward.output.calls)
    has_product = any(op.name == "mul" and len(op.inputs) == 2 for op in hidden)
    return has_product and not any(map(_ACTIVATED_GATE.search, names))


def is_linear(op: Op) -> bool:
    """Return whether an operation is linear. An unknown one is not, and so raises no alarm."""
    is_square = len(op.inputs) > len(set(op.inputs))
    is_gated = any(operand.is_choice for operand in op.operands)
    return (op.name in LINEAR or "dropout" in op.name) and not is_square and not is_gated
