"""grade, as instructors run it."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.coursework.marks import ASSIGNMENT, EXAMPLES, RIGHT, WRONG, scores, write
from tests.probes.edits import MODELS
from tracer.coursework.grading import programs
from tracer.coursework.sheets.assignment import open_assignment
from tracer.probes.sandbox import Failure
from tracer.report import CANNOT_CHECK, Report, Result

VARIED = """config = "classroom"
seed = "autumn"
[variants]
src_len = [3, 5, 7, 9]
tgt_len = [3, 5, 7, 9]
d_model = [20, 32, 40, 48]
[shapes]
"decoder.layers.0.cross_attention.scores" = ""
logits = ""
[params]
total = ""
"""


@pytest.mark.parametrize(
    ("line", "score"),
    [
        ('total = "120,901,632', 5),
        ("total = “120,901,632”", 5),
        ('total = ""120901632', 5),
        ('total = "1"\ntotal = "120901632"', 1),
    ],
)
def test_one_careless_line_costs_at_most_its_answer(command, line, score):
    write("s.toml", f'[params]\n{line}\n[tokens]\nstep_3 = ["<s>", "la", "neige"]')
    found = scores(command, ASSIGNMENT, "s.toml")["s"]
    assert found["score"] == score


def test_the_sheet_is_told_from_the_files_beside_it(command):
    write("in/pyproject.toml", '[project]\nname = "hw"')
    write("in/blank.toml", ASSIGNMENT.read_text("utf-8"))
    write("in/mine.yaml", "params:\n  total: 120901632\nset:\n  batch: x")
    assert scores(command, ASSIGNMENT, "in", "--student=s")["s"]["score"] == 4
    shutil.copy(RIGHT, "in")
    assert "more than one" in scores(command, ASSIGNMENT, "in", "--student=s")["s"]["error"]


def test_a_missing_program_leaves_the_sheet_marked(command):
    write(
        "hw.toml", 'config = "tiny"\n[params]\ntotal = ""\n[code]\nname = "A"\nprobes = ["crash"]'
    )
    out = command("grade", "hw.toml", write("s.toml", "[params]\ntotal = 1"), "-o", "m.xml")[1]
    (suite,) = ElementTree.parse("m.xml").getroot()
    assert "partly marked" in out and (suite.get("failures"), suite.get("errors")) == ("1", "1")


def test_answers_that_may_be_in_a_notebook_or_a_later_photo_go_to_a_person(command):
    write("ontime/s001.ipynb", "{}")
    write("ontime/s002.toml", WRONG.read_text("utf-8"))
    write("late/s002.jpg", "photo")
    found = scores(command, ASSIGNMENT, "ontime", "late").values()
    assert [{r["status"] for r in entry["results"]} for entry in found] == [{"review"}] * 2


def test_a_submission_changes_nothing_but_its_answers(command):
    write("in/s001.toml", 'config = "tiny"\nrounding = true\n[points]\ntotal = 99\n'
          '[params]\ntotal = "121M"\nTOTAL = "120901632"\nnorms = 30720')  # fmt: skip
    write("in/s002.toml", "{params\n")
    write("in/s003/notes.pdf", "")
    write("in/s004.toml", "[Params]\nTotal = 120901632")
    found = scores(command, ASSIGNMENT, "in", RIGHT, WRONG)
    assert [(e["score"], e["max_score"]) for e in found.values()] == [
        (n, 18) for n in (0, 0, 0, 4, 18, 2)
    ]
    assert "line 1" in found["s002"]["error"] and "notes.pdf" in found["s003"]["error"]
    assert "config" in found["s001"]["notes"][0] and "params.norms" in found["s001"]["notes"][1]


def test_each_student_has_a_variant_that_never_changes(command):
    write("hw.toml", VARIED)
    Path("in").mkdir()
    for student in ("s001", "s002"):
        command("quiz", "--assignment=hw.toml", "--student", student, "--key", f"in/{student}.toml")
    first = tomllib.loads(Path("in/s001.toml").read_text("utf-8"))
    assert (first["src_len"], first["tgt_len"], first["set"]) == (9, 3, {"d_model": 32})
    shutil.copy("in/s001.toml", "in/s003.toml")
    found = scores(command, "hw.toml", "in")
    assert [entry["passed"] for entry in found.values()] == [True, True, False]
    assert found["s001"]["notes"] == [] and "also claimed by s001" in found["s003"]["flags"][0]


def test_variants_share_one_recording_without_the_cache_too(tmp_path):
    assignment = open_assignment(write(tmp_path / "hw.toml", VARIED), cache=False)
    one, other = (assignment.setting(student) for student in ("s001", "s002"))
    assert one.sizes != other.sizes and one.trees is other.trees


def test_every_variant_reaches_the_steps_that_are_asked_about(command):
    write("hw.toml", 'config = "classroom"\nvariants = true\n[step_12]\nlogits = ""')
    for number in range(12):
        write(f"in/s{number:03}.toml", '[step_12]\nlogits = "(t, vocab)"')
    found = scores(command, "hw.toml", "in").values()
    assert {entry["results"][0]["kind"] for entry in found} == {"bare_formula"}


def test_students_text_stays_text(command):
    write("in/=1+1.toml", '[params]\ntotal = "\\u001b[2J<b>&[red]"\n"\\u001b[31m" = 1')
    lone = write("s001.json", r'{"config": "classroom", "params": {"\ud800": 1}}')
    assert command("check", lone, "--format=json")[0] == 1
    status, out, _ = command("grade", ASSIGNMENT, "in", RIGHT, "-o", "m.csv", "-o", "m.xml")
    assert status == 0 and "\x1b" not in out and "most missed" in out
    rows = list(csv.DictReader(Path("m.csv").read_text("utf-8").splitlines()))
    assert [(row["student"], row["params.total"]) for row in rows] == [
        ("'=1+1", "0"),
        ("right", "4"),
    ]
    suites = ElementTree.parse("m.xml").getroot()
    assert [suite.get("failures") for suite in suites] == ["13", "0"]


def test_code_is_graded_by_probe(command):
    write("hw.toml", '[code]\nname = "Attention"\nprobes = ["crash", "score_scale"]\n'
          "[points]\ncode.score_scale = 3")  # fmt: skip
    attention = ATTENTION.format("")
    write("in/s001.py", attention)
    write("in/s002/model.py", attention.replace(" / q.shape[-1] ** 0.5", ""))
    write("in/s002/train.py", "from model import Attention")
    write("in/s003.py", "def (")
    found = scores(command, "hw.toml", "in")
    assert [(e["score"], e["max_score"]) for e in found.values()] == [(4, 4), (1, 4), (0, 4)]
    status, out, _ = command("check", "in/s002/model.py:Attention", "--arg", "d_model=12")
    assert status == 1 and "score_scale" in out and "model.py:9" in out


ATTENTION = """import json, torch
class Attention(torch.nn.Module):
    def __init__(self, d_model):
        super().__init__()
        {}
        self.qkv = torch.nn.Linear(d_model, 3 * d_model)
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
"""


def test_one_students_files_never_reach_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("hw.toml", '[code]\nname = "Attention"\nprobes = ["crash"]\nfiles = ["given.txt"]')
    write("given.txt", "ours")
    write("a/model.py", ATTENTION.format("open('settings.json', 'w').write('{')"))
    write("b/model.py", ATTENTION.format("assert json.load(open('settings.json')) == 1"))
    write("b/settings.json", "1")
    write("c/model.py", ATTENTION.format("open('input.txt').read(), open('given.txt').read()"))
    write("c/input.txt", "theirs")
    for name in ("random", "tracer", "torch"):
        write(f"{name}.py", ATTENTION.format(""))
    script = "from tracer.cli import main; main()"
    command = [sys.executable, "-P", "-c", script, "grade", "hw.toml", ".", "--format=json"]
    found = json.loads(subprocess.check_output(command))["submissions"]
    assert {entry["student"]: entry["score"] for entry in found} == dict.fromkeys(
        ["a", "b", "c", "random", "torch", "tracer"], 1
    )
    assert not Path("settings.json").exists() and not Path("a/settings.json").exists()


def test_what_we_cannot_tell_goes_to_a_person_and_a_warning_costs_nothing(command, monkeypatch):
    warned = Result("crash", "warn", "odd")
    unsure = Result("score_scale", "not_checked", "no idea", CANNOT_CHECK)
    outcomes = [Report("", (warned, unsure)), Failure("we can't call it"), Failure("bad", True)]
    monkeypatch.setattr(programs, "check_submissions", lambda *_, **__: outcomes)
    for student in "123":
        write(f"in/s00{student}.py", "")
    task = '[code]\nname = "A"\nprobes = ["crash", "score_scale"]\n'
    found = scores(command, write("hw.toml", task), "in").values()
    assert [[r["status"] for r in entry["results"]] for entry in found] == [
        ["warn", "review"], ["review", "review"], ["fail", "fail"],
    ]  # fmt: skip
    assert [entry["score"] for entry in found] == [1, 0, 0]
    assert "warnings" in command("grade", "hw.toml", "in").out
    assert (
        scores(command, write("hw.toml", task + "warnings_fail = true"), "in")["s001"]["score"] == 0
    )


def test_a_model_under_another_name_goes_to_a_person(command):
    write("in/s1.py", ATTENTION.format(""))
    write("in/s2.py", "import torch")
    write("hw.toml", '[code]\nname = "SelfAttention"\nprobes = ["crash"]')
    found = scores(command, "hw.toml", "in").values()
    assert [entry["results"][0]["status"] for entry in found] == ["review", "fail"]


def test_by_default_a_right_model_gets_full_marks_and_leaving_a_part_out_gains_nothing(command):
    writer = (MODELS / "writer.py").read_text("utf-8").replace("WriterLM", "GPT")
    write("in/s1.py", (MODELS / "nano.py").read_text("utf-8"))
    write("in/s2.py", writer)
    write("in/s3.py", writer.replace("logits[:, -1]", "logits[:, 0]"))
    write("in/s4.py", ATTENTION.format("").replace("Attention", "GPT"))
    write("hw.toml", '[code]\nname = "GPT"')
    plain, whole, buggy, part = scores(command, "hw.toml", "in").values()
    assert {entry["score"] for entry in (plain, whole, buggy)} == {plain["max_score"]}
    assert [r["name"] for r in buggy["results"] if r["status"] == "warn"] == ["code.generation"]
    assert "code.missing_norm" in [r["name"] for r in part["results"] if r["status"] == "review"]
    write("hw.toml", '[code]\nname = "GPT"\n[points]\ncode.generation = 2')
    found = scores(command, "hw.toml", "in/s1.py", "in/s2.py", "in/s3.py").values()
    assert [entry["max_score"] - entry["score"] for entry in found] == [2, 0, 2]


@pytest.mark.parametrize(("name", "status"), [("GPT", "review"), ("EncoderLayer", "pass")])
def test_an_encoder_needs_a_padding_mask_unless_it_is_a_part(command, monkeypatch, name, status):
    results = (
        Result("causal_encoder", "pass", ""),
        Result("padding_leak", "not_checked", "", points=0),
    )
    monkeypatch.setattr(programs, "check_submissions", lambda *_, **__: [Report("", results)] * 2)
    write("hw.toml", f'[code]\nname = "{name}"')
    found = scores(command, "hw.toml", write("s1.py", "1"), write("s2.py", "2"), "--review=r.csv")
    assert {r["name"]: r["status"] for r in found["s2"]["results"]}["code.padding_leak"] == status
    assert Path("r.csv").read_text("utf-8").count("s1 s2") == (status == "review")


def test_a_model_that_crashes_shows_no_encoder_and_leaves_no_blank(command):
    nano = (MODELS / "nano.py").read_text("utf-8")
    write("in/s1.py", nano)
    write("in/s2.py", nano + "\nGPT.forward = lambda self, idx: self.misspelt")
    out = command("grade", write("hw.toml", '[code]\nname = "GPT"'), "in").out
    row = next(line.split() for line in out.splitlines() if line.startswith("s2"))
    assert (row[1], row[3:]) == ("0", ["1"])
    assert "lack an encoder" not in out


def test_an_assignment_states_how_to_build_and_call_the_model(command):
    task = '[code]\nname = "Attention(d_model=12)"\nprobes = ["crash", "future_leak"]\n'
    write("in/s001/model.py", ATTENTION.format(""))
    write("in/s001/other.py", "x = 1")
    found = scores(
        command, write("hw.toml", task + 'inputs = ["2x5x12:float"]\ncausal = true'), "in"
    )
    assert [r["status"] for r in found["s001"]["results"]] == ["pass", "fail"]
    assert "code.inputs" in command("grade", write("hw.toml", task + 'inputs = ["2+?"]'), "in").err


@pytest.mark.skipif(os.name != "posix", reason="Gradescope runs Linux")
def test_the_gradescope_autograder(tmp_path):
    for folder in ("source", "submission", "bin"):
        (tmp_path / folder).mkdir()
    shutil.copy(ASSIGNMENT, tmp_path / "source")
    shutil.copy(WRONG, tmp_path / "submission")
    (tmp_path / "source/tracer.whl").touch()
    (tmp_path / "submission_metadata.json").write_text('{"users": [{"sid": "s001"}]}')

    def run(script, path):
        env = os.environ | {"AUTOGRADER": str(tmp_path), "PATH": f"{path}:{os.environ['PATH']}"}
        return subprocess.check_output([EXAMPLES / "gradescope" / script], env=env, text=True)

    # An install needs the network, so setup.sh meets a python3 that only repeats its arguments.
    (tmp_path / "bin/python3").symlink_to(shutil.which("echo"))
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/tracer").symlink_to(Path(sys.executable).with_name("tracer"))
    assert run("setup.sh", tmp_path / "bin").endswith("source/tracer.whl\n")
    run("run_autograder", Path(sys.executable).parent)
    results = json.loads((tmp_path / "results/results.json").read_text())
    assert results["score"] == sum(test["score"] for test in results["tests"]) == 2
    assert "s001" in results["output"]
    assert {"name", "score", "max_score", "output", "visibility"} <= results["tests"][0].keys()
    (tmp_path / "source/assignment.toml").write_text("broken")
    run("run_autograder", Path(sys.executable).parent)
    results = json.loads((tmp_path / "results/results.json").read_text())
    assert "not marked" in results["output"]
