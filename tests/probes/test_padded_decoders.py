"""A decoder must stay causal when it is given a padding mask."""

import pytest

from tests.calling.models import flagged, written

TRIANGLE = "keep = torch.ones(length, length).tril()"
KEYS = "attention_mask[:, None, None, :]"


@pytest.mark.parametrize(
    ("when", "then", "found"),
    [
        ("", f"keep * {KEYS}", {}),
        ("", KEYS, {"future_leak": "fail"}),
        (" and not attention_mask.all()", KEYS, {"future_leak": "fail"}),
        ("", "attention_mask", {}),  # this one is the whole mask, with its caller's triangle
    ],
)
def test_a_padding_mask_may_not_replace_the_causal_one(when, then, found, tmp_path):
    masking = f"{TRIANGLE}\n        if attention_mask is not None{when}:\n            keep = {then}"
    target = written(tmp_path, "self, ids", "self, ids, attention_mask=None", TRIANGLE, masking)
    assert flagged(target) == found


@pytest.mark.parametrize(
    ("arguments", "keep", "leaks"),
    [
        ("prefix_mask=None", "keep + prefix_mask[:, None, None, :]", False),
        ("attnMask=None", "attnMask[:, None, None, :]", True),
        ("lengths=None", "torch.arange(length) < lengths[:, None, None, None]", True),
        ("attention_mask=None", f"{KEYS} * (keep if self.training else 1)", True),
    ],
)
def test_only_padding_counts_in_any_form_and_mode(arguments, keep, leaks, tmp_path):
    name = arguments.partition("=")[0]
    masking = f"{TRIANGLE}\n        if {name} is not None:\n            keep = {keep}"
    target = written(tmp_path, "self, ids", f"self, ids, {arguments}", TRIANGLE, masking)
    assert ("future_leak" in flagged(target)) == leaks


def test_a_decoder_that_keeps_a_state_needs_no_mask_outside_training(tmp_path):
    masking = (
        "keep = torch.ones(length, length)\n"
        "        keep = keep.tril() if self.training else keep\n"
        f"        keep = keep if attention_mask is None else keep * {KEYS}"
    )
    forward = "def init_state(self): ...\n\n    def forward(self, ids, attention_mask=None"
    target = written(tmp_path, "def forward(self, ids", forward, TRIANGLE, masking)
    assert "future_leak" not in flagged(target, causal=True)
