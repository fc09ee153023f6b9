"""FILE.py:NAME and FILE.ipynb:NAME: the class, function, instance or expression that they name."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from tracer.errors import CannotTell, InputError, quote, suggest
from tracer.process import exclusive
from tracer.user_models import split_target
from tracer.user_models.failure import FAILURES, Crash, is_out_of_memory
from tracer.user_models.loading.backups import files_restored
from tracer.user_models.loading.effects import made_for_its_effect, root
from tracer.user_models.loading.missing import Missing, cause
from tracer.user_models.loading.project import Project
from tracer.user_models.loading.reasons import not_python
from tracer.user_models.loading.scope import Scope, scope_of
from tracer.user_models.loading.statements import FunctionNode, Statement, assignment, dotted
from tracer.user_models.loading.usage import function_scope, remember


@contextmanager
def opened(target: object, args: Mapping[str, object] | None = None) -> Iterator[object]:
    """Give what FILE:NAME names, with its project importable until the block ends.

    A class, a function or a module is given as it is. `args` replace globals of the same name.
    """
    if not isinstance(target, str | Path):
        with files_restored():
            yield target
        return
    file, name = split_target(str(target))
    project = Project(Path(file), args or {})
    with exclusive(users_code=True), files_restored(), project.active():
        try:
            found = _find(project.load(), file, name.strip())
        except SyntaxError as error:
            raise InputError(not_python(error, file)) from None
        except ImportError as error:  # of the file's own package
            raise Crash("loading the file", error) from None
        except (RecursionError, MemoryError):
            raise InputError(f"{file} is nested too deeply for Python to read") from None
        yield found


def _find(module: ModuleType, file: str, name: str) -> object:
    scope: Scope | None = vars(module).get("__scope__")
    if scope is None:  # an installed library, which was imported in the usual way
        scope = Scope([], dict(vars(module)), Project(Path(file), {}))
    is_name = all(part.isidentifier() for part in name.split(".")) or not name
    scope = _home_of(re.split(r"\W", name)[0], scope)
    scope.want(*_patches_under_main(scope))
    found = _named(scope, file, name) if is_name else _builder(scope, name)
    _refuse_older_definitions(scope)
    remember(found, scope)
    return found


def _home_of(name: str, scope: Scope) -> Scope:
    """Return the file's scope, or that of a `%%writefile` cell or a function that has the name."""
    cells = filter(None, map(scope_of, scope.project.written_modules()))
    homes = chain([scope], cells, _functions_defining(name, scope))
    return next((home for home in homes if name in home.setters), scope)


def _functions_defining(name: str, scope: Scope) -> Iterator[Scope]:
    """Yield the body of each function that defines this class, the last first."""
    for statement in scope.statements[::-1]:
        if isinstance(node := statement.node, FunctionNode) and any(
            isinstance(line, ast.ClassDef) and line.name == name for line in node.body
        ):
            inner = function_scope(scope, statement, node)
            inner.namespace |= {"__scope__": inner, "__file__": scope.namespace.get("__file__")}
            yield inner


def _patches_under_main(scope: Scope) -> Iterator[Statement]:
    """Yield the statements such as `Attention.forward = f` that are under the main guard."""
    models = set(_model_classes(scope))
    for statement in scope.statements:
        call = made_for_its_effect(statement.node)
        is_patch = dotted(call) == "setattr" if call else isinstance(statement.node, ast.Assign)
        altered = scope.effects.set_by(statement) - statement.binds
        if statement.under_main and is_patch and altered & models:
            yield statement


def _refuse_older_definitions(scope: Scope) -> None:
    """Raise if the latest definition of a class or a method that the model needs couldn't run."""
    for value in scope.namespace.values():
        if isinstance(value, Missing) and isinstance(error := cause(value), SyntaxError):
            raise error
    for statement in scope.results:
        if not isinstance(node := statement.node, FunctionNode):
            continue
        altered = map(scope.namespace.get, scope.effects.set_by(statement) - statement.binds)
        if any(isinstance(kind, type) and node.name in vars(kind) for kind in altered):
            for decorator in node.decorator_list:  # such as fastcore's `patch`
                with suppress(KeyError):
                    if isinstance(value := scope.look_up(root(decorator)), Missing):
                        bool(value)  # it raises, with the reason


def _named(scope: Scope, file: str, name: str) -> object:
    first, *attributes = name.split(".")
    try:
        found = scope.get(first)
        for attribute in attributes:
            found = getattr(found, attribute)
    except (KeyError, AttributeError):
        raise _no_such_name(file, name, scope) from None
    except FAILURES as error:
        raise Crash("loading the file", error) from None
    if isinstance(found, Missing) and not isinstance(cause(found), SyntaxError):
        bool(found)  # it raises, with the reason
    return found


def _builder(scope: Scope, text: str) -> Callable[[], object]:
    """Return a function that evaluates an expression, or statements that end in one."""
    try:
        *steps, last = ast.parse(text, "<expression>").body
        if not isinstance(last, ast.Expr):
            raise SyntaxError("it must end with the model")
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", "it is empty")
        raise InputError(f"{quote(text)} is no name and no Python expression: {reason}") from None
    nodes = [*steps, assignment("<model>", last.value, last)]
    statements = [Statement(node, "<expression>") for node in nodes]
    names = {name for statement in statements for name in statement.reads}
    scope.want(*names)
    known = {name for statement in statements for name in statement.binds} | {"torch", "nn"}
    for name in sorted(names - known):
        try:
            scope.look_up(name)
        except KeyError:
            raise _no_such_name(scope.project.shown, name, scope) from None

    def build() -> object:
        namespace = {"torch": torch, "nn": nn, **scope.namespace}
        try:
            for statement in statements:
                exec(statement.code, namespace)
        except FAILURES as error:
            crash = Crash(f"the expression {quote(text)}", error)
            if crash.location or isinstance(error, InputError) or is_out_of_memory(error):
                raise
            # No line of the model's code was running, so the slip is in what was typed.
            raise CannotTell(f"{crash}. Check its names and arguments") from None
        return namespace["<model>"]

    build.__name__ = text
    return build


def _no_such_name(file: str, name: str, scope: Scope) -> InputError:
    """Return the error for a missing name. Any other model in the file may be the one meant."""
    models = _model_classes(scope)
    defined = f"it defines {', '.join(models[-12:])}" if models else "it defines no nn.Module"
    if not name:
        example = f"{file}:{models[-1] if models else 'NAME'}"
        return InputError(f"say which model to use, as in {example}; {defined}")
    message = f"{file} has no {quote(name)}{suggest(name, scope.setters) or '; ' + defined}"
    return CannotTell(message) if models else InputError(message)


def _model_classes(scope: Scope) -> list[str]:
    """Return the classes that look like modules, without running anything."""
    models: dict[str, None] = {}
    for node in (statement.node for statement in scope.statements):
        if isinstance(node, ast.ClassDef):
            bases = [dotted(base) for base in node.bases]
            has_forward = any(getattr(part, "name", "") == "forward" for part in node.body)
            if has_forward or any(base.endswith("Module") or base in models for base in bases):
                models[node.name] = None
    return list(models)
