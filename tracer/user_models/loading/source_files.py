"""Read a user's file, and find the packages and folders around it."""

import os
import re
import sysconfig
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from tracer import limits
from tracer.errors import InputError

_STDLIB = sysconfig.get_path("stdlib")
_MOST_SCRIPTS = 50
_FOLDERS_UP = 4  # how far above a file its project's root may be


def read(file: Path, shown: str) -> bytes:
    """Return a source file's or a notebook's bytes."""
    limit = limits.NOTEBOOK_BYTES if file.suffix.lower() == ".ipynb" else limits.FILE_BYTES
    try:
        with file.open("rb") as stream:
            source = stream.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"can't read {shown}: {getattr(error, 'strerror', error)}") from None
    if len(source) > limit:
        raise InputError(f"{shown} is over the limit of {limit // 2**20} MiB")
    return source


def packages_of(folder: Path, source: bytes) -> list[Path]:
    """Return the packages that a file is in, innermost first.

    A folder with no `__init__.py` is one too if a relative import climbs into it, or if the
    file or a script above it imports its modules by its name, as in `from models.gpt import GPT`.
    """
    folders = [folder, *folder.parents][:-1]
    climbs = max(map(len, re.findall(rb"^[ \t]*from +(\.\.+)", source, re.MULTILINE)), default=0)
    holders = enumerate(folders_above(folder)[:2], 1)
    depths = [depth for depth, holder in holders if _is_imported_from(holder, folder, source)]
    if depths and max(depths) >= climbs:  # its holder is the top, even with an `__init__.py`
        return folders[: max(depths)]
    return folders[:climbs] + list(takewhile(is_package, folders[climbs:]))


def _is_imported_from(holder: Path, folder: Path, source: bytes) -> bool:
    package = re.escape(os.fsencode(".".join(folder.relative_to(holder).parts)))
    by_name = re.compile(rb"^[ \t]*(?:from|import) +%b\.(\w+)" % package, re.MULTILINE)
    names = by_name.findall(source)
    for script in islice(holder.glob("*.py"), _MOST_SCRIPTS):
        with suppress(InputError):
            names += by_name.findall(read(script, script.name)) if script.is_file() else []
    return any((folder / f"{name.decode()}.py").is_file() for name in names)


def moved_beside(importer: Path, module: str, name: str) -> Path | None:
    """Return the file beside this one that has a module's last name and defines this name.

    An upload may flatten a project's folders, and a download may rename one.
    """
    file = importer.with_name(f"{module.rpartition('.')[2]}.py")
    if "." not in module or file == importer or not file.is_file():
        return None
    defined = re.findall(rb"^(?:class +|def +)?(\w+) *[(:=]", read(file, file.name), re.MULTILINE)
    return file if name.encode() in defined else None


def is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and os.path.isfile(folder / "__init__.py")  # noqa: PTH113


def is_installed(file: str) -> bool:
    return bool(re.search(r"(site|dist)-packages", file)) or file.startswith(_STDLIB)


def folders_above(folder: Path) -> list[Path]:
    """Return a folder's parents, as far as the root of its repository."""
    above: list[Path] = []
    for parent in folder.parents[:_FOLDERS_UP]:
        if (folder / ".git").exists():
            break
        above.append(folder := parent)
    return above
