"""The loss, as the model computes it or as a script was seen to. These use its own weights."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from types import CodeType

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tracer.probes.script_loss import loss_in_a_script
from tracer.probes.verdicts import Bug, DoesNotApply, Unusual
from tracer.user_models.calling.arguments import parameters
from tracer.user_models.calling.blame import fails_on_any_input
from tracer.user_models.calling.call import Call, Inputs
from tracer.user_models.calling.construct import Built
from tracer.user_models.calling.conventions import LABELS, is_named
from tracer.user_models.calling.examples import StatedCall
from tracer.user_models.calling.results import Unreadable, floats
from tracer.user_models.failure import FAILURES, Crash
from tracer.user_models.loading.neighbours import project_text
from tracer.user_models.preserve import preserved
from tracer.user_models.watching.labels import IGNORED, Loss, offset_of
from tracer.user_models.watching.watcher import Watcher

_NEVER_FITS = re.compile(r"view size is not compatible|Expected target size \[\d+, \d+\], got")
_WINDOWS = re.compile(r"\[(\w+) *: *\1 *\+ *[\w.]*(block|seq|context)")
_PADS = re.compile(
    r"pad_sequence\(|enable_padding\(|padding=(True|.max_length|.longest)|padding_value="
    r"|\[[^][\n]*(pad|PAD).*\] ?\* |\] ?\* ?\(\w*max\w* - len\("
)


@dataclass(frozen=True)
class Scoring:
    """One loss, with the labels that it used as (batch, length)."""

    loss: Loss
    labels: Tensor
    tokens: Tensor  # what the labels were made from: the model's input, or labels that we gave
    is_given: bool = False  # then their caller may have shifted them already
    read: Tensor | None = None  # the model's input, if we gave it labels as well
    counts_all: bool | None = None  # of a loss in a script: it is told of no label to leave out

    @property
    def offset(self) -> int | None:
        return offset_of(self.labels, self.tokens)


class Training:
    """A model's loss, with its own weights."""

    def __init__(self, built: Built, call: Call, twin: Built | None) -> None:
        self.built, self.call, self.twin = built, call, twin
        self.observed = built.stated.observed
        # This is the script's own crash, or that of a pass with labels which no labels could avoid.
        self.crash = self.observed.loss_crash if self.observed else None
        self.pad = call.target_pad if call.two_stacks and call.target_pad is not None else call.pad

    @property
    def is_fresh(self) -> bool:
        """Whether another seed gives other weights, so that these came from no checkpoint."""
        twins = self.twin.module.parameters() if self.twin else ()
        pairs = [*zip(self.built.module.parameters(), twins, strict=False)]
        pairs = [(own, twin) for own, twin in pairs if not is_lazy(twin)]
        is_unset = any(twin.isnan().any() for _, twin in pairs)  # so its loss is a matter of chance
        return not is_unset and any(not torch.equal(own, twin) for own, twin in pairs)

    @property
    def scoring(self) -> Scoring:
        call = self.call
        if not call.vocabs[call.last] or not (call.causal or call.two_stacks):
            raise DoesNotApply("it doesn't predict the next token")
        if self._found is None:
            raise DoesNotApply("saw no loss with a label for each position")
        return self._found

    @cached_property
    def _found(self) -> Scoring | None:
        """The loss that the script was seen to use, or else the model's own, or a script's."""
        if self.observed:
            return self._seen()
        return self.own(self.call.sample()) or self._in_a_script()

    def _in_a_script(self) -> Scoring | None:
        if not (found := loss_in_a_script(self.call)):
            return None
        scoring = self._laid_out(found.loss, found.inputs, found.inputs.of(self.call.last))
        return scoring and replace(scoring, counts_all=found.counts_all)

    def _seen(self) -> Scoring | None:
        values = StatedCall(self.built).values
        tokens = next((values.get(n) for n, r in self.call.roles.items() if r == self.call.last), 0)
        if not (self.observed and self.observed.loss and isinstance(tokens, Tensor)):
            return None
        tokens = torch.atleast_2d(tokens.T if self.call.sequence_first else tokens).cpu()  # type: ignore[no-untyped-call]
        return self._laid_out(self.observed.loss, Inputs(tokens, tokens), tokens)

    def own(self, inputs: Inputs, padded: int = 0) -> Scoring | None:
        """Return the loss that the model gives, with `padded` labels at the end of each row."""
        call = self.call
        names = [n for n in parameters(call.module.forward) if is_named(n, LABELS)]
        names = [name for name in names if call.roles.get(name, "labels") == "labels"]
        tokens, labels = inputs.of(call.last).clone(), call.sample(seed=2).of(call.last)
        if padded and self.pad is not None:
            tokens[:, -padded:] = labels[:, -padded:] = self.pad
        inputs = replace(inputs, **{call.last: tokens})
        asks = {name: True for name in parameters(call.module.forward) if name == "return_loss"}
        if loss := self._loss(inputs, {**dict.fromkeys(names), **asks}):
            return self._laid_out(loss, inputs, tokens)
        given = labels.T.contiguous() if call.sequence_first else labels.clone()
        given = given[0] if call.unbatched else given
        if names and (loss := self._loss(inputs, {names[0]: given, **asks})):
            scoring = self._laid_out(loss, inputs, labels)
            return scoring and replace(scoring, is_given=True, read=tokens.cpu())
        return None

    def _loss(self, inputs: Inputs, labels: dict[str, object]) -> Loss | None:
        watcher = Watcher(is_inside=True)
        with preserved(self.call.module):
            self.call.module.train()
            try:
                with watcher.listening():
                    result = self.call.invoke_with(inputs, labels)
            except FAILURES as error:
                is_given = any(isinstance(value, Tensor) for value in labels.values())
                if is_given and (fails_on_any_input(error) or _NEVER_FITS.search(str(error))):
                    self.crash = Crash("a forward pass with labels", error)
                return None
            kept = [v for v in vars(self.call.module).values() if isinstance(v, Tensor)]
            loss = next((t for t in floats([result, kept]) if t.ndim == 0 and t.grad_fn), None)
            return None if loss is None else watcher.read(loss, result, None)

    def _laid_out(self, loss: Loss, inputs: Inputs, tokens: Tensor) -> Scoring | None:
        try:
            labels = self.call.read(loss.labels[..., None].double(), inputs)
        except Unreadable:
            return None
        return Scoring(loss, labels[..., 0].long(), tokens.cpu()) if labels.ndim == 3 else None

    def logits(self, inputs: Inputs) -> Tensor:
        with preserved(self.call.module):  # with gradients on, torch's layers keep their usual path
            self.call.module.eval()
            return self.call(inputs).detach()

    def delay(self) -> int:
        """Return 1 if the model shifts its input right itself, so that no position sees its own."""
        inputs, side = self.call.sample(), self.call.last
        tokens = inputs.of(side).clone()
        tokens[:, 2] = tokens[:, 1]
        before, after = self.logits(inputs), self.logits(replace(inputs, **{side: tokens}))
        return int(before.ndim == 3 and torch.equal(before[:, :3], after[:, :3]))


def label_shift(training: Training) -> str:
    scoring = training.scoring
    if scoring.offset is None and _is_out_of_order(scoring):
        cure = "Flatten the logits and the labels in the same order: `logits.flatten(0, 1)`."
        seen = "the labels are scored against the logits of other positions and examples"
        raise Bug(seen, scoring.loss.location, cure=cure)
    if scoring.read is not None and scoring.offset is None:
        scoring = Scoring(scoring.loss, scoring.labels, scoring.read)  # it may ignore its labels
    if (offset := scoring.offset) is None:
        raise DoesNotApply("its labels are not its own tokens, moved along")
    if scoring.is_given and offset in (0, 1):
        if offset:
            return "it shifts the labels that it is given, so give them unshifted"
        return "it takes its labels as they are, so give them already shifted"
    if offset != 1 and not scoring.is_given:
        offset += training.delay()
    if offset == 1:
        return "each position is scored against the next token"
    at = scoring.loss.location
    if offset < 1:
        token = "its own token" if offset == 0 else "an earlier token"
        cure = "Score `logits[:, :-1]` against `tokens[:, 1:]`."
        raise Bug(f"each position is scored against {token}, which it can see", at, cure=cure)
    raise Bug(f"each position is scored against the token {offset} places after it", at)


def _is_out_of_order(scoring: Scoring) -> bool:
    """Return whether the right labels are all there, but are paired with the wrong positions."""
    labels, tokens = scoring.labels, scoring.tokens
    if scoring.read is not None:
        return torch.equal(labels.flatten().sort().values, tokens.flatten().sort().values)
    # One of the logits and the labels may have been flattened with its positions first.
    batch, length = labels.shape
    layouts = labels.reshape(length, batch).T, labels.T.reshape(batch, length)
    return any(offset_of(layout, tokens) is not None for layout in layouts)


def padding_in_loss(training: Training) -> str:
    scoring, pad = training.scoring, training.pad
    if training.observed:
        return _padding_seen(scoring, pad)
    if scoring.counts_all is not None or (pad is None and scoring.is_given):
        return _padding_in_the_project(training, scoring)
    padded = None if pad is None else training.own(training.call.sample(), padded=3)
    if padded is None or pad is None:
        raise DoesNotApply("it has no padding id")
    if not (padded.labels == pad).any():
        return "padded positions are left out of the loss"
    seen = f"labels that hold the padding id {pad} count toward the loss"
    takes_labels = padded.is_given or training.call.roles.get("labels") == training.call.last
    if takes_labels and _names_an_ignored_label(training):
        raise DoesNotApply("its caller marks the labels that are to be left out")
    if not padded.is_given:
        raise Bug(seen, padded.loss.location)
    raise Unusual(f"{seen}, unless the caller changes them to -100", padded.loss.location)


def _padding_in_the_project(training: Training, scoring: Scoring) -> str:
    """Warn if the project pads its batches, and neither marks those labels nor ignores them."""
    text = project_text(training.call.module)
    has_a_token = training.call.two_stacks and re.search(r"(?i)['\"][<\[]pad[>\]]", text)
    if not (has_a_token or _PADS.search(text)):
        raise DoesNotApply("nothing shows that its batches are padded")
    if not training.call.two_stacks and _WINDOWS.search(text):  # it may pad for a classifier
        raise DoesNotApply("its text is cut into windows of one length, which need no padding")
    is_own = scoring.counts_all is None
    counts_all = (
        not re.search("ignore_index|reduction=.none", text) if is_own else scoring.counts_all
    )
    if "-100" in text or not counts_all:
        raise DoesNotApply("it may leave labels out, and we can't tell which")
    seen = "the batches are padded, and this loss is told of no label to leave out"
    raise Unusual(seen, scoring.loss.location)


def _names_an_ignored_label(training: Training) -> bool:
    """Whether the model's class states another label to ignore, or follows transformers' -100."""
    kinds = type(training.call.module).__mro__[:-2]
    codes = [getattr(f, "__code__", None) for kind in kinds for f in vars(kind).values()]
    constants = str([code.co_consts for code in codes if isinstance(code, CodeType)])
    is_transformers = any(kind.__module__.startswith("transformers") for kind in kinds)
    return is_transformers or "ignore_index" in constants or "-100" in constants


def _padding_seen(scoring: Scoring, pad: int | None) -> str:
    """Raise if the loss counts padding: a run of one id that ends rows of different lengths."""
    tokens = scoring.tokens[:, : scoring.labels.shape[1]]
    filler = int(tokens[:, -1].mode().values)
    filler = pad if pad is not None and (tokens[:, -1] == pad).any() else filler
    runs = (tokens == filler).flip(1).cumprod(1).flip(1).bool()
    lengths = runs.sum(1)
    is_sure = filler == pad
    if lengths.max() < 2 or not (is_sure or len(set(lengths[lengths > 2].tolist())) > 1):
        raise DoesNotApply("the first batch has no padding")
    if not (counted := int((runs & (scoring.labels == filler))[lengths > 1].sum())):
        return "padded positions are left out of the loss"
    total = int((scoring.labels != IGNORED).sum())
    seen = f"{counted:,} of the {total:,} labels that count are the padding id {filler}"
    raise Bug(seen, scoring.loss.location)


def loss_input(training: Training) -> str:
    if training.crash:
        raise training.crash
    observed = training.observed and training.observed.loss
    loss = observed or training.scoring.loss
    if loss.wrong_input:
        raise Bug(loss.wrong_input, loss.location)
    return "the loss is computed from logits"


def initial_loss(training: Training) -> str:
    call, observed = training.call, training.observed and training.observed.loss
    vocab = call.vocabs[call.last]
    if not vocab:
        raise DoesNotApply("it predicts no tokens")
    if observed:
        first, vocab = observed.cross_entropy, observed.classes
    elif training.is_fresh:
        logits = training.logits(call.sample()).float()
        logits = logits[logits.isfinite().all(-1)]
        if logits.shape[-1] != vocab or not len(logits):
            raise DoesNotApply("it predicts no tokens")
        first = float((logits.logsumexp(-1) - logits.mean(-1)).mean())
    else:
        raise DoesNotApply("its weights may have been trained")
    uniform = math.log(vocab)
    seen = f"the first loss is {first:.3g}, and a uniform guess gives ln {vocab:,} = {uniform:.3g}"
    if first > 2 * uniform + 1:
        raise Unusual(seen, observed.location if observed else None)
    return seen
