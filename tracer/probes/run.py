"""One pass of a user's model, with or without its graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import inf
from typing import cast
from weakref import WeakSet

import torch
from torch import Tensor, nn

from tracer.probes.precision import InOneDtype, without_checkpoints
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.masks import Side
from tracer.user_models.graph import recorder
from tracer.user_models.graph.graph import Graph, Op
from tracer.user_models.graph.structure import Structure

# float64 rounds near 1e-15 and float32 near 1e-6, and the faintest real leak is near 1e-3.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}
# The models that were seen to work in place. Only their graphs need a copy of each value.
_OVERWRITERS: WeakSet[nn.Module] = WeakSet()
_MANY_POSITIONS = 500  # in a batch; only a model that insists on a long input gets so many


def gap(one: Tensor, other: Tensor) -> float:
    """Return the largest difference between two tensors, or 0 if rounding can explain it."""
    one, other = (t.detach().nan_to_num(0, 0, 0) for t in (one, other))
    differences, tolerance = (one - other).abs(), TOLERANCES.get(one.dtype, 0)
    # A value far above the rest, such as one sure probability, is rounded by more than they are.
    largest = float(differences.where(differences > tolerance * one.abs(), 0).max())
    if not largest:
        return 0
    sizes = torch.cat([one.flatten(), other.flatten()]).abs()
    scale = 2 * float(sizes[sizes > 0].median())  # a ReLU or a mask may leave most of them at 0
    return largest if largest > tolerance * scale else 0


@dataclass
class Run:
    """One recorded pass."""

    inputs: Inputs
    result: object  # all that the model returned
    logits: Tensor
    graph: Graph
    structure: Structure
    call: Call

    @property
    def ops(self) -> list[Op]:
        """The data that leads to the logits."""
        return self.structure.ops

    def compared(self, side: Side = "source") -> list[int]:
        """Return the ids that the model compares one side's tokens with."""
        tests = (op for op in self.graph.ops if op.name in ("eq", "ne") and op.constants)
        ids = (op.constants[-1] for op in tests if _is_tokens(op.operands[0], side))
        return [token for token in ids if type(token) is int]

    @cached_property
    def paths(self) -> set[str]:
        """The modules that the logits owe something to."""
        return {call.path for op in self.ops for call in op.calls}

    @cached_property
    def weights(self) -> set[int]:
        """The ids of the learned tensors that the logits owe something to."""
        return {weight for op in self.ops for operand in op.learned for weight in operand.weights}

    def by_position(self, op: Op, tensor: Tensor | None = None, keys: int = 0) -> Tensor | None:
        """Return an op's value, or a tensor of its shape, as (batch, length, width) if it can.

        The length may be an attention's count of `keys` too, which a class token makes larger.
        """
        tensor = op.value if tensor is None else tensor
        batch, length = self.call.extent(self.inputs, side_of(op))
        if tensor.ndim == 2 and len(tensor) in (batch * length, batch * (length - 1), batch * keys):
            inside = replace(self.call, sequence_first=True) if op.torch_heads else self.call
            tensor = inside.unflattened(tensor, batch, len(tensor) // batch)
        lengths = [self.call.lengths[side] for side in self.call.vocabs]  # as in one head's scores
        if tensor.ndim != 3 or tensor.shape[2] in lengths:
            return None
        layouts = (tensor, tensor.transpose(0, 1))
        fits = (length, length - 1, keys, self._frames if side_of(op) == "source" else length)
        return next((t for t in layouts if len(t) == batch and t.shape[1] in fits), None)

    @cached_property
    def _frames(self) -> int:
        """How many positions a convolution before attention leaves of the source, or else 0."""
        first = next(iter(self.structure.attentions), None)
        early = (op for op in self.ops if first and op.index < first.core.index)
        return first.keys if first and any(op.name.startswith("conv") for op in early) else 0

    def last_op(self, name: str = "") -> Op | None:
        """Return the op of this name after the last product, or else the model's very last."""
        named = (op for op in self.ops[-1].since_origin[::-1] if op.name == name)
        return next(chain(named, (op for op in self.ops[::-1] if op.location)), None)


def _is_tokens(op: Op, side: Side) -> bool:
    """Return whether these are one side's tokens, perhaps reshaped, and not a mask of them."""
    if op.name == "input":
        return op.sides == {side} and not op.is_data
    return (
        op.value.dtype == torch.long and len(op.operands) == 1 and _is_tokens(op.operands[0], side)
    )


def side_of(op: Op) -> Side:
    return "target" if "target" in op.sides else "source"


def dtype_of(call: Call) -> torch.dtype:
    """Return the dtype that a model is probed in: float64, unless its weights are in float32."""
    weight = call.weight()
    return torch.float32 if weight.numel() and weight.dtype == torch.float32 else torch.float64


@contextmanager
def in_own_dtype(call: Call, faithful: bool = False, seed: int = 0) -> Iterator[None]:
    """Seed a pass, and keep all of it in the dtype that the weights were given."""
    torch.default_generator.manual_seed(seed)
    default = torch.get_default_dtype()
    mode = InOneDtype(dtype_of(call), faithful)
    torch.set_default_dtype(mode.dtype)
    try:
        with mode, without_checkpoints():
            yield
    finally:
        if mode.saw_a_write:
            _OVERWRITERS.add(call.module)
        torch.set_default_dtype(default)


def compute(call: Call, inputs: Inputs, faithful: bool = False, seed: int = 0) -> Tensor:
    with torch.no_grad(), in_own_dtype(call, faithful, seed):
        return call(inputs)


def record(call: Call, inputs: Inputs, faithful: bool = False) -> Run:
    inputs, graph = record_graph(call, inputs, faithful)
    logits, result = cast(tuple[Tensor, object], graph.result)
    return Run(inputs, result, logits, graph, Structure(graph, graph.root.outputs[0]), call)


def record_graph(
    call: Call, inputs: Inputs, faithful: bool = False, ops: float = inf
) -> tuple[Inputs, Graph]:
    """Return the inputs as the model was given them, and the graph of its first `ops` steps."""
    if inputs.source.shape[:2].numel() > _MANY_POSITIONS:
        gc.collect()  # an earlier graph has cycles, and at this size its values take gigabytes
    dtype, given = dtype_of(call), [inputs.of(side) for side in call.vocabs]
    given = [t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t for t in given]
    inputs = Inputs(given[0], given[1] if call.two_stacks else None, inputs.real)

    def run() -> tuple[Tensor, object]:
        result = ready.run(inputs)
        return call.read(result, inputs), result

    copies = call.module in _OVERWRITERS
    with in_own_dtype(call, faithful), call.warmed_up(inputs) as ready:
        sides = zip(given, call.vocabs, strict=True)
        graph = recorder.record(call.module, run, sides, values=True, ops=ops, copies=copies)
    if not copies and call.module in _OVERWRITERS:  # its first write may have spoilt a value
        return record_graph(call, inputs, faithful, ops)
    if graph.error:
        raise graph.error
    return inputs, graph
