"""A model is never failed for a size, a set-up or a value that is not its own doing."""

import re

import pytest
import torch

import tracer
from tests.calling.models import SIZES, flagged, written
from tests.calling.test_students import ALONE
from tests.probes.test_false_alarms import check as check
from tests.probes.test_false_alarms import having
from tracer import limits
from tracer.errors import CannotTell

LEAK = ".tril()", ".tril(1)"
EMBEDDED = "self.words(ids)"
TABLES = "self.words, self.places ="


def crash_of(target, **stated):
    return having("fail", tracer.check(target, **stated))["crash"]


@pytest.mark.parametrize(
    "edits",
    [
        ("ids.shape[1]", "20"),
        ("ids.shape[1]", "STEPS"),
        ("ids.shape[1]", "settings.T"),
        ("arange(length)", "arange(length).repeat(16, 1)"),
        (EMBEDDED, f"{EMBEDDED}.view(6, 22, self.head.in_features)"),
    ],
)
def test_a_size_that_its_code_spells_out_is_found(edits, tmp_path):
    (tmp_path / "settings.py").write_text("T = 24")
    more = "import settings\nSTEPS = 21"
    assert flagged(written(tmp_path, *edits, more=more)) in ({}, {"crash": "warn"})
    assert not tracer.trace(written(tmp_path, *edits, more=more)).error
    assert flagged(written(tmp_path, *edits, *LEAK, more=more))["future_leak"] == "fail"


def test_a_width_in_place_of_a_length_is_still_a_crash(tmp_path):
    edits = "ones(length, length)", "ones(length, WIDE)"
    assert "must match" in crash_of(written(tmp_path, *edits, more="WIDE = 12"))


def test_a_large_fixed_input_is_shrunk_by_its_constants_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROBED_VALUES", 500_000)
    edits = EMBEDDED, f"{EMBEDDED}.view(BATCH_SIZE, SEQ_LEN, self.head.in_features)"
    report = tracer.check(written(tmp_path, *edits, more="BATCH_SIZE, SEQ_LEN = 16, 40"))
    assert report.passed and "SEQ_LEN=18" in report.notes[0]
    with pytest.raises(CannotTell, match=r"only at 16 × 40 positions.*limit for a check"):
        tracer.check(written(tmp_path, EMBEDDED, f"{EMBEDDED}.view(16, 40, 48)"))


@pytest.mark.parametrize(
    ("read", "script", "cure"),
    [
        ("self.gain", "m.gain = 2", "m = Net(...); m.gain = ...; m"),
        ("self.gain", "m.register_buffer('gain', g)", "m = Net(...); m.gain = ...; m"),
        ("GAIN", "net.GAIN = 2", "args={'GAIN': 'VALUE'}"),
    ],
)
def test_what_a_far_script_sets_up_is_asked_for(read, script, cure, tmp_path):
    edits = EMBEDDED, f"{EMBEDDED} * {read}"
    assert "gain" in crash_of(written(tmp_path, *edits)).lower()
    (tmp_path / "tools" / "runs").mkdir(parents=True)
    (tmp_path / "tools" / "runs" / "go.py").write_text(f"import net\n{script}\n")
    with pytest.raises(CannotTell, match=re.escape(cure)):
        tracer.check(written(tmp_path, *edits))
    steps = {"name": "m = Net(50, 32, 4, 2); m.gain = 1; m"} if read.islower() else {}
    assert flagged(written(tmp_path, *edits, **steps), args=None if steps else {"GAIN": 1}) == {}


def test_an_empty_table_is_a_missing_set_up(tmp_path):
    fill = "\n    def fill(self):\n        self.table = torch.randn(40, 32)\n"
    edits = TABLES, f"self.table = torch.empty(0); {TABLES}"
    edits += EMBEDDED, f"{EMBEDDED} + self.table[:length]", "norm(x))\n", f"norm(x))\n{fill}"
    with pytest.raises(CannotTell, match=re.escape("m.fill(...); m")):
        tracer.check(written(tmp_path, *edits))


@pytest.mark.parametrize(
    "size",
    [
        "tokenizer.vocab_size() + tokenizer.pad_id()",
        "tokenizer.vocab_size + tokenizer.token_to_id('[PAD]')",
        "tokenizer.get_piece_size()",
        "len(tokenizer.vocab)",
        "len(tokenizer.get_vocab())",
    ],
)
def test_a_tokenizer_of_any_usual_library_has_a_stand_in(size, tmp_path):
    edits = "self, vocab_size,", "self, tokenizer,", TABLES, f"vocab_size = {size}; {TABLES}"
    assert flagged(written(tmp_path, *edits)) == {}


def test_a_model_that_reads_text_is_not_asked_for_shapes(tmp_path):
    edits = "layers):", "layers, tokenizer):", TABLES, f"self.tokenizer = tokenizer; {TABLES}"
    edits += "length = ids", "ids = self.tokenizer.encode(ids); length = ids"
    with pytest.raises(CannotTell, match="It reads text"):
        tracer.check(written(tmp_path, *edits))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Net(50, 30, 4, 2)", None),
        ("Net(50, 32.0, layers=2, heads=4)", None),
        ("Net(50, 32, '4', 2)", None),
        ("Net", {"d_model": 32, "heads": 5}),
    ],
)
def test_a_wrong_size_that_was_typed_is_bad_input(name, args, tmp_path):
    with pytest.raises(CannotTell, match=r"It runs with .*heads=4.* check the sizes"):
        tracer.check(written(tmp_path, name=name), args=args)


@pytest.mark.parametrize("name", ["Net(50, 32, 4, 2, True)", "Net(50, 32, 4, 2, turned=True)"])
def test_a_switch_that_was_typed_may_show_a_real_crash(name, tmp_path):
    edits = "layers):", "layers, turned=False):", TABLES, f"self.turned = turned; {TABLES}"
    edits += "self.norm(x)", "self.norm(x.mT if self.turned else x)"
    assert crash_of(written(tmp_path, *edits, name=name))


@pytest.mark.parametrize(("when", "is_certain"), [("True", True), ("self.use_it", False)])
def test_a_crash_with_an_unknown_switch_on_and_off_is_its_own(when, is_certain, tmp_path):
    edits = "layers):", "layers, use_it):", TABLES, f"self.use_it = bool(use_it); {TABLES}"
    target = written(tmp_path, *edits, "self.norm(x)", f"self.norm(x.mT if {when} else x)")
    assert ("crash" in flagged(target)) == is_certain


@pytest.mark.parametrize("ids", [torch.full((2, 10), 900), torch.ones(2, 38).long()])
def test_sizes_that_we_make_up_fit_the_example(ids, tmp_path):
    edits = "layers):", "layers, max_len):", "(40,", "(max_len,"
    assert flagged(written(tmp_path, *edits), inputs=ids) == {}
    own = SIZES, "vocab_size=50, d_model=32, heads=4, layers=2, max_len=30"
    assert "out of range" in crash_of(written(tmp_path, *own, "(40,", "(max_len,"), inputs=ids)


@pytest.mark.parametrize(
    "edits",
    [
        {"scores = q @": "b = N = 1\n        scores = q @"},
        {"(scores.softmax(-1) @ v)": "torch.stack([s.softmax(-1) @ u for s, u in zip(scores, v)])"},
    ],
)
def test_a_name_that_may_be_a_batchs_is_not_held_against_one_sequence(check, edits, tmp_path):
    assert check("Net", ALONE | edits).passed
    assert not tracer.trace(f"{tmp_path}/net.py:Net").error


@pytest.mark.parametrize("result", ["return self.head", "self.head(self.norm(x))"])
def test_a_forward_that_returns_no_tensor_has_crashed(result, tmp_path):
    assert "not a tensor" in crash_of(written(tmp_path, "return self.head(self.norm(x))", result))


def test_a_crash_at_the_one_length_that_it_allows_is_its_own(tmp_path):
    edits = "        keep = t", "        assert length == 1\n        keep = t"
    assert ", 1) raised" in crash_of(written(tmp_path, *edits, "self.norm(x)", "self.norm(x.mT)"))
