"""Right models, written as students write them, get a tree and a whole verdict."""

from textwrap import dedent

import pytest
import torch

import tracer
from tests.calling.models import WHOLE
from tests.probes.test_false_alarms import TRIANGLE, having
from tests.probes.test_false_alarms import check as check
from tests.user_models.loading.files import written


def test_a_classifier_is_no_decoder_for_holding_a_mask_that_it_never_uses(check):
    edits = {
        "self.heads = heads": "self.heads = heads; self.tril = torch.ones(64, 64).tril()",
        "masked=True": "masked=False",
    }
    assert "future_leak" in having("fail", check("Net", edits))
    pooled = {"return self.head(x)": "return self.head(x.mean(1))[:, :3]"}
    assert check("Net", edits | pooled).passed


def test_a_call_that_its_annotations_refuse_is_not_its_crash(check):
    typed = """@jaxtyped(typechecker=beartype)
    def forward(self, ids: Int[torch.Tensor, "8 3000"]):"""
    edits = {
        "import torch\n": "import torch\nfrom beartype import beartype\nfrom jaxtyping import *\n",
        "def forward(self, ids):": typed,
    }
    with pytest.raises(tracer.InputError, match="can't work out how to call"):
        check("Net", edits)


@pytest.mark.parametrize(("name", "failed"), [("mask", []), ("padding_mask", ["padding_leak"])])
def test_a_decoder_that_makes_its_own_mask_may_ignore_a_plain_one(check, name, failed):
    edits = {"forward(self, ids)": f"forward(self, ids, {name}=None)"}
    assert [*having("fail", check("Net", edits))] == failed


GIVEN_A_MASK = {
    "forward(self, ids)": "forward(self, ids, mask)",
    "layer(x)": "layer(x, masked=mask)",
    "if masked:": "if (mask := masked) is not None:",
}


@pytest.mark.parametrize("hidden", ["mask * -1e9", "mask"])
def test_an_example_with_no_padding_leaves_its_masks_form_open(check, hidden):
    edits = GIVEN_A_MASK | {f"scores.masked_fill({TRIANGLE}, -torch.inf)": f"scores + {hidden}"}
    inputs = torch.randint(50, (2, 6)), torch.zeros(2, 1, 1, 6)
    report = check("Net", edits, inputs=inputs, causal=False)
    assert report.passed and "padding_leak" in having("pass", report)


ALONE = {
    "B, T, d = x.shape": "T, d = x.shape",
    "view(B, T, self.heads, d // self.heads).transpose(1, 2)": (
        "view(T, self.heads, d // self.heads).transpose(0, 1)"
    ),
    ".transpose(1, 2).flatten(2)": ".transpose(0, 1).flatten(1)",
    "ids.size(1)": "len(ids)",
}


@pytest.mark.parametrize("stated", [{}, {"inputs": torch.arange(4, 10)}])
def test_a_model_may_take_one_sequence_with_no_batch_axis(check, stated, tmp_path):
    assert check("Net", ALONE, **stated).passed
    trace = tracer.trace(f"{tmp_path}/net.py:Net", seq_len=6, **stated)
    assert trace.value("layers.0.attention.scores").shape == (4, 6, 6)
    with pytest.raises(tracer.InputError, match="takes one sequence"):
        tracer.trace(f"{tmp_path}/net.py:Net", batch=3, **stated)
    leak = {TRIANGLE: TRIANGLE.replace("triu(1)", "triu(2)")}
    assert [*having("fail", check("Net", ALONE | leak, **stated))] == ["future_leak"]


@pytest.mark.parametrize(
    ("training", "is_right"),
    [
        ("for x in data: Net()(x).sum().backward()", True),
        ("", False),
        ("for batch in data: Net()(batch).sum().backward()", False),
    ],
)
def test_a_model_that_mixes_a_batch_is_right_if_its_file_makes_none(tmp_path, training, is_right):
    source = """
    class Net(nn.Module):
        def __init__(self, vocab_size=50, d_model=32):
            super().__init__()
            self.tokens, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(64, d_model)
            self.layer = nn.TransformerEncoderLayer(d_model, 4, 40)
            self.head = nn.Linear(d_model, 3)

        def forward(self, ids):
            return self.head(self.layer(self.tokens(ids) + self.places.weight[: ids.size(-1)]))
    """
    report = tracer.check(f"{written(tmp_path, source + training)}:Net")
    assert bool(having("fail", report)) != is_right


def test_a_short_mask_is_no_reason_to_put_the_length_first(check):
    edits = {
        "d_model=32, heads=4):\n        super().__init__()\n        self.tokens": (
            "d_model=32, heads=4, block_size=8):\n        super().__init__()\n        self.tokens"
        ),
        "self.heads = heads": "self.heads = heads; self.later = torch.ones(8, 8).triu(1).bool()",
        TRIANGLE: "self.later[:T, :T]",
    }
    assert check("Net", edits).passed


def test_an_input_size_and_an_output_size_are_two_vocabularies(check):
    edits = {
        "vocab_size=50, d_model=32, heads=4": (
            "input_size, output_size, d_model=32, heads=4, d_ff=9, max_len=64"
        ),
        "nn.Embedding(vocab_size": "nn.Embedding(input_size",
        "d_model, vocab_size)": "d_model, output_size)",
        "masked=True": "masked=False",
    }
    assert check("Net", edits).passed


def given_a_part(folder, source):
    return f"{written(folder, WHOLE + dedent(source))}:Whole"


def test_a_slip_in_the_only_builder_is_the_models_crash(tmp_path):
    source = """
    def build(vocab_size, width):
        table = nn.Embedding(vocab_size, widht)
        return Whole(table)
    """
    assert "widht" in having("fail", tracer.check(given_a_part(tmp_path, source)))["crash"]


def test_a_model_is_built_as_the_first_turn_of_a_sweep_builds_it(tmp_path):
    source = """
    for rows, rate in [(70, 0.1), (90, 0.2)]:
        for width in 6, 8:
            table = nn.Embedding(rows, width)
            model = Whole(table)
            for batch in open("absent"):
                model(batch).sum().backward()
    """
    assert tracer.params(given_a_part(tmp_path, source)).total == 70 * 6


def test_a_head_that_forward_leaves_out_when_it_pools_is_not_applied(check):
    edits = {
        "masked=True": "masked=False",
        "return self.head(x)": "return x.mean(1) if self.layers else self.head(x)",
    }
    assert check("Net", edits).passed


@pytest.mark.parametrize(
    "builder",
    ["model = Whole(nn.Embedding(ROWS, 8))", "def make(): return Whole(nn.Embedding(ROWS, 8))"],
)
def test_a_guessed_size_is_told_and_can_be_set_though_a_builder_reads_it(tmp_path, builder):
    source = """
    words = open("absent").read()
    ROWS = len(words)
    """
    target = given_a_part(tmp_path, source + builder)
    assert any("tracer chose ROWS=53" in note for note in tracer.trace(target).notes)
    assert tracer.params(target, args={"ROWS": 70}).total == 70 * 8


def test_attention_may_end_in_two_projections(check):
    edits = {
        "self.heads = heads": "self.heads, self.again = heads, nn.Linear(d, d)",
        "return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))": (
            "return self.again(self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))"
        ),
    }
    assert check("Net", edits).passed
    no_sum = {"x + self.attention(": "self.attention("}
    assert "missing_residual" in having("fail", check("Net", edits | no_sum))


@pytest.mark.parametrize("masked", [False, True])
def test_a_convolution_may_shorten_the_source(check, masked):
    edits = {
        "nn.Linear(d_input, d_model), nn": "nn.Conv1d(d_input, d_model, 4), nn",
        "memory = self.first(self.embed(x) +": "x = self.embed(x.mT).mT; memory = self.first(x +",
        "masked=False)\n        return": f"masked={masked})\n        return",
        "self.cross(self.second(memory), memory, masked=False)": "memory",
        "self.first, self.second, self.cross = (Layer(d_model, heads) for _ in range(3))": (
            "self.first = Layer(d_model, heads)"
        ),
        "return self.head(memory)": "return self.head(memory.mean(1))",
    }
    report = check("Forecaster", edits, causal=False)
    assert [*having("fail", report)] == (["causal_encoder"] if masked else [])
    assert report.passed != masked
