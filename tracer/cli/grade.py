"""tracer grade"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tracer.cli import shared
from tracer.cli.printing import as_file, emit
from tracer.errors import InputError
from tracer.output import check_folder, check_output, extend_file, we_wrote, write_files


def grade(
    assignment: Annotated[Path, typer.Argument(help="The instructor's sheet.")],
    submissions: Annotated[
        list[Path],
        typer.Argument(help="A zip from Canvas or Moodle, or files and folders named by student."),
    ],
    roster: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Canvas's gradebook, Moodle's grading worksheet, or a CSV of ids."
        ),
    ] = None,
    review: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="List the answers to review in this CSV, and apply its decisions."
        ),
    ] = None,
    feedback: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write each student's feedback here, or in a .zip."),
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The gradebook's assignment; by default, the title."),
    ] = None,
    student: Annotated[
        str | None, typer.Option(metavar="ID", help="All the files are this one student's.")
    ] = None,
    reveal: shared.Reveal = False,
    format: Annotated[
        str | None, shared.format_option("text, json, csv, breakdown, junit or gradescope")
    ] = None,
    outputs: Annotated[
        list[Path] | None,
        shared.output_option(
            "-o",
            "--output",
            help="Also write .csv, .xml, .json or Gradescope's results.json; may be repeated.",
        ),
    ] = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Mark a class's sheets or code against an assignment."""
    from tempfile import TemporaryDirectory

    from tracer.coursework.grading.archives import Unpacker
    from tracer.coursework.grading.doubts import read_review
    from tracer.coursework.grading.gradebook import Marker
    from tracer.coursework.grading.roster import read_roster
    from tracer.coursework.grading.submissions import Finder
    from tracer.coursework.sheets.assignment import open_assignment
    from tracer.render.documents import lms
    from tracer.render.documents.grades import GRADE_FORMATS, feedback_files, render_grades

    formats = {}
    for path in outputs or ():
        usual = "gradescope" if path.name == "results.json" else None
        formats[path] = shared.choose_format(format or usual, path, GRADE_FORMATS)
    shown = "text" if outputs else shared.choose_format(format, None, GRADE_FORMATS)
    _check_options(roster, review, feedback, column, student, formats)
    students = read_roster(roster) if roster else None
    decided = read_review(review) if review else None
    marker = Marker(open_assignment(assignment, not no_cache), students, reveal)
    notes: list[str] = []
    if students and "csv" in (shown, *formats.values()):
        notes += lms.column_note(students, marker.assignment.settings["title"], column)
    with TemporaryDirectory(prefix="tracer-") as scratch:
        code = marker.assignment.code
        inputs = [assignment, roster, review, *(code.files if code else ())]
        finder = Finder(Unpacker(Path(scratch)), _of_this_run(inputs, formats, feedback), students)
        found = (
            finder.one_student(submissions, student)
            if student
            else marker.enrol(finder.a_class(submissions))
        )
        with _progress(len(found)) as done:
            book = marker.grade(found, decided.decisions if decided else {}, bool(student), done)
    if finder.skipped:
        notes.append(f"Skipped, as nobody's work: {', '.join(finder.skipped)}.")
    if finder.may_be_a_class:
        notes.append("This is taken as one student's work. If it is a class, give it as FOLDER/*.")
    book = book._replace(notes=(*book.notes, *notes, *lms.review_note(book, review)))
    files = [as_file(render_grades(book, kind, column), path) for path, kind in formats.items()]
    rendered = render_grades(book, shown, column)
    write_files([*files, *(feedback_files(book, feedback) if feedback else ())], make_folders=True)
    if review and decided and (rows := lms.review_rows(book, decided)):
        extend_file(review, rows)
    emit(rendered)


def _check_options(
    roster: Path | None,
    review: Path | None,
    feedback: Path | None,
    column: str | None,
    student: str | None,
    outputs: Iterable[Path],
) -> None:
    """Refuse now, and not after the whole class is marked."""
    if roster and student:
        raise InputError("--student names the one student, so leave out --roster")
    if column and not roster:
        raise InputError("--column names a column of the gradebook; give that with --roster")
    if review:
        if review.suffix.lower() != ".csv" or review.resolve() in map(Path.resolve, outputs):
            raise InputError("--review needs a .csv file of its own")
        if not review.exists():
            check_output(review)
    if feedback:
        (check_output if feedback.suffix.lower() == ".zip" else check_folder)(feedback)


def _of_this_run(
    inputs: Iterable[Path | None], outputs: Iterable[Path], feedback: Path | None
) -> Callable[[Path], bool]:
    """Return a test for the files of this run, which may lie among the submissions."""
    paths = [*filter(None, inputs), *(path for path in outputs if we_wrote(path))]
    if feedback and all(map(we_wrote, feedback.iterdir() if feedback.is_dir() else [feedback])):
        paths.append(feedback)
    real = {os.path.realpath(path) for path in paths}
    names = {os.path.basename(path) for path in real}  # noqa: PTH119
    return lambda path: path.name in names and os.path.realpath(path) in real


@contextmanager
def _progress(count: int) -> Iterator[Callable[[], object]]:
    """Show a progress bar on a terminal, and one line in a log."""
    from tracer.render.notation import counted

    label = f"Marking {counted(count, 'student')}"
    with typer.progressbar(length=count, label=label, show_pos=True, file=sys.stderr) as bar:
        yield lambda: bar.update(1)
