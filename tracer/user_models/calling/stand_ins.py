"""What a constructor is given in place of objects that only its author's program could make."""

from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, NoReturn

from torch import Tensor, nn

from tracer.user_models.calling.conventions import (
    CONFIG_SECTION,
    TOKEN_TO_ID,
    TOKENIZES,
    VOCABULARY,
    is_named,
)
from tracer.user_models.calling.project_settings import NO_SETTINGS, Settings
from tracer.user_models.calling.sizes import size_name, usual_value

LookUp = Callable[[str, object], object]  # a value, by its `name` or `section.name` and default


class _Size(int):
    """A size or an id, which is an attribute of some tokenizers and a method of others."""

    def __call__(self) -> int:
        return int(self)


class Vocabulary(dict[str, int]):
    """A table from words to ids, or a tokenizer, for a model that only asks how large it is."""

    def __init__(self, size: int) -> None:
        super().__init__((f"word{index}", index) for index in range(size))

    def __getattr__(self, name: str) -> object:
        if is_named(name, TOKEN_TO_ID):
            return self.__getitem__
        field = name.removeprefix("get_").replace("piece", "vocab")
        size = size_name(field)
        value = len(self) if size == "vocab" else 0 if size == "pad" else usual_value(field)
        value = self if field == "vocab" or is_named(field, VOCABULARY) else value
        if name.startswith("_") or value is Parameter.empty:
            raise AttributeError(name)
        if name.startswith("get_"):
            return lambda: value
        return _Size(value) if type(value) is int else value

    def __missing__(self, word: str) -> int:
        return 0 if "pad" in word.lower() or "null" in word.lower() else 1

    def __repr__(self) -> str:
        return f"<{len(self)} words>"


def skip_tokenizing(model: nn.Module) -> None:
    """Let ids through the methods that would look words up in a stand-in, which knows none."""
    for part in model.modules():
        if any(isinstance(value, Vocabulary) for value in vars(part).values()):
            methods = (name for name in vars(type(part)) if is_named(name, TOKENIZES))
            vars(part).update(dict.fromkeys(methods, _as_they_are))


def skips_tokenizing(model: nn.Module) -> bool:
    return any(value is _as_they_are for part in model.modules() for value in vars(part).values())


def _as_they_are(*args: object, **kwargs: object) -> object:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


class AnyConfig:
    """A config of no known class. It answers `config.n_head` and `config["n_head"]` alike."""

    def __init__(
        self, look_up: LookUp, settings: Settings = NO_SETTINGS, section: str = ""
    ) -> None:
        self._look_up, self._settings, self._section = look_up, settings, section

    def get(self, name: str, default: object = None) -> Any:
        if name in vars(self):
            return vars(self)[name]
        is_own = name in (self._settings.keys(self._section) or ())
        if not is_own and self._settings.keys(name) is not None:
            return vars(self).setdefault(name, AnyConfig(self._look_up, self._settings, name))
        if not is_own and is_named(name, CONFIG_SECTION):
            return self
        return self._look_up(f"{self._section}.{name}".lstrip("."), default)

    def keys(self) -> "AnyConfig":
        return self

    def __iter__(self) -> Iterator[str]:
        """Yield the names that `**config` passes on."""
        if (names := self._settings.keys(self._section)) is None:
            raise TypeError("this argument has no known keys")
        return iter(names)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def __getattr__(self, name: str) -> Any:
        value = Parameter.empty if name.startswith("_") else self.get(name, Parameter.empty)
        if value is Parameter.empty:  # so that `getattr(config, name, default)` gets its default
            raise AttributeError(name, name=name, obj=self)
        return value


class Unknown(AnyConfig):
    """An argument of no known meaning, such as `lr`. It may go unused, or serve as a config."""

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError("this argument has no value")

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name) if isinstance(name, str) else bool(self)


class FirstChoice(str):
    """A setting that is chosen by name. It becomes the first text that it is compared with."""

    chosen: str | None = None
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if self.chosen is None and isinstance(other, str):
            self.chosen = other
        return self.chosen == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.chosen or "")

    def lower(self) -> "FirstChoice":
        return self
