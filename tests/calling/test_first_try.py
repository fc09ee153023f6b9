"""Ways of writing a model that must get a verdict with nothing stated."""

from textwrap import indent

import pytest

import tracer
from tests.calling.models import LAYER, NET, SIZES, flagged, written
from tests.user_models.loaded import load
from tracer.errors import CannotTell
from tracer.user_models.failure import source_line


def test_a_flattened_table_is_not_taken_for_a_larger_vocabulary(tmp_path):
    width = "self.words.embedding_dim"
    flat = f"self.words.weight.reshape(-1)[ids[..., None] * {width} + torch.arange({width})]"
    target = written(tmp_path, "self.words(ids)", flat)
    assert flagged(target) == {}
    assert tracer.params(target).total == tracer.params(written(tmp_path)).total


@pytest.mark.parametrize(
    ("shape", "table"),
    [("d_model, vocab_size", "self.words.T"), ("vocab_size + 3, d_model", "self.words[:-3]")],
)
def test_a_table_that_is_read_through_a_view_is_counted_whole(shape, table, tmp_path):
    edits = "nn.Embedding(vocab_size, d_model)", f"nn.Parameter(torch.randn({shape}))"
    target = written(tmp_path, *edits, "self.words(ids)", f"{table}[ids]")
    model = load(target)(53, 48, 4, 3)
    assert tracer.params(target).total == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("shift", [1, 2, 30])
def test_ids_may_be_shifted_past_reserved_rows(shift, tmp_path):
    table = "nn.Embedding(vocab_size,", f"nn.Embedding(vocab_size + {shift},"
    target = written(tmp_path, *table, "self.words(ids)", f"self.words(ids + {shift})")
    assert flagged(target) == {}
    model = load(target)(53, 48, 4, 3)
    assert tracer.params(target).total == sum(weight.numel() for weight in model.parameters())


def test_a_device_that_defaults_to_none_is_left_so(tmp_path):
    moved = "nn.Linear(d_model, vocab_size)\n        torch.ones(1).to(None, device)"
    edits = SIZES, f"{SIZES}, device=None", "nn.Linear(d_model, vocab_size)", moved
    assert flagged(written(tmp_path, *edits)) == {}


def test_a_layer_that_never_runs_is_shown_where_it_is_made(tmp_path):
    spare = "self.spare = nn.Linear(width, width)"
    target = written(tmp_path, "self.heads = heads", f"self.heads = heads\n        {spare}")
    (failed,) = (result for result in tracer.check(target).results if result.status == "fail")
    assert (failed.name, source_line(failed.location)) == ("unused_parameters", spare)


@pytest.mark.parametrize(
    ("mask", "found"), [(".tril()", {}), (".tril(1)", {"future_leak": "fail"})]
)
def test_a_model_may_put_a_start_token_first(mask, found, tmp_path):
    start = "ids = nn.functional.pad(ids, (1, 0), value=1)\n        length ="
    statuses = flagged(written(tmp_path, "length =", start, ".tril()", mask))
    assert {name: status for name, status in statuses.items() if status == "fail"} == found


FORECASTER = """
class Forecaster(nn.Module):
    def __init__(self, in_channels, d_model, heads, pred_len, seq_len=30):
        super().__init__()
        self.patch, self.layer = nn.Linear(5 * in_channels, d_model), Layer(d_model, heads)
        self.places = nn.Parameter(torch.randn(seq_len // 5, d_model))
        self.head = nn.Linear(seq_len // 5 * d_model, pred_len * in_channels)

    def forward(self, x):
        z = self.layer(self.patch(x.unfold(1, 5, 5).flatten(2)) + self.places)
        return self.head(z.flatten(1)).view(len(x), -1, x.shape[-1])
"""


def test_a_forecast_has_a_length_of_its_own(tmp_path):
    target = written(tmp_path, more=FORECASTER, name="Forecaster")
    assert not tracer.trace(target).error
    assert "fail" not in flagged(target).values()
    unplaced = written(tmp_path, more=FORECASTER.replace(" + self.places", ""), name="Forecaster")
    assert flagged(unplaced)["unused_parameters"] == "fail"


def test_a_configs_field_may_be_read_only_in_forward(tmp_path):
    init = "        self.words, self.places ="
    read = "        self.c, vocab_size, d_model, heads, layers = c, c.vocab, c.dim, c.heads, 2\n"
    capped = "return self.head(self.norm(x).tanh() if self.c.capped else self.norm(x))"
    target = written(
        tmp_path, SIZES, "c", init, read + init, "return self.head(self.norm(x))", capped
    )
    assert flagged(target) == flagged(target, args={"capped": False}) == {}


def test_a_crash_in_a_library_is_shown_at_the_line_that_called_it(tmp_path):
    target = written(tmp_path, "length =", "__import__('numpy').stack([])\n        length =")
    with pytest.raises(CannotTell, match=r"net\.py:30: a forward pass"):
        tracer.check(target)


def test_a_file_that_a_library_cant_find_is_no_bug(tmp_path):
    edits = (
        SIZES,
        "vocab_size=53, d_model=48, heads=4, layers=3",
        "self.norm, self",
        "torch.from_file('absent', size=1); self.norm, self",
    )
    with pytest.raises(CannotTell, match="No such file"):
        tracer.check(written(tmp_path, *edits))


def test_a_variable_that_no_earlier_line_sets_is_the_models_crash(tmp_path):
    target = written(tmp_path, "self.words(ids)", "self.words(x)")
    assert flagged(target) == {"crash": "fail"}


BATCH_NORM = (
    "        self.norm, self.head =",
    "        self.stem = nn.BatchNorm1d(d_model)\n        self.norm, self.head =",
    "        for layer in",
    "        x = self.stem(x.mT).mT\n        for layer in",
)


def test_a_batch_norm_is_a_leak_only_in_a_decoder(tmp_path):
    assert flagged(written(tmp_path, *BATCH_NORM))["future_leak"] == "fail"
    assert flagged(written(tmp_path, *BATCH_NORM, ".tril()", ""), causal=False) == {}


@pytest.mark.parametrize(
    ("method", "found"), [("forward_pretrain", {}), ("reset", {"unused_parameters": "fail"})]
)
def test_a_head_may_be_for_another_pass(method, found, tmp_path):
    other = f"        self.spare = nn.Linear(d_model, 2)\n\n    def {method}(self, x):\n"
    other += "        return self.spare(x)\n\n    def forward(self, ids)"
    assert flagged(written(tmp_path, "\n    def forward(self, ids)", other)) == found


@pytest.mark.parametrize(
    ("mask", "found"), [(".tril()", {}), (".tril(1)", {"future_leak": "fail"})]
)
def test_inputs_may_come_in_one_tuple(mask, found, tmp_path):
    unpacked = "forward(self, batch):\n        ids, positions = batch"
    edits = "forward(self, ids):", unpacked, "torch.arange(length)", "positions", ".tril()", mask
    assert flagged(written(tmp_path, *edits)) == found


def test_a_second_input_that_is_never_looked_up_is_no_target(tmp_path):
    edits = (
        "self, ids",
        "self, ids, times",
        "self.words(ids)",
        "self.words(ids) + times[..., None].sin()",
    )
    with pytest.raises(CannotTell, match="times"):
        tracer.check(written(tmp_path, *edits))


SPEAKER = """
class Speaker(nn.Module):
    def __init__(self, vocab_size, d_model, heads, n_mels):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(40, d_model)
        self.prenet, self.head = nn.Linear(n_mels, d_model), nn.Linear(d_model, n_mels)
        self.body = nn.Transformer(d_model, heads, 1, 1, 70, batch_first=True)

    def forward(self, text, mel):
        x = self.words(text) + self.places.weight[: text.shape[1]]
        y = self.prenet(mel) + self.places.weight[: mel.shape[1]]
        ahead = torch.ones(y.shape[1], y.shape[1]).triu(1).bool()
        return self.head(self.body(x, y, tgt_mask=ahead))
"""


@pytest.mark.parametrize(("diagonal", "found"), [("1", {}), ("2", {"future_leak": "fail"})])
def test_a_model_may_read_tokens_and_write_frames(diagonal, found, tmp_path):
    source = SPEAKER.replace("triu(1)", f"triu({diagonal})")
    assert flagged(written(tmp_path, more=source, name="Speaker")) == found


def test_a_table_of_word_vectors_and_a_shape_are_guessed(tmp_path):
    table = "nn.Embedding.from_pretrained(embedding_matrix)"
    edits = (
        SIZES,
        f"{SIZES}, embedding_matrix, grid_shape",
        "nn.Embedding(vocab_size, d_model)",
        table,
    )
    assert flagged(written(tmp_path, *edits, "Embedding(40,", "Embedding(grid_shape[1],")) == {}


def test_a_model_may_log_to_a_file_that_is_not_written(tmp_path):
    log = "import logging\nlog = logging.Logger('net')\n"
    log += f"log.addHandler(logging.FileHandler({str(tmp_path / 'net.log')!r}))\nclass Net("
    edits = (
        "class Net(",
        log,
        "        self.norm, self",
        "        log.error('built')\n        self.norm, self",
    )
    assert flagged(written(tmp_path, *edits)) == {}
    assert not (tmp_path / "net.log").exists()


CLIPS = """
class Clips(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.layer = nn.Conv3d(2, 16, 4, 4), Layer(16, 2)
        self.places, self.head = nn.Parameter(torch.randn(18, 16)), nn.Linear(16, 7)

    def forward(self, x):
        return self.head(self.layer(self.patch(x).flatten(2).mT + self.places).mean(1))

if __name__ == "__main__":
    side = 12
    Clips()(EXAMPLE)
"""


@pytest.mark.parametrize(
    "example", ["torch.randn(1, 2, 8, side, side)", "summary(input_size=[(1, 2, 8, 12, 12)])"]
)
def test_an_unusual_input_has_the_shape_that_its_file_tries(example, tmp_path):
    target = written(tmp_path, more=CLIPS.replace("EXAMPLE", example), name="Clips")
    assert tracer.trace(target).value("layer.scores").shape[1:] == (2, 18, 18)
    assert "fail" not in flagged(target).values()


def test_a_size_that_the_model_works_out_from_another_is_left_to_it(tmp_path):
    sizes = "vocab_size=70, padded_vocab_size=None, d_model=24, heads=3, layers=2"
    target = written(tmp_path, SIZES, sizes, "g(vocab_size,", "g(padded_vocab_size or 128,")
    assert tracer.params(target).total == sum(w.numel() for w in load(target)().parameters())


def test_a_speech_models_convolutions_may_read_both_ways(tmp_path):
    source = SPEAKER
    for old, new in {
        "        self.body =": "        self.conv = nn.Conv1d(d_model, d_model, 3, padding=1)\n"
        "        self.post, self.pad_id = nn.Conv1d(n_mels, n_mels, 3, padding=1), 0\n"
        "        self.body =",
        "self.words(text)": "self.conv(self.words(text).mT).mT",
        "self.head(self.body(": "self.post(self.head(self.body(",
        "x, y,": "x, y, memory_key_padding_mask=text == 0, src_key_padding_mask=text == 0,",
        "ahead))": "ahead)).mT).mT",
    }.items():
        source = source.replace(old, new)
    statuses = flagged(written(tmp_path, more=source, name="Speaker"))
    assert statuses == {"future_leak": "not_checked", "padding_leak": "not_checked"}
    leaky = written(tmp_path, more=source.replace("triu(1)", "triu(2)"), name="Speaker")
    assert flagged(leaky)["future_leak"] == "fail"


def test_the_question_is_about_the_build_that_got_as_far_as_a_call(tmp_path):
    edits = (
        SIZES,
        "vocab_size=70, d_model=128, layers=1",
        "heads) for",
        "2 // (d_model // 128)) for",
    )
    with pytest.raises(CannotTell, match=r"how to call Net.*KeyError"):
        tracer.check(written(tmp_path, *edits, "length =", "{}['pad']; length ="))


def test_the_method_that_makes_a_missing_part_is_named(tmp_path):
    methods = "\n    def prepare(self): ...\n    def tie(self):\n        self.last = self.head\n"
    edits = "\n    def forward(self, ids)", f"{methods}    def forward(self, ids)"
    target = written(tmp_path, *edits, "return self.head(", "return self.last(")
    with pytest.raises(CannotTell, match=r"m\.tie\("):
        tracer.check(target)
    assert flagged(target.replace(":Net", ":m = Net(53, 48, 4, 2); m.tie(); m")) == {}


def test_a_class_may_be_defined_inside_the_function_that_trains_it(tmp_path):
    inner = indent(NET.replace("(40,", "(rows,"), "    ")
    body = "    model = Net(70, 24, 3, 2)\n    model(open(path).read()).sum().backward()\n"
    (file := tmp_path / "run.py").write_text(f"{LAYER}\ndef run(path, rows=9):{inner}{body}")
    assert flagged(f"{file}:Net") == {}
    model = load(written(tmp_path, "(40,", "(9,"))(70, 24, 3, 2)
    assert tracer.params(f"{file}:Net").total == sum(w.numel() for w in model.parameters())


def test_logits_are_asked_for_where_forward_has_a_switch_for_them(tmp_path):
    either = "x = self.head(self.norm(x))\n        return x if return_logits else x.softmax(-1)"
    edits = "ids):", "ids, return_logits=False):", "return self.head(self.norm(x))", either
    assert flagged(written(tmp_path, *edits)) == {}


def test_any_table_from_words_to_ids_gets_a_stand_in(tmp_path):
    edits = "self, vocab_size,", "self, hindi_to_index,", "vocab_size", "len(hindi_to_index)"
    assert flagged(written(tmp_path, *edits)) == {}


@pytest.mark.parametrize(
    ("mask", "found"), [(".tril()", {}), (".tril(1)", {"future_leak": "fail"})]
)
def test_a_model_that_tokenizes_for_itself_is_given_ids(mask, found, tmp_path):
    reads = """    self.known = char_to_index

    def batch_tokenize(self, texts):
        return torch.tensor([[self.known[letter] for letter in text.lower()] for text in texts])

    def forward(self, texts):
        ids = self.batch_tokenize(texts=texts)"""
    edits = "self, vocab_size,", "self, char_to_index,", "vocab_size", "len(char_to_index)"
    target = written(tmp_path, *edits, "def forward(self, ids):", reads, ".tril()", mask)
    assert flagged(target) == found


@pytest.mark.parametrize("name", ["attention_mask", "self_attention_mask"])
def test_an_attention_mask_is_the_causal_one_if_it_can_be_and_there_is_no_other(name, tmp_path):
    edits = "class Net", "class GPT", "ids):", f"ids, {name}=None):"
    square = written(tmp_path, *edits, "torch.ones(length, length).tril()", name, name="GPT")
    assert flagged(square) == ({"future_leak": "fail"} if name == "attention_mask" else {})
    (tmp_path / "train.py").write_text("from net import *\nkeep = torch.ones(8, 8).tril()")
    assert flagged(square) == {}
    padding = f"None if {name} is None else {name}[:, None, None, :]"
    leaky = written(tmp_path, *edits, "torch.ones(length, length).tril()", padding, name="GPT")
    assert flagged(leaky) == {"future_leak": "fail"}
    unapplied = written(tmp_path, *edits, "layer(x, keep)", f"layer(x, {name})", name="GPT")
    assert flagged(unapplied) == {"future_leak": "fail"}
    either = f"{name} if {name} is None or {name}.ndim > 2 else {name}[:, None, None, :]"
    lost = written(tmp_path, *edits, "torch.ones(length, length).tril()", either, name="GPT")
    assert flagged(lost) == {"future_leak": "fail"}


def test_c_is_the_width_beside_a_vocabulary(tmp_path):
    assert flagged(written(tmp_path, "d_model", "C", "vocab_size", "V")) == {}


def test_a_model_with_no_norm_at_all_only_gets_a_warning(tmp_path):
    bare = "nn.LayerNorm(width)", "nn.Identity()"
    assert flagged(written(tmp_path, *bare)) == {"missing_norm": "fail"}
    statuses = flagged(written(tmp_path, *bare, "nn.LayerNorm(d_model)", "nn.Identity()"))
    assert statuses == {"missing_norm": "warn"}


def test_a_loop_over_one_layer_may_take_its_first_turn_apart(tmp_path):
    first = "x = self.layers[0](x, keep)\n        for layer in [self.layers[0]] * 2:"
    target = written(tmp_path, "range(layers)", "range(1)", "for layer in self.layers:", first)
    assert flagged(target) == {"shared_layers": "warn"}


def test_a_mask_with_positions_in_its_name_is_no_positions(tmp_path):
    assert flagged(written(tmp_path, "ids):", "ids, mask_positions=None):")) == {}
    ignored = written(tmp_path, "ids):", "ids, pad_mask_positions=None):")
    assert flagged(ignored) == {"padding_leak": "fail"}


def test_a_masked_lm_is_given_the_positions_that_it_must_predict(tmp_path):
    picked = "self.norm(x).gather(1, masked_pos[..., None].expand(-1, -1, x.shape[-1]))"
    edits = "class Net", "class BERT", "ids):", "ids, masked_pos):", "self.norm(x)", picked
    target = written(tmp_path, *edits, "torch.ones(length, length).tril()", "None", name="BERT")
    assert flagged(target) == {}
