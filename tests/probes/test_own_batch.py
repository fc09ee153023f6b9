"""The user's own batch is judged by the padding that it has."""

import pytest
import torch
from torch import nn

import tracer


class Reviews(nn.Module):
    def __init__(self, padding_idx=0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 32, padding_idx), nn.Embedding(32, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, 3)

    def forward(self, ids, padding_mask=None):
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1)))
        return self.head(self.layer(x, src_key_padding_mask=padding_mask)[:, 0])


def batch(pad):
    ids = torch.arange(4, 44).view(4, 10)
    return ids if pad is None else ids.where(torch.arange(10) < ids[:, :1] // 5 + 4, pad)


def padding_leak(report):
    return next(result for result in report.results if result.name == "padding_leak")


@pytest.mark.parametrize(
    ("stated", "pad", "hidden", "fails"),
    [
        (0, 0, 0, False),
        (0, 0, 1, True),
        (None, 1, 0, True),
        (None, None, 0, False),
        (0, 0, None, True),
        (0, None, None, False),
    ],
)
def test_a_scripts_mask_must_hide_its_padding(stated, pad, hidden, fails):
    model, ids = Reviews(stated), batch(pad)
    with tracer.watch() as step:
        logits = model(ids, None if hidden is None else ids == hidden)
        nn.functional.cross_entropy(logits, torch.tensor([0, 1, 2, 0])).backward()
    assert (padding_leak(tracer.check(step)).status == "fail") == fails


def test_an_example_with_no_padding_needs_no_mask():
    assert tracer.check(Reviews(), inputs=batch(None)).passed
    assert padding_leak(tracer.check(Reviews(), inputs=batch(0))).status == "fail"
