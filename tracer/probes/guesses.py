"""Tell the failures that are a model's own from those that may come of a value that we guessed."""

import re
from collections.abc import Mapping
from dataclasses import replace

from tracer.errors import InputError
from tracer.probes.preparation import Prepared, prepared_from, without_guesses
from tracer.probes.suite import run_all
from tracer.report import CANNOT_CHECK, Result
from tracer.user_models.calling.construct import Built, ask_for, build
from tracer.user_models.calling.conventions import is_named

_DEPEND_ON_SIZES = ("crash", "score_scale")  # these show when two sizes don't go together
_AMOUNT = re.compile(r"(output|outputs|differ|differs) by \S+")


def without_doubt(
    target: object, first: Prepared, results: list[Result]
) -> tuple[Prepared, list[Result]]:
    """Return a build and its results, with no failure that a guess may have caused.

    The values are asked for in place of such failures, or of the report if it has no others.
    """
    failures = [result for result in results if result.status == "fail"]
    own = _own_failures(target, first, failures) if failures else []
    is_warned = any(r.status == "warn" and r.name in _DEPEND_ON_SIZES for r in results)
    if (own != failures or is_warned) and (certain := without_guesses(target, first)):
        return certain, run_all(certain)
    if own == failures:
        return first, results
    question = ask_for(first.built.name, first.built.unknown)
    if not own:
        raise question
    doubted = (failure.name for failure in failures if failure not in own)
    asked = {name: Result(name, "not_checked", str(question), CANNOT_CHECK) for name in doubted}
    return first, [asked.get(result.name, result) for result in results]


def _own_failures(target: object, first: Prepared, failures: list[Result]) -> list[Result]:
    """Return the failures that are the same whatever is guessed.

    A guess that shapes the weights is a size, and any will do. Any other may be a switch or a
    factor, so the model is probed again with another value for each of those.
    """
    built = first.built
    guessed = {name: built.arguments.get(name) for name in built.unknown}
    if not all(isinstance(value, int) for value in guessed.values()):
        return []
    sizes = [name for name, value in guessed.items() if _is_a_size(target, built, name, value)]
    failures = [r for r in failures if not (sizes and r.name in _DEPEND_ON_SIZES)]
    others = {name: _unlike(name, value) for name, value in guessed.items() if name not in sizes}
    if not (others and failures):
        return failures
    try:
        again = run_all(prepared_from(target, _rebuilt(target, built, others)))
    except InputError:
        return []
    return [failure for failure in failures if _gist(failure) in map(_gist, again)]


def _unlike(name: str, value: object) -> object:
    """Return a value that has another effect. At 0 a switch is off, but a factor gives NaN."""
    return 0.5 if is_named(name, r".*(scale|scaling|temp\w*|factor)") else type(value)()


def _rebuilt(target: object, built: Built, args: Mapping[str, object]) -> Built:
    return build(target, replace(built.stated, args={**built.stated.args, **args}), built.choices)


def _is_a_size(target: object, built: Built, name: str, value: object) -> bool:
    try:
        doubled = _rebuilt(target, built, {name: 2 * value}) if type(value) is int else built
    except InputError:
        return False
    own, other = ([w.shape for w in one.module.state_dict().values()] for one in (built, doubled))
    return own != other


def _gist(result: Result) -> tuple[object, ...]:
    return result.name, result.status, result.location, _AMOUNT.sub("", result.message)
