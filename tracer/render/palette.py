"""Each axis keeps one colour. They are a terminal's own, so they suit light and dark themes."""

from tracer.tracing.terms import Formula

AXIS_COLOURS = {
    **dict.fromkeys(("src_len",), "green"),
    **dict.fromkeys(("tgt_len", "seq_len", "kv_len", "win_len"), "yellow"),
    **dict.fromkeys(("d_model", "d_embed"), "cyan"),
    **dict.fromkeys(("heads", "kv_heads", "encoder_heads", "experts", "top_k"), "magenta"),
    **dict.fromkeys(("d_k", "d_v", "encoder_d_k", "d_nope", "d_rope"), "bright_blue"),
    **dict.fromkeys(("d_ff", "encoder_d_ff", "d_expert", "d_shared"), "bright_red"),
    **dict.fromkeys(("vocab", "src_vocab", "tgt_vocab", "labels"), "red"),
}


def axis_colour(axis: Formula | str) -> str:
    """No colour for the batch, for a product of axes, or for an axis that has no name."""
    return AXIS_COLOURS.get(str(axis), "")
