"""Build a model again with other values of ours, until one build can be called."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import TypeVar

from tracer.errors import CannotTell, InputError
from tracer.options import option
from tracer.user_models.calling.arguments import Choices
from tracer.user_models.calling.attempts import (
    variants,
)
from tracer.user_models.calling.blame import fails_on_any_input
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.failure import Crash, is_out_of_memory

_USUAL_WIDTHS = {64, 128, 256, 384, 512, 768, 1024}
T = TypeVar("T")


class WantsSizes(CannotTell):
    """The user's example doesn't fit some sizes that we made up, and may fit these."""

    def __init__(self, message: str, sizes: Mapping[str, int]) -> None:
        super().__init__(message)
        self.sizes = sizes


class MayBeASwitch(CannotTell):
    """A crash that is the model's own, unless it comes of the switches that we turned on or off."""

    def __init__(self, message: str, crash: Crash, is_on: bool) -> None:
        super().__init__(message)
        self.crash, self.is_on = crash, is_on


def first_usable(
    build_with: Callable[[Choices], Built], choices: Iterable[Choices], use: Callable[[Built], T]
) -> T:
    """Return what `use` makes of the first build that it doesn't fail on, or raise its first error.

    A value that we chose may show itself to be wrong only when the model is called.
    """
    failures: list[InputError] = []
    tried: list[object] = []
    waiting = [(choice, True) for choice in choices]
    while waiting:
        (choice, has_variants), built = waiting.pop(0), None
        try:
            built = build_with(choice)
            if (key := str(built.arguments)) not in tried:
                tried.append(key)
                return use(built)
        except WantsSizes as wish:
            waiting.insert(0, (replace(choice, sizes={**choice.sizes, **wish.sizes}), has_variants))
        except (Crash, CannotTell) as failure:
            if (built and built.live) or is_out_of_memory(getattr(failure, "error", failure)):
                raise
            if isinstance(failure, Crash) and failure.at_any_size and not (built and built.unknown):
                raise
            is_first_call = built and len(tried) == 1 and isinstance(failure, CannotTell)
            if is_first_call and all(type(f) is CannotTell for f in failures):
                failures.clear()  # it only couldn't be built at our sizes
            failures.append(failure)
            if built and has_variants:
                others = (*variants(choice, built.unknown), *_at_named_sizes(built, failure))
                waiting[:0] = [(other, False) for other in others]
                waiting += [(replace(choice, project=False), True)] if built.read_from else []
    raise _to_report(failures)


def _to_report(failures: list[InputError]) -> InputError:
    """Return a crash that no value of ours can have caused, or else the first failure."""
    sure = (f for f in failures if isinstance(f, Crash) and fails_on_any_input(f.error))
    if certain := next(sure, None):
        return certain
    switched = {f.is_on: f.crash for f in failures if isinstance(f, MayBeASwitch)}
    if len(switched) == 2 and switched[True].location == switched[False].location:
        return switched[True]
    first = failures[0]
    if (
        isinstance(first, Crash)
        and len({getattr(f, "location", first.location) for f in failures}) > 1
    ):
        return CannotTell(  # it fails elsewhere at other sizes, so ours may be the cause
            f"can't find sizes that it runs at: {first}. Give its own with {option('args')}"
        )
    return first


def _at_named_sizes(built: Built, failure: InputError) -> Iterator[Choices]:
    """Yield the sizes that an error names: a width that is fixed, or a count of patches."""
    text = str(getattr(failure, "error", failure))
    named = {int(size) for size in re.findall(r"\b\d{2,4}\b", text)}
    clash = re.search(r"a \((\d+)\) must match the size of tensor b \((\d+)\)", text)
    if clash and built.sizes.keys() & {"patch_size", "image_size"}:
        for ours, wanted in permutations(map(int, clash.groups())):
            if 0 <= (extra := ours - built.sizes.get("max_len", 0)) <= 1:  # for a class token
                yield replace(built.choices, sizes={"max_len": wanted - extra})
    if any(size_name(name) == "d_model" for name in built.invented):
        for width in sorted(named & _USUAL_WIDTHS - {*built.sizes.values()})[:1]:
            yield replace(built.choices, sizes={"d_model": width, "heads": 8})
