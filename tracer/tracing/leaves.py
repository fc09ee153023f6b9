"""The layers that hold weights, and how to read the named sizes that they were built with."""

from typing import NamedTuple

from torch import Tensor, nn

from tracer.model.learned import ExpertLinear, Learned
from tracer.model.norms import EachHeadNorm
from tracer.tracing.miniature import Size

Shape = tuple[int, ...]


class Leaf(NamedTuple):
    weights: list[tuple[str, Tensor, Shape]]
    summed: Shape = ()  # what its matrix product sums over, if it has one
    norm: bool = False
    routed: bool = False
    tables: tuple[str, ...] = ()  # its weights with a row for each token or position


def describe_leaf(path: str, module: nn.Module) -> Leaf | None:
    """None for a module with no weights of its own."""
    if next(module.parameters(recurse=False), None) is None:
        return None
    name = path.rpartition(".")[2].removeprefix("w_")
    w, b = (f"{letter}_{name.upper() if len(name) == 1 else name}" for letter in "Wb")

    def weights(*named: tuple[str, Shape]) -> list[tuple[str, Tensor, Shape]]:
        found = zip(named, (module.weight, getattr(module, "bias", None)), strict=False)
        return [(name, p, shape) for (name, shape), p in found if isinstance(p, Tensor)]

    match module:
        case nn.Linear(in_features=rows, out_features=columns):
            over_words = isinstance(columns, Size) and str(columns.formula).endswith("vocab")
            found = weights((w, (rows, columns)), (b, (columns,)))
            return Leaf(found, summed=(rows,), tables=(w,) * over_words)
        case ExpertLinear(experts=experts, in_features=rows, out_features=columns):
            found = weights((w, (experts, rows, columns)), (b, (experts, columns)))
            return Leaf(found, summed=(rows,), routed=True)
        case nn.Conv1d(in_channels=rows, out_channels=columns, kernel_size=kernel):
            found = weights((w, (*kernel, rows, columns)), (b, (columns,)))
            return Leaf(found, summed=(*kernel, rows))
        case nn.Embedding(num_embeddings=rows, embedding_dim=columns):
            return Leaf(weights((w, (rows, columns))), tables=(w,))
        case nn.LayerNorm() | nn.RMSNorm() | EachHeadNorm():
            shape = tuple(module.normalized_shape)
            return Leaf(weights(("scale", shape), ("shift", shape)), norm=True)
        case Learned(shape=shape):
            return Leaf(weights((name, shape)))
    raise TypeError(f"{path}: add {type(module).__name__} to describe_leaf, to name its axes")
