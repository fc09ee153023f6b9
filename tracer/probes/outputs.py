"""Probes of the output: it depends on the input, it is finite, and it is logits."""

from dataclasses import replace

from tracer.probes.attention import sums_to_one
from tracer.probes.run import gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, CannotCheck, DoesNotApply
from tracer.user_models.calling.call import Inputs
from tracer.user_models.failure import FAILURES
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.graph import Op
from tracer.user_models.graph.operations import SCALINGS

_END = slice(-2, None)  # the positions that are padded


def source_ignored(subject: Subject) -> str:
    if not subject.call.two_stacks:
        _check_examples_differ(subject)
        _check_context_is_read(subject)
        raise DoesNotApply("it has one input")
    if subject.base.logits.isnan().all():
        raise CannotCheck("its output is NaN")
    if not gap(subject.base.logits, subject.logits(subject.changed("source", slice(None)))):
        # The second attention of a decoder layer is the one that should read the source.
        cores = (attention.core for attention in subject.base.structure.attentions)
        decoding = [core for core in cores if side_of(core) == "target"]
        at = decoding[1] if len(decoding) > 1 else subject.base.last_op()
        raise Bug("changing the whole source changed nothing in the output", at)
    return "the output depends on the source"


def _check_examples_differ(subject: Subject) -> None:
    """Raise if a model that reads its input gives one output for all examples."""
    run = subject.base
    logits = run.logits.nan_to_num(0, 0, 0)
    varies = subject.is_whole and run.ops[-1].is_data and len(logits) > 1 and logits[0].std() > 0
    source = run.inputs.source
    if varies and source.ne(source[:1]).any() and not gap(logits, logits[:1].expand_as(logits)):
        cure = (
            "Let the position that the head reads attend to the others: pass `batch_first=True` "
            "to torch's layers if the batch comes first."
        )
        cores = (attention.core for attention in run.structure.attentions)
        raise Bug("every example gives the same output", next(cores, run.last_op()), cure)


def _check_context_is_read(subject: Subject) -> None:
    """Raise if no attention lets a position see another."""
    heads = subject.base.structure.attentions
    if subject.is_whole and heads and all(_sees_only_itself(head) for head in heads):
        cure = "Hide only the keys above the diagonal, and let each query see all the rest."
        raise Bug("the mask lets each position see only itself", heads[0].core, cure)


def _sees_only_itself(head: RecordedAttention) -> bool:
    hidden = head.mask.hidden
    return hidden is not None and bool((~hidden).sum() == len(hidden))


def softmaxed_logits(subject: Subject) -> str:
    if not subject.is_whole:
        raise DoesNotApply("a part gives no logits")
    run = subject.base
    given = [run.logits]
    given += [op.inputs[0].value for op in run.ops[-1].since_origin if op.name == "log_softmax"]
    if any(sums_to_one(t, axis) for t in given for axis in range(t.ndim) if t.shape[axis] > 1):
        raise Bug(
            "softmax has been applied to the logits: they are positive and sum to 1",
            run.last_op("softmax"),
        )
    predicts_tokens = run.logits.shape[-1] == subject.call.vocabs[subject.call.last]
    for op in run.ops[-1].since_origin if predicts_tokens else ():
        if op.name in ("relu", "sigmoid") and not any(u.name in SCALINGS for u in op.users):
            cure = "Return the output layer's logits as they are."
            raise Bug(f"{op.name} has been applied to the logits", op, cure)
    return "the output is logits or log-probabilities"


def not_finite(subject: Subject) -> str:
    # One pass serves for both, since the first example has no padding.
    padded = _padded_at_the_end(subject)
    try:
        with_padding = _broken(subject, padded) if padded else None
    except FAILURES:  # a crash is not this probe's to report
        with_padding = None
    if with_padding == "":
        return "the output is finite, with padding and without"
    if seen := _broken(subject, subject.inputs):
        raise Bug(f"{seen}, with no padding", _first_nan(subject, subject.inputs))
    # Where a mask's own arithmetic gives NaN, that is padding_leak's to report.
    if padded and with_padding and not subject.logits(subject.padded(_END)).isnan().any():
        seen = f"{with_padding}, once some rows end in padding"
        cure = "Mask the padded keys, and not the padded queries: a row of -inf has no softmax."
        raise Bug(seen, _first_nan(subject, padded), cure)
    return "the output is finite"


def _padded_at_the_end(subject: Subject) -> Inputs | None:
    """Return inputs in which each row but the first ends in padding, if the model knows of any."""
    call = subject.call
    if call.signal or not (subject.takes_padding_mask or subject.pad is not None):
        return None
    inputs = subject.padded(_END)
    ids = (call.target_pad, *subject.base.compared("target"))
    pad = next((token for token in ids if token in range(call.vocabs.get("target") or 0)), None)
    if inputs.target is None or pad is None:
        return inputs
    target = inputs.target.clone()
    target[1:, _END] = pad
    return replace(inputs, target=target)


def _broken(subject: Subject, inputs: Inputs) -> str:
    """Say how many outputs aren't finite, if any are. Those at the padding may be anything."""
    logits = subject.logits(inputs, training=False, faithful=True)
    logits = logits[:, : _END.start] if inputs.real is not None and logits.ndim == 3 else logits
    # A token that must never be produced may have a logit of -inf, but not all of them may.
    count = int((~logits.amax(-1).isfinite()).sum())
    return f"{count} of {logits[..., 0].numel()} outputs are NaN or infinite" if count else ""


def _first_nan(subject: Subject, inputs: Inputs) -> Op | None:
    ops = subject.record(inputs, training=False, faithful=True).ops
    return next((op for op in ops if op.value.isnan().any()), None)
