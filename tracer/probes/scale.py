"""The probe of the factor on QKᵀ."""

import re
from math import isclose

import torch
from torch import Tensor

from tracer.probes.attention import (
    cells_behind,
    entering_softmax,
    own_attentions,
    weights_row,
)
from tracer.probes.gradients import gradient
from tracer.probes.heads import constant, gain, rescales
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.sizes import settings, size_name
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.operations import FUSED, SCALINGS

_USUAL_D_K = (16, 32, 64, 128)
_OWN_SCALE = re.compile(r"(attn|attention|score|query)\w*_(scale|scalar|multiplier)|scale_attn")
_OTHER_SCHEME = re.compile(r"(\w+_)?(mup|yarn|mscale|attention_(factor|scaling))(_enabled)?")


def score_scale(subject: Subject) -> str:
    doubt: CannotCheck | None = None
    for attention in own_attentions(subject):
        factor, d_k, free = _scale(attention)
        if factor and isclose(factor, d_k**-0.5, rel_tol=0.01):
            continue
        if free or (factor and _chooses_its_scale(subject, factor)):
            doubt = doubt or DoesNotApply("the scores have a scale of their own")
            continue
        if not factor:
            doubt = CannotCheck("the scale is no constant")
            continue
        if not subject.trainable and _is_set_from_outside(subject, factor):
            raise CannotCheck("its scale is its caller's, or is fixed for one width")
        done = "not scaled" if isclose(factor, 1) else f"divided by {1 / factor:.3g}"
        seen = f"the scores are {done}, but d_k is {d_k} and √{d_k} is {d_k**0.5:.3g}"
        if own := _fixed_for(subject, attention, factor):
            cure = "Divide by the root of `q.size(-1)`, so that it holds at any width."
            raise Unusual(f"{seen}: that is right only for a d_k of {own}", attention.core, cure)
        found = Bug if _is_a_slip(subject, attention, factor, d_k) else Unusual
        raise found(seen, attention.scores or attention.core)
    if doubt:
        raise doubt
    return "the scores are divided by √d_k"


def _fixed_for(subject: Subject, attention: RecordedAttention, factor: float) -> int | None:
    """Return the usual d_k that a factor suits, if we chose the widths and it follows none."""
    built, queries = subject.built, attention.operands[0]
    is_ours = built.choices.keep in ("nothing", "depth") and any(
        size_name(name) in ("d_model", "heads", "d_k")
        for name in built.arguments.keys() - built.stated.args.keys()
    )
    sizes = {*built.sizes.values(), *attention.entry.shape, *queries.shape, queries.shape[-1] ** 2}
    fits = (d_k for d_k in _USUAL_D_K if isclose(factor, d_k**-0.5, rel_tol=1e-5))
    return next((d_k for d_k in fits if is_ours and d_k not in sizes), None)


def _is_a_slip(subject: Subject, attention: RecordedAttention, factor: float, d_k: int) -> bool:
    """Return whether a factor is the root of a wrong size, unlike a temperature or a log."""
    steps = [op for end in (attention.core, attention.operands[0]) for op in end.since_origin]
    numbers = (n for op in steps if op.name in SCALINGS for n in op.constants)
    # If it does divide by √d_k, then only a second root of a width is a slip.
    if any(isclose(n, d_k**power) for n in numbers for power in (0.5, -0.5)):
        widths = (d_k, attention.entry.shape[-1], subject.call.width)
        return any(isclose(factor**-2, d_k * n**p, rel_tol=1e-4) for n in widths for p in (1, -1))
    size = max(factor**2, factor**-2)
    return any(isclose(size, n, rel_tol=1e-5) for n in (round(size), d_k**0.5))


def _is_set_from_outside(subject: Subject, factor: float) -> bool:
    """Return whether a bare attention, which takes any width, may be right at its caller's."""
    takes_a_scale = any(re.search("scal|temp", name) for name in parameters(subject.module.forward))
    return takes_a_scale or any(isclose(factor, d_k**-0.5) for d_k in _USUAL_D_K)


def _scale(attention: RecordedAttention) -> tuple[float | None, int, bool]:
    """Return the factor on QKᵀ, wherever it is applied; d_k; and whether it is free by design."""
    queries, keys, _ = attention.operands
    steps = [*queries.since_origin, *keys.since_origin]
    if scores := attention.scores:
        entering = entering_softmax(attention)
        d_k = int(cells_behind(attention, weights_row(attention), queries).sum())
        slopes = gradient(entering, weights_row(attention) & ~_masked(attention), scores)
        after = constant(slopes[slopes != 0] * scores.options.get("alpha", 1))
        steps += entering.since_origin
    else:
        d_k = queries.value.shape[-1]
        scale = attention.core.options.get("scale")
        after = d_k**-0.5 if scale is None else scale
    gains = [after, gain(queries), gain(keys)]
    factor = float(torch.tensor(gains).prod()) if None not in gains and d_k else None
    is_merged = any(op.origin.inputs and not op.origin.is_product for op in (queries, keys))
    is_split = scores is not None and attention.core.origin is not scores
    is_folded = any(map(is_scaled_weight, [*queries.origin.learned, *keys.origin.learned]))
    is_capped = any(op.name == "tanh" for op in steps)
    is_pooled = any(op.name == "mean" or "pool" in op.name for op in keys.since_origin)
    # Latent attention may fold the keys' projection into the queries, and so hide d_k.
    is_absorbed = keys.origin.is_projection and keys.origin is attention.read_by(2).origin
    is_free = is_merged or is_split or is_folded or is_capped or is_pooled or is_absorbed
    is_free = is_free or any(map(rescales, steps))
    return factor, d_k, is_free


def is_scaled_weight(weight: Op) -> bool:
    """Return whether a weight is scaled before use, which hides the factor from us."""
    return weight.name in SCALINGS or any(map(is_scaled_weight, weight.learned))


def _chooses_its_scale(subject: Subject, factor: float) -> bool:
    """Return whether a setting names a scale, μP or YaRN, or it adds a bias unscaled, as T5."""
    cores = [a.core for a in own_attentions(subject)]
    steps = [op for core in cores for op in (core.since_origin if core.name != FUSED else [core])]
    config = settings(subject.module).keys() - vars(subject.module).keys()
    stated = (settings(subject.module)[key] for key in config if _OWN_SCALE.search(key))
    is_like_t5 = isclose(factor, 1) and any(op.learned for op in steps)
    own = (item for part in subject.parts.values() for item in settings(part).items())
    others = (value for key, value in own if _OTHER_SCHEME.fullmatch(key))
    if any(value is True or (isinstance(value, float) and value != 1) for value in others):
        return True
    return is_like_t5 or any(type(value) in (int, float) for value in stated)


def _masked(attention: RecordedAttention) -> Tensor:
    hidden = attention.core.hidden
    return torch.tensor(False) if hidden is None else hidden
