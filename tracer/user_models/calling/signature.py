"""Read a model's signature: the calls that it may be asking for, the likeliest first."""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter, getsource
from textwrap import dedent

import torch
from torch import nn

from tracer.errors import CannotTell
from tracer.options import option
from tracer.user_models.calling import conventions, forms
from tracer.user_models.calling.arguments import EMPTY, parameters, takes
from tracer.user_models.calling.call import Call, argument_names, has_no_matrix, method_of
from tracer.user_models.calling.construct import Built, watch_it
from tracer.user_models.calling.conventions import is_named, meaning
from tracer.user_models.calling.feed import Extra, Role
from tracer.user_models.calling.masks import Mask, Side
from tracer.user_models.calling.sizes import SMALL
from tracer.user_models.calling.templates import Batch, Slot
from tracer.user_models.failure import FAILURES
from tracer.user_models.stated import Example

Defaults = Mapping[str, object]  # each argument with its default, or EMPTY


class CannotCall(CannotTell):
    """No call that we tried both ran and gave logits that we can read."""


def cannot_call(built: Built, reason: str, cure: str = "") -> CannotCall:
    """Return the refusal that says what to state, which by default is the shapes of its inputs."""
    cure = cure or state_shapes(built)
    return CannotCall(f"can't work out how to call {built.name}: {reason.rstrip('.')}. {cure}")


def state_shapes(built: Built) -> str:
    """Ask for the shapes of its inputs; or, if those were stated, for a call that is its own."""
    if built.stated.inputs is not None:
        return f"Check what {option('inputs')} gives it, or {watch_it()}"
    if has_no_forward(built.module):
        return f"Give it a forward method, or {watch_it()}"
    wanted = parameters(built.module.forward)
    names = [name for name, p in wanted.items() if p.default is EMPTY]
    names = [name for name in names if not name.endswith(("lens", "lengths"))]  # we make those
    shapes = dict.fromkeys(names or ["x"], "SHAPE")
    return (
        f"Say what it takes with {option('inputs', shapes)}, where each SHAPE is sizes such as "
        "2x7 or 2x7:float, or a plain value"
    )


def plain_call(built: Built) -> Call:
    """Return a call with the model's sizes, and as yet no arguments."""
    pad = built.sizes.get("pad")
    lengths, width = forms.usual_lengths(built), forms.model_width(built)
    target_pad = built.sizes.get("tgt_pad", pad)
    d_k = built.sizes.get("d_k") or width // (built.sizes.get("heads") or 1)
    return Call(built.module, {}, {}, lengths, width, pad=pad, target_pad=target_pad, d_k=d_k)


def candidates(built: Built) -> Iterator[Call]:
    plain = plain_call(built)
    methods, defaults, template = _arguments(built, plain)
    switches = (
        n for n, d in defaults.items() if d is False and is_named(n, conventions.WANTS_LOGITS)
    )
    plain = replace(plain, methods=methods, template=template, fixed=dict.fromkeys(switches, True))
    is_bare = has_no_matrix(built.module)
    for roles in readings(built, defaults):
        read = replace(plain, roles=roles, masks=masks(defaults, "target" in roles.values()))
        for call in forms.with_forms(built, read):
            for extended in _with_extras(call, [*defaults]):
                if call.signal:
                    yield with_signal(extended)
                    continue
                yield extended
                if len(roles) == 3 and is_bare and not any(call.vocabs.values()):
                    width = SMALL["heads"] * built.sizes.get("d_k", 0) or call.width
                    yield replace(extended, heads=SMALL["heads"], width=width, features=0)
                yield replace(extended, sequence_first=True)


def with_signal(call: Call) -> Call:
    """Drop the source's optional masks, since an image or a sound has no padding."""
    return replace(call, masks=tuple(m for m in call.masks if m.required or m.side == "target"))


def _arguments(built: Built, plain: Call) -> tuple[tuple[str, ...], Defaults, Example | None]:
    """Return the methods to call, their arguments, and where those go if they are no keywords."""
    module = built.module
    methods: tuple[str, ...] = ("forward",)
    if has_no_forward(module):
        pairs = (p for p in conventions.HALVES if all(callable(getattr(module, n, 0)) for n in p))
        if not (methods := next(pairs, ())):
            raise CannotCall(f"can't call {built.name}: it has no forward method")
    defaults = {
        name: parameters(method_of(module, method))[own].default
        for method in methods
        for name, own in argument_names(module, method).items()
    }
    required = [name for name, default in defaults.items() if default is EMPTY]
    if len(required) == 1 and (keys := _keys_read(module, plain)):
        return methods, dict.fromkeys(keys, EMPTY), Example((Batch({k: Slot(k) for k in keys}),))
    if len(required) == 1 and (items := _items_unpacked(module.forward, required[0])):
        return methods, dict.fromkeys(items, EMPTY), Example((tuple(map(Slot, items)),))
    if takes(module.forward, Parameter.VAR_POSITIONAL) and len(defaults) in (0, 2):
        # Dive into Deep Learning passes the source's lengths through *args.
        names = [*defaults, "src_valid_lens"] if defaults else ["tokens"]
        return methods, dict.fromkeys(names, EMPTY), Example(tuple(map(Slot, names)))
    return methods, defaults, None


def has_no_forward(module: nn.Module) -> bool:
    """Whether its `forward` is only the stub that torch or Lightning gives every module."""
    is_torchs = getattr(module.forward, "__func__", None) is nn.Module.forward
    return is_torchs or getattr(module.forward, "__qualname__", "") == "LightningModule.forward"


def _keys_read(module: nn.Module, plain: Call) -> list[str]:
    """Return the keys that a model reads when it is given a dict, if it takes one."""
    shape = plain.lengths["batch"], plain.lengths["source"]

    class Asked(Batch):
        def __missing__(self, key: object) -> object:
            if not isinstance(key, str) or hasattr(torch.Tensor, key):
                raise TypeError("it wants a tensor")
            return self.setdefault(key, torch.ones(shape, dtype=torch.long))

    asked = Asked()
    with suppress(*FAILURES):
        module(asked)
    return [*asked]


def _items_unpacked(forward: Callable[..., object], argument: str) -> list[str]:
    """Return the names in a first line such as `tokens, segments = batch`."""
    with suppress(OSError, TypeError, SyntaxError):
        match ast.parse(dedent(getsource(forward))).body:
            case [ast.FunctionDef(body=body)]:
                match next((line for line in body if not isinstance(line, ast.Expr)), None):
                    case ast.Assign([ast.Tuple(items)], ast.Name(name)) if name == argument:
                        return [*map(ast.unparse, items)]
    return []


def is_mask(name: str, default: object = EMPTY) -> bool:
    is_switch = isinstance(default, int)  # such as has_mask=True, or max_len=50
    is_other = is_named(name, conventions.OTHER_MASK) or meaning(name, conventions.EXTRAS) == "zero"
    return is_named(name, conventions.MASK) and not is_switch and not is_other


def masks(defaults: Defaults, two_stacks: bool) -> tuple[Mask, ...]:
    """Return the arguments that are masks, each with the side whose keys it hides."""
    names = [name for name, default in defaults.items() if is_mask(name, default)]
    is_decoder = any(is_named(name, conventions.MEMORY) for name in defaults.keys() - {*names})

    def side(name: str) -> Side:
        if not two_stacks or is_named(name, conventions.SOURCE_MASK):
            return "source"
        if is_named(name, conventions.TARGET_MASK):
            # A whole model's `self_attn_mask` is the encoder's, if the decoder has a masked one.
            return "source" if f"masked_{name}" in names and not is_decoder else "target"
        # A plain `mask` covers whichever side has no mask in its name.
        targets = [other for other in names if is_named(other, conventions.TARGET_MASK)]
        has_source = any(is_named(other, conventions.SOURCE_MASK) for other in names)
        if targets:  # if each side has one for its padding, this is the causal one
            return "target" if has_source and all("pad" in n for n in targets) else "source"
        return "target" if is_decoder or has_source else "source"

    return tuple(Mask(name, side(name), required=defaults[name] is EMPTY) for name in names)


def readings(built: Built, defaults: Defaults, may_omit: bool = False) -> list[dict[str, Role]]:
    """Return what the arguments other than masks may be. `may_omit` allows unknown ones."""
    plain = [name for name, default in defaults.items() if not is_mask(name, default)]
    if not plain:
        raise cannot_call(built, "its forward method names no input")
    required = [name for name in plain if defaults[name] is EMPTY]
    meanings = {name: meaning(name, conventions.EXTRAS) for name in plain[1:]}
    extras: dict[str, Role] = {n: role for n, role in meanings.items() if role and n in required}  # type: ignore[misc]
    first, *rest = (name for name in plain if not meanings.get(name))
    rest = [name for name in rest if not isinstance(defaults[name], int | str)]
    found: list[dict[str, Role]] = []
    letters = [meaning(name, conventions.ATTENTION_INPUTS) for name in plain[:3]]
    if {*letters} == {"q", "k", "v"}:
        found.append(dict.fromkeys(plain[:3], "source"))
    elif {*letters[1:]} == {"k", "v"} and {*plain[1:3]} <= {*required}:  # a decoder layer
        found.append({first: "target", plain[1]: "source", plain[2]: "source"})
    elif rest and is_named(built.name, ".*cross.*") and not forms.has_tokens(built):
        found.append({first: "target", rest[0]: "source"})
    targets = [name for name in rest if is_named(name, conventions.TARGET)]
    memories = [n for n in rest if is_named(n, conventions.MEMORY) and n not in targets]
    if memories and (memories[0] in required or not forms.has_tokens(built)) and not targets:
        found.append({first: "target", memories[0]: "source"})
    others = [name for name in rest if name in required and name not in memories]
    for second in (targets or others)[:1]:
        if second in targets or forms.has_tokens(built):
            memory: dict[str, Role] = {name: "source" for name in memories if name in required}
            found.append({first: "source", second: "target", **memory})
    found.append({first: "source"})
    labels = [name for name in rest if is_named(name, conventions.LABELS)]
    for reading in found[:] if labels else ():  # labels that it insists on, or the only ones
        if labels[-1] not in reading and (labels[-1] in required or len(reading) == 1):
            found.append({**reading, labels[-1]: "labels"})
    complete = [r | extras for r in found if may_omit or {*required} <= r.keys() | extras.keys()]
    if not complete:
        raise cannot_call(built, f"its arguments are {', '.join(required)}")
    return complete


def _with_extras(call: Call, order: list[str]) -> Iterator[Call]:
    """Yield the call with its positions as ids, as one row of them, and as vectors."""
    names = [name for name, role in call.roles.items() if role in ("positions", "segments")]
    sides = {name: side_of_extra(name, call, order) for name in names}
    has_positions = "positions" in call.roles.values()
    for form in ("ids", "row", "vectors") if has_positions else ("ids",):
        extras = {
            name: Extra(side, form if call.roles[name] == "positions" else "ids")
            for name, side in sides.items()
        }
        yield replace(call, extras=extras)


def side_of_extra(name: str, call: Call, order: list[str]) -> Side:
    """Return the side that positions belong to: the one that they name, or else follow."""
    if not call.two_stacks or is_named(name, conventions.SOURCE_MASK):
        return "source"
    alike = [other for other in order if call.roles.get(other) == call.roles.get(name)]
    if len(alike) == 2 and not is_named(name, conventions.TARGET):
        return "source" if name == alike[0] else "target"
    before = (call.roles.get(other) for other in reversed(order[: order.index(name)]))
    follows_source = next((role for role in before if role in call.vocabs), "") == "source"
    return "source" if follows_source and not is_named(name, conventions.TARGET) else "target"
