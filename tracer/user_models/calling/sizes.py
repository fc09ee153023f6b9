"""Which size a constructor's argument stands for, and a small value for it."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from inspect import Parameter

from msgspec import Struct
from msgspec.structs import asdict
from torch import nn

from tracer.config.spellings import canonical
from tracer.user_models.calling import conventions
from tracer.user_models.calling.conventions import is_named, meaning, snake_case
from tracer.user_models.preserve import submodules, tensors

SMALL = {
    "vocab": 53,
    "src_vocab": 59,
    "tgt_vocab": 61,
    "d_model": 48,
    "heads": 4,
    "kv_heads": 2,
    "d_ff": 80,
    "layers": 3,  # a first, a middle and a last
    "encoder_layers": 2,
    "decoder_layers": 3,
    "max_len": 32,
    "classes": 23,
}
"""They all differ, so that one can't pass for another. d_k is d_model / heads."""

DEPTHS = ("layers", "encoder_layers", "decoder_layers")
_ANY_LAYERS = re.compile("features|channels|num_embeddings|embedding_dim")  # not the model's own


def size_name(argument: str, others: Collection[str] = ()) -> str | None:
    """Return our name for the size that an argument gives, which may depend on the others."""
    size = _spelled(argument)
    beside = {_spelled(other) for other in others if other != argument}
    if size == "hidden" or argument == "hidden_size":
        return "d_ff" if "d_model" in beside and "d_ff" not in beside else "d_model"
    if size in ("input", "output"):  # a whole model's differ from its width, and a part's don't
        has_all = beside & {"pad", "classes", *DEPTHS} or beside >= {"heads", "d_ff", "max_len"}
        is_whole = beside & {"d_model", "hidden"} and has_all
        return size if is_whole or "mel" in argument else "d_model"
    if argument == "C" and "vocab" in beside:  # as in (B, T, C)
        return "d_model"
    if argument == "channels" and not beside & {"image_size", "patch_size"}:
        return "d_model"
    return size


@cache
def _spelled(argument: str) -> str | None:
    word = canonical(snake_case(argument))
    if word in SMALL or word in conventions.SIZES:
        return word
    if any(is_named(word, rule) for rule in conventions.VALUES):
        return None
    size = meaning(word, conventions.SIZES)
    if size is None and (bare := re.sub(conventions.STACK, "", word)) != word:
        return _spelled(bare)
    return size or None


def small_values(given: Mapping[str, object]) -> dict[str, object]:
    """Return a value for every size, chosen to fit those that are given."""
    known = {name: value for name, value in given.items() if type(value) is int and value > 0}
    d_model, d_k = known.get("d_model"), known.get("d_k", SMALL["d_model"] // SMALL["heads"])
    heads = known.get("heads") or next(h for h in (4, 2, 3, 5, 1) if (d_model or h) % h == 0)
    d_model = d_model or heads * d_k
    image_size = known.get("image_size", 4 * known.get("patch_size", 8))
    values = {
        "d_model": d_model,
        "heads": heads,
        "kv_heads": SMALL["kv_heads"] if heads % SMALL["kv_heads"] == 0 else 1,
        "d_k": d_model // heads,
        "d_v": known.get("d_k", d_model // heads),
        "d_ff": max(SMALL["d_ff"], 2 * d_model - 16),
        "input": known.get("src_vocab", SMALL["src_vocab"]),
        "output": known.get("tgt_vocab", SMALL["tgt_vocab"]),
        "image_size": image_size,
        "patch_size": image_size // 4 if image_size % 4 == 0 else 1,
        "channels": 3,
        "pad": 0,
        "tgt_pad": 3,  # unlike the source's, so that one side masked by the other's id shows
    }
    return {**SMALL, **values, "dropout": 0.1, **given}


def usual_value(argument: str) -> object:
    """Return a value for a required argument that is no size, or else Parameter.empty."""
    values = (value for rule, value in conventions.VALUES.items() if is_named(argument, rule))
    return next(values, Parameter.empty)


def stand_in(name: str) -> object | None:
    """Return a value for a global that can't be computed, such as the size of a missing corpus."""
    value = small_values({})[size] if (size := size_name(name)) else usual_value(name)
    return None if value is Parameter.empty else value


def read_sizes(module: nn.Module) -> dict[str, int]:
    """Return the sizes that a model states in its config or its attributes. The outermost wins."""
    sizes: dict[str, int] = {}
    for part in submodules(module).values():
        for name, value in settings(part).items():
            if isinstance(value, int) and type(value) is not bool and value >= 0 and len(name) > 1:
                size = _spelled(name)
                if size and not _ANY_LAYERS.search(name):
                    sizes.setdefault("d_model" if size == "hidden" else size, int(value))
    return sizes


def constant_sizes(names: Mapping[str, object]) -> dict[str, int]:
    """Return the sizes among a file's constants, such as PAD_IDX. A lone letter is left out."""
    constants = [name for name, value in names.items() if type(value) is int and len(name) > 1]
    sizes = ((size_name(name, constants), names[name]) for name in reversed(constants))
    return {size: value for size, value in sizes if size and isinstance(value, int)}


def settings(module: nn.Module) -> dict[str, object]:
    """Return a module's plain attributes and its config's. A table's keys come as `table_key`."""
    found = dict(vars(module))
    for holder in ("config", "cfg", "args", "params"):
        for name, value in _fields(vars(module).get(holder)).items():
            found[name] = value
            if isinstance(value, Struct):
                found |= {f"{name}_{key}": item for key, item in _fields(value).items()}
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _fields(config: object) -> dict[str, object]:
    if isinstance(config, Mapping):
        return {str(key): value for key, value in config.items()}
    return asdict(config) if isinstance(config, Struct) else getattr(config, "__dict__", {})


def own_sizes(module: nn.Module) -> set[int]:
    """Return every number that may turn up as the size of an axis. A layer's index is none."""
    values: dict[tuple[type, str], set[int]] = {}
    for part in submodules(module).values():
        for name, value in settings(part).items():
            if type(value) is int:
                values.setdefault((type(part), name), set()).add(value)
    stated = {value for own in values.values() if len(own) <= 2 for value in own}
    return stated | {size for tensor in tensors(module).values() for size in tensor.shape}
