"""Tell the sublayers of a model's layers from the MLPs and attentions that stand around them.

Only the former need a residual and a norm. A stem, an adapter, a pooling or a head has no rules.
"""

from dataclasses import replace

from tracer.probes.subject import Subject
from tracer.probes.verdicts import CannotCheck, DoesNotApply
from tracer.user_models.graph.graph import ModuleCall, Op, carried, readers
from tracer.user_models.graph.structure import Structure, Sublayer


def sublayers_of(subject: Subject) -> list[Sublayer]:
    """Return the sublayers of a model or a layer. A lone part needs no residual or norm."""
    sublayers = subject.structure.sublayers
    is_layer = len({sublayer.kind for sublayer in sublayers}) > 1
    if not subject.is_whole and not is_layer:
        raise DoesNotApply("it is a single part, not a layer")
    if not sublayers:
        raise CannotCheck("found no attention and no feed-forward")
    return sublayers


def in_layers(
    subject: Subject, sublayers: list[Sublayer], to_the_sum: bool = True
) -> list[Sublayer]:
    """Return those of these sublayers that belong to a layer, each as far as its residual sum."""
    structure = subject.structure
    layers = _layer_calls(structure)
    own = [
        sublayer
        for sublayer in sublayers
        if not layers or not layers.isdisjoint(sublayer.output.calls)
        if not (_pools if sublayer.heads else _is_extra)(sublayer, structure)
    ]
    if not own:
        raise DoesNotApply("it has no layers of attention and feed-forward")
    return [_extended(sublayer, structure) for sublayer in own] if to_the_sum else own


def _layer_calls(structure: Structure) -> set[ModuleCall]:
    """Return the innermost module calls that hold both an attention and a feed-forward."""
    attending = {call for one in structure.attention_sublayers for call in one.output.calls}
    chains = [[c for c in one.output.calls if c in attending] for one in structure.feed_forwards]
    outer = {call for chain in chains for call in chain[:-1]}
    return {chain[-1] for chain in chains if chain} - outer


def _pools(attention: Sublayer, structure: Structure) -> bool:
    """Return whether its queries are learned, or it reads the last layer's output for the head."""
    if attention.heads[0].has_learned_queries:
        return True
    before = [_follows(attention.output, one.output) for one in structure.feed_forwards]
    others = [one for one in structure.attention_sublayers if one is not attention]
    return not attention.total and bool(before and others) and all(before)


def _is_extra(mlp: Sublayer, structure: Structure) -> bool:
    """Return whether no attention leads to an MLP, or the last one has its feed-forward already."""
    end = mlp.total or mlp.output
    behind = [head.context for head in structure.attentions if _follows(end, head.context)]
    if not behind:
        return bool(structure.attentions) and not mlp.entry.last_norm
    own = (one.output for one in structure.feed_forwards if _follows(one.output, behind[-1]))
    return any(_follows(mlp.first.inputs[0], output) for output in own)


def _follows(late: Op, early: Op) -> bool:
    """Return whether one tensor is made from all the products that another is."""
    return not early.ancestors & ~late.ancestors


def _extended(sublayer: Sublayer, structure: Structure) -> Sublayer:
    """Return a sublayer with one more product, if that leads to its sum, as a mixture's may."""
    if sublayer.total:
        return sublayer
    calls = (mixture.call for mixture in structure.mixtures)
    ends = [end for call in calls if call in sublayer.output.calls for end in call.outputs]
    longer = (replace(sublayer, output=op) for op in (*ends, *readers(carried(sublayer.output))))
    return next((one for one in longer if one.total), sublayer)
