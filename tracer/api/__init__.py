"""The Python interface: the commands as functions, with results that display themselves."""

from tracer.api.checks import check
from tracer.api.counts import cost, params
from tracer.api.traces import trace

__all__ = ["check", "cost", "params", "trace"]
