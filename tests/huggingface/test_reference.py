"""Real config.json files, against counts that were made without tracer."""

import json

import msgspec
import pytest

import tracer
from tests.command import tracer as command
from tracer.config.convert import to_toml

PRESETS = {
    "gpt2": "gpt2",
    "bert-base": "bert-base-uncased",
    "t5-small": "t5-small",
    "llama-3-8b": "llama-3-8b",
    "mixtral-8x7b": "mixtral-8x7b",
    "deepseek-v3": "deepseek-v3",
}


@pytest.fixture(scope="module")
def references(shared):
    entries = json.loads((shared / "reference/models.json").read_text())
    return {shared / f"reference/models/{name}.json": entry for name, entry in entries.items()}


@pytest.fixture(scope="module")
def transformers(references):
    return {path: entry for path, entry in references.items() if entry.get("transformer", True)}


def test_every_figure_is_exact(transformers):
    assert len({entry["model_type"] for entry in transformers.values()}) == 36
    for path, entry in transformers.items():
        found = tracer.params(path).to_dict()
        if entry["forward_flops"]:
            two_stacks = len(tracer.load_config(path).stacks) == 2
            lengths = {"src_len": 96, "tgt_len": 40} if two_stacks else {"seq_len": 96}
            found |= tracer.cost(path, batch=2, dtype="bf16", **lengths).to_dict()
        keys = ("total", "trainable", "active", "forward_flops", "kv_cache_bytes")
        expected = {key: entry[key] for key in keys if entry[key] is not None}
        assert {key: found[key] for key in expected} == expected, path.name


def test_every_model_traces_in_each_mode(transformers):
    for path, entry in transformers.items():
        cached = [["--mode", "infer", "--kv-cache"]] * tracer.load_config(path).generates
        for options in ([], ["--mode", "infer"], *cached):
            outcome = command("trace", path, *options)
            assert outcome.status == 0, outcome.err
            assert f"{entry['total']:,}" in outcome.out


def test_every_config_prints_as_toml_that_gives_it_again(transformers, tmp_path):
    for path in transformers:
        config = tracer.load_config(path)
        (tmp_path / "edit.toml").write_text(to_toml(config))
        assert tracer.load_config(tmp_path / "edit.toml") == config


def test_the_two_that_are_not_transformers_are_refused(references, transformers):
    others = references.keys() - transformers.keys()
    assert len(others) == 2
    for path in others:
        outcome = command("params", path)
        assert outcome.status == 2
        assert "not a Transformer" in outcome.err


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_the_published_file(preset, shared):
    published = tracer.load_config(shared / f"reference/models/{PRESETS[preset]}.json")
    assert msgspec.to_builtins(tracer.load_config(preset)) == msgspec.to_builtins(published)
