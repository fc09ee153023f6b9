"""Find how a model's own file, or a script near it, builds the model."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from torch import Tensor, nn

from tracer.errors import InputError
from tracer.user_models.calling.arguments import EMPTY, parameters
from tracer.user_models.failure import FAILURES
from tracer.user_models.loading import usage
from tracer.user_models.loading.neighbours import scripts_using
from tracer.user_models.loading.related import related_scopes
from tracer.user_models.loading.scope import Scope

Builder = Callable[..., object]
MOST_USES = 3  # of a class in its own file


def own_calls(target: Builder, script: Scope | None = None) -> Iterator[dict[str, object]]:
    """Yield the arguments that its file or a script gives it, unless all have defaults."""
    wanted = parameters(target)
    if all(parameter.default is not EMPTY for parameter in wanted.values()):
        return
    for call in usage.calls(target, script):
        given = dict(zip(wanted, call.args, strict=False)) | {**call.kwargs}
        known = {name: value for name, value in given.items() if value is not usage.UNKNOWN}
        if known and not any(isinstance(v, nn.Module | Tensor) for v in known.values()):
            yield known


def builders(target: Builder) -> Iterator[Builder]:
    """Yield the functions and lines, in its file or beside it, that build a class from parts."""
    if isinstance(target, type):
        yield from usage.builders(target)[:MOST_USES]
        for instance in usage.instances(target)[:MOST_USES]:
            yield _renamed(instance, target.__name__)
        yield from usage.class_builders(target)[:MOST_USES]
        yield from islice(_scripts_builders(target), MOST_USES)


def _scripts_builders(target: type) -> Iterator[Builder]:
    """Yield the functions of other files that build a class, and their lines that give it parts."""
    for script in _scripts(target):
        yield from usage.builders(target, script)
    for script in _scripts(target):
        for call, instance in zip(
            usage.calls(target, script), usage.instances(target, script), strict=True
        ):
            if any(isinstance(value, nn.Module) for value in (*call.args, *call.kwargs.values())):
                yield _renamed(instance, target.__name__)


def _scripts(target: type) -> Iterator[Scope]:
    """Yield the files that call a class: those beside it, and then the rest of its project's."""
    yield from (near := [*scripts_using(target)])
    name, own = target.__name__, usage.namespace_of(target).get("__scope__")
    for script in related_scopes(own, re.compile(rf"(?<![\w.]){name}\(").search) if own else ():
        with suppress(InputError, *FAILURES):
            script.want(name)
        if script not in near and is_same_class(script.namespace.get(name), target):
            yield script


def is_same_class(one: object, other: object) -> bool:
    """Whether two classes have one definition. Its file may be imported under two names."""
    if not (isinstance(one, type) and isinstance(other, type) and one.__name__ == other.__name__):
        return False
    files = [usage.namespace_of(kind).get("__file__") for kind in (one, other)]
    return one is other or (all(files) and len({Path(str(file)).resolve() for file in files}) == 1)


def _renamed(function: Callable[[], object], name: str) -> Builder:
    def builder() -> object:
        return function()

    builder.__name__ = name
    return builder
