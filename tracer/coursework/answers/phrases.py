"""Answers in words. Every word must be understood, so that "not the encoder" can't pass."""

import re
import unicodedata
from collections.abc import Mapping

from tracer.errors import InputError, quote

_FILLER = "the a an it its is are from of to in on by at with and then for come comes they each"


def meanings(text: str, patterns: Mapping[str, str], filler: str = "") -> list[str]:
    """What the text mentions, in order. Where two patterns fit, the earlier one wins."""
    text = re.sub(r"['’]s\b", "", unicodedata.normalize("NFKC", text).lower())
    # A pattern never reaches across a comma: "self-attention, masked ..." masks what follows.
    words = " ".join(re.findall(r"[^\W_]+|[,;.>→\n]", text))
    names = list(patterns)
    scanner = "|".join(rf"({pattern})\b" for pattern in patterns.values()) + r"|\w+"
    ignored = f"{_FILLER} {filler}".split()
    found = []
    for match in re.finditer(scanner, words):
        if match.lastindex:
            found.append(names[match.lastindex - 1])
        elif match[0] not in ignored:
            raise InputError(f"{quote(match[0])} isn't understood here")
    if not found:
        raise InputError("it names none of the choices")
    return found
