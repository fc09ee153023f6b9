"""Complete a call that runs: its layout, its output layer, its labels and its positions."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from tracer.user_models.calling import conventions
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.conventions import is_named, meaning
from tracer.user_models.calling.feed import Extra
from tracer.user_models.calling.trials import attempt, run, same, trial
from tracer.user_models.loading.neighbours import project_text
from tracer.user_models.preserve import submodules


def with_head(call: Call) -> Call:
    """Add the last projection to the call, if `forward` leaves that to its caller."""
    inputs, vocab = call.sample(), call.vocabs[call.last]
    if vocab is None or (output := run(call, inputs)).shape[-1] == vocab:
        return call
    heads = [name for name in conventions.HEADS if hasattr(call.module, name)]
    heads += _applied_by_scripts(call.module) if output.shape[2:] == (call.width,) else []
    named = getattr(getattr(call.module.forward, "__code__", None), "co_names", ())
    # One class may serve as a decoder, and as an encoder that pools and leaves its head out.
    for name in (name for name in heads if output.ndim > 2 or name not in named):
        logits = attempt(replace(call, head=name), inputs)
        if logits is not None and logits.shape[-1] != call.width:
            return replace(call, head=name)
    return call


def _applied_by_scripts(module: nn.Module) -> list[str]:
    """Return the parts with one matrix that its project reaches for, as in `model.readout`."""
    used = re.findall(r"(?:model|net|transformer)\.(\w+)\b(?!\.)", project_text(module))
    parts = ((name, part) for name, part in module.named_children() if name in used)
    return [name for name, part in parts if sum(w.ndim == 2 for w in part.parameters()) == 1]


def with_labels(call: Call) -> Call:
    """Pass labels to a model that gives every position's logits only then, as nanoGPT does."""
    wanted = parameters(call.module.forward).keys() - call.roles.keys()
    for name in (name for name in wanted if is_named(name, conventions.LABELS)):
        labelled = replace(call, roles={**call.roles, name: "labels"})
        if call.vocabs[call.last] and run(call, inputs := call.sample()).ndim == 2:
            logits = attempt(labelled, inputs)
            return labelled if logits is not None and logits.ndim == 3 else call
    return call


def given_positions(call: Call) -> Iterator[tuple[str, Call]]:
    """Yield the name of a model's optional positions, with each call that passes them."""
    optional = [n for n, p in parameters(call.module.forward).items() if p.default is None]
    names = [name for name in optional if meaning(name, conventions.EXTRAS) == "positions"]
    for name in () if call.two_stacks else names[:1]:
        for extra in (Extra("source"), Extra("source", "row")):
            roles, extras = {**call.roles, name: "positions"}, {**call.extras, name: extra}
            yield name, replace(call, roles=roles, extras=extras)


def with_positions(call: Call) -> Call:
    """Pass optional positions to a model that applies none without them."""
    for name, placed in given_positions(call):
        if attempt(placed, inputs := call.sample()) is not None:
            return call if _counts_for_itself(call, placed, name, inputs) else placed
    return call


def _counts_for_itself(call: Call, placed: Call, name: str, inputs: Inputs) -> bool:
    """Whether a model that is given no positions counts them from 0, 1 or its padding id on."""
    own, positions = run(call, inputs), placed.arguments(inputs)[name]
    assert isinstance(positions, torch.Tensor)
    starts = {0, 1, (call.pad or 0) + 1}
    counted = (replace(placed, fixed={**placed.fixed, name: positions + n}) for n in starts)
    results = (attempt(other, inputs) for other in counted)
    return any(logits is not None and same(logits, own) for logits in results)


def with_layout(call: Call) -> Call:
    """Choose between (length, batch) and (batch, length), by which axis the model mixes."""
    if call.sequence_first or call.signal or call.heads or call.given or call.unbatched:
        return call
    turned = replace(call, sequence_first=True)
    if call.example:
        batch, length = call.example["batch"], call.example["source"]
        turned = replace(turned, example={"batch": length, "source": batch, "target": batch})
    if call.two_stacks or trial(turned).error:
        return call
    mixes, tells_apart = _across_rows(call)
    if not (mixes or tells_apart):
        return call
    turned_mixes, turned_tells_apart = _across_rows(turned)
    if mixes and turned_mixes:
        parts = submodules(call.module).values()
        return turned if any(getattr(p, "batch_first", None) is False for p in parts) else call
    return turned if (mixes, tells_apart) > (turned_mixes, turned_tells_apart) else call


def _across_rows(call: Call) -> tuple[bool, bool]:
    """Whether the last row sees the first, and whether equal rows give different outputs."""
    rows = call.sample().source
    changed = torch.cat([call.sample(seed=1).source[:-1], rows[-1:]])
    before, after, equal = (run(call, Inputs(x)) for x in (rows, changed, rows[[0] * len(rows)]))
    differ = not same(equal[0], equal[-1])
    not_by_chance = differ and torch.equal(equal, call(Inputs(rows[[0] * len(rows)])))
    return not same(before[-1], after[-1]), not_by_chance
