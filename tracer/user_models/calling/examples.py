"""Turn the example inputs that a user states into calls that can be made at any size."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from tracer.errors import InputError
from tracer.options import option
from tracer.user_models.calling import forms, signature
from tracer.user_models.calling.arguments import EMPTY, parameters
from tracer.user_models.calling.call import Call
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import EXTRAS, TARGET, is_named, meaning
from tracer.user_models.calling.feed import Extra, Given, Role
from tracer.user_models.calling.masks import Mask, Side, recognise
from tracer.user_models.calling.shapes import StatedShape
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.calling.stated_inputs import as_arguments
from tracer.user_models.calling.templates import Slot, fill, mapped
from tracer.user_models.calling.unbatched import unbatched
from tracer.user_models.stated import Example

_SIDES: tuple[Side, ...] = ("source", "target")
_EXTRAS = ("positions", "segments")
_DTYPES = {"int": torch.long, "bool": torch.bool}


class StatedCall:
    """The user's example, as a template and the tensor or the shape in each of its slots."""

    def __init__(self, built: Built) -> None:
        self.built = built
        self.values: dict[str, Tensor | StatedShape] = {}
        example, wanted = as_arguments(built), [*parameters(built.module.forward)]
        names = [*wanted, *(f"input{index}" for index in range(len(example.args)))]
        args = [mapped(self._slot, *pair) for pair in zip(names, example.args, strict=False)]
        kwargs = {name: mapped(self._slot, name, item) for name, item in example.kwargs.items()}
        self.is_exact = not any(isinstance(value, StatedShape) for value in self.values.values())
        self.optional: dict[str, object] = {}
        if not self.values:
            raise InputError(f"{option('inputs')} gives no tensor: add one, or a shape such as 2x7")
        if not self.is_exact:  # a shape can't say what a mask holds, so the masks are ours to make
            left = list(parameters(built.module.forward).items())[len(args) :]
            unstated = {name: p.default for name, p in left if name not in kwargs}
            self.optional = {n: d for n, d in unstated.items() if signature.is_mask(n, d)}
            kwargs |= {name: Slot(name) for name in self.optional}
        self.template = Example(tuple(args), kwargs)

    def _slot(self, name: str, value: object) -> object:
        if not isinstance(value, Tensor | StatedShape):
            return value
        name = next(new for n in count() if (new := f"{name}{n or ''}") not in self.values)
        device = next((p.device for p in self.built.module.parameters() if not p.is_meta), "cpu")
        self.values[name] = value.detach().to(device) if isinstance(value, Tensor) else value
        return Slot(name)

    def run_exactly(self) -> None:
        """Make the user's own call."""
        copies = {name: v.clone() for name, v in self.values.items() if isinstance(v, Tensor)}
        example = fill(self.template, copies)
        self.built.module(*example.args, **example.kwargs)

    def wanted_sizes(self) -> dict[str, int]:
        """Return the vocabularies and the length that the example needs, where we made ours up."""
        ids = [v for v in self.values.values() if _dtype(v) != "float" and len(_sizes(v)) == 2]
        highest = max((int(v.max()) for v in ids if isinstance(v, Tensor) and v.numel()), default=0)
        ours = {size_name(name, self.built.arguments) for name in self.built.lacking}
        wanted = {
            size: highest + more
            for size, more in (("vocab", 1), ("src_vocab", 1), ("tgt_vocab", 3))
            if size in ours and self.built.sizes.get(size, 0) <= highest
        }
        longest = max((max(_sizes(value)) for value in ids), default=0)
        if "max_len" in ours and longest not in (0, self.built.sizes.get("max_len")):
            wanted["max_len"] = longest
        return wanted

    def candidates(self) -> Iterator[Call]:
        """Yield the calls that the example may stand for: at small sizes, then at its own."""
        plain = replace(signature.plain_call(self.built), template=self.template)
        sequences = {
            n: EMPTY
            for n, v in self.values.items()
            if len(_sizes(v)) > 1 or meaning(n, EXTRAS) is not None
        }
        found = [
            call
            for roles in signature.readings(self.built, sequences or {**self.values}, True)
            for floats in self._float_sides(roles)
            for call in self._laid_out(replace(plain, roles=roles), floats)
        ]
        found += [_with_floats(call, self._untyped(call)) for call in found if self._untyped(call)]
        # A second input that is named as a target is one, even if its length can't be changed.
        named = [call for call in found if _names_its_target(call)]
        for calls in (named, [call for call in found if not _names_its_target(call)]):
            yield from map(_smaller, calls)
            for call in calls:
                for needs in ("these lengths", "these sizes"):
                    batch = {"batch": call.lengths["batch"]} if needs == "these lengths" else {}
                    yield replace(call, lengths={**call.example, **batch}, needs=needs)

    def _untyped(self, call: Call) -> list[str]:
        """Return the other inputs that were taken for ids, though their shapes don't say so."""
        ids = (name for name, given in call.given.items() if given.tensor.dtype == torch.long)
        return [name for name in ids if not _dtype(self.values[name])]

    def _float_sides(self, roles: Mapping[str, Role]) -> Iterator[set[Side]]:
        """Yield which inputs are floats. A shape with two axes may be either, if it doesn't say."""
        sides = {r: self.values[n] for n, r in roles.items() if r in ("source", "target")}
        dtypes = {side: _dtype(value) for side, value in sides.items()}
        floats = {
            s for s, d in dtypes.items() if d == "float" or (not d and len(_sizes(sides[s])) > 2)
        }
        yield floats
        if not dtypes["source"]:
            yield floats ^ {"source"}
        if [*dtypes.values()] == ["", ""] and not floats:
            yield {*_SIDES}

    def _laid_out(self, call: Call, floats: set[Side]) -> Iterator[Call]:
        """Yield the call with the batch first, with the length first, and as an image or sound."""
        shapes = {r: _sizes(self.values[n]) for n, r in call.roles.items() if r in _SIDES}
        vocabs = forms.token_vocabs(self.built, call)
        call = replace(call, vocabs={s: None if s in floats else n for s, n in vocabs.items()})
        source = shapes["source"]
        if not floats and all(len(shape) == 1 for shape in shapes.values()):
            sizes = {"batch": 1} | {side: shapes.get(side, source)[0] for side in _SIDES}
            yield self._with_others(unbatched(replace(call, example=sizes)))
        if len(floats) == 2 and all(len(shape) == 2 for shape in shapes.values()):
            sizes = {"batch": 1} | {side: shapes[side][0] for side in _SIDES}
            widths = {"features": source[1], "target_features": shapes["target"][1]}
            yield self._with_others(unbatched(replace(call, example=sizes, **widths)))  # type: ignore[arg-type]
        is_sequence = {side: len(shape) == 2 + (side in floats) for side, shape in shapes.items()}
        if not is_sequence.get("target", True):
            return
        if "target" in floats:
            call = replace(call, target_features=shapes["target"][-1])
        for axis in (0, 1) if is_sequence["source"] else ():
            if len({shape[axis] for shape in shapes.values()}) == 1:
                lengths: dict[str, int] = {
                    side: shapes.get(side, source)[1 - axis] for side in _SIDES
                }
                sizes = {"batch": source[axis]} | lengths
                laid_out = replace(call, sequence_first=bool(axis), example=sizes)
                features = source[-1] if "source" in floats else 0
                yield self._with_others(replace(laid_out, features=features))
        if len(source) > 1 and ("source" in floats or not is_sequence["source"]):
            sizes = {"batch": source[0], "source": 1, "target": shapes.get("target", (0, 1))[1]}
            yield signature.with_signal(
                self._with_others(replace(call, signal=source[1:], example=sizes))
            )

    def _with_others(self, call: Call) -> Call:
        """Return the call with its masks, positions and labels, and any other tensor as it is."""
        roles = {n: role for n, role in call.roles.items() if self._is_remade(n, role, call)}
        others = {name: value for name, value in self.values.items() if name not in roles}
        extras = {name: self._extra(name, call) for name, role in roles.items() if role in _EXTRAS}
        masks = []
        for mask in signature.masks(dict.fromkeys(others, EMPTY) | self.optional, call.two_stacks):
            value = others.get(mask.name)
            if isinstance(value, StatedShape) and value.sizes[-1] not in (
                1,
                *call.example.values(),
            ):
                continue  # it has no axis for the keys, so it may list the places that are masked
            if form := self._recognised(call, mask, value) if isinstance(value, Tensor) else mask:
                masks.append(form)
        given = {
            name: self._given(call, _tensor(value))
            for name, value in others.items()
            if all(mask.name != name for mask in masks)
        }
        made = {"roles": roles, "extras": extras, "masks": tuple(masks), "given": given}
        return replace(call, **made, is_users=self.is_exact)  # type: ignore[arg-type]

    def _is_remade(self, name: str, role: Role, call: Call) -> bool:
        """Whether we make this argument anew for each run. The user's own positions are kept."""
        if role == "labels":
            tokens = next(self.values[n] for n, r in call.roles.items() if r == call.last)
            return bool(call.vocabs[call.last]) and _sizes(self.values[name]) == _sizes(tokens)
        return role in _SIDES or (role in _EXTRAS and isinstance(self.values[name], StatedShape))

    def _extra(self, name: str, call: Call) -> Extra:
        side = signature.side_of_extra(name, call, [*self.values])
        axes = len(sizes := _sizes(self.values[name]))
        if axes == 2 and sizes[call.sequence_first] == 1 < call.example["batch"]:
            return Extra(side, "shared")
        return Extra(side, "vectors" if axes > 2 else "ids" if axes == 2 else "row")

    def _tokens(self, call: Call, side: Side) -> Tensor | None:
        """Return the example's tokens with the batch first, if it has any."""
        value = next(self.values[name] for name, role in call.roles.items() if role == side)
        if not isinstance(value, Tensor) or value.ndim != 2 or value.is_floating_point():
            return None
        return value.T if call.sequence_first else value

    def _recognised(self, call: Call, mask: Mask, tensor: Tensor) -> Mask | None:
        batch, keys = call.example["batch"], call.example[mask.side]
        reals = [torch.ones(batch, keys, dtype=torch.bool, device=tensor.device)]
        if (tokens := self._tokens(call, mask.side)) is not None:
            ends = tokens[:, [0, -1]].flatten().bincount().argsort(descending=True)[:3]
            pads = {call.pad, call.target_pad, *ends.tolist()}
            reals += [tokens.ne(pad) for pad in pads if pad is not None]
        if tensor.shape in ((batch,), (batch, keys)) and tensor.all(-1).any() and not mask.square:
            is_lengths = tensor.ndim == 1  # it may hide positions that hold no padding id
            reals.append(
                torch.arange(keys).to(tensor) < tensor[:, None] if is_lengths else tensor != 0
            )
        sizes = call.example
        queries = call.queries(mask, call.sample(1, sizes["source"], sizes["target"]))
        return recognise(mask, tensor, reals, queries)

    def _given(self, call: Call, tensor: Tensor) -> Given:
        """Name a tensor's axes by their sizes, and keep the least padded row of its batch."""
        names = {call.example[side]: side for side in call.vocabs if call.example[side] > 1}
        axes = [names.get(size, "") for size in tensor.shape]
        at = int(call.sequence_first and tensor.ndim > 1 and len(tensor) != call.example["batch"])
        is_square = (
            tensor.ndim == 2 and axes[0] and axes[0] == axes[1] and tensor[0].ne(tensor[-1]).any()
        )
        if tensor.ndim and tensor.shape[at] == call.example["batch"] and not is_square:
            axes[at], tokens = "batch", self._tokens(call, "source")
            row = 0 if tokens is None else int((tokens.diff() == 0).sum(1).argmin())
            tensor = tensor.narrow(at, row, 1)
        return Given(tensor, tuple(axes))


def _with_floats(call: Call, names: list[str]) -> Call:
    floats = {n: call.given[n]._replace(tensor=call.given[n].tensor + 1.0) for n in names}
    return replace(call, given={**call.given, **floats})


def _names_its_target(call: Call) -> bool:
    return any(role == "target" and is_named(name, TARGET) for name, role in call.roles.items())


def _smaller(call: Call) -> Call:
    """Return the call at sizes that its given tensors can be cut down to."""
    if not call.given:
        return call
    lengths: dict[str, int] = {side: min(call.lengths[side], call.example[side]) for side in _SIDES}
    batch = next(n for n in count(call.lengths["batch"]) if n not in lengths.values())
    return replace(call, lengths={"batch": batch, **lengths})


def _sizes(value: Tensor | StatedShape) -> tuple[int, ...]:
    return value.sizes if isinstance(value, StatedShape) else tuple(value.shape)


def _dtype(value: Tensor | StatedShape) -> str:
    if isinstance(value, StatedShape):
        return value.dtype
    return "float" if value.is_floating_point() else "int"


def _tensor(value: Tensor | StatedShape) -> Tensor:
    """Return a tensor for a shape: zeros serve as ids of any kind, and floats are random."""
    if isinstance(value, Tensor):
        return value
    if value.dtype == "float" or (not value.dtype and len(value.sizes) > 2):
        return torch.randn(value.sizes, generator=torch.Generator().manual_seed(0))
    return torch.full(value.sizes, value.dtype == "bool", dtype=_DTYPES[value.dtype or "int"])
