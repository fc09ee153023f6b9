"""Find the form in which a model takes each mask, from the scores that it then hides."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.conventions import ONE_SIDES_MASK, is_named
from tracer.user_models.calling.listeners import HiddenScores, Triangles, holds_a_triangle
from tracer.user_models.calling.masks import Mask
from tracer.user_models.calling.trials import ForwardCrash, attempt, run, trial, with_mask
from tracer.user_models.failure import FAILURES
from tracer.user_models.loading.neighbours import scripts_for

_TRIANGLES = {"tril", "triu", "generate_square_subsequent_mask"}


class _Sizes(NamedTuple):
    """What a mask must leave as it is. One with an axis too many multiplies the scores."""

    logits: torch.Size
    scores: tuple[int, int]


def with_mask_forms(call: Call, may_be_causal: bool) -> Call:
    """Return the call with a form for each mask that is ours to make."""
    ours = [index for index, mask in enumerate(call.masks) if mask.causal is None]
    if not (ours or any(mask.blank for mask in call.masks)):
        return call
    plain = HiddenScores()
    sizes = _Sizes(run(call, call.sample(), plain).shape, plain.scores)
    for index, mask in enumerate(call.masks):
        ones = replace(mask, encoding="hide_float")  # as in `scores += mask * -1e9`
        if mask.blank and (_effect(call, ones, call.sample(), sizes) or 0) > 0:
            call = with_mask(call, index, ones)
    is_needed = not plain.in_self_attention and _is_given_its_triangle(call)
    for index in ours:
        call = with_mask(call, index, _form(call, index, may_be_causal, sizes, is_needed))
    # If it hides scores when we give it no causal mask, it is its own mask that we should test.
    attempt(call, call.sample(), watch := HiddenScores())
    implied = watch.in_self_attention or (may_be_causal and _makes_a_default_mask(call))
    masks = (m for m in call.masks if not (implied and _is_left_over(call, m, sizes)))
    return replace(call, masks=tuple(replace(mask, implied=implied) for mask in masks))


def _is_given_its_triangle(call: Call) -> bool:
    """Whether its caller may be the one to make a causal mask, and pass it as an `attention_mask`.

    A model that makes or holds a triangle is meant to apply that, even if it never does.
    """
    named = [mask for mask in call.masks if mask.name.endswith("attention_mask")]
    if not named or holds_a_triangle(call.module):
        return False
    attempt(call, call.sample(), seen := Triangles())
    if seen.made or any(mask.required or mask.name != "attention_mask" for mask in named):
        return not seen.made
    scripts = scripts_for(call.module, "|".join(_TRIANGLES))
    return any(line.mentions & _TRIANGLES for script in scripts for line in script.statements)


def _is_left_over(call: Call, mask: Mask, sizes: _Sizes) -> bool:
    """Whether a plain `mask` does nothing in a decoder that has come to make its own."""
    is_plain = mask.name == "mask" and not (mask.required or call.two_stacks)
    return is_plain and mask.square and _effect(call, mask, call.sample(), sizes) == 0


def _makes_a_default_mask(call: Call) -> bool:
    """Whether it makes a triangle only when it is given no mask, even one that hides nothing."""

    def makes_one(causal: bool) -> bool:
        given, inputs = replace(call, causal=causal), call.sample()
        arguments, seen = given.arguments(inputs), Triangles()  # ours are made unwatched
        with suppress(*FAILURES), given.warmed_up(inputs) as ready, seen:
            ready.invoke(arguments)
        return seen.made

    is_optional = any(mask.square and not mask.required for mask in call.masks)
    return is_optional and makes_one(False) and not makes_one(True)


def _form(
    call: Call, index: int, may_be_causal: bool, sizes: _Sizes, is_needed: bool = False
) -> Mask:
    """Return the form that hides scores; failing that, the first that runs."""
    mask, inputs = call.masks[index], call.sample()
    running = []
    for form in mask.forms(may_be_causal and mask.side == call.last, is_needed):
        effect = _effect(call, form, inputs, sizes)
        if effect is not None:
            running.append(form)
        if effect == 0 and len(running) == 1 and _is_ignored(call, form, inputs):
            break
        if effect and (effect > 0 or form.encoding not in ("additive", "lengths")):
            return form if effect > 0 else form.inverted()
    if running:
        return running[0]
    _refuse_crossed_mask(call, index)
    if call.two_stacks and mask.side == "target":  # a `dec_padding_mask` may be cross-attention's
        other = _form(with_mask(call, index, replace(mask, side="source")), index, False, sizes)
        if other.layout and _effect(call, other, inputs, sizes):
            return other
    return mask if mask.required else replace(mask, layout="")  # then it is always None


class _Untouchable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> object:
        raise RuntimeError("the mask was used")


def _is_ignored(call: Call, mask: Mask, inputs: Inputs) -> bool:
    """Whether the model never looks at a mask, so that no other form can have an effect."""
    fixed = {**call.fixed, mask.name: torch.ones(1).as_subclass(_Untouchable)}
    return attempt(replace(call, fixed=fixed), inputs) is not None


class _CrossedMask(ForwardCrash):
    at_any_size = True


def _refuse_crossed_mask(call: Call, index: int) -> None:
    """Raise if a side's mask fits only at equal lengths, since it then reaches the wrong side."""
    mask = call.masks[index]
    if not call.two_stacks or not is_named(mask.name, ONE_SIDES_MASK):
        return
    even = call.sample(target_len=call.lengths["source"])
    for form in mask.forms(mask.side == call.last):
        if form.square and mask.side == "source":  # no such mask could serve cross-attention too
            continue
        masked = with_mask(call, index, replace(form, required=True))
        if attempt(masked, even) is not None and (error := trial(masked).error):
            raise _CrossedMask(masked, call.sample(), error)


def _effect(call: Call, mask: Mask, inputs: Inputs, sizes: _Sizes) -> int | None:
    """Return how many more scores are hidden when one more key should be; None if it fails."""
    counts = []
    batch, keys = call.extent(inputs, mask.side)
    for hidden in (1, 2):
        real = torch.arange(keys, device=inputs.source.device) < keys - hidden
        made = mask.make(real.repeat(batch, 1), call.queries(mask, inputs), causal=False)
        watch = HiddenScores()
        logits = attempt(replace(call, fixed={**call.fixed, mask.name: made}), inputs, watch)
        if logits is None or logits.shape != sizes.logits or (0, 0) < sizes.scores < watch.scores:
            return None
        counts.append(watch.counts)
    return next((more - fewer for fewer, more in zip(*counts, strict=False) if more != fewer), 0)
