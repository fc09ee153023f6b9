"""The names that models usually give things, and what each is taken to mean.

Every convention is here. Each is a regular expression for a whole name in snake case, and none
is ever matched against a comment or a docstring. A convention only proposes: what the user
states and what a run shows both outrank it.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_COUNT = r"(n|num|nb|no|number)_?(of_)?"
_WIDTH = r"_?(d|dims?|dimensions?|size|sz|width|units|features)"
_SOURCE = r"(src|source|enc|encoder|inp|input)"
_TARGET = r"(tgt|trg|tar|targ|target|dec|decoder|out|output)"
_SIDE = r"enc|dec|encoder|decoder|src|source|tgt|trg|tar|target"
_ID = r"(_?tok(en)?)?(_?(id|idx|ix|index|value))?"

# A constructor's arguments.

SIZES = {
    "tgt_pad": rf"{_TARGET}_pad(ding)?{_ID}|pad(ding)?{_ID}_{_TARGET}",
    "pad": rf"(.*_)?pad(ding)?{_ID}(_{_SOURCE})?",
    "": r".*_(to|path|file|dir|name|type|fn|weight|coef|multiple)|(use|is|has|tie|share)_.*"
    r"|.*(layer_?drop|drop_?path).*|chunk_size_.*",
    "src_vocab": rf"({_COUNT})?({_SOURCE}|in)_?(vocab|voc|tokens|ntokens?).*|(src|source)_(size|v)"
    rf"|({_COUNT}|v_?)(src|source)|(v_?|vocab(_size)?_?){_SOURCE}"
    rf"|({_COUNT}|v_?){_SOURCE}_(vocab|embeddings|words)",
    "tgt_vocab": rf"({_COUNT})?{_TARGET}_?(vocab|voc|tokens|ntokens?).*|(tgt|trg)_(size|v)"
    rf"|({_COUNT}|v_?)(tgt|trg|target)|(v_?|vocab(_size)?_?){_TARGET}"
    rf"|({_COUNT}|v_?){_TARGET}_(vocab|embeddings|words)",
    "vocab": rf".*vocab.*|v|{_COUNT}(words?|embeddings|chars|characters|symbols|tokens?)"
    r"|(voc|alphabet|dict|dictionary|token)_size|words",
    "kv_heads": r".*(kv|key_value)_?(heads?|groups)(_num)?"
    r"|(n|num)_(heads?_kv|query_groups|local_heads)",
    "heads": rf"h|nh|(.*_)?n?heads|{_COUNT}(\w+_)?heads?(_att\w+)?|heads?_(n|num|number|count|cnt)",
    "d_k": rf"d_(kv|qk?|attn)|dim_(head|k|q|key)|dh|d_h|(attn_|attention_|per_)?head{_WIDTH}|k_dim"
    r"|(query_key|qk)_(size|dim)",
    "d_v": r"dim_(v|value)|v_dim",
    "d_ff": rf"((.*_)?(d?ffn?|ffwd|mlp|pf|fc|inner|inter|expand|intermediate|feed_?forward)"
    rf"(_hid(den)?|_inner)?(_layer)?({_WIDTH})?)|hidden_ff\w*|filter_size",
    "encoder_layers": rf".*enc(oder)?_?({_COUNT})?(layers?|blocks?|depth)(_num)?"
    rf"|({_COUNT}(layers?_)?|n_)enc(oder)?s?|ne",
    "decoder_layers": rf".*dec(oder)?_?({_COUNT})?(layers?|blocks?|depth)(_num)?"
    rf"|({_COUNT}(layers?_)?|n_)dec(oder)?s?|nd",
    "layers": rf"n|l|nx|{_COUNT}(\w+_)?(layer|block|stack)s?|(layer|block)s?_(n|num|number|count)"
    r"|blocks|transformer_(layers|blocks|depth)",
    "max_len": r"(.*_)?max(imum)?_?(\w+_)?(len|length|seq|pos|positions?|t|context|ctx"
    r"|tokens|steps)"
    r"(_encoding|_embeddings?|_size)?|maxlen|(n|num)_(positions?|pos|steps|context|seq)"
    r"|(context|ctx)(_len|_length|_size|_window)?|(\w+_)?seq(uence)?_?(len|length|size)"
    r"|(src|tgt|trg)_len|((src|tgt|trg)_)?time_?steps",
    "d_model": r"d|dims|size|width|(n_|num_)?features|d_(in|out|embed|embd|emb|embedding|word_vec)"
    rf"|emsize|n_state|(word_|token_)?(embed|embedding|embeddings|embd|emb|model|wordvec)({_WIDTH})"
    r"|emb|embed|(n|num|dim)_(model|emb|embed|embd|embedding)|n_dim|(key|query|value)_size"
    r"|ninp|ffn_num_(input|outputs)|normalized_shape|norm_shape",
    "hidden": rf"hidden|(d|n|num|dim)_?hid(den)?|(hid|hidden|h)(_layer)?{_WIDTH}",
    "input": rf"(input|inp|in|feat|feature){_WIDTH}|(d|n|dim|num)_(inputs?|feats?|mel\w*|vars)"
    r"|(enc|dec)_in",
    "output": rf"(output|out){_WIDTH}|(d|n|dim|num)_(outputs?|out)|c_out",
    "classes": rf"{_COUNT}(class(es)?|labels?|tags|categories)|(class|label)(es|s)?_(num|size)",
    "image_size": r"(image|img|im)_?(size|dim|res|resolution|shape)|(input_)?resolution",
    "patch_size": r"patch(_size|_res)?|p_size",
    "channels": rf"(in_?|input_|im_|img_|image_|{_COUNT})?(channels?|chans)|in_ch?|c_(dim|in)",
    "dropout": r"p|(.*_)?p?drop(out)?(_p|_prob|_probability|_rate|_ratio|_value)?|dropout_\w+",
}
"""Beyond config/spellings.py. The first match wins, and the empty name is for what is no size."""

VALUES: dict[str, object] = {
    r"device": "cpu",
    r"(.*_)?bias": True,
    r"(.*_)?eps(ilon)?": 1e-5,
    r"(.*_)?(theta|base)": 10_000.0,
    r".*(expansion|mult|multiplier|ratio)(_factor)?|(ff|ffn|mlp|widening)_factor": 4,
    rf"(.*_)?(bos|sos|start){_ID}": 1,
    rf"(.*_)?(eos|end){_ID}": 2,
    r"i|layer_(id|idx|index)": 0,
    r"(max_)?batch(_size)?": 32,
    r"(pred(iction)?|forecast|label)_(len|length|steps|horizon)|horizon": 6,
    r"(image|img|im)_(height|width|h|w)": 32,
    r"patch_(height|width|h|w)": 8,
    r"label_smoothing": 0.0,
    r"multiple_of": 8,
    r"(.*_)?(init_(std|range)|initializer_range)": 0.02,
    r"(hidden_)?act(ivation)?(_function|_type)?": "gelu",
    r"type_vocab_size|(n|num)_segments|seg(ment)?_size": 2,
    r"(time_)?reduction(_factor)?|stride": 1,
    r"(n|num)_experts?": 4,
    r"top_k|num_experts_per_tok(en)?": 2,
    r"(use|with)_(rope|rotary|pos\w*|\w*norm|residual)|batch_first|positional_encoding": True,
    r"(use_|is_)?(flash\w*|(kv_)?cache|\w*checkpoint\w*|debug|verbose|compile)|use_moe": False,
    r"(tie|share)_\w+|weight_tying": False,
    r"dtype|model_type|rope_scaling|pretrained\w*|(\w+_)?weights|state_dict": None,
}
"""For a required argument that is no size."""

STACK = rf"^(enc|dec|encoder|decoder|lm|gpt|text|transformer)_|_({_SIDE})$"  # on any size
POSITIONS = r"(use_|with_|apply_)?(rope|rotary|pos(ition(al)?)?_?(enc|emb))\w*|theta|pe"
TEXT = r".*_(type|method|mode|name|strategy|kind|style)|moe"
SHAPE = r"(.*_)?shape|chw"
WORD_VECTORS = r"(\w+_)?(emb|embed|embedding|word|glove)s?_(matrix|vectors)"
PART = (  # a module, which no option can spell
    r"(\w+_)?((en|de)coder|generator|backbone|(?<!d_)(?<!dim_)model|(?<!n_)(?<!num_)blocks?)"
    r"|(src|tgt|trg)_embed(der|ding)?"
)
FLAG = r"(is|use|has|with|add|apply|return|enable)_\w+|causal|mask(ed|ing)?"
BATCH_SIZE = r"batch_?size"
LIMIT = r".*(max|block_size|context|ctx|position).*"  # of a length, as against the only one
VOCABULARY = r"\w+(_to_|2)(idx|ix|ids?|index)|(\w+_)?((word|token|char)s?to(idx|id)|stoi|tokenizer)"
TOKENIZES = r"\w*tokeni[sz]e(_\w+)?"  # a module's method, from sentences to a batch of ids
TOKEN_TO_ID = r"(token|piece)_to_id|convert_tokens_to_ids"  # a tokenizer's method
CONFIG_ARGUMENT = r"(.*_)?(config|configs|c|cfg|conf|args|params|hparams|hp|opts?|settings)"
CONFIG_CLASS = r"(.*_)?(config|configuration|cfg|args|arguments|params|hyperparameters|settings)"
CONFIG_SECTION = (
    r"(language_?)?model|(model_)?(config|cfg|args|params)|arch|architecture|network|transformer"
    r"|encoder|decoder|attention|data(set)?|train(ing)?"
)
OTHER_CONFIG = r".*(train|optim|data|gen|sampl|tokeni[sz]er).*"
OF_THE_MACHINE = (  # a project's value for one of these is never taken
    r"(.*_)?(device|dtype|gpu|cuda|flash\w*|compile|cache|\w*checkpoint\w*|pretrained)(_.*)?"
)

# A project's files and folders.

CONFIG_FOLDER = r"(.*_)?(configs?|configurations?|confs?|cfgs?|hparams|options|settings)"
CODE_FOLDER = r"src|lib|models?|modules|nets?|networks|scripts?|train\w*|utils?|experiments?"
MAIN_FILE = r"(pre_?)?train|main|run|config|default|base"
TEST_FILE = r"(conf)?tests?(_.*)?|.*_test|.*sweep.*"

# The arguments of `forward`.

TARGET = (
    rf"(padded_|shifted_)?({_TARGET}|y|ys|mel|ans|answer|caption)s?(_\w+|[xX]|ids|in|inputs?|seq)?"
)
LABELS = r"targets?|(m?lm_|masked_lm_)?labels?|y"
MEMORY = (
    r"mem(ory)?|m|z|context|ctx|kv|x_?(kv|enc|a)|enc(oder|oded)?(_\w+)?|cross_\w+"
    r"|\w+_(enc|encoded|memory)|e_outputs?"
)
WANTS_LOGITS = r"(return|output|get)_logits"  # a switch, which we turn on
ATTENTION_INPUTS = {letter: rf"(x|(x|in|input)_)?{letter}.*" for letter in "qkv"}
IMAGE = r"(input_)?(img|image|picture|pixel_value)s?"
MASK = (
    r".*ma?sk(?!ed_(pos|id|tok|lm)).*|.*(valid_lens?|_lens?|lengths?)|lens|(.*_)?(pad|padding|keep)"
)
OTHER_MASK = (  # it hides no scores, as one that marks the tokens to be predicted
    r"(.*_)?(head|loss|mlm)_mask.*|max_.*"
    r"|(?!.*pad)(.*_)?mask(ed)?_(pos\w*|ind(ex|ices)|gate|vec\w*|emb\w*|tokens?(_id)?|ratio|prob\w*)"
)
PLAIN_MASK = (  # unlike a `prefix_mask`, it is never meant to lift the causal mask
    r"((tgt|trg|target|dec|decoder|input|seq|valid|x)_)?"
    r"((attention_|attn_|key_)?masks?|lengths|lens)"
)
TARGET_MASK = r".*(tgt|trg|target|dec|causal|look|subsequent|future|self|slf).*|(y|output)_.*"
SOURCE_MASK = r".*(src|source|mem|cross|enc).*|x_.*"
CROSS_MASK = r".*(mem|cross|dec_?enc|enc_?dec|src_tgt|tgt_src).*"
ONE_SIDES_MASK = r"(src|source|tgt|trg|target)_(key_)?(pad_|padding_)?mask"
EXTRAS = {
    "mode": r"(is_)?train(ing)?",
    "turns": r"(freqs?|pos)_(cis|complex)",
    "cosines": r"(freqs?_|rope_)?cos",
    "sines": r"(freqs?_|rope_)?sin",
    "zero": r"start_pos|offset|(past|cache)_(len|length|pos)",
    "positions": r"(?!.*mask_)(\w+_)?(pos|positions?|position_ids|pos_\w+)",
    "segments": r"seg(ment)?s?(_ids?|_info|_labels?)?|(token_)?type_ids|token_types",
}
HEADS = ("generator", "project", "projection", "projection_layer", "lm_head", "head", "fc_out")
"""The attribute that turns vectors into logits, where `forward` leaves that to its caller."""
HALVES = (("encode", "decode"), ("encoder", "decoder"))  # for a model with no `forward`
SETS_WEIGHTS = r"_?(init\w*_(weights?|param\w*)|reset_param\w*|from_pretrained|load\w*)"
SET_UP = r"(setup|set_up|prepare|allocate|build|init)\w*"

# The words in a class's name, and its settings.

BIDIRECTIONAL = (
    r"(.*_)?((al|ro|de|distil)?berta?(m?lm)?|mlm|masked_(lm|language)|bidirectional|diffusion)"
    r"(_.*)?"
)
EMBEDDING = r".*(embed(ding)?s?|embedder|pos\w*_enc\w*)"
ENCODER = r".*(encoder|tagger).*"
DECODER = r".*(gpt|llama|mistral|decoder|causal|autoregressive|language_model).*|(.*_)?lm(_.*)?"
CONTEXT = r"block_size|context_(len|length|size|window)|(n_)?ctx"
WINDOW = r"(\w+_)?(window(_size|_len|_length)?|block_width|(segment|bucket)_(size|len|length))"
CAUSAL_SWITCH = r".*causal.*|is_decoder"
MASK_SWITCH = r".*(causal|mask|decoder).*"
ROTARY = r".*(rope|rotary).*"


@cache
def snake_case(name: str) -> str:
    """Return `nHeads` as `n_heads`, and `TinyGPTModel` as `tiny_gpt_model`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W+", "_", name).lower()


def is_named(name: str, convention: str) -> bool:
    return re.fullmatch(convention, snake_case(name)) is not None


def meaning(name: str, conventions: Mapping[T, str]) -> T | None:
    """Return the key of the first convention that the name follows."""
    return next((key for key, rule in conventions.items() if is_named(name, rule)), None)
