"""A decoding loop or a loss in the middle of a script is checked, and the script is never run."""

# ruff: noqa: E501 (one edit a line)

import pytest

import tracer
from tests.probes.test_decoding import WRITER, alarms, passed
from tests.probes.test_generation import NO_METHOD, TRANSLATOR

SEQ2SEQ = TRANSLATOR.partition("def greedy_decode")[0].replace("64, 0.0", "64, 0.1")
SAMPLE = """
import argparse
import tiktoken, torch
from pkg.model import WriterLM

def main():
    args = argparse.ArgumentParser().parse_args()
    writer = WriterLM(vocab=50257)
    writer.load_state_dict(torch.load(args.weights))
    enc = tiktoken.get_encoding("gpt2")
    open("started", "w").close()
    while True:
        ids = torch.tensor(enc.encode(input("> ")))
        ids = ids[None].repeat(2, 1).to(args.device)
        for _ in range(args.how_many):
            logits = writer(ids)[0][:, -1] / args.temperature
            assert logits.size(-1) == 50257
            top, order = logits.softmax(-1).topk(20)
            token = order.gather(-1, torch.multinomial(top, 1))
            ids = torch.cat([ids, token], 1)
        print(enc.decode(ids[0].tolist()))

main()
"""
AT_THE_TOP = """
import torch
from train import model

context = torch.zeros(1, 1, dtype=torch.long)
while context.size(1) < 100:
    token = model(context)[0][:, -1:].argmax(-1)
    context = torch.cat([context, token], 1)
"""
TRAIN = """
import torch
from torch import nn
from data import batches, PAD
from pkg.model import Seq2Seq

class Trainer:
    def __init__(self):
        self.model = Seq2Seq()
        self.criterion = nn.CrossEntropyLoss(ignore_index=PAD)

    def train(self):
        self.model.train()
        for batch in batches("train.txt"):
            src, tgt = batch["de"].to(self.device), batch["en"].to(self.device)
            given, labels = tgt[:, :-1], tgt[:, 1:]
            with torch.autocast("cuda"):
                logits = self.model(src, given)
            loss = self.criterion(logits.reshape(-1, self.vocab_size), labels.flatten())
            loss.backward()

    @torch.no_grad()
    def evaluate(self, src, tgt):
        self.model.eval()
        return self.model(src, tgt).argmax(-1)
"""
DATA = """
from torch.nn.utils.rnn import pad_sequence
PAD = 0

def batches(file):
    yield {side: pad_sequence(rows, True) for side, rows in read(file)}
"""
NO_IGNORE = {"ignore_index=PAD": "label_smoothing=0.1"}


def checked(folder, name, files, edits):
    (folder / ".git").mkdir()
    for old in edits:
        assert any(old in text for text in files.values())
    for path, text in files.items():
        for old, new in edits.items():
            text = text.replace(old, new)
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    return tracer.check(f"{folder / 'pkg/model.py'}:{name}")


@pytest.mark.parametrize(
    ("script", "edits", "status", "words"),
    [
        (SAMPLE, {}, "pass", "the loop at"),
        (SAMPLE, {"[0][:, -1]": "[0][:, 0]"}, "fail", "picks a token"),
        (SAMPLE, {"/ args.temperature": "* args.temperature"}, "fail", "multiplies"),
        (SAMPLE, {"order.gather(-1, torch.multinomial(top, 1))": "torch.multinomial(top, 1)"}, "fail", "picks a token"),
        (SAMPLE, {"writer(ids)": "writer(ids, args.unknown)"}, "not_checked", "no `generate`"),
        (SAMPLE, {"import WriterLM": "import Block, BigramModel", "[0][:, -1]": "[0][:, 0]", "writer": "model"}, "not_checked", "no `generate`"),
        (AT_THE_TOP, {}, "pass", "the loop at"),
        (AT_THE_TOP, {".argmax(-1)": ".neg().argmax(-1)"}, "fail", "picks a token"),
    ],
)  # fmt: skip
def test_a_loop_in_a_script(script, edits, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = "from pkg.model import WriterLM\nmodel = WriterLM()\n"
    files = {"pkg/model.py": WRITER, "train.py": train, "tools/sample.py": script}
    report = checked(tmp_path, "WriterLM", files, NO_METHOD | edits)
    (result,) = (result for result in report.results if result.name == "generation")
    assert result.status == status and words in result.message
    assert alarms(report).keys() <= {"generation"} and not (tmp_path / "started").exists()


def test_a_script_goes_with_the_nearest_model_of_that_name(tmp_path):
    script = SAMPLE.replace("pkg.model", "model").replace("[0][:, -1]", "[0][:, 0]")
    files = {"pkg/model.py": WRITER, "other/model.py": WRITER, "other/sample.py": script}
    assert not alarms(checked(tmp_path, "WriterLM", files, NO_METHOD))


def test_a_token_that_is_never_fed_back(tmp_path):
    edits = {"ids = torch.cat([ids, token], 1)": "out = torch.cat([ids, token], 1)"}
    report = checked(tmp_path, "WriterLM", {"pkg/model.py": WRITER}, edits)
    assert alarms(report) == {"generation": "fail"}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, {}),
        ({"tgt[:, :-1], tgt[:, 1:]": "tgt, tgt"}, {"label_shift": "fail"}),
        ({"tgt[:, :-1], tgt[:, 1:]": "tgt[:, 1:], tgt[:, :-1]"}, {"label_shift": "fail"}),
        ({"tgt[:, :-1], tgt[:, 1:]": "shift_right(tgt), tgt"}, {}),
        ({"tgt[:, :-1], tgt[:, 1:]": "tgt, tgt[:, 1:]", "(src, given)": "(src, given)[:, :-1]"}, {}),
        ({"tgt[:, :-1], tgt[:, 1:]": "tgt, batch['labels']"}, {}),
        ({"(src, given)": "(src, given).softmax(-1)"}, {"loss_input": "fail"}),
        ({"CrossEntropyLoss": "NLLLoss"}, {"loss_input": "fail"}),
        ({"CrossEntropyLoss": "NLLLoss", "(src, given)": "(src, given).log_softmax(-1)"}, {}),
        ({"logits.reshape(-1, self.vocab_size), labels.flatten()": "logits, nn.functional.one_hot(labels, self.vocab_size).float()"}, {"loss_input": "fail"}),
        ({'batch["en"]': 'batch["en"]["ids"]', "self.vocab_size": "len(data.vocab)"}, {}),
        ({"forward(self, src, tgt):": "forward(self, src, tgt, raw=False):", "self.head(self.core(self.embed(src), self.embed(tgt), tgt_mask=future))": "(y := self.head(self.core(self.embed(src), self.embed(tgt), tgt_mask=future))) + (not raw) * (y.log_softmax(-1) - y)", "CrossEntropyLoss": "NLLLoss", "(src, given)": "(src, given, raw=True)"}, {"loss_input": "fail"}),
        (NO_IGNORE, {"padding_in_loss": "warn"}),
        (NO_IGNORE | {"pad_sequence(rows, True)": "rows"}, {}),
        (NO_IGNORE | {"(rows, True)": "(rows, True, -100)"}, {}),
        ({"ignore_index=PAD": "reduction='none'"}, {}),
        ({"        self.model.eval()\n": ""}, {"dropout_in_eval": "warn"}),
        ({"self.model.eval()": "# self.model.eval()"}, {"dropout_in_eval": "warn"}),
        ({"        self.model.eval()\n": "", "class Trainer:": "class Base: ...\nclass Trainer(Base):"}, {}),
        ({"        self.model.eval()\n": "", "64, 0.1": "64, 0.0"}, {}),
    ],
)  # fmt: skip
def test_a_loss_in_a_script(edits, expected, tmp_path):
    files = {"pkg/model.py": SEQ2SEQ, "train.py": TRAIN, "data.py": DATA}
    report = checked(tmp_path, "Seq2Seq", files, edits)
    assert alarms(report) == expected
    assert "loss_input" in {*passed(report), *expected}


@pytest.mark.parametrize("ignored", ["", ", ignore_index=0"])
def test_a_model_with_no_padding_id_in_a_project_that_pads(ignored, tmp_path):
    edits = {
        ", pad_id=0": "",
        "self.max_len, self.pad_id = max_len, pad_id": "self.max_len = max_len",
        "ids, past=None": "ids, labels=None, past=None",
        "F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], ignore_index=self.pad_id)": f"None if labels is None else F.cross_entropy(logits.mT, labels{ignored})",
    }
    files = {"pkg/model.py": WRITER, "train.py": "import data, pkg.model", "data.py": DATA}
    report = checked(tmp_path, "WriterLM", files, edits)
    assert alarms(report) == ({} if ignored else {"padding_in_loss": "warn"})
    files["data.py"] += "def window(text, i, block_size): return text[i : i + block_size + 1]"
    (tmp_path / "windows").mkdir()
    assert alarms(checked(tmp_path / "windows", "WriterLM", files, edits)) == {}
