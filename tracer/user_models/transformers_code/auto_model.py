"""Build the model that a file describes, without its weights, and find the part that reads text."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers
from huggingface_hub import constants as hub
from torch import Tensor, nn

from tracer import limits
from tracer.errors import InputError
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.feed import Role
from tracer.user_models.calling.masks import Side
from tracer.user_models.failure import FAILURES, contained, describe
from tracer.user_models.graph.shape_only import Unallocated
from tracer.user_models.preserve import random_state_kept

# These name code to fetch: a repository's own, a kernel, or a quantiser.
_NEVER = ("auto_map", "implementation", "quantization_config", "remote_code")
_KINDS = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MASKED_LM")
_MAPPINGS = (*(f"MODEL_FOR_{kind}_MAPPING" for kind in _KINDS), "MODEL_MAPPING")
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


@contextmanager
def without_the_hub() -> Iterator[None]:
    """Keep transformers from fetching a backbone's config or a kernel, and from logging."""
    verbosity = transformers.logging.get_verbosity()
    with contained(), random_state_kept(), patch.object(hub, "HF_HUB_OFFLINE", True):
        os.environ["USE_HUB_KERNELS"] = "NO"  # `contained` puts the environment back
        transformers.logging.set_verbosity(logging.CRITICAL)
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)


def build_model(family: str, data: dict[str, Any]) -> Any:
    """Return the class that the file names, built with its large weights unallocated."""
    config_class: Any = transformers.CONFIG_MAPPING[family]
    model_class = _model_class(config_class, data)
    try:
        config = config_class(**_settings(data), **_PLAIN)
        _refuse_ignored_sizes(config, data)
        if getattr(config, "default_language", "") is None:  # each language has equal adapters
            config.default_language = config.languages[0]
        with Unallocated():
            return _built(model_class, config)
    except InputError:
        raise
    except FAILURES as error:
        raise InputError(f"transformers can't build this {family}: {describe(error)}") from None


def _refuse_ignored_sizes(config: Any, data: dict[str, Any]) -> None:
    """Raise if a file has its sizes at the top, where transformers reads them from text_config."""
    if "text_config" in data or "text_config" not in config.sub_configs:
        return
    for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
        if key in data and getattr(config.text_config, key, data[key]) != data[key]:
            raise InputError(f"transformers would ignore {key} here; put it under text_config")


def _built(model_class: Any, config: Any) -> Any:
    try:
        return model_class(config)
    except ImportError:  # a vision tower needs a library, such as timm, that its text doesn't
        text = config.get_text_config()
        if text is config or type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
        text_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
        return text_class(text)


def _model_class(config_class: Any, data: dict[str, Any]) -> Any:
    """Return the class that the file names, or else the family's language model."""
    mappings = (getattr(transformers, name) for name in _MAPPINGS)
    usual: list[Any] = [mapping[config_class] for mapping in mappings if config_class in mapping]
    usual = [found for found in usual if not isinstance(found, tuple)]
    if not (isinstance(named := data.get("architectures"), list) and named):
        if not usual:
            raise InputError("architectures is missing; add the name of the model's class")
        return usual[0]
    name = str(named[0])
    found = getattr(transformers, name, None)
    own = getattr(found, "config_class", None)
    if found in usual or own is config_class or own in config_class.sub_configs.values():
        return found
    # transformers runs some families, such as exaone, with another family's classes.
    bare = "Model" if name.endswith("Model") else ""
    head = name[name.rfind("For") :] if "For" in name else bare
    for lender in usual:
        prefix = lender.config_class.__name__.removesuffix("Config")
        if lender.config_class is not config_class and head:
            return getattr(transformers, prefix + head, None) or lender
    writers = [own for own in usual if own.can_generate()]
    if not found and writers and name.endswith(("ForCausalLM", "ForConditionalGeneration")):
        return writers[0]  # the file names its repository's own class for the same model
    raise InputError(f"transformers has no {name} for this family; correct architectures")


def _settings(data: dict[str, object]) -> dict[str, object]:
    for key, value in data.items():
        is_depth = str(key).endswith(("layer", "layers", "depth"))
        if is_depth and isinstance(value, int) and value > limits.LAYERS:
            raise InputError(f"{key} is over the limit of {limits.LAYERS:,}")
    # Sinkhorn's rounds change no shape and have no product, but are most of a layer's operations.
    data = data | {key: 1 for key in data if str(key).endswith("sinkhorn_iters")}
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in data.items()
        if not any(word in str(key) for word in _NEVER)
    }


class _TextCall(Call):
    """Passes on every argument, since a model may take some among its `**kwargs`."""

    def invoke(self, arguments: Mapping[str, object]) -> object:
        return self.module(**arguments)


class _LongerCall(_TextCall):
    """For a model that pools positions, which a very short input leaves none of."""

    def nearest(self, batch: int, source_len: int, target_len: int) -> tuple[int, int, int]:
        return batch, 4 * source_len, 4 * target_len


def ways_to_call(model: Any) -> Iterator[Call]:
    """Yield the ways to run a model: whole, or else the language model inside it.

    transformers' models are called alike, so there is nothing to find out.
    """
    config = model.config
    is_image = hasattr(config, "num_channels") and hasattr(config, "image_size")
    if model.main_input_name == "pixel_values" and is_image and not config.sub_configs:
        size = config.image_size
        image = (config.num_channels, *(size if isinstance(size, Sequence) else (size, size)))
        yield Call(model, {"pixel_values": "source"}, {"source": None}, {}, 0, signal=image)
    for part in model.modules():
        if part is model or (config.sub_configs and _writes(part)):
            yield from _text_calls(part)


def _writes(model: Any) -> bool:
    if not isinstance(model, transformers.PreTrainedModel):
        return False
    return model.can_generate() or getattr(model, "lm_head", None) is not None


def _text_calls(model: Any) -> Iterator[Call]:
    taken = parameters(model.forward)
    if "input_ids" not in taken or not (table := _token_table(model)):
        return
    roles: dict[str, Role] = {"input_ids": "source"}
    vocabs: dict[Side, int | None] = {"source": len(table.weight)}
    if "decoder_input_ids" in taken:
        roles["decoder_input_ids"], vocabs["target"] = "target", vocabs["source"]
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    for kind in (_TextCall, _LongerCall):
        yield kind(model, roles, vocabs, {}, 0, pad=pad, fixed={"use_cache": False})


def _token_table(model: Any) -> Any:
    found: Any
    try:
        found = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        found = None
    if isinstance(getattr(found, "weight", None), Tensor) and found.weight.ndim == 2:
        return found
    tables = (found if isinstance(found, nn.Module) else model).modules()
    return next((part for part in tables if getattr(part, "num_embeddings", 0)), None)


def text_model(model: Any) -> str | None:
    """Return the path of a multimodal model's text model, or None if it has no other."""
    config = model.config
    text = config.get_text_config()
    others = (getattr(config, name, None) for name in config.sub_configs)
    towers = [own for own in others if own is not None and own is not text]
    inner = {
        path: part
        for path, part in model.named_modules()
        if path and isinstance(part, transformers.PreTrainedModel)
    }
    if not any(part.config is tower for part in inner.values() for tower in towers):
        towers = [own for own in towers if not config.is_encoder_decoder and text is not config]
    if not towers:
        return None
    table = _token_table(model)
    holders = [path for path, part in inner.items() if table in part.modules()]
    return next(
        (path for path in holders if inner[path].config is text), holders[-1] if holders else None
    )
