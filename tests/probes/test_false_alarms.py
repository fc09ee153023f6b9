"""A right model is not failed for a size that we chose, a slip in the command, or a rare design."""

import pytest

import tracer

SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F

batch_size, seq_len = 8, 3000

class Attention(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(d, d) for _ in range(4))

    def forward(self, x, memory, masked):
        B, T, d = x.shape
        projected = self.q(x), self.k(memory), self.v(memory)
        q, k, v = (t.view(B, T, self.heads, d // self.heads).transpose(1, 2) for t in projected)
        scores = q @ k.mT / (d // self.heads) ** 0.5
        if masked:
            scores = scores.masked_fill(torch.ones(T, T).triu(1).bool(), -torch.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

class Dense(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.up, self.gate = nn.Linear(d, 4 * d), nn.Linear(d, 4 * d)
        self.down = nn.Linear(4 * d, d)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

class Layer(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.attention, self.dense = Attention(d, heads), Dense(d)
        self.norm1, self.norm2 = nn.LayerNorm(d), nn.LayerNorm(d)

    def forward(self, x, memory=None, masked=True):
        x = self.norm1(x + self.attention(x, x if memory is None else memory, masked))
        return self.norm2(x + self.dense(x))

class Net(nn.Module):
    def __init__(self, vocab_size=50, d_model=32, heads=4):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(64, d_model)
        self.layers = nn.ModuleList(Layer(d_model, heads) for _ in range(2))
        self.head = nn.Linear(d_model, vocab_size)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1)))
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

class Forecaster(nn.Module):
    def __init__(self, d_input=3, d_model=32, heads=4):
        super().__init__()
        self.embed, self.places = nn.Linear(d_input, d_model), nn.Embedding(64, d_model)
        self.first, self.second, self.cross = (Layer(d_model, heads) for _ in range(3))
        self.head = nn.Linear(d_model, 2)

    def forward(self, x):
        memory = self.first(self.embed(x) + self.places(torch.arange(x.size(1))), masked=False)
        return self.head(self.cross(self.second(memory), memory, masked=False))
"""
TRIANGLE = "torch.ones(T, T).triu(1).bool()"


@pytest.fixture
def check(tmp_path):
    def checked(name, edits=(), **stated):
        source = SOURCE
        for old, new in dict(edits).items():
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "net.py").write_text(source)
        return tracer.check(f"{tmp_path}/net.py:{name}", **stated)

    return checked


def having(status, report):
    return {result.name: result.message for result in report.results if result.status == status}


@pytest.mark.parametrize(
    "edits",
    [
        {"t.view(B, T,": "t.view(batch_size, seq_len,"},
        {"t.view(B, T,": "t.view(-1, seq_len,"},
        {
            "self.layers =": "self.table = torch.ones(6, 2200, 1); self.layers =",
            "self.tokens(ids)": "self.tokens(ids) * self.table",
        },
    ],
)
def test_a_crash_at_our_sizes_asks_for_its_own(check, edits):
    with pytest.raises(tracer.InputError, match=r"one batch size or length only.*inputs="):
        check("Net", edits)


def test_it_passes_at_the_sizes_that_are_stated(check):
    assert not having("fail", check("Net", {"t.view(B, T,": "t.view(6, 22,"}, inputs=["6x22"]))


def test_a_reshape_that_fits_no_size_is_its_crash(check):
    assert "crash" in having(
        "fail", check("Net", {"self.heads, d // self.heads)": "self.heads, d)"})
    )


@pytest.mark.parametrize(
    "name", ["Net(d_modle=8)", "Net().evl()", "Net(1, 2, 3, 4)", "nn.Lineer()"]
)
def test_a_slip_in_an_expression_is_bad_input(check, name):
    with pytest.raises(tracer.InputError, match="the expression"):
        check(name)


def test_a_slip_in_what_an_expression_calls_is_its_crash(check):
    assert "crash" in having("fail", check("Net()", {"nn.LayerNorm(d), ": "nn.LayerNrm(d), "}))


@pytest.mark.parametrize(
    ("name", "shape"), [("Net", "2x7:float"), ("Net", "2x7x32:float"), ("Forecaster", "2x7:int")]
)
def test_a_shape_that_it_does_not_take_is_bad_input(check, name, shape):
    with pytest.raises(tracer.InputError, match="Check what inputs gives it"):
        check(name, inputs=[shape])


def test_a_bilinear_feed_forward_fails_only_under_an_activations_name(check):
    report = check("Net", {"F.silu(": "("})
    assert not having("fail", report)
    assert "multiplies two projections" in having("warn", report)["missing_activation"]
    assert "missing_activation" in having("fail", check("Net", {"F.silu(": "(", "Dense": "SwiGLU"}))
    assert "missing_activation" in having(
        "fail", check("Net", {"F.silu(self.gate(x)) *": "self.gate(x) +"})
    )


@pytest.mark.parametrize(
    ("name", "edits", "design"),
    [
        ("Net", {TRIANGLE: f"{TRIANGLE} & (torch.arange(T) > 5)"}, "a prefix language model"),
        ("Net", {TRIANGLE: f"{TRIANGLE} & (torch.arange(T) >= T // 2)"}, "a prefix language model"),
        ("Forecaster", {}, "an encoder and a decoder"),
    ],
)
def test_a_design_that_looks_ahead_is_undecided_until_stated(check, name, edits, design):
    report = check(name, edits)
    assert not having("fail", report)
    assert not report.passed
    assert design in having("not_checked", report)["future_leak"]
    assert "future_leak" in having("fail", check(name, edits, causal=True))
    assert not having("fail", check(name, edits, causal=False))


@pytest.mark.parametrize(
    "edits",
    [{".triu(1)": ".triu(2)"}, {"x = layer(x)": "x = layer(x, masked=layer is self.layers[0])"}],
)
def test_a_leak_that_fits_no_design_still_fails(check, edits):
    assert "future_leak" in having("fail", check("Net", edits))


def test_a_loop_over_the_examples_shares_no_weights(check):
    whole = "self.attention(x, x if memory is None else memory, masked)"
    each = "torch.cat([self.attention(one, one, masked) for one in x.split(1)])"
    edits = {whole: each, "self.out((": "((", "self.v, self.out =": "self.v, _ ="}
    assert "shared_layers" in having("pass", check("Net", edits))


EXPERTS = """
class Dense(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.router = nn.Linear(d, 4)
        self.up = nn.Parameter(torch.randn(4, d, 72))
        self.down = nn.Parameter(torch.randn(4, 72, d))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares = self.router(rows).softmax(-1)
        chosen = F.one_hot(shares.topk(2).indices, 4).sum(1)
        places = F.one_hot(chosen.cumsum(0) * chosen, len(rows) + 1)[..., 1 : 1 + CAPACITY].to(x)
        hidden = torch.einsum("ecd,edh->ech", torch.einsum("td,tec->ecd", rows, places), self.up)
        made = torch.einsum("ech,ehd->ecd", hidden.relu(), self.down)
        return torch.einsum("tec,ecd->td", places * shares[..., None], made).view_as(x)

class Layer("""


def with_experts(capacity):
    return {"class Layer(": EXPERTS.replace("CAPACITY", capacity)}


def test_experts_that_are_weighed_by_a_product_have_their_residual(check):
    edits = with_experts("len(rows)")
    assert {"missing_residual", "batch_mixing"} <= having("pass", check("Net", edits)).keys()
    lost = check("Net", edits | {"x + self.dense(x)": "self.dense(x)"})
    assert "missing_residual" in having("fail", lost)


def test_tokens_that_compete_for_a_capacity_are_no_leak(check):
    report = check("Net", with_experts("len(rows) // 4"))
    assert not having("fail", report)
    assert any("capacity" in r.message and r.is_undecided for r in report.results)


def test_rows_that_it_sorts_are_not_taken_for_mixed_examples(check):
    rows = "self.head(x.flatten(0, 1)[(-ids).flatten().argsort()])"
    assert "batch_mixing" not in having(
        "fail", check("Net", {"return self.head(x)": f"return {rows}"})
    )


def test_a_setting_for_when_it_is_not_causal_makes_no_decoder(check):
    edits = {"self.heads = heads": "self.heads, self.pools_non_causal = heads, True"}
    assert not having("fail", check("Net", edits | {"masked=True": "masked=False"}))


def test_a_triangle_of_relative_positions_makes_no_decoder_of_one_that_is_switched_off(check):
    edits = {
        "d_model=32, heads=4):\n        super().__init__()\n        self.tokens": (
            "d_model=32, heads=4, causal=False):\n        super().__init__()\n        self.tokens"
        ),
        "scores.masked_fill(torch.ones(T, T).triu(1).bool(), -torch.inf)": (
            "scores + (torch.arange(T) > torch.arange(T)[:, None])"
        ),
    }
    assert "future_leak" not in having("fail", check("Net", edits))


def test_a_mask_is_not_misread_where_no_softmax_shows_its_meaning(check):
    edits = {
        "scores.softmax(-1)": "scores.relu()",
        "forward(self, ids):": "forward(self, ids, mask=None):",
        "x = layer(x)": "x = layer(x if mask is None else x.masked_fill(mask[..., None], 0))",
    }
    assert "padding_leak" not in having("fail", check("Net", edits))


def test_a_language_model_that_is_built_with_causal_off_is_no_decoder(check):
    edits = {
        "class Net(nn.Module):\n    def __init__(self,": (
            "class NetLM(nn.Module):\n    def __init__(self, causal=False,"
        ),
        "masked=True": "masked=False",
    }
    assert "future_leak" in having("not_checked", check("NetLM", edits))
    assert "future_leak" in having("fail", check("NetLM", edits, args={"causal": True}))


def test_an_mlp_after_the_last_layer_is_a_head_and_needs_no_residual(check):
    head = {"self.head = nn.Linear(d_model, vocab_size)": "self.head = Dense(d_model)"}
    assert not having("fail", check("Net", head))
    no_sum = {"x + self.dense(x)": "self.dense(x)"}
    assert "missing_residual" in having("fail", check("Net", head | no_sum))


@pytest.mark.parametrize(("divisor", "warns"), [("d", False), ("(2 * d)", True)])
def test_sinusoids_may_count_positions_from_1(check, divisor, warns):
    edits = {
        "self.places(torch.arange(ids.size(1)))": "waves(ids.size(1), self.tokens.embedding_dim)",
        "class Dense": f"""def waves(n, d):
    angles = torch.arange(1, n + 1)[:, None] / 10000 ** (torch.arange(0, d, 2) / {divisor})
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

class Dense""",
    }
    assert ("position_frequencies" in having("warn", check("Net", edits))) == warns
