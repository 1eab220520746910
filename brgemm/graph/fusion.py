"""The one set of fusion rules: a bias, an activation, a gate and a residual go into the product before them.

An operation says what its epilogue has room for. The rules here say when the graph allows it.
"""

from collections import Counter
from typing import Any

from brgemm import arrays
from brgemm.graph.tracing import Graph, Node
from brgemm.graph.values import Value
from brgemm.graph.views import Reshape
from brgemm.isa.capabilities import FLOATS
from brgemm.kernels.micro import activations
from brgemm.primitives.rows.arithmetic import Activate, Arithmetic

SIDE_OF = {"add": "add", "multiply": "mul"}
WORDS = {"bias": "bias", "mul": "gate", "add": "residual"}


def fuse(graph: Graph) -> None:
    """Also drops the nodes whose results nothing needs."""
    fusion = _Fusion(graph)
    for node in fusion.needed:
        fusion.add(node)
    graph.nodes = list(fusion.order)


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self._constants = graph.constants
        self._uses = Counter(graph.written)  # by nodes and by views
        self._producers: dict[Value, Node] = {}
        self.order: dict[Node, None] = {}
        self.needed: list[Node] = []
        for node in reversed(graph.nodes):
            if node.result.root in self._uses:
                self.needed.append(node)
                for operand in node.given[1:]:
                    if operand is not None:
                        self._use(operand)
        self.needed.reverse()

    def _use(self, operand: Any) -> None:
        while isinstance(operand, Value):
            self._uses[operand] += 1
            operand = operand.parent if self._uses[operand] == 1 else None

    def add(self, node: Node) -> None:
        kind = type(node.operation)
        fusable = kind is Activate or (kind is Arithmetic and getattr(node.operation, "name", "") in SIDE_OF)
        if fusable and all(isinstance(x, Value) for x in node.given[1:]):
            # Of two products, the later is the one whose partner is likelier to be in the cache still.
            for operand in reversed(node.given[1:]):
                if (product := self._product_of(operand)) and self._merge(node, operand, product):
                    # The product runs here, after its new operand. The node's result is a view of its own.
                    product.labels += node.labels
                    del self.order[product]
                    self.order[product] = None
                    operand.seen(Reshape(operand.shape), node.result)
                    return
        self.order[node] = None
        self._producers[node.result] = node

    def _product_of(self, value: Value) -> Node | None:
        """The node with an epilogue whose result this is, however reshaped."""
        while value.parent is not None and isinstance(value.view, Reshape):
            value = value.parent
        node = self._producers.get(value)
        return node if node and node.operation.has_epilogue else None

    def _merge(self, node: Node, operand: Value, product: Node) -> bool:
        """Whether the product now does the node's work. If not, the node says why."""
        result = product.result
        if self._has_other_uses(operand):
            node.apart = "the product's result has other uses"
        elif arrays.type_name(result.dtype) not in FLOATS or any(
            x.dtype != result.dtype for x in (node.result, *node.given[1:])
        ):
            node.apart = "the types are not one float type"
        elif node.result.shape != operand.shape:
            node.apart = "the product's result is broadcast"
        elif isinstance(node.operation, Arithmetic):
            side = node.given[2 if node.given[1] is operand else 1]
            node.apart = self._add_side(product, SIDE_OF[node.operation.name], side, operand)
        else:
            node.apart = self._add_activation(product, node.operation.options.activation)
        return not node.apart

    def _has_other_uses(self, value: Value) -> bool:
        return self._uses[value] > 1 or (value.parent is not None and self._has_other_uses(value.parent))

    def _add_activation(self, product: Node, activation: activations.Activation) -> str:
        operation = product.operation.followed_by(activation, product.given)
        if operation is None:
            return "the product's epilogue is past its activation"
        product.operation = operation
        product.fused += (activations.split(activation)[0],)
        return ""

    def _add_side(self, product: Node, name: str, side: Value, operand: Value) -> str:
        """Gives the obstacle, if there is one."""
        shape = product.result.shape
        free = product.operation.sides(product.given)
        is_row = side.shape[-1:] == shape[-1:] == operand.shape[-1:] == (side.size,)
        if not is_row and side.size != operand.size:
            return "the other operand is neither one row nor of the result's shape"
        # Sums start from a bias, which would cost a residual of one row its last digits.
        like_bias = is_row and (side.ndim < operand.ndim or side.root in self._constants)
        if name == "add" and like_bias and "bias" in free and side.dtype == arrays.FLOAT32:
            name = "bias"
        if name not in free:
            return f"the product's epilogue is past its {WORDS[name]}"
        wanted = shape[-1:] if is_row else shape
        given = [*product.given, *[None] * (free[name] + 1 - len(product.given))]
        given[free[name]] = side if side.shape == wanted else side.seen(Reshape(wanted))
        product.given = tuple(given)
        product.fused += (WORDS[name],)
        return ""
