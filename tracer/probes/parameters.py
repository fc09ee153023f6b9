"""Compare the tensors that gradients reach with those that the model has registered."""

import re
from collections.abc import Sequence
from dataclasses import replace
from dis import get_instructions
from inspect import isfunction, unwrap
from itertools import accumulate, chain

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from tracer.probes.gradients import sources
from tracer.probes.other_readers import other_reader
from tracer.probes.run import Run
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.tracing.tree import is_under
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.conventions import HEADS, is_named
from tracer.user_models.calling.results import floats
from tracer.user_models.failure import is_users, location_of
from tracer.user_models.graph.graph import ModuleCall, Op, downstream
from tracer.user_models.graph.operations import CHOICES
from tracer.user_models.loading.excerpts import Place
from tracer.user_models.preserve import tensors
from tracer.user_models.watching.watcher import autograd_nodes

_TAKES_WEIGHTS = ("add", "mul", "layer_norm", "rms_norm", "linear")
_OTHER_PASSES = r"forward_\w+|[a-z]\w*_forward|training_step|(compute_|get_)?loss"
_SEGMENTS = re.compile(r"seg|type")


def _leaves(subject: Subject, *outputs: Tensor) -> set[int]:
    """Return the ids of the tensors that a backward pass from these would reach."""
    nodes = autograd_nodes(*outputs)
    if any("Checkpoint" in node.name() for node in nodes):
        raise CannotCheck("checkpointing hides which weights a gradient reaches")
    has_own_backward = any(isinstance(node, BackwardCFunction) for node in nodes)
    hidden = {id(p) for p in subject.trainable.values()} & subject.base.weights
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return reached | hidden if has_own_backward else reached


def _never_learned(subject: Subject) -> dict[int, Op]:
    """Plain `torch.ones(d)` and `torch.zeros(d)` on the way of the data, with their first users.

    They change nothing as they are, so they can only have been meant to learn.
    """
    held = (value for part in subject.parts.values() for value in vars(part).values())
    idle = {
        id(tensor)
        for tensor in held
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel() > 1
        if tensor.ndim == 1 or tensor.shape[-1] == subject.call.width
        if tensor.eq(0).all() or tensor.eq(1).all()
    }
    found: dict[int, Op] = {}
    for op in (op for op in subject.base.ops if op.name in _TAKES_WEIGHTS):
        for operand in op.operands:
            if (held_as := id(_base(operand.value))) in idle:
                found.setdefault(held_as, op)
    return found


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def unregistered_parameters(subject: Subject) -> str:
    inputs = subject.base.inputs
    known = {id(t) for t in (*subject.module.parameters(), inputs.source, inputs.target)}
    stray = (_leaves(subject, subject.base.logits) | _never_learned(subject).keys()) - known
    if not stray:
        return "every weight in use is a registered parameter"
    stray |= subject.base.graph.unseen  # such as `nn.Parameter(w) * 0.02`, made in __init__
    names = [path for path, tensor in tensors(subject.module).items() if id(tensor) in stray]
    users = (
        op
        for op in subject.base.graph.ops
        if op.location and any(stray.intersection(w.weights) for w in op.learned)
    )
    seen = f"`parameters()` misses {listed(names)}" if names else (
        "some weights in use are not in `parameters()`: they are made anew in each forward pass, "
        "or are computed from a parameter that was not kept"
    )  # fmt: skip
    raise Bug(seen, next(chain(users, _never_learned(subject).values()), None))


def unused_parameters(subject: Subject) -> str:
    if not subject.trainable:
        raise DoesNotApply("it has no trainable parameters")
    if not (subject.base.ops[-1].is_data or subject.base.graph.unseen or subject.call.is_table):
        raise Bug("the output is not computed from the input at all")
    leaves = _leaves(subject, *floats(subject.base.result))
    if not leaves:
        raise CannotCheck("its output carries no gradient")
    unused = [name for name, tensor in subject.trainable.items() if id(tensor) not in leaves]
    unused = [name for name in unused if not name.startswith(_templates(subject))]
    if any(map(_routes, subject.base.graph.ops)):
        used = {_unnumbered(name) for name in subject.trainable.keys() - unused}
        unused = [name for name in unused if _unnumbered(name) not in used]  # an idle expert
    if _has_optional_ids(subject):
        tables = [path for path, part in subject.parts.items() if isinstance(part, nn.Embedding)]
        unused = [name for name in unused if name.rpartition(".")[0] not in tables]
    if unused := [name for name in unused if not _is_for_another_call(subject, name)]:
        _check_other_readers(subject, unused)
    _check_fused_projections(subject.base)
    return "a gradient reaches every parameter that this call is meant to use"


def _check_other_readers(subject: Subject, unused: list[str]) -> None:
    """Raise unless a script, or another of the model's own methods, uses each of these weights.

    If only a layer's other method does, its `forward` may have forgotten it, and that warns.
    """
    parts = {name: _idle_part(subject, name) for name in unused}
    readers = {part: _reader(subject, part) for part in set(parts.values())}
    if unread := [name for name in unused if not readers[parts[name]]]:
        weight = id(subject.trainable[unread[0]])
        users = (op for op in subject.base.ops if any(weight in w.weights for w in op.learned))
        _check_detached(next(users, None), listed(unread))
        at = _where_made(subject, unread[0]) or _owner(subject, unread[0])
        raise Bug(f"no gradient reaches {listed(unread)}", at)
    for part in parts.values():
        if "." in part and (place := readers[part]):
            raise Unusual(f"`{place.name}` uses {part}, but `forward` doesn't", place.location)


def _check_detached(start: Op | None, what: str) -> None:
    """Raise if a `detach()` stands between an operation and the output."""
    for op in downstream(start) if start else ():
        if op.name == "detach" and not op.inputs[0].is_statistic:
            cure = "Go on with the tensor itself, and detach only a copy that you keep."
            raise Bug(f"no gradient reaches {what}, since a `detach()` cuts it off", op, cure)


def _reader(subject: Subject, part: str) -> Place | None:
    path, _, attribute = part.rpartition(".")
    owner = subject.parts.get(path)
    return None if owner is None or not part else other_reader(subject.module, owner, attribute)


def _idle_part(subject: Subject, name: str) -> str:
    """Return the path of the largest part around a weight that no operation read, if any."""
    touched = {key for op in subject.base.graph.ops for w in op.learned for key in w.weights}
    used = [path for path, weight in subject.trainable.items() if id(weight) in touched]
    paths = accumulate(name.split("."), "{}.{}".format)
    return next((path for path in paths if not any(is_under(other, path) for other in used)), "")


def _where_made(subject: Subject, name: str) -> str | None:
    """Return the line of `__init__` that stores the idle part around a weight."""
    owner, _, attribute = _idle_part(subject, name).rpartition(".")
    for kind in type(subject.parts.get(owner)).__mro__:
        if is_users(kind.__module__) and isfunction(init := unwrap(vars(kind).get("__init__", id))):
            for step in get_instructions(init):
                line = step.positions and step.positions.lineno
                if line and (step.opname, step.argval) == ("STORE_ATTR", attribute):
                    return location_of(init.__code__.co_filename, line)
    return None


def _is_for_another_call(subject: Subject, name: str) -> bool:
    """Return whether a weight is named in a branch that didn't run, or is a head for the caller."""
    idle = _idle_part(subject, name)
    owner, _, attribute = idle.rpartition(".")
    if not idle or owner not in subject.parts:
        return False
    if attribute.isdigit():  # a list may hold parts for an input that we left out
        left = parameters(subject.module.forward).keys() - subject.call.roles.keys()
        return any(is_named(argument, "retrieved|context|mem(ory|ories|s)") for argument in left)
    while owner and isinstance(subject.parts[owner], nn.ModuleDict):  # it has no code of its own
        owner = owner.rpartition(".")[0]
    kind = type(subject.parts[owner])
    names = [
        "forward",
        *(name for name in dir(kind) if is_named(name, _OTHER_PASSES) and not owner),
    ]
    for method in names:  # it grows by the names in each method that `forward` calls
        if is_users(kind.__module__) and isfunction(function := getattr(kind, method, None)):
            names += set(unwrap(function).__code__.co_names) - {*names, "__init__"}
    return attribute in names or (not owner and attribute in HEADS and subject.is_whole)


def _check_fused_projections(run: Run) -> None:
    """Raise if a third of a fused Q, K and V is dropped. The matrix still gets a gradient."""
    heads = (head for head in run.structure.attentions if head.keys > 1 and not head.is_torchs)
    fused = {op.location: op for h in heads for op, made in h.projections.items() if len(made) > 1}
    for op in fused.values():
        slopes = sources(run.ops[-1], torch.ones(run.ops[-1].shape, dtype=torch.bool), op)
        idle = 1 - slopes.reshape(-1, op.shape[-1]).any(0).double().mean()
        if 0.3 < idle < 1 and op.name in ("linear", "addmm", "matmul"):
            _check_detached(op, f"{idle:.0%} of what {op.path or 'a projection'} makes")
            cure = "Split its output into Q, K and V, and use each of them once."
            raise Bug(f"{idle:.0%} of what this projection makes is never used", op, cure)


def _has_optional_ids(subject: Subject) -> bool:
    """Return whether it takes segment ids that we left out, so that their table stands idle."""
    given = subject.call.roles
    return any(_SEGMENTS.search(n) for n in parameters(subject.module.forward) if n not in given)


def _templates(subject: Subject) -> tuple[str, ...]:
    """Return the paths of the idle layers that torch's stacks were copied from."""
    stacks = nn.TransformerEncoder | nn.TransformerDecoder
    running = (subject.parts.get(path) for path in subject.base.paths)
    copies = [layer for part in running if isinstance(part, stacks) for layer in part.layers]
    kinds = set(map(type, copies))
    return tuple(
        f"{path}."
        for path, part in subject.parts.items()
        if type(part) in kinds and path not in subject.base.paths and not path[-1].isdigit()
    )


def _routes(op: Op) -> bool:
    """Return whether an operation chooses experts, or picks out the tokens for one."""
    picks_tokens = op.name == "getitem" and any(operand.is_choice for operand in op.operands)
    chooses = op.name in (*CHOICES, "sort") and any(source.projection for source in op.inputs)
    return bool(op.inputs) and (picks_tokens or chooses)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+(?=\.)", "#", name)


def _owner(subject: Subject, name: str) -> ModuleCall | None:
    """The first step of the nearest module that ran, and should have used this parameter."""
    while name:
        name = name.rpartition(".")[0]
        located = (op for op in subject.base.ops if op.location)
        inside = (op for op in located if name in (call.path for call in op.calls))
        if op := next(inside, None):
            depth = [call.path for call in op.calls].index(name) + 1
            location = op.calls[depth].location if depth < len(op.calls) else op.location
            return replace(op.calls[depth - 1], location=location)
    return None


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
