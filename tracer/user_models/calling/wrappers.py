"""Wrap a bare function as a module, and unwrap a module that torch has wrapped."""

import copy
import inspect
from typing import Any

import torch
from torch import nn

from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.builders import Builder


class FunctionModule(nn.Module):
    """A bare function of tensors, such as attention(q, k, v, mask), as a module."""

    def __init__(self, function: Builder) -> None:
        super().__init__()
        self.forward = function


def takes_tensors(target: Builder) -> bool:
    initials = {name[0].lower() for name in list(parameters(target))[:3]}
    return inspect.isfunction(target) and initials == {"q", "k", "v"}


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside DataParallel or torch.compile, with packed weights unpacked."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if isinstance(compiled := dict(module.named_children()).get("_orig_mod"), nn.Module):
        return unwrapped(compiled)
    packed = (p for p in module.modules() if isinstance(p, torch.ao.nn.quantized.dynamic.Linear))
    unpacked: dict[int, Any] = {id(part): _unpacked(part) for part in packed}
    return copy.deepcopy(module, unpacked) if unpacked else module


def _unpacked(packed: Any) -> nn.Linear:
    linear = nn.Linear(packed.in_features, packed.out_features, device="meta")
    linear.weight = nn.Parameter(packed.weight().dequantize())
    linear.register_parameter(
        "bias", None if packed.bias() is None else nn.Parameter(packed.bias())
    )
    return linear


def model_in(built: object) -> list[nn.Module]:
    """Return a module itself, or the only one with weights that a tuple or a plain object holds."""
    if isinstance(built, nn.Module):
        return [built]
    held = built if isinstance(built, tuple) else getattr(built, "__dict__", {}).values()
    models = [item for item in held if isinstance(item, nn.Module) and [*item.parameters()]]
    return models if len(models) == 1 else []
