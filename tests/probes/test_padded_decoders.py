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
