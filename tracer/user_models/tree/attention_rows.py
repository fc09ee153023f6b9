"""Attention as the same six rows, whether it is written out or fused into one kernel."""

from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from tracer.tracing.masks import MaskRule, read_mask
from tracer.tracing.tensors import Matmul, Value
from tracer.tracing.terms import Formula
from tracer.tracing.tree import Attends, Node
from tracer.user_models.graph.attention import RecordedAttention, SeenMask
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.operations import Shape
from tracer.user_models.graph.structure import Structure
from tracer.user_models.tree.parts import RowNames

_LARGEST_MASK = 128  # a wider window is still reported, but not drawn


class AttentionRows:
    """Makes one attention's rows in order, each reading those before it."""

    def __init__(self, head: RecordedAttention, shapes: dict[str, Value]) -> None:
        self.head, self.shapes = head, shapes
        self.made: dict[str, Value] = {}

    def row(self, names: RowNames, role: str, *inputs: Value) -> Node:
        path, output = names.path(role), self.shapes[role]
        self.made[role] = replace(output, source=path)
        return Node(path, "value", inputs, (output,), role=role)

    def scores(self, names: RowNames) -> Node:
        node = self.row(names, "scores", self.made["q"], self.made["k"])
        return _multiplied(node, self.head.scores, sum(op.learns for op in self.head.operands[:2]))

    def weights_and_context(self, names: RowNames) -> Iterator[Node]:
        head = self.head
        yield self.row(names, "weights", self.made["scores"])
        node = self.row(names, "context", self.made["weights"], self.made["v"])
        weights_learn = any(op.learns for op in ([head.core] if head.scores else head.operands[:2]))
        yield _multiplied(node, head.context, weights_learn + head.operands[2].learns)


def _multiplied(node: Node, op: Op | None, gradients: int) -> Node:
    """Return a row with the product that makes it. Fused attention has no op for that."""
    sizes = op.product.summed if op and op.product else node.inputs[0].shape[-1:]
    matmul = matmul_of(node.outputs[0], node.inputs[0], sizes, gradients)
    return replace(node, matmuls=(replace(matmul, component="attention", weighted=False),))


def matmul_of(output: Value, read: Value, summed: Shape, gradients: int) -> Matmul:
    """Return a product's multiply-adds, naming the summed axis after the tensor that it reads."""
    axes = read.axes[-1:] if read.shape[-1:] == summed else tuple(map(Formula.of, summed))
    return Matmul(output.axes + axes, output.shape + summed, gradients=gradients)


def attention_shapes(attention: RecordedAttention) -> dict[str, Value]:
    """Return q, k, v, context, scores and weights, with torch's folded heads taken apart."""
    context, scores = attention.context, attention.scores
    found = {}
    for name, operand in zip("qkv", attention.operands, strict=True):
        op, summed = (context, -2) if name == "v" else (scores, -1)
        shape = operand.shape
        if scores and op and op.product:
            summed = op.product.summed_axis(op.factors.index(operand))
        if name != "v" and summed == -2:  # it was transposed for the product
            shape, summed = (*shape[:-2], shape[-1], shape[-2]), -1
        heads, width = "heads" if name == "q" else "kv_heads", "d_v" if name == "v" else "d_k"
        ends_in_width = (summed == -1) != (name == "v")
        found[name] = _hinted(attention, shape, heads, width if ends_in_width else "")
    keeps_width = is_hinted(found["v"]) and context.shape[-1] == found["v"].shape[-1]
    found["context"] = _hinted(attention, context.shape, "heads", "d_v" if keeps_width else "")
    square = scores.shape if scores else (*context.shape[:-1], found["k"].shape[-2])
    found["scores"] = found["weights"] = _hinted(attention, square, "heads", "heads")
    return found


def _hinted(attention: RecordedAttention, shape: Shape, heads: str, last: str) -> Value:
    """Return a shape with the names that its axes have if runs at other lengths bear them out."""
    if attention.scores and (folded := attention.core.torch_heads):
        shape = (shape[0] // folded, folded, *shape[1:])
    hints = (*[heads] * (len(shape) - 1), last) if last else shape
    return Value(tuple(map(Formula.of, hints)), shape)


def is_hinted(value: Value) -> bool:
    return bool(value.axes[-1].names)


def stacks(structure: Structure, source_stack: str) -> dict[RecordedAttention, tuple[str, ...]]:
    """Return the stacks of each attention's queries and keys. `source_stack` reads the source."""
    heads, readers = structure.attentions, structure.readers_of_an_encoder
    found = {
        head: tuple("decoder" if "target" in op.sides else source_stack for op in head.operands[:2])
        for head in heads
    }
    if source_stack == "decoder" and readers and any(head.mask.causal for head in heads):
        encoder = [head for head in heads if head.core.index < readers[0].memory.index]
        if all(head.mask.causal is False for head in encoder):  # and not layers that share keys
            found |= dict.fromkeys(encoder, ("encoder", "encoder"))
            found |= dict.fromkeys(readers, ("decoder", "encoder"))
    return found | _decoder_of_learned_queries(structure)


def _decoder_of_learned_queries(structure: Structure) -> dict[RecordedAttention, tuple[str, ...]]:
    """Return the stacks in a decoder like DETR's, or nothing if the model has none.

    It follows the encoder, and has both self-attention among a fixed number of learned queries
    and cross-attention from them. A pooling head has only the second.
    """
    heads = structure.attentions
    start = next((at for at, head in enumerate(heads) if head.has_learned_queries), 0)
    decoder = heads[start:]
    queries = {head.context.shape[-2] for head in decoder}
    if not start or len(queries) > 1 or any(head.is_cross for head in decoder):
        return {}
    readers = [
        head
        for head in decoder
        if head in structure.readers_of_an_encoder
        or (head.has_learned_queries and head.operands[1].sides)
    ]
    own = [head for head in decoder if head not in readers]
    if not (readers and own) or any(head.keys not in queries for head in own):
        return {}
    return {head: ("decoder", "decoder" if head in own else "encoder") for head in decoder}


def attends(
    attention: RecordedAttention, queries: str, keys: str
) -> tuple[Attends, MaskRule | None]:
    """Return whose positions attend to whose, and the mask."""
    seen = attention.mask
    if queries != keys and (seen.causal or seen.windowed):  # a triangle over different positions
        return Attends(queries, keys, causal=None), None
    return Attends(queries, keys, seen.causal, seen.windowed), _mask(seen)


def _mask(seen: SeenMask) -> MaskRule | None:
    if not seen.windowed or seen.hidden is None:
        return MaskRule(ahead=Formula()) if seen.causal else None
    corner = 2 * int((~seen.hidden[:, 0]).sum()) + 1
    if corner > _LARGEST_MASK:
        return None
    return _read_once(tuple(map(tuple, (~seen.hidden[:corner, :corner]).tolist())))


_read_once = cache(read_mask)
