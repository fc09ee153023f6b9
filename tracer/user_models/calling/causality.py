"""Whether a model with one stack is meant to be causal.

A GPT that has lost its mask behaves like a BERT, so its output can't tell. A triangular mask that
is seen comes first, and then the names of classes and settings. Prose counts for nothing.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tracer.user_models.calling import conventions
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.calling.examples import StatedCall
from tracer.user_models.calling.listeners import Triangles, holds_a_triangle
from tracer.user_models.calling.mask_forms import with_mask_forms
from tracer.user_models.calling.sizes import settings
from tracer.user_models.calling.trials import run
from tracer.user_models.failure import is_users
from tracer.user_models.preserve import submodules
from tracer.user_models.watching.labels import are_hidden_tokens, are_later_tokens

_NO_SWITCH = r"mask_check|.*non_?causal.*"


def with_causality(built: Built, call: Call) -> Call:
    """Return the call with whether it is causal, and the forms of the masks that follow from it."""
    if built.stated.causal is not None or call.two_stacks or _labels(built, are_later_tokens):
        causal: bool | None = built.stated.causal is not False
        return replace(with_mask_forms(call, bool(causal)), causal=causal)
    seen = Triangles()
    logits = run(call, call.sample(), seen)
    vocabs = (call.vocabs["source"], built.sizes.get("vocab"))
    predicts_tokens = bool(vocabs[0]) and logits.shape[-1] in vocabs
    if any(mask.causal for mask in call.masks):
        seen.applied.add(True)
    is_encoder = (call.signal or _labels(built, are_hidden_tokens)) and not seen.applied
    classifies = logits.ndim == 2 and not predicts_tokens
    causal = False if is_encoder else _meant_to_be_causal(built, seen, predicts_tokens, classifies)
    call = with_mask_forms(call, may_be_causal=causal is not False)
    # A mask with no batch axis can't be for padding, so it is there to hide the future.
    if causal is None and predicts_tokens and any(m.square and not m.pads for m in call.masks):
        causal = True
    return replace(call, causal=causal)


def _labels(built: Built, fit: Callable[[Tensor, Tensor], bool]) -> bool:
    """Whether the labels that a script was seen to train on fit one of its inputs in this way."""
    if not (observed := built.stated.observed) or not observed.loss:
        return False
    given = (value for value in StatedCall(built).values.values() if torch.is_tensor(value))
    return any(fit(observed.loss.labels, tokens) for tokens in given)


def _meant_to_be_causal(
    built: Built, seen: Triangles, predicts_tokens: bool, classifies: bool
) -> bool | None:
    """Return None where nothing tells. `seen` has watched one forward pass."""
    if isinstance(stated := getattr(built.module, "causal", None), bool):
        return stated
    if "encoder_layers" in built.sizes and "decoder_layers" in built.sizes:
        return built.sizes["decoder_layers"] > 0
    name = f"{built.name}_{type(built.module).__name__}"
    is_bert = is_named(name, conventions.BIDIRECTIONAL) and not is_named(name, ".*(causal|gpt).*")
    if is_bert and not any(_switches(built, conventions.CAUSAL_SWITCH)):
        return False in seen.applied  # a true causal mask here is `causal_encoder`'s to report
    switches = _switches(built, conventions.MASK_SWITCH)
    option = parameters(type(built.module)).get("causal")
    is_off = option and built.arguments.get("causal", option.default) is False and not any(switches)
    if seen.applied or is_bert:
        return True
    looks_causal = is_named(name, conventions.DECODER) or (predicts_tokens and seen.made)
    if looks_causal and not is_off:  # an LM may be masked, and relative positions make a triangle
        return True
    if is_named(name, conventions.ENCODER):
        return False
    if switches or is_off:
        return any(switches) or None
    if is_named(name, "masked.*") and not predicts_tokens:
        return True
    if classifies:  # its heads may be a decoder's too, and hold a mask that it has no use for
        return None
    return (
        True if holds_a_triangle(built.module) or (predicts_tokens and _generates(built)) else None
    )


def _generates(built: Built) -> bool:
    """Whether it has a decoder's parts, its context window, or a way to continue a text."""
    parts = {type(part).__name__ for part in submodules(built.module).values()}
    unmasked = (name for name in parts if not is_named(name, conventions.BIDIRECTIONAL))
    has_part = any(is_named(name, conventions.DECODER) for name in unmasked)
    has_context = any(is_named(name, conventions.CONTEXT) for name in built.arguments)
    has_a_cache = not {"start_pos", "input_pos"}.isdisjoint(parameters(built.module.forward))
    continues = has_a_cache or hasattr(built.module, "generate")
    return has_part or (has_context and "pad" not in built.sizes) or continues


def _switches(built: Built, convention: str) -> list[bool]:
    """Return settings such as `causal=True`. torch's own, such as `mask_check`, are left out."""
    parts = submodules(built.module).values()
    return [
        value
        for part in parts
        if is_users(type(part).__module__)
        for key, value in settings(part).items()
        if isinstance(value, bool) and is_named(key, convention) and not is_named(key, _NO_SWITCH)
    ]
