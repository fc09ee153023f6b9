"""Where a constructor's arguments come from, and what is asked for when nothing tells."""

import pytest
import torch
from torch import nn

import tracer
from tests.calling.models import SIZES, WHOLE, flagged, written
from tests.user_models.loaded import load
from tracer.errors import CannotTell
from tracer.user_models.calling.construct import OWN_SIZES, build
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.stated import Stated

INIT = "        super().__init__()\n        self.words"


def from_config(folder, read, more=""):
    fields = ", ".join(read.format(name) for name in SIZES.split(", "))
    return written(folder, SIZES, "config", INIT, f"        {SIZES} = {fields}\n{INIT}", more=more)


def shape(target, args=None):
    module = build(load(target), Stated(args or {}), OWN_SIZES).module
    return *module.words.weight.shape, len(module.layers)


@pytest.mark.parametrize(
    "more",
    [
        "if __name__ == '__main__':\n    model = Net(70, 24, 3, layers=5)",
        "def main():\n    width = 24\n    Net(vocab_size=70, d_model=width, heads=3, layers=5)",
        "VOCAB_SIZE, EMBED_DIM, N_HEADS, N_LAYERS = 70, 24, 3, 5",
    ],
)
def test_a_trace_has_the_sizes_that_the_file_uses(more, tmp_path):
    target = written(tmp_path, more=more)
    assert shape(target) == (70, 24, 5)
    assert shape(target, {"n_layer": 1}) == (70, 24, 1)
    assert tracer.trace(target).notes[0].startswith("Built as its file does, with vocab_size=70")


@pytest.mark.parametrize(
    ("read", "more"),
    [
        ("config['{}']", "CONFIG = dict(vocab_size=70, d_model=24, heads=3, layers=5)"),
        ("config.{}", "class Config:\n    vocab_size, d_model, heads, layers = 70, 24, 3, 5"),
        (
            "config['model']['{}']",
            "setup = {'model': dict(vocab_size=70, d_model=24, heads=3, layers=5)}\nNet(setup)",
        ),
    ],
)
def test_the_files_config_is_traced_as_it_is_and_checked_small(read, more, tmp_path):
    target = from_config(tmp_path, read, more)
    assert shape(target) == (70, 24, 5)
    assert build(load(target)).module.words.weight.shape == (53, 48)


def test_arguments_reach_a_config_of_keywords(tmp_path):
    more = """
    class NetConfig:
        def __init__(self, vocab_size, **more):
            self.__dict__.update(more, vocab_size=vocab_size)
    """
    target = from_config(tmp_path, "config.{}", more)
    assert shape(target, {"d_model": 20, "layers": 1}) == (53, 20, 1)
    assert shape(target) == (53, 48, 3)


@pytest.mark.parametrize(
    "more",
    [
        "def make(d_model=24):\n    return Whole(Net(70, d_model, 3, 2))",
        "inner = Net(70, 24, 3, 2)\nmodel = Whole(inner)",
        "    @classmethod\n    def load(cls):\n        return cls(Net(9, 6, 3, 2))\n"
        "    @classmethod\n    def make(cls, width=24):\n        return cls(Net(70, width, 3, 2))",
        "    @staticmethod\n    def make():\n        return Whole(Net(70, 24, 3, 2))",
    ],
)
def test_a_class_of_parts_is_built_as_its_file_builds_it(more, tmp_path):
    target = written(tmp_path, more=WHOLE + more, name="Whole")
    assert build(load(target), choices=OWN_SIZES).module.encoder.words.weight.shape == (70, 24)
    assert flagged(target) == {}


def test_the_builder_may_be_in_a_file_beside_it(tmp_path):
    whole = """
    class Whole(nn.Sequential):
        def __init__(self, body):
            super().__init__(body)
    """
    builder = "from net import Net, Whole\ndef make():\n    return Whole(Net(70, 24, 3, 2))"
    (tmp_path / "train.py").write_text(builder)
    assert flagged(written(tmp_path, more=whole, name="Whole")) == {}


def test_the_parts_may_be_built_in_another_files_main(tmp_path):
    whole = """
    class Whole(nn.Sequential):
        def __init__(self, body):
            super().__init__(body)
    """
    (tmp_path / "train.py").write_text(
        "from net import *\ndef main():\n    body = Net(70, 24, 3, 2)\n    model = Whole(body)\n"
        "    open('trained.txt', 'w').write('lost')"
    )
    target = written(tmp_path, more=whole, name="Whole")
    assert build(load(target), choices=OWN_SIZES).module[0].words.weight.shape == (70, 24)
    assert flagged(target) == {}
    assert not [*tmp_path.rglob("trained.txt")]


@pytest.mark.parametrize("reader", ["json.load", "yaml.safe_load"])
def test_a_script_may_read_the_config_from_a_file(reader, tmp_path):
    (tmp_path / "sizes.txt").write_text('{"girth": 24, "storeys": 5}')
    (tmp_path / "train.py").write_text(
        "import json, pathlib, yaml\nfrom net import Net\ndef main():\n"
        "    with open(pathlib.Path(__file__).with_name('sizes.txt')) as file:\n"
        f"        config = {reader}(file)\n    model = Net(70, 3, config)"
    )
    read = "        d_model, layers = config['girth'], config['storeys']\n"
    target = written(tmp_path, SIZES, "vocab_size, heads, config", INIT, read + INIT)
    assert shape(target) == (70, 24, 5)
    assert flagged(target) == {}


@pytest.mark.parametrize(
    ("mask", "found"), [(".tril()", {}), (".tril(1)", {"future_leak": "fail"})]
)
def test_a_failure_under_a_guess_is_tried_again_as_the_script_builds_it(mask, found, tmp_path):
    (tmp_path / "settings.py").write_text("storeys = 2\ndevice = 'cuda'")
    (tmp_path / "train.py").write_text(
        "import settings\nfrom net import Net\nNet(70, 24, 3, settings)"
    )
    edits = SIZES, "vocab_size, d_model, heads, config", "range(layers)", "range(config.storeys)"
    target = written(tmp_path, *edits, ".tril()", mask)
    assert shape(target) == (70, 24, 2)
    assert flagged(target) == found


def test_a_script_beside_a_package_is_read_for_a_class_in_its_init(tmp_path):
    edits = SIZES, "vocab_size, d_model, heads, storeys", "range(layers)", "range(storeys)"
    written(tmp_path, *edits)
    (tmp_path / "package").mkdir()
    home = (tmp_path / "net.py").rename(tmp_path / "package" / "__init__.py")
    (tmp_path / "train.py").write_text("from package import Net\nNet(70, 24, 3, 5)")
    assert shape(f"{home}:Net") == (70, 24, 5)


def test_a_script_that_calls_another_class_of_that_name_is_ignored(tmp_path):
    (tmp_path / "train.py").write_text("Net = dict\nNet(vocab_size=70, storeys=5)")
    edits = SIZES, "vocab_size, d_model, heads, storeys", "range(layers)", "range(storeys)"
    assert shape(written(tmp_path, *edits)) == (53, 48, 4)


def test_everything_unknown_is_asked_for_at_once(tmp_path):
    read = "        d_model, layers = config.girth, config.storeys\n"
    read += "        assert d_model == 20\n"
    target = written(
        tmp_path, SIZES, "vocab_size, hydra, config", "heads) for", "hydra) for", INIT, read + INIT
    )
    with pytest.raises(CannotTell, match="as hydra, girth, storeys: add"):
        tracer.check(target)
    assert flagged(target, args={"hydra": 2, "girth": 20, "storeys": 2}) == {}


def test_a_guessed_size_excuses_no_failure(tmp_path):
    edits = SIZES, "vocab_size, d_model, heads, storeys", "range(layers)", "range(storeys)"
    assert "The values of storeys are guesses." in tracer.check(written(tmp_path, *edits)).notes
    assert "storeys=4" in tracer.trace(written(tmp_path, *edits)).notes[0]
    leaking = written(tmp_path, *edits, ".tril()", ".tril(1)")
    assert flagged(leaking) == {"future_leak": "fail"}


@pytest.mark.parametrize("mask", [".tril(self.ahead)", ".tril(1 if self.ahead else 0)"])
def test_a_failure_that_a_guess_may_have_caused_is_not_blamed(mask, tmp_path):
    kept = "self.layers =", "self.ahead = ahead; self.layers ="
    target = written(tmp_path, SIZES, f"{SIZES}, ahead", ".tril()", mask, *kept)
    with pytest.raises(CannotTell, match="as ahead: add"):
        tracer.check(target)
    assert flagged(target, args={"ahead": 0}) == {}


@pytest.mark.parametrize("switch", ["rope_theta=None", "use_rope=False"])
def test_optional_positions_are_switched_on_before_they_are_missed(switch, tmp_path):
    edits = (
        SIZES,
        f"{SIZES}, {switch}",
        "nn.Embedding(40, d_model)",
        "{} and nn.Embedding(40, d_model)",
    )
    edits = *edits[:3], edits[3].format(switch.partition("=")[0])
    edits += (
        "self.places(torch.arange(length))",
        "(self.places(torch.arange(length)) if self.places else 0)",
    )
    assert flagged(written(tmp_path, *edits)) == {}
    off = {switch.partition("=")[0]: None}
    assert flagged(written(tmp_path, *edits), args=off) == {"no_positions": "fail"}


def test_positions_that_come_from_outside_are_asked_for(tmp_path):
    edits = SIZES, f"{SIZES}, pos_encoder=None", "nn.Embedding(40, d_model)", "pos_encoder"
    edits += " + self.places(torch.arange(length))", ""
    with pytest.raises(CannotTell, match="as pos_encoder: name the function"):
        tracer.check(written(tmp_path, *edits))


def test_a_setting_chosen_by_name_gets_the_first_choice(tmp_path):
    demand = "        assert head_type.lower() in ('plain', 'tied')\n"
    report = tracer.check(written(tmp_path, SIZES, f"{SIZES}, head_type", INIT, demand + INIT))
    assert report.passed
    assert "head_type='plain'" in report.notes[0]


def test_a_width_that_is_written_into_a_layer_is_used(tmp_path):
    target = written(tmp_path, "nn.LayerNorm(d_model)", "nn.LayerNorm(128)")
    assert flagged(target) == {}
    assert "d_model=128" in tracer.trace(target).notes[0]


def test_a_package_may_lack_its_outer_init_file(tmp_path):
    folder = tmp_path / "src" / "models"
    folder.mkdir(parents=True)
    (tmp_path / "src" / "sizes.py").write_text("ROWS = 40")
    assert flagged(written(folder, "(40,", "(ROWS,", more="from ..sizes import ROWS")) == {}


def test_an_argument_that_is_never_used_needs_no_value(tmp_path):
    assert flagged(written(tmp_path, SIZES, f"{SIZES}, lr, warmup")) == {}


def test_a_global_size_may_be_none_until_a_script_sets_it(tmp_path):
    edits = SIZES, "d_model=48, heads=4, layers=2"
    assert flagged(written(tmp_path, *edits, more="vocab_size = None")) == {}


def test_a_config_that_rejects_a_guess_gives_way_to_a_stand_in(tmp_path):
    more = """
    class NetConfig:
        def __init__(self, vocab_size, d_model, heads, layers, corpus):
            raise ValueError("no such corpus")
    """
    assert flagged(from_config(tmp_path, "config.{}", more)) == {}


def test_a_vocabulary_may_be_a_table_of_words(tmp_path):
    target = written(tmp_path, SIZES, "vocab, d_model, heads, layers", "vocab_size", "len(vocab)")
    assert flagged(target) == {}


def test_a_bug_in_a_deep_layer_is_found_at_the_models_own_depth(tmp_path):
    edits = (
        "heads, layers)",
        "heads, layers=6)",
        "layer in self.layers",
        "i, layer in enumerate(self.layers)",
    )
    assert flagged(written(tmp_path, *edits)) == {}
    target = written(tmp_path, *edits, "layer(x, keep)", "layer(x, keep if i < 5 else None)")
    first = tracer.check(target).results[0]
    assert (first.kind, first.message[:14]) == ("future_leak", "with 6 layers,")


def test_the_two_sides_get_different_padding_ids_unless_the_model_wants_one():
    def make(src_pad_idx, trg_pad_idx, src_vocab, trg_vocab, tied=False):
        assert not tied or (src_vocab, src_pad_idx) == (trg_vocab, trg_pad_idx)
        return nn.Identity()

    assert len(set(build(make).arguments.values())) == 4
    assert build(make, Stated({"tied": True})).arguments["trg_pad_idx"] == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    ],
)
def test_a_wrapped_model_is_the_model(wrap, tmp_path):
    model = build(load(written(tmp_path))).module
    assert tracer.params(wrap(model)).total == sum(p.numel() for p in model.parameters())
    assert flagged(wrap(model)) == {}


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        ("nHeads number_of_layers embedding_dimension", "heads layers d_model"),
        ("input_dim hid_dim n_layers pf_dim", "input d_model layers d_ff"),
        ("input_dim dim_feedforward num_layers", "d_model d_ff layers"),
        ("embed_dim hidden_dim seq_length", "d_model d_ff max_len"),
        ("num_encoder seq_len_src vocab_size_tar", "encoder_layers max_len tgt_vocab"),
        ("image_size channels", "image_size channels"),
        ("pad_vocab_size_to layer_drop_rate type_vocab_size", "None None None"),
    ],
)
def test_a_name_is_read_beside_the_others(names, sizes):
    assert [str(size_name(name, names.split())) for name in names.split()] == sizes.split()


@pytest.mark.parametrize(
    "more",
    [
        "class Whole(Net):\n    def __init__(self, **kwargs):\n        super().__init__(**kwargs)",
        "def Whole(**kwargs):\n    return Net(heads=4, **kwargs)",
    ],
)
def test_what_kwargs_must_pass_on_is_filled_in(more, tmp_path):
    target = written(tmp_path, more=more, name="Whole")
    assert shape(target, {"d_model": 24}) == (53, 24, 3)
    assert "crash" not in flagged(target)


def test_a_call_that_lacks_an_argument_is_still_its_crash_beside_kwargs(tmp_path):
    target = written(
        tmp_path, SIZES, f"{SIZES}, **kwargs", "Layer(d_model, heads)", "Layer(d_model)"
    )
    with pytest.raises(tracer.InputError, match="missing 1 required positional argument: 'heads'"):
        build(load(target))


def test_a_part_is_the_class_of_its_name_though_nothing_mentions_that(tmp_path):
    more = """
    class Whole(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net, self.width = net, net.words.weight.shape[1]
    """
    assert build(load(written(tmp_path, more=more, name="Whole"))).module.width == 48


def test_a_slip_behind_an_unknown_switch_is_its_crash(tmp_path):
    slip = f"        self.odd = bool(peculiar)\n        nn.Linear([d_model, 1])\n{INIT}"
    assert flagged(written(tmp_path, SIZES, f"{SIZES}, peculiar", INIT, slip))["crash"] == "fail"


def test_each_sides_embeddings_are_its_vocabulary():
    assert size_name("num_input_embeddings") == "src_vocab"
    assert size_name("num_output_embeddings") == "tgt_vocab"


@pytest.mark.parametrize(("own", "probed"), [(384, 64), (96, 96)])
def test_only_a_large_image_is_shrunk_and_never_for_a_trace(own, probed):
    def make(image_size=own, patch_size=16):
        return nn.Linear(image_size, patch_size)

    assert build(make).module.weight.shape == (16, probed)
    assert build(make, choices=OWN_SIZES).module.weight.shape == (16, own)


def test_an_option_that_is_off_is_not_taken_for_the_size_beside_it(tmp_path):
    edits = SIZES, f"{SIZES}, global_heads=0", INIT, f"        assert not global_heads\n{INIT}"
    target = written(tmp_path, *edits)
    assert build(load(target), choices=OWN_SIZES).module.layers[0].heads == 4
    assert not build(load(target)).arguments.get("global_heads")
    assert size_name("chunk_size_feed_forward") is None


@pytest.mark.parametrize("power", ["torch.e ** scores", "torch.pow(2.71828, scores)"])
def test_a_softmax_written_with_a_power_of_e_is_probed(power, tmp_path):
    edits = "scores.softmax(-1)", f"(p := {power}) / p.sum(-1, keepdim=True)"
    assert flagged(written(tmp_path, *edits)) == {}
    assert flagged(written(tmp_path, *edits, "** 0.5", ""))["score_scale"] == "fail"
