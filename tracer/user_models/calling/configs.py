"""Find the config that a constructor asks for, and read and write the fields of any config."""

import copy
import dis
import inspect
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import is_dataclass
from inspect import Parameter
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import get_args

from torch import nn

from tracer.user_models.calling.conventions import (
    CONFIG_ARGUMENT,
    CONFIG_CLASS,
    OTHER_CONFIG,
    is_named,
)
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.loading.missing import Missing, cause

_GENERIC = (  # the packages whose classes hold any settings, and have none of their own
    *("builtins", "inspect", "typing", "types", "argparse", "collections"),
    *("omegaconf", "ml_collections", "easydict", "yacs", "box", "munch", "addict"),
)


def is_config(parameter: Parameter) -> bool:
    """Whether a parameter asks for a config, by its name or its annotation."""
    kind = parameter.annotation
    says_so = is_dataclass(kind) or is_named(getattr(kind, "__name__", str(kind)), CONFIG_CLASS)
    return says_so or (is_named(parameter.name, CONFIG_ARGUMENT) and parameter.name != "C")


def annotated(parameter: Parameter, names: Mapping[str, object]) -> list[object]:
    """Return what a parameter's annotation mentions, such as the class in `Config | None`."""
    annotation = parameter.annotation
    words = re.findall(r"\w+", annotation) if isinstance(annotation, str) else []
    return [annotation, *get_args(annotation), *map(names.get, words)]


def find_config(
    target: Callable[..., object], parameter: Parameter, names: Mapping[str, object]
) -> object | None:
    """Return the config's class, or else a config among the file's names, or else None."""
    for kind in (getattr(target, "config_class", None), *annotated(parameter, names)):
        if isinstance(kind, Missing) and isinstance(cause(kind), NameError):
            bool(kind)  # its own class can't be defined, so this raises with the reason
        if isinstance(kind, type) and kind.__module__.partition(".")[0] not in _GENERIC:
            return kind
    nearby = {name: value for name, value in names.items() if not name.startswith("_")}
    ranked = sorted(nearby, key=lambda name: (is_named(name, OTHER_CONFIG), name != parameter.name))
    for name in ranked:
        value = nearby[name]
        is_likely = is_named(name, CONFIG_CLASS) or is_dataclass(value) or type(value) is dict
        if is_likely and _holds_sizes(value):
            return value
    return None


def _holds_sizes(config: object) -> bool:
    if isinstance(config, nn.Module) or type(config).__module__.startswith("tracer."):
        return False
    if isinstance(config, type):
        code = getattr(config.__init__, "__code__", None)  # type: ignore[misc]
        keys = [*dir(config), *getattr(config, "__annotations__", ())]
        keys += [*code.co_varnames, *code.co_names] if code else []
    else:
        keys = [*fields_of(config)]
    return bool({"d_model", "vocab", "heads"} & {size_name(key) for key in keys if len(key) > 1})


def read_by(module: nn.Module, holder: str) -> list[str]:
    """Return each field that `forward` reads as `self.holder.field`, and never tests for."""
    if not (code := getattr(inspect.unwrap(type(module).forward), "__code__", None)):
        return []
    steps = pairwise(dis.get_instructions(code))
    names = (
        b.argval for a, b in steps if a.argval == holder and a.opname == b.opname == "LOAD_ATTR"
    )
    return [name for name in names if name not in code.co_consts]


def fields_of(config: object) -> dict[str, object]:
    """Return a config's settings, be they items, attributes or its class's attributes."""
    if isinstance(config, Mapping):
        return {key: value for key, value in config.items() if isinstance(key, str)}
    kind = type(config)
    names = (
        n for n in dir(config) if n[0] != "_" and not isinstance(getattr(kind, n, 0), property)
    )
    return {name: value for name in names if not callable(value := getattr(config, name, None))}


def with_fields(config: object, values: Mapping[str, object]) -> object:
    """Return a copy of a config with these settings changed."""
    if hasattr(type(config), "_replace"):  # a named tuple
        return config._replace(**values)  # type: ignore[attr-defined]
    is_a_file = isinstance(config, ModuleType)  # which can't be copied
    config = SimpleNamespace(**vars(config)) if is_a_file else copy.copy(config)
    for name, value in values.items():
        set_field(config, name, value)
    return config


def set_field(config: object, name: str, value: object) -> None:
    if isinstance(config, MutableMapping):
        config[name] = value
    else:
        object.__setattr__(config, name, value)  # it may be frozen
