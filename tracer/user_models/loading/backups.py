"""Put back the files that a user's code replaces while we run it, such as an earlier run's log."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tracer.user_models.loading.guard import audited

# Each takes its path second, or under this keyword.
_COMPILED_WRITERS = {
    "torch.save": "f",
    "safetensors.torch.serialize_file": "filename",
    "tokenizers.Tokenizer.save": "path",
}


@contextmanager
def files_restored() -> Iterator[None]:
    """Copy each file before it is first written or removed, and put it back after the block.

    New files stay, since the script may need them again: a tokenizer, or a prepared data set.
    What the caller's other threads write is their own affair.
    """
    copies: dict[Path, Path | None] = {}
    spared = set(threading.enumerate()) - {threading.current_thread()}

    @cache
    def folder() -> str:
        return stack.enter_context(TemporaryDirectory(prefix="tracer-"))

    def back_up(name: object) -> None:
        thread = threading.current_thread()
        if not isinstance(name, str | os.PathLike) or thread in spared:
            return
        spared.add(thread)  # our own copying needs no backup
        try:
            for file in _files_at(Path(name)):
                if file not in copies:
                    copies[file] = None
                    if file.is_file() or file.is_symlink():
                        copy = Path(folder(), str(len(copies)))
                        copies[file] = Path(shutil.copy2(file, copy, follow_symlinks=False))
        finally:
            spared.remove(thread)

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        for name in _changed_by(event, args):
            back_up(name)

    with ExitStack() as stack:
        try:
            with _before_compiled_writes(back_up), audited(on_event):
                yield
        finally:
            for path, copy in copies.items():
                if copy:
                    _put_back(copy, path)


@contextmanager
def _before_compiled_writes(tell: Callable[[object], None]) -> Iterator[None]:
    """Tell of the path that each installed writer is given, since Python never sees it opened."""

    def telling(write: Callable[..., object], keyword: str) -> Callable[..., object]:
        @wraps(write)
        def writing(*args: object, **kwargs: object) -> object:
            tell(args[1] if len(args) > 1 else kwargs.get(keyword))
            return write(*args, **kwargs)

        return writing

    with ExitStack() as stack:
        for name, keyword in _COMPILED_WRITERS.items():
            with suppress(ImportError, AttributeError):
                stack.enter_context(patch(name, telling(resolve_name(name), keyword)))
        yield


def _files_at(name: Path) -> list[Path]:
    """Return the files that a change to a path may replace: a link counts as well as its target."""
    path = name.resolve()
    files = [name.parent.resolve() / name.name] if name.is_symlink() else []
    files += path.rglob("*") if path.is_dir() else [path]
    return [f for f in files if not f.is_relative_to("/dev") and "__pycache__" not in f.parts]


def _put_back(copy: Path, path: Path) -> None:
    with suppress(OSError):  # the script may hold it open still, so ours must be another file
        path.unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(copy, path, follow_symlinks=False)


def _changed_by(event: str, args: tuple[Any, ...]) -> tuple[object, ...]:
    """Return the paths that an audit event is about to replace or remove."""
    if event == "open":
        return () if isinstance(args[0], str) and os.path.isdir(args[0]) else args[:1]  # noqa: PTH112
    if event == "os.remove" and args[1] not in (None, -1):  # inside rmtree, which was seen already
        return ()
    if event == "os.symlink":  # a new link is not to be put back
        return args[1:2]
    if event in ("os.remove", "shutil.rmtree", "os.truncate"):
        return args[:1]
    return args[:2] if event == "os.rename" else ()
