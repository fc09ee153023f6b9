"""A class's marks: for the terminal, a spreadsheet, a CI server and Gradescope."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median

from tracer.coursework.grading.gradebook import Grade, Gradebook
from tracer.errors import InputError
from tracer.options import option
from tracer.output import OutputFile
from tracer.render.documents import lms, tables
from tracer.render.documents.tables import Table
from tracer.render.notation import counted
from tracer.render.rendered import Json, Rendered, if_any, to_json
from tracer.render.report import plain_points, report_json, report_lines, summary
from tracer.render.text.screen import Line, plain_text, safe, wrap
from tracer.report import UNANSWERED, UNMARKED, Result

GRADE_FORMATS = ("text", "json", "csv", "breakdown", "junit", "gradescope")
_TOP = 5


def render_grades(book: Gradebook, format: str, column: str | None = None) -> Rendered:
    """Write the marks. With a roster, `csv` is its gradebook, and `column` the assignment's."""
    if format == "text":
        return partial(_lines, book)
    if format == "csv" and book.roster:
        return lms.gradebook_csv(book, book.roster, column)
    if format in ("csv", "breakdown"):
        return lms.for_excel(tables.spreadsheet(_breakdown(book)))
    if format == "junit":
        return _junit(book)
    return to_json(_gradescope(book) if format == "gradescope" else _json(book))


def feedback_files(book: Gradebook, place: Path) -> list[OutputFile]:
    """Return each student's feedback as a file in a folder, or all of them as one zip."""
    texts = [(grade, _feedback_text(book, grade)) for grade in book.grades if not grade.is_missing]
    if place.suffix.lower() == ".zip":
        return [OutputFile(place, lms.feedback_zip(texts))]
    named = zip(lms.file_names(grade.student for grade, _ in texts), texts, strict=True)
    return [OutputFile(place / f"{name}.txt", text) for name, (_, text) in named]


def _feedback_text(book: Gradebook, grade: Grade) -> str:
    """Return what one student is told. It names no other student, and so has no flags."""
    title = f"{book.title}: {grade.name}" if grade.name else book.title
    return plain_text([*wrap(title, 80), *report_lines(grade.report, 80)])


def _lines(book: Gradebook, width: int) -> Iterator[Line]:
    yield from tables.terminal(_class_table(book), width)
    present = [grade for grade in book.grades if not grade.is_missing]
    if len(book.grades) == 1:  # one student's marks are worth seeing in full
        yield []
        yield from report_lines(book.grades[0].report, width)
    remarks = [(g, text, "red") for g in present for text in g.problems]
    remarks += [(g, text, "yellow") for g in present for text in g.identity.flags]
    if len(book.grades) > 1:
        remarks += [(g, text, "dim") for g in present for text in _first(g.report.notes)]
    if remarks:
        yield []
    for grade, text, style in remarks:
        yield from wrap(f"{grade.student}: {text}", width, style, rest="  ")
    for header, ranking in (
        (("most missed", "students"), book.most_missed()[:_TOP]),
        (("commonest slips", "times"), book.commonest_slips()[:_TOP]),
        (("warnings, which cost nothing", "students"), book.warnings()),
    ):
        if ranking and len(book.grades) > 1:
            yield []
            yield from tables.terminal(Table(header, [(n, f"{c:,}") for n, c in ranking]), width)
    yield []
    if scores := [grade.report.score for grade in present]:
        average = f"mean {mean(scores):,.1f}, median {median(scores):,.1f}"
        yield from wrap(f"{counted(len(scores), 'submission')}: {average}.", width, "bold")
    absent = "; ".join(grade.name or grade.student for grade in book.grades if grade.is_missing)
    for note in (absent and f"Nothing was handed in by: {absent}.", *book.notes):
        yield from wrap(note, width, "yellow", rest="  ")


def _first(notes: Sequence[str]) -> Sequence[str]:
    """Shorten one student's notes, so that a garbled file doesn't bury the class's marks."""
    if len(notes) <= 3:
        return notes
    return (*notes[:2], f"Their feedback has {len(notes) - 2} more notes.")


def _class_table(book: Gradebook) -> Table:
    has_names = any(grade.name for grade in book.grades)

    def row(grade: Grade) -> Sequence[str]:
        results = grade.report.results
        wrong = sum(result.status == "fail" and result.kind != UNMARKED for result in results)
        counts = (wrong, sum(result.kind == UNANSWERED for result in results), len(grade.doubts))
        who = (grade.student, grade.name) if has_names else (grade.student,)
        return *who, *_scores(grade), *(str(n) if n else "" for n in counts), _state(grade)

    who = ("student", "name") if has_names else ("student",)
    header = (*who, "score", "out of", "wrong", "blank", "review", "")
    return Table(header, [row(grade) for grade in book.grades], len(who), book.title)


def _state(grade: Grade) -> str:
    if grade.is_missing:
        return "missing"
    states = ["late"] if grade.submission.late else []
    if grade.problems:
        partly = any(result.kind != UNMARKED for result in grade.report.results)
        states.append("partly marked" if partly else "not marked")
    return ", ".join(states)


def _scores(grade: Grade) -> tuple[str, str]:
    return str(plain_points(grade.report.score)), str(plain_points(grade.report.max_score))


def _breakdown(book: Gradebook) -> Iterator[Sequence[str]]:
    names = [result.name for result in book.grades[0].report.results]
    yield "student", "score", "max_score", *names, "error", "name", "late", "to_review", "flags"
    for grade in book.grades:
        yield (
            grade.student,
            *_scores(grade),
            *(str(plain_points(result.earned)) for result in grade.report.results),
            "; ".join(grade.problems),
            grade.name,
            "late" if grade.submission.late else "",
            str(len(grade.doubts)),
            " ".join(grade.identity.flags),
        )


def _json(book: Gradebook) -> Json:
    def entry(grade: Grade) -> Json:
        student, named = grade.submission.student, grade.submission.named
        ids = student.aliases if student else [named.number] if named else []
        extras = if_any(
            name=safe(grade.name),
            ids=[safe(text) for text in ids],
            late=grade.submission.late,
            missing=grade.is_missing,
            flags=[safe(flag) for flag in grade.identity.flags],
            error=safe("; ".join(grade.problems)),
        )
        return {"student": safe(grade.student), **report_json(grade.report), **extras}

    return {
        "title": safe(book.title),
        "submissions": [entry(grade) for grade in book.grades],
        "missing": [safe(grade.student) for grade in book.grades if grade.is_missing],
        "to_review": len(book.to_review()),
        "most_missed": dict(book.most_missed()),
        "commonest_slips": dict(book.commonest_slips()),
        "warnings": dict(book.warnings()),
        "notes": book.notes,
    }


def _feedback(result: Result) -> str:
    return "\n".join(
        safe(text) for text in (result.message, result.location, *result.details) if text
    )


def _gradescope(book: Gradebook) -> Json:
    if len(book.grades) != 1:
        raise InputError(
            f"Gradescope's results are for one student, and here are {len(book.grades):,}; "
            f"give one submission, or add {option('student', 'ID')} if all are one student's"
        )
    grade, report = book.grades[0], book.grades[0].report
    tests = [
        {
            "name": safe(result.name) + (" (to review)" if result.status == "review" else ""),
            "score": plain_points(result.earned),
            "max_score": plain_points(result.points),
            "status": "passed" if result.status in ("pass", "warn") else "failed",
            "output": _feedback(result),
            "visibility": book.visibility,
        }
        for result in report.results
    ]
    score = [summary(report)] if book.visibility == "visible" else []
    output = (report.subject, *grade.problems, *grade.identity.flags, *report.notes, *score)
    return {
        "score": plain_points(report.score),
        "output": "\n".join(map(safe, output)),
        **dict.fromkeys(("output_format", "test_output_format", "test_name_format"), "text"),
        "tests": tests,
    }


def _junit(book: Gradebook) -> str:
    """Write a suite for each student. A blank is a failure here, since it earned nothing."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root = Element("testsuites", name=safe(book.title))
    for grade in book.grades:
        student, results = safe(grade.student), grade.report.results
        suite = SubElement(root, "testsuite", name=student, tests=str(len(results)))
        for result in results:
            case = SubElement(suite, "testcase", classname=student, name=safe(result.name))
            if result.status not in ("pass", "warn"):
                tag = "error" if result.kind == UNMARKED or result.is_undecided else "failure"
                about = {"message": safe(result.message), "type": result.kind or "wrong"}
                SubElement(case, tag, about).text = _feedback(result)
        for tag in ("failure", "error"):
            suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
