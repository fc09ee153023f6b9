"""The probe of weights that serve twice."""

import re
from collections import Counter

from torch import nn

from tracer.probes.layers import sublayers_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply, Unusual
from tracer.user_models.calling.sizes import settings
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.structure import Structure

_SHARES = re.compile(r"shar\w*_(layer|block)|(layer|block)s?_shar|hidden_groups|loops|recurren")


def _identity(weight: Op) -> object:
    """Return a key for a weight. It has the values, since slices of one parameter differ."""
    return weight.weights, float(weight.value.detach().sum())


def shared_layers(subject: Subject) -> str:
    listed = _listed_twice(subject.module)
    _check_within_attentions(subject.structure, listed)
    sublayers = sublayers_of(subject)
    kinds = {op: own.kind for own in sublayers for op in (*own.openings, own.output)}
    projections = [op for op in subject.structure.ops if op.is_projection]
    suspects = [
        op for op in projections if op in kinds or any(c.module in listed for c in op.calls)
    ]
    if again := _second_use(suspects):
        if _shares_by_design(subject):
            raise DoesNotApply("its settings say that it shares its layers")
        seen = f"this {kinds.get(again, 'block')} runs twice with the same weights"
        if not listed and _loops_over_one_layer(subject, again):
            cure = "ALBERT does so on purpose. If you don't, build a layer for each step."
            raise Unusual(f"{seen}: a loop calls one layer again and again", again, cure)
        raise Bug(seen, again)
    gained = [op for norm in subject.structure.norms for op in norm.ops if op.learned]
    if (again := _second_use(gained)) and not _shares_by_design(subject):
        cure = "Give each sublayer a norm of its own."
        raise Unusual("one norm's weights serve in two places", again, cure)
    return "every sublayer has weights of its own"


def _loops_over_one_layer(subject: Subject, again: Op) -> bool:
    """Return whether the same lines call the same modules more than once, with no others to call.

    An idle matrix of the same shape, or a stack of matrices, was meant for the other layers.
    """

    def route(op: Op) -> tuple[object, ...]:
        return op.location, *((call.module, call.location) for call in op.calls)

    projections = (op for op in subject.structure.ops if op.is_projection)
    uses = [op for op in projections if _identity(op.learned[0]) == _identity(again.learned[0])]
    shapes = {w.shape for w in subject.trainable.values() if id(w) in again.learned[0].weights}
    alike = {id(w) for w in subject.trainable.values() if w.shape in shapes}
    is_alone = alike <= subject.base.weights and all(len(shape) == 2 for shape in shapes)
    return is_alone and len(set(map(route, uses))) < len(uses)


def _listed_twice(model: nn.Module) -> set[nn.Module]:
    """Return the modules that stand more than once in one list, as `[block] * n` has them."""
    counts = (Counter(filter(None, holder._modules.values())) for holder in model.modules())
    return {part for own in counts for part, count in own.items() if count > 1}


def _second_use(ops: list[Op]) -> Op | None:
    """Return the first operation that applies a weight to what was made with that weight."""
    firsts: dict[object, Op] = {}
    for op in (op for op in ops if op.learned):
        first = firsts.setdefault(_identity(op.learned[0]), op)
        if first.ancestors != op.ancestors and not first.ancestors & ~op.ancestors:
            return op
    return None


def _check_within_attentions(structure: Structure, listed: set[nn.Module]) -> None:
    queries: dict[object, RecordedAttention] = {}
    for head, output in structure.outputs.items():
        # A loop over the examples uses each head's weights again, but on other data.
        is_listed = any(call.module in listed for call in head.first.calls)
        read = None if is_listed else float(head.entry.value.detach().sum())
        key = output, read, *map(_identity, head.first.learned)
        if head.first.learned and queries.setdefault(key, head).first is not head.first:
            raise Bug("one head's weights serve for all the heads", head.first)
        # Some designs share Q's weights with K, but none with V as well.
        projections = {op for operand in head.operands if (op := operand.projection)}
        if len(projections) == 3 and len({_identity(op.learned[0]) for op in projections}) == 1:
            raise Bug("Q, K and V are all made with the same weights", head.first)


def _shares_by_design(subject: Subject) -> bool:
    stated = settings(subject.module).items()
    switched_on = (key for key, value in stated if isinstance(value, int | str) and value)
    return bool(_SHARES.search(" ".join(switched_on)))
