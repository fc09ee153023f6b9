"""Running other people's code: keep it off our streams, and say where it went wrong."""

import io
import linecache
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, TextIO, cast
from unittest.mock import patch
from weakref import WeakSet

from tracer.errors import InputError
from tracer.process import exclusive
from tracer.user_models.loading.source_files import is_installed

FAILURES = (Exception, SystemExit)
"""All that a user's code can raise, short of Ctrl-C."""

_NO_COMPILE = "TORCHDYNAMO_DISABLE"  # torch.compile would take minutes, and hide every step
_PLUMBING = (
    "torch.",
    "tracer.tracing.",
    "tracer.user_models.",
    "tracer.probes.",
    "jaxtyping.",
    "beartype.",
    "einops.",
    "einx.",
    "fancy_einsum.",
)
_users_threads: WeakSet[threading.Thread] = WeakSet()  # those that a user's code started


class Crash(InputError):
    """The user's code raised `error`."""

    at_any_size = False  # it ran at these sizes, so they are not the cause

    def __init__(self, doing: str, error: BaseException) -> None:
        self.error = error
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        own = (
            (frame, line) for frame, line in frames if not is_installed(frame.f_code.co_filename)
        )
        self.location = user_line(own) or user_line(frames)
        self.seen = f"{doing} raised {describe(error)}"
        super().__init__(f"{self.location}: {self.seen}" if self.location else self.seen)


def describe(error: BaseException) -> str:
    """Return an exception as one line of bounded length."""
    if isinstance(error, EOFError):
        return "EOFError: it reads standard input, and there is none"
    if isinstance(error, SystemExit) and not isinstance(error.code, str):
        return f"SystemExit: it exits early, with status {error.code or 0}"
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. torch's allocator raises a plain RuntimeError for that."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


@cache
def is_users(module_name: str) -> bool:
    """Whether a Python module is the model's own, and not a library that it runs on."""
    dotted = f"{module_name}."
    return not dotted.startswith(_PLUMBING) and dotted.split(".")[0] not in sys.stdlib_module_names


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return `file:line` of the first of these frames that is the user's, innermost first."""
    for frame, line in frames:
        if is_users(frame.f_globals.get("__name__", "")):
            file = frame.f_code.co_filename
            if not file.startswith("<"):
                return location_of(file, line)
    return None


def location_of(file: str, line: int) -> str:
    return f"{_shown(file, os.getcwd())}:{line}"  # noqa: PTH109 (it runs for each op)


def source_line(location: str | None) -> str:
    """Return the code at a `file:line`, cut short, or nothing if it can't be read."""
    file, _, number = (location or ":0").rpartition(":")
    return linecache.getline(file, int(number)).strip()[:200]


@cache
def _shown(file: str, folder: str) -> str:
    path = Path(file)
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else file


@contextmanager
def contained() -> Iterator[None]:
    """Give the user's code no input and no arguments, and keep its prints out of our results."""
    with exclusive(users_code=True), warnings.catch_warnings(action="ignore"), _muted():
        os.environ.setdefault(_NO_COMPILE, "1")  # `exclusive` puts the environment back
        with patch.multiple(sys, stdin=io.StringIO(), argv=sys.argv[:1]), _errors_muted():
            yield


@contextmanager
def _muted() -> Iterator[None]:
    """Discard standard output, but not that of the caller's other threads."""
    if set(threading.enumerate()) - {threading.current_thread(), *_users_threads}:
        with redirect_stdout(cast(TextIO, _MutedForUsersCode(sys.stdout))):
            yield
        return
    try:
        with _descriptor_muted(), redirect_stdout(_nowhere()):
            yield
    finally:
        _users_threads.update(set(threading.enumerate()) - {threading.current_thread()})


@contextmanager
def _errors_muted() -> Iterator[None]:
    """Discard progress bars and logs. A handler that keeps the stream writes again afterwards."""
    stream = _MutedForUsersCode(sys.stderr)
    try:
        with redirect_stderr(cast(TextIO, stream)):
            yield
    finally:
        stream.muted = stream.real


@contextmanager
def _descriptor_muted() -> Iterator[None]:
    """Mute the file descriptor too, since child processes and C code don't use sys.stdout."""
    if not (stream := sys.__stdout__) or stream.closed:
        yield
        return
    stream.flush()
    kept = os.dup(stream.fileno())
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        yield
    finally:
        stream.flush()
        os.dup2(kept, stream.fileno())
        os.close(kept)


def users_thread(work: Callable[[], None]) -> threading.Thread:
    """Return a thread for the user's code, which is kept off our streams as ours is."""
    _users_threads.add(thread := threading.Thread(target=work, name="script", daemon=True))
    return thread


class _Discard(io.BytesIO):
    def write(self, data: Any) -> int:
        return len(data)


def _nowhere() -> TextIO:
    """Return a stream that keeps nothing, and has the `buffer` and `reconfigure` of a real one."""
    return io.TextIOWrapper(_Discard(), "utf-8", "replace")


class _MutedForUsersCode:
    """Mutes this thread and the user's, and none of the caller's others."""

    def __init__(self, real: TextIO) -> None:
        self.thread, self.muted, self.real = threading.current_thread(), _nowhere(), real

    def __getattr__(self, name: str) -> Any:
        current = threading.current_thread()
        is_muted = current is self.thread or current in _users_threads
        return getattr(self.muted if is_muted else self.real, name)
