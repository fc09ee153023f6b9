"""Find code besides `forward` that computes with a weight: another method, or a script's loss."""

import ast
import re

from torch import nn

from tracer.user_models.calling.conventions import is_named
from tracer.user_models.loading.excerpts import Place, calls_in, model_names, places
from tracer.user_models.loading.neighbours import scripts_for
from tracer.user_models.loading.statements import dotted
from tracer.user_models.loading.usage import namespace_of

_SETS_UP = r".*(init|reset|load|save|param|optim|tie|pretrained|freeze|repr|resize|crop).*"
_ONLY_LOOKS = re.compile(r"\b(init\.|print\(|log\w*\.\w+\(|data\b|grad\b|item\(|shape\b|numel\()")


def other_reader(model: nn.Module, owner: nn.Module, attribute: str) -> Place | None:
    """Return a statement that calls this attribute of one of a model's parts, or computes with it.

    One that only sets it up, counts it or prints it is no use of it.
    """
    own = namespace_of(type(owner)).get("__scope__")
    scripts = scripts_for(model, rf"\.{attribute}\b") if owner is model else ()
    for scope in dict.fromkeys(filter(None, (own, *scripts))):
        for place in places(scope):
            if hasattr(place.node, "body") or is_named(place.name.strip("_"), _SETS_UP):
                continue
            names = model_names(place, owner)
            if owner is model or names == {"self"}:
                paths = {
                    f"{prefix}{name}.{attribute}" for name in names for prefix in ("", "self.")
                }
                if _uses(place.node, paths, getattr(owner, attribute, None)):
                    return place
    return None


def _uses(statement: ast.stmt, paths: set[str], held: object) -> bool:
    if isinstance(held, nn.Module):  # it, or a method of its own such as a CRF's likelihood
        methods = set(dir(held)) - set(dir(nn.Module))
        called = {dotted(call.func) for call in calls_in(statement)}
        if called & {*paths, *(f"{path}.{method}" for path in paths for method in methods)}:
            return True
        paths = {f"{path}.weight" for path in paths}
    read = (n for n in ast.walk(statement) if isinstance(n, ast.Attribute))
    is_read = any(isinstance(n.ctx, ast.Load) and ast.unparse(n) in paths for n in read)
    is_computed = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
    return is_read and is_computed and not _ONLY_LOOKS.search(ast.unparse(statement))
