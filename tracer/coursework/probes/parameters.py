"""Compare the tensors that gradients reach with those that the model has registered."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tracer.coursework.probes.graph import Op
from tracer.coursework.probes.subject import Subject
from tracer.coursework.probes.verdicts import Bug, CannotCheck, DoesNotApply
from tracer.tracing.foreign.calling import floats
from tracer.tracing.foreign.preserve import tensors

_OPTIONAL_INPUT = re.compile(r"seg(ment)?_?emb|token_type|type_emb")  # we pass no segment ids


def _leaves(subject: Subject) -> dict[int, Tensor]:
    """Every tensor that a backward pass would reach."""
    nodes = [tensor.grad_fn for tensor in floats(subject.base.result) if tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        fresh = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= fresh
        nodes += fresh
    return {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}


def unregistered_parameters(subject: Subject) -> str:
    inputs = subject.base.inputs
    known = {id(t) for t in (*subject.module.parameters(), inputs.source, inputs.target)}
    stray = _leaves(subject).keys() - known
    if not stray:
        return "every weight in use is a registered parameter"
    names = [path for path, tensor in tensors(subject.module).items() if id(tensor) in stray]
    users = (op for op in subject.base.recorder.ops if any(stray & w.weights for w in op.learned))
    seen = f"`parameters()` misses {_listed(names)}" if names else (
        "some weights in use are not in `parameters()`: they are made anew in each forward pass, "
        "or are computed from a parameter that was not kept"
    )  # fmt: skip
    raise Bug(seen, next(users, None))


def unused_parameters(subject: Subject) -> str:
    if not subject.trainable:
        raise DoesNotApply("it has no trainable parameters")
    leaves = _leaves(subject)
    if not leaves:
        raise CannotCheck("its output carries no gradient")
    unused = [name for name, tensor in subject.trainable.items() if id(tensor) not in leaves]
    if any(op.name in ("topk", "max", "sort") for op in subject.base.recorder.ops):
        used = {_unnumbered(name) for name in subject.trainable.keys() - unused}
        unused = [name for name in unused if _unnumbered(name) not in used]  # an idle expert
    if unused := [name for name in unused if not _OPTIONAL_INPUT.search(name)]:
        raise Bug(f"no gradient reaches {_listed(unused)}", _owner(subject, unused[0]))
    return "a gradient reaches every parameter"


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+(?=\.)", "#", name)


def _owner(subject: Subject, name: str) -> Op | None:
    """The first step of the nearest module that ran, and should have used this parameter."""
    while name:
        name = name.rpartition(".")[0]
        inside = (op for op in subject.base.ops if name in (call.path for call in op.calls))
        if op := next(inside, None):
            depth = [call.path for call in op.calls].index(name) + 1
            location = op.calls[depth].location if depth < len(op.calls) else op.location
            return replace(op, calls=op.calls[:depth], location=location)
    return None


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
