"""How many planted bugs `tracer check` finds, and how long one check and a class of 100 take.

    python benchmarks/check_code.py

Times are of whole processes, as multiples of `import torch`. Run it on an idle machine.
"""

import runpy
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

from tracer.coursework.sandbox import check_submissions

ROOT = Path(__file__).parents[1]
ONE = "import sys; from tracer.coursework.probes import check_code; check_code(sys.argv[1])"
CLASS = "import sys; from tracer.coursework.sandbox import check_submissions as c; c(sys.argv[1:])"


def seconds(code: str, *arguments: str, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code, *arguments], check=True)
        times.append(time.perf_counter() - start)
    return median(times)


def main(folder: str) -> None:
    edits = runpy.run_path(str(ROOT / "tests/code/edits.py"))["EDITS"]
    targets = [edit.apply(Path(mkdtemp(dir=folder))) for edit in edits]
    caught, alarms = [], []
    for edit, report in zip(edits, check_submissions(targets), strict=True):
        if edit.kind == "correct":
            alarms.append(not report.passed)
        else:
            caught.append(any(result.kind == edit.kind for result in report.results))
    print(f"bugs reported under their kind   {sum(caught)} of {len(caught)}")
    print(f"false alarms                     {sum(alarms)} of {len(alarms)}")

    floor = seconds("import torch")
    # The first model is the slowest to check: an encoder-decoder with every step written out.
    one = seconds(ONE, targets[0])
    hundred = seconds(CLASS, *islice(cycle(targets), 100), repeats=3)
    print(f"import torch                     {floor:.2f} s")
    print(f"one check                        {one:.2f} s   {one / floor:.1f}×")
    print(f"a class of 100                   {hundred:.2f} s   {hundred / floor:.1f}×")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(scratch)
