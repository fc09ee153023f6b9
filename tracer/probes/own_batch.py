"""What the user's own batch shows of padding: whether it has any, and whether its masks hide it."""

import torch
from torch import Tensor

from tracer.probes.run import Run
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.examples import StatedCall
from tracer.user_models.calling.signature import is_mask


def check_own_batch(subject: Subject) -> None:
    """Raise if a script's masks miss its padding, or a call has neither mask nor padding."""
    call, observed = subject.call, subject.built.stated.observed
    given = StatedCall(subject.built).values if call.is_users else {}
    sources = (given.get(name) for name, role in call.roles.items() if role == "source")
    tokens = next(sources, None)
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        return
    if _makes_its_own_mask(subject.base):
        return
    tokens = tokens.T if call.sequence_first else tokens
    masks = {m: given.get(m.name) for m in call.masks if m.side == "source" and m.pads}
    if not masks and subject.pad is not None and not tokens.eq(subject.pad).any():
        wanted = parameters(subject.module.forward).items()
        if observed or any(is_mask(name, parameter.default) for name, parameter in wanted):
            raise DoesNotApply("the call has no padding, and so it passes no mask")
    is_blank = (isinstance(mask, Tensor) and len(mask.unique()) == 1 for mask in masks.values())  # type: ignore[no-untyped-call]
    is_decoder = call.causal and not call.two_stacks
    pad = _padding_id(tokens, subject.pad)
    if observed and pad is not None and masks and all(is_blank) and not is_decoder:
        names = " and ".join(f"`{mask.name}`" for mask in masks)
        seen = f"the batch is padded with {pad}, but nothing is hidden by {names}"
        raise Bug(seen, observed.location, f"Make the mask by comparing the tokens with {pad}.")


def _makes_its_own_mask(run: Run) -> bool:
    """Return whether it looks for padding, and not just to number tokens, as RoBERTa does."""
    counts = any(op.name == "cumsum" and not op.is_float for op in run.graph.ops)
    hides = any(attention.core.hidden is not None for attention in run.structure.attentions)
    return bool(run.compared()) and (hides or not counts)


def _padding_id(tokens: Tensor, stated: int | None) -> int | None:
    """Return an id that only ever ends rows, in runs of unequal lengths.

    Unless it is the model's own padding id, two rows must repeat it.
    """
    for token in dict.fromkeys(tokens[:, -1].tolist()):
        found = tokens == token
        runs = found.sum(1)
        only_ends = torch.equal(found, found.cummax(1).values)
        if only_ends and runs.min() < runs.max() and (token == stated or (runs > 1).sum() > 1):
            return int(token)
    return None
