"""The words that a run reads and writes: the user's, or y1, y2, ... in their place."""

from tracer.tracing.plan import END, START
from tracer.tracing.trace import Trace


def decoder_word(trace: Trace, position: int) -> str:
    """What stands at a position of the decoder's input, counted from 0."""
    plan = trace.plan
    if "tgt_len" in plan.lengths:
        opening, known = 1, (START, *plan.target)
    else:
        opening, known = plan.lengths["seq_len"], plan.prompt
    if position < min(opening, len(known)):
        return known[position]
    if position < opening:
        return f"x{position + 1}"
    produced = position - opening
    if produced < len(plan.target):
        return plan.target[produced]
    if trace.mode == "train":  # the label of the last position
        last = position == plan.lengths[plan.decoder_axis]
        if plan.prompt or ("tgt_len" in plan.lengths and last):
            return END
        return f"y{position}" if "tgt_len" in plan.lengths else f"x{position + 1}"
    return END if plan.target else f"y{produced + 1}"


def decoder_words(trace: Trace, start: int, stop: int, most: int) -> list[str]:
    """Positions `start` to `stop`. Past `most` of them, the middle is left out."""
    positions: list[int | None] = [*range(start, min(stop, start + most))]
    if stop - start > most:
        positions = [*positions[: max(most - 3, 0)], None, *range(stop - min(most - 1, 2), stop)]
    return ["…" if position is None else decoder_word(trace, position) for position in positions]
