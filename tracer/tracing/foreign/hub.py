"""A Hugging Face family that we don't model, traced from transformers' own code for it."""

from typing import Any

import transformers
from msgspec.structs import replace

from tracer import limits
from tracer.errors import InputError, UnknownFamily, blame
from tracer.tracing.foreign.calling import Call, Role
from tracer.tracing.foreign.construct import Built, parameters
from tracer.tracing.foreign.failure import FAILURES, contained, describe
from tracer.tracing.foreign.hollow import Unallocated
from tracer.tracing.foreign.masks import Side
from tracer.tracing.foreign.preserve import random_state_kept
from tracer.tracing.foreign.sizes import read_sizes
from tracer.tracing.foreign.trace import trace_built
from tracer.tracing.plan import Planner, Request
from tracer.tracing.trace import Trace

# These name code to fetch: a repository's own, a kernel, or a quantiser.
_NEVER = ("auto_map", "implementation", "quantization_config")
_HEADS = ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING")


def trace_family(name: str, unknown: UnknownFamily, request: Request, planner: Planner) -> Trace:
    family = str(unknown.data["model_type"])
    if family not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{unknown}. Nor does transformers {transformers.__version__} have it, and a "
            "repository's own code is never run"
        )
    with blame(name):
        model = _build(family, unknown.data)
    built = Built(model, type(model).__name__, read_sizes(model), {})
    trace = trace_built(built, request, name, planner, _call(built))
    if not trace.error and not any(node.attends for node in trace.whole.tree.walk()):
        raise InputError(f"{name}: {family} has no softmax attention, so it is not a Transformer")
    label = (
        f"tracer doesn't model the {family} family: this is {type(model).__name__} from "
        f"transformers {transformers.__version__}, traced as code."
    )
    return replace(trace, notes=(label, *trace.notes))


def _call(built: Built) -> Call:
    """All of transformers' text models are called alike, so there is nothing to find out."""
    model: Any = built.module
    roles: dict[str, Role] = {"input_ids": "source"}
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters(model.forward):
        roles["decoder_input_ids"] = "target"
    vocab = model.config.get_text_config().vocab_size
    sides: tuple[Side, ...] = ("source", "target")[: len(roles)]
    fixed = {"use_cache": False}
    return Call(
        model, roles, dict.fromkeys(sides, vocab), {}, 0, pad=built.sizes.get("pad"), fixed=fixed
    )


def _build(family: str, data: dict[str, object]) -> Any:
    config_class = transformers.CONFIG_MAPPING[family]
    model_class = _model_class(config_class, data.get("architectures"))
    if model_class.main_input_name != "input_ids":
        raise InputError(
            f"tracer doesn't model {family}, and traces such a family only if it reads text; "
            f"this reads {model_class.main_input_name}"
        )
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with contained(), random_state_kept():
        try:
            config = config_class(**_settings(data), **plain)
            with Unallocated():
                return model_class(config)
        except InputError:
            raise
        except FAILURES as error:
            raise InputError(f"transformers can't build this {family}: {describe(error)}") from None


def _model_class(config_class: type, named: object) -> Any:
    """The class that the file names; if it names none, the family's language model."""
    if isinstance(named, list) and named:
        found = getattr(transformers, str(named[0]), None)
        if getattr(found, "config_class", None) is config_class:
            return found
        raise InputError(f"transformers has no {named[0]} for this family; correct architectures")
    for mapping in (getattr(transformers, head) for head in _HEADS):
        if config_class in mapping and isinstance(found := mapping[config_class], type):
            return found
    raise InputError("architectures is missing; add the name of the model's class")


def _settings(data: dict[str, object]) -> dict[str, object]:
    for key, value in data.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int) and value > limits.LAYERS:
            raise InputError(f"{key} is over the limit of {limits.LAYERS:,}")
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in data.items()
        if not any(word in key for word in _NEVER)
    }
