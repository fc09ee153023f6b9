"""A user's model that is to be traced. Making one imports no torch."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tracer.errors import InputError, blame
from tracer.options import option
from tracer.tracing.generation import CachedStep, TracedGeneration
from tracer.tracing.plan import InputSpec, Plan, Planner, Request
from tracer.tracing.trace import Trace, steps_to_show
from tracer.user_models.stated import Stated
from tracer.user_models.tree.folding import encoder_and_decoder

if TYPE_CHECKING:
    from tracer.user_models.tree.own_cache import OwnCache


@dataclass(frozen=True)
class UsersCode:
    """A class, a builder or a module. Call it for a trace."""

    target: object
    stated: Stated
    name: str

    def __call__(self, request: Request, planner: Planner) -> Trace:
        if not request.kv_cache:
            return self._trace(request, planner)
        cache, plans = self._cache(), []
        request = self._fitted(request, cache)

        def as_asked(model: InputSpec, asked: Request) -> Plan:
            plans.append(planner(model, replace(asked, kv_cache=True, step=request.step)))
            return replace(plans[-1], steps=1) if cache.takes_one_token else plans[-1]

        step = None if cache.takes_one_token else request.step
        trace = self._trace(replace(request, kv_cache=False, step=step), as_asked)
        if trace.error:
            return trace
        plan, passes = plans[-1], trace.passes
        if cache.takes_one_token:  # it can't read more at once, so each step starts as the first
            passes = tuple(
                replace(passes[0], step=n) for n in steps_to_show(plan.steps, request.step)
            )
        trace = replace(trace, plan=plan, passes=passes, notes=(*trace.notes, *cache.notes))
        with blame(trace.name):
            cached = self._step_at(cache, trace)
            return cached.shown_in(trace, replace(trace.request, kv_cache=True, step=request.step))

    def generation(self, request: Request, planner: Planner) -> TracedGeneration | None:
        """Return a pass and the formulas of decoding after it, if the model has a cache."""
        if not (cache := self._cache()).step.tree:
            return None
        plans, request = [], self._fitted(request, cache)

        def one_pass(model: InputSpec, asked: Request) -> Plan:
            plans.append(planner(model._replace(generates=True), asked))
            return Plan(plans[-1].lengths)

        trace = self._trace(request, one_pass)
        if trace.error:
            return None
        plan = plans[-1]
        last = plan.lengths | {plan.decoder_axis: plan.length_at(plan.steps)}
        holds = trace.knows_flops and not (cache.takes_one_token or cache.is_set_up)
        if holds:
            longest = self._trace(request, lambda *_: Plan(last)).whole.tree
            holds = trace.whole.tree.flop_formula()(trace.whole.sizes | last) == longest.flops
        trace = replace(trace, plan=plan, passes=(), notes=(*trace.notes, *cache.notes))
        whole, step = trace.whole.tree, self._step_at(cache, trace)
        encode, decode = encoder_and_decoder(whole) if plan.two_stacks else (None, None)
        return TracedGeneration(trace, holds, encode, decode or whole, step, trace.knows_flops)

    def _fitted(self, request: Request, cache: "OwnCache") -> Request:
        """Return the request with a prompt of one token, if the model can't read more at once."""
        if not cache.takes_one_token:
            return request
        if (request.seq_len or 1) > 1:
            raise InputError(
                f"{self.name} reads one token at a time, so its prompt is one token: reach a "
                f"longer text with {option('steps')}"
            )
        return replace(request, seq_len=1)

    def _step_at(self, cache: "OwnCache", trace: Trace) -> CachedStep:
        from tracer.user_models.loading.usage import reopened

        with reopened(self.target):
            return cache.up_to(trace)

    def _trace(self, request: Request, planner: Planner) -> Trace:
        from tracer.user_models.loading.usage import reopened
        from tracer.user_models.tree.trace_code import trace_code

        with reopened(self.target):
            return trace_code(self.target, request, planner, self.stated, self.name)

    def _cache(self) -> "OwnCache":
        from tracer.user_models.calling.construct import OWN_SIZES
        from tracer.user_models.calling.rebuilds import first_usable
        from tracer.user_models.loading.usage import reopened
        from tracer.user_models.tree.own_cache import OwnCache
        from tracer.user_models.tree.trace_code import build_lightly

        with reopened(self.target):
            builder = partial(build_lightly, self.target, self.stated)
            return first_usable(builder, [OWN_SIZES], OwnCache)
