"""What a file itself says about building its model: its sizes, its calls and its builders."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.errors import CannotTell
from tracer.process import exclusive
from tracer.user_models.calling.conventions import snake_case
from tracer.user_models.failure import FAILURES, contained
from tracer.user_models.loading.backups import files_restored
from tracer.user_models.loading.effects import TRAINS, names_in, root
from tracer.user_models.loading.guard import Stopped, side_effects_stopped, time_limit
from tracer.user_models.loading.missing import Missing, cause
from tracer.user_models.loading.scope import Scope
from tracer.user_models.loading.statements import (
    FunctionNode,
    Statement,
    assignment,
    dotted,
    flatten,
    outside_definitions,
)
from tracer.user_models.stated import Example

UNKNOWN = object()
"""A positional argument that can't be worked out, such as the size of a missing data set."""

_CONFIG = re.compile(r"config|cfg|conf$|args$|params$|settings$", re.IGNORECASE)
_LOADS = re.compile(r"load|pretrained|checkpoint|ckpt|restore|file|path")
_MODEL_METHODS = {"parameters", "named_parameters", "state_dict", "to", "eval", "from_pretrained"}
_loaded: dict[int, tuple[object, Scope]] = {}
_KEPT = 16  # targets; an instance may be large


def remember(found: object, scope: Scope) -> None:
    """Note the file that a target came from, and the settings that loading it has left."""
    scope.project.environment, scope.project.dtype = dict(os.environ), torch.get_default_dtype()
    _loaded[id(found)] = found, scope
    if len(_loaded) > _KEPT:
        del _loaded[next(iter(_loaded))]


def _scope(found: object) -> Scope | None:
    return _loaded[id(found)][1] if id(found) in _loaded else None


@contextmanager
def reopened(found: object) -> Iterator[None]:
    """Make the project that a target came from importable again, with the settings that it made."""
    scope = _scope(found)
    importable = scope.project.active() if scope else nullcontext()
    with exclusive(users_code=True), files_restored(), importable:
        if scope:
            os.environ.update(scope.project.environment)
            torch.set_default_dtype(scope.project.dtype)
        yield


def left_out(found: object) -> list[str]:
    """Return a note for each statement of a target's project that it needs and that can't run."""
    scope = _scope(found)
    return scope.project.left_out(of_instances=not isinstance(found, type)) if scope else []


def globals_set(found: object) -> dict[str, object]:
    """Return the globals that the user's arguments replaced, and those that we had to guess."""
    scope = _scope(found) or namespace_of(found).get("__scope__")
    return dict(scope.project.assumed) if scope else {}


def set_empty_sizes(found: object) -> bool:
    """Give a value to each global size that is None until a script sets it. Return if any was."""
    if not (scope := _scope(found)):
        return False
    empty = [name for name, value in scope.namespace.items() if value is None and name[0] != "_"]
    guesses = {name: size for name in empty if (size := scope.project.guess(name)) is not None}
    scope.namespace.update(guesses)
    return bool(guesses)


def file_names(found: object) -> dict[str, Any]:
    """Return the names in the file of a class or function, with its constants and its configs."""
    if (scope := namespace_of(found).get("__scope__") or _scope(found)) is None:
        return dict(namespace_of(found))
    configs = [name for name, setters in scope.setters.items() if _is_config(name, setters)]
    scope.want(*(name for name in configs if not _needs_a_model(scope, name)))
    scope.want(*_classes_named_as_arguments(scope, found))
    loaded = {n: v for n, v in scope.namespace.items() if not isinstance(v, Missing)}
    return dict(_constants(scope)) | loaded


def _classes_named_as_arguments(scope: Scope, found: object) -> list[str]:
    """Return the file's classes that a constructor may be asking for, as `gpt` asks for GPT."""
    function = inspect.unwrap(found.__init__) if isinstance(found, type) else found  # type: ignore[misc]
    code = getattr(function, "__code__", None)
    arguments = code.co_varnames[: code.co_argcount] if code else ()
    classes = (s.node.name for s in scope.statements if isinstance(s.node, ast.ClassDef))
    return [name for name in classes if snake_case(name) in arguments]


def namespace_of(defined: object) -> dict[str, Any]:
    """Return the globals of the file that defines a class or a function."""
    function = vars(defined).get("__init__") if isinstance(defined, type) else defined
    home = sys.modules.get(getattr(defined, "__module__", ""))
    names = getattr(function, "__globals__", {})
    is_own = names.get("__name__") == getattr(defined, "__module__", "")  # it may be decorated
    return names if is_own else getattr(home, "__dict__", {})


def _is_config(name: str, setters: list[Statement]) -> bool:
    node = setters[0].node
    if isinstance(node, ast.ClassDef) and "dataclass" in str([*map(dotted, node.decorator_list)]):
        return True
    is_library = isinstance(node, ast.ImportFrom) and node.module == "transformers"
    return bool(_CONFIG.search(name)) and not isinstance(node, FunctionNode) and not is_library


def _needs_a_model(scope: Scope, name: str) -> bool:
    """Whether a name such as `total_params` would have us build a model or load its weights."""
    statements = (item for item in scope.still_needed(name) if isinstance(item, Statement))
    return any(statement.mentions & _MODEL_METHODS for statement in statements)


def _constants(scope: Scope) -> Iterator[tuple[str, object]]:
    """Yield the names that are set to a literal, such as `PAD = 0` or `heads, layers = 4, 2`."""
    for statement in scope.statements:
        node, values = statement.node, dict[str, object]()
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and not statement.error:
            with suppress(Exception):
                ast.literal_eval(node.value)
                exec(statement.code, {"__builtins__": {"int": int, "float": float}}, values)
        for name in statement.binds & values.keys():
            if statement in scope.setters.get(name, []) and not statement.conditions:
                yield name, scope.project.given.get(name, values[name])


def calls(found: object, script: Scope | None = None) -> Iterator[Example]:
    """Yield the arguments of each call of a class or builder in its file or a script, last first.

    An argument that can't be worked out is left out of `kwargs`, and is UNKNOWN in `args`.
    """
    for scope, statement, call in _call_sites(found, script):
        value = partial(_evaluate, scope, statement)
        args: list[object] = []
        for argument in call.args:
            if not isinstance(argument, ast.Starred):
                args.append(value(argument))
            elif isinstance(several := value(argument.value), list | tuple):
                args += several
            else:
                break
        kwargs: dict[str, object] = {}
        for keyword in call.keywords:
            given = {keyword.arg: value(keyword.value)} if keyword.arg else value(keyword.value)
            kwargs |= given if isinstance(given, dict) else {}
        yield Example(tuple(args), {k: v for k, v in kwargs.items() if _is_known(v)})


def builders(found: object, script: Scope | None = None) -> list[Callable[..., object]]:
    """Return the functions of its file or a script that build and return it, the last first."""
    scope, name = script or _scope(found), getattr(found, "__name__", "")
    if scope is None:
        return []
    nodes = [statement.node for statement in scope.statements]
    names = [n.name for n in nodes[::-1] if isinstance(n, FunctionNode) and _returns(n, name)]
    scope.want(*names)
    values = map(scope.namespace.get, dict.fromkeys(names))
    return [value for value in values if callable(value) and not isinstance(value, Missing)]


def class_builders(found: type) -> list[Callable[..., object]]:
    """Return the class's own methods that end in `return cls(...)`, except those that load one."""
    scope = _scope(found)
    definitions = scope.setters.get(found.__name__, []) if scope else []
    bodies = (s.node.body for s in definitions if isinstance(s.node, ast.ClassDef))
    methods = (node for body in bodies for node in body if isinstance(node, FunctionNode))
    names = (m.name for m in methods if _returns(m, "cls") or _returns(m, found.__name__))
    return [
        getattr(found, name)
        for name in dict.fromkeys(names)
        if isinstance(vars(found).get(name), classmethod | staticmethod) and not _LOADS.search(name)
    ]


def instances(found: object, script: Scope | None = None) -> list[Callable[[], object]]:
    """Return a function for each call of the class, which builds it anew as the file does."""
    return [partial(_rebuild, *site) for site in _call_sites(found, script)]


def _returns(function: FunctionNode, name: str) -> bool:
    """Whether a function returns what it builds with `name(...)`, and doesn't train it."""
    nodes = outside_definitions(function.body)
    made = (n for n in nodes if isinstance(n, ast.Assign) and isinstance(n.value, ast.Call))
    holders = {name} | {dotted(to) for n in made if root(n.value) == name for to in n.targets}
    returned = (dotted(n.value) for n in nodes if isinstance(n, ast.Return) and n.value)
    trains = any(dotted(n).endswith(TRAINS) for n in nodes)
    return not trains and any(value.removesuffix(".to") in holders for value in returned)


def _call_sites(found: object, script: Scope | None) -> Iterator[tuple[Scope, Statement, ast.Call]]:
    """Yield the calls at the top level and under the main guard, then those in functions."""
    scope, name = script or _scope(found), getattr(found, "__name__", "")
    if scope is None:
        return
    definitions = [s for s in scope.setters.get(name, []) if name in s.binds]
    start = scope.statements.index(definitions[-1]) if definitions else 0
    yield from _sites_in(scope, scope.statements[start:], name)
    for statement in scope.statements[::-1]:
        node = statement.node
        if isinstance(node, FunctionNode) and node.name != name and name in statement.mentions:
            inner = function_scope(scope, statement, node)
            yield from _sites_in(inner, inner.statements, name)


def _sites_in(
    scope: Scope, statements: list[Statement], name: str
) -> Iterator[tuple[Scope, Statement, ast.Call]]:
    for statement in statements[::-1]:
        for node in outside_definitions([statement.node]):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name:
                yield scope, statement, node


def function_scope(outer: Scope, statement: Statement, function: FunctionNode) -> Scope:
    """Treat a function's body as a file. An argument with no default is the global of its name."""
    signature = function.args
    defaults = [
        *zip(signature.args[::-1], signature.defaults[::-1], strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    body = [assignment(argument.arg, value, argument) for argument, value in defaults if value]
    statements = list(flatten(body + function.body, statement.file))
    namespace = {key: outer.namespace.get(key) for key in ("__name__", "__package__")}
    return Scope(statements, namespace, outer.project, outer)


def _names_for(scope: Scope, statement: Statement, node: ast.expr) -> dict[str, Any]:
    scope.want(*names_in(node))
    return scope.names_before(statement)


def _evaluate(scope: Scope, statement: Statement, node: ast.expr) -> object:
    names = _names_for(scope, statement, node)
    try:
        with scope.project.active(), contained(), side_effects_stopped(), time_limit():
            value = eval(compile(ast.Expression(node), statement.file, "eval"), names)
    except (*FAILURES, Stopped):
        return UNKNOWN
    return value if _is_known(value) else UNKNOWN


def _is_known(value: object) -> bool:
    return value is not UNKNOWN and not isinstance(value, Missing)


def _rebuild(scope: Scope, statement: Statement, call: ast.Call) -> object:
    """Evaluate a call, with the modules that it takes built again, so that no two share weights."""
    names = _names_for(scope, statement, call)
    needed = names_in(call)
    for value in map(names.get, needed):  # its function's own arguments have no value here
        if isinstance(value, Missing) and isinstance(cause(value), NameError):
            bool(value)  # it raises, with the reason
    again = []
    for earlier in scope.statements[: scope.statements.index(statement)][::-1]:
        results = scope.results.get(earlier, {})
        if modules := {n for n in needed & results.keys() if isinstance(results[n], nn.Module)}:
            again.append(earlier)
            needed = needed - (modules & earlier.binds) | earlier.reads
    with scope.project.active():
        for earlier in again[::-1]:
            exec(earlier.code, names)
        try:
            return eval(compile(ast.Expression(call), statement.file, "eval"), names)
        except NameError as error:
            if scope.outer and error.name in names_in(call):
                raise CannotTell(f"{statement.location}: {error.name} has no value here") from None
            raise
