"""Whether a model with one stack is meant to be causal.

Behaviour can't tell: a GPT that has lost its mask is a BERT. So this reads the author's words.
"""

import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType

from tracer.tracing.foreign.construct import Built
from tracer.tracing.foreign.failure import is_users
from tracer.tracing.foreign.preserve import submodules
from tracer.tracing.foreign.sizes import settings

_BIDIRECTIONAL = re.compile(
    r"bert\b|\bbert|\bmlm|masked (lm|language|token)|bidirectional|mask (token|id)|encoder only"
)
_ENCODER = re.compile(r"encoder|tagger")
_DECODER = re.compile(r"gpt|llama|mistral|decoder|causal|autoregressive|language model|\blm\b")
_TRIANGLE = re.compile(r"\btri[lu]\b|subsequent|look ahead")
_GENERATES = re.compile(r"\b(generate|sample|future|next token|block size|char|rope|rotary)\b")


def meant_to_be_causal(built: Built, predicts_tokens: bool) -> bool | None:
    """None where nothing tells. `predicts_tokens`: its output is as wide as its vocabulary."""
    module = built.module
    if isinstance(stated := getattr(module, "causal", None), bool):
        return stated
    if "encoder_layers" in built.sizes and "decoder_layers" in built.sizes:
        return built.sizes["decoder_layers"] > 0
    name = _spaced(f"{built.name} {type(module).__name__}")
    if _BIDIRECTIONAL.search(name) and "causal" not in name:
        return False
    if _DECODER.search(name) or ("masked" in name and not predicts_tokens):
        return True
    words = _spaced(" ".join(_words(built)))
    if predicts_tokens:
        if _BIDIRECTIONAL.search(words) or "masked" in name:
            return False
        # Language models are often built from torch's encoder layers, and named after them.
        rules = [_TRIANGLE] if _ENCODER.search(name) else [_TRIANGLE, _DECODER, _GENERATES]
        if any(rule.search(f"{name} {words}") for rule in rules):
            return True
    if _ENCODER.search(name):
        return False
    switches = [
        value
        for part in submodules(module).values()
        for key, value in settings(part).items()
        if isinstance(value, bool) and re.search("causal|mask|decoder", key)
    ]
    if switches:
        return any(switches) or None
    arguments = inspect.signature(module.forward).parameters
    is_optional = any("causal" in argument for argument in arguments)
    return True if _TRIANGLE.search(words) and not is_optional else None


def _spaced(text: str) -> str:
    """CamelCase and snake_case as lower-case words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", text).lower()


def _words(built: Built) -> Iterator[str]:
    """The names and docstrings in the user's own classes, and those that head the file."""
    parts = submodules(built.module).values()
    kinds = {kind for part in parts for kind in type(part).__mro__ if is_users(kind.__module__)}
    if type(built.module) in kinds and (home := sys.modules.get(type(built.module).__module__)):
        lines = linecache.getlines(getattr(home, "__file__", None) or "")
        yield from (home.__doc__ or "", *takewhile(lambda line: line.startswith("#"), lines))
    for kind in kinds:
        yield from (kind.__name__, kind.__doc__ or "", *vars(kind))
        for method in vars(kind).values():
            if inspect.isfunction(method):
                yield from _code_words(inspect.unwrap(method).__code__)


def _code_words(code: CodeType) -> Iterator[str]:
    # A tutorial's language model calls its output layer `decoder`, and so does a masked one.
    yield from (name for name in code.co_names + code.co_varnames if name != "decoder")
    for constant in code.co_consts:
        if isinstance(constant, str | tuple):  # a tuple holds the keywords of a call
            yield str(constant)
