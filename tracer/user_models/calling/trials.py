"""Try a call, and when it fails, try it with other masks and at other lengths."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from traceback import clear_frames
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tracer.errors import InputError
from tracer.user_models.calling import forms
from tracer.user_models.calling.blame import is_precondition
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import BATCH_SIZE, is_named
from tracer.user_models.calling.fixed_sizes import written_sizes
from tracer.user_models.calling.listeners import Progress
from tracer.user_models.calling.masks import Mask
from tracer.user_models.calling.results import Unreadable
from tracer.user_models.failure import FAILURES, Crash, is_out_of_memory
from tracer.user_models.graph.intercept import Interceptor
from tracer.user_models.graph.shape_only import large_results_skipped

_MOST_LENGTHS = 6
_CHEAP_LENGTH = 256  # a longer one is tried only if an error points to it
_MOST_COMPUTED = 3072  # a trial of more positions works out shapes, and only the small values


class ForwardCrash(Crash):
    """The model fails on a call that is known to be right."""

    def __init__(self, call: Call, inputs: Inputs, error: BaseException) -> None:
        given = call.arguments(inputs).items()
        made = call.memories if len(call.methods) > 1 else []  # by the model, not by us
        shapes = (f"{n} {tuple(v.shape)}" for n, v in given if torch.is_tensor(v) and n not in made)
        super().__init__(f"a forward pass on {', '.join(shapes)}", error)
        self.call = call


class Trial(NamedTuple):
    call: Call  # corrected by what the pass showed
    error: BaseException | None
    seen: Progress

    @property
    def progress(self) -> tuple[bool, bool, int]:
        return isinstance(self.error, Unreadable), self.seen.has_read, self.seen.steps

    @property
    def lacks_a_part(self) -> bool:
        """Whether it read its tokens, and then asked a module for what that doesn't have."""
        holder = self.error.obj if isinstance(self.error, AttributeError) else None
        return isinstance(holder, nn.Module) and bool(self.seen.tables)


def run(call: Call, inputs: Inputs, watch: Interceptor | None = None) -> Tensor:
    """Return the logits of a pass that gives the same result each time."""
    torch.default_generator.manual_seed(0)  # dropout may be stuck on
    with watch or Interceptor():  # any mode also keeps torch's own layers off their fast path
        return call(inputs)


def attempt(call: Call, inputs: Inputs, watch: Interceptor | None = None) -> Tensor | None:
    """Return the logits, or None if the pass fails."""
    try:
        return run(call, inputs, watch)
    except FAILURES:
        return None


def same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 1e-5, 1e-6, equal_nan=True)


def trial(call: Call) -> Trial:
    """Run a call, and again if the pass shows that its length or vocabularies were misjudged."""
    first = _trial(call)
    if first.call.lengths != call.lengths and any(mask.required for mask in call.masks):
        first = _trial(call := first.call)  # a mask for one position fits any layout
    if first.call.vocabs == call.vocabs:
        return first
    second = _trial(first.call)
    if second.error and not first.error:  # its table has rows that no token may name
        return first._replace(call=replace(first.call, vocabs=call.vocabs))
    return second


def _trial(call: Call) -> Trial:
    inputs = call.sample()
    arguments = call.arguments(inputs)
    sides = {name: role for name, role in call.roles.items() if role in call.vocabs}
    origins = {name: side if call.vocabs[side] else "data" for name, side in sides.items()}  # type: ignore[index]
    origins |= dict.fromkeys(call.extras if call.example else (), "")  # stated, so no guess
    seen, error = Progress(arguments, origins), None
    try:
        is_long = not call.signal and inputs.source.shape[:2].numel() > _MOST_COMPUTED
        mode = large_results_skipped() if is_long else nullcontext()
        with mode, call.warmed_up(inputs) as ready, seen:
            result = ready.invoke(arguments)
        if call.signal:
            call = replace(call, lengths={**call.lengths, "source": seen.keys or 1})
        call.read(result, inputs)
        if not seen.steps and any(isinstance(part, nn.Embedding) for part in call.module.modules()):
            raise Unreadable("it returns its input, and computes nothing")
    except InputError:  # a library or a value that the file needs is missing
        raise
    except FAILURES as failure:
        if is_out_of_memory(failure) or isinstance(failure, SystemExit | EOFError):
            raise ForwardCrash(call, inputs, failure) from None
        error = failure
        clear_frames(error.__traceback__)  # many trials are kept, but not what they computed
    vocabs = {side: vocab and seen.tables.get(side, vocab) for side, vocab in call.vocabs.items()}
    return Trial(replace(call, vocabs=vocabs), error, seen)


def with_mask(call: Call, index: int, mask: Mask) -> Call:
    return replace(call, masks=(*call.masks[:index], mask, *call.masks[index + 1 :]))


def without_masks(call: Call) -> Call:
    """Return the call with None for every mask that is ours to make."""
    masks = (
        mask if mask.causal is not None else replace(mask, required=False) for mask in call.masks
    )
    return replace(call, masks=tuple(masks))


def mask_trials(call: Call, error: BaseException | None) -> Iterator[Trial]:
    """Yield the best trial with the masks that it insists on, then with the optional ones too.

    `error` is how the call failed before.
    """
    if isinstance(error, Unreadable):
        return  # it ran to its end, and no mask changes what it returns
    ours = [mask for mask in call.masks if mask.causal is None]
    bare = trial(without_masks(call)).error if ours else None
    if any(mask.required for mask in ours):
        yield _best_masks(call, bare)
    if not all(mask.required for mask in ours):
        masks = tuple(replace(mask, required=True) for mask in call.masks)
        yield _best_masks(replace(call, masks=masks), bare)


def _best_masks(call: Call, bare: BaseException | None) -> Trial:
    """Change one mask's form at a time, as long as the pass gets further.

    `bare` is the error of a pass with no masks.
    """
    choices = {
        index: [*mask.forms(mask.side == call.last), *_on_the_source(mask)]
        for index, mask in enumerate(call.masks)
        if mask.required and mask.causal is None
    }
    for index, own in choices.items():
        call = with_mask(call, index, own[0])
    best, previous = trial(call), None
    while best.error and best is not previous:
        previous = best
        for index, form in ((index, form) for index, own in choices.items() for form in own):
            if best.lacks_a_part or _is_same_crash(best.error, bare):  # no mask can help
                return best
            if (tried := trial(with_mask(best.call, index, form))).error is None:
                return tried
            best = max(best, tried, key=lambda one: one.progress)
    return best


def _is_same_crash(one: BaseException | None, other: BaseException | None) -> bool:
    """Whether torch refused the same line in the same words."""
    if not (isinstance(one, RuntimeError) and isinstance(other, RuntimeError)):
        return False
    return not is_precondition(one) and str(Crash("", one)) == str(Crash("", other))


def _on_the_source(mask: Mask) -> Iterator[Mask]:
    """Yield the forms of a decoder's mask that covers the source, for its cross-attention."""
    if mask.side == "target" and is_named(mask.name, "dec.*"):
        yield from replace(mask, side="source").forms(False)


def at_other_sizes(built: Built, call: Call, error: BaseException) -> Iterator[Call]:
    """Yield the call at the sizes that a model may insist on, by its own `assert` or not."""
    if call.two_stacks and not call.signal:
        lengths = {**call.lengths, "target": call.lengths["source"]}
        yield replace(call, lengths=lengths, needs="equal lengths")
    was_refused, named = is_precondition(error), [*map(int, re.findall(r"[1-9]\d*", str(error)))]
    written = [size for size in written_sizes(built, call, error) if size <= forms.LONGEST][:2]
    fixed = [
        length
        for length in dict.fromkeys(
            forms.fixed_lengths(built, call.width)[:_MOST_LENGTHS] + written
        )
        if length <= _CHEAP_LENGTH or was_refused or any(n % length < 2 < n for n in named)
    ]
    if was_refused and not call.sequence_first:  # it may take one token at a time
        fixed.append(1)
    pairs = [(n, n) for n in fixed]
    if call.two_stacks:
        pairs += [(one, other) for one in fixed[:3] for other in fixed[:3] if one != other]
    for source, target in pairs:
        lengths = forms.with_lengths(built, source, target)
        yield replace(call, lengths=lengths, needs="these lengths")
    values = {**built.constants, **built.arguments}.items()
    batches = [n for name, n in values if is_named(name, BATCH_SIZE) and type(n) is int]
    pairs = [(call.lengths["source"], call.lengths["target"]), *pairs[:2]]
    for batch in dict.fromkeys(batches + [size for size in written if size <= _CHEAP_LENGTH]):
        for source, target in dict.fromkeys(pairs + [(n, n) for n in written if n != batch]):
            lengths = {"batch": batch, "source": source, "target": target}
            yield replace(call, lengths=lengths, needs="these sizes")
    if (call.signal or call.features) and call.lengths["batch"] in named:
        yield replace(call, lengths={**call.lengths, "batch": 1}, needs="these sizes")
