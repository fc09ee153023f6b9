"""Notebooks follow IPython's rules."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from tests.probes.edits import MODELS
from tests.user_models.loaded import load
from tests.user_models.loading.files import notebook, written
from tracer import InputError
from tracer.probes import check_code
from tracer.user_models.loading.cells import to_python

LINES = [
    "!pip install a \\\n    b",
    "!echo it's (",
    "%matplotlib inline",
    "files = !ls",
    "a, b = %who_ls",
    "torch.ones?",
    "??torch",
    "x = (7\n% 4)",
    "y = 7 \\\n  % 4",
    "z = x != 3  # it's",
    's = """\n!kept\n%kept"""',
    "if x:\n    !ls\n    w = '%d' % 1",
    "f(a=1,\n  b='!')",
    "x %= 2",
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(LINES), min_size=1, max_size=5))
def test_the_python_that_is_kept_is_ipythons(lines):
    def plain(text):
        kept = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Assign | ast.AugAssign))
        return [code for code in map(ast.unparse, kept) if "get_ipython" not in code]

    cell = "\n".join(lines)
    assert plain(to_python(cell)) == plain(TransformerManager().transform_cell(cell))
    assert to_python(cell).count("\n") == cell.count("\n")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("!%?=\\\n'\"([)] x#\t", max_size=30))
def test_any_text_keeps_its_lines(text):
    assert to_python(text).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "cells",
    [
        ["pip install einops", "%time x = 3"],
        ["%%time\nx = 3", "%%script false\nx = 4", "%%timeit\nx = 5", "%%writefile a.py\nx = 6"],
        ["  y = 1\n  x = y + 2"],
        [">>> x = 3"],
        ["%%writefile sizes.py\nN = 3", "from sizes import N as x"],
        ["%%writefile a.py\nN = 2", "%%writefile -a a.py\nN += 1", "from a import N as x"],
        ["%run helper.py", "x = N"],
        [
            "from __future__ import annotations",
            "class A:\n    def f(self) -> A: ...\n    n = 3\nx = A.n",
        ],
        ["x = 4", "if __name__ == '__main__':\n    x = 3"],
        ["def x(:", "x = 3", "def other(:", "await x"],
        ["import math\nprint 'a'", "x = math.floor(3.5)"],
    ],
)
def test_cells_run_as_in_jupyter(cells, tmp_path):
    written(tmp_path, "N = 3", "helper.py")
    assert load(f"{notebook(tmp_path, *cells)}:x") == 3
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("fix", ["class A: ...", "A.n = 1", "A['n'] = 1"])
def test_an_older_definition_is_not_used_in_silence(fix, tmp_path):
    file = notebook(tmp_path, "class A: ...", f"{fix}\nprint 'a'", "def make(): return A()")
    with pytest.raises(InputError, match=r"cell 2\]:2: this is not valid Python"):
        load(f"{file}:make")


def test_a_bug_is_placed_in_its_cell(tmp_path):
    source = (MODELS / "lecture.py").read_text()
    file = notebook(
        tmp_path,
        "%matplotlib inline\n!pip install torch\nimport not_installed",
        "%%bash\nls -l ~/data",
        source.replace("k.shape[-1] ** 0.5", "1"),
        "x = open('absent.txt').read()\nwhile True: pass",
        "def train(model):\n    while True: model().backward()\nmodel = Model()",
        "model = train(model)\ntrain(model)",
    )
    line = source.partition("k.mT")[0].count("\n") + 1
    for name in ("Model", "model"):
        first = check_code(f"{file}:{name}").results[0]
        assert (first.kind, first.location) == ("score_scale", f"{file}[cell 3]:{line}")


def test_a_missing_file_and_a_false_notebook(tmp_path):
    with pytest.raises(InputError, match="can't read"):
        load(f"{tmp_path}/absent.py:M")
    with pytest.raises(InputError, match="not a Jupyter notebook"):
        load(f"{written(tmp_path, '', 'x.ipynb')}:M")


def test_a_name_that_only_a_written_file_has_is_found(tmp_path):
    cells = "%%writefile train.py\nx = y = 3", "%%writefile notes.txt\nx is (", "y = 4"
    file = notebook(tmp_path, *cells, "!python train.py")
    assert (load(f"{file}:x"), load(f"{file}:y"), load(f"{file}:x + 2")()) == (3, 4, 5)
