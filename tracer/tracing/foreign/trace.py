"""Trace someone else's model: run it at the sizes asked for, and at two others to name its axes."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace as changed
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from tracer.errors import InputError, blame
from tracer.tracing.foreign.assemble import assemble
from tracer.tracing.foreign.axes import Witness, name_axes
from tracer.tracing.foreign.calling import Call
from tracer.tracing.foreign.construct import Built, build, parameters
from tracer.tracing.foreign.discover import ForwardCrash, find_call
from tracer.tracing.foreign.failure import Crash, contained
from tracer.tracing.foreign.folding import encoder_and_decoder, folded
from tracer.tracing.foreign.hollow import Hollow, ReadOnly, Unallocated
from tracer.tracing.foreign.preserve import tensors
from tracer.tracing.foreign.roles import assign_roles
from tracer.tracing.foreign.runs import is_hollow, record
from tracer.tracing.foreign.sizes import size_name
from tracer.tracing.plan import Outline, Plan, Planner, Request, make_plan
from tracer.tracing.terms import Formula
from tracer.tracing.trace import Trace, steps_to_show
from tracer.tracing.tree import Node, Pass, Value, Weight

METHOD = "Recorded from a run at these sizes. An axis is named where other runs bear the name out."
_WITNESSES = ((2, 4, 3), (5, 7, 5))  # batch, source and target: no two grow in the same ratio
_AFFORDABLE = 300_000_000  # parameters


def trace_code(
    target: object,
    request: Request,
    planner: Planner = make_plan,
    args: Mapping[str, object] | None = None,
    name: str = "",
) -> Trace:
    """`target` is a class, a function that builds a model, or a module."""
    built = _build(target, args)
    name = name or built.name
    if not built.live and is_hollow(built.module) and _count(built.module) <= _AFFORDABLE:
        with suppress(Crash):
            if not (trace := trace_built(built, request, name, planner)).error:
                return _with_choices(trace, built, args)
        built = build(target, args, as_written=True)  # it may have needed its weights' values
    return _with_choices(trace_built(built, request, name, planner), built, args)


def _build(target: object, args: Mapping[str, object] | None) -> Built:
    with suppress(Crash), Unallocated():
        return build(target, args, as_written=True)
    return build(target, args, as_written=True)  # a constructor may read its weights


def _with_choices(trace: Trace, built: Built, args: Mapping[str, object] | None) -> Trace:
    given = {size_name(key) or key for key in args or ()}
    ours = {k: v for k, v in built.arguments.items() if (size_name(k) or k) not in given}
    if not (chosen := ", ".join(f"{k}={v!r}" for k, v in ours.items() if k != "device")):
        return trace
    note = f"For want of a default, tracer chose {chosen}; set your own with --arg."
    return replace(trace, notes=(note, *trace.notes))


def trace_built(built: Built, request: Request, name: str, planner: Planner) -> Trace:
    if any(isinstance(part, torch.jit.ScriptModule) for part in built.module.modules()):
        raise InputError(
            f"{name} is TorchScript, whose steps can't be seen: give the module itself"
        )
    if request.kv_cache:
        raise InputError(
            f"{name}: --kv-cache needs a config, as each model keeps its cache in its own way; "
            "without it, every step reads the whole prefix"
        )
    with contained(), ReadOnly(built.module) if built.live else nullcontext():
        subject = _Subject(built, _call(built, request), request.mode == "train")
        with blame(name):
            plan = planner(subject.outline(request), request)
            return subject.trace(name, request, plan)


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _call(built: Built, request: Request) -> Call:
    try:
        with Hollow() if is_hollow(built.module) else nullcontext():
            call = find_call(built)
    except ForwardCrash as crash:  # run it all the same, to show how far it gets
        return crash.call
    wanted = parameters(call.module.forward)
    optional = [
        n for n, role in call.roles.items() if role == "labels" and wanted[n].default is None
    ]
    if request.mode == "infer":  # there are no labels then
        return changed(call, roles={n: r for n, r in call.roles.items() if n not in optional})
    return call


class _Run(NamedTuple):
    tree: Node
    sizes: dict[str, int]
    unused: tuple[Weight, ...]
    notes: tuple[str, ...]
    error: str


class _Subject:
    """A model that we know how to call, with the two runs that every other is compared with."""

    def __init__(self, built: Built, call: Call, training: bool) -> None:
        self.built, self.call, self.training = built, call, training
        self.axes = ("batch", "src_len", "tgt_len") if call.two_stacks else ("batch", "seq_len")
        self.stack = "decoder" if call.causal else "encoder"
        lengths = [dict(zip(self.axes, sizes, strict=False)) for sizes in _WITNESSES]
        runs = [self._run(own) for own in lengths]
        self.witnesses = [Witness.of(run.tree, own) for run, own in zip(runs, lengths, strict=True)]
        self.sample = runs[0]

    def _run(self, lengths: dict[str, int]) -> _Run:
        tape = record(self.call, lengths, self.training)
        if any(attention.mask[0] for attention in tape.attentions):
            self.stack = "decoder"
        sizes = assign_roles(tape, self.stack)
        tree, unused = assemble(tape)
        notes = [f"FLOPs leave out what happens inside {op}." for op in sorted(tape.uncounted)]
        return _Run(tree, sizes, unused, tuple(notes), tape.error)

    def named(self, lengths: dict[str, int]) -> _Run:
        run = self._run(lengths)
        sizes = self.sample.sizes | run.sizes
        tree = folded(name_axes(run.tree, tuple(lengths.items()), sizes, self.witnesses))
        return run._replace(tree=tree, sizes=sizes | lengths)

    @property
    def generates(self) -> bool:
        is_causal = self.call.two_stacks or self.stack == "decoder"
        takes_tokens = self.call.vocabs[self.call.last] is not None
        return (
            is_causal and takes_tokens and (bool(self.sample.error) or _predicts(self.sample.tree))
        )

    def outline(self, request: Request) -> Outline:
        """A stated limit bounds the lengths that we choose. Past it, the model speaks for itself."""
        sizes = ("src_len", "tgt_len", "seq_len", "source", "target", "prompt", "steps", "step")
        asked = any(getattr(request, size) for size in sizes)
        longest = 0 if asked else self.built.sizes.get("max_len", 0)
        taken = self.sample.sizes.values()
        return Outline(dict.fromkeys(self.axes[1:], longest), self.generates, taken)

    def trace(self, name: str, request: Request, plan: Plan) -> Trace:
        passes: list[Pass] = []
        for step in steps_to_show(plan.steps, request.step) or [0]:
            grown = {plan.decoder_axis: plan.length_at(step)} if step else {}
            run = self.named(plan.lengths | grown)
            passes.append(
                Pass("step" if step else "forward", step or None, run.sizes, _ended(run, step))
            )
            if run.error:
                request = replace(request, step=None)
                break
        whole = Pass("forward", None, run.sizes, _with_unused(_ended(run, 0), run.unused))
        if not plan.steps and not run.error:
            passes = [whole]
        elif plan.steps and self.call.two_stacks:
            passes = list(_encoded_once(passes))
        notes = (*self._notes(request, passes), *run.notes)
        method = METHOD + " Large weights were never allocated." * is_hollow(self.call.module)
        return Trace(
            name, request, plan, whole, tuple(passes), None, method, notes, error=run.error
        )

    def _notes(self, request: Request, passes: list[Pass]) -> Iterator[str]:
        built = self.built
        registered = {id(weight) for weight in built.module.parameters()}
        held = (t for t in tensors(built.module).values() if isinstance(t, nn.Parameter))
        if loose := sum(weight.numel() for weight in held if id(weight) not in registered):
            yield f"{loose:,} weights are not registered, so they are neither counted nor trained."
        if passes[0].name == "encode":
            yield "Steps leave out what depends on the source alone: a loop need only compute it once."
        if request.mode == "infer" and not self.generates:
            yield "There are no steps: this model predicts no next token to feed back."


def _predicts(tree: Node) -> bool:
    """Whether the model returns a score for each word of its vocabulary."""
    return any("vocab" in str(value.axes[-1]) for value in tree.outputs)


def _ended(run: _Run, step: int) -> Node:
    """With what the model returns under its usual name, and at a step the token that follows."""
    tree, rows = run.tree, []
    if _predicts(tree) and not tree.get("logits"):
        rows.append(Node("logits", "head", outputs=tree.outputs))
    if step and not run.error:
        token = Value((Formula.of("batch"), Formula.of(1)), (run.sizes["batch"], 1))
        rows.append(Node("next_token", "value", tree.outputs, (token,)))
    return replace(tree, children=(*tree.children, *rows))


def _with_unused(tree: Node, unused: tuple[Weight, ...]) -> Node:
    if not unused:
        return tree
    names = ", ".join(weight.name for weight in unused[:3]) + ", …" * (len(unused) > 3)
    node = Node("(unused)", "module", weights=unused, note=f"this pass never reads {names}")
    return replace(tree, children=(*tree.children, node))


def _encoded_once(steps: list[Pass]) -> Iterator[Pass]:
    for index, run in enumerate(steps):
        encoder, decoder = encoder_and_decoder(run.tree)
        if encoder and not index:
            yield Pass("encode", None, run.sizes, encoder)
        if decoder:
            yield replace(run, tree=decoder)
