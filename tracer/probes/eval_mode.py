"""The probe of dropout that stays on: after `eval()`, or in a script that never calls it."""

import ast
import re

from tracer.probes.run import gap
from tracer.probes.subject import Subject
from tracer.probes.verdicts import Bug, DoesNotApply, Unusual
from tracer.user_models.loading.excerpts import (
    Place,
    calls_in,
    calls_the_model,
    model_names,
    places,
)
from tracer.user_models.loading.neighbours import scripts_for
from tracer.user_models.loading.related import own_text
from tracer.user_models.loading.statements import dotted

_NO_GRADIENTS = r"no_grad|inference_mode"
_SETS_THE_MODE = re.compile(r"\.(eval|freeze)\(|\.train\([^)]|\.training\b|Lightning")
_INFERS = re.compile(r"(?!test_).*(eval|valid|estimat|generat|translat|infer|predict|sampl|decod)")


def dropout_in_eval(subject: Subject) -> str:
    one, other = (
        subject.logits(subject.inputs, training=False, faithful=True, seed=s) for s in (0, 1)
    )
    if moved := gap(one, other):
        ops = subject.record(subject.inputs, training=False, faithful=True).graph.ops
        names = {op.name for op in ops}
        if "randn" in names and not (
            names & {"rand", "rand_like", "bernoulli"} or any(op.drops for op in ops)
        ):
            raise DoesNotApply("it draws random numbers for another purpose than dropout")
        seen = f"after `eval()`, two runs on the same input differ by {moved:.2g}"
        raise Bug(seen, next((op for op in ops if op.drops), None))
    _check_eval_is_called(subject)
    return "in eval mode, the same input gives the same output"


def _check_eval_is_called(subject: Subject) -> None:
    """Raise if a file trains the model and evaluates it too, and nowhere calls `eval()`."""
    if not (subject.is_whole and any(op.drops for op in subject.base.graph.ops)):
        return
    for scope in scripts_for(subject.module, _NO_GRADIENTS):
        text = own_text(scope)
        if ".backward(" not in text or _SETS_THE_MODE.search(text):
            continue
        for place in filter(_infers, places(scope)):
            names = model_names(place, subject.module)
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
