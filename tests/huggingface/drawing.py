"""Unusual config files, drawn from the keys of transformers' own config classes."""

import dataclasses
import json
import os
import random
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from tracer.config.huggingface.importer import FAMILIES

MODEL_TYPES = sorted(FAMILIES)
DRAWS = int(os.environ.get("TRACER_DRAWS", "1"))
BATCH, SOURCE, TARGET = 2, 9, 7
# Classes with two heads, or with weights for an input that the file doesn't describe.
UNMODELLED = re.compile(
    "ForPreTraining|DoubleHeads|MaskedImage|AudioClassification|(Bart|Marian|Whisper)ForCausalLM"
)
ACTIVATIONS = ["relu", "gelu", "gelu_new", "silu", "swish", "quick_gelu", "relu2", "mish", "tanh"]
# Keys that the modelling code reads although the config class doesn't declare them.
UNDECLARED = {
    "head_dim": int,
    "num_labels": int,
    "tie_word_embeddings": bool,
    "token_classification_bias": bool,
    "sliding_window_pattern": int,
    "partial_rotary_factor": float,
    "rotary_pct": float,
    "rope_theta": float,
    "rotary_emb_base": float,
}
# Keys that would only make transformers refuse the file, or run it in some other way.
LEFT_ALONE = re.compile(
    "token_id|dropout|drop$|init|^_(?!remove)|output_|return_dict|is_encoder_decoder|chunk_size"
    "|add_cross_attention|use_cache|summary|mask_|spec_augment|pretraining_tp|jitter|pooler_output"
    "|bidirectional|reorder"
)


def classes(model_type):
    """The names of transformers' model classes for a family."""
    config_class = CONFIG_MAPPING[model_type]
    module = config_class.__module__.replace("configuration_", "modeling_")
    found = vars(__import__(module, fromlist=["_"]))
    return sorted(
        name
        for name in found["__all__"]
        if getattr(found[name], "config_class", None) is config_class
        and re.search("(?<!(?i:PreTrained))Model$|For[A-Z]", name)
        and "Pretrained" not in name
    )


def modelled_classes(model_type):
    return [name for name in classes(model_type) if not UNMODELLED.search(name)]


def draw_file(model_type, seed, architecture=None, drop=0.0):
    """A small legal file. `drop` is the chance that a size is left to its default."""
    rng = random.Random(f"{model_type} {seed}")
    config_class = CONFIG_MAPPING[model_type]
    declared = {f.name: f for f in dataclasses.fields(config_class)}
    sizes = _sizes(rng)
    data = {}
    for key in (*declared, *UNDECLARED):
        hint = str(declared[key].type if key in declared else UNDECLARED[key])
        if LEFT_ALONE.search(key) or (key not in declared and rng.random() < 0.6):
            continue
        if key in sizes:
            optional = "None" in hint and key in _MAY_BE_NULL
            if rng.random() >= drop:
                data[key] = None if optional and rng.random() < 0.3 else sizes[key]
        elif "bool" in hint and rng.random() < 0.7:
            data[key] = rng.random() < 0.5
    data["model_type"] = model_type
    data["architectures"] = [architecture or rng.choice(modelled_classes(model_type))]
    _make_legal(data, declared, rng)
    for alias, key in config_class.attribute_map.items():
        if key in data and rng.random() < 0.15:
            data[alias] = data.pop(key)
    return data


_MAY_BE_NULL = {
    *("num_key_value_heads", "q_lora_rank", "n_inner", "intermediate_size", "num_decoder_layers"),
    *("num_kv_heads", "ffn_hidden_size", "word_embed_proj_dim", "decoder_vocab_size"),
    *("layer_types", "mlp_only_layers", "num_ln_in_parallel_attn", "rope_parameters"),
}


def _sizes(rng):
    kv_heads = rng.choice([1, 2, 3])
    heads = kv_heads * rng.choice([1, 2, 4])
    d_model, layers = heads * rng.choice([8, 16]), rng.randint(1, 7)
    experts = rng.choice([4, 6, 8])
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 3.0, "factor": 4.0}
    stretches = [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "llama3", "original_max_position_embeddings": 32, **llama3},
    ]
    groups = {
        "hidden_size n_embd d_model dim": lambda: d_model,
        "num_attention_heads n_head n_heads num_heads decoder_attention_heads": lambda: heads,
        "num_key_value_heads num_kv_heads encoder_attention_heads": lambda: kv_heads,
        "num_hidden_layers n_layer n_layers num_layers encoder_layers": lambda: layers,
        "decoder_layers num_decoder_layers": lambda: rng.randint(1, 4),
        "vocab_size decoder_vocab_size": lambda: rng.randint(40, 90),
        "intermediate_size n_inner d_ff hidden_dim ffn_dim ffn_hidden_size decoder_ffn_dim "
        "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size embedding_size "
        "word_embed_proj_dim q_lora_rank num_mel_bins query_pre_attn_scalar "
        "relative_attention_max_distance": lambda: rng.randint(9, 40),
        "head_dim d_kv v_head_dim qk_nope_head_dim": lambda: rng.choice([8, 16, 24]),
        "qk_rope_head_dim rotary_dim": lambda: rng.choice([2, 4, 8]),
        "kv_lora_rank": lambda: rng.choice([6, 10]),
        "max_position_embeddings n_positions max_target_positions": lambda: rng.randint(40, 60),
        "max_source_positions relative_attention_num_buckets": lambda: rng.choice([8, 12]),
        "sliding_window window_size": lambda: rng.choice([2, 4, 6, 100]),
        "num_local_experts n_routed_experts num_experts": lambda: experts,
        "num_experts_per_tok n_shared_experts n_group type_vocab_size decoder_sparse_step "
        "num_ln_in_parallel_attn inner_group_num": lambda: rng.randint(1, 2),
        "topk_group": lambda: 1,
        "num_labels sliding_window_pattern num_channels": lambda: rng.randint(1, 5),
        "num_hidden_groups": lambda: rng.randint(1, layers),
        "first_k_dense_replace max_window_layers": lambda: rng.randint(0, layers),
        "mlp_only_layers": lambda: rng.sample(range(layers), rng.randint(0, layers)),
        "layer_types": lambda: rng.choices(["sliding_attention", "full_attention"], k=layers),
        "attention_types": lambda: [[rng.choices(["global", "local"], k=layers), 1]],
        "image_size": lambda: rng.choice([12, 13, [8, 15]]),
        "patch_size": lambda: rng.choice([3, 4, [2, 5]]),
        "hidden_act hidden_activation activation_function activation": lambda: rng.choice(
            ACTIVATIONS
        ),
        "feed_forward_proj": lambda: rng.choice(["", "gated-"]) + rng.choice(ACTIVATIONS),
        "partial_rotary_factor rotary_pct": lambda: rng.choice([0.25, 0.5, 1.0]),
        "rope_theta rotary_emb_base": lambda: rng.choice([50.0, 1e6]),
        "rope_parameters": lambda: rng.choice(stretches),
        "rms_norm_eps layer_norm_eps layer_norm_epsilon": lambda: rng.choice([1e-6, 1e-2]),
        "embedding_multiplier attention_multiplier logits_scaling routed_scaling_factor": lambda: (
            rng.choice([0.5, 3.0])
        ),
    }
    return {key: draw() for keys, draw in groups.items() for key in keys.split()}


def _make_legal(data, declared, rng):
    """Take out the combinations that transformers would build and then fail to run."""
    family, name = data["model_type"], data["architectures"][0]
    data |= {key: 3 for key in declared if key.endswith("_token_id")} | {"pad_token_id": 1}
    if family not in ("phi", "phi3", "stablelm", "gpt_neox"):
        data.pop("partial_rotary_factor", None)
    if family in ("phi3", "gemma3_text"):
        data.pop("rope_parameters", None)
    if family in ("gptj", "falcon", "gpt_neox", "stablelm") or data.get("qk_layernorm"):
        data.pop("head_dim", None)
    if family.startswith("deepseek"):
        data.pop("head_dim", None)
        data["num_key_value_heads"] = None
        data.setdefault("num_experts_per_tok", 2)
    if family.startswith("qwen") and not data.get("use_sliding_window"):
        data.pop("layer_types", None)
    if family == "qwen2_moe" and data.get("num_key_value_heads", 1) is None:
        data["num_key_value_heads"] = 1
    if family == "ministral":
        data.setdefault("head_dim", 8)
    if family == "falcon":
        new = data.get("new_decoder_architecture")
        data |= {"parallel_attn": True} if new else {"num_kv_heads": None}
        data |= {} if new else {"num_ln_in_parallel_attn": None}
    if family in ("t5", "mt5"):  # transformers ties the head whatever the file says
        data.pop("tie_word_embeddings", None)
    if family in ("t5", "mt5", "bart", "marian"):
        data.pop("is_decoder", None)
    if family == "marian" and data.get("tie_word_embeddings") is False:
        data["decoder_vocab_size"] = None
    if name.endswith("QuestionAnswering"):
        data.pop("num_labels", None)
    elif "num_labels" in data and rng.random() < 0.5:
        data["id2label"] = {str(i): f"class {i}" for i in range(data.pop("num_labels"))}


def read_config(data, folder):
    """As transformers reads the file from disk."""
    (folder / "config.json").write_text(json.dumps(data))
    return AutoConfig.from_pretrained(folder)


def build(config):
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return getattr(transformers, config.architectures[0])(config).eval()


def inputs(config, architecture):
    """The arguments of our model, and the same ones by transformers' names."""
    tokens = torch.randint(4, 40, (BATCH, SOURCE))
    tokens[:, -1] = 3  # some classifiers read the end token's position
    if image := config.image:
        pixels = torch.randn(BATCH, image.channels, image.height, image.width)
        return (pixels,), {"pixel_values": pixels}
    if len(config.stacks) == 1:
        choices = architecture.endswith("MultipleChoice")
        return (tokens,), {"input_ids": tokens[None] if choices else tokens}
    target = tokens[:, -TARGET:] if config.head in ("lm", "none") else tokens
    if config.audio:
        sound = torch.randn(BATCH, config.audio.mels, 2 * config.encoder.max_len)
        return (sound, target), {"input_features": sound, "decoder_input_ids": target}
    return (tokens, target), {"input_ids": tokens, "decoder_input_ids": target}
