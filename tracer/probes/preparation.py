"""Build a copy of the model that is ours to probe, and find how to call it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from tracer import limits
from tracer.errors import CannotTell, InputError
from tracer.options import option
from tracer.probes.inference_only import fit_to_probe
from tracer.probes.subject import Subject
from tracer.user_models.calling.arguments import Choices
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.construct import OWN_SIZES, Built, ask_for, build
from tracer.user_models.calling.conventions import BATCH_SIZE, is_named
from tracer.user_models.calling.discover import find_call
from tracer.user_models.calling.rebuilds import first_usable
from tracer.user_models.calling.sizes import DEPTHS, size_name
from tracer.user_models.calling.trials import Trial
from tracer.user_models.failure import FAILURES, Crash, describe
from tracer.user_models.graph.shape_only import Unallocated
from tracer.user_models.preserve import private_copy, tensors
from tracer.user_models.stated import Stated

_CHOICES = (Choices(), Choices(keep="widths"), OWN_SIZES)
_SHORT, _FEW = 18, 2  # a length and a batch size, in place of a file's constants
SHORTEST = 4  # the probes compare a position with two before it and one after


class TooLong(CannotTell):
    """The only input that a model takes is too large. `smaller` may change its file's constants."""

    smaller: Mapping[str, object] = {}


@dataclass
class Prepared:
    built: Built
    call: Call
    twin: Built | None  # built with another seed, which shows the tensors that are random or unset

    @cached_property
    def subject(self) -> Subject:
        """The model with its weights drawn afresh. Its own are lost from then on."""
        return Subject(self.built, self.call, self.twin)


def prepare(target: object, stated: Stated) -> Prepared:
    """Try small sizes, then the model's own: ours may clash with one that we didn't recognise."""
    return first_usable(partial(_build, target, stated), _CHOICES, partial(prepared_from, target))


def _build(target: object, stated: Stated, choices: Choices) -> Built:
    if choices.keep == "all":  # these may be too large to build
        with suppress(Crash), Unallocated():
            _refuse_if_large(build(target, stated, choices), Tensor)  # a cache may be the most
    return build(target, stated, choices)


def without_guesses(target: object, first: Prepared) -> Prepared | None:
    """Return the model as its own script builds it, if that leaves nothing to guess."""
    with suppress(InputError):
        built = _build(target, first.built.stated, OWN_SIZES)
        if not built.unknown:
            return prepared_from(target, built)
    return None


def with_positions(target: object, first: Prepared) -> Prepared:
    """Return the model with its optional positions switched on, or else ask for them."""
    with suppress(InputError):
        built = build(target, first.built.stated, replace(first.built.choices, fills=True))
        if any(name in built.arguments for name in built.left_off):
            return prepared_from(target, built)
    raise ask_for(first.built.name, first.built.left_off)


def at_own_depth(target: object, first: Prepared) -> Prepared | None:
    """Return the model with as many layers as its author gives it, if that is more than it has."""
    built = first.built
    depth = max(built.sizes.get(name, 0) for name in DEPTHS)
    if built.choices.keep != "nothing" or not depth < built.own_depth <= limits.PROBED_LAYERS:
        return None
    deep = build(target, built.stated, replace(built.choices, keep="depth"))
    _refuse_if_large(deep)
    return Prepared(deep, replace(first.call, module=deep.module), None)


def prepared_from(target: object, built: Built) -> Prepared:
    _refuse_if_large(built)
    # A builder may hand out one instance every time, and that is the user's too.
    with _empty_as_nan():
        twin = None if built.live else build(target, built.stated, built.choices, seed=1)
    if not twin or twin.module is built.module:
        built, twin = replace(built, module=_copy(built), live=False), None
    call = find_call(built, vet=partial(_refuse_if_long, built))
    if built.is_guessed and not call.signal and call.lengths["source"] <= SHORTEST:
        raise ask_for(built.name, built.unknown)  # a guess may be its length, so another is tried
    return Prepared(built, fit_to_probe(built, call), twin)


@contextmanager
def _empty_as_nan() -> Iterator[None]:
    """Have `torch.empty` fill its tensors with NaN, as it does in deterministic mode."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _refuse_if_large(built: Built, kind: type = nn.Parameter) -> None:
    count = sum(t.numel() for t in tensors(built.module).values() if isinstance(t, kind))
    if count > limits.PROBED_PARAMS:
        raise CannotTell(
            f"{built.name} has {count:,} parameters, and the limit for a check is "
            f"{limits.PROBED_PARAMS:,}: name its class, or build it smaller"
        )


def _refuse_if_long(built: Built, tried: Trial) -> None:
    """Refuse a model that insists on so large an input that the probes would take minutes."""
    call = tried.call
    if not call.needs or tried.seen.values <= limits.PROBED_VALUES:
        return
    numbers = {name: value for name, value in built.constants.items() if type(value) is int}
    lengths = (name for name in numbers if size_name(name) == "max_len")
    smaller = {name: _SHORT for name in lengths if numbers[name] in call.lengths.values()}
    smaller |= {name: _FEW for name in numbers if is_named(name, BATCH_SIZE)}
    batch, length = call.extent(call.sample(), "source")
    error = TooLong(
        f"{built.name} runs only at {batch} × {length} positions, where a pass makes "
        f"{tried.seen.values:,} values, and the limit for a check is {limits.PROBED_VALUES:,}: "
        f"make its length, batch size or width smaller, with {option('args')} or in its code"
    )
    error.smaller = smaller
    raise error


def _copy(built: Built) -> nn.Module:
    try:
        return private_copy(built.module)
    except FAILURES as error:
        raise CannotTell(f"can't copy {built.name} ({describe(error)}): name its class") from None
