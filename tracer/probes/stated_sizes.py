"""Tell a model's own crash from one that comes of a size that was typed, such as 5 heads of 32."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tracer.errors import CannotTell, InputError
from tracer.probes import native
from tracer.probes.preparation import prepare
from tracer.probes.results import verdict
from tracer.user_models import split_target
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.sizes import size_name, small_values
from tracer.user_models.failure import FAILURES, contained
from tracer.user_models.loading.target import opened
from tracer.user_models.preserve import random_state_kept
from tracer.user_models.stated import Stated


def refuse_stated_sizes(target: object, stated: Stated, failure: str) -> None:
    """Raise if a model that failed runs once the stated sizes, and nothing else, are ours."""
    if stated.observed or stated.inputs is not None:
        return
    small = small_values({})
    meanings = {name: size_name(name, stated.args) for name in stated.args}
    ours = {name: small[size] for name, size in meanings.items() if size}
    runs = False
    with suppress(InputError, *FAILURES), random_state_kept(), contained():
        other = _with_our_sizes(target, ours) if isinstance(target, str) else target
        runs = bool(ours) and _runs(
            other, replace(stated, args={**stated.args, **_only(ours, stated)})
        )
    if runs:
        sizes = ", ".join(f"{name}={value}" for name, value in ours.items())
        seen = failure.partition(". ")[0]
        raise CannotTell(f"{seen}. It runs with {sizes}, so check the sizes that were given")


def _only(ours: dict[str, object], stated: Stated) -> dict[str, object]:
    return {name: value for name, value in ours.items() if name in stated.args}


def _runs(target: object, stated: Stated) -> bool:
    with opened(target, stated.args) as found:
        prepared = prepare(found, stated)
        return (
            verdict("crash", lambda: native.crash(prepared.built, prepared.call)).status == "pass"
        )


def _with_our_sizes(target: str, ours: dict[str, object]) -> str:
    """Return an expression with a small value for each literal size, and add those to `ours`."""
    file, text = split_target(target)
    tree, small = ast.parse(text.strip()), small_values({})
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        given = dict(_arguments(file, call))
        for name, node in given.items():
            if isinstance(node, ast.Constant) and (size := size_name(name, given)):
                node.value = ours[name] = small[size]  # type: ignore[assignment]
    return f"{file}:{ast.unparse(tree)}"


def _arguments(file: str, call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    yield from ((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)
    if call.args and isinstance(call.func, ast.Name):
        with suppress(InputError), opened(f"{file}:{call.func.id}") as function:
            names = [*parameters(function)] if callable(function) else []
            yield from zip(names, call.args, strict=False)
