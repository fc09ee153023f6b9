"""What a model's inputs may be, to judge by its layers: tokens, vectors, an image or a sound."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, product
from math import isqrt
from pathlib import Path

from torch import nn

from tracer.config.schema import Config
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import IMAGE, is_named
from tracer.user_models.calling.masks import Side
from tracer.user_models.calling.project_settings import example_shapes
from tracer.user_models.calling.sizes import SMALL, constant_sizes, own_sizes, settings, size_name
from tracer.user_models.preserve import submodules, tensors

_USUAL_IMAGES = (32, 28, 224, 64)
_SIDES = (("height", "width"), ("h", "w"))  # of an image or a patch
_MOST_WIDTHS = 5
_MOST_ADDED_TOKENS = 11  # special ones, or enough to round 53 up to 64
LONGEST = 4096  # of the fixed lengths that are tried


def with_forms(built: Built, call: Call) -> Iterator[Call]:
    """Yield the call with each kind of input that the model may read, the likeliest first."""
    tokens = token_vocabs(built, call)
    vectors: dict[Side, int | None] = dict.fromkeys(tokens)
    first, role = next(iter(call.roles.items()))
    if role == "target" and call.methods == ("forward",):
        tokens["source"] = None  # a decoder on its own, which is given the encoder's output
    mixed = {**tokens, "source": None} if has_tokens(built) else vectors
    signals = [replace(call, vocabs=mixed, signal=shape) for shape in _signals(built, first)]
    widths = _input_widths(built)
    others = [replace(call, vocabs=mixed, features=width) for width in widths]
    plain = [replace(call, vocabs=vocabs) for vocabs in (tokens, mixed, vectors)]
    if not has_tokens(built):
        plain.reverse()
    says_signal = is_named(first, IMAGE + "|input_features") or not has_tokens(built)
    yield from signals if says_signal else ()
    first_form, *later = {str(form.vocabs): form for form in plain}.values()
    is_stated = int(_stated_width(built) in widths)  # then it is the first of them
    likeliest = [first_form, *others[:is_stated]]
    yield from likeliest if has_tokens(built) else likeliest[::-1]
    yield from (*later, *others[is_stated:])
    if len(tokens) == 2:  # both sides may be series, with the same features or with their own
        pairs = sorted(product(widths[:3], repeat=2), key=lambda pair: pair[0] != pair[1])
        yield from (replace(call, vocabs=vectors, features=n, target_features=m) for n, m in pairs)
    if len(tokens) == 2 and tokens["source"] and has_tokens(built):  # text to speech
        spoken = {**tokens, "target": None}
        yield from (replace(call, vocabs=spoken, target_features=n) for n in (*widths, 0))
    yield from () if says_signal else signals
    if (home := built.constants.get("__file__")) and not has_tokens(built):
        shapes = dict.fromkeys(shape[1:] for shape in example_shapes(Path(str(home))))
        yield from (replace(call, vocabs=vectors, signal=s) for s in islice(shapes, _MOST_WIDTHS))
    # One vector an example, such as an image's features for a caption.
    if len(tokens) == 2 or not has_tokens(built):
        for width in (*widths, call.width):
            yield replace(call, vocabs=mixed, signal=(width,))


def _tables(built: Built) -> list[int]:
    """Return the rows of each table that may hold tokens."""
    return [
        part.num_embeddings
        for path, part in submodules(built.module).items()
        if isinstance(part, nn.Embedding) and not is_named(path, ".*(pos|wpe|type|seg|rel|place).*")
    ]


def has_tokens(built: Built) -> bool:
    """Whether it has a table of tokens. A part may hold a config with a vocabulary, and none."""
    vocabs = [value for size, value in built.sizes.items() if "vocab" in size]
    rows = (n for tensor in tensors(built.module).values() for n in tensor.shape)
    is_large = any(0 <= n - vocab <= _MOST_ADDED_TOKENS for n in rows for vocab in vocabs)
    return is_large or bool(_tables(built))


def token_vocabs(built: Built, call: Call) -> dict[Side, int | None]:
    """Return each input's likely vocabulary. A trial pass then shows the table that it reads."""
    sizes, tables = built.sizes, _tables(built)
    # Raw parameters state no sizes, but an embedding is the first matrix of nearly any model.
    matrices = [len(t) for t in tensors(built.module).values() if t.ndim == 2 and t.requires_grad]
    shared = sizes.get("vocab") or next(iter(tables + matrices), SMALL["vocab"])
    vocabs: dict[Side, int | None] = {"source": sizes.get("src_vocab") or shared}
    if "target" in call.roles.values():
        vocabs["target"] = sizes.get("tgt_vocab") or sizes.get("vocab") or [shared, *tables][-1]
    return vocabs


def _stated_width(built: Built) -> int | None:
    return built.sizes.get("input") or built.sizes.get("channels")


def _input_widths(built: Built) -> list[int]:
    """Return the widths, other than the model's own, that its layers read."""
    parts = submodules(built.module).values()
    names = ("in_features", "input_size", "in_channels")
    widths = [_stated_width(built), *(vars(p).get(name) for p in parts for name in names)]
    own = model_width(built)
    others = (n for n in widths if type(n) is int and n not in (0, own))
    return [*dict.fromkeys(others)][:_MOST_WIDTHS]


def _signals(built: Built, argument: str) -> Iterator[tuple[int, ...]]:
    """Yield the shapes that one image or one spectrogram may have."""
    config = getattr(built.module, "config", None)
    if isinstance(config, Config) and (image := config.image):
        yield image.channels, image.height, image.width
        return
    parts = submodules(built.module).values()
    first = next((p for p in parts if isinstance(p, nn.Conv1d | nn.Conv2d)), None)
    pairs = _image_settings(built)
    if isinstance(first, nn.Conv2d) or pairs or is_named(argument, IMAGE):
        stated = first.in_channels if first else built.sizes.get("channels")
        patch = pairs.get("patch_size") or (first.stride if first else ())
        for size in dict.fromkeys(_image_sizes(built, pairs.get("image_size"), patch)):
            yield from ((channels, *size) for channels in ([stated] if stated else [3, 1]))
    elif first and first.in_channels != model_width(built):
        if isinstance(config, Config):
            positions = config.for_stack("encoder").max_len
        else:
            positions = getattr(config, "max_source_positions", 0)
        yield first.in_channels, 2 * (positions or usual_lengths(built)["source"])


def _image_settings(built: Built) -> dict[str, tuple[int, ...]]:
    """Return the image's size and a patch's as (height, width), where they are stated."""
    parts = submodules(built.module).values()
    found = [*built.arguments.items(), *built.sizes.items()]
    found += [item for part in parts for item in settings(part).items()]
    found += [(name, p.default) for name, p in parameters(type(built.module)).items()]
    given = dict(found[::-1])
    for name, sides in product(("image", "img", "im", "patch"), _SIDES):
        found.append((f"{name}_size", [given.get(f"{name}_{side}") for side in sides]))
    pairs: dict[str, tuple[int, ...]] = {}
    for name, value in found:
        pair = tuple(value[-2:]) if isinstance(value, tuple | list) else (value, value)
        is_pair = len(pair) == 2 and all(type(size) is int for size in pair)
        if is_pair and (size := size_name(name)) in ("image_size", "patch_size"):
            pairs.setdefault(str(size), pair)
    return pairs


def _image_sizes(
    built: Built, stated: tuple[int, ...] | None, patch: tuple[int, ...]
) -> Iterator[tuple[int, ...]]:
    if stated:
        yield stated
        return
    for rows in _position_rows(built) if patch else ():  # a class token or two may come first
        if (side := isqrt(rows)) > 1 and rows - side**2 <= 2:
            yield side * patch[0], side * patch[-1]
    own = constant_sizes(built.constants).get("image_size")
    yield from ((side, side) for side in (own, *_USUAL_IMAGES) if side)


def _position_rows(built: Built) -> list[int]:
    """Return the rows of each table that may hold positions."""
    held = tensors(built.module).items()
    tables = (t for path, t in held if is_named(path, r".*(pos|wpe|place).*|(.*_)?pe(_.*)?"))
    return [rows for t in tables if t.ndim > 1 and (rows := t.numel() // (t.shape[-1] or 1)) > 1]


def _mask_rows(built: Built) -> list[int]:
    held = (t for t in tensors(built.module).values() if t.ndim > 1 and not t.requires_grad)
    return [t.shape[-1] for t in held if t.shape[-1] == t.shape[-2]]


def model_width(built: Built) -> int:
    """Return d_model. Failing that, a norm's or a linear layer's weight ends with its width."""
    if built.sizes.get("d_model"):
        return built.sizes["d_model"]
    weights = (t for t in tensors(built.module).values() if t.ndim and t.is_floating_point())
    weights = (t for t in weights if t.shape[-1] > 1)  # one gain may serve for all features
    learned_first = sorted(weights, key=lambda tensor: not tensor.requires_grad)
    if "d_k" in built.sizes and not any(tensor.requires_grad for tensor in learned_first):
        return built.sizes["d_k"]
    return next((tensor.shape[-1] for tensor in learned_first), SMALL["d_model"])


def usual_lengths(built: Built) -> dict[str, int]:
    """Return sizes unlike the model's own, and two apart: some models drop the last token."""
    taken, lengths, least = own_sizes(built.module), {}, 5
    for name in ("batch", "target", "source"):
        lengths[name] = next(size for size in count(least) if size not in taken)
        least = lengths[name] + 2
    # Where no limit is stated, a short table or a small square mask may well set one.
    rows = _position_rows(built) + _mask_rows(built)
    limit = built.sizes.get("max_len") or min((n for n in rows if n > 5), default=least)
    if lengths["source"] > limit:
        return with_lengths(built, limit, max(limit - 2, 1))
    return lengths


def with_lengths(built: Built, source: int, target: int) -> dict[str, int]:
    """Return these lengths, with a batch size that can't be taken for either."""
    taken = own_sizes(built.module) | {source - 1, source, target - 1, target}
    batch = next(size for size in count(3) if size not in taken)
    return {"batch": batch, "target": target, "source": source}


def fixed_lengths(built: Built, width: int) -> list[int]:
    """Return the lengths that a model may insist on, from its sizes, its file and its tables."""
    named = {**built.constants, **built.arguments}.items()
    stated = [value for name, value in named if size_name(name) == "max_len"]
    rows = [n - extra for n in _position_rows(built) for extra in (0, 1)]
    flat = [n // width for n in _input_widths(built) if n % width == 0]  # a head may read them all
    lengths = (built.sizes.get("max_len"), *stated, *_mask_rows(built), *rows, *flat)
    return [*dict.fromkeys(n for n in lengths if type(n) is int and 0 < n <= LONGEST)]
