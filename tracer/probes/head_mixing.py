"""The probe that follows each token into an attention's heads, and out again."""

import torch
from torch import Tensor

from tracer.probes.attention import cells_behind, middle_cell, own_attentions, weights_row
from tracer.probes.gradients import cells_at, sources
from tracer.probes.images import check_patches, reads_an_image
from tracer.probes.run import Run
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op, carried, upstream
from tracer.user_models.graph.operations import REORDERS


def head_mixing(subject: Subject) -> str:
    own = own_attentions(subject)
    for op in (op for attention in own for op in (attention.scores, attention.context) if op):
        _check_sums(op)
    if reads_an_image(subject):
        check_patches(subject)
    followed = [_check_split(subject.base, a) + _check_merge(subject.base, a) for a in own]
    for attention in own if not all(followed) else ():
        _check_reads_others(attention)
    if not all(followed):
        raise CannotCheck("can't follow the tokens into the heads and out again")
    return "splitting and merging the heads keeps each token's numbers together"


def _check_sums(op: Op) -> None:
    """Raise if an einsum sums an axis that only one of its factors has, such as the heads'."""
    letters = op.product.letters if op.product else ()
    for place, factor in enumerate(op.factors if letters else ()):
        for letter, size in zip(letters[place], factor.shape, strict=True):
            if size > 1 and letter not in letters[1 - place] + letters[2]:
                seen = f"this product adds up an axis of {size} that only one of its factors has"
                raise Bug(seen, op, "Name each axis of the heads in the einsum's result too.")


def _check_reads_others(attention: RecordedAttention) -> None:
    """Raise if all the keys of one query are made from a single vector of the sequence."""
    memory = attention.read_by(1)
    if len(memory.shape) == 3 and min(memory.shape) > 1 and attention.operands[1].projection:
        read = sources(attention.context, middle_cell(attention), memory).any(-1)
        if read.sum() == 1:
            seen = f"the {attention.keys} keys that one query reads are the heads of a single token"
            raise Bug(seen, attention.scores or attention.core)


def _tokens(run: Run, operand: Op, cells: Tensor, keys: int) -> Tensor | None:
    """Return which tokens, as (batch, length), these cells of Q, K or V were made from."""
    start = None if operand.origin.is_residual else operand.projection  # x + conv(x) mixes tokens
    behind = upstream(start.inputs[0] if start else operand, lambda op: op is op.origin)
    for op in behind[::-1] if start else behind:
        if run.by_position(op, None, keys) is not None:
            found = run.by_position(op, sources(operand, cells, op), keys)
            return None if found is None else found.any(-1)
    return None


def _check_split(run: Run, attention: RecordedAttention) -> bool:
    """Raise unless a query's n keys, and values, come from n tokens. Return False if unknown."""
    _, keys, values = attention.operands
    if attention.scores:
        count = int(cells_behind(attention, weights_row(attention), attention.scores).sum())
        value_cells = sources(attention.context, middle_cell(attention), values)
        reads = [(keys, cells_behind(attention, weights_row(attention), keys), count)]
        if values not in keys.since_origin:  # or the scores would read its other features too
            reads.append((values, value_cells, min(count, int(value_cells.sum()))))
    else:
        reads = [
            (x, cells_at(x, (0,) * (x.value.ndim - 2)), x.value.shape[-2]) for x in (keys, values)
        ]
    for name, (operand, cells, count) in zip(("keys", "values"), reads, strict=False):
        tokens = _tokens(run, operand, cells, attention.keys)
        if tokens is None or not tokens.any():
            return False
        others = max(attention.keys - tokens.shape[1], 0)  # a prefix or a memory is no token
        if (found := int(tokens.sum())) < min(count - others, tokens.shape[1]):
            seen = f"the {count} {name} that one query reads come from only {found} of the tokens"
            raise Bug(seen, _reshape(operand.since_origin) or operand)
    return True


def _check_merge(run: Run, attention: RecordedAttention) -> bool:
    """Raise unless a token's output comes from its own queries. Return False if unknown."""
    output, queries = run.structure.outputs[attention], attention.operands[0]
    cells = torch.zeros(output.value.shape, dtype=torch.bool)
    by_position = run.by_position(output, cells, attention.keys)
    if by_position is None:
        return False
    cell = min(1, len(by_position) - 1), -2
    by_position[cell] = True
    if attention.weights:  # around the softmax, which may be the one at fault
        cells = cells_behind(attention, sources(output, cells, attention.weights), queries)
    else:
        cells = sources(output, cells, queries)
    tokens = _tokens(run, queries, cells, attention.keys)
    if tokens is None or not tokens.any():
        return False
    last = queries.projection  # in Primer it is a convolution, which reads a few neighbours
    reach = last.factors[1].shape[-1] if last and last.name == "conv1d" else 1
    if tokens.sum() <= reach and tokens[cell]:
        return True
    count = int(tokens.sum())
    whose = f"{count} different tokens" if count > 1 else "another token"
    merging = [op for op in carried(attention.context) if op.index <= output.index]
    # With the keys split rightly, the fault is in the merge unless the queries lack a transpose.
    at = _reshape(merging) if _turns(queries.since_origin) else _reshape(queries.since_origin)
    raise Bug(f"one token's output is put together from the heads of {whose}", at or output)


def _reshape(ops: list[Op]) -> Op | None:
    return next((op for op in ops if op.name in ("view", "reshape", "flatten", "cat")), None)


def _turns(ops: list[Op]) -> bool:
    return not _reshape(ops) or any(op.name in REORDERS for op in ops)
