"""What every question can do."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class Verdict(NamedTuple):
    right: bool
    message: str
    slip: str | None = None


WRONG = Verdict(False, "That isn't right, and none of the usual slips gives it.")
COINCIDENCE = Verdict(
    False,
    "That comes to the right number at these sizes, but only by coincidence: check each name.",
    "coincidence",
)


def likely_cause(fitting: Iterable[tuple[str, str]]) -> Verdict | None:
    """From the kinds and hints of the slips that fit. If two fit equally well, both are named."""
    hints: dict[str, str] = {}
    for kind, hint in fitting:
        if not (hints and "+" in kind):  # one slip is likelier than two at once
            hints.setdefault(kind, hint)
    if not hints:
        return None
    first, *others = hints.values()
    also = "".join(f" Or else {hint[0].lower()}{hint[1:]}" for hint in others[:1])
    return Verdict(False, first + also, next(iter(hints)))


class Question(Protocol):
    @property
    def prompt(self) -> str:
        """The question in plain words."""

    @property
    def answer(self) -> str:
        """The right answer, as a key gives it."""

    @property
    def working(self) -> tuple[str, ...]:
        """Why that is the answer."""

    def mark(self, text: str) -> Verdict:
        """Raises InputError if the text can't be read. A hint never gives the answer away."""
