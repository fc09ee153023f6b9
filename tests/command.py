"""Run the command, in this process or in one of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from tracer.cli.app import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def tracer(*arguments, columns=100, encoding="utf-8"):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, newline="") for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), patch.dict(os.environ, COLUMNS=str(columns)):
        status = run([str(argument) for argument in arguments])
    for stream in (out, err):
        stream.flush()
    return Outcome(status, *(stream.buffer.getvalue().decode(encoding) for stream in (out, err)))


def in_a_process(*arguments, **environment):
    """The outcome, and whether torch was imported."""
    command = [sys.executable, "-X", "importtime", "-m", "tracer", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | environment
    )
    lines = done.stderr.splitlines(keepends=True)
    imports = [line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")]
    errors = "".join(line for line in lines if not line.startswith("import time:"))
    return Outcome(done.returncode, done.stdout, errors), "torch" in imports


def nodes(tree):
    """A JSON tree's nodes by path."""
    found = {tree["path"]: tree}
    for child in tree["children"]:
        found |= nodes(child)
    return found
