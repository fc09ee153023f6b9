"""Mark students' code: find each program, run it in the sandbox, and count the probes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import PurePosixPath

from msgspec.structs import replace

from tracer.coursework.grading.doubts import Doubt, MarkedWork, fingerprint, unmarked
from tracer.coursework.grading.submissions import PROGRAMS, SHEETS, Submission, Upload
from tracer.coursework.sheets.assignment import Assignment
from tracer.coursework.sheets.code_task import CodeTask
from tracer.probes.sandbox import Failure, Outcome, Program, check_submissions
from tracer.report import Result

_NOT_NEEDED = "not_needed"  # the kind of a pass for a probe that doesn't apply


def grade_programs(
    assignment: Assignment,
    code: CodeTask,
    submissions: Sequence[Submission],
    done: Callable[[], object],
) -> list[MarkedWork]:
    found = [_program(one, code, bool(assignment.questions)) for one in submissions]
    programs = [program for program in found if isinstance(program, Program)]
    for _ in range(len(found) - len(programs)):
        done()
    checked = check_submissions(
        programs,
        stated=code.stated,
        against=code.against,
        seconds=code.seconds,
        megabytes=code.megabytes,
        on_done=done,
    )
    waiting = iter(checked)
    outcomes = (next(waiting) if isinstance(one, Program) else one for one in found)
    return [_marks(assignment, code, *pair) for pair in zip(submissions, outcomes, strict=True)]


def probe_notes(code: CodeTask, parts: Sequence[MarkedWork]) -> Iterator[str]:
    """Tell the instructor where the probes may not suit the task."""
    results = [result for part in parts if not part.problem for result in part.results]
    idle = {r.name for r in results if r.points}
    idle -= {r.name for r in results if r.status != "not_checked"}
    if names := ", ".join(probe for probe in code.probes if f"code.{probe}" in idle):
        yield f"No submission can earn {names}, which apply to none: list others as code.probes."
    for probe, design in (("source_ignored", "an encoder"), ("future_leak", "a decoder")):
        ran = (r for r in results if r.name == f"code.{probe}" and r.status != "not_checked")
        lack = [result.kind == _NOT_NEEDED for result in ran]
        if any(lack) and not all(lack):
            yield (
                f"{sum(lack):,} of {len(lack):,} models lack {design} that the others have, at no "
                f'cost. To require it, give "code.{probe}" its own [points].'
            )


def _program(submission: Submission, code: CodeTask, has_sheet: bool) -> Program | Failure:
    """Choose the program from the latest attempt that has one. Earlier files stay beside it."""
    attempts = submission.attempts()
    files = {file.name: file for files in reversed(attempts) for file in files}
    programs = [file for file in files.values() if file.suffix in PROGRAMS]
    if not programs:
        others = [file for file in files.values() if not has_sheet or file.suffix not in SHEETS]
        only = f", only {', '.join(file.name for file in others[:5])}" if others else ""
        return Failure(f"there is no program (.py, .ipynb){only}", is_theirs=not others)
    tests: list[Callable[[Upload], object]] = [
        lambda file: _defines(file, code.name),
        lambda file: PurePosixPath(file.name).name.lower() == code.file.lower(),
    ]
    if code.file:
        tests.reverse()
    tests += [attempt.__contains__ for attempt in attempts]
    for test in (*tests, lambda file: file.suffix == ".py"):
        if len(programs) > 1:
            programs = list(filter(test, programs)) or programs
    if len({file.path.read_bytes() for file in programs if file.path.is_file()}) > 1:
        names = ", ".join(file.name for file in programs[:5])
        return Failure(f"there is more than one program ({names})")
    folder = PurePosixPath(programs[0].name).parent
    supplied = {str(folder / path.name): path for path in code.files}
    own = {name: file.path for name, file in files.items()}
    return Program(programs[0].name, code.name, own | supplied)


def _defines(file: Upload, target: str) -> bool:
    """Whether a file defines the class, or the first class that an expression calls."""
    called = re.search(r"(\w+)\(", target)
    name = re.escape(called[1] if called else target)
    with suppress(OSError), file.path.open(encoding="utf-8", errors="replace") as source:
        return bool(re.search(rf"\b(?:(?:class|def) {name}\b|{name} ?=)", source.read(2**26)))
    return True


def _marks(
    assignment: Assignment, code: CodeTask, submission: Submission, outcome: Outcome
) -> MarkedWork:
    def owner() -> str:
        files = chain(*submission.attempts())
        return fingerprint(submission.id, (f.path for f in files if f.suffix not in SHEETS))

    points = {f"code.{probe}": assignment.points(f"code.{probe}") for probe in code.probes}
    if isinstance(outcome, Failure):
        return unmarked("code", points, outcome.reason, "" if outcome.is_theirs else owner())
    found = {f"code.{result.name}": result for result in outcome.results}
    has_encoder = any(r.name == "causal_encoder" and r.points for r in outcome.results)
    results, doubts = [], []
    for name, worth in points.items():
        result = found.get(name) or Result(name, "not_checked", "this probe didn't run")
        applies = result.status != "not_checked" or result.points > 0
        if not (applies or assignment.requires(name)):
            result = _without_its_part(result, code.can_do_without(result.name, has_encoder))
        elif worth and result.is_undecided:
            result = replace(result, status="review")
        elif result.status in ("warn", "fail") and not worth:
            result = replace(result, status="warn")
        elif result.status == "warn" and code.warnings_fail:
            result = replace(result, status="fail")
        if result.status == "review":
            # Whether the task needs a part is decided once, for everyone who left it out.
            answer, whose = ("", owner()) if applies else (found[name].message, "")
            doubts.append(Doubt(name, answer, "", result.message, (name,), worth, whose))
        results.append(replace(result, name=name, points=worth))
    return MarkedWork(results, doubts)


def _without_its_part(result: Result, is_optional: bool) -> Result:
    """Mark a probe that doesn't apply, and that the instructor didn't ask for by name."""
    if is_optional:
        return replace(
            result, status="pass", message=f"not needed: {result.message}", kind=_NOT_NEEDED
        )
    message = f"{result.message}; a person decides whether the task needs that"
    return replace(result, status="review", message=message)
