"""Small right models, as source text, so that a test can plant a bug or change a signature."""

from textwrap import dedent

import tracer

LAYER = """
import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.wide = nn.Sequential(nn.Linear(width, 70), nn.GELU(), nn.Linear(70, width))

    def forward(self, x, keep=None):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if keep is not None:
            scores = scores.masked_fill(keep == 0, -1e9)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.wide(self.second(x))
"""

NET = """
class Net(nn.Module):
    def __init__(self, vocab_size, d_model, heads, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(40, d_model)
        self.layers = nn.ModuleList(Layer(d_model, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(d_model), nn.Linear(d_model, vocab_size)

    def forward(self, ids):
        length = ids.shape[1]
        keep = torch.ones(length, length).tril()
        x = self.words(ids) + self.places(torch.arange(length))
        for layer in self.layers:
            x = layer(x, keep)
        return self.head(self.norm(x))
"""

WHOLE = """
class Whole(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids):
        return self.encoder(ids)
"""
SIZES = "vocab_size, d_model, heads, layers"


def written(folder, *edits, more="", name="Net"):
    """Write the decoder with each (old, new) pair of edits made, and return it as a target."""
    source = LAYER + NET
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    (folder / "net.py").write_text(source + dedent(more))
    return f"{folder / 'net.py'}:{name}"


def flagged(target, **stated):
    """Return the status of each probe that failed, warned or could not run."""
    results = tracer.check(target, **stated).results
    return {r.name: r.status for r in results if r.status in ("fail", "warn") or r.is_undecided}
