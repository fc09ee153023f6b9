"""How Canvas and Moodle name what they put in a bulk download, and how people name files."""

import re
from typing import Literal, NamedTuple

System = Literal["canvas", "moodle"]

# NAME[_LATE]_USER_ATTACHMENT_FILE, with "anon_CODE" for the name and user when grading is blind.
_CANVAS = re.compile(
    r"(?:(?P<blind>LATE_)?(?P<code>anon_[A-Za-z0-9]{5})"
    r"|(?P<name>[^\s.]*?)_(?P<late>LATE_|late_)?(?P<user>\d{1,20}))"
    r"_(?:(?P<attachment>\d{1,20})_(?P<file>.+)|(?P<page>(?:text|link)\.html))"
)
# NAME_PARTICIPANT_assignsubmission_PLUGIN, as a folder or in front of each file's name.
_MOODLE = re.compile(r"(?P<name>.*)_(?P<user>\d{1,20})_assignsubmission_[a-z]+(?:_(?P<file>.*))?")
_GENERIC = re.compile(
    r"(?:my|final|the)?[\W_]*(?:answers?|sheet|hw|homework|assignment|solutions?|submissions?|quiz|"
    r"pset|ps|lab|exercise|ex|week|section|class|students?|in|late|on[\W_]?time|models?|main|src|"
    r"code|transformer|gpt|attention|train|utils|config|settings|data|input|notebook|report|"
    r"pyproject|requirements|readme|blank|untitled)(?:[\W_]*\d{1,2}(?!\d))?(?:[\W_][a-z_ ()\d-]*)?",
    re.IGNORECASE,
)
_HANDED_IN = re.compile(
    r"(?:answers?|sheet|hw|homework|assignment|solutions?|submission|quiz|pset|ps|lab|exercise|ex)"
    r"(?:[\W_]*\d{1,2}(?!\d))?[\W_](?P<rest>.+)",
    re.IGNORECASE,
)
# These tell one student's versions and parts apart, or a class's rounds.
_VERSION = re.compile(
    r"old(?:er)?|new(?:er)?|draft|final|copy|backup|bak|fixed|revised|updated|latest|orig(?:inal)?|"
    r"template|starter|example|written|coding|programming|resub\w*|regrades?|extensions?|"
    r"(?:part|problem|question|task|[a-z])?\d{0,2}|20\d\d"
)
_EXTENSIONS = re.compile(
    r"(?: ?\(\d{1,2}\))?(?:\.(?:toml|ya?ml|json|py|md))?\.\w{1,5}$", re.IGNORECASE
)


class NamedUpload(NamedTuple):
    """What a system's name for a file or a folder says."""

    system: System
    number: str  # the system's own id for the student
    name: str
    file: str  # what the student called it
    late: bool = False
    serial: int = 0  # Canvas numbers files in the order of their upload


def read_name(entry: str) -> NamedUpload | None:
    if found := _MOODLE.fullmatch(entry):
        return NamedUpload("moodle", found["user"], found["name"], found["file"] or "")
    if (found := _CANVAS.fullmatch(entry)) and not _GENERIC.fullmatch(found["name"] or "?"):
        return NamedUpload(
            "canvas",
            found["user"] or found["code"],
            found["name"] or "",
            found["file"] or found["page"],
            bool(found["late"] or found["blind"]),
            int(found["attachment"] or 0),
        )
    return None


def first_name_of(file: str) -> str:
    """Undo the number that Canvas adds to a name that was used before: model-2.py is model.py."""
    return re.sub(r"-\d{1,2}(?=(?:\.\w+){1,2}$)", "", file)


def stem(file: str) -> str:
    """Return s001 for s001.toml, s001.toml.txt and "s001 (1).toml"."""
    return _EXTENSIONS.sub("", file) or file


def is_generic(name: str) -> bool:
    """Whether a name says what the work is, as "hw2" does, and not whose it is."""
    return bool(_GENERIC.fullmatch(name)) and not re.fullmatch(r"(?i)student[\W_]*\d+", name)


def signature(name: str) -> str:
    """Return what follows the work's name if it may say whose it is: alice for hw1_alice."""
    found = _HANDED_IN.fullmatch(name)
    words = re.findall(r"[^\W_]+", found["rest"].casefold()) if found else []
    is_personal = any(not (_VERSION.fullmatch(word) or is_generic(word)) for word in words)
    return " ".join(words) if is_personal else ""


def looks_like_an_id(name: str) -> bool:
    return bool(re.search(r"\d|@", name)) and not is_generic(name)
