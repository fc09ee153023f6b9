"""What a run with trained weights gave, as plain data. Tokens are users' text: escape them."""

from msgspec import Struct


class Candidate(Struct, frozen=True):
    """A token, or a class, with the probability that the model gave it."""

    id: int
    text: str
    probability: float


class Prediction(Struct, frozen=True):
    """One step of inference, or one position in training."""

    reads: str  # the token at this position; in inference, the newest one
    likeliest: tuple[Candidate, ...]
    chosen: Candidate | None = None  # in inference the token chosen, in training the label
    loss: float | None = None  # −log p(label)


class AttentionMap(Struct, frozen=True):
    """One attention's weights. In inference, a row comes from the step that read its token."""

    path: str  # as in the tree: decoder.layers.0.cross_attention
    layer: int
    queries: tuple[str, ...]  # the rows' tokens
    keys: tuple[str, ...]  # the columns' tokens
    heads: tuple[int, ...]  # the heads that `weights` holds: all, or the one asked for
    weights: list[list[list[float]]]  # head, query, key; to four decimals


class Values(Struct, frozen=True):
    tokens: tuple[str, ...]  # the source, or the prompt, as the tokenizer split it
    predictions: tuple[Prediction, ...]
    maps: tuple[AttentionMap, ...]  # in the order in which they ran
    loss: float | None = None  # in training, the mean over the positions
    output: str | None = None  # in inference, the text that was generated
    ended: bool = False  # whether the end token came before the steps ran out
    temperature: float = 0.0  # 0 is argmax
    seed: int | None = None
