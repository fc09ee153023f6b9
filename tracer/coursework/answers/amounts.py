"""From the text of a count to a formula, or to a figure such as 120.9M and its precision."""

import re
from fractions import Fraction
from typing import NamedTuple

from tracer.accounting.estimate import BYTE_UNITS
from tracer.config.values import number
from tracer.coursework.answers.formulas import parse, tidy
from tracer.coursework.answers.polynomial import Number, Polynomial

_PREFIXES = {prefix: 1000**power for power, prefix in enumerate("kmgtpe", start=1)}
_WORDS = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "bn": 10**9}
_NOUN = r"(?:(?<=[\d )])|(?<=\d[kmgtpe])|(?<= [kmgtpe]))(?:{})\.?$"
_NOUNS = {
    "parameters": _NOUN.format("param(?:eter)?s?|weights"),
    "flops": _NOUN.format("flops?"),
    "bytes": _NOUN.format("bytes?"),
    "batch": _NOUN.format("sequences?"),
}
_LABEL = re.compile(r"^(?:total|answer|params|parameters|flops|bytes)? ?[=:] ?")
_ROUGHLY = re.compile(r"^(?:~|≈|about|approx(?:imately|\.)?|roughly|around)")
_FIGURE = re.compile(r"(\d[\d,_ .]*?(?:e[+-]?\d+)?) ?([a-z]*)")
_ROUGHEST = Fraction(1, 20)  # two significant figures are never further out


class Amount(NamedTuple):
    formula: Polynomial
    precision: Number = 1  # what one unit in the last digit is worth
    unit: str = ""

    def rounds(self, exact: int) -> bool:
        return self._within(exact, Fraction(1, 2))

    def is_near(self, exact: int) -> bool:
        """Rounded, perhaps the wrong way: 120.8M for 120.87M."""
        return self._within(exact, 1)

    def _within(self, exact: int, units: Number) -> bool:
        if self.precision <= 1:
            return False
        error = abs(Fraction(self.formula({})) - exact)
        return error <= units * self.precision and error <= _ROUGHEST * exact


def read_amounts(text: str, noun: str) -> list[Amount]:
    """One amount for each side of 4·512² = 1,048,576. What follows a ≈ is only a gloss."""
    text = _ROUGHLY.sub("", _LABEL.sub("", tidy(text))).partition("≈")[0]
    sides = (re.sub(_NOUNS[noun], "", side.strip()).strip() for side in text.split("="))
    return [_figure(side, noun) or Amount(parse(side)) for side in sides]


def _figure(text: str, noun: str) -> Amount | None:
    if not (found := _FIGURE.fullmatch(re.sub(r" ?[×*] ?10\^(\d+)$", r"e\1", text))):
        return None
    digits, unit = found.groups()
    scales = {"": 1, "b": 10**9, **_PREFIXES, **_WORDS, **(BYTE_UNITS if noun == "bytes" else {})}
    if unit not in scales or (exact := number(digits)) is None:
        return None
    if not unit and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits):
        return None  # the parser will ask what the dot means
    # The zeros of 121,000,000 are only padding, while that of 121.0M says something.
    last = (exact if "." in digits else exact.normalize()).as_tuple().exponent
    scale = scales[unit]
    return Amount(Polynomial.of(Fraction(exact) * scale), Fraction(10) ** int(last) * scale, unit)
