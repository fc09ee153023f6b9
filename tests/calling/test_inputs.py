"""Inputs other than plain tokens: those that are worked out, and those that are stated."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tracer
from tests.calling.models import flagged, written
from tests.probes.edits import MODELS
from tests.user_models.loaded import load
from tracer import InputError
from tracer.user_models.calling.construct import build
from tracer.user_models.calling.shapes import StatedShape, parse_inputs

LEAK = ".tril()", ".tril(1)"
START = "        length = ids.shape[1]\n"
GIVEN_MASK = "self, ids)", "self, ids, mask=None)", "torch.ones(length, length).tril()", "mask"
TOKENS = torch.randint(4, 50, (3, 12), generator=torch.Generator().manual_seed(0))
TRIANGLE = torch.ones(12, 12, dtype=torch.bool)


def live(folder, *edits):
    return build(load(written(folder, *edits))).module


def scores(trace):
    return next(node for node in trace.tree.walk() if node.role == "scores").outputs[0].shape


@pytest.mark.parametrize(
    "edits",
    [
        ("self, ids)", "self, batch)", START, f"        ids = batch['input_ids']\n{START}"),
        ("self, ids)", "self, batch)", START, f"        ids = batch.text\n{START}"),
        ("return self.head(self.norm(x))", "return self.words(ids), self.head(self.norm(x))"),
        (
            *("self, ids)", "self, ids, positions=None)", "self.places(torch.arange(length))"),
            "(0 if positions is None else self.places(positions.view(length)))",
        ),
        ("self, ids)", "self, *args)", START, f"        (ids,) = args\n{START}"),
        (
            "self, ids)",
            "self, ids, pos)",
            "self.places(torch.arange(length))",
            "pos * self.places.weight[0]",
        ),
        ("self, ids)", "self, ids, position_ids)", "torch.arange(length)", "position_ids"),
        (
            *("self, ids)", "self, ids, labels)", "return self.head(self.norm(x))"),
            "return nn.functional.cross_entropy(self.head(self.norm(x)).mT, labels)",
        ),
        (
            *("self, ids)", "self, ids, lengths=None)", START),
            f"        assert lengths is not None or not self.training\n{START}",
        ),
        ("nn.Embedding(vocab_size, d_model)", "nn.Linear(7, d_model)", "vocab_size", "n_classes"),
    ],
)
def test_other_signatures_are_called_and_probed(edits, tmp_path):
    assert not tracer.trace(written(tmp_path, *edits)).error
    assert flagged(written(tmp_path, *edits)) == {}
    assert flagged(written(tmp_path, *edits, *LEAK))["future_leak"] == "fail"


@pytest.mark.parametrize("size", ["image_size=24", "unused=0"])
def test_an_image_model_is_fed_images(size, tmp_path):
    more = f"""
    class Eye(nn.Module):
        def __init__(self, d_model, heads, {size}):
            super().__init__()
            self.cut, self.pos = nn.Conv2d(1, d_model, 4, 4), nn.Parameter(torch.randn(36, d_model))
            self.layer, self.norm = Layer(d_model, heads), nn.LayerNorm(d_model)

        def forward(self, x):
            return self.norm(self.layer(self.cut(x).flatten(2).mT + self.pos)).mean(1)
    """
    target = written(tmp_path, more=more, name="Eye")
    assert scores(tracer.trace(target, batch=2)) == (2, 4, 36, 36)
    assert scores(tracer.trace(target, inputs="7x1x24x24")) == (7, 4, 36, 36)
    assert flagged(target) == {}


@pytest.mark.parametrize(
    "inputs",
    [
        (TOKENS, "fast", torch.zeros(3, 12, 48)),
        {"ids": TOKENS, "mode": "fast", "shift": torch.zeros(3, 12, 48)},
        {"ids": "3x12", "mode": "fast", "shift": (3, 12, 48)},
        ["3x12", "mode=fast", "shift=3x12x48:float"],
    ],
)
def test_stated_inputs_give_the_call_and_its_sizes(inputs, tmp_path):
    edits = "self, ids)", "self, ids, mode, shift)", "self.words(ids)", "self.words(ids) + shift"
    edits += START, f"        assert mode == 'fast'\n{START}"
    model = live(tmp_path, *edits)
    trace = tracer.trace(model, inputs=inputs)
    assert scores(trace) == (3, 4, 12, 12)
    assert [str(axis) for axis in trace.tree.outputs[0].axes] == ["batch", "seq_len", "vocab"]
    assert scores(tracer.trace(model, inputs=inputs, batch=2, seq_len=20)) == (2, 4, 20, 20)
    assert flagged(model, inputs=inputs) == {}
    assert flagged(live(tmp_path, *edits, *LEAK), inputs=inputs) == {"future_leak": "fail"}


@pytest.mark.parametrize(
    ("mask", "leaks"),
    [
        (TRIANGLE.tril(), False),
        (TRIANGLE.tril().float()[None, None], False),
        (TRIANGLE.tril().expand(3, 1, 12, 12).int(), False),
        (TRIANGLE.tril().triu(-3), False),
        (TRIANGLE.triu(), True),
        (TRIANGLE.triu(1), True),
        (TRIANGLE.tril(1), True),
    ],
)
def test_a_stated_mask_is_used_as_it_is(mask, leaks, tmp_path):
    found = flagged(live(tmp_path, *GIVEN_MASK), inputs=(TOKENS, mask), causal=True)
    assert found.get("future_leak") == "fail" if leaks else found == {}


def test_a_mask_that_the_example_leaves_out_is_not_made_for_it(tmp_path):
    model = live(tmp_path, *GIVEN_MASK)
    assert flagged(model, inputs=TOKENS, causal=True) == {"future_leak": "fail"}
    assert flagged(model, inputs="3x12", causal=True) == {}  # a shape says nothing of masks


@pytest.mark.parametrize(("right", "found"), [(True, None), (False, "fail")])
def test_a_stated_padding_mask_keeps_its_polarity(right, found, tmp_path):
    tokens = TOKENS.clone()
    tokens[1, 8:] = tokens[2, 5:] = 0
    mask = ((tokens != 0) == right)[:, None, None]
    model = live(tmp_path, *GIVEN_MASK)
    assert flagged(model, inputs=(tokens, mask), causal=False).get("padding_leak") == found


@pytest.mark.parametrize("pack", [dict, SimpleNamespace])
def test_tensors_inside_a_batch_are_found(pack, tmp_path):
    read = "batch['text']" if pack is dict else "batch.text"
    model = live(tmp_path, "self, ids)", "self, batch)", START, f"        ids = {read}\n{START}")
    assert scores(tracer.trace(model, inputs=[pack(text=TOKENS)])) == (3, 4, 12, 12)
    assert flagged(model, inputs=[pack(text=TOKENS)]) == {}


HALVES = """
class Half(nn.Module):
    def __init__(self, vocab_size, d_model, decodes):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(40, d_model)
        kind = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
        self.layer = kind(d_model, 4, 70, batch_first=True)

    def embed(self, x):
        return self.words(x) + self.places.weight[: x.shape[1]]

class Reader(Half):
    def forward(self, x):
        return self.layer(self.embed(x))

class Writer(Half):
    def forward(self, x, memory, mask):
        return self.layer(self.embed(x), memory, mask) @ self.words.weight.T / 50

class Pair(nn.Module):
    def __init__(self, vocab_size, d_model):
        super().__init__()
        self.encoder, self.decoder = Reader(vocab_size, d_model, 0), Writer(vocab_size, d_model, 1)
"""


def test_a_model_with_no_forward_is_called_through_its_halves(tmp_path):
    assert flagged(written(tmp_path, more=HALVES, name="Pair")) == {}
    leaking = written(tmp_path, more=HALVES.replace("memory, mask) @", "memory) @"), name="Pair")
    assert flagged(leaking) == {"future_leak": "fail"}


@pytest.mark.parametrize("default", ["", "=None"])
def test_a_decoders_padding_mask_may_cover_the_source(default, tmp_path):
    more = f"""{HALVES}
    def forward(self, inp, tar, enc_padding_mask, look_ahead_mask, dec_padding_mask{default}):
        memory = self.encoder.layer(self.encoder.embed(inp), None, enc_padding_mask)
        x = self.decoder.embed(tar)
        x = self.decoder.layer(x, memory, look_ahead_mask, None, None, dec_padding_mask)
        return x @ self.decoder.words.weight.T / 50
"""
    assert flagged(written(tmp_path, more=more, name="Pair")) == {}


def test_a_target_of_features_is_not_taken_for_labels(tmp_path):
    more = """
    class Series(nn.Module):
        def __init__(self, d_model):
            super().__init__()
            self.lift, self.places = nn.Linear(2, d_model), nn.Parameter(torch.randn(40, d_model))
            self.core = nn.Transformer(d_model, 4, 1, 1, 70, batch_first=True)

        def forward(self, source, target):
            a, b = (self.lift(x) + self.places[: x.shape[1]] for x in (source, target))
            return self.core(a, b, tgt_mask=self.core.generate_square_subsequent_mask(b.shape[1]))
    """
    assert flagged(written(tmp_path, more=more, name="Series")) == {}


def test_a_mask_may_have_its_batch_axis_last(tmp_path):
    more = f"""{HALVES}
    def forward(self, src, tgt, src_mask=None):
        if src_mask is not None:
            assert src_mask.shape[1:] == src.T.shape and len(src_mask) in (1, tgt.shape[1])
            src_mask = src_mask[0].T
        memory = self.encoder.layer(self.encoder.embed(src), None, src_mask)
        ahead = torch.ones(tgt.shape[1], tgt.shape[1]).triu(1).bool()
        x = self.decoder.layer(self.decoder.embed(tgt), memory, ahead, None, None, src_mask)
        return x @ self.decoder.words.weight.T / 50
"""
    assert flagged(written(tmp_path, more=more, name="Pair")) == {}


def test_two_stated_inputs_of_one_shape_are_still_two():
    report = tracer.check(f"{MODELS}/wrapper.py:Translator", inputs=["src=2x6", "tgt=2x6"])
    assert "source_ignored" in {result.name for result in report.results if result.status == "pass"}


def test_the_users_own_call_that_fails_is_their_crash(tmp_path):
    first = tracer.check(live(tmp_path), inputs=torch.ones(2, 41).long()).results[0]
    assert first.kind == "crash"
    assert "ids (2, 41)" in first.message


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        (["idz=2x7"], "did you mean ids"),
        (["2x7", "2x7"], "takes only ids"),
        (["2x7", "ids=2x7"], "both by its place and by its name"),
        (["ids=2x7", "ids=2x8"], "twice"),
        (["2x0"], "from 1 to"),
        (["99999x99999"], "from 1 to"),
        (["2x7:complex"], "must end in"),
        (["2 by 7"], "neither a shape"),
        (["7"], "gives no tensor"),
    ],
)
def test_inputs_that_cannot_be_used_say_why(inputs, says, tmp_path):
    with pytest.raises(InputError, match=says):
        tracer.trace(written(tmp_path), inputs=inputs)


@pytest.mark.parametrize("text", ["2x7", "2×7", "2,7", "(2, 7)", "[2,7]", " 2 X 7 "])
def test_a_shape_is_read_as_people_write_it(text):
    assert parse_inputs([text, f"a={text}:torch.int64"]) == [
        ("", StatedShape((2, 7))),
        ("a", StatedShape((2, 7), "int")),
    ]


@given(st.text("0123456789x×,()[]=: aint-.'\0"))
def test_any_text_is_read_or_refused(text):
    with suppress(InputError):
        assert len(parse_inputs([text])) == 1


SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
WHISPER = {"decoder_attention_heads": 4, "decoder_layers": 2, "max_source_positions": 15}
WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1)
WHISPER |= {"vocab_size": 60, "num_mel_bins": 10, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40}


@pytest.mark.parametrize(
    ("family", "sizes", "inputs", "positions"),
    [
        ("ViTForImageClassification", {"image_size": 24, "patch_size": 8}, ["2x3x24x24"], 10),
        ("WhisperForConditionalGeneration", WHISPER, ["2x10x30", "decoder_input_ids=2x6"], 15),
    ],
)
def test_live_models_from_transformers(family, sizes, inputs, positions):
    model_class = getattr(pytest.importorskip("transformers"), family)
    model = model_class(model_class.config_class(**SMALL, **sizes))
    for trace in (tracer.trace(model, batch=2), tracer.trace(model, inputs=inputs)):
        assert scores(trace) == (2, 4, positions, positions)
        assert trace.params.total == model.num_parameters()
    assert flagged(model) == flagged(model, inputs=inputs) == {}


def test_a_packed_lstm_is_given_the_width_that_it_reads(tmp_path):
    more = """
    class Ear(nn.Module):
        def __init__(self, input_dim, d_model, heads, num_classes):
            super().__init__()
            self.lstm = nn.LSTM(input_dim, d_model, batch_first=True)
            self.layer, self.head = Layer(d_model, heads), nn.Linear(d_model, num_classes)

        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
            x, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
            return self.head(self.layer(x))
    """
    trace = tracer.trace(written(tmp_path, more=more, name="Ear"), args={"input_dim": 44})
    lstm = next(node for node in trace.tree.walk() if node.path == "lstm")
    assert lstm.inputs[0].shape[-1] == 44


def test_a_call_that_failed_keeps_nothing_that_it_computed(tmp_path):
    noted = "        self.alive = [ref for ref in self.alive if ref() is not None]\n"
    noted += "        self.alive.append(__import__('weakref').ref(x))\n"
    noted += "        type(self).most = max(self.most, len(self.alive))\n"
    edits = "self, ids)", "self, ids, mask)", "(nn.Module):\n    def __init__(self, vocab"
    edits += (
        "(nn.Module):\n    alive, most = [], 0\n\n    def __init__(self, vocab",
        "        for l",
    )
    edits += (f"{noted}        keep = keep * mask.view(len(x), 1, length, length)\n        for l",)
    model = live(tmp_path, *edits)
    assert not tracer.trace(model).error
    assert model.most == 1


def test_a_stated_input_width_is_tried_with_the_lengths_that_a_model_needs(tmp_path):
    more = """
    class Listener(Net):
        def __init__(self, input_dim, d_model, heads, layers, num_classes):
            super().__init__(num_classes, d_model, heads, layers)
            self.hear = nn.Linear(input_dim, d_model)

        def forward(self, src, tgt, src_lengths=None):
            heard = src_lengths.view(-1, 1, 1) * self.hear(src).mean(1, keepdim=True)
            return self.head(self.layers[0](self.words(tgt) + heard))
    """
    trace = tracer.trace(written(tmp_path, more=more, name="Listener"), args={"input_dim": 44})
    assert next(n for n in trace.tree.walk() if n.path == "hear").inputs[0].shape[-1] == 44


def test_logits_are_found_beside_lists_of_plain_numbers(tmp_path):
    edits = "return self.head(self.norm(x))", "return [x.tolist(), 0.5, self.head(self.norm(x))]"
    assert flagged(written(tmp_path, *edits)) == {}


@pytest.mark.parametrize(
    ("parts", "found"),
    [
        ("token, x", {"crash": "fail"}),
        ("x, token", {"crash": "fail"}),
        ("token.repeat(len(x), 1, 1), x", {}),
    ],
)
def test_an_image_model_that_runs_on_one_image_only_is_traced_and_fails(parts, found, tmp_path):
    more = f"""
    class Eye(nn.Module):
        def __init__(self, d_model, heads, img_size=24):
            super().__init__()
            self.cut, self.pos = nn.Conv2d(1, d_model, 4, 4), nn.Parameter(torch.randn(37, d_model))
            self.token = nn.Parameter(torch.randn(1, 1, d_model))
            self.layer, self.norm = Layer(d_model, heads), nn.LayerNorm(d_model)

        def forward(self, x):
            token, x = self.token, self.cut(x).flatten(2).mT
            x = torch.cat([{parts}], 1)
            return self.norm(self.layer(x + self.pos))[:, 0]
    """
    target = written(tmp_path, more=more, name="Eye")
    assert scores(tracer.trace(target))[1:] == (4, 37, 37)
    assert flagged(target) == flagged(target, inputs="1x1x24x24") == found


def test_the_decoding_half_may_take_the_source_again(tmp_path):
    source = (MODELS / "halves.py").read_text()
    (file := tmp_path / "again.py").write_text(source.replace("decode(self,", "decode(self, src,"))
    assert flagged(f"{file}:Seq2Seq") == flagged(f"{MODELS / 'halves.py'}:Seq2Seq")


def test_inputs_are_refused_for_a_model_with_no_forward():
    with pytest.raises(InputError, match="is for a forward method, and Seq2Seq has none"):
        tracer.trace(f"{MODELS / 'halves.py'}:Seq2Seq", inputs="2x7")


def test_an_images_size_may_be_a_pair_that_only_the_files_call_shows(tmp_path):
    more = """
    class Eye(nn.Module):
        def __init__(self, image_size, d_model, heads):
            super().__init__()
            self.cut = nn.Linear(3 * image_size[1], d_model)
            self.rows = nn.Parameter(torch.randn(image_size[0], d_model))
            self.layer = Layer(d_model, heads)

        def forward(self, x):
            return self.layer(self.cut(x.permute(0, 2, 1, 3).flatten(2)) + self.rows).mean(1)

    if __name__ == "__main__":
        Eye((18, 26), 24, 3)
    """
    assert scores(tracer.trace(written(tmp_path, more=more, name="Eye"), batch=2)) == (2, 3, 18, 18)


def test_a_padding_mask_is_not_passed_unchecked_in_a_model_of_one_example(tmp_path):
    more = """
    class Series(nn.Module):
        def __init__(self, input_dim, d_model, heads, num_classes):
            super().__init__()
            self.read, self.layer = nn.Linear(input_dim, d_model), Layer(d_model, heads)

        def forward(self, x, padding_mask=None):
            keep = None if padding_mask is None else padding_mask[:, None, None]
            x = self.read(x)
            return self.layer(x.view(1, *x.shape[1:]), keep).mean(1)
    """
    statuses = flagged(written(tmp_path, more=more, name="Series"), inputs="1x9x59")
    assert statuses["padding_leak"] == "not_checked"
