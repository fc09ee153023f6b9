"""Build the tree of one run, under the author's own paths and with every layer on its own."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace
from torch import nn

from tracer.tracing.tensors import Component, Matmul, Value
from tracer.tracing.terms import Formula
from tracer.tracing.tree import KINDS, Kind, Node
from tracer.user_models.graph.attention import RecordedAttention
from tracer.user_models.graph.components import Components
from tracer.user_models.graph.experts import Mixture
from tracer.user_models.graph.graph import ModuleCall, Op, by_index
from tracer.user_models.graph.operations import NORMS, Shape
from tracer.user_models.graph.structure import Structure
from tracer.user_models.tree.attention_rows import AttentionRows, attends, matmul_of, stacks
from tracer.user_models.tree.parts import ModuleRow, PartTree, RowNames
from tracer.user_models.tree.weight_owners import WeightOwners
from tracer.user_models.tree.widths import Widths


class Assembler:
    """Makes one run's tree. `skipped` maps each layer that didn't run to an equal one that did."""

    def __init__(
        self,
        structure: Structure,
        lengths: Mapping[str, int],
        source_stack: str,
        skipped: Mapping[nn.Module, nn.Module],
    ) -> None:
        self.components = Components(structure)
        self.parts = parts = PartTree(self.components)
        self.widths = widths = Widths(parts, lengths)
        self.weights = WeightOwners(parts, widths)
        self.stacks, self.skipped = stacks(structure, source_stack), skipped
        self.component = {op: self._component(op) for op in parts.notable}
        heads = structure.attentions
        self.opened = {head.scores or head.core: head for head in heads}
        self.closed = {head.context: head for head in heads}
        self.by_heads = {  # for a module that is handed Q, K and V already split
            op: own
            for head, shapes in widths.shapes.items()
            for op, own in zip((*head.operands, head.context), shapes.values(), strict=False)
            if len(op.shape) > 3 and own.shape == op.shape
        }
        self.routers = {op for mixture in structure.mixtures for op in mixture.routers}
        crashed = structure.graph.crashed_in
        self.crashed = None if crashed is structure.graph.root else crashed
        self.paths: dict[Op, str] = {}  # the row that gives each maker's result
        self.nodes: dict[nn.Module, Node] = {}
        self.repeats: dict[str, str] = {}  # each skipped layer's path, and its twin's
        self.rows: dict[RecordedAttention, AttentionRows] = {}
        self.mixtures = {mixture.call: mixture for mixture in structure.mixtures}
        self.tokens: dict[Op, int] = {}  # for the first expert's operation, all experts' tokens

    def tree(self) -> Node:
        root = self.parts.root
        return replace(self.module(root, inside=False), outputs=self.read(root.call.outputs))

    def _component(self, op: Op) -> Component | None:
        if op.is_residual:
            return None
        if op in self.parts.tables:  # a norm of a table makes a table, but its gain is a norm's
            return "norms" if op.name in NORMS else "embeddings"
        return self.components.of(op)

    def value(self, op: Op) -> Value:
        """Return a tensor with hints for axes: `axes.py` keeps those that other runs confirm."""
        return self.by_heads.get(op) or _value(op.shape, self.widths.name(op))

    def read(self, given: Sequence[Op]) -> tuple[Value, ...]:
        """Return each tensor with the row that it last went through."""
        return tuple(replace(self.value(op), source=self.source(op)) for op in given)

    def source(self, op: Op) -> str:
        maker = self.parts.makers.get(op)
        return self.paths.get(maker, "") if maker else ""

    def module(self, part: ModuleRow, inside: bool) -> Node:
        """Return a part's node. `inside` a sublayer it is a detail that the short view drops."""
        call, makers = part.call, self.parts.makers
        is_table = any(op.is_float and not op.is_data for op in call.outputs)
        inputs = self.read([op for op in call.inputs if not (is_table and op in makers)])
        if call.module in self.skipped and not call.items:
            twin = self.nodes[self.skipped[call.module]]
            node = replace(twin.moved(twin.path, part.path), inputs=inputs)
            self.repeats[part.path] = twin.path
            self.weights.mark_used(call.module, part.path)
        else:
            node = self.nodes[call.module] = self._ran(part, inputs, inside)
        for maker in filter(None, map(makers.get, call.outputs if part.path else ())):
            if call in maker.calls or maker not in self.paths or call.module in self.skipped:
                self.paths[maker] = part.path
        return node

    def _ran(self, part: ModuleRow, inputs: tuple[Value, ...], inside: bool) -> Node:
        call, items = part.call, self._gathered(part.items)
        node = Node(part.path, "module", inputs, tuple(map(self.value, call.outputs)))
        ops = [item for item in items if isinstance(item, Op)]
        if part.path and len(ops) == len(items) and self._is_one_row(ops):
            used = (self.weights.used(op, self.component[op], part, part.path) for op in ops)
            node = replace(node, weights=sum(used, ()), matmuls=sum(map(self.matmuls, ops), ()))
            node = replace(node, role="" if self.routers.isdisjoint(ops) else "router")
            self.paths |= dict.fromkeys(ops, part.path)
        else:
            node = replace(node, children=tuple(self.children(part, items, inside)))
        if head := next((self.opened[op] for op in ops if op in self.opened), None):
            own, mask = attends(head, *self.stacks[head])
            node = replace(node, attends=own, mask=mask)
        if part.path and self.crashed and not call.outputs and _holds(call, self.crashed):
            note = "it crashed in here" if call is self.crashed else ""
            node = replace(node, weights=node.weights + self.weights.unused(part.path), note=note)
        kind = self._kind(part, node, inside)
        return replace(node, kind=kind, role=node.role or (kind if kind in _ROLES else ""))

    def _kind(self, part: ModuleRow, node: Node, inside: bool) -> Kind:
        if not part.path:
            return "model"
        if own := self.components.modules.get(part.call):
            return _SUBLAYERS.get(own, "feed_forward")
        found = {self.component[op] for op in part.ops()}
        if not node.children:
            only = found.pop() if len(found) == 1 else None
            return "value" if inside and node.outputs else KINDS.get(only, "module")
        is_layer = "feed_forward" in found and not found.isdisjoint(_SUBLAYERS)
        if part.call.path[-1:].isdigit() and self.components.structure.mixers:
            is_layer = not found.isdisjoint((*_SUBLAYERS, "feed_forward"))  # one may be all it has
        return "layer" if is_layer and all(n.kind != "layer" for n in node.walk()) else "module"

    def _gathered(self, items: list[ModuleRow | Op]) -> list[ModuleRow | Op]:
        """Return the items with one operation for all the experts, on all the routed tokens.

        Each token counts top_k times, though the code may run every expert, or drop tokens.
        """
        firsts: dict[object, Op] = {}
        kept: list[ModuleRow | Op] = []
        for item in items:
            if isinstance(item, Op) and (mixture := self._mixture(item)):
                first = self.parts.makers[item] = firsts.setdefault(self.weights.of(item), item)
                self.tokens[first] = mixture.tokens * mixture.top_k
                if first is not item:
                    continue
            kept.append(item)
        return kept

    def _mixture(self, op: Op) -> Mixture | None:
        """Return the mixture whose experts an operation belongs to."""
        if not self.components.is_routed(op):
            return None
        calls = (call for call in reversed(op.calls) if call in self.mixtures)
        return next(map(self.mixtures.get, calls), None)

    def _stands_alone(self, op: Op) -> bool:
        is_table = op in self.parts.tables and op.name != "add"
        return bool(op.product) or op in self.opened or op.is_residual or is_table

    def _is_one_row(self, ops: list[Op]) -> bool:
        """Return whether these make a linear layer, an embedding, a norm or the like."""
        rows = [op for op in ops if self._stands_alone(op)]
        return len(rows) < 2 and not any(op.is_residual or op in self.opened for op in rows)

    def _belongs_to(self, op: Op, before: Op) -> bool:
        """Return whether an operation is the bias of a product, or the gain of a norm."""
        is_addition = not self._stands_alone(op) and op not in self.parts.norms
        is_same = (self.component[op], op.shape) == (self.component[before], before.shape)
        return is_addition and is_same and self.component[op] != "embeddings"

    def children(self, part: ModuleRow, items: list[ModuleRow | Op], inside: bool) -> list[Node]:
        component = self.components.modules.get(part.call)
        inside, names = inside or component is not None, RowNames(part, items)
        nodes: list[Node] = []
        for before, item in zip([None, *items], items, strict=False):
            nodes += self.hidden(item, names) if component == "feed_forward" else ()
            if isinstance(item, ModuleRow):
                nodes.append(self.module(item, inside))
            elif isinstance(before, Op) and self._belongs_to(item, before):
                more = self.weights.used(item, self.component[item], part, nodes[-1].path)
                nodes[-1] = replace(nodes[-1], weights=nodes[-1].weights + more)
            elif item in self.opened or item in self.closed:
                nodes += self.attention_rows(item, names)
                more = self.weights.used(item, "attention", part, nodes[-1].path)
                nodes[-1] = replace(nodes[-1], weights=more)
            else:
                nodes.append(self.row(item, part, names, inside))
            if isinstance(item, Op):
                self.paths[item] = nodes[-1].path
            if isinstance(before, Op) and before.is_residual and self._is_post_norm(before, item):
                nodes[-1] = replace(nodes[-1], sublayer=names.taken["residual"])
        return nodes

    def _is_post_norm(self, total: Op, item: ModuleRow | Op) -> bool:
        """Return whether an item is a norm, and the only reader of a residual sum."""
        ops = item.items if isinstance(item, ModuleRow) else [item]
        norm = next((self.parts.norms[op] for op in ops if op in self.parts.norms), None)
        return norm is not None and set(total.users) <= set(norm.ops)

    def row(self, op: Op, part: ModuleRow, names: RowNames, inside: bool) -> Node:
        role, component = self._role(op), self.component[op]
        path = names.path(f"experts_{role}" if self.components.is_routed(op) else role)
        kind = "value" if inside else KINDS.get(component, "module")
        if op in self.parts.tables:
            read = op.operands if op.name == "add" else [o for o in op.operands if not o.weights]
        else:
            read = op.inputs or op.factors
        inputs, output = self.read(read), self.value(op)
        if op in self.tokens:
            inputs, output = (self._routed(op, op.inputs[0]),), self._routed(op, op)
        weights = self.weights.used(op, component, part, path)
        node = Node(path, kind, inputs, (output,), weights, self.matmuls(op))
        if op.is_residual:
            node = replace(node, kind="residual", sublayer=names.taken["residual"])
        return replace(node, role="router" if op in self.routers else role)

    def _role(self, op: Op) -> str:
        if op in self.parts.tables and not op.product:
            return "sum" if op.name == "add" else "embedding"
        if op.is_residual or op in self.parts.norms:
            return "residual" if op.is_residual else "norm"
        return self.components.roles.get(op, op.name)

    def _routed(self, first: Op, op: Op) -> Value:
        return _value((self.tokens[first], op.shape[-1]), self.widths.name(op))

    def hidden(self, item: ModuleRow | Op, names: RowNames) -> Iterator[Node]:
        """Yield the wide tensor inside a feed-forward, which has no module of its own."""
        if isinstance(item, ModuleRow) and item.call in self.components.modules:
            return
        for down in item.items if isinstance(item, ModuleRow) else [item]:
            if isinstance(down, Op) and self.components.roles.get(down) == "down":
                wide = down.inputs[0]
                ends = (max(wide.products, key=by_index).inputs[0], wide)
                given, made = (
                    self._routed(down, end) if down in self.tokens else self.value(end)
                    for end in ends
                )
                yield Node(names.path("hidden"), "value", (given,), (made,), role="hidden")

    def matmuls(self, op: Op) -> tuple[Matmul, ...]:
        if not op.product or (op.product.summed == (1,) and not (op.is_data or op.weights)):
            return ()  # an outer product that makes a mask, or a table of angles, is not counted
        output, sizes = self.value(op), op.product.summed
        if op in self.tokens:
            output = self._routed(op, op)
            sizes = (self.weights.of_one_expert(op) // op.shape[-1],)
        read = self.value((op.inputs or op.factors)[0])
        matmul = matmul_of(output, read, sizes, sum(factor.learns for factor in op.factors))
        weighted = not all(factor.is_data for factor in op.factors)
        return (replace(matmul, component=self.component[op] or "other", weighted=weighted),)

    def attention_rows(self, op: Op, names: RowNames) -> Iterator[Node]:
        """Yield the rows up to the scores, or those after them, or for fused attention both."""
        if head := self.opened.get(op):
            rows = self.rows[head] = AttentionRows(head, self.widths.shapes[head])
            for role, operand in zip("qkv", head.operands, strict=True):
                made, source = map(self.value, operand.products[:1]), self.source(operand)
                yield rows.row(names, role, *(replace(value, source=source) for value in made))
            yield rows.scores(names)
        if head := self.closed.get(op):
            # Heads that are taken apart after one product share it, and so its rows.
            rows = AttentionRows(head, self.widths.shapes[head])
            rows.made = {**self.rows[self.opened[head.scores or head.core]].made}
            yield from rows.weights_and_context(names)


_ROLES = ("norm", "layer")
_SUBLAYERS: dict[Component, Kind] = {"attention": "attention", "recurrent": "recurrent"}


def _holds(call: ModuleCall, other: ModuleCall) -> bool:
    """Return whether `other` is this call, or the last thing that ran inside it."""
    last = call.items[-1] if call.items else None
    return call is other or (isinstance(last, ModuleCall) and _holds(last, other))


@lru_cache(maxsize=1024)
def _value(shape: Shape, width: Formula | None) -> Value:
    axes = [*map(Formula.of, shape)]
    return Value((*axes[:-1], width) if width else tuple(axes), shape)
