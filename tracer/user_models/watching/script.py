"""Run a script as Python would, as far as its first backward pass.

It runs in a thread that is left waiting there for good. An exception would stop it too, but would
run its `except` and `finally` blocks, which are where scripts save a checkpoint on the way out.
"""

import atexit
import os
import signal
import sys
import threading
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tracer.errors import InputError
from tracer.options import option
from tracer.process import exclusive, turn_lent
from tracer.user_models import split_target
from tracer.user_models.failure import Crash, contained, users_thread
from tracer.user_models.loading.backups import files_restored
from tracer.user_models.loading.guard import interrupt
from tracer.user_models.loading.importer import Importer
from tracer.user_models.loading.reasons import not_python
from tracer.user_models.loading.source_files import is_installed
from tracer.user_models.stated import Example
from tracer.user_models.watching.step import Watch, stopping
from tracer.user_models.watching.watcher import Watcher, is_from_a_loss, tensors_given

_REAL_EVALUATIONS = 2  # of one shape in a row, before the last result is given again
_REPEATS = 1000


@contextmanager
def watch_script(target: str, arguments: Sequence[str]) -> Iterator[Watch]:
    """Give the first training step of a script or a notebook.

    Its modules, and what it set on a library, stay in force until the block ends.
    """
    file, name = split_target(target)
    if name:
        raise InputError(f"{option('run')} finds the model itself: name only {file}")
    importer, watch = Importer(Path(file)), Watch()
    with (
        contained(),
        files_restored(),
        importer.active(),
        turn_lent(),
        _as_main(importer, arguments) as main,
        _evaluation_cut_short(watch.watcher),
    ):
        error = _run(lambda: importer.exec_module(main), watch)
    if watch.observed is None:
        _take_what_there_is(watch, file, error)
    with exclusive(), importer.active():
        yield watch


def _take_what_there_is(watch: Watch, file: str, error: BaseException | None) -> None:
    """Keep the last call of a script that ended or crashed, or say why there is none to keep."""
    if isinstance(error, InputError):
        raise error
    if isinstance(error, SyntaxError):
        raise InputError(not_python(error, file))
    if isinstance(error, SystemExit) and (complaint := _usage_error(error)):
        raise InputError(
            f"{file} refused its command line ({complaint}): give it its own arguments with "
            f"{option('run', ['ARGUMENTS'])}"
        )
    has_ended = error is None or (isinstance(error, SystemExit) and not error.code)
    calls, instead = (
        watch.watcher.calls,
        f"leave out {option('run')} and name the model, as FILE:NAME",
    )
    if calls and error and is_from_a_loss(error):
        return watch.take_last_call(Crash("the loss", error))
    if error and not has_ended and not (calls and calls[-1].raised):
        crash = Crash("before its first backward pass, the script", error)
        raise InputError(f"{crash}. To do without the script, {instead}")
    if not calls:
        raise InputError(
            f"{file} ended without calling a model: name the script that trains it, or {instead}"
        )
    return watch.take_last_call()


def _usage_error(error: SystemExit) -> str | None:
    """Return what argparse had to say, since the script's own output is discarded."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    raised = (frame for frame in frames if frame.f_code is ArgumentParser.error.__code__)
    return next((frame.f_locals["message"] for frame in raised), None)


def _run(script: Callable[[], None], watch: Watch) -> BaseException | None:
    """Run a script until it ends or reaches a backward pass. Return what it raised, if anything."""
    errors: list[BaseException] = []
    done, process = threading.Event(), os.getpid()

    def leave(status: int) -> NoReturn:
        """Stands for `os._exit`, which would end our process before any file is put back."""
        if os.getpid() != process:
            end_process(status)
        errors.append(SystemExit(status))
        park()

    def park() -> NoReturn:
        done.set()
        while True:
            threading.Event().wait()

    def wait_for_good(loss: Tensor) -> None:
        if os.getpid() != process:  # a forked copy, which nobody would ever wake
            end_process(1)
        try:
            watch.take(loss)
        except Exception as error:
            errors.append(error)
        park()

    def listen(*_: object) -> None:
        """Start tracing. That slows Python, so it waits until a model is built."""
        if threading.current_thread() not in spared:
            sys.settrace(watch.watcher.on_call)

    def work() -> None:
        try:
            script()
        except BaseException as error:
            errors.append(error)
        done.set()

    def unpickled(module: nn.Module, state: object) -> None:
        listen()
        restore(module, state)  # type: ignore[no-untyped-call]

    restore, end_process, spared = nn.Module.__setstate__, os._exit, set(threading.enumerate())
    thread = users_thread(work)
    with (
        stopping(wait_for_good, spared),
        patch.object(os, "_exit", leave),
        patch.object(torch.multiprocessing, "spawn", _refuse_processes),
        patch.object(nn.Module, "__setstate__", unpickled),
        register_module_parameter_registration_hook(listen),
    ):
        thread.start()
        try:
            done.wait()
        except KeyboardInterrupt:  # pass it on, while its files can still be put back
            interrupt(thread.ident or 0, KeyboardInterrupt)
            done.wait(5)
            raise
    return errors[0] if errors else None


def _refuse_processes(*_: object, **__: object) -> None:
    raise InputError("the script trains in other processes, which we can't stop: run it on one")


@contextmanager
def _as_main(importer: Importer, arguments: Sequence[str]) -> Iterator[ModuleType]:
    """Give the script its command line and its `__main__`, but no handlers that outlive it."""
    main, real_main = ModuleType("__main__"), sys.modules["__main__"]
    main.__file__, main.__package__ = str(importer.file), importer.package()

    def at_exit(function: Any, *args: object, **kwargs: object) -> object:
        home = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", "") or ""
        if is_installed(sys._getframe(1).f_code.co_filename) and (is_installed(home) or not home):
            register(function, *args, **kwargs)  # a library's own clearing up
        return function

    register = atexit.register
    sys.modules["__main__"] = main
    sys.path.insert(0, str(importer.file.parent))
    try:
        with (
            patch.object(sys, "argv", [importer.shown, *arguments]),
            patch.object(atexit, "register", at_exit),
            patch.object(signal, "signal", lambda number, _: signal.getsignal(number)),
        ):
            yield main
    finally:
        sys.modules["__main__"] = real_main


@contextmanager
def _evaluation_cut_short(watcher: Watcher) -> Iterator[None]:
    """Give a model's last result again when it is evaluated on one batch after another.

    Many scripts estimate their loss on hundreds of batches before the first step.
    """
    call = nn.Module.__call__
    last: dict[str, Any] = {"key": None}

    def calling(module: nn.Module, *args: object, **kwargs: object) -> object:
        is_evaluation = not (watcher.is_inside or module.training or torch.is_grad_enabled())
        if not is_evaluation or next(module.children(), None) is None:
            return call(module, *args, **kwargs)
        key = id(module), [tensor.shape for tensor in tensors_given(Example(args, kwargs))]
        last["count"] = last["count"] + 1 if key == last["key"] else 0
        if last["count"] % _REPEATS < _REAL_EVALUATIONS:
            last.update(key=key, result=call(module, *args, **kwargs))
        return last["result"]

    with patch.object(nn.Module, "__call__", calling):
        yield
