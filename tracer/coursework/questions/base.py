"""What every question can do."""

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
