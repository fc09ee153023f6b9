"""Two models whose layers run on learned queries: a detector and a Perceiver."""

import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self, num_classes, d_model, heads, layers, norm_first=False):
        super().__init__()
        self.stem = nn.Conv2d(3, d_model, 8, 8)
        self.places = nn.Parameter(torch.randn(16, d_model))
        self.objects = nn.Parameter(torch.randn(10, d_model))
        self.body = nn.Transformer(
            d_model, heads, layers, layers, 100, batch_first=True, norm_first=norm_first
        )
        self.head = nn.Linear(d_model, num_classes)

    def forward(self, images):
        x = self.stem(images).flatten(2).mT + self.places
        return self.head(self.body(x, self.objects.expand(len(x), -1, -1)))


class Block(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.reads, self.mixes = (nn.MultiheadAttention(d, heads, batch_first=True) for _ in "ab")
        self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))

    def forward(self, x, tokens):
        x = x + self.reads(self.norms[0](x), tokens, tokens)[0]
        x = x + self.mixes(y := self.norms[1](x), y, y)[0]
        return x + self.mlp(self.norms[2](x))


class Perceiver(nn.Module):
    def __init__(self, vocab_size, d_model, heads, layers, num_classes):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, d_model), nn.Embedding(50, d_model)
        self.latents = nn.Parameter(torch.randn(10, d_model))
        self.blocks = nn.ModuleList(Block(d_model, heads) for _ in range(layers))
        self.head = nn.Linear(d_model, num_classes)

    def forward(self, ids):
        tokens = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.latents.repeat(len(ids), 1, 1)
        for block in self.blocks:
            x = block(x, tokens)
        return self.head(x.mean(1))
