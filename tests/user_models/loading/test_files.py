"""A file loads as it is, and only what the model needs of it runs."""

import os
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import tracer
from tests.user_models.loaded import load
from tests.user_models.loading.files import written
from tracer import InputError, limits
from tracer.errors import CannotTell
from tracer.user_models import split_target
from tracer.user_models.loading import usage
from tracer.user_models.loading.target import opened


def value(folder, source, name="x", **args):
    return load(f"{written(folder, source)}:{name}", args)


@pytest.mark.parametrize(
    "source",
    [
        "import absent\nabsent.init()\nx = 3\nwhile True: pass",
        "x = 3\nraise SystemExit",
        "y = 1\nx = y + 2\ny = 50",
        "if __name__ == '__main__':\n    data = open('absent').read()\n    x = 3",
        "x = 3\nif __name__ == '__main__':\n    x = 4",
        "y = None\nif y is None:\n    y = 1\n    import absent\n    x = 3\nelse:\n    x = 4",
        "try:\n    import absent\n    x = 4\nexcept ImportError:\n    x = 3",
        "class A: n = 1\nA.n = 3\nx = A.n",
        "class A: n = 1\nsetattr(A, 'n', 3)\nx = A.n",
        "class A: n = 1\ndef mend(kind): kind.n = 3\nmend(A)\nx = A.n",
        "def set_up():\n    global y\n    y = 3\nset_up()\nx = y",
        "sizes = {}\nfor key in 'ab':\n    sizes.update({key: 3})\nx = sizes['b']",
        "def add(kind):\n    def put(f): setattr(kind, f.__name__, f)\n    return put\n"
        "class A: pass\n@add(A)\ndef n(self): return 3\nx = A().n()",
        "kinds = []\ndef listed(kind): kinds.append(kind.n)\n@listed\nclass A: n = 3\nx = kinds[0]",
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\n"
        "p.add_argument('--n', default=3)\nx = p.parse_args().n",
        "max = 3\nclass A:\n    def plot(self): return max\nx = A().plot()",
        "x = int(torch.full((1,), 3, device='cuda:0').cuda().to(f'cuda:{0}'))",
        "from torch.cuda import nvtx\ntimed = nvtx.range\n@nvtx.range('f')\ndef f():\n"
        "    torch.cuda.nvtx.range_push('g')\n    torch.cuda.synchronize()\n"
        "    with timed('h'): return 3\nx = f()",
        "device = 'cuda'\nx = 4 if device == 'cuda' else 3",
        "from absent import F, timed\n@timed\n@timed(1)\ndef f(a: F[int, 'b'] | None): return 3\n"
        "x = f(0)",
        "from absent import logger, tqdm\ndef f():\n    logger.info('a')\n"
        "    return sum(tqdm([1, 2]))\nx = f()",
        "import absent\nclass A(nn.Module, absent.HubMixin): n = 3\nx = A().n",
        "import absent\nclass A(absent.LightningModule):\n    def __init__(self, n):\n"
        "        super().__init__()\n        self.save_hyperparameters()\nx = A(3).hparams.n",
        "def train(m):\n    while True: m.backward()\nx = 3\nx = train(x)",
        "import torch.absent\nx = int(torch.tensor(3))",
        "globals().update(y=1)\nexec('z = 1')\nfor k in 'w': globals()[k] = 1\nx = y + z + w",
        "def main():\n    global x\n    y = 2\n    x = y + 1\n    open('absent').backward()\n"
        "if __name__ == '__main__':\n    main()",
        "import absent, typing as t\ndef f(a: t.Optional[absent.A], b: t.List[absent.B] = ()):\n"
        "    return 4 if isinstance(a, absent.A) else 3\nx = f(0)",
        "!pip install a\n%cd b\nx = 3",
        "import os\nclass Config:\n    os.makedirs('runs/a')\n    n = 3\nx = Config.n",
        "x = 3\ny = 1\ndel y",
        "a = {'n': 1}\nb = a\nb['n'] = 3\nx = a['n']",
        "a = [{'n': 1}]\nfor i, part in enumerate(a): part['n'] = 3\nx = a[0]['n']",
        "a = [{}]\ndef f(parts):\n    for p in parts: p['n'] = 3\nf(parts=a)\nx = a[0]['n']",
        "a = [1, 2, 3]\ndel a[0]\nfirst = a.pop(0)\nx = a[0]",
        "a = []\n_ = a.append(3)\nx = a[0]",
        "a = {'n': 1}\ndef f(d):\n    d['n'] = 3\n    return 0\ny = f(a)\nx = a['n']",
        "a = [1]\ndef f():\n    a[0] = 3\nprint(f())\nx = a[0]",
        "m = nn.Linear(2, 2)\ny = nn.utils.parametrizations.weight_norm(m)\n"
        "x = len([*m.parameters()])",
        "x = 1\nglobals().update(x=3)",
        "x = 1\nexec('x = 3')",
        "a = []\nclass A:\n    def __init_subclass__(c): a.append(3)\nclass B(A): pass\nx = a[0]",
        "m = nn.Linear(2, 2)\nnn.utils.parametrizations.weight_norm(m)\nx = len([*m.parameters()])",
        "from absent import *\nfrom math import *\nx = floor(3.5)",
    ],
)
def test_what_is_needed_runs_and_the_rest_does_not_matter(source, tmp_path):
    assert value(tmp_path, source) == 3
    assert [file.name for file in tmp_path.iterdir()] == ["model.py"]


def test_code_that_reads_its_own_source_finds_it(tmp_path, monkeypatch):
    written(tmp_path, "import inspect\ndef f(): pass\nx = inspect.getsource(f)", "deep/model.py")
    monkeypatch.chdir(tmp_path)
    assert load("deep/model.py:x") == "def f(): pass\n"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("x = open('out', 'w')", "model.py:3: the model needs x, but this line would write a file"),
        ("x = torch.save(1, 'out')", "would write a file"),
        ("import os\nx = os.remove('model.py')", "would write a file"),
        ("import os\nx = os.system('touch out')", "would start a program"),
        ("import sys\nx = sys.audit('socket.connect', None, None)", "would use the network"),
        ("x = getattr(torch.ones(1, requires_grad=True), 'backward')()", "would train"),
        ("x = input()", "reads standard input"),
        ("import absent\nx = absent.Layer(3)", "model.py:3: the model needs absent, which is not"),
        ("from absent.layers import A\nx = A()", "needs absent, which is not installed"),
        ("from rich.absent import A\nx = A()", "needs rich.absent, which this version of rich"),
        ("from .absent import A\nx = A()", r"needs \S*absent.py, which doesn't exist"),
        ("from model.layers import A\nx = A()", "but model is one file here"),
        ("import absent\nx = absent.mix(torch.ones(1))", "needs absent"),
        ("import absent\nx = torch.ones(1) @ absent.table", "needs absent"),
        ("import absent\nclass A(absent.Base): pass\nx = A()", "needs absent"),
        ("from absent import *\nx = Layer()", "needs absent"),
    ],
)
def test_what_is_needed_and_cannot_run_is_no_fault_of_the_model(source, says, tmp_path):
    with pytest.raises(CannotTell, match=says):
        value(tmp_path, source)
    assert [file.name for file in tmp_path.iterdir()] == ["model.py"]


def test_a_library_that_fails_inside_is_not_called_absent(tmp_path, monkeypatch):
    """transformers raises such an error, with no name, when a library that it uses is broken."""
    source = "raise ModuleNotFoundError('Could not import Bloom')"
    monkeypatch.syspath_prepend(written(tmp_path, source, "site-packages/lens.py").parent)
    file = written(tmp_path, "from lens import gelu\nx = gelu(torch.ones(1))", "work/model.py")
    with pytest.raises(InputError, match="Could not import Bloom"):
        load(f"{file}:x")


def test_a_statement_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STATEMENT_SECONDS", 0.05)
    with pytest.raises(CannotTell, match="would take more than"):
        value(tmp_path, "while True: x = 1")


def test_a_missing_library_is_named_though_its_errors_are_caught(tmp_path):
    source = (
        "import absent\ndef f():\n    try: return absent.n + 1\n    except absent.NetError: pass"
    )
    with pytest.raises(CannotTell, match="needs absent"):
        value(tmp_path, source, "f")()


def test_its_progress_is_discarded_but_a_stream_that_it_keeps_works_later(tmp_path, capsys):
    source = "import sys\nx = sys.stderr if sys.stderr.write('50%') else None"
    value(tmp_path, source).write("later")
    assert capsys.readouterr().err == "later"


def test_sizes_that_depend_on_missing_data_are_guessed_and_listed(tmp_path):
    source = """
    chars = sorted(set(open('input.txt').read()))
    vocab_size = len(chars)
    width = 8
    def make(): return nn.Embedding(vocab_size, width)
    """
    make = value(tmp_path, source, "make")
    assert usage.globals_set(make) == {"vocab_size": make().num_embeddings}
    make = value(tmp_path, source, "make", vocab_size=65, width=4, other=1)
    assert make().weight.shape == (65, 4)
    assert usage.globals_set(make) == {"vocab_size": 65, "width": 4}
    (tmp_path / "input.txt").write_text("abcabc")
    make = value(tmp_path, source, "make")
    assert (make().num_embeddings, usage.globals_set(make)) == (3, {})


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("lib/nets/model.py", "from lib.sizes import N"),
        ("lib/nets/model.py", "from ..sizes import *"),
        ("lib/nets/model.py", "from lib import N"),
        ("lib/nets/model.py", "import importlib\nN = importlib.import_module('lib.sizes').N"),
        ("scripts/deep/model.py", "import lib.sizes\nN = lib.sizes.N"),
        ("scripts/model.py", "from inner import N"),
        ("scripts/model.py", "from src.inner import N"),
        ("src/nets/model.py", "from ..inner import N"),
        ("lib/torch.py", "from .sizes import N"),
        ("my model (1).py", "from .lib.sizes import N"),
        ("model.py", "import sys\nsys.path.append('lib/nets')\nfrom hidden import N"),
        ("model.py", "from setters import *\nfrom setters import put\nput(3)\nN = get()"),
        ("model.py", "import setters as s\nkept = []\ns.fill(kept)\nN = kept[0]"),
        ("model.py", "import patches\nfrom lib import sizes\nN = sizes.M"),
    ],
)
def test_imports_work_as_in_the_project(file, line, tmp_path):
    written(tmp_path, "import absent\nfrom .sizes import N\nabsent.go()", "lib/__init__.py")
    written(tmp_path, "", "lib/nets/__init__.py")
    written(tmp_path, "from lib import sizes\nsizes.M = 3", "patches.py")
    setters = "def put(n):\n    global M\n    M = n\ndef get(): return M\ndef fill(a): a.append(3)"
    written(tmp_path, setters, "setters.py")
    for name in ("lib/sizes.py", "src/inner.py", "lib/nets/hidden.py"):
        written(tmp_path, "N = 3\nopen('out', 'w')\nraise SystemExit", name)
    path = sys.path.copy()
    assert load(f"{written(tmp_path, line, file)}:N") == 3
    assert sys.path == path and "lib" not in sys.modules
    assert not [*tmp_path.rglob("out"), *tmp_path.rglob("__pycache__")]


def test_each_project_keeps_its_own_modules(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "widths", mine := ModuleType("widths"))
    functions = []
    for width in (3, 4):
        written(tmp_path, f"WIDTH = print(1) or {width}", f"{width}/widths.py")
        source = "def f():\n    import widths\n    return widths.WIDTH"
        functions.append(load(f"{written(tmp_path, source, f'{width}/model.py')}:f"))
    assert [function() for function in functions] == [3, 4]
    assert sys.modules["widths"] is mine and capsys.readouterr().out == ""


def test_a_module_has_its_real_name_and_an_absolute_file(tmp_path, monkeypatch):
    written(tmp_path, "", "lib/__init__.py")
    file = written(tmp_path, "x = __name__, __file__", "lib/net.py")
    monkeypatch.chdir(file.parent)
    with opened("net.py:x") as found:
        assert found == ("lib.net", str(file)) and "lib.net" in sys.modules


def test_an_expression_builds_the_model(tmp_path):
    assert split_target("a.py:f({'b': 'c.py:d'})") == ("a.py", "f({'b': 'c.py:d'})")
    file = written(tmp_path, "WIDTH = 3")
    build = load(f"{file}:m = nn.Linear(WIDTH, 2); m.eval(); m")
    assert build().weight.shape == (2, 3) and not build().training and build() is not build()
    with pytest.raises(InputError, match="did you mean WIDTH"):
        load(f"{file}:nn.Linear(WIDHT, 2)")
    with pytest.raises(InputError, match="no Python expression"):
        load(f"{file}:nn.Linear(")


def test_the_file_says_how_it_builds_its_model(tmp_path):
    source = """
    PAD = 1
    CONFIG = {"width": 2 * 4}
    class Net(nn.Module):
        def __init__(self, part, data=None, depth=1):
            super().__init__()
            self.part = part
    def make(width):
        net = Net(nn.Linear(width, width))
        return net
    def main(depth=5):
        part = nn.Linear(CONFIG["width"], 2)
        Net(part, data=open("absent"), depth=depth)(0).backward()
    """
    net = value(tmp_path, source, "Net")
    names = usage.file_names(net)
    assert (names["PAD"], names["CONFIG"]) == (1, {"width": 8})
    assert [builder.__name__ for builder in usage.builders(net)] == ["make"]
    in_main, in_make = usage.calls(net)
    assert isinstance(in_main.args[0], nn.Linear) and in_main.kwargs == {"depth": 5}
    assert in_make.args == (usage.UNKNOWN,)
    net = value(tmp_path, source.replace('open("absent")', "0"), "Net")
    build = usage.instances(net)[0]
    assert not torch.equal(build().part.weight, build().part.weight)


@pytest.mark.parametrize("file", ["nets/nets.py", "nets/other.py"])
def test_a_folder_with_no_init_is_not_hidden_by_a_module_inside_it(file, tmp_path):
    written(tmp_path, "", "nets/nets.py")
    written(tmp_path, "N = 3", "nets/sizes.py")
    assert load(f"{written(tmp_path, 'from nets.sizes import N', file)}:N") == 3


def test_a_package_is_imported_from_src_though_src_has_an_init(tmp_path):
    written(tmp_path, "", "src/__init__.py")
    written(tmp_path, "N = 3", "src/vivit/sizes.py")
    assert load(f"{written(tmp_path, 'from vivit.sizes import N', 'src/vivit/vivit.py')}:N") == 3


ONE = "class One(nn.Module):\n    def forward(self): return 1\n"


@pytest.mark.parametrize(
    "patch", ["One.forward = lambda self: 2", "setattr(One, 'forward', lambda self: 2)"]
)
def test_a_class_may_be_altered_under_the_main_guard(patch, tmp_path):
    source = f"{ONE}if __name__ == '__main__':\n    {patch}\n    x = One()"
    assert value(tmp_path, source)() == value(tmp_path, source, "One")()() == 2


@pytest.mark.parametrize("names", ["patch", "*"])
def test_a_method_that_a_missing_library_replaces_is_not_used(names, tmp_path):
    source = f"from absent import {names}\n{ONE}@patch\ndef {{}}(self: One): return 2"
    assert value(tmp_path, source.format("plot"), "One")()() == 1
    with pytest.raises(CannotTell, match="needs absent"):
        value(tmp_path, source.format("forward"), "One")


def test_a_folder_with_no_init_outranks_a_module_of_its_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(written(tmp_path, "", "elsewhere/work.py").parent)
    written(tmp_path, "N = 3", "work/sizes.py")
    assert load(f"{written(tmp_path, 'from ..sizes import N', 'work/nets/model.py')}:N") == 3
    with pytest.raises(InputError, match="loading the file"):
        load(f"{written(tmp_path, 'from ..sizes import N', 'v1.0/nets/model.py')}:N")


MAKE = "\ndef make(): return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, {}))"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import absent\na = {'n': 20}\na.update(absent.load())", "model.py:5 changes a, but is"),
        ("a = {'n': 20}\na = eval(open('absent').read())", "model.py:4 changes a, but is"),
        ("a = {'n': 20}\nif open('absent'): a = 1", "model.py:4 is taken as false"),
    ],
)
def test_a_change_that_cannot_be_made_is_told(source, says, tmp_path):
    file = written(tmp_path, source + MAKE.format("a['n']"))
    assert says in tracer.trace(f"{file}:make").notes[0]


def test_a_model_is_built_under_the_settings_of_its_file(tmp_path):
    source = "import os\nos.environ['WORDS'] = '30'" + MAKE.format("int(os.getenv('WORDS', 20))")
    assert tracer.params(f"{written(tmp_path, source)}:make").total == 160 + 270
    assert "WORDS" not in os.environ


@pytest.mark.parametrize("command", [tracer.trace, tracer.check])
def test_files_that_the_model_replaces_are_put_back(command, tmp_path):
    (old := tmp_path / "old.pt").write_text("old")
    (link := tmp_path / "latest.pt").symlink_to(old)
    source = f"""
    import os
    def make():
        torch.save(1, {str(old)!r})
        os.remove({str(link)!r}), open({str(link)!r}, "w").close()
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    """
    command(f"{written(tmp_path, source)}:make")
    assert old.read_text() == "old" and link.readlink() == old


def test_what_a_file_sets_on_torch_counts_but_does_not_stay(tmp_path):
    source = "from functools import partial\nnn.Linear = partial(nn.Linear, bias=False)\n"
    file = written(tmp_path, source + "nn.Module.mine = 1" + MAKE.format(20))
    linear = nn.Linear
    assert tracer.params(f"{file}:make").total == 320
    assert nn.Linear is linear and not hasattr(nn.Module, "mine")


@pytest.mark.parametrize(
    "source",
    [
        "vocab = {'<pad>': 0, '<unk>': 1}\nfor word in open('absent'): vocab[word] = len(vocab)",
        "from collections import Counter\nseen = Counter()\nseen.update(open('absent'))\n"
        "vocab = {'<pad>': 0} | {word: n for n, word in enumerate(seen, 1)}",
        "class Vocabulary(dict):\n    def add(self, words): ...\n"
        "vocab = Vocabulary()\nvocab.add(open('absent'))",
        "vocab = eval(open('absent').read())",
    ],
)
def test_a_vocabulary_that_lacks_its_data_is_not_taken_for_a_small_one(source, tmp_path):
    source += "\nn = len(vocab)\ndef make(): return nn.Embedding(n, 8, vocab['<pad>'])"
    make = value(tmp_path, source, "make")
    assert (make().num_embeddings, make().padding_idx) == (53, 0)
    assert (usage.globals_set(make)["n"], usage.left_out(make)) == (53, [])


def test_a_builder_that_moves_its_parts_to_a_device_allocates_no_large_weight(tmp_path):
    source = """
    def make():
        table = nn.Embedding(3000, 64).to("cuda")
        return nn.Sequential(table, nn.Linear(64, 3000)).to(torch.device("cuda"), torch.float32)
    """
    assert "never allocated" in tracer.trace(f"{written(tmp_path, source)}:make").method


def test_a_module_of_an_absent_package_is_found_beside_the_file_if_it_has_the_names(tmp_path):
    written(tmp_path, "from lost.sizes import WIDTH\nclass Wide: width = WIDTH", "layers.py")
    written(tmp_path, "WIDTH = 3", "sizes.py")
    with opened(f"{written(tmp_path, 'from lost.layers import Wide')}:Wide") as found:
        assert found.width == 3
        assert "There is no lost.layers, so layers.py is taken for it." in usage.left_out(found)
    with pytest.raises(CannotTell, match="needs lost, which is not installed"):
        value(tmp_path, "from lost.layers import DropPath\nx = DropPath()")
    optional = "try:\n    from lost.sizes import WIDTH as x\nexcept ImportError:\n    x = 4"
    assert value(tmp_path, optional) == 4
