"""A script, or a few lines, run as far as the first backward pass."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracer
from examples.buggy_gpt import GPT
from tests.user_models.loading.files import notebook, written
from tracer import InputError
from tracer.user_models.loading.backups import files_restored
from tracer.user_models.loading.target import opened
from tracer.user_models.watching.script import watch_script

NET = """
import sys
from torch.nn import functional as F
class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, width), nn.Linear(width, 20)
    def forward(self, ids, scale=1):
        return self.head(self.embed(ids) * scale)
    def encode(self, src): return self.embed(src)
    def decode(self, memory, tgt): return memory.mean(1, keepdim=True) + self.embed(tgt)
text = torch.arange(12).view(2, 6)
x, y = text[:, :-1], text[:, 1:]
"""
EXAMPLES = Path(__file__).parents[3] / "examples"
LABELS = torch.arange(12).view(2, 6)[:, 1:]


def watched(folder, source, *arguments):
    with watch_script(str(written(folder, NET + dedent(source), "train.py")), arguments) as step:
        return step


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(net(x).mT, y)",
        "nn.CrossEntropyLoss(label_smoothing=0.1)(net.forward(x).flatten(0, 1), y.flatten())",
        "-nn.DataParallel(net)(x).log_softmax(-1).gather(-1, y[..., None]).mean() / 4",
        "F.cross_entropy(torch.compile(net.to('cuda'))(x.cuda()).mT, y)",
    ],
)
def test_the_model_its_call_and_its_labels_are_taken(loss, tmp_path):
    source = f"net = Net(int(sys.argv[1]))\nnet(x[:1], 2)\n({loss}).backward()"
    step = watched(tmp_path, source, "6")
    assert step.model.embed.embedding_dim == 6 and step.model.embed.weight.grad is None
    assert list(step.inputs.kwargs) == ["ids"] and step.inputs.kwargs["ids"].shape == (2, 5)
    assert torch.equal(step.observed.loss.labels.cpu(), LABELS)


def test_several_calls_become_one_model(tmp_path):
    source = """
    net = Net()
    logits = net.head(net.decode(net.encode(text), x))
    torch.save(logits, __file__ + '.logits')
    F.cross_entropy(logits.mT, y).backward()
    """
    step = watched(tmp_path, source)
    assert list(step.inputs.kwargs) == ["src", "tgt"]
    assert torch.equal(step.model(**step.inputs.kwargs), torch.load(tmp_path / "train.py.logits"))
    assert [name for name, _ in step.model.named_children()] == ["embed", "head"]


def test_nothing_runs_after_the_backward_pass_and_old_files_are_kept(tmp_path):
    source = """
    import atexit, os, shutil, signal
    save = lambda *_: torch.save(1, 'model.pt')
    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    shutil.rmtree('out')
    save()
    with open('log.txt', 'w') as log:
        log.write('new')
        try:
            try:
                F.cross_entropy(Net()(x).mT, y).backward()
            except BaseException:
                os.mkdir('after')
        finally:
            save()
    """
    written(tmp_path, NET + dedent(source), "train.py")
    (tmp_path / "out").mkdir()
    kept = [tmp_path / name for name in ("model.pt", "log.txt", "out/best.pt")]
    for file in kept:
        file.write_text("old")
    command = [sys.executable, "-m", "tracer", "trace", "train.py", "--run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "embed" in done.stdout and not (tmp_path / "after").exists()
    assert [file.read_text() for file in kept] == ["old"] * 3


@pytest.mark.parametrize(
    "saves",
    [
        "from safetensors.torch import save_file\nsave_file(Net().state_dict(), 'best')",
        "from safetensors.torch import save_model\nsave_model(Net(), filename='best')",
        "from tokenizers import Tokenizer, models\nTokenizer(models.BPE()).save('best')",
        "torch.save(Net().state_dict(), f='best')",
    ],
)
def test_a_file_that_compiled_code_replaces_is_put_back(saves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "best").write_text("trained")
    watched(tmp_path, f"{saves}\nNet()(x).sum().backward()")
    assert file.read_bytes() == b"trained"


@pytest.mark.parametrize("is_package", [True, False])
def test_a_script_may_import_as_a_module_of_its_package(is_package, tmp_path):
    written(tmp_path, "WIDTH = 6", "work/sizes.py")
    if is_package:
        written(tmp_path, "", "work/__init__.py")
    source = "from .sizes import WIDTH\nNet(WIDTH)(x).sum().backward()"
    assert watched(tmp_path / "work", source).model.embed.embedding_dim == 6


@pytest.mark.parametrize(
    ("loss", "failed"),
    [
        ("logits.flatten(0, 1), labels.flatten()", set()),
        ("logits.transpose(0, 1).flatten(0, 1), labels.T.flatten()", set()),
        ("logits.flatten(0, 1), labels.T.flatten()", {"label_shift"}),
        ("logits.transpose(0, 1).flatten(0, 1), labels.flatten()", {"label_shift"}),
        ("logits, labels", {"loss_input"}),
    ],
)
def test_a_scripts_logits_and_labels_must_be_laid_out_alike(loss, failed, tmp_path):
    source = f"""
    from examples.buggy_gpt import GPT
    torch.manual_seed(0)
    text = torch.randint(50, (4, 13))
    logits, labels = GPT(vocab=50)(text[:, :-1]), text[:, 1:]
    F.cross_entropy({loss}).backward()
    """
    results = tracer.check(watched(tmp_path, source)).results
    assert {r.name for r in results if r.status == "fail"} & {"label_shift", "loss_input"} == failed


def test_a_long_evaluation_before_training_is_cut_short(tmp_path):
    source = """
    net, runs = Net().eval(), []
    net.embed.register_forward_hook(lambda *_: runs.append(1))
    with torch.no_grad():
        losses = [F.cross_entropy(net(x).mT, y) for _ in range(200)]
    net.runs = len(runs)
    F.cross_entropy(net.train()(x).mT, y).backward()
    """
    assert watched(tmp_path, source).model.runs == 2


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("", "ended without calling a model"),
        ("open('absent.txt')", r"train.py:\d+: before its first .* raised FileNotFoundError"),
        ("torch.multiprocessing.spawn(print)", "other processes"),
        ("import os\nos._exit(3)", "exits early, with status 3"),
        ("sys.exit('no data here')", "raised SystemExit: no data here"),
        (
            "import argparse\np = argparse.ArgumentParser()\n"
            "p.add_argument('corpus')\np.parse_args()",
            r"required: corpus\): give it its own arguments with run=\['ARGUMENTS'\]",
        ),
        (
            "import multiprocessing\nfork = multiprocessing.get_context('fork').Process\n"
            "(p := fork(target=lambda: Net()(x).sum().backward())).start(); p.join()",
            "ended without calling a model",
        ),
        ("def broken(:", "not valid Python"),
        ("torch.ones(1, requires_grad=True).backward(); Net()", "no model was called before it"),
        ("Net()(x).sum().detach().requires_grad_().backward()", "cut off from the model"),
    ],
)
def test_a_script_that_shows_no_model_says_why(source, says, tmp_path):
    backward = torch.autograd.backward
    with pytest.raises(InputError, match=says):
        watched(tmp_path, source)
    assert torch.autograd.backward is backward


def test_a_notebook_is_run_too(tmp_path):
    cells = ["!ls\nimport torch\nfrom torch import nn", NET, "%time Net()(x).sum().backward()"]
    with watch_script(str(notebook(tmp_path, *cells)), []) as step:
        assert step.observed.location.endswith("3]:1")


def test_a_block_is_left_at_its_backward_pass(tmp_path):
    net = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    before = net[1].weight.clone()
    with tracer.watch() as step:
        try:
            F.cross_entropy(net(LABELS - 1).mT, LABELS).backward()
            net[1].weight.data.zero_()
        finally:
            torch.save(net.state_dict(), tmp_path / "model.pt")
    assert step.model is net and torch.equal(step.observed.loss.labels, LABELS)
    assert torch.equal(net[1].weight, before) and not list(tmp_path.iterdir())
    assert tracer.trace(step).params.total == 340


@pytest.mark.parametrize("mask", ["hidden", "None", "hidden.T"])
def test_a_wrong_mask_is_put_down_to_the_line_that_passes_it(mask, tmp_path):
    source = (EXAMPLES / "buggy_training.py").read_text().replace("-1], hidden", f"-1], {mask}")
    (tmp_path / "train.py").write_text(source)
    report = tracer.check(tmp_path / "train.py", run=True)
    if mask == "hidden.T":
        assert report.passed
    else:
        assert report.results[0].kind == "future_leak" and mask in report.results[0].code


def test_a_script_may_train_in_a_thread(tmp_path):
    source = """
    import threading
    (thread := threading.Thread(target=lambda: F.cross_entropy(Net()(x).mT, y).backward())).start()
    thread.join()
    """
    assert torch.equal(watched(tmp_path, source).observed.loss.labels, LABELS)


def test_a_script_is_muted_though_the_caller_has_other_threads(tmp_path, capsys):
    source = "print('noise'); print('noise', file=sys.stderr); Net()(x).sum().backward()"
    with ThreadPoolExecutor(1) as pool:  # as a notebook's kernel has
        pool.submit(int).result()
        watched(tmp_path, source)
    assert capsys.readouterr() == ("", "")


def test_a_check_never_repeats_the_scripts_large_batch():
    batches = []

    class Scored(nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt = GPT(vocab=50)

        def forward(self, idx, targets=None):
            batches.append(idx.shape)
            logits = self.gpt(idx)
            return logits, None if targets is None else F.cross_entropy(logits.mT, targets)

    text = torch.randint(50, (40, 24))
    with tracer.watch() as step:
        Scored()(text[:, :-1], text[:, 1:])[1].backward()
    tracer.check(step)
    assert [shape for shape in batches if {23, 40} <= set(shape)] == [(40, 23)]


def test_a_bigram_model_that_is_trained_first_is_refused_with_what_to_do(tmp_path):
    step = watched(tmp_path, "F.cross_entropy(Net()(x).mT, y).backward()")
    with pytest.raises(InputError, match=r"no attention.*name a later one as FILE:NAME"):
        tracer.check(step)


def test_what_the_callers_other_threads_write_stays(tmp_path):
    (file := tmp_path / "notes.txt").write_text("old")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with files_restored():
            pool.submit(file.write_text, "new").result()
    assert file.read_text() == "new"


def test_a_file_is_put_back_though_an_earlier_write_to_it_was_stopped(tmp_path):
    (log := tmp_path / "log.txt").write_text("old")
    source = f"""
    open_log = lambda: open({str(log)!r}, "w")
    first = open_log()
    def make():
        open_log().close()
        return nn.Linear(4, 4), first
    """
    with opened(f"{written(tmp_path, source)}:make") as make:
        assert log.read_text() == "old"
        make()
        assert log.read_text() == ""
    assert log.read_text() == "old"


def test_a_file_is_put_back_after_one_run_inside_another(tmp_path):
    (log := tmp_path / "log.txt").write_text("old")
    with files_restored(), files_restored():
        log.write_text("new")
    assert log.read_text() == "old"


class Unmasked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(30, 16), nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 30)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids) + self.places(torch.arange(ids.size(1)))))


@pytest.mark.parametrize("hides", [True, False])
def test_labels_behind_a_mask_token_make_an_encoder(hides):
    text = torch.arange(1, 28).view(3, 9)
    chosen = text % 4 == 0
    shown = text.masked_fill(chosen, 29) if hides else text.flip(1)
    with tracer.watch() as step:
        F.cross_entropy(Unmasked()(shown).mT, text.masked_fill(~chosen, -100)).backward()
    assert tracer.check(step).passed == hides


@pytest.mark.parametrize("labels", ["later", "reversed"])
def test_labels_from_later_tokens_make_a_decoder_whatever_its_name(labels):
    class Encoder(Unmasked):
        pass

    text = torch.arange(1, 28).view(3, 9)
    with tracer.watch() as step:
        wanted = text[:, 1:] if labels == "later" else text[:, :-1].flip(1)
        F.cross_entropy(Encoder()(text[:, :-1]).mT, wanted).backward()
    failed = [result.kind for result in tracer.check(step).results if result.status == "fail"]
    assert failed == (["future_leak"] if labels == "later" else [])


def test_a_script_that_takes_gradients_by_hand_is_stopped_and_leaves_no_settings(tmp_path):
    source = """
    import logging
    logging.root.setLevel(3), torch.set_printoptions(precision=1)
    sys.excepthook, net = print, Net()
    torch.autograd.grad(F.cross_entropy(net(x).mT, y), net.parameters())
    """
    before = logging.root.level, sys.excepthook, str(torch.ones(1) / 3)
    assert torch.equal(watched(tmp_path, source).observed.loss.labels, LABELS)
    assert (logging.root.level, sys.excepthook, str(torch.ones(1) / 3)) == before


def test_a_scripts_patch_of_torch_is_traced_and_then_undone(tmp_path):
    source = """
forward = nn.Linear.forward
nn.Linear.forward = lambda self, x: forward(self, x).repeat(1, 1, 2)
F.cross_entropy(Net()(x).mT, y).backward()
"""
    forward = nn.Linear.forward
    result = tracer.trace(written(tmp_path, NET + source, "train.py"), run=True)
    assert result.tree.outputs[0].shape[-1] == 40
    assert nn.Linear.forward is forward
