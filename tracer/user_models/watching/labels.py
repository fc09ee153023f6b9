"""Read a loss's labels from its gradient, and find how they lie against the input's tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

IGNORED = -1
_AGREEMENT = 0.9  # of positions; a document's end or a masked prompt breaks the pattern at a few
_OFFSETS = (1, 0, 2, -1, 3)


@dataclass(frozen=True)
class Loss:
    """What one loss did with a model's logits."""

    labels: Tensor  # the class that each position is pushed toward, or IGNORED
    classes: int
    cross_entropy: float  # the mean over the positions that count
    location: str | None = None
    wrong_input: str = ""  # what torch's loss function was given, if it is not what it takes


def read_loss(
    loss: Tensor, logits: Tensor, location: str | None = None, wrong_input: str = ""
) -> Loss | None:
    """Return the labels of a loss, or None if it doesn't classify these logits' last axis.

    Raising a position's right logit lowers the loss most, and an ignored one has no gradient.
    That holds however the loss is written.
    """
    if not (loss.requires_grad and logits.requires_grad) or logits.ndim < 2:
        return None
    (gradient,) = torch.autograd.grad(loss.sum(), logits, retain_graph=True, allow_unused=True)
    if gradient is None or not gradient.isfinite().all() or not gradient.any():
        return None
    lowest, labels = gradient.min(-1)
    counts = gradient.ne(0).any(-1)
    # In a regression the pull is spread over the features. Here one class takes most of it.
    share = lowest[counts] / gradient.clamp(max=0).sum(-1)[counts]
    if logits.shape[-1] < 2 or not share.nanmedian() > 0.6:
        return None
    scores = logits.detach()[counts].float()
    mean = torch.nn.functional.cross_entropy(scores, labels[counts]).item()
    labels = labels.masked_fill(~counts, IGNORED).cpu()
    return Loss(labels, logits.shape[-1], mean, location, wrong_input)


def wrong_input(function: str, given: Tensor) -> str:
    """Say what is wrong with the input of `cross_entropy` or `nll_loss`, if anything is."""
    rows = given.detach().movedim(min(1, given.ndim - 1), -1).flatten(0, -2)[:16].float()
    if rows.min() >= 0 and (rows.sum(-1) - 1).abs().max() < 0.02:
        return f"{function} is given probabilities"
    before: list[int] = getattr(given.grad_fn, "_saved_self_sym_sizes", [])  # a view's source
    is_view = given.ndim == 3 and "View" in type(given.grad_fn).__name__ and len(before) > 1
    if is_view and before[-1] == given.shape[1] != given.shape[2] > 1:
        return f"{function} is given logits that were reshaped, and should be transposed"
    if function == "nll_loss" and rows.logsumexp(-1).abs().min() > 0.1:
        return "nll_loss is given logits, not log-probabilities"
    return ""


def offset_of(labels: Tensor, tokens: Tensor) -> int | None:
    """Return k if each position's label is the token k places after it."""
    places = torch.arange(labels.shape[1])
    shares = {}
    for offset in _OFFSETS:
        inside = (places + offset >= 0) & (places + offset < tokens.shape[1])
        own, wanted = labels[:, inside], tokens[:, places[inside] + offset]
        # Padding is its own neighbour, so it would fit any offset.
        counts = (own != IGNORED) & (own != labels.roll(1, 1)[:, inside])
        if counts.sum() >= 4:
            shares[offset] = float((own == wanted)[counts].float().mean())
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best is not None and shares[best] >= _AGREEMENT else None


def are_later_tokens(labels: Tensor, tokens: Tensor) -> bool:
    """Whether the labels are these tokens moved ahead, in either layout, as a decoder's are."""
    tokens = tokens[None] if tokens.ndim == 1 else tokens
    if tokens.ndim != 2 or tokens.numel() != labels.numel():
        return False
    labels, tokens = labels.reshape(tokens.shape), tokens.cpu()
    return any((offset_of(*pair) or 0) > 0 for pair in ((labels, tokens), (labels.T, tokens.T)))


def are_hidden_tokens(labels: Tensor, tokens: Tensor) -> bool:
    """Whether the labels are what one id stands in for, as `[MASK]` does in a masked LM."""
    if tokens.is_floating_point() or tokens.numel() != labels.numel():
        return False
    labels, tokens = labels.flatten(), tokens.flatten().cpu()
    shown = tokens[(labels != IGNORED) & (labels != tokens)]
    if len(shown) < 3 or len(set(tokens.tolist())) < 3:
        return False
    stand_in = shown.mode().values  # BERT shows a random token in place of one in nine
    return bool((shown == stand_in).float().mean() >= 0.7 and (labels != stand_in).all())
