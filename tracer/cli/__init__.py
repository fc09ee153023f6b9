"""The `tracer` command. This package reads arguments and prints results, and does no more."""

import gc
import os
import sys
from contextlib import suppress


def main() -> None:
    # A run is short and makes little garbage, and looking for it slows every import.
    gc.set_threshold(1_000_000)
    from tracer.cli.app import run

    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as with `| head`: the reader has all that it wants
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    gc.freeze()  # spares the search for cycles through all of torch on the way out
    sys.exit(status)
