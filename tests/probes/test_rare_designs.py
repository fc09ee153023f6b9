"""Rare but right designs pass, and the bug that each one resembles still fails."""

# ruff: noqa: E501 (one edit a line)

import pytest

import tracer
from tests.probes.edits import MODELS

ATTENDS, FEEDS = "x + self.attention(self.norm1(x))", "x + self.mlp(self.norm2(x))"
EMBEDS = "self.tokens(ids) + self.places(torch.arange(ids.size(1)))"
SCALE, MERGES = "/ q.size(-1) ** 0.5", "context.transpose(1, 2).flatten(2)"
ENCODER = {"masked = True": "masked = False", "class GPT": "class Classifier"}
NO_SUM = {ATTENDS: "self.attention(self.norm1(x))"}
NO_FEED_SUM = {FEEDS: "self.mlp(self.norm2(x))"}
NO_ACTIVATION = {"F.gelu(": "("}
BAD_MERGE = {MERGES: "context.reshape(x.shape)"}


def adding(where, line):
    """Return the edit that adds a line to the `__init__` of one class."""
    last = {
        "attention": "self.out = nn.Linear(d, d)",
        "mlp": "nn.Linear(4 * d, d)",
        "block": "self.mlp = MLP(d)",
        "model": "self.norm = nn.LayerNorm(d)",
    }[where]
    return {last: f"{last}; {line}"}


JOINED = adding("block", "self.join = nn.Linear(2 * d, d)") | {
    f"x = {ATTENDS}": "x = self.norm1(self.join(torch.cat([x, self.attention(x)], -1)))",
}
JOINED_AND_ADDED = adding("attention", "self.out = nn.Linear(2 * d, d)") | {MERGES: f"torch.cat([x, {MERGES}], -1)"}  # fmt: skip
SHORTCUT = adding("block", "self.skip = nn.Linear(d, d)") | {FEEDS: "self.skip(x) + self.mlp(self.norm2(x))"}  # fmt: skip
STEM = adding("model", "self.stem = MLP(d)") | {EMBEDS: f"self.stem({EMBEDS})"}
POOLED = ENCODER | adding("model", "self.pool = Attention(d, heads, False)") | {"x.mean(1)": "self.pool(x)[:, 0]"}  # fmt: skip
ADAPTER = adding("block", "self.adapter = MLP(d)") | {"return x ": "return x + self.adapter(x) "}
DEEP_MLP = adding("mlp", "self.more = nn.Sequential(*(part for _ in 'ab' for part in (nn.Linear(4 * d, 4 * d), nn.GELU())))") | {"F.gelu(self.up(x))": "self.more(F.gelu(self.up(x)))"}  # fmt: skip
GATED_LATER = adding("mlp", "self.a, self.b = nn.Linear(4 * d, d), nn.Linear(4 * d, d); self.down = nn.Linear(d, d)") | {"F.gelu(self.up(x))": "F.silu(self.a(h := self.up(x))) * self.b(h)"}  # fmt: skip
MODULATED = adding("block", "self.shift = nn.Linear(d, d)") | {
    "self.mlp(self.norm2(x))": "self.mlp(self.norm2(x) * (1 + (c := self.shift(x[:, :1]))) + c)",
}
DIFFERENTIAL = {"weights @ v": "(weights[:, ::2] - 0.5 * weights[:, 1::2]) @ v.unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)"}  # fmt: skip
PREFIX = adding("attention", "self.prefix = nn.Parameter(torch.randn(2, 1, heads, 3, d // heads))") | {
    "        scores = q": "        k, v = (torch.cat([p.expand(len(x), -1, -1, -1), t], 2) for p, t in zip(self.prefix, (k, v)))\n        scores = q",
    ".tril()": ".tril(3)",
}  # fmt: skip
REALFORMER = ENCODER | {
    "class Attention": "EARLIER = []\n\n\nclass Attention",
    "        weights = ": "        scores = scores + EARLIER.pop() if EARLIER else scores\n        EARLIER.append(scores)\n        weights = ",
    "        for block": "        EARLIER.clear()\n        for block",
}
POOLED_KEYS = ENCODER | {"        scores = q": "        k, v = (F.avg_pool2d(t, (2, 1)) for t in (k, v))\n        scores = q"}  # fmt: skip
OVER_DEPTH = adding("block", "self.query = nn.Parameter(torch.randn(d))") | {
    f"x = {ATTENDS}": "x = [*x, self.attention(self.norm1(mixed(x, self.query)))]",
    f"x = {FEEDS}": "x = [*x, self.mlp(self.norm2(mixed(x, self.query)))]",
    EMBEDS: f"[{EMBEDS}]",
    "self.norm(x)": "self.norm(mixed(x, 1))",
    "class Block": "def mixed(outputs, query):\n    all = torch.stack(outputs)\n    return ((all * query).sum(-1, keepdim=True).softmax(0) * all).sum(0)\n\n\nclass Block",
}
LATENT = adding("attention", "self.q, self.k, self.v = nn.Linear(d, 10 * heads), nn.Linear(d, 10), nn.Linear(10, d)") | {
    "self.split(self.k(x)), self.split(self.v(x))": "(latent := self.k(x))[:, None], self.split(self.v(latent))",
    SCALE: "/ v.size(-1) ** 0.5",
}  # fmt: skip
FOURIER = ENCODER | {f"x = {FEEDS}": f"x = x + torch.fft.fft2({FEEDS}).real"}
GROWING = adding("attention", "self.past = None") | {
    "        scores = q": "        if not self.training:\n            k, v = self.past = (k, v) if self.past is None else [torch.cat(both, 2) for both in zip(self.past, (k, v))]\n        scores = q",
}  # fmt: skip
LAST_LINE = "x.mean(1))\n"
FOR_A_LOSS = adding("model", "self.scale = nn.Parameter(torch.ones(1))") | {
    LAST_LINE: f"{LAST_LINE}\n\ndef step(model, ids):\n    return model(ids).mean() * model.scale.exp()\n",
}  # fmt: skip
FOR_A_METHOD = adding("model", "self.judge = nn.Linear(d, 1)") | {
    LAST_LINE: f"{LAST_LINE}\n    def reward(self, x):\n        return self.judge(x)\n",
}  # fmt: skip
FOR_A_LAYERS_METHOD = adding("mlp", "self.judge = nn.Linear(d, 1)") | {
    "self.up(x)))\n": "self.up(x)))\n\n    def reward(self, x):\n        return self.judge(x)\n",
}  # fmt: skip
SWISH = {"class MLP": "class SwiGLU", "MLP(d)": "SwiGLU(d)", "F.gelu(self.up(x))": "self.up(x) * torch.sigmoid(self.up(x))"}  # fmt: skip
GATED_SWISH = SWISH | adding("mlp", "self.gate = nn.Linear(d, 4 * d)") | {"sigmoid(self.up(x))": "sigmoid(self.up(x)) * self.gate(x)"}  # fmt: skip
LOOPED = {"for _ in range(layers))": "for _ in range(1))", "for block in self.blocks:": "for block in (self.blocks[0] for _ in range(3)):"}  # fmt: skip
CONVOLVED = ENCODER | adding("attention", "self.mix = nn.Conv1d(d, d, 3, groups=d, padding=1)") | {"self.split(self.q(x))": "self.split(self.mix(self.q(x).mT).mT)"}  # fmt: skip
CLASS_TOKEN = ENCODER | adding("model", "self.first = nn.Parameter(torch.randn(1, 1, d))") | {
    "        for block": "        x = torch.cat([self.first.expand(len(x), 1, -1), x], 1)\n        for block",
}  # fmt: skip
FRAMES = ENCODER | {
    "vocab=60": "n_mels=7",
    "nn.Embedding(vocab, d), nn.Embedding(max_len, d)": "nn.Linear(n_mels, d), None; self.register_buffer('pe', (torch.arange(max_len * d).view(-1, d) ** 2 % 97) / 97)",
    "vocab if self.masked else 3": "3",
    EMBEDS: "self.tokens(x) + self.pe[: x.size(1)]",
    "forward(self, ids)": "forward(self, x)",
}

DESIGNS = {
    "a class token": (CLASS_TOKEN, [], {"self.places(torch": "0 * self.places(torch"}, "no_positions"),
    "frames with positions": (FRAMES, [], {"self.tokens(x) + self.pe": "self.tokens(x); x + self.pe"}, "no_positions"),
    "a set of vectors": (FRAMES | {" + self.pe[: x.size(1)]": "", "'pe'": "'grid'"}, [], NO_SUM, "missing_residual"),
    "queries that are convolved": (CONVOLVED, [], BAD_MERGE, "head_mixing"),
    "one layer in a loop": (LOOPED, ["shared_layers"], {"range(1)": "range(2)"}, "shared_layers"),
    "a scale that is fixed for its own width": ({SCALE: "/ 8", "d_model=32": "d_model=256"}, ["score_scale"], {"/ 8": "/ x.size(-1) ** 0.5"}, "score_scale"),
    "a cache that grows at every call": (GROWING, ["dropout_in_eval"], {"softmax(-1)": "softmax(-1); weights = F.dropout(weights)"}, "dropout_in_eval"),
    "a weight for a script's loss": (FOR_A_LOSS, [], {"return model(ids).mean() * model.scale.exp()": "print(model.scale)"}, "unused_parameters"),
    "a head for another method": (FOR_A_METHOD, [], {"return self.judge(x)": "nn.init.ones_(self.judge.weight); return self.judge.parameters()"}, "unused_parameters"),
    "a weight for a layer's other method": (FOR_A_LAYERS_METHOD, ["unused_parameters"], {"def reward": "def reset_parameters"}, "unused_parameters"),
    "a swish that projects twice": (SWISH, [], {"torch.sigmoid(": "("}, "missing_activation"),
    "a gated swish that projects twice": (GATED_SWISH, [], {"self.up(x) * torch": "torch"}, "missing_activation"),
    "cat and a linear layer": (JOINED, [], {"[x, self.attention(x)]": "[self.attention(x)] * 2"}, "missing_residual"),
    "cat inside the branch": (JOINED_AND_ADDED, [], {"self.attention(self.norm1(x))": "self.attention(x)"}, "missing_norm"),
    "a projected shortcut": (SHORTCUT, [], NO_SUM, "missing_residual"),
    "an MLP before the layers": (STEM, [], NO_FEED_SUM, "missing_residual"),
    "pooling by attention": (POOLED, [], NO_SUM, "missing_residual"),
    "an MLP after each layer": (ADAPTER, [], {"self.mlp(self.norm2(x))": "self.mlp(x)"}, "missing_norm"),
    "a deep feed-forward": (DEEP_MLP, [], NO_FEED_SUM, "missing_residual"),
    "a gate after a projection": (GATED_LATER, [], NO_FEED_SUM, "missing_residual"),
    "a modulated input": (MODULATED, [], {"x + self.mlp(": "self.mlp("}, "missing_residual"),
    "a scale by the log of the length": (ENCODER | {SCALE: f"{SCALE} * math.log(x.size(1))", "import torch\n": "import math, torch\n"}, ["score_scale"], {"math.log(x.size(1))": "q.size(-1) ** 0.5"}, "score_scale"),
    "a temperature": ({SCALE: f"{SCALE} / 0.7"}, ["score_scale"], {"/ 0.7": SCALE}, "score_scale"),
    "differential attention": (DIFFERENTIAL, [], {"softmax(-1)": "softmax(-2)"}, "softmax_axis"),
    "learned keys ahead of the tokens": (PREFIX, [], BAD_MERGE, "head_mixing"),
    "scores that are added across layers": (REALFORMER, [], {SCALE: ""}, "score_scale"),
    "pooled keys": (POOLED_KEYS, [], BAD_MERGE, "head_mixing"),
    "attention over the earlier sublayers": (OVER_DEPTH, [], NO_ACTIVATION, "missing_activation"),
    "keys that stay latent": (LATENT, [], BAD_MERGE, "head_mixing"),
    "a Fourier mixer": (FOURIER, [], NO_SUM, "missing_residual"),
}  # fmt: skip


def checked(folder, *edits, **stated):
    source = (MODELS / "plain.py").read_text()
    for old, new in (edit for some in edits for edit in some.items()):
        assert old in source
        source = source.replace(old, new)
    (folder / "model.py").write_text(source)
    return tracer.check(
        f"{folder}/model.py:{'GPT' if 'class GPT' in source else 'Classifier'}", **stated
    )


def flagged(folder, *edits, **stated):
    results = checked(folder, *edits, **stated).results
    return {r.name: (r.status, r.message) for r in results if r.status in ("fail", "warn")}


@pytest.mark.parametrize("name", DESIGNS)
def test_a_right_design_does_not_fail(name, tmp_path):
    design, warnings, _, _ = DESIGNS[name]
    found = flagged(tmp_path, design)
    assert {probe: status for probe, (status, _) in found.items()} == dict.fromkeys(warnings, "warn"), found  # fmt: skip


@pytest.mark.parametrize("name", DESIGNS)
def test_its_slip_fails(name, tmp_path):
    design, _, slip, probe = DESIGNS[name]
    found = flagged(tmp_path, design, slip)
    assert found.get(probe, "-")[0] == "fail", found


SLICED_EXPERTS = adding("mlp", "self.router, self.capacity_factor = nn.Linear(d, 3), 0.5") | {
    "self.up, self.down = nn.Linear(d, 4 * d), nn.Linear(4 * d, d)": "self.experts = nn.ModuleList(nn.Sequential(nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d)) for _ in range(3))",
    "return self.down(F.gelu(self.up(x)))": """rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(1)
        made = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            taken = (chosen[:, 0] == number).nonzero()[: int(self.capacity_factor * len(rows) / 3), 0]
            made[taken] = expert(rows[taken]) * shares[taken]
        return made.view_as(x)""",
}  # fmt: skip


def test_experts_may_drop_the_tokens_past_their_capacity(tmp_path):
    assert not flagged(tmp_path, SLICED_EXPERTS)
    assert flagged(tmp_path, SLICED_EXPERTS, {".tril()": ".tril(1)"})["future_leak"][0] == "fail"


def test_a_capacity_is_lifted_so_that_a_leak_among_the_experts_shows(tmp_path):
    counted = {"self.router, ": "self.n_experts = 3; self.router, "}
    assert checked(tmp_path, SLICED_EXPERTS, counted).passed
    wrong_axis = {"self.router(rows).softmax(-1)": "self.router(rows).softmax(0)"}
    assert flagged(tmp_path, SLICED_EXPERTS, counted, wrong_axis)["batch_mixing"][0] == "fail"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_hides_nothing(reentrant, tmp_path):
    edits = {
        "import torch\n": "import torch\nfrom torch.utils.checkpoint import checkpoint\n",
        "block(x)": f"checkpoint(block, x, use_reentrant={reentrant})",
    }
    assert checked(tmp_path, edits).score == checked(tmp_path).score
    assert flagged(tmp_path, edits, BAD_MERGE)["head_mixing"][0] == "fail"


BIASED = """
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self, d_model=16):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(d_model, d_model) for _ in range(3))
        self.bias = nn.Parameter(torch.zeros(64, 64))

    def forward(self, query, key, value):
        n, length, d = query.shape
        scores = self.q(query) @ self.k(key).mT / d**0.5 + self.bias[:length, :length]
        return scores.softmax(-1) @ self.v(value)
"""


@pytest.mark.parametrize(("keys", "status"), [("", "warn"), (".view(n, length, d)", "fail")])
def test_an_attention_may_serve_only_its_own_sequence(keys, status, tmp_path):
    (tmp_path / "model.py").write_text(BIASED.replace("self.k(key)", f"self.k(key){keys}"))
    report = tracer.check(f"{tmp_path}/model.py:Attention")
    assert {r.name: r.status for r in report.results}["crash"] == status


@pytest.mark.parametrize("design", [CLASS_TOKEN, FRAMES])
def test_positions_are_found_beside_a_class_token_and_on_frames(design, tmp_path):
    report = checked(tmp_path, design)
    assert report.passed and {r.name: r.status for r in report.results}["no_positions"] == "pass"
    assert flagged(tmp_path, design, BAD_MERGE)["head_mixing"][0] == "fail"


def test_a_leak_is_found_where_the_output_no_longer_shows_its_input(tmp_path):
    faded = {"x = self.norm(x)": "x = self.norm(1e-9 * x + self.norm.bias)"}
    assert "future_leak" not in flagged(tmp_path, faded)
    assert flagged(tmp_path, faded, {".tril()": ".tril(1)"})["future_leak"][0] == "fail"


def test_a_triangle_that_starts_late_is_asked_about(tmp_path):
    late = {"if self.masked:": "if True:", ".tril()": ".tril(3)", "x.mean(1))": "x)"}
    results = checked(tmp_path, FRAMES, late).results
    assert next(r for r in results if r.name == "future_leak").is_undecided


def test_a_fixed_scale_fails_at_a_width_that_is_stated(tmp_path):
    found = flagged(tmp_path, {SCALE: "/ 8"}, args={"d_model": 32, "heads": 4})
    assert found["score_scale"][0] == "fail"


FUSED = {
    "self.q, self.k, self.v = (nn.Linear(d, d) for _ in range(3))": "self.qkv = nn.Linear(d, 3 * d)",
    "self.split(self.q(x)), self.split(self.k(x)), self.split(self.v(x))": "map(self.split, self.qkv(x).chunk(3, -1))",
}  # fmt: skip


@pytest.mark.parametrize("design", [{}, FUSED])
def test_a_detach_is_named(design, tmp_path):
    found = flagged(tmp_path, design, {"scores.softmax": "scores.detach().softmax"})
    assert "a `detach()` cuts it off" in found["unused_parameters"][1]


SPEECH = """
import torch
from torch import nn
from torch.nn import functional as F

class Speaker(nn.Module):
    def __init__(self, vocab=40, n_mels=20, d=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, d), nn.Embedding(64, d)
        self.prenet, self.head = nn.Linear(n_mels, d), nn.Linear(d, n_mels)
        self.core = nn.Transformer(d, 4, 1, 1, 64, batch_first=True)

    def forward(self, src, tgt):
        text, frames = self.tokens(src), self.prenet(tgt).relu()
        STUCK
        text, frames = (x + self.places(torch.arange(x.size(1))) for x in (text, frames))
        future = self.core.generate_square_subsequent_mask(tgt.size(1))
        return self.head(self.core(text, frames, tgt_mask=future))
"""


@pytest.mark.parametrize(("side", "status"), [("frames", "warn"), ("text", "fail")])
def test_only_a_prenet_may_keep_its_dropout_on(side, status, tmp_path):
    (tmp_path / "model.py").write_text(SPEECH.replace("STUCK", f"{side} = F.dropout({side})"))
    report = tracer.check(f"{tmp_path}/model.py:Speaker")
    assert {r.name: r.status for r in report.results}["dropout_in_eval"] == status
