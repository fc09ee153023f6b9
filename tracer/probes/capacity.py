"""Experts with a fixed capacity. Tokens compete for it by design, and that looks like a leak."""

import re
from collections.abc import Callable, Iterable

from torch import nn

from tracer.user_models.calling.sizes import settings
from tracer.user_models.graph.graph import ModuleCall

_EXPERTS = re.compile(r"(n|num)_\w*experts")


def lift_capacities(parts: Iterable[nn.Module], runs: Callable[[], bool]) -> None:
    """Give each expert room for all the tokens, wherever the model still `runs` then."""
    for part in parts:
        own, experts = vars(part), _count_experts(part)
        for name, factor in _capacities(part).items():
            if experts and name.endswith("factor") and name in own:
                own[name] = experts
                own[name] = experts if runs() else factor


def drops_tokens(mixture: ModuleCall) -> bool:
    """Return whether a setting limits each expert's tokens, or else it counts them as they come."""
    stated = [(p, *item) for p in mixture.module.modules() for item in _capacities(p).items()]
    if not stated:
        return any(op.name == "cumsum" for op in mixture.ops())
    return not all(name.endswith("factor") and 0 < _count_experts(p) <= n for p, name, n in stated)


def _capacities(part: nn.Module) -> dict[str, float]:
    numbers = ((name, n) for name, n in settings(part).items() if "capacity" in name)
    return {name: n for name, n in numbers if isinstance(n, int | float) and n > 0}


def _count_experts(part: nn.Module) -> int:
    counts = (n for name, n in settings(part).items() if _EXPERTS.fullmatch(name))
    return next((n for n in counts if isinstance(n, int)), 0)
