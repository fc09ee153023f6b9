"""Which probes there are, and how a set of them is run on a model."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from tracer.errors import InputError
from tracer.probes import (
    attention,
    eval_mode,
    generation,
    head_mixing,
    initialisation,
    leaks,
    loss,
    native,
    norms,
    one_token,
    order,
    outputs,
    padding,
    parameters,
    positions,
    scale,
    sharing,
    stream,
    wiring,
)
from tracer.probes.cache import cache_mismatch
from tracer.probes.masks_given import Probe, blaming_the_call
from tracer.probes.preparation import (
    SHORTEST,
    Prepared,
)
from tracer.probes.results import verdict
from tracer.probes.verdicts import CannotCheck, DoesNotApply
from tracer.report import Result
from tracer.user_models.calling.construct import Built
from tracer.user_models.failure import (
    FAILURES,
)
from tracer.user_models.graph.operations import FUSED, SOFTMAXES

_PROBES: tuple[Probe, ...] = (
    parameters.unregistered_parameters,
    parameters.unused_parameters,
    sharing.shared_layers,
    wiring.missing_residual,
    wiring.missing_norm,
    wiring.missing_activation,
    attention.softmax_axis,
    head_mixing.head_mixing,
    scale.score_scale,
    outputs.softmaxed_logits,
    order.no_positions,
    order.causal_encoder,
    leaks.batch_mixing,
    outputs.source_ignored,
    leaks.future_leak,
    padding.padding_leak,
    eval_mode.dropout_in_eval,
    outputs.not_finite,
    stream.wrong_input,
    norms.norm_formula,
    positions.position_formula,
    positions.position_frequencies,
    norms.norm_gain,
    initialisation.initial_weights,
    stream.embedding_scale,
    stream.misplaced_dropout,
    stream.doubled_residual,
    stream.activated_branch,
    stream.no_output_projection,
    padding.reversed_mask,
    cache_mismatch,
    generation.generation,
)
_LOSS_PROBES = (loss.label_shift, loss.padding_in_loss, loss.loss_input, loss.initial_loss)
PROBES_OF_PARTS = (
    parameters.unregistered_parameters,
    attention.softmax_axis,
    head_mixing.head_mixing,
    scale.score_scale,
    wiring.missing_residual,
    wiring.missing_activation,
    stream.wrong_input,
    norms.norm_formula,
    norms.norm_gain,
    positions.position_formula,
    positions.position_frequencies,
)
DEEP_PROBES = (
    parameters.unused_parameters,
    sharing.shared_layers,
    wiring.missing_residual,
    wiring.missing_norm,
    wiring.missing_activation,
    scale.score_scale,
    leaks.future_leak,
    padding.padding_leak,
    stream.wrong_input,
)


def run_all(prepared: Prepared) -> list[Result]:
    built, call = prepared.built, prepared.call
    # These come first, while the weights are the model's own.
    results = [verdict("crash", partial(native.crash, built, call))]
    training = loss.Training(built, call, prepared.twin)
    results += [verdict(probe.__name__, partial(probe, training)) for probe in _LOSS_PROBES]
    results += run_some(prepared, _PROBES)
    if all(result.status != "fail" for result in results) and _lacks_attention(prepared):
        raise _no_transformer(built)
    return results


def _no_transformer(built: Built) -> InputError:
    message = f"{built.name} has no attention, so it is not a Transformer to check"
    if built.stated.observed:
        message += "; it is the first model that is trained, so name a later one as FILE:NAME"
    return InputError(message)


def run_some(prepared: Prepared, probes: Iterable[Probe]) -> list[Result]:
    return [verdict(probe.__name__, partial(_run, probe, prepared)) for probe in probes]


def _run(probe: Probe, prepared: Prepared) -> str:
    call = prepared.call
    if one_token.has_a_past(call):
        return one_token.PROBES.get(probe.__name__, probe)(prepared.subject)
    length = call.lengths[call.last] if call.needs and not call.signal else SHORTEST
    if length < SHORTEST and probe is not parameters.unregistered_parameters:
        raise CannotCheck(f"it runs only at a length of {length}, which is too short to show this")
    if call.lengths["batch"] == 1 and probe in (leaks.batch_mixing, padding.padding_leak):
        is_padded = probe is padding.padding_leak and not call.unbatched
        if is_padded and prepared.subject.takes_padding_mask:
            raise CannotCheck("it runs only on one example, and this needs two")
        raise DoesNotApply("it takes one example at a time")
    if probe in (leaks.future_leak, padding.padding_leak):
        return blaming_the_call(probe, prepared.subject)
    return probe(prepared.subject)


def _lacks_attention(prepared: Prepared) -> bool:
    """Return whether it has no attention. A bigram model must not pass for having no bug."""
    with suppress(*FAILURES):  # we can't follow it, so we can't tell
        ops = prepared.subject.structure.ops
        signs = (op.is_data_product or op.name in (*SOFTMAXES, FUSED) for op in ops)
        return prepared.call.is_whole and not any(signs)
    return False
