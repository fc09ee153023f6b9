"""Fill the arguments of a constructor, and of its config, from what is known of each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from inspect import Parameter
from typing import Literal, get_args, get_origin

import torch
from torch import nn

from tracer.user_models.calling import configs
from tracer.user_models.calling.arguments import EMPTY, parameters, takes
from tracer.user_models.calling.blame import missing_keywords
from tracer.user_models.calling.chooser import Chooser
from tracer.user_models.calling.conventions import (
    CONFIG_SECTION,
    FLAG,
    POSITIONS,
    SHAPE,
    TEXT,
    WORD_VECTORS,
    is_named,
)
from tracer.user_models.calling.project_settings import NO_SETTINGS, Settings
from tracer.user_models.calling.sizes import (
    size_name,
    small_values,
)
from tracer.user_models.calling.stand_ins import AnyConfig, FirstChoice, Unknown
from tracer.user_models.failure import is_users

_IMAGE = (3, 32, 32)
_MOST_PARTS = 30  # a part may ask for one of its own class


@dataclass
class Filler(Chooser):
    """Calls a constructor, and remembers what it gave it."""

    settings: Settings = NO_SETTINGS  # of its project
    unknown: list[str] = field(default_factory=list)  # those that were given a placeholder
    parts: list[str] = field(default_factory=list)  # those that were given a module that we built
    _configs: list[object] = field(default_factory=list)
    _first_read: dict[str, object] = field(default_factory=dict)  # each field's value in `settings`

    def call(self, target: Callable[..., object], given: Mapping[str, object]) -> object:
        """Call a class or a function. `given` are the arguments that its own file passes it."""
        wanted = parameters(target)
        given = {**self._projects_arguments(target), **given}
        defaults = {name: parameter.default for name, parameter in wanted.items()} | given
        self.filled |= {n: v for n, v in given.items() if _is_plain(v)}
        values = given | self._fill(defaults)
        for name, parameter in wanted.items():
            if name not in self.args and configs.is_config(parameter):
                config = self._config(target, parameter, defaults[name])
                values |= {} if config is None else {name: config}
            elif name not in values and parameter.default is EMPTY:
                values[name] = self._by_annotation(parameter)
            elif name not in values and self._switches_on(name, parameter.default):
                for part in _part_classes(parameter, self.names, alike=POSITIONS):
                    values[name] = self.filled[name] = self.call(part, {})
        if passes_on := takes(target, Parameter.VAR_KEYWORD):
            values |= self._fill({key: EMPTY for key in self.args if key not in self.used})
        while True:
            try:
                return target(**values)
            except AttributeError as error:
                self._add_missing_field(error)
            except TypeError as error:
                missing = dict.fromkeys(missing_keywords(error), EMPTY)
                if not (missing and passes_on) or missing.keys() & values.keys():
                    raise
                found = self._fill(missing, self.filled)
                values |= {n: found[n] if n in found else self._placeholder(n) for n in missing}

    def add_late_fields(self, model: nn.Module) -> None:
        """Give a stand-in config the fields that only a `forward` reads."""
        for part in model.modules():
            for holder, config in vars(part).items():
                for name in configs.read_by(part, holder) if type(config) is AnyConfig else ():
                    if not hasattr(config, name):
                        setattr(config, name, self._placeholder(name))

    def _projects_arguments(self, target: Callable[..., object]) -> dict[str, object]:
        """Return what the project gives a function, unless the model's own file says otherwise."""
        wanted = parameters(target)
        found = self.settings.arguments(getattr(target, "__name__", ""), [*wanted])
        return {
            name: value
            for name, value in found.items()
            if self._suits(name, value) and not configs.is_config(wanted[name])
            if self._constant(name, size_name(name, wanted)) is EMPTY
        }

    def _add_missing_field(self, error: AttributeError) -> None:
        """Add the field that an error asks for to a config that takes **kwargs, or raise it."""
        name, config = error.name, error.obj
        if not name or not any(config is own for own in self._configs) or name in dir(config):
            raise error
        value = self._look_up(name, EMPTY)
        if value is EMPTY:
            self._configs.append(value := self._placeholder(name))  # it may be a section
        configs.set_field(config, name, value)

    def _by_annotation(self, parameter: Parameter) -> object:
        """Return a value for a required argument whose name follows no convention."""
        if get_origin(parameter.annotation) is Literal:
            self.invented.add(parameter.name)
            return self.filled.setdefault(parameter.name, get_args(parameter.annotation)[0])
        for part in _part_classes(parameter, self.names)[: _MOST_PARTS - len(self.parts)]:
            self.parts.append(parameter.name)
            return self.call(part, {})
        return self._placeholder(parameter.name, parameter.annotation)

    def _placeholder(self, name: str, annotation: object = None) -> object:
        self.unknown.append(name)
        if not self.choices.guess:
            return Unknown(self._look_up, self.settings, name)
        self.invented.add(name)
        if self.choices.guess < 0:
            return self.filled.setdefault(name, None)
        if is_named(name, SHAPE):  # an image's, without its channels and then with them
            return self.filled.setdefault(name, _IMAGE[not self.choices.alike :])
        if is_named(name, WORD_VECTORS):
            sizes = small_values(self.sizes)
            return torch.randn(int(str(sizes["vocab"])), int(str(sizes["d_model"])))
        if annotation in (str, "str") or is_named(name, TEXT):
            return self.filled.setdefault(name, FirstChoice("default"))
        is_flag = annotation in (bool, "bool") or is_named(name, FLAG)
        return self.filled.setdefault(name, is_flag or self.choices.guess)

    def _config(self, target: Callable[..., object], parameter: Parameter, own: object) -> object:
        """Return the config for this parameter, starting from the model's own if it has one."""
        has_own = own is not EMPTY and own is not None
        found = own if has_own else configs.find_config(target, parameter, self.names)
        if found is None:
            if own is None:
                return None
            config: object = AnyConfig(self._look_up, self.settings)
        elif isinstance(found, type) and parameters(found):
            config = self._made_config(found)
        elif is_dataclass(found) and not isinstance(found, type):
            held = {name: getattr(found, name, EMPTY) for name in parameters(type(found))}
            config = self.call(type(found), {n: v for n, v in held.items() if v is not EMPTY})
        else:
            config = self._resized(found() if isinstance(found, type) else found, skip=set())
        self._configs.append(config)
        return config

    def _made_config(self, kind: type) -> object:
        """Return an instance of a config class, or a stand-in if the class rejects our guesses."""
        known = len(self.unknown)
        try:
            config = self.call(kind, {})
        except (TypeError, ValueError, AttributeError):
            if len(self.unknown) == known:
                raise
            for name in self.unknown[known:]:
                self.filled.pop(name, None)
            del self.unknown[known:]
            return AnyConfig(self._look_up, self.settings)
        return self._resized(config, skip=self.offered.copy())

    def _resized(self, config: object, skip: set[str]) -> object:
        """Return a config with its sizes and the user's arguments set, in its sections too."""
        held = {name: v for name, v in configs.fields_of(config).items() if name not in skip}
        values = self._fill(held, self.filled if skip else None)
        for name, section in held.items():
            if is_named(name, CONFIG_SECTION) and not isinstance(section, str | int | None):
                values[name] = self._resized(section, set())
        return configs.with_fields(config, values) if values else config

    def _look_up(self, path: str, default: object) -> object:
        """Return the value of a config's field that the constructor asks for as it runs."""
        section, _, name = path.rpartition(".")
        if self._suits(name, own := self.settings.find(name, section)):
            is_another = self._first_read.setdefault(name, own) != own
            name, default = f"{section}_{name}" if is_another else name, own
            if name not in self.filled:
                self.filled[name] = self._fill({name: own}, self.filled).get(name, own)
        if name not in self.filled:
            self._fill({name: default}, self.filled)
        return self.filled.get(name, default)


def _is_plain(value: object) -> bool:
    """Whether it is a number, a text, or a pair of sizes such as an image's."""
    if isinstance(value, tuple | list):
        return [*map(type, value)] == [int, int]
    return type(value) in (int, float, bool, str)


def _part_classes(
    parameter: Parameter, names: Mapping[str, object], alike: str = ""
) -> list[type[nn.Module]]:
    """Return the user's class, if any, for an argument such as `encoder`, by annotation or name."""
    rule = alike or re.escape(parameter.name)
    named = (kind for name, kind in names.items() if is_named(name.replace("RoPE", "Rope"), rule))
    return [
        kind
        for kind in (*configs.annotated(parameter, names), *named)
        if isinstance(kind, type) and issubclass(kind, nn.Module) and is_users(kind.__module__)
    ][:1]
