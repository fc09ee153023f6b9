"""Build the model, run every probe on it, and report what they found."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

import torch
from msgspec.structs import replace

from tracer.config.load import Loaded, load_model
from tracer.errors import CannotTell, InputError
from tracer.options import option
from tracer.probes.after_crash import after_crash
from tracer.probes.catalogue import AGAINST
from tracer.probes.guesses import without_doubt
from tracer.probes.loss_function import check_cross_entropy, is_cross_entropy
from tracer.probes.preparation import (
    Prepared,
    TooLong,
    at_own_depth,
    prepare,
    with_positions,
)
from tracer.probes.results import cause_first, verdict
from tracer.probes.run import dtype_of
from tracer.probes.stated_sizes import refuse_stated_sizes
from tracer.probes.suite import DEEP_PROBES, run_all, run_some
from tracer.report import Report, Result
from tracer.tracing.threads import one_thread
from tracer.user_models.calling.construct import spell_call
from tracer.user_models.failure import (
    Crash,
    contained,
)
from tracer.user_models.loading.target import opened
from tracer.user_models.loading.usage import left_out
from tracer.user_models.preserve import random_state_kept
from tracer.user_models.stated import Stated


def examine(target: object, stated: Stated, against: str | None) -> Report:
    model = load_model(against) if against else None
    try:
        report = _report(target, stated, model)
    except TooLong as refusal:
        return _at_smaller_constants(target, stated, model, refusal)
    except CannotTell as refusal:
        refuse_stated_sizes(target, stated, str(refusal))
        raise
    if crash := _crash_in(report):
        refuse_stated_sizes(target, stated, f"{crash.location}: {crash.message}")
    return report


def _crash_in(report: Report) -> Result | None:
    return next((r for r in report.results if r.name == "crash" and r.status == "fail"), None)


def _at_smaller_constants(
    target: object, stated: Stated, model: Loaded | None, refusal: TooLong
) -> Report:
    """Load the file again with a short length and a small batch, if the model then runs."""
    if refusal.smaller and isinstance(target, str):
        with suppress(InputError):
            smaller = dataclasses.replace(stated, args={**refusal.smaller, **stated.args})
            if not _crash_in(report := _report(target, smaller, model)):
                return report
    raise refusal


def _report(target: object, stated: Stated, model: Loaded | None) -> Report:
    with (
        random_state_kept(),
        contained(),
        torch.inference_mode(False),
        opened(target, stated.args) as found,
        torch.enable_grad(),
    ):
        subject = (
            str(target) if found is not target else getattr(found, "__name__", type(found).__name__)
        )
        with one_thread():
            results, notes = _findings(found, stated, model)
    return Report(subject, cause_first(results), (*left_out(found), *notes))


def _findings(
    found: object, stated: Stated, model: Loaded | None
) -> tuple[list[Result], list[str]]:
    if is_cross_entropy(found):
        return check_cross_entropy(found), ["Compared with torch's cross-entropy on logits."]
    try:
        prepared = prepare(found, stated)
    except Crash as crash:
        return after_crash(found, crash, skipped=() if model else AGAINST), []
    results = run_all(prepared)
    if prepared.built.left_off and any(result.kind == "no_positions" for result in results):
        results = run_all(prepared := with_positions(found, prepared))
    if prepared.built.is_guessed:
        prepared, results = without_doubt(found, prepared, results)
    if all(result.status != "fail" for result in results):
        deeper = _at_own_depth(found, prepared)
        results = [deeper.get(result.name, result) for result in results]
    notes = list(_notes(prepared))
    return results + (_against(found, prepared, model) if model else []), notes


def _at_own_depth(found: object, first: Prepared) -> dict[str, Result]:
    """Return the failures that only a layer deeper than the first few has."""
    try:
        deep = at_own_depth(found, first)
    except InputError:  # its depth may go with sizes that we changed
        return {}
    return {
        r.name: replace(r, message=f"with {first.built.own_depth} layers, {r.message}")
        for r in (run_some(deep, DEEP_PROBES) if deep else ())
        if r.status == "fail"
    }


def _against(found: object, prepared: Prepared, model: Loaded) -> list[Result]:
    from tracer.probes.against import config_mismatch  # these import our own model
    from tracer.probes.values import value_mismatch

    return [
        verdict("config_mismatch", lambda: config_mismatch(found, prepared, model)),
        verdict("value_mismatch", lambda: value_mismatch(prepared.subject, model)),
    ]


def _notes(prepared: Prepared) -> Iterator[str]:
    built, call = prepared.built, prepared.call
    if observed := built.stated.observed:
        yield f"{built.name} is checked with the masks that it gets at {observed.location}."
    if built.arguments:
        yield f"Built as {spell_call(built.name, built.arguments)}."
    if built.is_guessed:
        yield f"The values of {', '.join(dict.fromkeys(built.unknown))} are guesses."
    if call.sequence_first:
        yield "It reads its input as (length, batch), so it was called that way."
    if call.unbatched:
        yield "It takes one sequence with no batch axis, so it was called that way."
    ours = [mask.spelled() for mask in call.masks if mask.layout and mask.causal is None]
    if ours:
        yield f"It reads {'; '.join(ours)}. Check that you pass the same."
    if call.causal and not call.two_stacks and built.stated.causal is None:
        yield f"Taken for a decoder. If it is an encoder, add {option('causal', False)}."
    dtype = str(dtype_of(call)).removeprefix("torch.")
    yield f"Probed on a copy, in {dtype}, with the weights drawn afresh."
