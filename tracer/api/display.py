"""What lets a result show itself: with print, with rich, at the prompt and in a notebook."""

import shutil
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from tracer.errors import InputError, quote
from tracer.render.formats import Rendered
from tracer.render.screen import plain_text, segments


class Displays:
    __slots__ = ()

    def _formats(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _render(self, format: str) -> Rendered:
        raise NotImplementedError

    def render(self, format: str = "text", width: int = 100) -> str:
        """What the command prints with `--format`."""
        if format not in self._formats():
            raise InputError(f"format {quote(format)} is not one of {', '.join(self._formats())}")
        rendered = self._render(format)
        return rendered if isinstance(rendered, str) else plain_text(rendered(width))

    def to_dict(self) -> Any:
        """The command's JSON, as Python data."""
        data = msgspec.json.decode(self.render("json"))
        return data[0] if isinstance(data, list) else data

    def __str__(self) -> str:
        screen = self._render("text")
        assert not isinstance(screen, str)
        width = shutil.get_terminal_size((100, 24)).columns
        return plain_text(screen(width), sys.stdout.encoding or "utf-8").rstrip("\n")

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        screen = self._render("text")
        assert not isinstance(screen, str)
        return segments(screen(options.max_width), options.encoding)
