"""A module whose statements run on demand: only those that a wanted name depends on."""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, nullcontext
from importlib.util import resolve_name
from pathlib import PurePath
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tracer.user_models.failure import FAILURES, contained
from tracer.user_models.loading.effects import Effects
from tracer.user_models.loading.guard import Stopped, side_effects_stopped, time_limit
from tracer.user_models.loading.missing import Missing, is_unfilled
from tracer.user_models.loading.reasons import how_it_failed, why_missing
from tracer.user_models.loading.statements import Definition, Import, Statement

if TYPE_CHECKING:
    from tracer.user_models.loading.project import Project

_NOTHING = object()
_TORCH_SWITCH = re.compile("backends|_dynamo")  # setting one changes no model
_WEIGHTS = {"load_state_dict", "to"}  # these leave a model's structure as it is
_NO_SETTING = Missing | Tensor | torch.device | torch.optim.Optimizer | PurePath | None


class Scope:
    """The statements of a file or of a function's body, and the names that they have set so far.

    A name is wanted with every statement that sets or alters it, so it is either absent from the
    namespace or has its final value. A statement runs once, and what it set is kept: a statement
    that is wanted later then sees each name as it stood at that place in the file.
    """

    def __init__(
        self,
        statements: list[Statement],
        namespace: dict[str, Any],
        project: "Project",
        outer: "Scope | None" = None,
    ) -> None:
        self.statements, self.namespace, self.project = statements, namespace, project
        self.outer, self.effects = outer, Effects(statements)
        self.setters = _setters(statements, self.effects)
        self.wanted: set[str | Statement] = set()
        self.results: dict[Statement, dict[str, object]] = {}
        self.failures: dict[Statement, BaseException] = {}
        self._running: list[Statement] = []
        self._broken_star: Missing | None = None
        namespace["__builtins__"] = _Builtins(self)

    def get(self, name: str) -> object:
        """Return a name's value, running what it needs. Raise KeyError if the file has none."""
        self.want(name)
        if name in self.namespace:
            return self.namespace[name]
        if self.outer:
            return self.outer.get(name)
        raise KeyError(name)

    def want(self, *items: str | Statement) -> None:
        """Run these statements, and those that they or these names depend on."""
        if not (needed := self.still_needed(*items)):
            return
        self.wanted |= needed
        before = dict(self.namespace)
        quiet = nullcontext() if self._running else contained()
        with self.project.active(), quiet, side_effects_stopped():
            try:
                for statement in self.statements:
                    if statement in self._running:  # it asked, so only earlier ones may run yet
                        break
                    if "*" in statement.binds:
                        self._import_star(statement)
                    elif statement in self.wanted and statement not in self.results:
                        self.results[statement] = self._run(statement)
                    self.namespace.update(self.results.get(statement, {}))
            finally:
                self.namespace.update(before)
                for name in self.setters.keys() - self.wanted - before.keys():
                    self.namespace.pop(name, None)

    def note_change(self, statement: Statement, names: set[str]) -> None:
        """Have a statement run whenever one of these names, whose objects it alters, is wanted."""
        for name in self.effects.with_owners(names) & self.setters.keys():
            if not statement.under_main or self.setters[name][0].under_main:
                setters = {*self.setters[name], statement}
                self.setters[name] = sorted(setters, key=self.statements.index)

    def left_out(self, of_instances: bool) -> Iterator[str]:
        """Yield a note for each statement that failed, where the model is built all the same.

        What a file does to its own instance of a class is nothing to one that we build.
        """
        no_setting = _NO_SETTING if of_instances else _NO_SETTING | nn.Module
        told = set()  # one note for each name is enough
        for statement, error in self.failures.items():
            is_about_weights = statement.mentions & _WEIGHTS or self.effects.trains(statement.node)
            if is_about_weights or isinstance(statement.node, Import):
                continue
            names = (name for name, setters in self.setters.items() if statement in setters[1:])
            kept = [n for n in names if not isinstance(self.namespace.get(n), no_setting)]
            place, how = statement.location, how_it_failed(error)
            if statement.is_condition:
                if statement.file == self.project.shown or not statement.under_main:
                    yield f"The test at {place} is taken as false, since it {how}."
            elif kept and kept[0] not in told:
                told.add(kept[0])
                yield f"{place} changes {kept[0]}, but is left out, since it {how}."

    def names_before(self, statement: Statement) -> dict[str, Any]:
        """Return the wanted names as they stood just before a statement."""
        names = dict(self.namespace)
        for earlier in self.statements[: self.statements.index(statement)]:
            names |= self.results.get(earlier, {})
        return names

    def still_needed(self, *items: str | Statement) -> set[str | Statement]:
        """Return the names and statements that these depend on and that aren't yet wanted."""
        needed: set[str | Statement] = set()
        queue = list(items)
        for item in queue:
            if item in needed or item in self.wanted:
                continue
            if isinstance(item, Statement):
                needed.add(item)
                queue += () if item.error or self.effects.trains(item.node) else item.reads
            elif item in self.setters or "*" in self.setters:
                needed.add(item)
                queue += self.setters.get(item, [])
        return needed

    def _holds(self, statement: Statement) -> bool:
        """Whether the `if`s around a statement let it run. One that failed counts as false."""
        return all((self.namespace.get(n) is True) == way for n, way in statement.conditions)

    def _run(self, statement: Statement) -> dict[str, object]:
        """Run a statement and return the names that it set. If it fails, they are placeholders."""
        if not self._holds(statement):
            return {}
        earlier = {name: self.namespace.get(name) for name in statement.binds}
        assumed = dict(self.project.assumed)
        before = dict(self.namespace) if statement.sets_up else None
        self._running.append(statement)
        try:
            self._execute(statement)
            names = self.effects.set_by(statement)
            values = {name: self.namespace[name] for name in names if name in self.namespace}
            if before:  # `exec` and `globals()` set names that the source doesn't show
                values |= {n: v for n, v in self.namespace.items() if v is not before.get(n)}
        except (*FAILURES, Stopped) as error:
            self.project.assumed = assumed.copy()
            self.failures[statement] = error
            is_data = not isinstance(statement.node, Definition)  # a registry may lack a class
            altered = self.effects.set_by(statement) if is_data else ()
            lost = statement.binds | {n for n in altered if is_unfilled(self.namespace.get(n))}
            values = {name: self._missing(name, statement, error) for name in lost}
        finally:
            self._running.pop()
        if isinstance(statement.node, ast.Import):  # `import torch.absent` leaves torch as it was
            return values | {n: v for n, v in earlier.items() if getattr(v, "__name__", "") == n}
        if isinstance(statement.node, Definition | Import) or statement.error:
            return values
        if len(values) == 1 and len(self.project.assumed) == len(assumed) + 1:
            self.project.rename_assumed(*next(iter(values.items())))
        return {name: self._settle(name, v, earlier.get(name)) for name, v in values.items()}

    def _execute(self, statement: Statement) -> None:
        if statement.error:
            raise statement.error
        if self.effects.trains(statement.node):
            raise Stopped("would train")
        if isinstance(statement.node, Import):
            self._import(statement, statement.node)
            return
        self.project.patches.expect(statement.node, self.namespace)
        # A relative path may be meant from the file's folder or from the project's root.
        for folder in self.project.working_folders:
            try:
                with chdir(folder), time_limit():
                    exec(statement.code, self.namespace)
                break
            except FileNotFoundError:
                if folder == self.project.working_folders[-1]:
                    raise
        for name in statement.reads:  # `config.WIDTH` is loaded now, not during a forward pass
            if other := scope_of(self.namespace.get(name)):
                other.want(*statement.mentions & other.setters.keys())

    def _import(self, statement: Statement, node: Import) -> None:
        try:
            exec(statement.code, self.namespace)
        except ModuleNotFoundError as error:
            lacks_its_top = (getattr(node, "module", None) or "").startswith(f"{error.name}.")
            is_absent = lacks_its_top and "." not in str(error.name)
            if not (is_absent and self.project.import_moved(node, self.namespace)):
                raise

    def _settle(self, name: str, value: object, earlier: object) -> object:
        """Return what an assigned name stands for: the user's choice, its value, or a stand-in."""
        if name in self.project.given and name in self.wanted:
            self.project.assumed[name] = self.project.given[name]
            return self.project.given[name]
        if not isinstance(value, Missing):
            return value
        if earlier is not None:  # as after `model = train(model)`
            return earlier
        is_size = name in self.wanted and name not in self.effects.no_numbers
        guess = self.project.guess(name) if is_size else None
        return value if guess is None else guess

    def _missing(self, name: str, statement: Statement, error: BaseException) -> Missing:
        return Missing(name, why_missing(name, statement, error), error, self.project.guess)

    def _import_star(self, statement: Statement) -> None:
        """Take the wanted names from `from module import *`."""
        node = statement.node
        if not isinstance(node, ast.ImportFrom) or not self._holds(statement):
            return
        self._running.append(statement)
        try:
            name = "." * node.level + (node.module or "")
            module = self.project.import_module(resolve_name(name, self.namespace["__package__"]))
            listed = getattr(module, "__all__", None)
            wanted = (name for name in self.wanted if isinstance(name, str))
            names = {n for n in wanted if (n in listed if listed else n[0].isalpha())}
            values = {name: getattr(module, name, _NOTHING) for name in sorted(names)}
            self.namespace.update({n: v for n, v in values.items() if v is not _NOTHING})
        except (*FAILURES, Stopped) as error:
            self._broken_star = self._missing("*", statement, error)
        finally:
            self._running.pop()

    def look_up(self, name: str) -> object:
        """Return a global that running code has asked for and that wasn't foreseen."""
        try:
            return self.get(name)
        except KeyError:
            if name in vars(builtins):
                return vars(builtins)[name]
            if self._broken_star is not None:  # it may well have come from there
                return getattr(self._broken_star, name, self._broken_star)
            raise


def _setters(statements: list[Statement], effects: Effects) -> dict[str, list[Statement]]:
    """Return the statements that set or alter each name.

    Under the main guard they count only for names that importing the file would leave unset.
    """
    imported = {name for s in statements if not s.under_main for name in s.binds}
    setters = defaultdict(list)
    for statement in statements:
        for name in effects.set_by(statement):
            is_switch = name == "torch" and _TORCH_SWITCH.search(ast.unparse(statement.node))
            if not (statement.under_main and name in imported) and not is_switch:
                setters[name].append(statement)
    return dict(setters)


class _Builtins(dict[str, object]):
    """Python looks here for a name that a module lacks, which lets us load it then."""

    def __init__(self, scope: Scope) -> None:
        super().__init__((n, v) for n, v in vars(builtins).items() if n not in scope.setters)
        self["__import__"] = scope.project.import_statement
        self._scope = scope

    def __missing__(self, name: str) -> object:
        return self._scope.look_up(name)


class LazyModule(ModuleType):
    """One of the user's modules. Asking it for a name runs the statements that the name needs."""

    __scope__: Scope

    def __getattr__(self, name: str) -> object:
        try:
            return vars(self)["__scope__"].get(name)
        except KeyError:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        # Importing `package.attention` must not hide the package's function of that name.
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        setters = vars(self)["__scope__"].setters.get(name, []) if is_submodule else []
        if not any(getattr(statement.node, "module", None) for statement in setters):
            super().__setattr__(name, value)


def scope_of(value: object) -> Scope | None:
    """Return the scope of one of the user's modules, or None for any other value."""
    return vars(value).get("__scope__") if isinstance(value, LazyModule) else None
