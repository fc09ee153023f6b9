"""The probe that runs the model as its author would: its own weights and dtype, unwatched."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from tracer.errors import InputError
from tracer.probes.verdicts import Bug, CannotCheck, Unusual
from tracer.user_models.calling import blame
from tracer.user_models.calling.call import Call, Inputs, has_no_matrix
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import ATTENTION_INPUTS, LIMIT, is_named, meaning
from tracer.user_models.calling.kept_state import starts_afresh
from tracer.user_models.calling.refusal import refusal
from tracer.user_models.calling.results import Unreadable
from tracer.user_models.calling.sizes import size_name
from tracer.user_models.calling.stand_ins import skips_tokenizing
from tracer.user_models.calling.trials import ForwardCrash, trial
from tracer.user_models.failure import FAILURES, Crash
from tracer.user_models.preserve import preserved

_LONGEST_EXAMPLE = 1024  # positions; the scores of a longer one are too slow to compute
_UNREPEATED = "Sizes of tensors must match"  # as `cat` says of one class token for a whole batch


def crash(built: Built, call: Call) -> str:
    with preserved(call.module):
        call.module.train()
        _train(built, call)
    with preserved(call.module), torch.no_grad():
        call.module.eval()
        refused = [_refuses(built, *other) for other in _other_sizes(call)]
        refused += [_refuses(built, call, inputs) for inputs in _stated_sizes(built, call)]
    if any(refused):
        return "it runs forward and backward, at the sizes that it allows"
    return "it runs forward and backward, and at other batch sizes and lengths"


def _train(built: Built, call: Call) -> None:
    try:
        logits = call(call.sample())
    except FAILURES as error:
        found = refusal(built, trial(call)._replace(error=error))
        raise found if isinstance(found, Crash) else CannotCheck(str(found)) from None
    _check_vocabularies(built, call, logits.shape[-1])
    try:
        if logits.requires_grad:
            torch.autograd.backward(logits.sum(), retain_graph=True)
    except RuntimeError as error:
        if _keeps_a_cache(call):  # it was written for inference, and each pass writes to its cache
            return
        raise Crash("the backward pass", error) from None


def _check_vocabularies(built: Built, call: Call, scored: int) -> None:
    """Raise if one side has the other's number of tokens: the last ids would then crash it."""
    source, target = (built.sizes.get(size) for size in ("src_vocab", "tgt_vocab"))
    tables = (part.weight for part in call.module.modules() if isinstance(part, nn.Embedding))
    is_separate = len({id(table) for table in tables if len(table) in (source, target)}) > 1
    is_given = {source, target} <= {n for n in built.arguments.values() if type(n) is int}
    if not (call.two_stacks and is_separate and is_given) or source == target:
        return
    for what, found, own, others in (
        ("the source's table has a row", call.vocabs["source"], source, target),
        ("the target's table has a row", call.vocabs["target"], target, source),
        ("the output has a logit", scored, target, source),
    ):
        if found == others:
            seen = f"{what} for each of the other side's {others} tokens, not for its own {own}"
            raise Bug(seen, cure="Build each table and the output layer with its own side's size.")


def _keeps_a_cache(call: Call) -> bool:
    return "zero" in call.roles.values() or (bool(call.warm_up) and not starts_afresh(call))


def _refuses(built: Built, call: Call, inputs: Inputs) -> bool:
    """Return whether the model refuses these sizes by design. Any other failure is raised."""
    try:
        call(inputs)
    except InputError:
        raise
    except FAILURES as error:
        if blame.is_precondition(error) or isinstance(error, Unreadable) or call.given:
            return True
        if call.needs == "equal lengths" and has_no_matrix(call.module):
            return True  # it only joins two tensors, as `norm(x + y)` does
        if call.needs and skips_tokenizing(call.module):
            return True  # the method that we passed over would have padded its input
        failure = ForwardCrash(call, inputs, error)
        if _has_three_inputs(call) and call.two_stacks and "invalid for input" not in str(error):
            # A table of positions or a mask may be meant for self-attention. No reshape is.
            raise Unusual(f"it serves only for self-attention: {failure}") from None
        if len(inputs.source) == 1 and call.needs != "these sizes":
            raise failure from None
        if call.lengths["batch"] == 1 and _UNREPEATED in str(error):
            raise failure from None
        if call.needs in ("", "equal lengths") and not (call.features or call.signal):
            raise failure from None
        if call.causal and not call.two_stacks and _has_a_limit(built):
            raise failure from None  # it can't continue a text that is shorter than its limit
        if call.needs == "these sizes" or (call.needs and call.causal):
            raise Unusual(f"it runs at one size only: {failure}") from None
        return True
    return False


def _has_three_inputs(call: Call) -> bool:
    """Return whether it is an attention that takes its queries, keys and values apart."""
    inputs = [name for name, role in call.roles.items() if role in ("source", "target")]
    return len(inputs) == 3 and all(meaning(name, ATTENTION_INPUTS) for name in inputs)


def _has_a_limit(built: Built) -> bool:
    """Whether its length is named as a maximum, such as `block_size`, and not as the only one."""
    lengths = (name for name in built.arguments or built.constants if size_name(name) == "max_len")
    return any(is_named(name, LIMIT) for name in lengths)


def _stated_sizes(built: Built, call: Call) -> Iterator[Inputs]:
    """Yield inputs of the example's lengths, unless we have set the model's longest length."""
    is_ours = any(size_name(name) == "max_len" for name in built.arguments)
    if call.example and not (is_ours or call.needs or call.signal):
        lengths = call.example["source"], call.example["target"]
        if max(lengths) <= _LONGEST_EXAMPLE:
            yield call.sample(2, *lengths)


def _other_sizes(call: Call) -> Iterator[tuple[Call, Inputs]]:
    yield call, call.sample(batch=2 if call.lengths["batch"] == 1 else 1)
    yield call, call.sample(source_len=3, target_len=call.lengths["source"])
    names = [name for name, role in call.roles.items() if role == "source"]
    queries = [name for name in names if meaning(name, ATTENTION_INPUTS) == "q"]
    if len(names) == 3 and queries:  # attention(query, key, value) is for cross-attention too
        vocabs = {**call.vocabs, "target": None}
        cross = replace(
            call, roles={**call.roles, queries[0]: "target"}, vocabs=vocabs, causal=False
        )
        yield cross, cross.sample()
