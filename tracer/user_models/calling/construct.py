"""Build a model from its class or its builder, as its own file does where it can."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torch import nn

from tracer.errors import CannotTell, InputError, quote, suggest
from tracer.options import option
from tracer.user_models.calling.arguments import Choices
from tracer.user_models.calling.attempts import (
    Attempt,
    as_a_script_calls_it,
    as_its_project_says,
    attempts_at,
    name_of,
    set_unbound_globals,
    until_built,
)
from tracer.user_models.calling.blame import fails_on_any_input, is_precondition, is_the_machines
from tracer.user_models.calling.builders import Builder, builders, is_same_class
from tracer.user_models.calling.conventions import PART, is_named
from tracer.user_models.calling.sizes import constant_sizes, read_sizes
from tracer.user_models.calling.wrappers import FunctionModule, model_in, takes_tensors, unwrapped
from tracer.user_models.failure import Crash, contained
from tracer.user_models.loading import usage
from tracer.user_models.preserve import random_state_kept, tensors
from tracer.user_models.stated import UNSTATED, Stated

SMALL_SIZES, OWN_SIZES = Choices(), Choices(keep="all")
_PAPERS_SIZES = {"d_model": 512, "heads": 8, "d_ff": 2048, "max_len": 100}
SUPPLY_IT = "Put what it lacks in place, and try again"


@dataclass(frozen=True)
class Built:
    """A model, and what is known of its sizes."""

    module: nn.Module
    name: str
    sizes: dict[str, int]  # by our names; `pad` is the padding id
    arguments: dict[str, object]  # what it was given, by the constructor's names
    live: bool = False  # it was given as an instance, so it is the user's to keep
    stated: Stated = UNSTATED
    invented: frozenset[str] = frozenset()  # the arguments whose values we made up
    lacking: frozenset[str] = frozenset()  # those of them for which its file has no value
    unknown: tuple[str, ...] = ()  # those of no known meaning; see `choices.guess`
    choices: Choices = SMALL_SIZES
    left_off: tuple[str, ...] = ()  # optional positions, such as `rope=None`
    own_depth: int = 0  # how many layers its file or its defaults give it
    constants: Mapping[str, object] = field(default_factory=dict)  # the names in its file
    read_from: tuple[str, ...] = ()  # the files of its project that gave it values

    @property
    def is_guessed(self) -> bool:
        return bool(self.choices.guess and self.unknown)


def build(
    target: object, stated: Stated = UNSTATED, choices: Choices = SMALL_SIZES, seed: int = 0
) -> Built:
    """Build a class or call a builder. A module is taken as it is."""
    if isinstance(target, nn.Module):
        if stated.args:
            raise InputError(
                f"{option('args')} can't change a model that is already built: name its class"
            )
        module = unwrapped(target)
        names = usage.file_names(type(module))
        sizes = _pads(names) | read_sizes(module)
        return Built(module, type(module).__name__, sizes, {}, True, stated, constants=names)
    if not callable(target):
        raise InputError(f"{quote(target)} is not a model: name a class, a builder or an nn.Module")
    if takes_tensors(target):
        return Built(FunctionModule(target), name_of(target), {}, {}, stated=stated)
    set_unbound_globals(target, stated.args)
    with contained(), random_state_kept():
        return _construct(target, stated, choices, seed)


def spell_call(name: str, arguments: Mapping[str, object]) -> str:
    given = ", ".join(f"{key}={quote(value)}" for key, value in arguments.items())
    return f"{name}({given})" if given or name.isidentifier() else name  # it may be an expression


def ask_for(name: str, unknown: Sequence[str]) -> CannotTell:
    """Return the refusal that names every argument that must be stated."""
    names = dict.fromkeys(unknown, "VALUE")
    example = f"as in FILE.py:{name}(...)"
    cure = f"add {option('args', names)}, or name an expression that builds it, {example}"
    if any(is_named(argument, PART) for argument in names):  # an option can't spell a module
        builder = f"name the function or the class that builds it; or an expression, {example}"
        cure = f"{builder}; or {watch_it()}"
    return CannotTell(f"can't tell what to give {name} as {', '.join(names)}: {cure}")


def watch_it() -> str:
    """Return the cure that suits any model with a training script."""
    return f"name your training script in its place, with {option('run', True)}"


def _construct(target: Builder, stated: Stated, choices: Choices, seed: int) -> Built:
    """Prefer a build in which every argument is understood, then the file's own builder."""
    attempts = [*until_built(attempts_at(target, stated.args, choices, seed))]
    last = attempts[-1]
    if last.error and "NoneType" in str(last.error) and usage.set_empty_sizes(target):
        return _construct(target, stated, choices, seed)
    needs_parts = last.error or last.filler.unknown or last.filler.parts
    if needs_parts and (built := _by_a_builder(target, stated, choices, seed, last)):
        return built
    # A script's other values, such as a scale, may suit its own sizes only.
    is_open = choices.keep == "all" and (last.error or last.filler.unknown)
    if is_open and (scripted := as_a_script_calls_it(target, stated, choices, seed)):
        last = scripted
    elif choices.project and (last.error or last.filler.lacking):
        last = as_its_project_says(target, attempts[0], last, seed)
    if last.error:
        wide = replace(choices, sizes=_PAPERS_SIZES)
        raise _refusal(target, attempts, lambda: next(attempts_at(target, stated.args, wide, seed)))
    return _built(target, last, stated)


def _by_a_builder(
    target: Builder, stated: Stated, choices: Choices, seed: int, own: Attempt
) -> Built | None:
    """Return what a builder of the class gives. If the class needs one, its slip is the model's."""
    slips = []
    for builder in builders(target):
        try:
            built = _construct(builder, stated, choices, seed)
        except InputError as error:
            slips += [error] if isinstance(error, Crash) and fails_on_any_input(error.error) else []
            continue
        has_parts = bool(tensors(built.module))  # a config may hold their names in their place
        if has_parts and any(is_same_class(kind, target) for kind in type(built.module).__mro__):
            return built
    parts = [name for name in own.filler.unknown if is_named(name, "(en|de)coder")]
    if slips and parts:
        raise slips[0]
    return None


def _built(target: Builder, attempt: Attempt, stated: Stated) -> Built:
    filler, name = attempt.filler, name_of(target)
    assumed = usage.globals_set(target) or usage.globals_set(type(attempt.module))
    for key in sorted(stated.args.keys() - filler.used - assumed.keys()):
        raise InputError(f"{name} takes no argument {quote(key)}{suggest(key, filler.offered)}")
    if not (found := model_in(attempt.module)):
        kind = type(attempt.module).__name__
        raise InputError(f"{name} gives a {kind}, which is not an nn.Module")
    module = unwrapped(found[0])
    names = {**usage.file_names(type(module)), **filler.names}
    arguments = assumed | filler.filled
    invented = (filler.invented | assumed.keys() - stated.args.keys()) & arguments.keys()
    return Built(
        module,
        name,
        _pads(names) | read_sizes(module) | filler.sizes,
        arguments,
        stated=stated,
        invented=frozenset(invented),
        lacking=frozenset(filler.lacking & invented),
        unknown=(*filler.parts, *filler.unknown),
        choices=filler.choices,
        left_off=tuple(filler.left_off),
        own_depth=filler.own_depth,
        constants=names,
        read_from=tuple(file.name for file in filler.settings.files),
    )


def _refusal(
    target: Builder, attempts: list[Attempt], at_other_sizes: Callable[[], Attempt]
) -> InputError:
    """Return the constructor's crash, unless a value of ours may be the cause."""
    (filler, _, error), name = attempts[0], name_of(target)
    assert error
    crash = Crash(f"building {spell_call(name, filler.filled)}", error)
    if fails_on_any_input(error):
        return crash
    guessed = [attempt for attempt in attempts if attempt.filler.choices.guess]
    if guessed and all(own.error and fails_on_any_input(own.error) for own in guessed):
        return _refusal(target, guessed, at_other_sizes)  # each switch was tried on and off
    for lack in (own.error for own in attempts if own.error and _lacks_its_own_file(own)):
        return CannotTell(f"{Crash(f'building {name}', lack)}. {SUPPLY_IT}")
    if filler.unknown:  # with a guess for each it got further, and may have asked for more
        return ask_for(name, [key for attempt in attempts for key in attempt.filler.unknown])
    is_unset = isinstance(error, NameError) or bool(re.search("NoneType|abstract", str(error)))
    is_ours = filler.invented and not _fails_at_any_size(attempts[0], at_other_sizes)
    if is_ours or filler.parts or is_the_machines(error) or is_unset:
        return CannotTell(f"can't work out how to build {name}: {crash}. {_cure(name, error)}")
    return crash


def _cure(name: str, error: BaseException) -> str:
    """Return what to do about a constructor that failed, and may have failed by our fault."""
    if type(error) is NameError:
        return f"Set it with {option('args', {error.name: 'VALUE'})}"
    if not name.isidentifier():
        return "Check the expression's arguments"
    expression = f"name an expression that builds it, as in FILE.py:{name}(...)"
    return f"Give its arguments with {option('args')}, or {expression}"


def _lacks_its_own_file(attempt: Attempt) -> bool:
    """Whether it failed for want of a file that its code names, and no argument of ours."""
    file = attempt.error.filename if isinstance(attempt.error, FileNotFoundError) else None
    texts = (value for value in attempt.filler.filled.values() if isinstance(value, str))
    return isinstance(file, str) and not any(str.__str__(text) in file for text in texts)


def _fails_at_any_size(first: Attempt, at_other_sizes: Callable[[], Attempt]) -> bool:
    """Whether torch refuses the same line at two sets of sizes, and for no size that is fixed."""
    if not isinstance(first.error, RuntimeError | IndexError) or is_precondition(first.error):
        return False
    with suppress(InputError):
        errors = [error for error in (first.error, at_other_sizes().error) if error]
        sizes = [{*re.findall(r"\b\d\d+\b", str(error))} for error in errors]
        lines = {Crash("", error).location for error in errors}
        return len(errors) == 2 and len(lines) == 1 and sizes[0].isdisjoint(sizes[1])
    return False


def _pads(names: Mapping[str, object]) -> dict[str, int]:
    return {size: value for size, value in constant_sizes(names).items() if "pad" in size}
