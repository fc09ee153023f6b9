"""What a user has said about their model. It outranks every convention. No torch is imported."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tracer.errors import InputError
from tracer.options import option

if TYPE_CHECKING:
    from tracer.user_models.failure import Crash
    from tracer.user_models.watching.labels import Loss


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a model: `model(*args, **kwargs)`."""

    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Observed:
    """What a training step showed, besides the model and its inputs."""

    location: str | None  # of the model's call
    loss: "Loss | None"  # None if there was none, or it classifies nothing
    loss_crash: "Crash | None" = None


@dataclass(frozen=True)
class Stated:
    """How to build a model and call it, and what it is meant to be, as far as the user has said."""

    args: Mapping[str, object] = field(default_factory=dict)  # for its constructor
    inputs: object = None  # a tensor, a tuple, a dict, an Example, or shapes as text
    causal: bool | None = None
    observed: Observed | None = None

    def __bool__(self) -> bool:
        return bool(self.args) or self.inputs is not None or self.causal is not None


UNSTATED = Stated()


class WatchedStep:
    """A training step that was watched. It serves wherever a model does."""

    model: object = None
    inputs: Example | None = None
    observed: Observed | None = None


def unpacked(target: object, stated: Stated) -> tuple[object, Stated]:
    """Return a watched step's model, with its call as the stated inputs. Others pass through."""
    if not isinstance(target, WatchedStep):
        return target, stated
    if target.observed is None:
        raise InputError("no model was called inside the `with tracer.watch()` block")
    if stated.args or stated.inputs is not None:
        name = option("args" if stated.args else "inputs")
        raise InputError(f"{name} can't change a step that was watched: change the script's own")
    return target.model, replace(stated, inputs=target.inputs, observed=target.observed)
