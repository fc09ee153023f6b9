"""From files, folders and zips to students."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tracer import limits
from tracer.coursework.grading.archives import Unpacker
from tracer.coursework.grading.naming import (
    NamedUpload,
    first_name_of,
    is_generic,
    looks_like_an_id,
    read_name,
    signature,
    stem,
)
from tracer.coursework.grading.roster import Roster, Student
from tracer.errors import InputError, blame

SHEETS, LISTS = (".toml", ".yaml", ".yml", ".json"), (".txt", ".md")
PROGRAMS = (".py", ".ipynb")
_CLUTTER = re.compile(
    r"\..*|~\$.*|__(?:MACOSX|pycache)__|venv|site-packages|Thumbs\.db|desktop\.ini"
)
_NOT_WORK = re.compile(r"readme(?:\.\w+)?|.*\.(?:csv|xlsx?)|__.*", re.IGNORECASE)
_FEWEST_SIGNED = 3  # two such names may be parts of one student's work
_is_folder = os.path.isdir  # Path's raises for a name that is too long


class Upload(NamedTuple):
    name: str  # its path in the student's own folder
    path: Path
    serial: int = 0

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass
class Submission:
    id: str  # from the name of its file or folder
    named: NamedUpload | None = None  # if Canvas or Moodle gave that name
    student: Student | None = None  # from the roster
    late: bool = False
    notes: list[str] = field(default_factory=list)
    sources: dict[Path, list[Upload]] = field(default_factory=dict)  # by where each was found

    def attempts(self) -> list[list[Upload]]:
        """Return the files of each time that work was handed in, the latest first."""
        ranked = sorted(self.sources.values(), key=lambda files: max(f.serial for f in files))
        return [_newest(files) for files in reversed(ranked)]

    @property
    def is_resubmitted(self) -> bool:
        return len(self.sources) > 1 or any(len(_newest(f)) < len(f) for f in self.sources.values())

    def absorb(self, other: "Submission") -> None:
        for source, files in other.sources.items():
            self.sources.setdefault(source, []).extend(files)
        self.late |= other.late
        self.notes += other.notes


def _newest(files: list[Upload]) -> list[Upload]:
    """Give Canvas's files the names that the student gave them, and keep the newest of each."""
    if not any(file.serial for file in files):
        return files
    ordered = sorted(files, key=lambda file: file.serial)
    renamed = (file._replace(name=first_name_of(file.name)) for file in ordered)
    return list({file.name: file for file in renamed}.values())


@dataclass
class Finder:
    """Gathers each student's files from what was named on the command line."""

    unpacker: Unpacker
    skips: Callable[[Path], bool]  # the assignment and the outputs may lie among the work
    roster: Roster | None = None
    skipped: list[str] = field(default_factory=list)
    may_be_a_class: bool = False  # the one folder that was taken as a student's
    _found: dict[tuple[object, str], Submission] = field(default_factory=dict)

    def one_student(self, paths: Sequence[Path], student: str) -> list[Submission]:
        _require_all(paths)
        submission = Submission(student)
        files = [file for path in paths for file in self._files(path, path.name, submission)]
        submission.sources = {Path(): files} if files else {}
        return [submission]

    def a_class(self, paths: Sequence[Path]) -> list[Submission]:
        """Return each student's submission. Of two attempts, the one that is named later counts."""
        _require_all(paths)
        opened = [self._opened(path) for path in dict.fromkeys(paths)]
        signed = self._signed(opened)
        kinds = {p: p not in signed and self._holds_a_class(p) for p in opened if _is_folder(p)}
        usual = len(opened) == 1 or any(kinds.values())
        repeated = Counter(path.name for path in opened)
        opened.sort(key=lambda path: _is_late(path if path in kinds else path.parent))
        for path in opened:
            if path not in kinds:
                self._add(path, self._owner(path, repeated[path.name] > 1))
            elif kinds[path] or (kinds[path] is None and (usual or is_generic(path.name))):
                self._add_class(path)
            else:
                self._add(path, path.resolve().name)
                if len(opened) == 1 and self._signed(self._entries(path)):
                    self.may_be_a_class = True
        if not self._found:
            raise InputError(f"there are no submissions in {', '.join(map(str, paths))}")
        return list(self._found.values())

    def _opened(self, path: Path) -> Path:
        if not _is_zip(path) or read_name(path.name) or self._is_on_roster(stem(path.name)):
            return path
        with blame(path):
            return self.unpacker.unpack(path, limits.ZIP_BYTES)

    def _owner(self, file: Path, is_repeated: bool) -> str:
        """Return whose file this is: s001.toml is s001's, and so is s001/answers.toml."""
        own, folder = stem(file.name), file.absolute().parent.name
        if self._is_on_roster(own) or looks_like_an_id(own) or is_generic(folder):
            return own
        return folder if is_repeated or self._is_on_roster(folder) else own

    def _holds_a_class(self, folder: Path) -> bool | None:
        """Whether a folder has an entry for each student, or is one student's. None if unclear."""
        entries = [entry for entry in self._entries(folder) if not _NOT_WORK.fullmatch(entry.name)]
        own, names = folder.resolve().name, {_name_of(entry) for entry in entries}
        if read_name(own) or self._is_on_roster(own) or (own in names and not is_generic(own)):
            return len(entries) == 1 and _is_folder(entries[0]) and self._holds_a_class(entries[0])
        if self._lists_students(entries):
            return True
        whole = (e for e in entries if _is_folder(e) or e.suffix.lower() in (*SHEETS, ".zip"))
        if len({name for name in map(_name_of, whole) if not is_generic(name)}) > 1:
            return True
        inner = (e for e in entries if _is_folder(e) and (len(entries) == 1 or is_generic(e.name)))
        if any(self._holds_a_class(entry) for entry in inner if not entry.is_symlink()):
            return True
        is_signed = self._signed(entries) or (names and all(map(_is_signed, entries)))
        if is_signed and is_generic(own) and not signature(own):  # as in late/hw1_alice.toml
            return None
        if any(map(looks_like_an_id, names)):
            return True if sum(map(looks_like_an_id, names)) > 1 or is_generic(own) else None
        if looks_like_an_id(own):
            return False if len(names) == 1 or any(map(is_generic, names)) else None
        personal = [name for name in names if not is_generic(name)]
        return None if len(personal) > 1 or len(personal) == len(names) else False

    def _lists_students(self, entries: list[Path]) -> bool:
        return any(read_name(e.name) or self._is_on_roster(_name_of(e)) for e in entries)

    def _signed(self, entries: list[Path]) -> set[Path]:
        """Return the entries that are named as hw1_alice is, if there are enough for a class."""
        signed = set(filter(_is_signed, entries))
        # Two students' folders are laid out alike, but two sections hold different students.
        inside = (inner for entry in signed if _is_folder(entry) for inner in self._entries(entry))
        names = [inner.name for inner in inside if not _NOT_WORK.fullmatch(inner.name)]
        fewest = 2 if len(set(names)) < len(names) else _FEWEST_SIGNED
        if len({signature(_name_of(entry)) for entry in signed}) < fewest:
            return set()
        return {e for e in signed if not (_is_folder(e) and self._lists_students(self._entries(e)))}

    def _add_class(self, folder: Path) -> None:
        entries = sorted(self._entries(folder), key=lambda e: (_is_late(e), _is_resubmitted(e)))
        signed = self._signed(entries)
        for entry in entries:
            if not read_name(entry.name) and _NOT_WORK.fullmatch(entry.name):
                self.skipped.append(entry.name)
            elif entry not in signed and (inner := self._inner_class(entry, len(entries) == 1)):
                self._add_class(inner)
            else:
                self._add(entry, _name_of(entry))

    def _inner_class(self, entry: Path, is_alone: bool) -> Path | None:
        """Return the folder of students that an entry is, as with all/late or a kept download."""
        name = _name_of(entry)
        if read_name(entry.name) or self._is_on_roster(name):
            return None
        if _is_zip(entry):
            try:
                entry = self.unpacker.unpack(entry, limits.STUDENT_BYTES)
            except InputError:
                return None
        if not _is_folder(entry) or entry.is_symlink():
            return None
        if any(read_name(inner.name) for inner in self._entries(entry)):
            return entry
        holds = self._holds_a_class(entry) if is_alone or is_generic(name) else False
        return entry if holds or (holds is None and is_generic(name)) else None

    def _add(self, path: Path, owner: str) -> None:
        named = read_name(path.name)
        new = Submission(named.number if named else owner, named)
        new.late = bool(named and named.late) or _is_late(path.absolute().parent)
        files = self._files(path, named.file if named and named.file else path.name, new)
        if files := [file._replace(serial=named.serial if named else 0) for file in files]:
            new.sources[path.absolute().parent] = files
        key = (named.system if named else None, new.id.casefold())
        if self._found.setdefault(key, new) is not new:
            self._found[key].absorb(new)

    def _files(self, path: Path, name: str, owner: Submission) -> list[Upload]:
        """List a student's file, or the files in their folder or zip, with a zip in it unpacked."""
        files = list(self._walk(path, "")) if _is_folder(path) else [Upload(name, path)]
        for archive in [file for file in files if _is_zip(file.path)][: limits.STUDENT_ZIPS]:
            try:
                folder = self.unpacker.unpack(archive.path, limits.STUDENT_BYTES)
            except InputError as error:
                owner.notes.append(f"{archive.name}: {error}.")
            else:
                files.remove(archive)
                files += self._walk(folder, archive.name.rpartition("/")[0] + "/")
        return [file._replace(name=file.name.lstrip("/")) for file in files]

    def _walk(self, folder: Path, prefix: str) -> Iterator[Upload]:
        for entry in self._entries(folder):
            if not _is_folder(entry):
                yield Upload(prefix + entry.name, entry)
            elif not entry.is_symlink():
                yield from self._walk(entry, f"{prefix}{entry.name}/")

    def _entries(self, folder: Path) -> list[Path]:
        try:
            found = sorted(folder.iterdir())
        except OSError as error:
            raise InputError(f"{folder}: it can't be read: {error.strerror}") from None
        return [path for path in found if not (_CLUTTER.fullmatch(path.name) or self.skips(path))]

    def _is_on_roster(self, name: str) -> bool:
        return bool(self.roster and self.roster.by_id(name))


def _require_all(paths: Sequence[Path]) -> None:
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path}: there is no such file or folder")


def _name_of(entry: Path) -> str:
    return entry.name if _is_folder(entry) else stem(entry.name)


def _is_signed(entry: Path) -> bool:
    return bool(signature(_name_of(entry))) and entry.suffix.lower() not in PROGRAMS


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not _is_folder(path)


def _is_late(folder: Path) -> bool:
    return "late" in re.split(r"[\W_\d]+", folder.name.lower()) and _is_folder(folder)


def _is_resubmitted(folder: Path) -> bool:
    return bool(re.search("resub|regrade", folder.name.lower())) and _is_folder(folder)
