"""Find the bugs that shapes can't show, by watching how someone's model behaves.

Importing this package imports no torch; `check_code` does.
"""

from collections.abc import Mapping

from tracer.errors import InputError
from tracer.imports import heavy_imports
from tracer.options import option
from tracer.probes.catalogue import PROBES
from tracer.report import Report
from tracer.user_models.stated import Stated, unpacked

__all__ = ["PROBES", "check_code"]


def check_code(
    target: object,
    *,
    args: Mapping[str, object] | None = None,
    inputs: object = None,
    causal: bool | None = None,
    against: str | None = None,
) -> Report:
    """Run every probe on FILE.py:NAME, a class, a builder, or a live module (left untouched).

    The other arguments are those of `tracer.check`.
    """
    with heavy_imports():
        from tracer.probes.examine import examine

    target, stated = unpacked(target, Stated(args or {}, inputs, causal))
    try:
        return examine(target, stated, against)
    except MemoryError:
        where = "in its script" if stated.observed else f"with {option('args')}"
        raise InputError(f"the model ran out of memory: give it smaller sizes {where}") from None
