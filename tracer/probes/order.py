"""Probes of word order: whether positions are known, and which of them the encoder sees."""

import re

import torch
from torch import Tensor

from tracer.probes.attention import attentions
from tracer.probes.gradients import sources
from tracer.probes.heads import rotations
from tracer.probes.images import check_positions, has_positions, may_place, reads_an_image
from tracer.probes.looking_ahead import design_that_looks_ahead
from tracer.probes.run import Run, gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply, Unusual
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.call import Inputs
from tracer.user_models.calling.conventions import POSITIONS, is_named
from tracer.user_models.calling.masks import Side
from tracer.user_models.calling.sizes import settings
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.operations import CONVOLUTIONS
from tracer.user_models.preserve import tensors

_WATCHED = 3  # a position with two before it, close enough for a narrow window
_ENCODES_POSITIONS = re.compile(r"pos(?!ition_?wise)|sinus|rotary|rope|^pe$", re.IGNORECASE)
_NOPE = re.compile(r"NoPE|NoPe|NOPE|Nope|(^|_)nope($|_)")


def no_positions(subject: Subject) -> str:
    if not subject.is_whole or not subject.structure.sublayers:
        ops, has_vectors = subject.base.ops, not subject.call.vocabs["source"]
        has_a_length = has_vectors and "max_len" in subject.built.sizes and not subject.trainable
        is_a_lookup = ops[-1].is_data and not has_vectors and all(op.name != "add" for op in ops)
        says_so = _ENCODES_POSITIONS.search(subject.built.name) or has_a_length
        if subject.structure.sublayers or not says_so or is_a_lookup:  # its ids are the positions
            raise DoesNotApply("positions are not this part's job")
        return _check_encoding(subject)
    stated = settings(subject.module)
    if reads_an_image(subject) and not subject.call.two_stacks and not says_nope(subject):
        return check_positions(subject)
    if subject.call.causal and not subject.call.two_stacks and says_nope(subject):
        raise DoesNotApply("it says that it has no positions, which a decoder can do without")
    style = stated.get("positions")
    styles = {"source": stated.get("encoder_positions") or style, "target": style}
    sides = [
        side for side, vocab in subject.call.vocabs.items() if vocab and styles[side] != "none"
    ]
    if not any(subject.call.vocabs.values()) and not says_nope(subject):
        return _check_frames(subject)
    if not sides:
        raise DoesNotApply("it has no tokens to reorder, or its config asks for no positions")
    for side in sides:
        _check_stack(subject, side)
    return "the first layer can tell the order of its tokens"


def says_nope(subject: Subject) -> bool:
    """Whether its name or a setting says NoPE. Nothing else tells that from forgetting them."""
    stated = settings(subject.module).items()
    styles = (value for key, value in stated if _ENCODES_POSITIONS.search(key))
    names = (type(subject.module).__name__, *(key for key, value in stated if value is True))
    is_stated = any(isinstance(s, str) and s.lower() in ("none", "nope") for s in styles)
    return is_stated or any(map(_NOPE.search, names))


def _check_encoding(subject: Subject) -> str:
    """Raise unless a positional encoding, run alone, sets equal inputs apart."""
    equal = subject.edited("source", lambda x: x[:, :1].expand_as(x))
    output = subject.logits(equal)[0]
    for position in range(1, len(output)):
        if not gap(output[position - 1], output[position]):
            seen = f"equal inputs at positions {position - 1} and {position} give equal outputs"
            raise Bug(seen, subject.base.last_op())
    return "each position is encoded differently"


def _check_frames(subject: Subject) -> str:
    """Raise if a model of vectors or a signal misses positions that it shows signs of needing.

    With no such sign it may read a set, which has no order.
    """
    heads, ops = subject.structure.attentions, subject.base.ops
    if not heads or any(map(may_place, heads)) or (placed := has_positions(subject)) is None:
        raise DoesNotApply("it has no tokens to reorder")
    if placed:
        return "each frame has a position of its own"
    entry, held = heads[0].entry, tensors(subject.module)
    seen = "nothing tells one frame's place from another's"
    for path in (path for path in held if any(map(_ENCODES_POSITIONS.search, path.split(".")))):
        table = subject.base.graph.find(held[path])
        if held[path].ndim > 1 and table not in _behind(ops[-1]):
            found = Bug if table else Unusual  # one that no step reads may be switched off
            raise found(f"{seen}, and {path} never reaches the output", entry.origin)
    if sum(op.name in CONVOLUTIONS for op in ops) == 1 and entry.origin.name == "conv1d":
        raise Unusual(seen, entry.origin)
    raise DoesNotApply("it has no positions, which a set of vectors can do without")


def _behind(output: Op) -> set[Op]:
    """Return all that the output is made from: data, weights and constants."""
    found, seen = [output], {output}
    for op in found:  # the list grows
        found += (fresh := set(op.operands) - seen)
        seen |= fresh
    return seen


def _check_stack(subject: Subject, side: Side) -> None:
    """Raise unless the first attention sees order. Deeper causal ones can without positions."""
    own = [a for a in attentions(subject) if side_of(a.context) == side and not a.is_cross]
    if side == "source" and "source" not in subject.base.ops[-1].sides:
        return  # that is source_ignored's to report
    op = subject.structure.outputs[own[0]] if own else None

    def watched(inputs: Inputs) -> Tensor:
        value = None if op is None or inputs is subject.inputs else subject.value_of(op, inputs)
        if op and (output := subject.base.by_position(op, value)) is not None:
            return output[:, _WATCHED]
        if op and own[0].has_learned_queries:  # they read all the tokens alike
            return op.value if value is None else value
        # It has more positions than tokens, as with a class token. The last comes after them all.
        if op and (output := subject.base.by_position(op, value, own[0].keys)) is not None:
            return output[:, -1]
        raise CannotCheck(f"can't find the first self-attention's output for the {side}")

    usual = watched(subject.inputs)
    order = [0, 2, 1, *range(3, subject.inputs.of(side).shape[1])]
    if gap(usual, watched(subject.edited(side, lambda tokens: tokens[:, order]))):
        return
    if not gap(usual, watched(subject.changed(side, slice(None), slice(1, 3)))):
        raise CannotCheck("the first attention doesn't read the tokens just before a query")
    entry = own[0].entry  # its scores may hide what it reads, as when all of them are masked
    swapped = subject.value_of(entry, subject.edited(side, lambda tokens: tokens[:, order]))
    before, after = (subject.base.by_position(entry, value) for value in (None, swapped))
    if before is not None and after is not None and gap(before[:, 1], after[:, 2]):
        return
    if not subject.call.is_users and (unpassed := _positions_not_passed(subject)):
        raise CannotCheck(f"it has no positions unless its caller passes `{unpassed[0]}`")
    turned = [bool(rotations(a.operands[0])) for a in own]
    if any(turned) and not turned[0]:
        raise DoesNotApply("only some of its layers have rotary positions, and not the first")
    tokens = f"{side} tokens" if subject.call.two_stacks else "tokens"
    raise Bug(
        f"swapping two {tokens} changes nothing for the token after them, in the first layer",
        own[0].entry.origin,
    )


def _positions_not_passed(subject: Subject) -> list[str]:
    """Return the optional arguments of `forward` that may bring positions, such as `rope`."""
    wanted = parameters(subject.module.forward)
    left = wanted.keys() - subject.call.arguments(subject.inputs).keys()
    return [n for n in left if wanted[n].default is None and is_named(n, f"{POSITIONS}|freqs\\w*")]


def causal_encoder(subject: Subject) -> str:
    call = subject.call
    if not call.two_stacks and call.causal is not False:
        raise DoesNotApply("it is not an encoder")
    if design := design_that_looks_ahead(subject):
        raise DoesNotApply(f"a causal mask has its place in {design}")
    if call.signal and len(call.signal) != 2:  # an image or one vector, but not a spectrogram
        raise DoesNotApply("its source has no earlier and later")
    over_source = [a for a in attentions(subject) if side_of(a.memory) == "source"]
    if over_source and all(attention.keys == 1 for attention in over_source):
        raise DoesNotApply("its source is a single vector")
    seen = [
        (attention, visible)
        for attention in over_source
        if (visible := _visible(subject.base, attention)) is not None
    ]
    if not seen:
        raise CannotCheck("found no attention over the source that reaches the output")
    for attention, visible in seen:
        if visible[:_WATCHED].any() and not visible[_WATCHED + 1 :].any():
            who = "in cross-attention, a position" if attention.is_cross else "an encoder position"
            raise Bug(f"{who} sees earlier source tokens but no later one", attention.core)
    return "encoder positions see both ways"


def _visible(run: Run, attention: RecordedAttention) -> Tensor | None:
    """Return the positions that one position's output is made from."""
    output, memory = run.structure.outputs[attention], attention.memory
    if run.by_position(memory) is None:  # a convolution has its positions last
        memory = attention.read_by(1)
    cells = torch.zeros(output.value.shape, dtype=torch.bool)
    if (by_position := run.by_position(output, cells)) is None:
        return None
    by_position[:, _WATCHED] = True
    found = run.by_position(memory, sources(output, cells, memory))
    return None if found is None else found.any(-1).any(0)
