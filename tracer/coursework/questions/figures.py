"""The totals and costs that a sheet can ask for, under their JSON keys, in plain words."""

TOTALS = {
    "total": "How many parameters does the model have in all?",
    "trainable": "How many of the model's parameters are trainable?",
    "active": "How many parameters does one token use, given the experts that it is routed to?",
    "embedding": "How many parameters are in all the tables with a row for each token or position, "
    "the output matrix included?",
    "embeddings": "How many parameters are in the embeddings, without the output matrix?",
    "attention": "How many parameters are in all the model's attention sublayers?",
    "feed_forward": "How many parameters are in all the model's feed-forward sublayers?",
    "norms": "How many parameters are in all the model's norms?",
    "output": "How many parameters of its own does the output layer have?",
}

_FLOPS = "How many matmul FLOPs, at 2 per multiply-add, "
_FORWARD = _FLOPS + "does one forward pass spend on "
_BYTES = "How many bytes, in {dtype}, "

FIGURES: dict[str, tuple[str, str]] = {
    "forward_flops": ("flops", _FLOPS + "does one forward pass take?"),
    "embeddings_flops": ("flops", _FORWARD + "its embeddings?"),
    "attention_projections_flops": ("flops", _FORWARD + "W_Q, W_K, W_V and W_O, in all layers?"),
    "attention_scores_flops": ("flops", _FORWARD + "QKᵀ and weights·V, in full, in all layers?"),
    "feed_forward_flops": ("flops", _FORWARD + "the feed-forward, in all layers?"),
    "output_flops": ("flops", _FORWARD + "the logits, at every position?"),
    "training_flops": ("flops", _FLOPS + "does a training step take, forward and backward?"),
    "prompt_flops": ("generation", _FLOPS + "does reading the source or the prompt take?"),
    "decode_cached_flops": ("generation", _FLOPS + "does decoding to step {steps} take, cached?"),
    "decode_uncached_flops": (
        "generation",
        _FLOPS + "does decoding to step {steps} take, uncached?",
    ),
    "weights_bytes": ("state", _BYTES + "do the weights take?"),
    "gradients_bytes": ("state", _BYTES + "do the gradients take?"),
    "optimizer_bytes": ("state", _BYTES + "does AdamW's state take?"),
    "kv_cache_bytes": ("cache", _BYTES + "does the whole KV cache hold at these lengths?"),
    "kv_cache_bytes_per_token": ("cache", _BYTES + "does one more token add to the KV cache?"),
    "final_kv_cache_bytes": ("cache", _BYTES + "does the KV cache hold after step {steps}?"),
    "activations_bytes": (
        "activations",
        _BYTES + "does a training step save for the backward pass?",
    ),
    "activations_without_scores_bytes": (
        "activations",
        _BYTES + "does it save, besides the scores?",
    ),
    "training_bytes": ("activations", _BYTES + "does a training step with AdamW take in all?"),
    "max_training_batch": ("fit", "What is the largest batch that trains in {fit}, in {dtype}?"),
    "max_inference_batch": (
        "fit",
        "What is the largest batch that is served in {fit}, in {dtype}?",
    ),
}
"""Each with the Ledger's method that works it out."""
