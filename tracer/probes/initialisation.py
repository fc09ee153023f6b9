"""The probe of the weights that a model starts with. The others draw their own."""

import re
from inspect import isfunction
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tracer.probes.norms import named_norms, starts_as_usual
from tracer.probes.parameters import listed
from tracer.probes.scale import is_scaled_weight
from tracer.probes.subject import Subject
from tracer.probes.verdicts import DoesNotApply, Unusual
from tracer.user_models.calling.conventions import SETS_WEIGHTS, is_named
from tracer.user_models.failure import FAILURES, location_of
from tracer.user_models.graph.graph import ModuleCall, Op, carried
from tracer.user_models.graph.operations import SCALINGS
from tracer.user_models.loading.neighbours import project_text

_POSITIONS = re.compile(r"pos(?!ition_?wise|t)|sinus|\bpe\b", re.IGNORECASE)


def initial_weights(subject: Subject) -> str:
    if not subject.fresh or not subject.trainable:
        raise DoesNotApply("it has no weights, or they may have been trained")
    own = {name: p for name, p in subject.fresh.named_parameters() if not is_lazy(p)}
    users = _first_users(subject)
    own = {name: weight for name, weight in own.items() if name in users}
    unset = [name for name, weight in own.items() if weight.isnan().any()]
    if unset and _is_set_up_later(subject):
        raise DoesNotApply("its weights may be set after it is built")
    if unset:
        cure = "`torch.empty` sets nothing: fill each weight, as with `nn.init.trunc_normal_`."
        seen = f"whatever was in memory is left in {listed(unset)}"
        raise Unusual(seen, users[unset[0]], cure)
    _check_matrices(own, users)
    _check_initialisers(subject)
    _check_frozen_tables(subject, subject.fresh)
    if not subject.built.is_guessed:
        _check_sizes(subject, own, users)
    for call in named_norms(subject):
        # A norm of Q or K, or at the end of a branch, may be meant to start small.
        if not call.inputs[0].origin.is_product:
            _check_norm(call, subject.fresh, starts_as_usual(subject, call))
    return "its matrices start at random, and its norms leave a normalised input as it is"


def _first_users(subject: Subject) -> dict[str, Op]:
    names = {id(weight): name for name, weight in subject.trainable.items()}
    uses = ((key, op) for op in subject.base.ops for w in op.learned for key in w.weights)
    return {names[key]: op for key, op in reversed([*uses]) if key in names}


def _is_set_up_later(subject: Subject) -> bool:
    """Return whether one of its methods, or the model that it is a part of, may set its weights."""
    if not subject.is_whole:
        return len(subject.parts) > 1
    return any(is_named(name, SETS_WEIGHTS) for name in vars(type(subject.module)))


def _check_matrices(own: dict[str, nn.Parameter], users: dict[str, Op]) -> None:
    """Raise if a matrix starts at one value. Zeros are usual in some, but not in two in a row."""
    matrices = {n: w for n, w in own.items() if users[n].is_projection and w.squeeze().ndim > 1}
    zeros = {users[name] for name, weight in matrices.items() if not weight.any()}
    for name, weight in matrices.items():
        first, behind = weight.flatten()[0], users[name].inputs[0].products
        if torch.all(weight == first) and (first or (behind and zeros.issuperset(behind))):
            seen = f"every weight of {name} starts at {first:g}, so its features all learn alike"
            raise Unusual(seen, users[name])


def _check_initialisers(subject: Subject) -> None:
    """Raise if a method that is written for `self.apply` is named nowhere else in the project."""
    kind = type(subject.module)
    for name, method in vars(kind).items() if kind.__bases__ == (nn.Module,) else ():
        if is_named(name, r"_*init\w*_(weights?|param\w*)") and isfunction(method):
            code = method.__code__
            is_for_apply = code.co_varnames[1 : code.co_argcount] in (("module",), ("m",))
            if is_for_apply and project_text(subject.module).count(name) == 1:
                at = location_of(code.co_filename, code.co_firstlineno)
                cure = f"End `__init__` with `self.apply(self.{name})`."
                raise Unusual(f"`{name}` is never called", at, cure)


def _check_frozen_tables(subject: Subject, fresh: nn.Module) -> None:
    """Raise if a frozen table of positions is random, as after a loop that initialises all."""
    twins = dict(fresh.named_parameters())
    for name, table in subject.module.named_parameters():
        is_frozen = name not in subject.trainable and table.squeeze().ndim == 2 and name in twins
        if is_frozen and _POSITIONS.search(name) and (table - twins[name]).abs().max() > 1e-3:
            at = (op for op in subject.base.graph.ops for o in op.operands if o.tensor is table)
            if "sin(" in project_text(subject.module):
                cure = "Keep the sinusoids in a buffer, or initialise only what `requires_grad`."
                seen = f"{name} is frozen, but random numbers have replaced its sinusoids"
                raise Unusual(seen, next(at, None), cure)


def _check_sizes(subject: Subject, own: dict[str, nn.Parameter], users: dict[str, Op]) -> None:
    """Raise if a sublayer's first matrix starts with weights near 1, and nothing scales them."""
    opening = {op for ff in subject.structure.feed_forwards for op in ff.openings}
    opening |= {op for head in subject.structure.attentions for op in head.projections}
    for name, weight in own.items():
        op = users[name]
        if op in opening and weight.squeeze().ndim > 1 and op.inputs[0].shape[-1] >= 16:
            size = float(weight.detach().float().square().mean().sqrt())
            is_scaled = any(map(is_scaled_weight, op.learned)) or any(
                step.name in SCALINGS and step.constants for step in islice(carried(op), 3)
            )
            if size > 0.55 and not is_scaled:
                cure = "Draw them with a standard deviation near 1/√d_model, or of 0.02."
                seen = f"the weights of {name} start at a size of {size:.2g}"
                raise Unusual(seen, op, cure)


def _check_norm(call: ModuleCall, fresh: nn.Module, is_usual: bool) -> None:
    """Raise if a fresh norm changes an input that is normalised already."""
    shape = call.inputs[0].shape
    signs = (torch.from_numpy(np.indices(shape).sum(0)) % 2 * 2.0 - 1).float()
    try:
        output = fresh.get_submodule(call.path).eval()(signs).detach()
        change = float((output - signs).square().mean().sqrt())
    except FAILURES:  # it takes other arguments too
        return
    if is_usual and torch.allclose(output.float(), 2 * signs, rtol=0.02):
        cure = "A gain that is used as `1 + weight` must start at 0."
        raise Unusual("with its first weights, this norm doubles its input", call.outputs[0], cure)
    if change > 0.5 and not is_usual:  # a wrong formula is norm_formula's to report
        seen = "changes an input that is normalised already" if output.any() else "gives only zeros"
        cure = "Start the gain at 1, and the shift at 0."
        raise Unusual(f"with its first weights, this norm {seen}", call.outputs[0], cure)
