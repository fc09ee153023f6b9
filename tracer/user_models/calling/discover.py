"""Work out how to call a model, by trying the calls that its example or its signature allows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from tracer.errors import CannotTell, InputError
from tracer.user_models.calling import blame, conventions, trials
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.causality import with_causality
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.calling.examples import StatedCall
from tracer.user_models.calling.fixed_sizes import wants_other_sizes
from tracer.user_models.calling.kept_state import starting_afresh
from tracer.user_models.calling.rebuilds import WantsSizes
from tracer.user_models.calling.refinements import (
    given_positions,
    with_head,
    with_labels,
    with_layout,
    with_positions,
)
from tracer.user_models.calling.refusal import refusal
from tracer.user_models.calling.results import Unreadable
from tracer.user_models.calling.set_up import with_set_up
from tracer.user_models.calling.signature import candidates, cannot_call
from tracer.user_models.calling.trials import ForwardCrash, Trial, attempt, run, same, trial
from tracer.user_models.calling.unbatched import unbatched_trials, with_batch_axis_or_none
from tracer.user_models.failure import FAILURES, Crash, contained
from tracer.user_models.graph.intercept import Interceptor
from tracer.user_models.preserve import is_lazy_layer, preserved, submodules

_A_FEW_STEPS = 3  # that a wrong kind of input may get through
_MOST_STEPS = 20_000  # in all the trials that fail
_MOST_RETRIED = 3  # of the calls that got furthest


def find_call(
    built: Built, needs_logits: bool = True, vet: Callable[[Trial], None] | None = None
) -> Call:
    """Return how to call a model. A trace doesn't need its logits, so any output will do for one.

    Raises ForwardCrash if the fault is the model's, and otherwise CannotTell. `vet` is given the
    first trial that runs, and may refuse it before any more passes are made.
    """
    parts = submodules(built.module).values()
    if built.live and any(map(is_lazy_layer, parts)):
        raise InputError(f"{built.name} has lazy layers that we would change: run it once first")
    if any(isinstance(part, nn.Embedding) and not part.num_embeddings for part in parts):
        raise CannotTell(
            f"{built.name} has a table with no rows: its tokenizer or its data may be missing"
        )
    with preserved(built.module), contained(), torch.no_grad():
        _set_training(built, False)
        with preserved(built.module):  # a trial may fill a cache
            found = _fitted(built)
        if vet and not found.error:
            vet(found)
        if isinstance(found.error, Unreadable) and not needs_logits:
            return replace(found.call, causal=built.stated.causal)
        if found.error:
            raise refusal(built, found)
        if needs_logits and built.stated.inputs is None and _is_no_target(found):
            raise cannot_call(built, "its second argument is neither a target nor its labels")
        call = with_layout(with_head(starting_afresh(found.call) if needs_logits else found.call))
        if built.stated.inputs is None:
            call = with_positions(with_labels(with_batch_axis_or_none(call)))
        call = _for_training(built, call)
        return with_causality(built, call)


def _set_training(built: Built, training: bool) -> None:
    for part in submodules(built.module).values():
        part.training = training


def _fitted(built: Built) -> Trial:
    """Return the best trial, unless a stated example failed on sizes that we made up."""
    wanted = {} if built.stated.inputs is None else StatedCall(built).wanted_sizes()
    if wanted.keys() <= built.choices.sizes.keys():
        return _first_that_runs(built, _candidates(built))
    with suppress(ForwardCrash, CannotTell):
        if not (found := _first_that_runs(built, _candidates(built))).error:
            return found
    raise WantsSizes(f"the example doesn't fit {built.name}: give its sizes", wanted)


def _candidates(built: Built) -> list[Call]:
    if built.stated.inputs is None:
        return list(candidates(built))
    stated = StatedCall(built)
    if not (calls := list(stated.candidates())):
        raise cannot_call(built, "its first input must have a batch axis and at least one more")
    has_run = built.stated.observed and built.stated.observed.loss
    if stated.is_exact and not has_run:
        _run_exactly(built, stated, calls[0])
    return calls


def _run_exactly(built: Built, stated: StatedCall, call: Call) -> None:
    """Make the user's own call, and raise if it fails both in training and outside it."""
    for training in (False, True):
        _set_training(built, training)
        try:
            with Interceptor():
                stated.run_exactly()
            return
        except InputError:
            raise
        except FAILURES as error:
            if training:
                own = replace(call, lengths=call.example, needs="these sizes")
                crash = ForwardCrash(own, own.sample(), error)
                is_ours = built.unknown or blame.is_the_machines(error)
                raise cannot_call(built, str(crash)) if is_ours else crash from None
        finally:
            _set_training(built, False)


def _first_that_runs(built: Built, calls: list[Call]) -> Trial:
    """Return the first trial that runs and reads its inputs, or else the one that got furthest."""
    failed: list[Trial] = []
    doubtful: list[Trial] = []
    misread: list[Call] = []
    for tried in _trials(built, calls, failed, misread):
        if tried.error:
            failed.append(tried)
            if sum(failure.seen.steps for failure in failed) > _MOST_STEPS:
                break
        elif not _reads_its_inputs(tried.call, calls[0]):
            misread.append(tried.call)
        else:
            if not _may_be_transposed(tried.call):
                return tried
            doubtful.append(tried)
            turned = trial(replace(tried.call, sequence_first=True)) if tried.call.needs else tried
            if not turned.error and not _may_be_transposed(turned.call):
                return turned
    if doubtful:
        return doubtful[0]
    if not failed:
        raise cannot_call(built, "its second argument changes nothing")
    usual = [t for t in failed if not t.call.needs or isinstance(t.error, Unreadable)] or failed
    furthest = _furthest(usual, calls[0])[0]
    is_further = furthest.seen.steps > usual[0].seen.steps + _A_FEW_STEPS
    is_further |= bool(furthest.seen.tables) and usual[0].seen.failed_on_input
    best = furthest if is_further or isinstance(furthest.error, Unreadable) else usual[0]
    if best.error and blame.is_precondition(
        best.error
    ):  # it may fail later at sizes that it allows
        allowed = [t for t in failed if t.call.needs and t.error and t.seen.tables]
        allowed = [t for t in allowed if t.error and not blame.is_precondition(t.error)]
        later = [t for t in allowed if t.seen.steps > best.seen.steps + _A_FEW_STEPS]
        return _furthest(later, best.call)[0] if later else best
    if best.error and wants_other_sizes(built, best.call, best.error):
        alike = [t for t in failed if t.call.sequence_first == best.call.sequence_first]
        at_its_own = _furthest(
            [t for t in alike if t.call.lengths["source"] > 1 or t is best], best.call
        )[0]
        lines = {Crash("", tried.error).location for tried in (best, at_its_own) if tried.error}
        return at_its_own if len(lines) > 1 and at_its_own.seen.steps > best.seen.steps else best
    return best


def _is_no_target(tried: Trial) -> bool:
    """Whether a second input of no usual name, such as each token's time, is never looked up."""
    names = [name for name, role in tried.call.roles.items() if role == "target"]
    is_guess = bool(names) and not is_named(names[0], conventions.TARGET)
    return is_guess and all(tried.call.vocabs.values()) and [*tried.seen.tables] == ["source"]


def _may_be_transposed(call: Call) -> bool:
    """Return whether the call mixes examples, as one on transposed inputs would."""
    if not (call.sequence_first or (call.needs and (call.two_stacks or call.example))):
        return False
    one, other = call.sample(), call.sample(seed=1)
    for side in call.vocabs:
        other.of(side)[-1] = one.of(side)[-1]
    return not same(run(call, one)[-1], run(call, other)[-1])


def _trials(
    built: Built, calls: list[Call], failed: list[Trial], misread: list[Call]
) -> Iterator[Trial]:
    """Yield each call without masks. Then try harder with those in `failed` that got furthest."""
    for call in calls:
        if call.needs and any(call.roles == other.roles for other in misread):
            continue  # it ran at small sizes, and larger ones would only take longer
        yield (bare := trial(trials.without_masks(call)))
        if bare.error and blame.fails_on_any_input(bare.error) and bare.seen.tables:
            return
        if isinstance(bare.error, Unreadable):
            yield trial(replace(bare.call, returns_loss=True))
    firsts: dict[str, Call] = {}
    for call in calls:
        firsts.setdefault(f"{call.roles} {call.vocabs}", call)
    for call in firsts.values():
        yield from unbatched_trials(trials.without_masks(call))
    yield from map(trial, with_set_up(trials.without_masks(calls[0])))
    if failed and built.stated.inputs is None:  # it may insist on positions that look optional
        placed = given_positions(failed[0].call)
        yield from (trial(call) for name, call in placed if name in str(failed[0].error))
    required = {mask.name for call in calls for mask in call.masks if mask.required}
    readings = {str(call.roles): call for call in calls}.values()
    for tried in [tried for reading in readings for tried in _furthest(failed, reading)]:
        yield from trials.mask_trials(_requiring(tried.call, required), tried.error)
        if failed[-1].lacks_a_part:
            return
    best = (tried for reading in readings for tried in _furthest(failed, reading)[:2])
    hopeful = {id(tried): tried for tried in (*failed[:1], *best)}
    for tried in hopeful.values() if built.stated.inputs is None else ():
        if not tried.error or isinstance(tried.error, TypeError | AttributeError | NameError):
            continue  # no size can help
        for call in trials.at_other_sizes(built, tried.call, tried.error):
            yield (resized := trial(call))
            if resized.progress > tried.progress:
                yield from trials.mask_trials(_requiring(call, required), resized.error)


def _requiring(call: Call, names: set[str]) -> Call:
    return replace(call, masks=tuple(replace(m, required=m.name in names) for m in call.masks))


def _furthest(failed: list[Trial], like: Call) -> list[Trial]:
    """Return the trials that got furthest, among those that read the arguments like this call."""
    alike = [t for t in failed if t.call.roles == like.roles] or failed
    return sorted(alike, key=lambda tried: tried.progress, reverse=True)[:_MOST_RETRIED]


def _reads_its_inputs(call: Call, likeliest: Call) -> bool:
    """Return whether a call that runs has neither an input too many nor one too few."""
    if _reads_its_labels(call):
        return False
    if not call.two_stacks:
        return call.is_users or bool(call.given) or not _drops_target(call, likeliest)
    inputs = call.sample()
    target = next(name for name, role in call.roles.items() if role == "target")
    if is_named(target, conventions.LABELS) or not is_named(target, conventions.TARGET):
        other = replace(inputs, target=call.sample(seed=1).target)  # they may be its labels
        if same(logits := run(call, inputs), run(call, other)) and not logits.isnan().all():
            return False
    wanted = parameters(call.module.forward)
    if not any(name in wanted and wanted[name].default is None for name in call.memories):
        return True
    # One class often serves as an encoder layer and as a decoder layer.
    return not same(run(call, inputs), run(call, replace(inputs, source=inputs.source.flip(0))))


def _reads_its_labels(call: Call) -> bool:
    """Whether what we took for labels is a decoder's input, as the logits depend on it."""
    names = [name for name, role in call.roles.items() if role == "labels"]
    if not names or call.vocabs[call.last]:  # for tokens, `_drops_target` tells
        return False
    inputs, other = call.sample(), call.arguments(call.sample(seed=1))[names[0]]
    changed = replace(call, fixed={**call.fixed, names[0]: other})
    return not same(run(call, inputs), run(changed, inputs))


def _drops_target(call: Call, likeliest: Call) -> bool:
    """Whether a model that runs on one input has a second stack, which crashed."""
    if not likeliest.two_stacks or next(iter(likeliest.roles.values())) == "target":
        return False
    both = replace(likeliest, sequence_first=call.sequence_first)
    length = call.lengths["source"]
    inputs, other = (both.sample(target_len=length, seed=seed) for seed in (0, 1))
    one, two = (attempt(both, replace(inputs, target=i.target)) for i in (inputs, other))
    return one is not None and two is not None and not same(one, two)


def _for_training(built: Built, call: Call) -> Call:
    """Add any optional mask that the model insists on in training."""
    if all(mask.required for mask in call.masks):
        return call
    _set_training(built, True)
    retried = trials.mask_trials(call, error) if (error := trial(call).error) else ()
    call = next((tried.call for tried in retried if not tried.error), call)
    _set_training(built, False)
    return call
