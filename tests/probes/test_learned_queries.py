"""A layer may run on learned vectors, as in DETR or a Perceiver."""

import pytest

import tracer
from tests.calling.models import flagged
from tests.probes.edits import MODELS

LATENTS = MODELS / "latents.py"


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_decoder_passes_on_them(norm_first):
    assert flagged(f"{LATENTS}:Detector", args={"norm_first": norm_first}) == {}


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("", "", {}),
        ("x + self.mixes", "self.mixes", {"missing_residual": "fail"}),
        ("+ self.places(", "+ 0 * self.places(", {"no_positions": "fail"}),
    ],
)
def test_a_perceiver_fails_only_for_a_bug(old, new, found, tmp_path):
    (file := tmp_path / "latents.py").write_text(LATENTS.read_text().replace(old, new))
    assert flagged(f"{file}:Perceiver") == found


def test_they_have_a_row_of_their_own_in_a_trace():
    traced = tracer.trace(f"{LATENTS}:Detector", args={"d_model": 64})
    assert [node.params for node in traced.tree.walk() if node.name == "learned"] == [10 * 64]


def test_a_detector_has_a_decoder_that_reads_its_encoder():
    nodes = tracer.trace(f"{LATENTS}:Detector").tree.walk()
    assert [(node.attends.queries, node.attends.keys) for node in nodes if node.attends] == [
        ("encoder", "encoder"),
        ("decoder", "decoder"),
        ("decoder", "encoder"),
    ]


def test_a_perceiver_has_no_decoder():
    assert tracer.trace(f"{LATENTS}:Perceiver").stacks == ("encoder",)
