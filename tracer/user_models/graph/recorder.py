"""Run a user's model and record its graph, with or without the tensors' values."""

import sys
from collections.abc import Callable, Iterable, Sequence
from math import inf
from operator import attrgetter
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction  # so that no mode below sees our own look at a tensor

from tracer.user_models.calling.masks import HIDDEN
from tracer.user_models.calling.results import floats
from tracer.user_models.failure import FAILURES, is_users, user_line
from tracer.user_models.graph import operations
from tracer.user_models.graph.einsum import einsum_in_pairs, multi_dot_in_pairs
from tracer.user_models.graph.graph import Graph, ModuleCall, Op
from tracer.user_models.graph.intercept import Interceptor, forwards_wrapped
from tracer.user_models.graph.operations import FUSED, Product, TorchFunction, operands, tensors_in
from tracer.user_models.graph.uncountable import uncounted_product
from tracer.user_models.preserve import submodules

# What goes wrong inside one of these, even a home-made one, is put down to the line that calls it.
_PRIMITIVES = ("Linear", "Embedding", "Conv1D")
_sides, _learns, _is_made_up = map(attrgetter, ("sides", "learns", "is_made_up"))


def record(
    module: nn.Module,
    run: Callable[[], object],
    inputs: Iterable[tuple[Tensor, str]],
    values: bool = False,
    lines: bool = False,
    ops: float = inf,
    copies: bool = True,
) -> Graph:
    """Return the graph of `run()`, which calls `module`. A crash is kept in `Graph.error`.

    `inputs` pairs each tensor that the model reads with its side, "source" or "target". Those
    that hold floats are data, so masks don't belong among them. With `values` or `lines`, each
    operation notes the user's line that ran it. The pass ends early once it has `ops` operations.
    Values need no `copies` if the model overwrites no tensor.
    """
    recorder = _Recorder(module, values, lines or values, ops, values and copies)
    graph = recorder.graph
    graph.root.inputs = tuple(recorder.add_input(tensor, side) for tensor, side in inputs)
    try:
        with forwards_wrapped(recorder.paths, recorder.call_module), recorder:
            graph.result = run()
    except _EndedEarly:
        return graph
    except FAILURES as error:
        recorder.note_crash(error)
        return graph
    graph.error = graph.crashed_in = graph.crashed_at = None  # the model may have caught one
    returned = [tensor for tensor in floats(graph.result) if tensor.ndim]
    graph.root.outputs = tuple(map(recorder.op, returned[:1]))
    graph.returned = tuple(filter(None, map(graph.find, returned)))
    return graph


class _EndedEarly(BaseException):
    """Ends a pass early. It is no Exception, so that the model's own `except` lets it by."""


class _Recorder(Interceptor):
    opens_attention = True

    def __init__(
        self, module: nn.Module, values: bool, lines: bool, most_ops: float, copies: bool
    ) -> None:
        super().__init__()
        self.most_ops, self.copies = most_ops, copies
        self.graph, self.values, self.lines = Graph(ModuleCall(module, "")), values, lines
        self.paths = {part: path for path, part in submodules(module).items() if path}
        self.caller = sys._getframe(1)
        self.calls: tuple[ModuleCall, ...] = (self.graph.root,)

    def add_input(self, tensor: Tensor, side: str) -> Op:
        op = self._new("input", tensor)
        op.sides, op.is_data, op.learns = frozenset([side]), op.is_float, tensor.requires_grad
        return self._bind(tensor, self._add(op))

    def op(self, tensor: Tensor) -> Op:
        """Return the operation that made a tensor, or a leaf if it was there before the pass."""
        if found := self.graph.find(tensor):
            return found
        leaf = self._new("leaf", tensor)
        leaf.learns, leaf.tensor = tensor.requires_grad, tensor
        if leaf.learns or isinstance(tensor, nn.Parameter):
            leaf.weights = (id(tensor),)
        leaf.is_made_up = tensor.is_meta and not leaf.weights
        if not tensor.is_leaf:
            self.graph.unseen.add(id(tensor))
        return self._bind(tensor, leaf)

    def call_module(
        self, module: nn.Module, forward: TorchFunction, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = ModuleCall(module, self.paths[module], self._running_line() if self.lines else None)
        with DisableTorchFunction():
            given = operands(args, kwargs)
            if given and module._modules:
                self._note_learned_queries(given[0])
            call.inputs = tuple(dict.fromkeys(map(self.op, given)))
        self.calls[-1].items.append(call)
        self.calls += (call,)
        try:
            result = forward(*args, **kwargs)
        except FAILURES as error:
            self.note_crash(error)
            raise
        finally:
            self.calls = self.calls[:-1]
        with DisableTorchFunction():
            returned = [*floats(result)] or [*tensors_in(result)]
            call.outputs = tuple(map(self.op, returned[:1]))
        return result

    def _note_learned_queries(self, tensor: Tensor) -> None:
        """Take learned vectors for data if a layer is run on them, as in DETR or a Perceiver."""
        if tensor.ndim == 3 and (learned := self.op(tensor)).weights:
            queries = self._derive("learned", tensor, (learned,))
            queries.is_data, queries.weights = True, ()
            self._bind(tensor, queries)

    def note_crash(self, error: BaseException, at: tuple[str, list[Any]] | None = None) -> None:
        """Keep the innermost place where an error was seen."""
        graph = self.graph
        if error is not graph.error:
            graph.error, graph.crashed_in, graph.crashed_at = error, self.calls[-1], at

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.graph.ops) >= self.most_ops:
            raise _EndedEarly
        name = operations.name_of(func)
        if name == "einsum" and len(args) > 3:
            with self:
                return einsum_in_pairs(*args)
        if name == "linalg_multi_dot":
            with self:
                return multi_dot_in_pairs(args[0])
        if not self.values:
            if name == "dropout":
                return args[0]
            if func is torch.rand and args in (([],), ((),)):  # the coin that drops a layer
                return torch.ones(())
            self._refuse_made_up_size(name, args)
        if name == "setitem":  # meet a buffer before it has a history
            with DisableTorchFunction():
                self.op(args[0])
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.note_crash(error, (name, [tuple(t.shape) for t in operands(args, kwargs)]))
            raise
        outputs = [*tensors_in(args[0] if name == "setitem" else result)]
        writes = operations.overwrites(func, kwargs)
        if not outputs or (args and result is args[0] and not writes):  # nothing has changed
            return result
        with DisableTorchFunction():
            for tensor in outputs:
                op = self._describe(func, name, args, kwargs, tensor)
                base = self.graph.find(tensor._base) if tensor._base is not None else None
                is_new = tensor is result and not base
                if self.copies and op.is_data and is_new and not self.graph.find(tensor):
                    result = tensor = tensor.clone()  # the model may overwrite it; we keep ours
                self._bind(tensor, op)
                if base and tensor._base is not None and writes:
                    self._bind(tensor._base, self._derive("copy", tensor._base, (base, op)))
        return result

    def _refuse_made_up_size(self, name: str, args: Sequence[Any]) -> None:
        """Raise if the size of a result would depend on values that we made up."""
        if name == "getitem":
            deciding = [tensor for tensor in tensors_in(args[1:]) if tensor.dtype == torch.bool]
        elif name in operations.SIZED_BY_VALUES or (name == "where" and len(args) == 1):
            deciding = [*tensors_in(args)]
        else:
            return
        if any(self.op(tensor).is_made_up for tensor in deciding):
            raise RuntimeError(f"the size of what {name} gives depends on values that aren't there")

    def _describe(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> Op:
        given = [] if name.startswith(operations.READS_SHAPE_ONLY) else operands(args, kwargs)
        given = given[:1] if name in operations.READS_FIRST_ONLY else given
        sources = tuple(map(self.op, given))
        shapes = [source.shape for source in sources]
        own_name, product = operations.classify(name, args, shapes, result.shape)
        op = self._derive(own_name, result, sources, product)
        op.constants = tuple([arg for arg in args if isinstance(arg, (int, float))])
        if kwargs:
            op.options = {key: v for key, v in kwargs.items() if not isinstance(v, Tensor)}
        op.drops = operations.drops(name, args, kwargs)
        if not op.is_float and any(tensor.is_meta for tensor in given):
            op.is_made_up = True
        if name == FUSED and (mask := kwargs.get("attn_mask")) is not None:
            op.hidden = mask <= HIDDEN if mask.is_floating_point() else ~mask
        elif own_name in operations.SOFTMAXES and op.is_data:
            op.hidden = given[0] if given[0].is_meta else given[0] <= HIDDEN
        elif not product and operations.hides_products(func, name):
            self.graph.uncounted.add(name)
        if way := uncounted_product(op, result):
            self.graph.uncounted.add(way)
        return op

    def _derive(
        self, name: str, tensor: Tensor, sources: tuple[Op, ...], product: Product | None = None
    ) -> Op:
        """Add an operation, with all that follows from its operands."""
        op = self._new(name, tensor)
        op.operands, op.product = sources, product
        op.inputs = inputs = tuple([source for source in sources if source.is_data])
        op.is_choice = not op.is_float if inputs else any(s.is_choice for s in sources)
        if op.is_float or not inputs:
            op.sides = op.sides.union(*map(_sides, inputs or sources))
        op.is_data = op.is_float and bool(inputs)
        if op.is_float and not inputs:
            weights = [weight for source in sources for weight in source.weights]
            looks_up = bool(op.sides) and (bool(weights) or name == "embedding")
            op.is_data = looks_up or (name == "linear" and bool(weights))
            op.weights = () if op.is_data else tuple(dict.fromkeys(weights))
        op.learns = op.is_float and name != "detach" and any(map(_learns, sources))
        is_lost = not (inputs or op.is_data or op.weights) and tensor.is_meta
        is_made_up = any(map(_is_made_up, sources))
        op.is_made_up = is_lost or (is_made_up and not (product and op.is_data))
        if self.lines and (op.is_data or op.weights):
            call = self.calls[-1]
            is_primitive = call.path and type(call.module).__name__ in _PRIMITIVES
            op.location = call.location if is_primitive else self._running_line()
        return self._add(op)

    def _new(self, name: str, tensor: Tensor) -> Op:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        op = Op(name, tuple(tensor.shape), strides, is_float)
        op.tensor = tensor if self.values else None
        return op

    def _add(self, op: Op) -> Op:
        op.index, op.calls, op.torch_heads = len(self.graph.ops) + 1, self.calls, self.torch_heads
        self.graph.ops.append(op)
        self.calls[-1].items.append(op)
        return op

    def _bind(self, tensor: Tensor, op: Op) -> Op:
        self.graph.made[id(tensor)] = ref(tensor), op
        return op

    def _running_line(self) -> str | None:
        """Return the user's line that is running inside the model, not the one that called us."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame is not self.caller:
            is_theirs = is_users(frame.f_globals.get("__name__", ""))  # a line is slow to look up
            if is_theirs and (line := user_line([(frame, frame.f_lineno)])):
                return line
            frame = frame.f_back
        return None
