"""What the probes read from inside an attention, and the probe of its softmax."""

from weakref import WeakKeyDictionary

from torch import Tensor

from tracer.probes.gradients import cells_at, sources
from tracer.probes.heads import rotations
from tracer.probes.run import Run
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.probes.wiring import is_linear
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op, carried, readers

_ROWS: WeakKeyDictionary[RecordedAttention, Tensor] = WeakKeyDictionary()  # each takes a gradient


def attentions(subject: Subject) -> list[RecordedAttention]:
    if found := subject.structure.attentions:
        return found
    if subject.is_whole or "att" in subject.built.name.lower():
        raise CannotCheck("found no softmax between QKᵀ and the values")
    raise DoesNotApply("it has no attention")


def own_attentions(subject: Subject) -> list[RecordedAttention]:
    """Return the attentions that can be wrong: not torch's, nor one with a single key."""
    return [a for a in attentions(subject) if not a.is_torchs and a.keys > 1]


def middle_cell(attention: RecordedAttention) -> Tensor:
    """Return one cell from the middle of the context, which has several keys under any mask."""
    return cells_at(attention.context, tuple(size // 2 for size in attention.context.shape))


def weights_row(attention: RecordedAttention) -> Tensor:
    """Return the weights behind that cell: one query's, over all its keys."""
    assert attention.weights
    if attention not in _ROWS:
        row = sources(attention.context, middle_cell(attention), attention.weights)
        _ROWS[attention] = _one_map(row, attention.key_axis)
    return _ROWS[attention]


def _one_map(cells: Tensor, key_axis: int) -> Tensor:
    """Keep the first of several equal rows, since differential attention subtracts two maps."""
    rows = cells.movedim(key_axis, -1)
    read = rows.any(-1).nonzero()
    if len(read) == 2 and rows[tuple(read[0])].sum() > 1:
        rows[tuple(read[1])] = False
    return cells


def cells_behind(attention: RecordedAttention, weights: Tensor, operand: Op) -> Tensor:
    """Return the cells of the scores, the queries or the keys that lie behind these weights."""
    return sources(entering_softmax(attention), weights, operand)


def entering_softmax(attention: RecordedAttention) -> Op:
    """Return the scores as they enter the softmax, before any maximum is subtracted."""
    entering = attention.core.inputs[0]
    shifts = (op for op in entering.since_origin if op.name == "sub" and len(op.inputs) == 2)
    return next((op.inputs[0] for op in shifts), entering)


def softmax_axis(subject: Subject) -> str:
    if not subject.structure.attentions:
        _check_softmax_is_used(subject.base)
    for attention in own_attentions(subject):
        if sum(op.name == "softmax" for op in attention.core.since_origin) > 1:
            raise Bug("softmax is applied to the scores twice", attention.core, "Apply it once.")
        if attention.weights:
            _check_axis(attention, attention.weights.value)
    logits = subject.base.logits
    if logits.ndim == 3 and not sums_to_one(logits.exp(), 2):
        for axis, name in enumerate(("batch", "positions")):
            if sums_to_one(logits.exp(), axis):
                seen = f"the log-probabilities are normalised over the {name}, not the vocabulary"
                raise Bug(seen, subject.base.last_op("log_softmax"))
    return "each query's weights sum to 1 over the keys"


def _check_softmax_is_used(run: Run) -> None:
    """Raise if scores meet the values with no softmax, and with nothing else in its place."""
    live = set(run.ops)
    for op in (op for op in run.graph.ops if op.name == "softmax" and op not in live):
        if any(made.is_data_product for source in op.inputs for made in source.products):
            cure = "Multiply the values by the softmax's result, not by the scores."
            raise Bug("the softmax of the scores is computed, but never used", op, cure)
    for scores in (op for op in run.ops if op.is_data_product):
        steps = list(carried(scores))
        _check_weighted_sum(scores, steps)
        inputs = [op for factor in scores.factors for op in factor.since_origin]
        is_plain = all(is_linear(op) or op.name == "masked_fill" for op in (*inputs, *steps[1:]))
        is_plain &= not any(op.is_statistic for op in steps) and not rotations(steps[-1])
        for context in (op for op in readers(steps) if op.is_data_product):
            if logarithm := next((op for op in steps if op.name == "log_softmax"), None):
                raise Bug("the values are weighted by log-probabilities", logarithm, "Use softmax.")
            if is_plain:
                raise Unusual("the scores weight the values with no softmax", context)


def _check_weighted_sum(scores: Op, steps: list[Op]) -> None:
    """Raise if attention weights meet the values in no product that sums over the keys."""
    names = {op.name for op in steps}
    for op in (op for op in steps if op.name == "mul") if "softmax" in names else ():
        sides = [source.products for source in op.inputs]
        meets_values = len(sides) == 2 and (scores,) in sides and all(sides) and len({*sides}) == 2
        if meets_values and not any(user.name == "sum" for user in op.users):
            cure = "Write `weights @ v`. In an einsum, give the keys' axis one letter in both."
            raise Bug("the weights and the values are not summed over the keys together", op, cure)


def _check_axis(attention: RecordedAttention, weights: Tensor) -> None:
    """Raise unless the weights sum to 1 along the axis that their product with V sums away."""
    keys = [
        axis for axis, at in enumerate(weights_row(attention).nonzero().T) if len(at.unique()) > 1
    ]
    summed = [axis for axis in range(weights.ndim) if sums_to_one(weights, axis)]
    if not summed and sums_to_one(weights.flatten(), 0):
        raise Bug("the attention weights sum to 1 over all axes together", attention.weights)
    if len(keys) != 1 or not summed:
        raise CannotCheck("can't tell which axis the weights are normalised over")
    if keys[0] not in summed:
        raise Bug(
            f"the attention weights {tuple(weights.shape)} sum to 1 over axis {summed[-1]}, "
            f"but the keys are on axis {keys[0]}",
            attention.core,
        )
    if weights.shape[keys[0]] % attention.keys**2 == 0:
        seen = f"one softmax takes the scores of all {attention.keys} queries together"
        raise Bug(seen, attention.core)


def sums_to_one(tensor: Tensor, axis: int) -> bool:
    return bool((tensor >= 0).all() and ((tensor.sum(axis) - 1).abs() < 1e-6).all())
