"""Whose fault a crash is, what a model is taken for, and when a check may pass."""

import ast
import re

import pytest

import tracer
from tests.calling.models import LAYER, NET, flagged, written
from tests.probes.edits import EDITS, MODELS
from tracer.errors import CannotTell
from tracer.report import CANNOT_CHECK, UNANSWERED, Report, Result

START = "        length = ids.shape[1]\n"
LEAK = ".tril()", ".tril(1)"
UNMASKED = "torch.ones(length, length).tril()", "None"


def first_doing(line):
    return START, f"        {line}\n{START}"


@pytest.mark.parametrize(
    "edits",
    [
        ("transpose(1, 2).flatten(2)", "flatten(2)"),
        ("self.norm(x)", "self.nrom(x)"),
        ("self.norm(x)", "slef.norm(x)"),
        ("return x + self.wide", "x + self.wide"),
        first_doing("raise NotImplementedError"),
        first_doing("self.cache.clear()"),
        ("super().__init__()\n        self.heads", "self.heads"),
        ("Layer(d_model, heads) for", "Layer(d_model) for"),
        ("super().__init__()\n        self.words", "return\n        self.words"),
    ],
)
def test_a_failure_on_a_call_that_must_work_is_a_crash(edits, tmp_path):
    report = tracer.check(written(tmp_path, *edits))
    assert (report.results[0].kind, report.exit_status) == ("crash", 1)


@pytest.mark.parametrize(
    ("edits", "says"),
    [
        (first_doing("assert self.training is None, 'set me up'"), "set me up"),
        (first_doing("open('absent.bin')"), "absent.bin"),
        (("self, ids)", "self, ids, mode, step)"), "'mode': 'SHAPE', 'step': 'SHAPE'"),
        (("self, ids)", "self, ids, mask)", "x, keep)", "x, mask.view(7, 7, 7))"), "'mask'"),
        (("        self.words,", "        assert d_model == 768\n        self.words,"), "args"),
    ],
)
def test_a_failure_that_may_be_ours_says_what_to_state(edits, says, tmp_path):
    with pytest.raises(CannotTell, match=re.escape(says)):
        tracer.check(written(tmp_path, *edits))


def test_an_attribute_that_a_script_sets_is_not_the_models_fault(tmp_path):
    (tmp_path / "train.py").write_text("model = load()\nmodel.cache = {}\n")
    with pytest.raises(CannotTell, match=re.escape("m = Net(...); m.cache = ...; m")):
        tracer.check(written(tmp_path, *first_doing("self.cache.clear()")))


def test_a_set_up_method_is_named_and_the_steps_then_work(tmp_path):
    more = "\n    def setup(self):\n        self.ready = True\n"
    edits = *first_doing("assert self.ready"), "(self.norm(x))\n", f"(self.norm(x))\n{more}"
    with pytest.raises(CannotTell, match=re.escape("m = Net(...); m.setup(...); m")):
        tracer.check(written(tmp_path, *edits))
    assert flagged(written(tmp_path, *edits, name="m = Net(50, 32, 4, 2); m.setup(); m")) == {}


@pytest.mark.parametrize(
    "line",
    [
        "assert ids.shape[1] == 40",
        "assert len(ids) > 1",
        "assert self.head.weight.dtype == torch.float32",
    ],
)
def test_a_precondition_is_respected_and_hides_no_leak(line, tmp_path):
    assert flagged(written(tmp_path, *first_doing(line))) == {}
    assert flagged(written(tmp_path, *first_doing(line), *LEAK)) == {"future_leak": "fail"}


@pytest.mark.parametrize(("name", "status"), [("seq_len", "warn"), ("block_size", "fail")])
def test_a_decoder_that_runs_at_one_length_is_still_probed(name, status, tmp_path):
    edits = "layers):", f"layers, {name}=40):", "(40,", f"({name},"
    edits += "self.places(torch.arange(length))", "self.places.weight"
    assert flagged(written(tmp_path, *edits)) == {"crash": status}
    assert flagged(written(tmp_path, *edits, *LEAK)) == {"crash": status, "future_leak": "fail"}
    assert not tracer.trace(written(tmp_path, *edits)).error


def test_dropping_layers_at_random_is_no_bug(tmp_path):
    edit = "x = layer(x, keep)", "x = x if self.training and random() < 0.1 else layer(x, keep)"
    target = written(tmp_path, *edit, more="from random import random")
    assert [flagged(target) for _ in range(3)] == [{}] * 3


def test_a_leak_that_may_be_meant_is_neither_passed_nor_failed(tmp_path):
    target = written(tmp_path, *UNMASKED)
    assert tracer.check(target).exit_status == 3
    assert flagged(target, causal=True) == {"future_leak": "fail"}
    assert flagged(target, causal=False) == {}


@pytest.mark.parametrize(
    ("name", "edits", "found"),
    [
        ("TinyGPT", UNMASKED, {"future_leak": "fail"}),
        ("TinyBert", UNMASKED, {}),
        ("TinyBert", LEAK, {"future_leak": "fail"}),
        ("TinyBert", (), {"causal_encoder": "fail"}),
        ("Encoder", LEAK, {"future_leak": "fail"}),
        ("Albertine", UNMASKED, {"future_leak": "not_checked"}),
    ],
)
def test_a_name_may_switch_a_check_on_but_excuses_nothing_seen(name, edits, found, tmp_path):
    assert flagged(written(tmp_path, "class Net", f"class {name}", *edits, name=name)) == found


def with_prose(source, prose):
    """Return the source with this text as every docstring, and as a comment on every line."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body[: ast.get_docstring(node) is not None] = [ast.Expr(ast.Constant(prose))]
    return "".join(f"{line}  # {prose}\n" for line in ["", *ast.unparse(tree).splitlines()])


ONE_STACK = ("stacked.py:Model", "lecture.py:Model", "encoders.py:Sentiment", "raw.py:TinyLM")
PLANTED = {edit.target: edit for edit in EDITS if edit.target in ONE_STACK and "leak" in edit.kind}
SOURCES = {
    **{t: (MODELS / t.split(":")[0]).read_text().replace(e.old, e.new) for t, e in PLANTED.items()},
    "right.py:Net": LAYER + NET,
    "unmasked.py:Net": (LAYER + NET).replace(*UNMASKED),
    "crashes.py:Net": (LAYER + NET).replace("transpose(1, 2).flatten", "flatten"),
}


@pytest.mark.parametrize("target", SOURCES)
def test_comments_and_docstrings_never_change_a_verdict(target, tmp_path):
    verdicts = []
    for prose in (
        "",
        "BERT, ALBERT: a bidirectional encoder only, masked LM with shared layers and a pad mask",
        "GPT: a causal autoregressive decoder, a language model to generate the next token; tril",
    ):
        (tmp_path / target.split(":")[0]).write_text(with_prose(SOURCES[target], prose))
        verdicts.append([(r.name, r.status) for r in tracer.check(f"{tmp_path}/{target}").results])
    assert verdicts[0] == verdicts[1] == verdicts[2]


@pytest.mark.parametrize(
    ("status", "kind", "exit_status", "score"),
    [
        ("warn", "norm_formula", 0, 2),
        ("not_checked", None, 0, 1),
        ("not_checked", CANNOT_CHECK, 3, 1),
        ("review", None, 3, 1),
        ("not_checked", UNANSWERED, 1, 1),
        ("fail", "crash", 1, 1),
    ],
)
def test_each_status_has_its_exit_status_and_its_points(status, kind, exit_status, score):
    report = Report("", (Result("one", "pass", ""), Result("other", status, "", kind)))
    assert (report.exit_status, report.passed, report.score) == (
        exit_status,
        not exit_status,
        score,
    )


@pytest.mark.parametrize(("demand", "found"), [("assert {}", {}), ("1 / ({})", {"crash": "fail"})])
def test_equal_lengths_are_a_precondition_only_if_the_model_says_so(demand, found, tmp_path):
    line = "padding = src.eq(self.pad_id)"
    demand = demand.format("src.size(1) == tgt.size(1)")
    edit = next(e for e in EDITS if e.old == line)
    results = flagged(edit._replace(new=f"{demand}; {line}").apply(tmp_path))
    assert {name: status for name, status in results.items() if status == "fail"} == found
