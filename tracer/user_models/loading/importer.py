"""The folders around a user's file, and the import hook that loads the modules in them."""

import __future__

import ast
import builtins
import importlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tracer.user_models.loading.cells import read_cells
from tracer.user_models.loading.devices import on_cpu
from tracer.user_models.loading.patches import Patches, cut_before_patches
from tracer.user_models.loading.source_files import (
    folders_above,
    is_installed,
    is_package,
    packages_of,
    read,
)

NEVER_THE_USERS = {*sys.stdlib_module_names, "torch", "numpy", "tracer", "__main__"}


class Importer(MetaPathFinder, Loader):
    """One file with the user's other modules, which are in `sys.modules` only while it is active.

    So two students' `utils` never meet, and a session's own imports are left as they were.
    """

    def __init__(self, file: Path) -> None:
        self.shown, self.file = str(file), file.absolute()
        self.patches = Patches()
        folder = Path(os.path.normpath(self.file.parent))
        packages = packages_of(folder, read(self.file, self.shown))
        top = packages[-1].parent if packages else folder
        above = folders_above(folder)
        self.working_folders = list(dict.fromkeys([folder, *above[-1:], Path.cwd()]))
        # Python puts one folder ahead of the libraries. The others are only for what it would miss.
        self._first = [top]
        self._last = [place for f in (folder, *above, Path.cwd()) for place in (f, f / "src")]
        self._package = ".".join(folder.relative_to(top).parts)
        self._written: dict[str, list[tuple[str, str]]] = {}  # the cells that write a module
        self._modules: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._path: list[str] | None = None  # sys.path as it was, while the project is active

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the project's modules be imported, in place of any others with their names."""
        if self._path is not None:
            yield
            return
        self._path, wrote = sys.path.copy(), sys.dont_write_bytecode
        self._hidden = {name: sys.modules.pop(name) for name in self._in_the_way()}
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        sys.dont_write_bytecode = True
        self.patches.swap()
        try:
            yield
        finally:
            self.patches.swap()
            sys.dont_write_bytecode = wrote
            sys.meta_path.remove(self)
            self._modules = {n: sys.modules.pop(n) for n in self._modules if n in sys.modules}
            sys.modules.update(self._hidden)
            self._first = self._front()
            sys.path[:], self._path = self._path, None

    def package(self) -> str:
        """Return the file's package. If it has none, one is made, for `from .layers import X`."""
        if not self._package:
            self._package = "_project"
            spec = ModuleSpec(self._package, None, is_package=True)
            spec.submodule_search_locations = [str(self.file.parent)]
            self._register(module_from_spec(spec))
        return self._package

    def _register(self, module: ModuleType) -> None:
        if module.__name__ in sys.modules:
            self._hidden.setdefault(module.__name__, sys.modules[module.__name__])
        sys.modules[module.__name__] = self._modules[module.__name__] = module

    def _in_the_way(self) -> list[str]:
        """Return the modules that are already imported and that have a name of the project's."""
        files = (path for folder in self._first if folder.is_dir() for path in folder.iterdir())
        names = {path.stem for path in files if path.suffix == ".py" or is_package(path)}
        names |= {name.partition(".")[0] for name in self._modules}
        names = {
            name
            for name in names & sys.modules.keys() - NEVER_THE_USERS
            if not is_installed(getattr(sys.modules[name], "__file__", None) or "")
        }
        return [name for name in sys.modules if name.partition(".")[0] in names] if names else []

    def _front(self) -> list[Path]:
        """Return the folders ahead of the libraries, with those that the user's code has added."""
        added = [entry for entry in sys.path if entry not in (self._path or [])]
        folders = [base / entry for entry in added for base in self.working_folders]
        return list(dict.fromkeys([*folders, *self._first]))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in NEVER_THE_USERS or (path is not None and top not in self._modules):
            return None
        if name in self._written:
            return ModuleSpec(name, self)
        spec = PathFinder.find_spec(name, path) if path is not None else self._find_top(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec = self._spec(name, Path(spec.origin))
        elif spec and not spec.origin:  # a folder with no __init__.py
            folders = list(spec.submodule_search_locations or [])
            spec = ModuleSpec(name, self, is_package=True)
            spec.submodule_search_locations = folders
        return spec

    def _find_top(self, name: str) -> ModuleSpec | None:
        """Find a module or a package that is not inside another. None leaves it to Python."""
        front = [str(folder) for folder in self._front()]
        spec = PathFinder.find_spec(name, front)
        if not spec or not (spec.origin or name == self._package.partition(".")[0]):
            others = (finder for finder in sys.meta_path if not isinstance(finder, Importer))
            usual = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
            if usual and usual.origin and not self._holds(usual.origin):
                return None
            if usual and any(map(is_installed, usual.submodule_search_locations or [])):
                return None
            if not _is_asked_by_user():  # a library may be trying an optional import
                return None
            spec = PathFinder.find_spec(name, front + [str(folder) for folder in self._last])
        if spec is None and (notebook := self.file.with_name(f"{name}.ipynb")).is_file():
            return self._spec(name, notebook)
        return None if spec and is_installed(spec.origin or "") else spec

    def _holds(self, file: str) -> bool:
        return not is_installed(file) and any(map(Path(file).is_relative_to, self._last))

    def _spec(self, name: str, file: Path) -> ModuleSpec:
        spec = spec_from_file_location(name, file, loader=self)
        assert spec is not None
        if file.name == "__init__.py":
            spec.submodule_search_locations = [str(file.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Run a module from top to bottom, as Python would."""
        if module.__name__ != "__main__":
            self._modules[module.__name__] = module
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.import_statement}
        flags = 0  # a cell's `from __future__` holds for the later ones
        for shown, source in self.sources(module):
            tree = ast.parse(source, shown)
            tree = tree if torch.cuda.is_available() else on_cpu(tree)
            for part in cut_before_patches(tree):
                code = compile(part, shown, "exec", flags, dont_inherit=True)
                flags = code.co_flags & __future__.annotations.compiler_flag
                self.patches.expect(part, vars(module))
                exec(code, vars(module))

    def sources(self, module: ModuleType) -> Iterator[tuple[str, bytes | str]]:
        """Yield a module's code under the name to show: a file's bytes, or each cell's text."""
        if module.__name__ in self._written:
            yield from self._written[module.__name__]
        elif "__file__" in vars(module):
            file = Path(vars(module)["__file__"])
            shown = self.shown if file.resolve() == self.file.resolve() else str(file)
            linecache.checkcache(shown)  # it may have been edited since we last quoted it
            if file.suffix.lower() == ".ipynb":
                yield from self._cells(read(file, shown), shown)
            else:
                source = read(file, shown)
                if not Path(shown).is_absolute():  # its lines must be found from any folder
                    _remember_lines(shown, linecache.updatecache(shown))
                yield shown, source

    def _cells(self, source: bytes, file: str) -> Iterator[tuple[str, str]]:
        for cell in read_cells(source, file):
            shown = f"{file}[cell {cell.number}]"
            _remember_lines(shown, cell.python.splitlines(True))
            if cell.writes:
                earlier = self._written.get(cell.writes.stem, []) if cell.appends else []
                self._written[cell.writes.stem] = [*earlier, (shown, cell.python)]
            else:
                yield shown, cell.python

    def import_module(self, name: str) -> ModuleType:
        with self.active():
            return importlib.import_module(name)

    def import_statement(self, *args: Any, **kwargs: Any) -> ModuleType:
        """Stands for `__import__` in the user's modules, so that it works inside `forward` too."""
        with self.active():
            return builtins.__import__(*args, **kwargs)


def _remember_lines(shown: str, lines: list[str]) -> None:
    linecache.cache[shown] = (0, None, lines, shown)  # with no time, it is never found stale


def _is_asked_by_user() -> bool:
    """Whether the import under way is the user's, or ours on their behalf, and not a library's."""
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_globals.get("__name__", "")
        if name != __name__ and "importlib" not in name:
            return name.startswith(__package__) or not is_installed(frame.f_code.co_filename)
    return True
