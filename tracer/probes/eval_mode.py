"""The probe of dropout that stays on: after `eval()`, or in a script that never calls it."""

import ast
import re

from tracer.probes.run import Run, gap, side_of
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply, Unusual
from tracer.user_models.calling.kept_state import starts_afresh
from tracer.user_models.graph.graph import Op
from tracer.user_models.loading.excerpts import (
    Place,
    calls_in,
    calls_the_model,
    model_names,
    places,
)
from tracer.user_models.loading.neighbours import scripts_for
from tracer.user_models.loading.statements import dotted

_NO_GRADIENTS = r"no_grad|inference_mode"
_SETS_THE_MODE = re.compile(r"\.(eval|freeze)\(|\.train\([^)]|\.training\b|Lightning")
_INFERS = re.compile(r"(?!test_).*(eval|valid|estimat|generat|translat|infer|predict|sampl|decod)")


def dropout_in_eval(subject: Subject) -> str:
    one, other = (
        subject.logits(subject.inputs, training=False, faithful=True, seed=s) for s in (0, 1)
    )
    if moved := gap(one, other):
        run = subject.record(subject.inputs, training=False, faithful=True)
        ops = run.graph.ops
        names = {op.name for op in ops}
        if "randn" in names and not (
            names & {"rand", "rand_like", "bernoulli"} or any(op.drops for op in ops)
        ):
            raise DoesNotApply("it draws random numbers for another purpose than dropout")
        seen = f"after `eval()`, two runs on the same input differ by {moved:.2g}"
        drops = [op for op in ops if op.drops]
        if drops and _are_in_a_prenet(subject, drops, run):
            cure = (
                "A speech decoder's prenet may keep it on. If not, pass `training=self.training`."
            )
            raise Unusual(seen, drops[0], cure)
        raise Bug(seen, next(iter(drops), None))
    if starts_afresh(subject.call):
        seen = "after `eval()`, each call reads what the last one stored, so we undid each of ours"
        raise Unusual(seen, cure="Clear it between sequences, or store it only when asked to.")
    _check_eval_is_called(subject)
    return "in eval mode, the same input gives the same output"


def _are_in_a_prenet(subject: Subject, drops: list[Op], run: Run) -> bool:
    """Return whether these dropouts stand between a decoder's frames and its first attention."""
    side = subject.call.last
    cores = [head.core.index for head in run.structure.attentions if side_of(head.core) == side]
    reads_frames = subject.call.causal and not subject.call.vocabs[side]
    is_early = (op.sides == {side} and op.index < min(cores, default=0) for op in drops)
    follow_layers = all(op.origin.is_projection for op in drops)
    return bool(reads_frames) and all(is_early) and follow_layers


def _check_eval_is_called(subject: Subject) -> None:
    """Raise if a file trains the model and evaluates it too, and nowhere calls `eval()`."""
    if not (subject.is_whole and any(op.drops for op in subject.base.graph.ops)):
        return
    for scope in scripts_for(subject.module, _NO_GRADIENTS):
        text = "\n".join(ast.unparse(statement.node) for statement in scope.statements)
        if ".backward(" not in text or _SETS_THE_MODE.search(text):
            continue
        if "def forward(" in text and not re.search(rf"\b{type(subject.module).__name__}\b", text):
            continue  # it trains a model of its own
        for place in filter(_infers, places(scope)):
            names = model_names(place, subject.module)
            if place.owner and place.owner.bases and names != {"self"}:
                continue  # a trainer's base class may set the mode
            if any(calls_the_model(call, names) for call in calls_in(place.node)):
                seen = f"`{place.name}` runs with dropout on, since its file never calls `eval()`"
                cure = "Call `model.eval()` before it, and `model.train()` after it."
                raise Unusual(seen, place.location, cure)


def _infers(place: Place) -> bool:
    """Whether a statement runs with no gradients, in a function that is named for inference."""
    node = place.node
    guards = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
    guards += node.decorator_list if isinstance(node, ast.FunctionDef) else []
    has_none = any(re.search(_NO_GRADIENTS, dotted(guard)) for guard in guards)
    return has_none and bool(_INFERS.match(place.name))
