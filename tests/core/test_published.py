"""Counts that others have published."""

import json
import re
from pathlib import Path

import pytest

import tracer
from tests.command import tracer as run


@pytest.mark.parametrize(
    ("preset", "total"),
    [
        ("base", 63_082_496),
        ("big", 214_245_376),
        ("gpt2", 124_439_808),
        ("gpt3", 174_604_259_328),
        ("bert-base", 109_514_298),
        ("t5-small", 60_506_624),
        ("llama-3-8b", 8_030_261_248),
        ("mixtral-8x7b", 46_702_792_704),
        ("deepseek-v3", 671_026_404_352),
    ],
)
def test_presets(preset, total):
    assert tracer.params(preset).total == total


@pytest.mark.parametrize(
    ("preset", "active", "teraflops", "cache_per_token"),
    [
        ("llama-3-8b", 8_030_261_248, 32.94, 131_072),
        ("mixtral-8x7b", 12_879_925_248, 54.42, 131_072),
        ("deepseek-v3", 37_552_282_624, 170.97, 70_272),
    ],
)
def test_active_parameters_and_costs(preset, active, teraflops, cache_per_token):
    cost = tracer.cost(preset, seq_len=2048, dtype="bf16")
    assert tracer.params(preset).active == active
    assert round(cost["forward_flops"] / 1e12, 2) == teraflops
    assert cost["kv_cache_bytes_per_token"] == cache_per_token


def test_the_reference_table(shared):
    models = json.loads((shared / "reference" / "published.json").read_text())["models"]
    assert models
    for model in models:
        for mode in ("train", "infer"):
            assert tracer.trace(model["config"], mode=mode).params.total == model["total"]
        if flops := model.get("forward_flops_at_1024_tokens"):
            assert tracer.cost(model["config"], seq_len=1024)["forward_flops"] == flops


def test_the_docs_table_of_the_papers_models():
    page = (Path(__file__).parents[2] / "docs" / "counts-and-costs.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| `(.*)` \| \d+M \| ([\d,]+) \|", page)
    assert len(rows) == 11
    for model, total in rows:
        assert f"{run('params', *model.split(), '--format', 'json').json[0]['total']:,}" == total
