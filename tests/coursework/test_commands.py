"""check, quiz and grade, as people run them."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.command import in_a_process
from tests.coursework.marks import EXAMPLES

HOMEWORK = EXAMPLES / "homework"
ASSIGNMENT, RIGHT = HOMEWORK / "assignment.toml", HOMEWORK / "submissions/right.toml"
WRONG = RIGHT.with_name("wrong.toml")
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


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def scores(command, *arguments):
    status, out, err = command("grade", *arguments, "--format", "json")
    assert status == 0, err
    return {entry["student"]: entry for entry in json.loads(out)["submissions"]}


def test_a_hint_comes_first_and_the_answer_only_on_request(command):
    assert command("check", RIGHT)[0] == 0
    status, out, _ = command("check", WRONG)
    assert status == 1 and "biases are forgotten" in out and "2,099,712" not in out
    assert "2,099,712" in command("check", WRONG, "--reveal")[1]


def test_a_sheet_with_no_answers_or_with_a_blank_never_passes(command):
    for body in ("", '[params]\ntotal = ""', '[params]\ntotal =\nnorms = "30,720"'):
        status, out, _ = command(
            "check", write("a.toml", f'config = "classroom"\n{body}'), "--format=json"
        )
        assert status == 1 and json.loads(out)["passed"] is False


def test_a_sheet_as_people_save_it(command):
    text = """\ufeffConfig = "models/small.toml"
        Batch_Size = 1
        src_len = 2
        tgt_len = 4
        [Shapes]
        logits = (4, 50,000)  # no quotes
        encoder = [2,
                   512]
        decoder = '4 × 512'
        [params]
        encoder.layers.0 = 3,150,336
        encoder.layers.0.self_attention = "4 \\cdot 512^2"
        [step.3]
        decoder.input = 1x3
    """
    Path("week1").mkdir()
    write("week1/models/small.toml", command("presets", "classroom")[1])
    Path("week1/a.toml").write_bytes(text.replace("\n", "\r\n").encode())
    status, out, _ = command("check", "week1/a.toml")
    assert status == 0 and "6 of 6" in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('config = "tiny"\n[params]\ntotal = “5”', "line 3"),
        ('config = "tiny"\n[params]\ntotal = 5\n"total" = 6', "given twice"),
        ('config = "tiny"\nsrc_lne = 2', "did you mean src_len?"),
        ('config = "tiny"\nseq_len = 2', "seq_len is for a model with one stack"),
        ('config = "tiny"\nversion = 2', "update tracer"),
        ('config = "a.py:Model"', "never runs"),
        ("batch = 1", "names no model"),
    ],
)
def test_a_sheet_that_cannot_be_used_says_why(command, text, cause):
    status, _, err = command("check", write("a.toml", text))
    assert status == 2 and cause in err


def test_a_repeat_never_imports_torch():
    in_a_process("check", RIGHT)
    for arguments in (("check", WRONG, "--reveal"), ("quiz", "--seed=8", "--format=toml")):
        outcome, imported = in_a_process(*arguments)
        assert outcome.out and not imported


def test_the_quiz_hints_and_keeps_the_score(command, monkeypatch):
    options = ("quiz", "--seed=4", "--topic=parameters", "--questions=4")
    command(*options, "--key=key.toml")
    key = list(tomllib.loads(Path("key.toml").read_text("utf-8"))["params"].values())
    monkeypatch.setattr("sys.stdin", io.StringIO(f"(\n{key[0]}\n7\n{key[1]}\n\nq\n"))
    status, out, _ = command(*options)
    assert status == 0 and f"Answer: {key[2]}" in out
    assert "Score: 1 of 3 right, and 1 more after a hint." in out


def test_a_seed_gives_one_sheet_with_its_key_and_handout(command):
    assert command("quiz", "--seed=3", "-o", "a.toml")[0] == 0
    command("quiz", "--seed=3", "--output=b.toml", "--key=key.toml", "--handout=h.tex")
    assert Path("b.toml").read_text("utf-8") == command("quiz", "--seed=3", "--format=toml")[1]
    assert command("check", "key.toml")[0] == 0
    assert scores(command, "b.toml", "key.toml")["key"]["score"] == 10
    assert Path("h.tex").read_text("utf-8").count(r"\vspace") == 10


@pytest.mark.parametrize("damage", ["", "\n[oops"])
def test_no_command_overwrites_a_filled_in_sheet(command, damage):
    text = RIGHT.read_text("utf-8") + damage
    write("mine.toml", text)
    for arguments in (
        ("quiz", "-o"),
        ("quiz", "--key"),
        ("check", RIGHT, "--format=json", "-o"),
        ("trace", "classroom", "--format=json", "-o"),
        ("grade", ASSIGNMENT, RIGHT, "--format=csv", "-o"),
    ):
        assert command(*arguments, "mine.toml")[0] == 2
    assert Path("mine.toml").read_text("utf-8") == text


def test_a_submission_changes_nothing_but_its_answers(command):
    write("in/s001.toml", 'config = "tiny"\nrounding = true\n[points]\ntotal = 99\n'
          '[params]\ntotal = "121M"\nTOTAL = "120901632"\nnorms = 30720')  # fmt: skip
    write("in/s002.toml", "[params\n")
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
    assert found["s001"]["notes"] == [] and "student" in found["s003"]["notes"][0]


def test_every_variant_reaches_the_steps_that_are_asked_about(command):
    write("hw.toml", 'config = "classroom"\nvariants = true\n[step_12]\nlogits = ""')
    for number in range(12):
        write(f"in/s{number:03}.toml", '[step_12]\nlogits = "(t, vocab)"')
    assert all(entry["passed"] for entry in scores(command, "hw.toml", "in").values())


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
    assert [suite.get("failures") for suite in suites] == ["14", "0"]


def test_code_is_graded_by_probe(command):
    write("hw.toml", '[code]\nname = "Attention"\nprobes = ["crash", "score_scale"]\n'
          "[points]\ncode.score_scale = 3")  # fmt: skip
    attention = """import torch
class Attention(torch.nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.qkv = torch.nn.Linear(d_model, 3 * d_model)
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
"""
    write("in/s001.py", attention)
    write("in/s002/model.py", attention.replace(" / q.shape[-1] ** 0.5", ""))
    write("in/s003.py", "def (")
    found = scores(command, "hw.toml", "in")
    assert [(e["score"], e["max_score"]) for e in found.values()] == [(4, 4), (1, 4), (0, 4)]
    status, out, _ = command("check", "in/s002/model.py:Attention", "--arg", "d_model=12")
    assert status == 1 and "score_scale" in out and "model.py:8" in out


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
    assert run("setup.sh", tmp_path / "bin").endswith("source/tracer.whl\n")
    run("run_autograder", Path(sys.executable).parent)
    results = json.loads((tmp_path / "results/results.json").read_text())
    assert results["score"] == sum(test["score"] for test in results["tests"]) == 2
    assert "s001" in results["output"]
    assert {"name", "score", "max_score", "output", "visibility"} <= results["tests"][0].keys()
