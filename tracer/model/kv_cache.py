"""The KV cache: earlier tokens' keys and values never change, so each is computed once."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class AttentionCache:
    """What one attention remembers. Positions run along each tensor's last axis but one."""

    held: tuple[Tensor, ...] = ()

    def extend(self, *new: Tensor, window: int | None = None) -> tuple[Tensor, ...]:
        """Add the new positions, and return all that they may attend to."""
        if self.held:
            keep = None if window is None else window - 1
            pairs = zip(self.held, new, strict=True)
            new = tuple(torch.cat([last(old, keep), more], dim=-2) for old, more in pairs)
        # A slice would keep the whole tensor in memory, so copy what a window leaves.
        self.held = new if window is None else tuple(last(x, window).clone() for x in new)
        return new


@dataclass
class LayerCache:
    self_attention: AttentionCache = field(default_factory=AttentionCache)
    cross_attention: AttentionCache = field(default_factory=AttentionCache)


@dataclass
class KVCache:
    length: int = 0  # how many positions the decoder has read
    layers: defaultdict[int, LayerCache] = field(default_factory=lambda: defaultdict(LayerCache))


def last(x: Tensor, count: int | None) -> Tensor:
    return x if count is None else x[..., max(x.shape[-2] - count, 0) :, :]
