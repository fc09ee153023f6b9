"""When no call runs, report the model's crash if it is surely its own, or else what to state."""

import inspect
import re
from typing import get_args

from tracer.errors import CannotTell, InputError
from tracer.options import option
from tracer.user_models.calling import blame, conventions
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call, has_no_matrix
from tracer.user_models.calling.construct import Built, ask_for
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.calling.cures import cure_for, may_need_set_up
from tracer.user_models.calling.feed import Rotary
from tracer.user_models.calling.fixed_sizes import wants_other_sizes
from tracer.user_models.calling.rebuilds import MayBeASwitch
from tracer.user_models.calling.results import NoTensor, Unreadable
from tracer.user_models.calling.signature import cannot_call, state_shapes
from tracer.user_models.calling.sizes import settings, size_name
from tracer.user_models.calling.trials import ForwardCrash, Trial
from tracer.user_models.failure import is_users, location_of
from tracer.user_models.loading.usage import globals_set
from tracer.user_models.preserve import submodules


def refusal(built: Built, tried: Trial) -> InputError:
    """Return the model's crash if the call is known to be right, and otherwise what to state."""
    call, error = tried.call, tried.error
    assert error
    if isinstance(error, NoTensor):
        return _at_forward(ForwardCrash(call, call.sample(), error))
    if isinstance(error, Unreadable):
        return cannot_call(built, str(error))
    crash = ForwardCrash(call, call.sample(), error)
    if blame.fails_on_any_input(error):
        return crash
    if built.unknown and "Unknown" in str(error):  # it used our placeholder
        return ask_for(built.name, built.unknown)
    if parts := _named_for_a_module(built, error):
        return ask_for(built.name, parts)
    if built.unknown:
        return _under_a_guess(built, tried, crash)
    if built.stated.inputs is None and wants_other_sizes(built, call, error):
        hint = f"It may run at one batch size or length only, which {option('args')} can change"
        return cannot_call(built, f"{str(crash).rstrip('.')}. {hint}")
    if _is_known_to_be_right(built, tried):
        return crash
    return cannot_call(built, str(crash), cure_for(built, tried))


def _named_for_a_module(built: Built, error: BaseException) -> list[str]:
    """Return the parts for which a config gave us only a name, if the model then called one."""
    texts = (name for name, value in built.arguments.items() if type(value) is str)
    parts = [name for name in texts if is_named(name, conventions.PART)]
    return parts if "'str' object is not callable" in str(error) else []


def _under_a_guess(built: Built, tried: Trial, crash: ForwardCrash) -> CannotTell:
    """Ask for the arguments that we guessed, unless the error points to something else."""
    if (cure := cure_for(built, tried)) != state_shapes(built) and not tried.seen.tables:
        return cannot_call(built, str(crash), cure)
    doubt = f"{crash}. The cause may be that we {ask_for(built.name, built.unknown)}"
    are_switches = built.is_guessed and all(is_named(n, conventions.FLAG) for n in built.unknown)
    is_fixed = wants_other_sizes(built, tried.call, crash.error)
    if are_switches and not is_fixed and _is_known_to_be_right(built, tried):
        return MayBeASwitch(doubt, crash, built.choices.guess > 0)
    return CannotTell(doubt)


def _at_forward(crash: ForwardCrash) -> ForwardCrash:
    """Point at `forward`, for a fault that shows only once it has returned."""
    code = inspect.unwrap(type(crash.call.module).forward).__code__
    crash.location, crash.seen = (
        location_of(code.co_filename, code.co_firstlineno),
        str(crash.error),
    )
    crash.args = (f"{crash.location}: {crash.seen}",)
    return crash


def _is_known_to_be_right(built: Built, tried: Trial) -> bool:
    """Whether the model read our inputs as we meant them, and then failed on its own."""
    call, error = tried.call, tried.error
    assert error
    doubts = (blame.is_precondition, blame.is_the_machines, blame.may_be_about_an_argument)
    if any(doubt(error) for doubt in doubts) or tried.seen.failed_on_guess:
        return False
    if _names_a_guessed_width(built, error):
        return False
    is_none = "NoneType" in str(error)
    if may_need_set_up(built, error) and (not is_none or _may_lack_a_value(built, call)):
        return False
    if built.stated.inputs is not None:
        return call.is_users or not _refuses_the_shape(tried)
    _, *rest = call.roles
    targets = [name for name in rest if call.roles[name] == "target"]
    is_guess = not all(is_named(name, conventions.TARGET) for name in targets)
    has_a_table = not {*call.roles.values()}.isdisjoint(get_args(Rotary))  # of a guessed shape
    if call.extras or has_a_table or (is_guess and len(tried.seen.tables) < 2):
        return False
    if call.signal or call.features or is_named(built.name, conventions.ROTARY):
        return False  # their shapes are guesses
    if all(call.vocabs.values()):
        return bool(tried.seen.tables)
    is_part = not built.sizes.keys() & {"input", "classes", "output"}
    has_any_width = len(call.roles) == 3 and has_no_matrix(built.module)  # attention(q, k, v)
    return is_part and ("d_model" in built.sizes or has_any_width) and tried.seen.steps > 1


def _names_a_guessed_width(built: Built, error: BaseException) -> bool:
    """Whether an error has a width that we put in place of a global that couldn't be computed."""
    assumed = globals_set(type(built.module))
    widths = (assumed[n] for n in assumed.keys() & built.invented if size_name(n) == "d_model")
    return any(re.search(rf"\b{width}\b", str(error)) for width in widths)


def _refuses_the_shape(tried: Trial) -> bool:
    """Whether a stated shape or dtype is not what it takes, such as floats in place of tokens."""
    has_other_axes = not tried.seen.has_read and "values to unpack" in str(tried.error)
    return tried.seen.failed_on_input or has_other_axes


def _may_lack_a_value(built: Built, call: Call) -> bool:
    """Whether a None may be an argument that we left out, or a part that is set up later."""
    defaults = [p.default for p in parameters(built.module.forward).values()]
    parts = (p for p in submodules(built.module).values() if is_users(type(p).__module__))
    held = [value for part in parts for value in settings(part).values()]
    return any(value is None for value in defaults + held) or bool(call.masks)
