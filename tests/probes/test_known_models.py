"""Models that are known to be right must pass: ours in every variant, and those of transformers."""

import msgspec
import pytest
import torch
from hypothesis import given, settings

from tests.configs import models
from tracer import Config, Transformer
from tracer.probes import check_code

BOTH = {"encoder_layers": 2, "decoder_layers": 2}
DECODER, ENCODER = {"decoder_layers": 2}, {"encoder_layers": 2}
ROTARY = {**DECODER, "positions": "rotary", "norm_position": "pre", "norm": "rms"}
EXPERTS = {"count": 8, "top_k": 2}
VARIANTS = {
    "post": BOTH,
    "pre": {**BOTH, "norm_position": "pre", "dropout": 0.1},
    "pre without a final norm": {**DECODER, "norm_position": "pre", "final_norm": False},
    "post with a final norm": {**BOTH, "final_norm": True, "embedding": {"norm": True}},
    "one layer": {"decoder_layers": 1, "embedding": {"norm": True}},
    "sandwich": {**DECODER, "norm_position": "sandwich", "activation": "geglu"},
    "branch": {**DECODER, "norm_position": "branch", "attention": {"qk_norm": "full"}},
    "bare norms": {**DECODER, "norm_weights": "none", "activation": "relu2"},
    "parallel": {**ROTARY, "parallel": "one_norm", "rotary": {"d_rope": 4, "interleaved": True}},
    "parallel with two norms": {**ROTARY, "parallel": "two_norms"},
    "tied": {**BOTH, "tie": "all", "positions": "learned", "max_len": 16},
    "short": {**BOTH, "positions": "frozen", "max_len": 6},
    "two vocabularies": {**BOTH, "vocab": 0, "src_vocab": 30, "tgt_vocab": 41},
    "grouped": {**ROTARY, "kv_heads": 2, "d_k": 10, "d_v": 6, "activation": "swiglu"},
    "two words": {**BOTH, "vocab": 2},
    "one word": {**BOTH, "vocab": 1, "head": "none"},
    "one head": {**BOTH, "heads": 1, "d_ff": 32},
    "normed heads": {**ROTARY, "attention": {"qk_norm": "head", "sinks": True}},
    "own scale": {**DECODER, "attention": {"scale": 0.5}},
    "alibi": {**DECODER, "positions": "alibi"},
    "relative": {**BOTH, "positions": "relative", "attention": {"scale": 1.0}},
    "no positions": {**DECODER, "positions": "none"},
    "window": {**ROTARY, "window": {"size": 3, "pattern": ["window", "full"]}},
    "narrow window": {**ENCODER, "window": {"size": 2}},
    "latent": {**ROTARY, "latent": {"kv_rank": 12, "d_nope": 6, "d_rope": 4, "q_rank": 10}},
    "experts": {**ROTARY, "experts": EXPERTS, "activation": "swiglu"},
    "post-LN experts": {**BOTH, "experts": {**EXPERTS, "dense_layers": 1}},
    "shared experts": {**ROTARY, "experts": {**EXPERTS, "d_shared": 40, "shared_gate": True}},
    "shared layers": {**ENCODER, "share_layers": True, "embedding": {"d_embed": 12}},
    "masked": {**ENCODER, "head": "masked_lm", "embedding": {"token_types": 2, "norm": True}},
    "classifier": {**ENCODER, "head": "sequence", "labels": 3, "output": {"pooler": "tanh"}},
    "decoder classifier": {**DECODER, "head": "sequence", "labels": 3},
    "tagger": {**ENCODER, "head": "token", "labels": 3},
    "bare": {**ENCODER, "head": "none"},
    "image": {**ENCODER, "vocab": 0, "head": "none", "image": {"height": 12, "patch": 4}},
    "audio": {**BOTH, "audio": {"mels": 6}},
}  # fmt: skip


def problems(report):
    """Failures, and probes that broke."""
    return [
        (result.name, result.message)
        for result in report.results
        if result.status in ("fail", "warn") or "could not run" in result.message
    ]


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_model_passes(variant):
    keys = {"vocab": 40, "d_model": 32, "heads": 4, "d_ff": 48} | VARIANTS[variant]
    report = check_code(Transformer(msgspec.convert(keys, Config)))
    assert problems(report) == []
    assert sum(result.status == "pass" for result in report.results) >= 13


@settings(max_examples=12)
@given(models())
def test_any_config_passes(drawn):
    assert problems(check_code(Transformer(drawn[0]))) == []


def test_our_class_is_built_from_its_config():
    report = check_code(Transformer)
    assert report.passed and report.score == report.max_score >= 26


LIBRARY_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
FAMILIES = {
    "GPT2LMHeadModel": {"bos_token_id": 1, "eos_token_id": 2},
    "LlamaForCausalLM": {"num_key_value_heads": 2, "intermediate_size": 48},
    "MixtralForCausalLM": {"num_key_value_heads": 2, "intermediate_size": 48},
    "BertForMaskedLM": {"intermediate_size": 48},
    "T5ForConditionalGeneration": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2},
    "BartForConditionalGeneration": {
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
    },
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", FAMILIES)
def test_models_from_transformers_pass(family, attention):
    model_class = getattr(pytest.importorskip("transformers"), family)
    config = model_class.config_class(vocab_size=40, **LIBRARY_SIZES, **FAMILIES[family])
    config._attn_implementation = attention
    report = check_code(model_class(config))
    assert problems(report) == []
    assert report.score >= 17


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_they_pass_with_the_mask_and_labels_that_they_are_trained_on(family):
    model_class = getattr(pytest.importorskip("transformers"), family)
    ids = {"vocab_size": 40, "pad_token_id": 0, "decoder_start_token_id": 1}
    model = model_class(model_class.config_class(**ids, **LIBRARY_SIZES, **FAMILIES[family]))
    tokens = torch.randint(3, 40, (4, 13), generator=torch.Generator().manual_seed(0))
    tokens[0, 9:] = 0
    labels = tokens.masked_fill(tokens == 0, -100)
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}
    report = check_code(model, inputs=inputs)
    assert report.passed
    assert [r.status for r in report.results if r.name == "cache_mismatch"] == ["pass"]


def test_positions_that_skip_the_padding_are_not_taken_for_a_mask():
    roberta = pytest.importorskip("transformers").RobertaForMaskedLM
    model = roberta(roberta.config_class(vocab_size=40, **LIBRARY_SIZES))
    tokens = torch.randint(3, 40, (4, 13), generator=torch.Generator().manual_seed(0))
    assert problems(check_code(model, inputs=tokens)) == []
    tokens[0, 9:] = model.config.pad_token_id
    failed = [r.name for r in check_code(model, inputs=tokens).results if r.status == "fail"]
    assert failed == ["padding_leak"]
