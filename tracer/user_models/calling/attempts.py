"""Try a constructor with the arguments that its file, its project and our guesses give it."""

import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from tracer.errors import InputError
from tracer.user_models.calling.arguments import Choices, parameters
from tracer.user_models.calling.blame import is_precondition
from tracer.user_models.calling.builders import MOST_USES, Builder, own_calls
from tracer.user_models.calling.filler import Filler
from tracer.user_models.calling.project_settings import NO_SETTINGS, Settings, settings_for
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.calling.stand_ins import skip_tokenizing
from tracer.user_models.failure import FAILURES, Crash, is_out_of_memory
from tracer.user_models.loading import usage
from tracer.user_models.loading.guard import Stopped, downloads_stopped
from tracer.user_models.loading.neighbours import scripts_using
from tracer.user_models.stated import Stated

_GUESSES = ((4, False), (4, True), (48, True), (-1, False))  # with `alike` or not


class Attempt(NamedTuple):
    filler: Filler
    module: object = None
    error: BaseException | None = None


def attempts_at(
    target: Builder,
    args: Mapping[str, object],
    choices: Choices,
    seed: int,
    settings: Settings = NO_SETTINGS,
) -> Iterator[Attempt]:
    names = usage.file_names(target)
    for given in (*islice(own_calls(target), MOST_USES), {}):
        attempt = _attempt(target, Filler(args, choices, names, settings=settings), given, seed)
        yield attempt
        if attempt.filler.invented or attempt.filler.unknown:
            others = (*_rounder(attempt), *variants(choices, attempt.filler.unknown))
            for other in (replace(choices, vocabularies=True), *others):
                yield _attempt(target, Filler(args, other, names, settings=settings), given, seed)


def until_built(attempts: Iterable[Attempt]) -> Iterator[Attempt]:
    for attempt in attempts:
        yield attempt
        if not attempt.error:
            return


def variants(choices: Choices, unknown: Sequence[str]) -> Iterator[Choices]:
    yield replace(choices, alike=True, fills=True)
    for guess, alike in _GUESSES if unknown else ():
        yield replace(choices, guess=guess, alike=alike or choices.alike)


def _rounder(refused: Attempt) -> Iterator[Choices]:
    """Yield rounder widths in place of ours, for a model that insists on a multiple of 64 or so."""
    filler = refused.filler
    ours = {size_name(name, filler.filled) for name in filler.invented}
    if refused.error and is_precondition(refused.error) and "d_model" in ours:
        for d_model in (64, 256):
            sizes = {"d_model": d_model, "d_ff": 3 * d_model, "d_k": d_model // 4}
            sizes = {size: value for size, value in sizes.items() if size in ours}
            yield replace(filler.choices, sizes={**sizes, **filler.choices.sizes})


def as_a_script_calls_it(
    target: Builder, stated: Stated, choices: Choices, seed: int
) -> Attempt | None:
    """Return a build with the arguments that a script gives it, if they leave none unknown."""
    calls = (call for script in scripts_using(target) for call in own_calls(target, script))
    for given in islice(calls, MOST_USES):
        filler = Filler(stated.args, choices, usage.file_names(target))
        attempt = _attempt(target, filler, given, seed)
        if not (attempt.error or filler.unknown):
            return attempt
    return None


def as_its_project_says(target: Builder, first: Attempt, last: Attempt, seed: int) -> Attempt:
    """Return a build with its project's settings, unless the last one knew more."""
    home, signature = usage.namespace_of(target).get("__file__"), [*parameters(target)]
    if not home or "__scope__" not in first.filler.names:
        return last
    lacking = first.filler.lacking | last.filler.lacking
    settings = settings_for(Path(home).resolve(), name_of(target), signature, lacking)
    if not settings.files:
        return last
    *_, told = until_built(
        attempts_at(target, first.filler.args, first.filler.choices, seed, settings)
    )
    is_worse = not last.error and told.filler.choices.guess and not last.filler.choices.guess
    return last if told.error or is_worse else told


def _attempt(target: Builder, filler: Filler, given: Mapping[str, object], seed: int) -> Attempt:
    torch.default_generator.manual_seed(seed)
    try:
        # A name that we chose must not start a download, as it would in `from_pretrained`.
        with downloads_stopped(lambda: filler.unknown or filler.settings.files):
            module = filler.call(target, given)
        if isinstance(module, nn.Module) and "_modules" not in vars(module):
            raise NotImplementedError("its constructor never calls super().__init__()")
        if isinstance(module, nn.Module):
            filler.add_late_fields(module)
            skip_tokenizing(module)
        return Attempt(filler, module)
    except InputError:
        raise
    except (*FAILURES, Stopped) as error:
        if is_out_of_memory(error):
            raise Crash(f"building {name_of(target)}", error) from None
        return Attempt(filler, error=error)


def set_unbound_globals(target: Builder, args: Mapping[str, object]) -> None:
    """Give its file the stated globals that it reads, and leaves to a script to set."""
    if scope := usage.namespace_of(target).get("__scope__"):
        read = {name for statement in scope.statements for name in statement.reads}
        for name in args.keys() & read - scope.setters.keys() - scope.namespace.keys():
            if not hasattr(builtins, name):
                scope.namespace[name] = scope.project.assumed[name] = args[name]


def name_of(target: Builder) -> str:
    return getattr(target, "__name__", type(target).__name__)
