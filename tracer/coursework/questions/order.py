"""A layer's sublayers, in order, with or without its residual sums and norms."""

from tracer.coursework.answers.phrases import meanings
from tracer.coursework.questions.base import WRONG, Verdict
from tracer.coursework.questions.paths import describe, find_node
from tracer.coursework.setting import Setting
from tracer.errors import InputError, quote
from tracer.tracing.tree import Node

SELF, MASKED, CROSS = "self-attention", "masked self-attention", "cross-attention"
FEED_FORWARD, NORM, ADD = "feed-forward", "norm", "add"
_HEADS = "(?:multi ?head(?:ed)? )?"
_ATTENTION = f" ?{_HEADS}(?:attention|attn|mha)"
_PARTS = {
    CROSS: f"{_HEADS}(?:cross|encoder decoder|enc dec|source)(?:{_ATTENTION})?",
    MASKED: f"(?:masked|causal) {_HEADS}(?:self(?:{_ATTENTION})?|attention|attn|mha)"
    f"|self{_ATTENTION} (?:masked|causal)(?! self| attention| multi)",
    SELF: f"{_HEADS}self(?:{_ATTENTION})?",
    "attention": _ATTENTION.removeprefix(" ?"),
    FEED_FORWARD: "feed ?forward|ffn?|mlp|moe|(?:mixture of )?experts",
    NORM: r"(?:layer ?|rms ?|post )?norm(?:ali[sz]ation)?\d?|ln\d?",
    ADD: r"residual\d?(?: (?:add|sum|connection))?|add|skip connection",
}
_FILLER = "first second third finally 1 2 3 4 5 6 7 8 9 input output network layer position wise"


class OrderQuestion:
    def __init__(self, setting: Setting, path: str) -> None:
        tree = setting.structure.trees.train
        layer = setting.structure.once(("node", path), lambda: find_node(tree, path))
        if layer.kind != "layer":
            example = f"{setting.config.stacks[0]}.layers.0"
            raise InputError(f"{quote(path)} is not a layer, as {example} is")
        self.prompt = f"What are the sublayers of {describe(path)}, in order?"
        self.parts = [_part(child) for child in layer.children]
        self.answer = ", ".join(part for part in self.parts if part not in (NORM, ADD))
        self.working = (", ".join(self.parts),)

    def mark(self, text: str) -> Verdict:
        written = self._read(text)
        # Sums and norms are judged only where they are given, and so is the word "masked".
        parts = [part for part in self.parts if part not in (NORM, ADD) or part in written]
        if MASKED not in written:
            parts = [SELF if part == MASKED else part for part in parts]
        # Courses call a layer's last sum or norm its output.
        ends = parts[-1] in (NORM, ADD) and text.strip(" .").lower().endswith("output")
        if written == parts or (ends and written == parts[:-1]):
            return Verdict(True, self.answer)
        mine, true = ([p for p in ps if p not in (NORM, ADD)] for ps in (written, parts))
        slips = (
            (mine == true, "norm_position",
             "The sublayers are right, and the sums or norms aren't: is it pre-LN or post-LN?"),
            (CROSS in true and CROSS not in mine, "cross_attention_left_out",
             "A sublayer is left out: how does this layer read the source?"),
            (CROSS in mine and CROSS not in true, "cross_attention_added",
             "Only a decoder that follows an encoder has cross-attention."),
            (MASKED in mine and MASKED not in true, "wrong_mask",
             "Only a decoder's self-attention is masked."),
            (sorted(mine) == sorted(true), "wrong_order",
             "These are the right sublayers in the wrong order."),
        )  # fmt: skip
        return next((Verdict(False, hint, kind) for fits, kind, hint in slips if fits), WRONG)

    def _read(self, text: str) -> list[str]:
        try:
            written = meanings(text, _PARTS, _FILLER)
        except InputError as error:
            raise InputError(f"{error}; name the sublayers, with commas between") from None
        if CROSS not in self.parts or CROSS in written:
            vague = SELF
        elif MASKED in written or SELF in written:  # as the paper's figure labels them
            vague = CROSS
        elif "attention" in written:
            raise InputError("attention is ambiguous here; say which kind each one is")
        return [vague if part == "attention" else part for part in written]


def _part(node: Node) -> str:
    if node.attends:
        return CROSS if node.attends.cross else MASKED if node.attends.causal else SELF
    return {"norm": NORM, "residual": ADD}.get(node.kind, FEED_FORWARD)
