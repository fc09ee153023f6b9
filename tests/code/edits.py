"""One-edit bugs and harmless rewrites of the files in models/. The kinds are model-labelled."""

# ruff: noqa: E501 (one edit a line)

from pathlib import Path
from typing import NamedTuple

MODELS = Path(__file__).with_name("models")


class Edit(NamedTuple):
    target: str  # FILE.py:NAME
    kind: str  # the bug that it plants, or "correct"
    old: str = ""
    new: str = ""

    def apply(self, folder: Path) -> str:
        file, name = self.target.split(":")
        source = (MODELS / file).read_text()
        assert self.old in source, f"{file} has no {self.old!r}"
        (folder / file).write_text(source.replace(self.old, self.new, 1))
        return f"{folder / file}:{name}"


_TABLE = {
    "annotated.py:make_model": [
        ("correct", "-1e9", "float('-inf')"),
        ("correct", "mask == 0", "mask"),
        ("correct", "fit.masked_fill(mask == 0, -1e9)", "fit + mask"),
        ("correct", "x + self.dropout(branch(self.norm(x)))", "self.norm(x + branch(x))"),
        ("future_leak", "self.own(x, x, x, tgt_mask)", "self.own(x, x, x)"),
        ("future_leak", "fit = fit.masked_fill(", "fit.masked_fill("),
        ("future_leak", "-1e9", "1e-9"),
        ("padding_leak", "self.heads(x, x, x, mask)", "self.heads(x, x, x)"),
        ("padding_leak", "memory, memory, src_mask)", "memory, memory)"),
        ("head_mixing", ".view(n, -1, self.h, self.d_k).transpose(1, 2)", ".view(n, self.h, -1, self.d_k)"),
        ("head_mixing", "x.transpose(1, 2).reshape(", "x.reshape("),
        ("softmax_axis", "fit.softmax(dim=-1)", "fit.softmax(dim=1)"),
        ("softmax_axis", "LogSoftmax(dim=-1)", "LogSoftmax(dim=1)"),
        ("score_scale", "/ math.sqrt(query.size(-1))", "* math.sqrt(query.size(-1))"),
        ("score_scale", "math.sqrt(query.size(-1))", "math.sqrt(query.size(-2))"),
        ("shared_layers", "copy.deepcopy(module) for", "module for"),
        ("shared_layers", "self.other(x, memory", "self.own(x, memory"),
        ("missing_residual", "return x + self.dropout(", "return self.dropout("),
        ("missing_residual", "return x + self.dropout(branch(self.norm(x)))", "x = self.norm(x); return x + branch(x)"),
        ("missing_norm", "branch(self.norm(x))", "branch(x)"),
        ("missing_norm", "return self.norm(x)", "return x"),
        ("missing_activation", "self.down(self.up(x).relu())", "self.down(self.up(x)).relu()"),
        ("no_positions", "nn.Embedding(tgt_vocab, d_model), Waves(d_model)", "nn.Embedding(tgt_vocab, d_model)"),
        ("no_positions", "[None, : x.size(1)]", "[: x.size(0), None]"),
        ("source_ignored", "self.other(x, memory, memory, src_mask)", "self.other(x, x, x, tgt_mask)"),
        ("softmaxed_logits", "nn.LogSoftmax(", "nn.Softmax("),
        ("batch_mixing", "x.mean(-1, keepdim=True)", "x.mean(0, keepdim=True)"),
        ("unregistered_parameters", "nn.ModuleList(copy", "list(copy"),
        ("unused_parameters", "self.skips[2](", "self.skips[1]("),
    ],
    "nano.py:GPT": [
        ("correct", "is_causal=True", "attn_mask=torch.ones(T, T).tril().bool()"),
        ("correct", "is_causal=True", "is_causal=True, scale=q.size(-1) ** -0.5"),
        ("correct", "(q, k, v, dropout_p", "(q / q.size(-1) ** 0.5, k, v, scale=1.0, dropout_p"),
        ("correct", "targets=None):", "):\n        targets = None"),
        ("correct", "x = x + self.mixer(self.ln_1(x))\n        x = x + self.down(", "x = x + self.mixer(self.ln_1(x)) + self.down("),
        ("correct", "F.gelu(self.up(self.ln_2(x)))", "(h := self.up(self.ln_2(x))) * h.sigmoid()"),
        ("future_leak", "is_causal=True", "is_causal=False"),
        ("future_leak", "is_causal=True", "is_causal=self.training"),
        ("future_leak", "is_causal=True", "attn_mask=torch.ones(T, T).tril()"),
        ("future_leak", "is_causal=True", "attn_mask=torch.ones(T, T).triu(1).bool()"),
        ("score_scale", "(q, k, v, dropout_p", "(q / q.size(-1) ** 0.5, k, v, dropout_p"),
        ("score_scale", "is_causal=True", "is_causal=True, scale=C**-0.5"),
        ("head_mixing", "self.n_head, -1).transpose(1, 2)", "self.n_head, -1)"),
        ("head_mixing", "y.transpose(1, 2).contiguous()", "y.contiguous()"),
        ("dropout_in_eval", "self.rate if self.training else 0", "self.rate"),
        ("missing_residual", "x = x + self.mixer(", "x = self.mixer("),
        ("missing_residual", "x = x + self.mixer(self.ln_1(x))", "x = self.ln_1(x); x = x + self.mixer(x)"),
        ("missing_residual", "x = x + self.down(F.gelu(self.up(self.ln_2(x))))", "x = self.ln_2(x); x = x + self.down(F.gelu(self.up(x)))"),
        ("missing_norm", "self.up(self.ln_2(x))", "self.up(x)"),
        ("missing_norm", "x = self.body.ln_f(x)", "self.body.ln_f(x)"),
        ("missing_activation", "F.gelu(", "("),
        ("no_positions", " + self.body.wpe(torch.arange(idx.size(1)))", ""),
        ("shared_layers", "x = block(x)", "x = self.body.h[0](x)"),
        ("unused_parameters", "in self.body.h:", "in self.body.h[:-1]:"),
        ("unused_parameters", "self.body.wpe(torch.arange(idx.size(1)))", "self.body.wpe(torch.arange(idx.size(1))).detach()"),
        ("unregistered_parameters", "self.ln_2(x)", "nn.LayerNorm(x.size(-1))(x)"),
        ("crash", "x = x + self.mixer(", "x += self.mixer("),
        ("crash", "return self.back(y.transpose(1, 2).contiguous()", "return self.back(y.squeeze().transpose(1, 2).transpose(0, 3).transpose(0, 3).contiguous()"),
    ],
    "textbook.py:Seq2Seq": [
        ("future_leak", "torch.arange(1, dec_X.shape[1] + 1)", "torch.arange(2, dec_X.shape[1] + 2)"),
        ("padding_leak", "state[0], state[1])", "state[0], None)"),
        ("padding_leak", "valid_lens.repeat_interleave(self.num_heads, dim=0)", "torch.cat([valid_lens] * self.num_heads)"),
        ("batch_mixing", "Y.reshape(-1, self.num_heads, *Y.shape[1:]).permute(0, 2, 1, 3)", "Y.reshape(self.num_heads, -1, *Y.shape[1:]).permute(1, 2, 0, 3)"),
        ("head_mixing", ", self.num_heads, -1).permute(0, 2, 1, 3)", ", self.num_heads, -1).reshape(len(X), self.num_heads, X.shape[1], -1)"),
        ("softmax_axis", "softmax(scores, dim=-1)", "softmax(scores, dim=1)"),
        ("score_scale", "math.sqrt(Q.shape[-1])", "Q.shape[-1]"),
        ("missing_residual", "self.dropout(Y) + X", "self.dropout(Y) + Y"),
        ("missing_norm", "self.ln(self.dropout(Y) + X)", "self.dropout(Y) + X"),
        ("missing_activation", "nn.ReLU()", "nn.Identity()"),
        ("no_positions", "self.P[: X.shape[1]]", "self.P[X.shape[1]]"),
        ("source_ignored", "if state:", "if not state and state:"),
    ],
    "raw.py:TinyLM": [
        ("correct", "softmax(fit, 2)", "fit.softmax(2)"),
        ("correct", "self.E[ids]", "nn.functional.one_hot(ids, len(self.E)).float() @ self.E"),
        ("correct", "@ self.U}", "@ (self.U + self.E.T)}"),
        ("softmax_axis", "softmax(fit, 2)", "softmax(fit, 3)"),
        ("future_leak", "places[:, None] <= places", "places[:, None] >= places"),
        ("score_scale", "q.shape[-1] ** -0.5", "x.shape[-1] ** -0.5"),
        ("batch_mixing", '"bhst,bshe->bthe"', '"bhst,cshe->bthe"'),
        ("head_mixing", '"bhst,bshe->bthe", softmax(fit, 2), v)', '"bhst,bshe->bhte", softmax(fit, 2), v).reshape(v.shape)'),
        ("missing_activation", "hidden.clamp(min=0)", "hidden"),
        ("missing_residual", "return x + hidden", "return hidden"),
        ("missing_norm", "n = normalise(x, self.g1)", "n = x * self.g1"),
        ("no_positions", "self.P[: ids.shape[1]]", "self.P[:1]"),
        ("unregistered_parameters", "self.P = weight(n_ctx, d)", "self.P = torch.randn(n_ctx, d)"),
        ("unregistered_parameters", "self.O = weight(n_heads, d // n_heads, d)", "self.O = weight(n_heads, d // n_heads, d) / 2"),
        ("unused_parameters", "(self.Q, self.K, self.V))", "(self.Q, self.Q, self.V))"),
        ("shared_layers", "*(Layer(d, n_heads, d_mlp) for _ in range(depth))", "*[Layer(d, n_heads, d_mlp)] * depth"),
        ("softmaxed_logits", "normalise(self.stack(x), self.g) @ self.U", "softmax(normalise(self.stack(x), self.g) @ self.U, -1)"),
        ("not_finite", "places[:, None] <= places", "places[:, None] < places"),
    ],
    "wrapper.py:Translator": [
        ("correct", "batch_first=True", "batch_first=True, norm_first=True"),
        ("correct", "tgt_mask=ahead,", "tgt_mask=ahead.isinf(), tgt_is_causal=True,"),
        ("future_leak", "tgt_mask=ahead,", ""),
        ("future_leak", "tgt_mask=ahead,", "tgt_mask=ahead.T,"),
        ("padding_leak", "memory_key_padding_mask=padding,", ""),
        ("padding_leak", "src_key_padding_mask=padding,", ""),
        ("padding_leak", "src.eq(self.pad_id)", "src.eq(self.pad_id).float()"),
        ("padding_leak", "src.eq(self.pad_id)", "src.ne(self.pad_id)"),
        ("padding_leak", "src.eq(self.pad_id)", "src.eq(0)"),
        ("causal_encoder", "tgt_mask=ahead,", "tgt_mask=ahead, src_mask=torch.ones(src.size(1), src.size(1)).triu(1).bool(),"),
        ("no_positions", "self.placed(self.source(src))", "self.source(src)"),
        ("no_positions", "self.placed(self.target(tgt))", "self.target(tgt)"),
        ("missing_activation", "batch_first=True", "batch_first=True, activation=lambda x: x"),
        ("softmaxed_logits", "return self.out(y)", "return self.out(y).softmax(-1).log_softmax(-1)"),
        ("dropout_in_eval", "return self.out(y)", "return self.out(nn.Dropout(0.1)(y))"),
        ("crash", ", batch_first=True", ""),
    ],
    "wrapper.py:Tutorial": [
        ("future_leak", "src_mask, tgt_mask, None,", "src_mask, None, None,"),
        ("padding_leak", "= src_padding_mask, tgt_padding_mask, memory_key_padding_mask", "= src_padding_mask, tgt_padding_mask"),
        ("no_positions", "self.places[: len(ids)]", "self.places[: ids.size(1), 0]"),
    ],
    "wrapper.py:WordModel": [
        ("future_leak", "mask=src_mask", "mask=None"),
        ("batch_mixing", "self.waves[: src.size(0)]", "self.waves[: src.size(1), 0]"),
    ],
    "llama.py:Transformer": [
        ("correct", "k, v = (t.repeat_interleave(self.group, dim=2) for t in (k, v))\n        q, k, v = (t.transpose(1, 2) for t in (q, k, v))\n        y = F.scaled_dot_product_attention(q, k, v, visible)", "y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), visible, enable_gqa=True)"),
        ("correct", "turn(q, turns), turn(k, turns)", "(turn(F.rms_norm(t, t.shape[-1:]), turns) for t in (q, k))"),
        ("correct", ".tril()", ".tril().triu(-2)"),
        ("correct", "h + self.feed_forward(self.ffn_norm(h))", "h + self.ffn_norm(self.feed_forward(h))"),
        ("no_positions", "q, k = turn(q, turns), turn(k, turns)", "turn(q, turns), turn(k, turns)"),
        ("no_positions", "turns[None, : x.shape[1], None]", "turns[None, None, : x.shape[2]]"),
        ("no_positions", "turn(q, turns), turn(k, turns)", "turn(q, turns), k"),
        ("future_leak", ".tril()", ".tril(1)"),
        ("padding_leak", "visible = visible & attention_mask", "visible & attention_mask"),
        ("head_mixing", "y.transpose(1, 2).reshape", "y.reshape"),
        ("score_scale", "(q, k, v, visible)", "(q, k, v, visible, scale=1.0)"),
        ("missing_activation", "F.silu(self.w1(x))", "self.w1(x)"),
        ("missing_residual", "return h + self.feed_forward", "return x + self.feed_forward"),
        ("missing_norm", "self.attention(self.attention_norm(x),", "self.attention(x,"),
        ("unused_parameters", "* self.w3(x)", "* self.w1(x)"),
        ("batch_mixing", ".mean(-1, keepdim=True)", ".mean()"),
    ],
    "lecture.py:Model": [
        ("score_scale", "k.shape[-1] ** 0.5", "x.shape[-1] ** 0.5"),
        ("future_leak", "affinity.masked_fill_(", "affinity.masked_fill("),
        ("softmax_axis", "dim=-1)) @", "dim=1)) @"),
        ("head_mixing", "in self.heads], dim=-1)", "in self.heads], dim=1).view(x.shape)"),
        ("unregistered_parameters", "nn.ModuleList(Head", "list(Head"),
        ("shared_layers", "nn.ModuleList(Head(width // head_count) for _ in range(head_count))", "nn.ModuleList([Head(width // head_count)] * head_count)"),
        ("missing_residual", "x = x + self.proj(", "x = self.proj("),
    ],
    "halves.py:Seq2Seq": [
        ("future_leak", "mask * -1e9", "mask * -1e-9"),
        ("padding_leak", "x = layer(x, src_mask)", "x = layer(x, 0)"),
        ("score_scale", "k.mT * self.depth**-0.25", "k.mT"),
        ("missing_activation", ".relu()", ""),
        ("missing_norm", "x = self.norms[0](x + self.mha(x, x, x, mask))", "x = x + self.mha(x, x, x, mask)"),
        ("missing_norm", "return self.norms[-1](", "return ("),
        ("missing_residual", "self.norms[1](x + self.cross(", "self.norms[1](self.cross("),
        ("unused_parameters", "look_ahead_mask, encoder_output,", "look_ahead_mask, encoder_output.detach(),"),
    ],
    "encoders.py:Sentiment": [
        ("padding_leak", "(self.states(text) * real).sum(1) / real.sum(1)", "self.states(text).mean(1)"),
        ("padding_leak", "layer(x, text == 0)", "layer(x)"),
        ("softmaxed_logits", "nn.Linear(dim, num_classes))", "nn.Linear(dim, num_classes), nn.Softmax(-1))"),
        ("no_positions", "torch.arange(text.shape[1])", "torch.zeros_like(text)"),
    ],
    "encoders.py:TinyBert": [
        ("causal_encoder", "(x, x, x, key", "(x, x, x, attn_mask=x.new_ones(x.size(1), x.size(1)).triu(1).bool(), key"),
    ],
    # Single parts.
    "annotated.py:attend": [
        ("score_scale", " / math.sqrt(query.size(-1))", ""),
        ("softmax_axis", "softmax(dim=-1)", "softmax(dim=-2)"),
        ("padding_leak", "fit = fit.masked_fill(", "fit.masked_fill("),
    ],
    "annotated.py:Heads": [
        ("head_mixing", "x.transpose(1, 2).reshape(", "x.reshape("),
        ("crash", ".view(n, -1, self.h", ".view(n, query.size(1), self.h"),
    ],
    "annotated.py:Waves": [("no_positions", "[None, : x.size(1)]", "[None, x.size(1)]")],
    "annotated.py:Dense": [("missing_activation", ".relu()", "")],
    "textbook.py:Attention": [("padding_leak", ">= lengths", "> lengths")],
    "halves.py:Attention": [("score_scale", "q * self.depth**-0.25", "q")],
    "halves.py:Layer": [("missing_residual", "(x + self.mha(", "(self.mha(")],
    "nano.py:Block": [("missing_norm", "self.mixer(self.ln_1(x))", "self.mixer(x)")],
    "llama.py:SwiGLU": [("missing_activation", "F.silu(", "(")],
    "encoders.py:EncoderLayer": [("padding_leak", "key_padding_mask=key_padding_mask", "")],
}  # fmt: skip

EDITS = [Edit(target, *edit) for target, edits in _TABLE.items() for edit in [("correct",), *edits]]
