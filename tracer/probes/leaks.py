"""Probes that change some of the input, and watch the outputs that should stay as they were."""

from collections.abc import Callable

import torch
from torch import Tensor

from tracer.options import option
from tracer.probes.capacity import drops_tokens
from tracer.probes.looking_ahead import design_that_looks_ahead
from tracer.probes.run import Run, gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Inputs
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.calling.masks import HIDDEN, Side
from tracer.user_models.failure import FAILURES
from tracer.user_models.graph.graph import Op, upstream
from tracer.user_models.graph.operations import CONVOLUTIONS, FUSED, LOOKUPS, SOFTMAXES
from tracer.user_models.graph.structure import Structure

_ALL = slice(None)
_FAINT = 0.01  # of the output's spread; other tokens usually move it by more than all of that

Shielded = Callable[[Op, Tensor], Tensor]
"""The part of an op's (batch, length, width) value that ought to be the same in two runs."""


def culprit(one: Run, other: Run, shielded: Shielded) -> Op | None:
    """Return the first operation at which two runs part ways where they shouldn't."""
    for op, twin in zip(one.ops, other.ops, strict=False):
        values = one.by_position(op), other.by_position(twin)
        if op.name == twin.name and values[0] is not None and values[1] is not None:
            before, after = shielded(op, values[0]), shielded(op, values[1])
            if before.shape == after.shape and before.numel() and gap(before, after):
                _refuse_by_design(one.structure, op)
                outputs = one.structure.outputs.items()
                inside = (a for a, output in outputs if a.core.index <= op.index <= output.index)
                return next((attention.core for attention in inside), op)
    return None


def _refuse_by_design(structure: Structure, op: Op) -> None:
    """Raise if tokens are meant to meet at this operation, so that a leak can't be told."""
    for mixture in structure.mixtures:
        if mixture.call in op.calls and drops_tokens(mixture.call):
            raise CannotCheck(
                f"tokens compete for its experts' capacity; raise that with {option('args')}"
            )
    is_last = all(sublayer.output.index < op.index for sublayer in structure.sublayers)
    if is_last and op.name in LOOKUPS and any(o.name == "argsort" for o in op.calls[-1].ops()):
        raise CannotCheck("it returns its positions in an order of its own")


def refuse_convolution(run: Run, at: Op | None) -> None:
    """Raise if a leak starts in a speech model's front end or postnet, which reads both ways."""
    cores = [attention.core.index for attention in run.structure.attentions]
    if (
        at
        and cores
        and run.structure.sublayers
        and not min(cores) <= at.index <= run.structure.sublayers[-1].output.index
    ):
        behind = upstream(at, lambda op: op is not at and run.by_position(op) is not None)
        if any(op.name in CONVOLUTIONS for op in behind):
            raise CannotCheck("a convolution outside its layers reads the neighbouring positions")


def future_leak(subject: Subject) -> str:
    call = subject.call
    if not (call.causal or call.template or subject.is_whole):
        _check_causal_switch(subject)
    if call.causal is False or (call.causal is None and not subject.structure.attentions):
        raise DoesNotApply("it is not a decoder")
    if call.causal is None and any(mask.square for mask in call.masks):
        subject = subject.told_to_be_causal()
    try:
        _change_later_tokens(subject, subject.training)
    except Bug:
        refuse_unknown_mask(subject, call.last)
        if subject.call.causal:
            if design := design_that_looks_ahead(subject):
                raise CannotCheck(
                    f"positions see later ones, as they may in {design}; if that is meant, add "
                    f"{option('causal', False)}, and if not, {option('causal', True)}"
                ) from None
            raise
        may_decode = subject.predicts_tokens or _hides_the_far_future(subject)
        refusal = CannotCheck if may_decode else DoesNotApply
        raise refusal(
            "positions see later ones, and nothing says that they shouldn't; if this is a "
            f"decoder, add {option('causal', True)}, and if not, {option('causal', False)}"
        ) from None
    _repeat_in_eval_mode(subject)
    _give_padding_masks(subject)
    _decode_prefix(subject)
    return "no position depends on a later one"


def _repeat_in_eval_mode(subject: Subject) -> None:
    # A decoder that keeps a state is fed one token at a time outside training, and needs no mask.
    if subject.training and not any(hasattr(p, "init_state") for p in subject.parts.values()):
        _change_later_tokens(subject, training=False)


def _give_padding_masks(subject: Subject) -> None:
    """Raise if a padding mask takes the causal mask's place, as in `is_causal=mask is None`."""
    call = subject.call
    masks = [mask for mask in call.masks if mask.side == call.last and mask.is_for_padding_only]
    if not (masks and call.causal and subject.structure.attentions):
        return
    try:
        padded = subject.given_padding(masks)
        _change_later_tokens(padded, subject.training)
        _repeat_in_eval_mode(padded)
    except Bug as bug:
        cure = "Join the padding mask to the causal mask, so that both apply."
        raise Bug(f"when it is given `{masks[0].name}`, {bug}", bug.location, cure) from None
    except FAILURES:  # a crash with padding is not this probe's to report
        return


def _hides_the_far_future(subject: Subject) -> bool:
    """Return whether a mask hides the last key from the first query, but not the reverse."""
    masks = (head.core.hidden for head in subject.base.structure.attentions)
    square = (m for m in masks if m is not None and m.ndim > 1 and m.shape[-1] == m.shape[-2])
    return any(mask[..., 0, -1].all() and not mask[..., -1, 0].any() for mask in square)


def _check_causal_switch(subject: Subject) -> None:
    """Raise if a part that can be told `is_causal=True` looks ahead all the same."""
    for name, parameter in parameters(subject.module.forward).items():
        if parameter.default is False and is_named(name, "(is_|use_)?causal(_mask)?"):
            try:
                _change_later_tokens(subject.told_to_be_causal(**{name: True}), subject.training)
            except Bug as bug:
                raise Bug(f"with `{name}=True`, {bug}", bug.location, bug.cure) from None
            except FAILURES:  # as in torch's layers, it may only be a hint about a mask
                return


def refuse_unknown_mask(subject: Subject, side: Side) -> None:
    """Give no verdict if we found no form for one side's mask: a leak may then be our doing."""
    for mask in subject.call.masks:
        if mask.side == side and not mask.layout:
            raise CannotCheck(f"it runs with none of the usual forms of `{mask.name}`")


def _change_later_tokens(subject: Subject, training: bool) -> None:
    side = subject.call.last
    before = subject.states(subject.inputs, training)
    length = before.shape[1]
    for cut in (length - 1, length // 2, 1) if training == subject.training else (length // 2,):
        inputs = subject.changed(side, _ALL, slice(cut, None))
        after = subject.states(inputs, training)
        if moved := gap(before[:, :cut], after[:, :cut]):
            mode = "" if training == subject.training else "in eval mode, "
            seen = f"changing the input from position {cut} on moved earlier outputs by {moved:.2g}"
            at = _first_leak(subject, inputs, cut, training)
            if at and (fill := _fill_of_later_scores(at)) is not None:
                cure = "Set them to -inf, so that the softmax gives them no weight."
                raise Bug(f"{mode}{seen}: the masked scores are only set to {fill:.2g}", at, cure)
            raise Bug(mode + seen, at)
    # In a very deep stack no input may show in the output any more, and so no leak either.
    is_faint = gap(before[:, cut:], after[:, cut:]) < _FAINT * float(before.detach().std())
    at = _first_leak(subject, inputs, cut, training) if is_faint else None
    if at and at.name in (FUSED, *SOFTMAXES):
        raise Bug(f"changing the input from position {cut} on moved earlier positions", at)


def _fill_of_later_scores(core: Op) -> float | None:
    """Return the value that all the scores above the diagonal have, if it is too high to hide."""
    scores = core.inputs[0].value.detach() if core.name == "softmax" else None
    if scores is None or scores.ndim < 2 or not scores.shape[-1] == scores.shape[-2] > 2:
        return None
    later = scores[..., torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)]
    fill = float(later.max()) + 0  # never -0
    return fill if HIDDEN < fill == later.min() and scores.std() > 0 else None


def _first_leak(subject: Subject, changed: Inputs, cut: int, training: bool) -> Op | None:
    one, other = (subject.record(inputs, training=training) for inputs in (subject.inputs, changed))
    side = subject.call.last
    at = culprit(one, other, lambda op, value: value[:, : cut if side_of(op) == side else 0])
    if (
        at
        and not subject.call.vocabs[side]
        and all(a.core.index < at.index for a in one.structure.attentions)
    ):
        refuse_convolution(one, at)
    return at


def _decode_prefix(subject: Subject) -> None:
    side, whole = subject.call.last, subject.states(subject.inputs)
    inputs = subject.edited(side, lambda tokens: tokens[:, :3])
    if (logits := subject.resized(inputs)) is not None:
        prefix = logits if logits.ndim == subject.base.logits.ndim == 3 else subject.states(inputs)
        if moved := gap(whole[:, : prefix.shape[1]], prefix):
            raise Bug(
                f"the first 3 outputs differ by {moved:.2g} when the later tokens are left off",
                culprit(subject.base, subject.record(inputs), lambda _, value: value[:, :2]),
            )


def batch_mixing(subject: Subject) -> str:
    row = slice(1, 2)
    usual, fresh = subject.inputs, subject.call.sample(seed=1)
    for side in subject.call.vocabs:
        fresh.of(side)[row] = usual.of(side)[row]
    logits = subject.base.logits[row]
    if moved := gap(logits, subject.logits(fresh)[row]):
        raise Bug(
            f"changing the other examples moved one example's output by {moved:.2g}",
            culprit(subject.base, subject.record(fresh), lambda _, value: value[row]),
        )
    alone = Inputs(*(usual.of(side)[row] for side in subject.call.vocabs))
    if (own := subject.resized(alone)) is not None and (moved := gap(logits, own)):
        raise Bug(
            f"an example's output differs by {moved:.2g} when it runs alone",
            culprit(subject.base, subject.record(alone), lambda _, v: v[row] if len(v) > 1 else v),
        )
    if subject.takes_padding_mask or subject.pad is not None:
        _pad_other_examples(subject)
    return "each example's output depends on that example alone"


def _pad_other_examples(subject: Subject) -> None:
    """Raise if other examples' padding moves this one, as when a mask is tiled wrongly."""
    one, other = (subject.padded(slice(-count, None)) for count in (1, 3))
    further = subject.resized(other)
    if further is not None and (moved := gap(subject.logits(one)[0], further[0])):
        raise Bug(
            f"padding the other examples further moved one example's output by {moved:.2g}",
            culprit(subject.record(one), subject.record(other), lambda _, value: value[:1]),
        )
