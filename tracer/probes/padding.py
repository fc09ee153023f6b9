"""The probe that pads the source, and watches the real positions."""

import re
from dataclasses import replace
from itertools import permutations

from tracer.probes.leaks import culprit, refuse_convolution, refuse_unknown_mask
from tracer.probes.own_batch import check_own_batch
from tracer.probes.run import TOLERANCES, compute, gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.user_models.calling.call import Inputs
from tracer.user_models.calling.masks import Mask, Side
from tracer.user_models.graph.components import looks_up_tokens


def padding_leak(subject: Subject) -> str:
    call = subject.call
    _check_ids(subject)
    check_own_batch(subject)
    has_mask = subject.takes_padding_mask
    pad = subject.pad
    if not has_mask:
        refuse_unknown_mask(subject, "source")
    if not has_mask and pad is None:
        raise DoesNotApply("it takes no padding mask and has no padding id")
    is_decoder = call.causal and not call.two_stacks
    if is_decoder and not has_mask:
        raise DoesNotApply("in a decoder, the causal mask hides the padding at the end")
    if has_mask and _is_guessed(subject):
        raise CannotCheck("with no softmax attention, nothing shows which way it reads its mask")
    kept = subject.inputs.source.shape[1] - 3
    if is_decoder and all(mask.encoding != "lengths" for mask in call.masks):
        # Only later tokens could see the padding, so it goes in the middle.
        _hide_the_middle(subject)
    elif pad is None:
        _change_masked(subject, slice(kept, None), watched=slice(kept))
    else:
        _add_padding(subject, kept)
    return "padding changes no real position's output"


def _is_guessed(subject: Subject) -> bool:
    """Return whether we made a mask that could mean either "keep" or "hide", and saw neither."""
    masks = (mask for mask in subject.call.masks if mask.pads and mask.encoding != "lengths")
    is_ours = any(mask.causal is None for mask in masks)
    return is_ours and bool(subject.base.graph.ops) and not subject.base.structure.attentions


def _check_ids(subject: Subject) -> None:
    """Raise if one side's tokens are compared with the other side's padding id."""
    ids: dict[Side, int | None] = {"source": subject.call.pad, "target": subject.call.target_pad}
    for side, other in permutations(ids) if subject.call.two_stacks else ():
        compared = subject.base.compared(side)
        if ids[side] is not None and ids[other] in compared and ids[side] not in compared:
            cores = (a.core for a in subject.structure.attentions if side_of(a.memory) == side)
            seen = f"the {side} is masked where it holds {ids[other]}, the {other}'s padding id"
            raise Bug(seen, next(cores, None), f"Compare the {side} with its own padding id.")


def _change_padding_vector(subject: Subject, padded: Inputs, real: slice) -> None:
    """Raise if the padding's own vector matters. This suits a model with one fixed length."""
    lookups = (op for op in subject.structure.ops if looks_up_tokens(op) and op.learned)
    table = next((op.learned[0].value.data for op in lookups if side_of(op) == "source"), None)
    if table is None or not subject.repeatable:
        raise CannotCheck("runs of different lengths can't be compared in this model")
    before, row = subject.logits(padded), table[subject.pad].clone()
    table[subject.pad] = row.roll(1)
    change = subject.logits(padded) - before
    table[subject.pad] = row
    change = change[:, real] if change.ndim == 3 and not subject.call.two_stacks else change
    change[..., subject.pad] = 0  # a tied output matrix has that row too
    if (moved := float(change.abs().max())) > TOLERANCES[change.dtype]:
        cores = (attention.core for attention in subject.structure.attentions)
        raise Bug(
            f"changing the padding's vector moved the output by {moved:.2g}", next(cores, None)
        )


def _hide_the_middle(subject: Subject) -> None:
    """Raise if a decoder sees masked tokens, unless its mask is one for the whole batch."""
    hidden, later = slice(1, 3), slice(3, None)
    try:
        _change_masked(subject, hidden, later)
    except Bug:
        names = (mask.name for mask in subject.call.masks if mask.pads)
        real = subject.padded(hidden).real
        if real is None or any(re.search("pad|attention_mask", name) for name in names):
            raise
        both = subject.inputs, subject.changed("source", slice(None), hidden)
        one, other = (subject.logits(replace(i, real=real[-1:].expand_as(real))) for i in both)
        if one.ndim != 3 or gap(one[:, later], other[:, later]):
            raise
        raise DoesNotApply("the first example's mask serves the whole batch") from None


def _change_masked(subject: Subject, hidden: slice, watched: slice) -> None:
    real = subject.padded(hidden).real
    changed = subject.changed("source", slice(1, None), hidden)
    one, other = (replace(inputs, real=real) for inputs in (subject.inputs, changed))
    _compare_padded(subject, one, other, watched, "changing what lies under the padding mask")


def _add_padding(subject: Subject, kept: int) -> None:
    masked = subject.padded(slice(kept, None))
    short = subject.edited("source", lambda tokens: tokens[:, :kept])
    if subject.resized(short) is None:
        _change_padding_vector(subject, masked, slice(kept))
        return
    seen = "padding the source with 3 more tokens"
    _compare_padded(subject, masked, short, slice(kept), seen)
    # Some models make a mask of their own from the padding id, but only when given none.
    if subject.base.compared() and not subject.record(masked).compared():
        _compare_padded(subject, replace(masked, real=None), short, slice(kept), seen)


def _compare_padded(subject: Subject, one: Inputs, other: Inputs, real: slice, seen: str) -> None:
    logits = [subject.logits(inputs)[1:] for inputs in (one, other)]
    if logits[0].ndim == 3 and not subject.call.two_stacks:
        logits = [tensor[:, real] for tensor in logits]
    if logits[0].isnan().any() and not subject.base.logits.isnan().any():
        first = next((op for op in subject.record(one).ops if op.value.isnan().any()), None)
        cure = "Fill the hidden scores with `masked_fill`: 0 times infinity is NaN."
        raise Bug("with padding, the real positions' outputs are NaN", first, cure)
    if moved := gap(*logits):
        run = subject.record(one)
        at = culprit(
            run,
            subject.record(other),
            lambda op, value: value[1:, real if side_of(op) == "source" else slice(None)],
        )
        refuse_convolution(run, at)
        raise Bug(f"{seen} moved the output by {moved:.2g}", at)


def reversed_mask(subject: Subject) -> str:
    named = [m for m in subject.call.masks if m.name.endswith("key_padding_mask") and m.layout]
    if not named:
        raise DoesNotApply("it takes no `key_padding_mask`")
    for mask in named:
        if mask.encoding in ("keep", "keep_float") and _matters(subject, mask):
            cores = (attention.core for attention in subject.base.structure.attentions)
            seen = f"`{mask.name}` hides the keys where it is False; torch's hides where it is True"
            raise Unusual(seen, next(cores, None))
    return "its `key_padding_mask` hides the keys where it is True, as torch's does"


def _matters(subject: Subject, mask: Mask) -> bool:
    """Return whether reversing a mask changes the output. One that is ignored has no polarity."""
    call, inputs = subject.call, subject.padded(slice(-2, None))
    masks = tuple(replace(m.inverted(), required=True) if m is mask else m for m in call.masks)
    return bool(gap(subject.logits(inputs), compute(replace(call, masks=masks), inputs)))
