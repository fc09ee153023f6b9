"""Feed a model a few tokens at a time, with its KV cache."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from inspect import Parameter
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tracer.user_models.calling.arguments import parameters, takes
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.conventions import LABELS, is_named
from tracer.user_models.calling.results import Unreadable, floats
from tracer.user_models.calling.set_up import cache_set_up
from tracer.user_models.decoding.caches import HOLDER, POSITIONS, CacheForm, kept, last_method
from tracer.user_models.graph.graph import Graph
from tracer.user_models.graph.intercept import Interceptor
from tracer.user_models.graph.operations import FUSED, TorchFunction, name_of
from tracer.user_models.graph.recorder import record

_ANY_POSITION = r"(\w+_)?(pos|positions?|idx|index|offset|step)(_\w+)?"
_KEPT = r"(\w+_)?(cache|cached|kv|past)(_\w+)?"
_RESET = r"(reset|clear|empty)_\w*caches?"
_ADVANCE = r"advance\w*|step|increment\w*|commit|(update|set)_(pos|len|seq)\w*"
_UNRELATED = (
    r"(output|return|use)_\w+|\w*(mask|embeds|type_ids|states|mems|memories)|\w*max\w*|" + POSITIONS
)


class Decoding:
    """One pass through `inputs`, a few tokens at a time. Run it inside `preserved`."""

    def __init__(self, call: Call, form: CacheForm, inputs: Inputs) -> None:
        self.call, self.form, self.inputs = replace(call, warm_up=None), form, inputs
        self.done = 0  # positions
        for name in dir(type(call.module)):
            if is_named(name, _RESET) and not parameters(getattr(call.module, name)):
                getattr(call.module, name)()
        batch, length = inputs.of(call.last).shape[:2]
        if form.is_set_up and (set_up := cache_set_up(call.module)):
            set_up(batch, length)
        memory = self._encode() if len(call.methods) > 1 else None
        self.cache = form.make(batch, length + 1, memory) if form.make else None

    def _encode(self) -> Tensor:
        """Run the encoder, once. From then on, a call is the decoder's alone."""
        call, (encode, decode) = self.call, self.call.methods
        memory = next(floats(replace(call, methods=(encode,), head=None).run(self.inputs)))
        fixed = {**call.fixed, **dict.fromkeys(call.memories, memory)}
        self.call = replace(call, methods=(decode,), fixed=fixed)
        return memory

    def left_to_the_caller(self) -> str:
        """Return an argument or a method of the cache that a step may need, and we don't use."""
        call, form = self.call, self.form
        used = {form.holder, form.start, form.positions, *call.roles, *(m.name for m in call.masks)}
        wanted = parameters(last_method(call))
        names = [n for n, p in wanted.items() if p.default is None and n not in used]
        names = [name for name in names if not is_named(name, rf"{LABELS}|{_UNRELATED}")]
        called = {name for part in call.module.modules() for name in _code(part.forward).co_names}
        methods = (n for n in dir(self.cache) if is_named(n, _ADVANCE) and n not in called)
        return next(chain(names, methods, _position_keywords(call)), "")

    def held(self) -> list[Tensor]:
        """Return a copy of the cache: the one that we pass, or what the layers keep as one."""
        own = [] if self.form.holder else [value for *_, value in kept(self.call.module, _KEPT)]
        return [tensor.clone() for tensor in floats_held(self.cache, own)]

    def next_inputs(self, count: int = 1) -> Inputs:
        """Return what the model is given for the next positions."""
        start = 0 if self.form.whole else self.done
        tokens = self.inputs.of(self.call.last)[:, start : self.done + count]
        return replace(self.inputs, **{self.call.last: tokens})

    def cache_arguments(self, tokens: Tensor) -> dict[str, object]:
        """Return the arguments that place these next tokens after what is cached."""
        form, first = self.form, 0 if self.form.whole else self.done
        positions = torch.arange(first, first + tokens.shape[1], device=tokens.device)
        extra = {
            form.holder: self.cache,
            form.switch: True,
            form.start: positions[:1].repeat(len(tokens)) if form.per_row else self.done,
            form.positions: positions[None] if form.positions == "position_ids" else positions,
        }
        return {name: value for name, value in extra.items() if name}

    def _without_padding_masks(self) -> dict[str, object]:
        """Return None for each optional padding mask. Ours would have no place for cached keys."""
        call, wanted = self.call, parameters(last_method(self.call))
        names = (mask.name for mask in call.masks if mask.side == call.last and not mask.square)
        return {name: None for name in names if name in wanted and wanted[name].default is None}

    def feed(self, inputs: Inputs) -> object:
        """Run the model on what `next_inputs` gave, and return its result."""
        call, tokens = self.call, inputs.of(self.call.last)
        extra = self._without_padding_masks() | self.cache_arguments(tokens)
        result = replace(call, head=None).invoke_with(inputs, extra)
        self.done = tokens.shape[1] + (0 if self.form.whole else self.done)
        if self.form.holder and (returned := _cache_in(result, self.done)) is not None:
            self.cache = returned
        return getattr(call.module, call.head)(next(floats(result))) if call.head else result

    def logits(self, count: int = 1) -> Tensor:
        """Feed the next tokens, and return the logits at the last of them."""
        if self.form.singly and not self.done and count > 1:
            return [self.logits() for _ in range(count)][-1]
        inputs = self.next_inputs(count)
        result, side = self.feed(inputs), self.call.last
        with suppress(Unreadable):
            return at_last_position(self.call.read(result, inputs))
        new = replace(inputs, **{side: inputs.of(side)[:, -count:]})  # of all that it was given
        return at_last_position(self.call.read(result, new))

    def recorded_step(
        self, values: bool = False, count: int = 1, encoded: Sequence[Tensor] = ()
    ) -> Graph:
        """Feed the next tokens, and return the graph. `encoded` was made from the source before."""
        inputs = self.next_inputs(count)
        given = [(inputs.of(side), side) for side in self.call.vocabs]
        given += [(tensor, "source") for tensor in encoded]

        def step() -> object:
            with _FactorsCopied() if values else nullcontext():
                return self.feed(inputs)

        graph = record(self.call.module, step, given, values=values)
        graph.root.inputs = graph.root.inputs[: len(self.call.vocabs)]
        return graph


class _FactorsCopied(Interceptor):
    """Copies what attention reads, so that a graph keeps it when the cache is written again."""

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name_of(func) in (FUSED, "matmul", "bmm", "einsum"):
            args = [arg.clone() if type(arg) is Tensor else arg for arg in args]
        return func(*args, **kwargs)


def _code(method: Callable[..., object]) -> CodeType:
    """Return a method's own code, or code that does nothing if it is compiled."""
    return getattr(inspect.unwrap(method), "__code__", (lambda: None).__code__)


def _position_keywords(call: Call) -> list[str]:
    """Return the names of positions that a model may look for in its `**kwargs`."""
    method = last_method(call)
    constants = _code(method).co_consts if takes(method, Parameter.VAR_KEYWORD) else ()
    words = (word for word in constants if isinstance(word, str))
    return [word for word in words if word.isidentifier() and is_named(word, _ANY_POSITION)]


def at_last_position(logits: Tensor) -> Tensor:
    return logits[:, -1] if logits.ndim == 3 else logits


def _cache_in(result: object, length: int) -> object:
    """Return the cache among a model's results, or None. It now holds `length` positions."""
    named = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    if named and not isinstance(result, Tensor):
        return next((value for key, value in named.items() if is_named(str(key), HOLDER)), None)
    items = result[1:] if isinstance(result, tuple | list) else ()
    caches = (i for i in items if floats_held(i) and not (isinstance(i, Tensor) and i.ndim < 4))

    def unlike_keys(item: object) -> tuple[bool, bool]:
        """Whether it may be attention's weights, and whether it may be hidden states."""
        held = floats_held(item)
        return all(t.shape[-1:] == (length,) for t in held), all(t.ndim < 4 for t in held)

    return min(caches, key=unlike_keys, default=None)


def floats_held(*holders: object) -> list[Tensor]:
    """Return the floating-point tensors in containers and plain objects, but for weights."""
    found, seen, queue = [], set(), list(holders)
    for item in queue:
        if id(item) in seen or isinstance(item, nn.Parameter | type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found += [item] if item.is_floating_point() else []
        elif isinstance(item, list | tuple):
            queue += item
        else:
            queue += (item if isinstance(item, Mapping) else getattr(item, "__dict__", {})).values()
    return found
