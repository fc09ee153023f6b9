"""A class as it arrives from Canvas and Moodle, through to the file that each imports."""

import csv
import io
import json
import re
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.coursework.marks import ASSIGNMENT, RIGHT, WRONG, scores, write
from tracer import limits

HOMEWORK = """title = "Homework 2"
config = "classroom"
seed = "spring"
[variants]
src_len = [3, 5, 7, 9, 11, 13]
tgt_len = [4, 10, 12, 14, 15]
d_model = [32, 40, 48, 80]
[shapes]
"decoder.layers.0.cross_attention.scores" = ""
encoder = ""
[masks]
"decoder.layers.0.self_attention" = ""
[params]
"encoder.layers.0.self_attention" = ""
[points]
params = 2
"""
NAMES = [
    ("Zoë", "Müller"), ("Ada", "O'Neil"), ("José", "de la Cruz"), ("Wei", "王"), ("Sam", "Lee"),
    ("Sam", "Lee"), ("Ola", "Nowak"), ("Kim", "Park"), ("Eve", "Adler"), ("Ian", "Ross"),
    ("Uma", "Rao"), ("Tom", "Berg"), ("Noa", "Levi"),
]  # fmt: skip
POINTS = [5, 5, 5, 5, 5, 3, 5, 5, 5, 5, 5, 0, None]  # the last two: a PDF, and nothing


def canvas_roster():
    rows = [
        "Student,ID,SIS User ID,SIS Login ID,Section,Homework 1 (70),Homework 2 (71),Current Score",
        ",,,,,Manual Posting,,",
        "    Points Possible,,,,,10.00,10.00,(read only)",
        *(f'"{b}, {a}",{900 + n},00{n + 10},u{n},A,7.50,,75' for n, (a, b) in enumerate(NAMES)),
        '"Student, Test",999,,4f2a,A,,,',
    ]
    return write("roster.csv", "\ufeff" + "\n".join(rows) + "\n")


def moodle_roster():
    rows = [
        'Identifier,"Full name","Email address",Status,Grade,"Maximum grade","Grade can be changed"'
        ',"Last modified (submission)","Last modified (grade)","Feedback comments"',
        *(
            f'"Participant {900 + n}","{a} {b}",u{n}@uni.example,'
            f"{'1 day late' if n == 2 else 'On time'},"
            ",10.00,"
            'Yes,"Monday, 4 May 2026, 9:05 AM",-,'
            for n, (a, b) in enumerate(NAMES)
        ),
    ]
    return write("roster.csv", "\ufeff" + "\n".join(rows) + "\n")


def work(path):
    """Answer a dealt sheet by the course's formulas, without the tracer."""
    text = Path(path).read_text("utf-8")
    sheet = tomllib.loads(text)
    s, t, d = sheet["src_len"], sheet["tgt_len"], sheet["set"]["d_model"]
    answers = [f"(8, {t}, {s})", f"{s} x {d}", "yes", f"{4 * d * d:,}"]
    left = iter(answers)
    return re.sub('= ""', lambda _: f'= "{next(left)}"', text), answers


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def handed_in(ids):
    """Return each student's files, in the forms that students use."""
    sheets, answers = zip(*(work(f"dealt/{one}.toml") for one in ids), strict=True)
    handout = Path(f"dealt/{ids[8]}.md").read_text("utf-8")
    filled = iter(answers[8])
    return [
        {"answers.toml": sheets[0]},
        {"hw2.toml": sheets[1].replace('"', "“", 1).replace('"decoder', "“decoder")},
        {"hw2.toml.txt": "Name: José de la Cruz\n" + sheets[2].replace("\n", "\r\n")},
        {"a.toml": sheets[3] + "4 matrices, each d_model x d_model\n", "notes.md": "# Thanks"},
        {"answers.toml": re.sub(r'(encoder|attention") = "(.*)"', r"\1 =\n\2", sheets[4])},
        {"answers.toml": sheets[5].replace(answers[5][3], "1,000")},
        {"answers.toml": sheets[6] + f'[shapes]\nencoder = "{answers[6][1]}"\n'},
        {"hw.txt": "".join(f"{n}) {a}\n" for n, a in enumerate(answers[7], start=1))},
        {"hw.md": re.sub(r"(?m)^\d\. .*", lambda q: f"{q[0]}\n\n**{next(filled)}**", handout)},
        {"hw.zip": zipped({"hw/mine.toml": sheets[9], "__MACOSX/hw/._mine.toml": "\0"})},
        {"answers.toml": sheets[10].replace("yes", "no"), "answers-1.toml": sheets[10]},
        {"scan.pdf": "%PDF-1.4"},
    ]


def rows_of(path):
    assert Path(path).read_bytes().startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(Path(path).read_text("utf-8-sig"))))


def deal(command, roster):
    outcome = command(
        "quiz", "--assignment", write("hw.toml", HOMEWORK), "--roster", roster, "-o", "dealt"
    )
    assert "26 files for 13 students" in outcome.out and "masks.decoder" in outcome.err


def canvas_zip(command):
    deal(command, canvas_roster())
    files, serial = {}, iter(range(5000, 6000))
    for n, theirs in enumerate(handed_in([f"00{n + 10}" for n in range(12)])):
        name = re.sub(r"\W", "", NAMES[n][1] + NAMES[n][0]).lower() + ("_LATE" if n == 2 else "")
        files |= {f"{name}_{900 + n}_{next(serial)}_{file}": text for file, text in theirs.items()}
    Path("submissions.zip").write_bytes(zipped(files))
    return files


EXPECTED = ["" if points is None else str(2 * points) for points in POINTS]


def test_a_class_from_canvas(command):
    canvas_zip(command)
    options = ("--roster", "roster.csv", "-o", "marks.csv", "-o", "marks.json")
    status, out, _ = command(
        "grade", "hw.toml", "submissions.zip", *options, "--feedback", "fb.zip"
    )
    assert status == 0 and "Nothing was handed in by: Levi, Noa" in out
    header, possible, *rows = rows_of("marks.csv")
    assert header == ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "Homework 2 (71)"]
    assert possible == ["    Points Possible", "", "", "", "", "10"]
    assert rows[0][:3] == ["Müller, Zoë", "900", "0010"]
    assert [row[-1] for row in rows] == EXPECTED
    book = json.loads(Path("marks.json").read_text("utf-8"))
    assert [e["student"] for e in book["submissions"] if e.get("late")] == ["0012"]
    assert (book["missing"], book["to_review"]) == (["0022"], 1)
    with zipfile.ZipFile("fb.zip") as archive:
        assert "5 of 5" in archive.read("müllerzoë_900_5000_feedback.txt").decode()


def test_an_unzipped_class_without_a_roster_follows_each_sheets_student(command):
    canvas_zip(command)
    with zipfile.ZipFile("submissions.zip") as archive:
        archive.extractall("unzipped")
    found = scores(command, "hw.toml", "unzipped")
    assert len(found) == 12
    assert [found[f"00{n}"]["score"] for n in (10, 11, 12, 15, 18, 20)] == [5, 5, 5, 3, 5, 5]
    # The plain list has no id, so nothing says which variant it answers.
    assert "fail" not in {result["status"] for result in found["907"]["results"]}


@pytest.mark.parametrize("layout", ["{}_assignsubmission_file/{}", "{}_assignsubmission_file_{}"])
def test_a_class_from_moodle(command, layout):
    deal(command, moodle_roster())
    theirs = handed_in([f"u{n}@uni.example" for n in range(12)])
    del theirs[10]["answers.toml"]  # Moodle keeps only the last upload
    files = {
        layout.format(f"{' '.join(NAMES[n])}_{900 + n}", file): text
        for n, own in enumerate(theirs)
        for file, text in own.items()
    }
    Path("ML101-Homework 2-77.zip").write_bytes(zipped(files))
    options = ("--roster", "roster.csv", "-o", "marks.csv", "--feedback", "feedback")
    status, out, _ = command("grade", "hw.toml", "ML101-Homework 2-77.zip", *options)
    assert status == 0 and re.findall(r"(?m)^(\S+) .* late$", out) == ["u2@uni.example"]
    header, *rows = rows_of("marks.csv")
    assert {"Identifier", "Grade", "Last modified (grade)"} <= {*header}
    assert "Feedback comments" not in header and rows[0][-1] == "-"
    assert rows[0][:2] == ["Participant 900", "Zoë Müller"]
    assert [row[header.index("Grade")] for row in rows] == EXPECTED
    assert "3 of 5" in Path("feedback/u5@uni.example.txt").read_text("utf-8")


def test_a_worksheet_in_another_language(command):
    header = "ID;Name;E-Mail-Adresse;Status;Bewertung;Bestwertung;Änderbar;Zuletzt geändert\n"
    write("r.csv", header + "Teilnehmer/in5;Zoë M;z@uni.example;Abgegeben;;9,00;Ja;-\n")
    write("in/Zoë M_5_assignsubmission_file_a.toml", RIGHT.read_text("utf-8"))
    command("grade", ASSIGNMENT, "in", "--roster", "r.csv", "-o", "m.csv")
    assert rows_of("m.csv")[1] == [
        "Teilnehmer/in5",
        "Zoë M",
        "z@uni.example",
        "Abgegeben",
        "9",
        "9,00",
        "Ja",
        "-",
    ]


def test_moodles_participants_are_matched_by_name(command):
    write("r.csv", "First name,Last name,ID number,Email address\nZoë,Li,7,z@x.example\nAl,Wu,8,\n")
    write("in/Li Zoë_55_assignsubmission_file_a.toml", RIGHT.read_text("utf-8"))
    write("in/New Comer_56_assignsubmission_file_a.toml", WRONG.read_text("utf-8"))
    out = command("grade", ASSIGNMENT, "in", "--roster", "r.csv", "-o", "m.csv").out
    assert [row[2:] for row in rows_of("m.csv")[1:]] == [["7", "z@x.example", "18"]]
    assert "56: They are not on the roster" in out
    # Moodle would give the mark beside Al's empty address to Zoë.
    write("in/Wu Al_57_assignsubmission_file_a.toml", WRONG.read_text("utf-8"))
    command("grade", ASSIGNMENT, "in", "--roster", "r.csv", "-o", "m.csv")
    assert [row[2:] for row in rows_of("m.csv")[1:]] == [["7", "18"], ["8", "2"]]


def test_two_participants_with_one_name_are_never_taken_for_one(command):
    write("r.csv", "First name,Last name,ID number\nSam,Lee,7\nSam,Lee,8\n")
    for number, sheet in ((55, RIGHT), (56, WRONG)):
        text = 'student = "7"\n' + sheet.read_text("utf-8")
        write(f"in/Sam Lee_{number}_assignsubmission_file_a.toml", text)
    found = scores(command, ASSIGNMENT, "in", "--roster=r.csv")
    assert (found["55"]["score"], found["56"]["score"]) == (18, 2)
    assert "Two students have this name" in found["55"]["flags"][1]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_sheet_and_a_roster_may_be_utf_16_but_not_the_file_that_we_add_to(command, encoding):
    Path("s1.toml").write_text(RIGHT.read_text("utf-8"), encoding, newline="\r\n")
    Path("r.csv").write_text("Name\tID\nZoë\ts1\n", encoding)
    found = scores(command, ASSIGNMENT, "s1.toml", "--roster=r.csv")["s1"]
    assert (found["name"], found["score"]) == ("Zoë", 18)
    Path("review.csv").write_text("decision,id\n", encoding)
    assert "UTF-8" in command("grade", ASSIGNMENT, "s1.toml", "--review=review.csv").err


@pytest.mark.parametrize(
    ("body", "statuses"),
    [
        ("<p>1. 4&nbsp;&times; 512<sup>2</sup></p><p>2. &lt;s&gt; la<br></p>", "pass pass"),
        ("<ol><li><p>4d<sub>model</sub><sup>2</sup></p></li><li>la</li></ol>", "pass fail"),
        ('<ol start="2"><li><b>[START]</b> la</li></ol>', "not_checked pass"),
        ("<div>[params]<br>encoder.layers.0.self_attention = 1048576</div>", "pass not_checked"),
        ("<p>1. <s>1048576</s></p><p>2. [START] la</p>", "review review"),
        ('<p>1. <img src="a.png"></p><p>2. [START] la</p>', "review review"),
    ],
)
def test_online_text(command, body, statuses):
    write("hw.toml", 'config = "classroom"\ntarget = "la neige"\n[params]\n'
          'encoder.layers.0.self_attention = ""\n[tokens]\nstep_2 = ""')  # fmt: skip
    page = "<!DOCTYPE html><html><head><meta charset='UTF-8'></head><body>{}</body></html>"
    write("in/Al Wu_5_assignsubmission_onlinetext/onlinetext.html", page.format(body))
    write("in/lizoe_6_text.html", page.format(f"<h1>Exercise 1: Zoë Li</h1><div>{body}</div>"))
    found = scores(command, "hw.toml", "in").values()
    assert [" ".join(r["status"] for r in entry["results"]) for entry in found] == [statuses] * 2


@pytest.mark.parametrize("roster", [(), ("--roster", "roster.csv")])
def test_two_who_claim_one_id_are_flagged_and_a_copy_earns_nothing_unseen(command, roster):
    deal(command, canvas_roster())
    for name in ("müllerzoë_900_1_a.toml", "oneilada_901_2_a.toml"):
        write(f"in/{name}", work("dealt/0010.toml")[0])
    owner, copier = [e for e in scores(command, "hw.toml", "in", *roster).values() if "flags" in e]
    assert "oneilada" in owner["flags"][0] and "müllerzoë" in copier["flags"][0]
    assert owner["score"] == (5 if roster else 1) and copier["score"] < 5
    assert "fail" not in {result["status"] for result in copier["results"]}


def lay_out(*paths):
    for path in paths:
        write(path, (WRONG if "ontime" in path else RIGHT).read_text("utf-8"))


SIGNED = {"hw1_al": 18, "hw1_bo": 18, "hw1_cy": 18}


@pytest.mark.parametrize(
    ("files", "arguments", "expected"),
    [
        (
            "ontime/s001.toml ontime/s002.toml late/s001.toml",
            "ontime late",
            {"s001": 18, "s002": 2},
        ),
        ("ontime/al/a.toml ontime/bo/a.toml late/al/b.toml", "late ontime", {"al": 18, "bo": 2}),
        (
            "ontime/al.toml ontime/bo.toml late/al.toml",
            "ontime/al.toml ontime/bo.toml late/al.toml",
            {"al": 18, "bo": 2},
        ),
        ("all/ontime/s001.toml all/late/s001.toml", "all", {"s001": 18}),
        ("s001/answers.toml s003/mine.toml", "s001 s003", {"s001": 18, "s003": 18}),
        ("s001/s001.toml s003/hw1.toml", "s001 s003", {"s001": 18, "s003": 18}),
        ("al/answers.toml bo/sheet2.toml", "al bo", {"al": 18, "bo": 18}),
        ("s001/answers.toml", "s001", {"s001": 18}),
        ("al/x.toml bo/x.toml", "al/x.toml bo/x.toml", {"al": 18, "bo": 18}),
        ("cs336/al.toml cs336/bo.toml.txt cs336/README.md", "cs336", {"al": 18, "bo": 18}),
        ("ml/al.txt ml/bo.txt ml/answers.txt", "ml", {"al": 18, "bo": 18, "answers": 18}),
        ("hw1/hw1_al.toml hw1/hw1_bo.toml hw1/hw1_cy.toml", "hw1", SIGNED),
        ("in/hw1_al.txt in/hw1_bo.txt in/hw1_cy.txt", "in", SIGNED),
        ("al/hw1_shapes.toml al/hw1_costs.toml al/hw1_tokens.toml", "al", {"al": 18}),
        ("hw1_al/mine.toml hw1_bo/mine.toml hw1_cy/mine.toml", "hw1_al hw1_bo hw1_cy", SIGNED),
        ("in/hw1_al/p/a.toml in/hw1_al/q/a.toml in/hw1_bo/p/a.toml in/hw1_cy/a.toml", "in", SIGNED),
        (
            "ontime/hw1_al.toml ontime/hw1_bo.toml late/hw1_al.toml",
            "ontime late",
            {"hw1_al": 18, "hw1_bo": 2},
        ),
        (
            "all/zo.toml all/bo.toml all/hw1_resubmissions/zo.toml",
            "all",
            {"zo": 18, "bo": 18},
        ),
        ("al/hw1_theory/answers.toml al/hw1_practice/answers.toml", "al", {"al": 18}),
        ("al/answers_old.toml al/answers_final_v2.toml al/hw1_al.toml", "al", {"al": 18}),
        ("in/data/answers.toml in/bo/answers.toml", "in/data in/bo", {"data": 18, "bo": 18}),
        ("hw1/hw1_theory.toml hw1/hw1_encoder.py", "hw1", {"hw1": 18}),
        (
            "all/hw1_al/theory/a.toml all/hw1_al/x/a.py all/hw1_bo/theory/a.toml all/hw1_bo/x/a.py",
            "all",
            {"hw1_al": 18, "hw1_bo": 18},
        ),
        ("hw1_al/mine.toml hw1_bo/mine.toml", "hw1_al hw1_bo", {"hw1_al": 18, "hw1_bo": 18}),
        ("hw1_mon/al.toml hw1_tue/bo.toml", "hw1_mon hw1_tue", {"al": 18, "bo": 18}),
        ("week1/s001.toml", "week1", {"s001": 18}),
        (
            "in/LATE_anon_aB3x9_77_hw.toml in/anon_Zz001_78_hw.toml",
            "in",
            {"anon_aB3x9": 18, "anon_Zz001": 18},
        ),
    ],
)
def test_folders_as_instructors_keep_them(command, files, arguments, expected):
    lay_out(*files.split())
    found = scores(command, ASSIGNMENT, *arguments.split())
    assert {student: entry["score"] for student, entry in found.items()} == expected


def test_a_folder_that_may_be_a_class_says_how_to_give_it(command):
    files = [f"cs336/{name}.toml" for name in SIGNED]
    lay_out(*files)
    assert "FOLDER/*" in command("grade", ASSIGNMENT, "cs336").out
    assert scores(command, ASSIGNMENT, *files).keys() == SIGNED.keys()


def test_a_zip_stays_within_its_folder_and_its_limits(command, monkeypatch, tmp_path):
    sheet = RIGHT.read_text("utf-8")
    files = {"../../s001.toml": sheet, f"{tmp_path}/s002.toml": sheet, "s003.zip": "no zip"}
    Path("a.zip").write_bytes(zipped(files | {"s004.zip": zipped({"big.txt": "0" * 9000})}))
    monkeypatch.setattr(limits, "STUDENT_BYTES", 8000)
    found = scores(command, ASSIGNMENT, "a.zip")
    assert found["s001"]["score"] == 18 and not Path("s002.toml").exists()
    assert "unzipped" in found["s003"]["notes"][0] and "limit" in found["s004"]["notes"][0]
    monkeypatch.setattr(limits, "ZIP_BYTES", 100)
    assert "limit" in command("grade", ASSIGNMENT, "a.zip").err
    assert command("grade", ASSIGNMENT, write("b.zip", "PK")).status == 2


def decide(decisions, delimiter=","):
    """Fill in the review file as a spreadsheet would, which also rewrites what looks numeric."""
    header, *rows = rows_of("review.csv")
    for row in rows:
        row[0], row[2] = decisions.get(row[2] or row[1], ""), "#VALUE!"
    with Path("review.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *reversed(rows)])


@pytest.mark.parametrize("delimiter", ",;")
def test_each_distinct_answer_is_decided_once(command, delimiter):
    for student, total in enumerate(["all of them", "All  of them.", "=cmd|x", "lots"]):
        write(f"in/s00{student}.toml", f'[params]\ntotal = "{total}"')
    write("in/s009.pdf", "%PDF")
    run = (ASSIGNMENT, "in", "--review", "review.csv")
    assert "5 students are not final, with 4 answers" in command("grade", *run, columns=200).out
    rows = rows_of("review.csv")[1:]
    assert [(row[2], row[6]) for row in rows[:3]] == [
        ("", "s009"),
        ("all of them", "s000 s001"),
        ("'=cmd|x", "s002"),
    ]
    decide({"all of them": "Right", "'=cmd|x": "wrong", "lots": "1,5", "sheet": "9"}, delimiter)
    decided = Path("review.csv").read_bytes()
    write("in/s005.toml", '[params]\ntotal = "new"')
    found = scores(command, *run)
    assert [entry["score"] for entry in found.values()] == [4, 4, 0, 1.5, 0, 9]
    added = Path("review.csv").read_bytes().removeprefix(decided).decode()
    assert added.startswith(f"{delimiter}params.total{delimiter}new") and added.count("\n") == 1


@pytest.mark.parametrize(("decision", "cause"), [("maybe", "right, wrong"), ("5", "worth 4")])
def test_a_decision_that_cannot_be_used_says_why(command, decision, cause):
    run = ("grade", ASSIGNMENT, write("s.toml", "[params]\ntotal = lots"), "--review", "review.csv")
    command(*run)
    decide({"lots": decision})
    assert cause in command(*run).err


def test_a_formula_is_not_enough_with_variants(command):
    write("hw.toml", HOMEWORK)
    for student in ("s001", "s002", "s003"):
        write(f"in/{student}.txt", "1. (h, tgt_len, src_len)\n2. (S, d)\n3. yes\n4. 4*d_model^2")
    found = scores(command, "hw.toml", "in", "--review", "review.csv")
    assert [entry["score"] for entry in found.values()] == [1, 1, 1]
    assert [row[6] for row in rows_of("review.csv")[1:]] == ["s001 s002 s003"] * 3
    handout = command("quiz", "--assignment=hw.toml", "--student=s001", "--format=markdown").out
    assert "answer with numbers" in handout and "Student: s001" in handout


def test_the_instructor_hears_of_variants_that_change_nothing(command):
    write("hw.toml", 'config = "classroom"\nvariants = true\n[params]\ntotal = ""')
    assert (
        "change no answer"
        in command("quiz", "--assignment=hw.toml", "--student=a", "-o", "a.toml").err
    )
    write("hw.toml", HOMEWORK.replace("[shapes]", "vocab = [100, 200]\n[shapes]"))
    assert "Varying vocab changes no answer" in command("grade", "hw.toml", "a.toml").out
