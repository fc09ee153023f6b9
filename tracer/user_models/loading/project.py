"""A user's file and their other modules, each loaded on demand."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tracer.errors import InputError
from tracer.user_models.calling.sizes import stand_in
from tracer.user_models.failure import FAILURES
from tracer.user_models.loading.cells import to_python
from tracer.user_models.loading.devices import on_cpu
from tracer.user_models.loading.effects import (
    made_for_its_effect,
    passed_to,
    with_mains_inlined,
)
from tracer.user_models.loading.importer import NEVER_THE_USERS, Importer
from tracer.user_models.loading.scope import LazyModule, Scope, scope_of
from tracer.user_models.loading.source_files import moved_beside
from tracer.user_models.loading.statements import (
    Import,
    Statement,
    dotted,
    outside_definitions,
    parse,
    salvage,
    with_futures,
)


class Project(Importer):
    """Makes each of the user's modules lazy, and keeps the values that stand in for globals."""

    def __init__(self, file: Path, given: Mapping[str, object]) -> None:
        super().__init__(file)
        self.given = given  # values for globals, from the user
        self.assumed: dict[str, object] = {}  # the globals that were given or guessed
        self.moved: dict[str, str] = {}  # the file that was taken for each absent module
        self.environment: dict[str, str] = {}  # this and the default dtype, once it is loaded
        self.dtype = torch.get_default_dtype()

    def load(self) -> ModuleType:
        """Import the file itself, under its real name if it has one."""
        stem = self.file.stem
        parts = [self._package, "" if stem == "__init__" and self._package else stem]
        name = ".".join(filter(None, parts))
        is_importable = self.file.suffix == ".py" and stem.isidentifier()
        if self._package and is_importable and name.partition(".")[0] not in NEVER_THE_USERS:
            return self.import_module(name)
        if not is_importable or name.partition(".")[0] in NEVER_THE_USERS:
            name = f"_{stem.replace('.', '_')}"
        module = module_from_spec(self._spec(name, self.file))
        module.__package__ = self.package()
        module.__spec__ = None  # Python holds a package's name against its spec's
        self._register(module)
        self.exec_module(module)
        return module

    def load_notebook(self, file: Path) -> ModuleType:
        """Return another notebook of the project, which no import could name.

        One that patches or writes code is refused, as that would be judged in the project's place.
        """
        if (name := f"_notebook_{file.stem.replace('.', '_')}") not in self._modules:
            with self.active():
                module, written = module_from_spec(self._spec(name, file)), dict(self._written)
                scope = self._read(module)
                writes, self._written = self._written != written, written
                if writes or self._alters_an_import(scope):
                    raise InputError(f"{file.name} alters the project's code")
                self._register(module)
                self.exec_module(module)
        return self._modules[name]

    def _alters_an_import(self, scope: Scope) -> bool:
        """Whether a file alters a name that it takes from the project, by that name or with `*`."""
        bound = {name: s.node for s in scope.statements for name in s.binds}
        altered = (name for s in scope.statements for name in scope.effects.set_by(s) - s.binds)
        nodes = (bound.get(name, bound.get("*")) for name in altered)
        return any(isinstance(node, Import) and self._is_own(node) for node in nodes)

    def written_modules(self) -> Iterator[ModuleType]:
        """Yield the modules that a notebook's `%%writefile` cells hold, the last first."""
        for name in reversed(self._written):
            with suppress(*FAILURES):  # it may be no Python, as `requirements.txt` is
                yield self.import_module(name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return LazyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Read a module, and run only the statements that reach beyond it."""
        self._modules[module.__name__] = module
        scope = vars(module)["__scope__"] = self._read(module)
        scope.want(*(s for s in scope.statements if s.sets_up and not s.under_main))
        scope.want(*self._set_up_calls(scope), *self._patches(scope))

    def _read(self, module: ModuleType) -> Scope:
        statements = with_futures([s for source in self.sources(module) for s in _parse(*source)])
        return Scope(with_mains_inlined(statements), vars(module), self)

    def _set_up_calls(self, scope: Scope) -> Iterator[Statement]:
        """Yield the calls that set another module's globals. Note those that alter arguments."""
        for statement in scope.statements:
            nodes = outside_definitions([statement.node])
            for call in filter(None, map(made_for_its_effect, nodes)):
                changed, alters_arguments = self._effects_of(dotted(call.func), scope)
                if alters_arguments:
                    scope.note_change(statement, passed_to(call))
                if changed and not statement.under_main:
                    yield statement

    def _effects_of(self, function: str, scope: Scope) -> tuple[set[str], bool]:
        """Return what a function from another of the user's modules alters."""
        first, dot, rest = function.partition(".")
        node = scope.setters[first][0].node if first in scope.setters else None
        if not isinstance(node, Import) or not self._is_own(node):
            return set(), False
        alias = node.names[0]
        if isinstance(node, ast.ImportFrom):
            first = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
        elif alias.asname:
            first = alias.name
        with suppress(*FAILURES):
            path = resolve_name(first + dot + rest, scope.namespace["__package__"])
            home, _, name = path.rpartition(".")
            if other := scope_of(self.import_module(home)):
                return other.effects.of_calling(name)
        return set(), False

    def _patches(self, scope: Scope) -> Iterator[Statement]:
        """Yield the statements that may alter another of the user's modules."""
        for setters in scope.setters.values():
            node = setters[0].node
            if not isinstance(node, Import) or setters[0].under_main or not self._is_own(node):
                continue
            yield from (other for other in setters[1:] if not isinstance(other.node, Import))
            if isinstance(node, ast.Import) or node.module is None:  # it may be there for that
                yield setters[0]

    def _is_own(self, node: Import) -> bool:
        if isinstance(node, ast.ImportFrom) and node.level:
            return True
        top = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        places = (folder / top for folder in (*self._front(), *self._last))
        exists = (place.is_dir() or place.with_suffix(".py").is_file() for place in places)
        return top not in NEVER_THE_USERS and any(exists) and bool(self._find_top(top))

    def left_out(self, of_instances: bool) -> list[str]:
        """Return a note for each statement that the model may depend on and that couldn't run."""
        scopes = filter(None, map(scope_of, self._modules.values()))
        moved = [
            f"There is no {name}, so {file} is taken for it." for name, file in self.moved.items()
        ]
        return moved + [note for scope in scopes for note in scope.left_out(of_instances)]

    def import_moved(self, node: Import, namespace: dict[str, Any]) -> bool:
        """Make an import from an absent package with a file beside the importer, if one fits."""
        if not isinstance(node, ast.ImportFrom) or node.level or "__file__" not in namespace:
            return False
        module, (alias,) = node.module or "", node.names
        if file := moved_beside(Path(namespace["__file__"]), module, alias.name):
            found = self.import_module(
                ".".join(filter(None, [namespace["__package__"], file.stem]))
            )
            namespace[alias.asname or alias.name] = getattr(found, alias.name)
            self.moved[module] = file.name
        return bool(file)

    def guess(self, name: str) -> object:
        """Return a value for a size that depends on missing data, or None if it is no size."""
        size = "vocab_size" if name.startswith("len(") else name.rpartition(".")[2]
        value = self.given.get(name, stand_in(size.replace("piece", "vocab")))
        if value is not None:
            self.assumed[name] = value
        return value

    def rename_assumed(self, name: str, value: object) -> None:
        """List the latest guess under the name that it was assigned to, which `args` can set."""
        if type(value) is int:
            self.assumed.popitem()
            self.assumed[name] = value


def _parse(file: str, source: bytes | str) -> list[Statement]:
    """Return the statements of a file, or of a cell. Jupyter passes over a broken cell."""
    try:
        statements = parse(source, file)
    except SyntaxError as error:
        if isinstance(source, str):
            return list(salvage(source, file, error))
        # Colab leaves its `!pip` lines in the files that it exports.
        statements = parse(to_python(source.decode("utf-8-sig", "replace")), file)
    has_gpu = re.search("cuda|mps", str(source))
    for statement in statements:
        statement.under_main &= isinstance(source, bytes)  # a notebook is the main program
        statement.node = on_cpu(statement.node) if has_gpu else statement.node
    return statements
