"""Tell a model that was written for one sequence at a time from one that mishandles a batch."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tracer.user_models.calling.call import Call
from tracer.user_models.calling.trials import Trial, run, same, trial
from tracer.user_models.failure import is_users
from tracer.user_models.loading.usage import namespace_of
from tracer.user_models.preserve import submodules

_BATCH = re.compile(r"(?i:.*batch(?!ed).*|bs|bsz|b_size|.*loader|pad_sequence)")
_MAYBE_BATCH = {"B", "b", "N", "stack"}  # each may as well be a bias, a length or a stack of heads


def unbatched(call: Call) -> Call:
    """Return the call with no batch axis."""
    return replace(call, lengths={**call.lengths, "batch": 1}, unbatched=True, sequence_first=False)


def unbatched_trials(call: Call) -> Iterator[Trial]:
    """Yield the call on one sequence if it runs, and no `forward` has a name for a batch.

    A model that takes each token for an example runs too, but its attention then has one key.
    """
    parts = {type(part) for part in submodules(call.module).values()}
    forwards = (kind.forward for kind in parts if is_users(kind.__module__))
    codes = [forward.__code__ for forward in forwards if hasattr(forward, "__code__")]
    names = {name for code in codes for name in (*code.co_names, *code.co_varnames)}
    is_plain = not (call.signal or call.heads or call.example or any(map(_BATCH.fullmatch, names)))
    if not is_plain or (tried := trial(unbatched(call))).error:
        return
    if names.isdisjoint(_MAYBE_BATCH) or tried.seen.keys != 1:
        yield tried


def with_batch_axis_or_none(call: Call) -> Call:
    """Drop the batch axis if the model mixes examples, and its file trains it on one at a time.

    Such a model runs on a batch by chance. Without that file, it looks just like a bug.
    """
    scope = namespace_of(type(call.module)).get("__scope__")
    names = {name for statement in scope.statements for name in statement.mentions} if scope else ()
    makes_a_batch = any(name in _MAYBE_BATCH or _BATCH.fullmatch(name) for name in names)
    if "backward" not in names or makes_a_batch or not mixes_examples(call):
        return call
    return next((tried.call for tried in unbatched_trials(call)), call)


def mixes_examples(call: Call) -> bool:
    """Whether an example's output changes with the others, or with its place among them."""
    one, other = call.sample(), call.sample(seed=1)
    for side in call.vocabs:
        other.of(side)[0] = one.of(side)[-1]
    return not call.unbatched and not same(run(call, one)[-1], run(call, other)[0])
