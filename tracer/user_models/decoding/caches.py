"""Find how a model takes its KV cache.

The cache may be an argument, a part of the result, or buffers that a switch or a position turns
on. Each reading of `forward`'s arguments is a CacheForm, and a run tells which of them is right.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from itertools import product
from types import MethodType

from torch import nn

from tracer.errors import InputError
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call, method_of
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import MEMORY, is_named
from tracer.user_models.calling.discover import find_call
from tracer.user_models.calling.set_up import cache_set_up
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.loading.neighbours import defined_beside
from tracer.user_models.preserve import preserved
from tracer.user_models.stated import Stated

HOLDER = (
    r"(?!use_|return_)((\w+_)?(kv_?)?caches?(_list|_dict)?|(cached?|layer|prev)_(kvs?|key_values?)"
    r"|(layer_)?past(_kvs?|_key_values?|_keys_values)?|kvs|incremental_state)"
)
_SWITCH = r"(use|return|with)_(kv_?)?(cache|past|cached_kv)"
_START = (
    r"(start|cur|current)_(pos|idx|index)|(pos_|position_|cache_)?offset"
    r"|(past|cache)_(len|length|pos)"
)
POSITIONS = r"input_pos|cache_position|position_ids|(token_)?positions|pos"
_COUNT = r".*(keep|chunk|size|logits).*"
_MAKER = r"(init|make|new|create|empty|allocate|build|get)_\w*caches?"

_HALVES = ("encode", "decode")

# It makes a new cache for this batch size and length, and any encoder's output.
Maker = Callable[[int, int, object], object]


@dataclass(frozen=True)
class CacheForm:
    """One way in which a model may take its cache."""

    holder: str = ""  # the argument that takes the cache
    make: Maker | None = None  # None if the first call is given none, and returns one
    switch: str = ""  # the argument that turns caching on
    start: str = ""  # the argument for the first new token's position
    positions: str = ""  # the argument for each new token's position
    per_row: bool = False  # `start` is a tensor, with a position for each example
    whole: bool = False  # it is given every token so far, and picks the new one itself
    is_set_up: bool = False  # a method such as `setup_caches` makes its buffers first
    singly: bool = False  # even the prompt is fed a token at a time

    def spelled(self) -> str:
        names = filter(None, (self.holder, self.switch, self.start, self.positions))
        return " and ".join(f"`{name}`" for name in names)


def last_method(call: Call) -> Callable[..., object]:
    """Return `forward`, or else the half of the model that decodes."""
    return method_of(call.module, call.methods[-1])


def kept(
    module: nn.Module, convention: str = ".*cache.*"
) -> Iterator[tuple[nn.Module, str, object]]:
    """Yield each attribute, buffer or child with such a name, after the layer that holds it."""
    for part in module.modules():
        for name, value in [*vars(part).items(), *part._buffers.items(), *part._modules.items()]:
            if is_named(name, convention):
                yield part, name, value


def names_a_cache(module: nn.Module) -> bool:
    """Whether any argument of a model may have to do with a cache."""
    rule = "|".join((HOLDER, _SWITCH, _START, POSITIONS))
    methods = [module.forward, *_halves(module)[1:]]
    return any(is_named(name, rule) for method in methods for name in parameters(method))


def _halves(module: nn.Module) -> list[Callable[..., object]]:
    """Return the methods that encode and decode, if it has both."""
    halves = [getattr(module, name, None) for name in _HALVES]
    return [method_of(module, name) for name in _HALVES if all(map(inspect.ismethod, halves))]


def takes_one_token(call: Call) -> bool:
    """Whether a model has no full pass, since it refuses more than one token at a time."""
    return bool(call.needs and call.vocabs["source"]) and call.lengths[call.last] == 1


def decoding_call(built: Built, call: Call) -> Call:
    """Return this call, or that of `encode` and `decode` if only `decode` takes a cache.

    A model that makes its decoder's input by shifting its labels is given that input itself.
    """
    module = built.module
    if call.roles.get("labels") == "target":
        with preserved(module), suppress(InputError):
            return find_call(replace(built, stated=Stated(built.stated.args)))
    if not (call.two_stacks and _halves(module)):
        return call
    if built.stated.inputs is None and not cache_forms(built, call):
        with preserved(module), suppress(InputError):
            vars(module)["forward"] = MethodType(nn.Module.forward, module)  # as if it had none
            return find_call(built)
    return call


def awaits_a_cache(call: Call) -> bool:
    """Whether its layers keep a place for a cache that only its caller can put there."""
    is_empty = any(value is None for *_, value in kept(call.module, HOLDER))
    names = parameters(last_method(call))
    return is_empty and not any(is_named(name, f"{HOLDER}|{_SWITCH}") for name in names)


def cache_forms(built: Built, call: Call) -> list[CacheForm]:
    """Return each form that the model's arguments allow, the likeliest first."""
    wanted = parameters(last_method(call))
    holder, switch, start, positions = (
        next((name for name in wanted if is_named(name, rule)), "")
        for rule in (HOLDER, _SWITCH, _START, POSITIONS)
    )
    if not start and (holder or switch):  # under any name, a number that starts at 0 may be it
        zeros = (name for name, p in wanted.items() if type(p.default) is int and not p.default)
        start = next((name for name in zeros if not is_named(name, _COUNT)), "")
    positions = "" if positions == start else positions
    if holder and not switch and "return_intermediates" in wanted:  # among which is the cache
        switch = "return_intermediates"
    if holder and isinstance(wanted[holder].default, bool):
        holder, switch = "", holder
    if not (holder or switch or start or positions):
        return []
    set_ups = (True, False) if cache_set_up(call.module) else (False,)
    if not (holder or switch or set_ups[0] or takes_one_token(call) or any(kept(call.module))):
        return []
    makers = [None, *_makers(built)] if holder else [None]
    # Where a position is optional, the model may rather count for itself.
    is_optional = all(wanted[n].default is not Parameter.empty for n in (start, positions) if n)
    places = [(start, positions, False)]
    places += [("", "", False)] if is_optional and (start or positions) else []
    places += [(start, positions, True)] if start else []
    places += [(positions, "", False)] if positions == "pos" and not start else []  # one number
    return [
        CacheForm(holder, make, switch, *place, whole, is_set_up)
        for whole, is_set_up, make, place in product((False, True), set_ups, makers, places)
    ]


def _makers(built: Built) -> Iterator[Maker]:
    """Yield the model's own ways to make an empty cache, then the usual containers."""
    module = built.module
    own = [getattr(module, name) for name in dir(type(module)) if is_named(name, _MAKER)]
    own += defined_beside(module, rf"(\w+_)?(kv_?)?cache|{_MAKER}").values()
    for maker in own:
        yield partial(_made, maker, built)
        if isinstance(maker, type):
            yield lambda *sizes, one=maker: [_made(one, built, *sizes) for _ in _layers(built)]
    yield lambda *_: {}
    yield lambda *_: []
    for empty in (type(None), dict, list):
        yield lambda *_, empty=empty: [empty() for _ in _layers(built)]


def _layers(built: Built) -> range:
    lists = (part for part in built.module.modules() if isinstance(part, nn.ModuleList))
    sizes = built.sizes
    return range(sizes.get("decoder_layers") or sizes.get("layers") or len(next(lists, [])))


def _made(
    maker: Callable[..., object], built: Built, batch: int, length: int, memory: object
) -> object:
    """Call a cache's class or function, with its required arguments filled from the model."""
    weight, sizes = next(built.module.parameters()), built.sizes
    known: dict[str, object] = {
        "d_k": sizes.get("d_model", 0) // sizes.get("heads", 1),
        **sizes,
        "heads": sizes.get("kv_heads") or sizes.get("heads"),
        "layers": len(_layers(built)),
        "max_len": length,
        "device": weight.device,
        "dtype": weight.dtype,
        "config": getattr(built.module, "config", None),
        "model": built.module,
    }
    required = [name for name, p in parameters(maker).items() if p.default is Parameter.empty]
    known |= {name: memory for name in required if is_named(name, MEMORY)}
    return maker(**{n: batch if "batch" in n else known[size_name(n) or n] for n in required})
