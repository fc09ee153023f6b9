"""A first and a repeat run of tracer, beside other tools on the same models."""

import sys

from harness import command, compare

BASE = """
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(37_000, 512)
        self.core = nn.Transformer(batch_first=True)
        self.output = nn.Linear(512, 37_000, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, source, target):
        return self.output(self.core(self.embedding(source), self.embedding(target)))

inputs = [torch.ones(2, 5, dtype=torch.long), torch.ones(2, 7, dtype=torch.long)]
"""
TORCHINFO = (
    "import torchinfo; print(torchinfo.summary(Base(), input_data=inputs, depth=4, verbose=0))"
)
TORCHLENS = "import torchlens; print(torchlens.summary(Base(), inputs))"
TRANSFORMERS = """
import torch, torchinfo, transformers

with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.{}, dtype=torch.bfloat16)
    print(torchinfo.summary(model, input_data=torch.ones(2, 5, dtype=torch.long), verbose=0))
"""
LLAMA = "LlamaConfig(vocab_size=128256, num_key_value_heads=8, {})"
LARGE = {
    "Llama-3-8B": (LLAMA.format("intermediate_size=14336"), ["llama-3-8b"]),
    "Llama-3.1-405B": (
        LLAMA.format(
            "hidden_size=16384, intermediate_size=53248, num_hidden_layers=126, "
            "num_attention_heads=128"
        ),
        [
            "llama-3-8b",
            "--set=d_model=16384",
            "--set=d_ff=53248",
            "--set=layers=126",
            "--set=heads=128",
        ],
    ),
    "DeepSeek-V3": ("DeepseekV3Config()", ["deepseek-v3"]),
}


def python(script: str) -> list[str]:
    return [sys.executable, "-c", script]


if __name__ == "__main__":
    first = {
        "tracer, base, first run": command("trace", "base"),
        "torchinfo, base": python(BASE + TORCHINFO),
        "TorchLens, base": python(BASE + TORCHLENS),
    }
    for name, (config, model) in LARGE.items():
        first[f"tracer, {name}, first run"] = command("trace", *model)
        first[f"transformers and torchinfo, {name}"] = python(TRANSFORMERS.format(config))
    repeat = {
        "tracer, base, repeat": command("trace", "base"),
        "tracer, DeepSeek-V3, repeat": command("trace", "deepseek-v3"),
    }
    compare(first, repeat)
