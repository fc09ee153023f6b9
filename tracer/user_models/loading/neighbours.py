"""What is defined beside a model: in its file, and in the files that go with it."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

from tracer.errors import InputError
from tracer.user_models.calling.conventions import is_named
from tracer.user_models.failure import FAILURES
from tracer.user_models.loading.related import MOST_FILES, own_text, related_scopes, related_text
from tracer.user_models.loading.scope import Scope
from tracer.user_models.loading.source_files import is_installed, read
from tracer.user_models.loading.statements import Definition
from tracer.user_models.loading.usage import namespace_of

_MODEL = r"(?!auto_)(\w+_)?(model|net|lm|gpt\d?|transformer|rnn|lstm|bigram)"
_DEFINED = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)


def defined_beside(module: nn.Module, convention: str) -> dict[str, Callable[..., object]]:
    """Return the functions and classes with such names that are in or near a model's file."""
    names = namespace_of(type(module))
    if is_installed(names.get("__file__") or ""):
        return {}
    found = _defined_in(names, convention)

    def defines_one(text: str) -> bool:
        return any(is_named(name, convention) for name in _DEFINED.findall(text))

    for other in related_scopes(names["__scope__"], defines_one) if "__scope__" in names else ():
        models = _models_in(other, parts := _class_names(module))
        is_kin = other.namespace["__name__"].startswith(f"{names['__name__'].partition('.')[0]}.")
        if is_kin or not models or models & parts:  # or else it serves another model
            found = _defined_in(other.namespace, convention) | found
    return found


def scripts_for(module: nn.Module, pattern: str) -> Iterator[Scope]:
    """Yield a model's file and those that go with it, if they have this pattern in their text.

    A file that has another model as well is left out.
    """
    if own := namespace_of(type(module)).get("__scope__"):
        parts, has_it = _class_names(module), re.compile(pattern).search
        if has_it(own_text(own)) and _has_no_other(own, parts):
            yield own
        others = related_scopes(own, has_it)
        yield from (other for other in others if _models_in(other, parts) <= parts)


def project_text(module: nn.Module) -> str:
    """Return the source of a model's file, and of all that go with it."""
    own = namespace_of(type(module)).get("__scope__")
    return f"{own_text(own)}\n{related_text(own)}" if own else ""


def scripts_using(kind: object) -> Iterator[Scope]:
    """Yield the files and notebooks that import a class and call it, beside it or its package."""
    names, name = namespace_of(kind), getattr(kind, "__name__", "")
    if not isinstance(kind, type) or "__scope__" not in names:
        return
    project, calls_it = names["__scope__"].project, re.compile(rf"(?<![\w.]){name}\(").search
    near = (
        path for path, text in files_near(names) if path != names["__name__"] and calls_it(text)
    )
    notebooks = (file for file, text in _texts_near(names, "*.ipynb") if f"{name}(" in text)
    for source in chain(near, notebooks):
        script = None
        with suppress(InputError, *FAILURES):
            load = project.load_notebook if isinstance(source, Path) else project.import_module
            other = vars(load(source))
            other["__scope__"].want(name)
            script = other["__scope__"] if other.get(name) is kind else None
        if script:
            yield script


def files_near(names: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the module name and the text of each file beside a module or beside its package."""
    folders = _folders_near(names)
    for file, text in _texts_near(names, "*.py"):
        yield f"{folders[file.parent]}.{file.stem}".lstrip("."), text


def _texts_near(names: dict[str, Any], pattern: str) -> Iterator[tuple[Path, str]]:
    for folder in _folders_near(names):
        files = sorted(folder.glob(pattern))
        for file in files if len(files) <= MOST_FILES else ():
            with suppress(InputError):
                yield file, read(file, file.name).decode(errors="replace")


def _folders_near(names: dict[str, Any]) -> dict[Path, str]:
    """Return a module's folder and those above it, each with its name as a package."""
    home, path = Path(names.get("__file__", "")), names["__name__"]
    if home.suffix != ".py":
        return {}
    if home.stem == "__init__":
        path += ".__init__"
    # A package's scripts lie in the folder that holds it.
    root = home.parents[path.count(".")]
    folders = {home.parent: path.rpartition(".")[0]}
    for folder in home.parents[1 : path.count(".") + 1]:
        folders.setdefault(folder, ".".join(folder.relative_to(root).parts))
    return folders


def _defined_in(names: dict[str, Any], convention: str) -> dict[str, Callable[..., object]]:
    if scope := names.get("__scope__"):
        defined = (s for s in scope.statements if isinstance(s.node, Definition | ast.ImportFrom))
        wanted = {name for statement in defined for name in statement.binds}
        scope.want(*(name for name in wanted if is_named(name, convention)))
    found = {n: v for n, v in names.items() if isinstance(v, type | FunctionType)}
    return {name: value for name, value in found.items() if is_named(name, convention)}


def is_surely_for(function: Callable[..., object], module: nn.Module) -> bool:
    """Whether a function's file has this model, defined or imported, and no other."""
    names, parts = namespace_of(type(module)), _class_names(module)
    if function.__module__ != type(module).__module__:
        scope = getattr(inspect.unwrap(function), "__globals__", {}).get("__scope__")
        return scope is not None and _models_in(scope, parts) == {type(module).__name__}
    if scope := names.get("__scope__"):
        return _has_no_other(scope, parts)
    others = (v for n, v in names.items() if isinstance(v, type) and n not in parts)
    codes = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in others)
    return not any(code and "Embedding" in code.co_names for code in codes)


def _class_names(module: nn.Module) -> set[str]:
    return {type(part).__name__ for part in module.modules()}


def _has_no_other(scope: Scope, parts: set[str]) -> bool:
    """Whether a model's own file defines no other model."""
    classes = (s for s in scope.statements if isinstance(s.node, ast.ClassDef))
    return not any("Embedding" in s.mentions and not s.binds & parts for s in classes)


def _models_in(scope: Scope, parts: set[str]) -> set[str]:
    """Return the classes that a file imports or defines, if they may be models."""
    kinds = (s for s in scope.statements if isinstance(s.node, ast.ImportFrom | ast.ClassDef))
    names = {name for statement in kinds for name in statement.binds}
    return {n for n in names if n in parts or (is_named(n, _MODEL) and not n.islower())}
