"""Trace someone else's model. Every shape shown comes from a run at the sizes asked for."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from msgspec.structs import replace
from torch import nn

from tracer.errors import CannotTell, InputError, blame, quote
from tracer.imports import collector_paused
from tracer.options import option
from tracer.tracing.plan import Plan, Planner, Request
from tracer.tracing.tensors import Value
from tracer.tracing.terms import Formula
from tracer.tracing.threads import one_thread
from tracer.tracing.trace import Trace, steps_to_show
from tracer.tracing.tree import Node, Pass
from tracer.user_models.calling.arguments import Choices
from tracer.user_models.calling.construct import OWN_SIZES, Built, build
from tracer.user_models.calling.rebuilds import first_usable
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.failure import Crash
from tracer.user_models.graph.shape_only import Unallocated
from tracer.user_models.loading.usage import left_out
from tracer.user_models.preserve import holdings_remembered, tensors
from tracer.user_models.stated import Stated
from tracer.user_models.tree.folding import encoder_and_decoder
from tracer.user_models.tree.forward_pass import count_weights, lacks_values, running
from tracer.user_models.tree.traced import RecordedPass, TracedCode

METHOD = "Recorded from a run at these sizes. An axis is named only where that is certain."
_UNALLOCATED = "Large weights were never allocated."
_AFFORDABLE = 300_000_000  # parameters


@collector_paused()  # a graph is many small objects, none of them garbage yet
def trace_code(
    target: object, request: Request, planner: Planner, stated: Stated, name: str
) -> Trace:
    """Trace a class, a function that builds a model, or a module."""
    crashed: list[Trace] = []

    def traced(built: Built) -> Trace:
        trace = _trace_with_values(target, built, request, name or built.name, planner)
        if trace.error and (built.invented or built.read_from):  # other values of ours may suit it
            crashed.append(trace)
            raise CannotTell(trace.error)
        return trace

    try:
        trace = first_usable(partial(build_lightly, target, stated), [OWN_SIZES], traced)
    except CannotTell:
        if not crashed:
            raise
        trace = crashed[0]
    return replace(trace, notes=(*left_out(target), *trace.notes))


def _trace_with_values(
    target: object, built: Built, request: Request, name: str, planner: Planner
) -> Trace:
    """Trace a model without its large weights, and if that fails, with them."""
    if not built.live and count_weights(built.module) <= _AFFORDABLE and lacks_values(built.module):
        with suppress(Crash, CannotTell):
            if not (trace := _trace_built(built, request, name, planner)).error:
                return _with_choices(trace, built)
        built = build(target, built.stated, built.choices)
    return _with_choices(_trace_built(built, request, name, planner), built)


def _trace_built(built: Built, request: Request, name: str, planner: Planner) -> Trace:
    if any(isinstance(part, torch.jit.ScriptModule) for part in built.module.modules()):
        raise InputError(
            f"{name}: TorchScript hides its steps; give the module before it is scripted"
        )
    with running(built), holdings_remembered(built.module):
        return trace_runs(TracedCode(built, request.mode == "train"), request, name, planner)


def trace_runs(traced: TracedCode, request: Request, name: str, planner: Planner) -> Trace:
    """Return the trace of a model that we know how to call. Call it inside `contained()`."""
    request = traced.with_own_sizes(request)
    with blame(name):
        plan = planner(traced.input_spec(request), request)
        runs = dict(_runs(traced, plan, request))
    last = runs[max(runs)]
    whole = Pass("forward", None, last.sizes, _whole(last), last.unfolded)
    passes = tuple(_passes(runs, traced.call.two_stacks)) if plan.steps or last.error else (whole,)
    notes = tuple(_notes(traced, request, last, passes))
    method = f"{METHOD} {_UNALLOCATED}" if lacks_values(traced.built.module) else METHOD
    trace = Trace(name, request, plan, whole, passes, None, method, notes, error=last.error)
    return replace(trace, knows_flops=not last.uncounted)


def build_lightly(target: object, stated: Stated, choices: Choices) -> Built:
    """Build a model without its large weights, if it can do without them."""
    with suppress(Crash, CannotTell), one_thread(), Unallocated():
        return build(target, stated, choices)
    return build(target, stated, choices)  # a constructor may read its weights


def _runs(traced: TracedCode, plan: Plan, request: Request) -> Iterator[tuple[int, RecordedPass]]:
    """Yield each step that is shown, up to the first that crashes; or else one run, as step 0."""
    runs, sizes = {}, dict[str, int]()
    for step in reversed(steps_to_show(plan.steps, request.step) or [0]):  # the longest shows most
        grown = {plan.decoder_axis: plan.length_at(step)} if step else {}
        runs[step] = traced.run(plan.lengths | grown)
    for step, run in reversed(runs.items()):
        sizes = sizes | run.sizes  # a run that crashed names only the sizes that it met
        if run.error and step:
            run = run._replace(sizes=sizes, error=f"{run.error}\nThis was at step {step:,}.")
        yield step, run
        if run.error:
            return


def _passes(runs: dict[int, RecordedPass], two_stacks: bool) -> Iterator[Pass]:
    for step, run in runs.items():
        tree = _ended(run, feeds_back=bool(step))
        encoder, decoder = encoder_and_decoder(tree) if step and two_stacks else (None, tree)
        if encoder and decoder and step == 1:
            yield Pass("encode", None, run.sizes, encoder)
        yield Pass("step" if step else "forward", step or None, run.sizes, decoder or tree)


def _ended(run: RecordedPass, feeds_back: bool) -> Node:
    """Return the tree with a row for what the model returns, and at a step for the next token."""
    tree, rows = run.tree, []
    if run.returns and not tree.get(run.returns):
        rows.append(Node(run.returns, "head", outputs=tree.outputs, role=run.returns))
    if feeds_back and not run.error:
        token = Value((Formula.of("batch"), Formula.of(1)), (run.sizes["batch"], 1))
        rows.append(Node("next_token", "value", tree.outputs, (token,), role="next_token"))
    return replace(tree, children=(*tree.children, *rows))


def _whole(run: RecordedPass) -> Node:
    """Return a tree that owns every parameter, used or not."""
    tree = _ended(run, feeds_back=False)
    if not run.unused:
        return tree
    names = [weight.name for weight in run.unused]
    listed = ", ".join(names if len(names) < 4 else [*names[:3], "…"])
    weights = tuple(replace(w, name=f"unused {w.name}", role="unused") for w in run.unused)
    node = Node("(unused)", "module", weights=weights, note=f"this pass never reads {listed}")
    return replace(tree, children=(*tree.children, node))


def _notes(
    traced: TracedCode, request: Request, run: RecordedPass, passes: tuple[Pass, ...]
) -> Iterator[str]:
    module = traced.built.module
    registered = {id(weight) for weight in module.parameters()}
    held = (tensor for tensor in tensors(module).values() if isinstance(tensor, nn.Parameter))
    if loose := sum(weight.numel() for weight in held if id(weight) not in registered):
        yield f"{loose:,} weights are not registered, so they are neither counted nor trained."
    own = {weight.dtype for weight in module.parameters()}
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if own == {dtype} and name != request.dtype:
            yield f"Its weights are in {name}; for bytes to match, add {option('dtype', name)}."
    if run.uncounted:
        inside = " and ".join(sorted(run.uncounted))
        yield f"FLOPs are unknown: the products inside {inside} can't be counted."
    if passes[0].name == "encode":
        yield "The encoder is shown as a decoding loop runs it; forward itself runs it every time."
    if request.mode == "infer" and not traced.generates:
        yield "There are no steps: this model predicts no next token to feed back."


def _with_choices(trace: Trace, built: Built) -> Trace:
    """Return the trace with a note of the values that the user didn't give."""
    values = {k: f"{k}={quote(v)}" for k, v in built.arguments.items() if k != "device"}
    chosen = [text for name, text in values.items() if name in built.invented]
    stated = {size_name(key) or key for key in built.stated.args} | built.invented
    own = [text for name, text in values.items() if not {name, size_name(name)} & stated]
    notes = []
    if own:
        how = f"from {' and '.join(built.read_from)}" if built.read_from else "as its file does"
        notes.append(f"Built {how}, with {', '.join(own)}.")
    if chosen:
        cure = f"set your own with {option('args')}"
        notes.append(f"For want of a default, tracer chose {', '.join(chosen)}; {cure}.")
    return replace(trace, notes=(*notes, *trace.notes))
