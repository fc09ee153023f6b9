"""Free-standing projects are built and called, at once or after doing what one message says."""

import re

import pytest

import tracer
from tests.calling.models import WHOLE, flagged, written
from tests.user_models.loading.files import notebook
from tracer.errors import CannotTell, InputError

EMBEDDED = "self.words(ids)"
TABLES = "self.words, self.places ="
UNMASKED = "torch.ones(length, length).tril()", "None"


def test_a_builder_is_found_in_another_folder_that_is_no_package(tmp_path):
    (tmp_path / ".git").mkdir()
    (folder := tmp_path / "nets" / "whole").mkdir(parents=True)
    builder = "from nets.whole.net import *\ndef make(): return Whole(Net(70, 24, 3, 2))"
    (folder.parent / "factory.py").write_text(builder)
    assert flagged(written(folder, more=WHOLE, name="Whole")) == {}


def test_a_part_is_never_asked_for_as_an_option_and_its_holder_may_be_named(tmp_path):
    holder = "class Kit:\n    def __init__(self): self.model = Whole(Net(70, 24, 3, 2))"
    with pytest.raises(CannotTell, match="as encoder: name the function or the class"):
        tracer.check(written(tmp_path, more=WHOLE + holder, name="Whole"))
    assert flagged(written(tmp_path, more=WHOLE + holder, name="Kit")) == {}


def test_a_head_that_a_script_applies_is_not_unused(tmp_path):
    edits = "self.head = nn", "self.readout = nn", "self.head(self.norm(x))", "self.norm(x)"
    assert flagged(written(tmp_path, *edits))["unused_parameters"] == "fail"
    (tmp_path / "train.py").write_text("from net import Net\nlogits = model.readout(model(ids))")
    assert flagged(written(tmp_path, *edits)) == {}


def test_a_missing_file_is_asked_for_and_not_the_arguments(tmp_path):
    edits = "layers):", "layers, rows):", TABLES, f"open('words.txt').read(rows); {TABLES}"
    with pytest.raises(CannotTell, match=r"words\.txt.*Put what it lacks"):
        tracer.check(written(tmp_path, *edits))


def test_a_config_that_cannot_be_defined_is_not_replaced_by_ours(tmp_path):
    (tmp_path / "config.py").write_text("class Sizes:\n    rows: Optional[int] = 3")
    edits = "import torch\n", "import torch\nfrom config import Sizes\n"
    edits += "layers):", "layers, config: Sizes):"
    with pytest.raises(InputError, match="'Optional' is not defined"):
        tracer.check(written(tmp_path, *edits))


def test_a_dict_is_stated_by_its_keys(tmp_path):
    first = "assert batch.keys() == {'ids'}; ids = batch['ids']; length = ids"
    target = written(tmp_path, "self, ids)", "self, batch)", "length = ids", first)
    with pytest.raises(CannotTell, match=re.escape("{'batch.KEY': 'SHAPE'}")):
        tracer.check(target)
    assert flagged(target, inputs=["batch.ids=2x7"]) == {}


def test_a_stated_mask_with_no_axis_for_the_keys_is_passed_as_it_is(tmp_path):
    edits = "self, ids)", "self, ids, mask)", EMBEDDED, f"{EMBEDDED} * (mask.view(-1, 5).sum() + 1)"
    assert "crash" not in flagged(written(tmp_path, *edits), inputs=["2x30", "mask=2x5"])


def test_a_second_shape_may_be_of_floats(tmp_path):
    edits = "self, ids)", "self, ids, traits)", TABLES, f"self.mix = nn.Linear(90, 1); {TABLES}"
    edits += EMBEDDED, f"{EMBEDDED} + self.mix(traits)[:, None]"
    assert flagged(written(tmp_path, *edits), inputs=["2x7", "2x90"]) == {}


@pytest.mark.parametrize(("name", "part"), [("BERTLM", "Layer"), ("Net", "MaskedLanguageModel")])
def test_a_masked_language_model_is_no_decoder(name, part, tmp_path):
    edits = "class Net", f"class {name}", "Layer(", f"{part}("
    assert flagged(written(tmp_path, *UNMASKED, *edits, name=name)).get("future_leak") != "fail"


@pytest.mark.parametrize(
    ("arguments", "sides"),
    [
        ("image_size=(24, 16), patch_size=(4, 4)", "(*image_size, *patch_size)"),
        ("img_h, img_w, patch_h, patch_w", "img_h, img_w, patch_h, patch_w"),
    ],
)
def test_an_images_sides_may_be_given_apart(arguments, sides, tmp_path):
    tables = f"h, w, self.p, _ = {sides}; n = h * w // self.p**2; {TABLES}"
    edits = "layers):", f"layers, {arguments}):", TABLES, tables, "Embedding(40", "Embedding(n"
    edits += "vocab_size, d_model, heads,", "d_model, heads,", "d_model, vocab_size)", "d_model, 7)"
    edits += (
        "Embedding(vocab_size",
        "Linear(3 * self.p**2",
        "(self.norm(x))",
        "(self.norm(x)[:, 0])",
    )
    patches = "ids = nn.functional.unfold(ids, self.p, stride=self.p).mT; length = ids"
    assert flagged(written(tmp_path, *UNMASKED, *edits, "length = ids", patches)) == {}


def test_a_cache_that_breaks_the_second_pass_is_undone(tmp_path):
    edits = "self.heads = heads", "self.heads, self.past = heads, []"
    grow = "self.past += [] if self.training else [k]; k = torch.cat(self.past or [k], 2)"
    target = written(tmp_path, *edits, "scores = q @", f"{grow}; scores = q @")
    assert tracer.check(target).results


def test_a_notebook_beside_a_package_may_build_its_model_from_parts(tmp_path):
    (folder := tmp_path / "nets").mkdir()
    (folder / "__init__.py").touch()
    cells = "from nets.net import Net, Whole", "!pip list\nmodel = Whole(Net(70, 24, 3, 2))"
    notebook(tmp_path, *cells, "while True: model(read()).backward()")
    assert flagged(written(folder, more=WHOLE, name="Whole")) == {}


@pytest.mark.parametrize("patch", ["Layer.forward = print", "%%writefile net.py\nLayer = None"])
def test_a_notebook_that_patches_a_class_never_speaks_for_its_file(patch, tmp_path):
    notebook(tmp_path, "from net import *", patch, "model = Whole(Net(70, 24, 3, 2))")
    with pytest.raises(CannotTell, match="as encoder"):
        tracer.check(written(tmp_path, more=WHOLE, name="Whole"))


def test_a_comment_in_a_notebook_is_no_patch(tmp_path):
    comment = "# Layer.forward = faster"
    notebook(tmp_path, "from net import *", comment, "model = Whole(Net(70, 24, 3, 2))")
    assert flagged(written(tmp_path, more=WHOLE, name="Whole")) == {}


def test_a_width_that_we_guessed_for_a_script_is_no_crash_of_the_model(tmp_path):
    pair = """
    class Pair(nn.Module):
        def __init__(self, embed, block):
            super().__init__()
            self.embed, self.block = embed, block

        def forward(self, ids):
            return self.block(self.embed(ids))
    """
    lines = "from net import Layer, Pair, nn", "WIDTH = int(open('absent').read())"
    notebook(tmp_path, *lines, "model = Pair(nn.Embedding(50, WIDTH), Layer(32, 4))")
    with pytest.raises(CannotTell, match="can't work out how to call Pair"):
        tracer.check(written(tmp_path, more=pair, name="Pair"))


def test_a_builder_that_passes_only_the_names_of_parts_is_passed_over(tmp_path):
    builder = "class Config: encoder = 'default'\ndef make(c: Config): return Whole(c.encoder)"
    with pytest.raises(CannotTell, match="what to give Whole as encoder"):
        tracer.check(written(tmp_path, more=WHOLE + builder, name="Whole"))


def test_a_function_that_a_library_lacks_asks_for_another_version(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "gauges.py").touch()
    monkeypatch.syspath_prepend(folder)
    edits = "import torch\n", "import gauges, torch\n", EMBEDDED, f"gauges.log({EMBEDDED})"
    with pytest.raises(CannotTell, match="Install a version of gauges that has it"):
        tracer.check(written(tmp_path, *edits))
