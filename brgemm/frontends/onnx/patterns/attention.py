"""Attention as exporters spell it out, and the call that every form of it comes down to."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.frontends.expressions import AnyOf, Expression, Match, Named, match_at
from brgemm.frontends.onnx.patterns import calling, doubts, elementwise, products
from brgemm.frontends.onnx.patterns.tasks import Context, Task, Tensor
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import INTERNAL, Node
from brgemm.frontends.onnx.walk import Call, Kind, Tally, Walk
from brgemm.graph.views import reshaped
from brgemm.primitives.attention.operation import Attend
from brgemm.primitives.common import recording
from brgemm.tables import remember

FUSED = "com.microsoft.FusedMatMul"
HIDDEN = -3e38  # float32's lowest, however it is rounded. It swamps a score, so filling with it is adding it
MODERATE = 2.0**20  # factors within this of 1 can be multiplied together in any order


def require(condition: object) -> None:
    """Unless it holds, this run of a task is left to its nodes."""
    if not condition:
        raise ValueError("the operands are in no form that was compared with ONNX Runtime")


def kernel(context: Context, dtype: np.dtype[Any], masked_rows: float = math.nan) -> Callable[..., Tensor]:
    """`attention`, in which a query that sees no key gives `masked_rows`. Raises UnsupportedError."""
    options = context.options
    calling.kernel(context, Attend(options, False, None), dtype, dtype, dtype, None)
    functions = context.kernels.setdefault((Attend, str(masked_rows)), {})

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, causal: bool = False
    ) -> Any:
        if not (function := functions.get((causal, scale))):
            function = calling.function(Attend(options, causal, scale, masked_rows=masked_rows))
            remember(functions, (causal, scale), function)
        out = None
        # With the tokens outside the heads, the Transpose and the Reshape that follow copy nothing.
        if q.ndim > 2 and q.shape[-2] > 1 and not recording.thread.recorder:
            *batch, heads, queries, _ = q.shape
            out = np.empty((*batch, queries, heads, v.shape[-1]), dtype).swapaxes(-2, -3)
        return function(q, k, v, mask, out=out)

    return attend


def _is_factor(graph: Graph, name: str) -> bool:
    """A constant, or a scalar that comes from shapes, as the root of the depth does."""
    if name in graph.sizes:
        return graph.shape(name) in ((), (1,), (None,))
    value = graph.scalar(name)
    return value is not None and 1 / MODERATE < abs(float(value)) < MODERATE


def _hides(graph: Graph, name: str) -> bool:
    value = graph.scalar(name)
    return value is not None and value.item() <= HIDDEN


def _scaled(x: Expression, name: str) -> Expression:
    times, over = (Named(f"{name} {word}", _is_factor) for word in ("times", "over"))
    return AnyOf(("Mul", x, times), ("Div", x, over), x)


def _masked(x: Expression, name: str) -> Expression:
    filler = Named(f"{name} filler", _hides)
    return AnyOf(
        ("Add", x, f"{name} added"),
        ("Where", f"{name} hidden", filler, x),
        ("Where", f"{name} seen", x, filler),
        x,
    )


def _rebatched(x: Expression, name: str) -> Expression:
    """Exporters merge and part the batch and the heads. Each run checks that a Reshape does no more."""
    return AnyOf(("Reshape", x, f"{name} sizes"), x)


FACTORS, MASKS = ("q", "k", "scores"), ("first", "second")
RESHAPES = "scores", "masked", "weights", "last"
_PRODUCT = AnyOf(*((op, _scaled("q", "q"), _scaled("k", "k")) for op in ("MatMul", FUSED)))
_SCORES = _rebatched(_scaled(_PRODUCT, "scores"), "scores")
_SOFTMAX = ("Softmax", _rebatched(_masked(_masked(_SCORES, "first"), "second"), "masked"))
# PyTorch's exporter turns the NaN of a fully masked row into zeros.
_WEIGHTS = AnyOf(_SOFTMAX, ("Where", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX))
SPELLING = ("MatMul", _rebatched(_rebatched(_WEIGHTS, "weights"), "last"), "v")


def spelt_out(context: Context, last: Node) -> list[Task]:
    """One task, which runs the nodes one by one if the caller wants a value from among them."""
    graph = context.graph
    if not (match := match_at(graph, SPELLING, last.output(0), is_enclosed=graph.is_read_within)):
        return []
    if graph.static.issuperset(match.values[name] for name in "kv"):
        return []  # they are two layers, whose weights can be packed
    product = next(node for node in match.nodes if node.op in ("MatMul", FUSED))
    softmax = next(node for node in match.nodes if node.op == "Softmax")
    if any(product.attribute(name) for name in ("transA", "transBatchA", "transBatchB")):
        return []
    axis = elementwise.softmax_axis(graph, softmax)
    rank = len(graph.shape(softmax.input(0)))
    # Where the rank is not known, each run checks it.
    if axis not in ((-1, rank - 1) if rank else (-1, 2, 3)):
        return []

    dtype = context.float_type(*(match.values[name] for name in "qkv"))
    plain = [_plain_task(context, node).call() for node in match.nodes]
    inner = {name for node in match.nodes for name in node.writes}
    reads = tuple(dict.fromkeys(x for node in match.nodes for x in node.reads if x not in inner))
    prepared, masks = _masks(match, f"{INTERNAL}{last.writes[0]}/mask")
    all_reads = tuple(dict.fromkeys([*reads, *masks]))
    has_where = any(node.op == "Where" for node in match.nodes)
    spelt = _Spelt(
        places={role: all_reads.index(name) for role, name in match.values.items()},
        masks=list(map(all_reads.index, masks)),
        attend=kernel(context, dtype, 0.0 if any(node.op == "IsNaN" for node in match.nodes) else math.nan),
        by_nodes=Walk(plain, all_reads, last.writes, {}, Tally()).run,
        product=product,
        axis=axis,
        is_exact=not any(role.startswith(("q ", "k ")) for role in match.values) and not has_where,
    )
    frozen = tuple(x for role, x in match.values.items() if role.endswith(("times", "over", "sizes")))
    fused = Call(product.name, spelt.run, all_reads, last.writes, Kind.KERNEL, frozen, spelt.count)

    def only(wanted: tuple[str, ...]) -> list[Call]:
        return [*prepared, fused] if wanted == fused.writes else plain

    nodes = [product, *(node for node in match.nodes if node is not product)]
    writes = tuple(sorted(inner & {*graph.outputs, *last.writes}))
    run = Walk(plain, reads, writes, {}, context.tally).run
    return [Task(nodes, reads, writes, run, f"spelt out, attention, {dtype}", only=only)]


def _plain_task(context: Context, node: Node) -> Task:
    if node.op in ("MatMul", FUSED):
        return products.unpacked(context, node)[0]
    tasks = elementwise.softmax(context, node) if node.op == "Softmax" else elementwise.cheap(context, node)
    require(tasks)
    return tasks[0]


def _masks(match: Match, name: str) -> tuple[list[Call], list[str]]:
    """The masks to add to the scores. NumPy makes one, called `name`, of a Where and any mask before it."""
    values = match.values
    kinds = [
        (mask, kind) for mask in MASKS for kind in ("added", "hidden", "seen") if f"{mask} {kind}" in values
    ]
    count = max((place for place, (_, kind) in enumerate(kinds, 1) if kind != "added"), default=0)
    added = [values[f"{mask} added"] for mask, _ in kinds[count:]]
    if not count:
        return [], added
    reads = [values.get(f"{mask} {role}", "") for mask, kind in kinds[:count] for role in (kind, "filler")]
    order = tuple(kind for _, kind in kinds[:count])
    return [Call(name, partial(_one_mask, order), tuple(reads), (name,), meaning=order)], [name, *added]


def _one_mask(kinds: Sequence[str], *operands: Array) -> Array:
    """The operands are each mask and its filler."""
    total = None
    for kind, mask, filler in zip(kinds, operands[::2], operands[1::2], strict=True):
        if kind == "added":
            total = mask
        else:
            kept = np.zeros_like(filler) if total is None else total
            total = np.where(mask, kept, filler) if kind == "seen" else np.where(mask, filler, kept)
    return np.asarray(total)


class _Spelt:
    """Runs a match. `places` says where each of its names is among the operands, and `masks` the masks."""

    def __init__(
        self,
        places: Mapping[str, int],
        masks: Sequence[int],
        attend: Callable[..., Tensor],
        by_nodes: Callable[..., Tensor],
        product: Node,
        axis: int,
        is_exact: bool,
    ) -> None:
        self._is_exact = is_exact  # the kernel gives NaN only where the nodes do
        self._attend = attend
        self._by_nodes = by_nodes
        self._alpha = product.attribute("alpha", 1.0)
        self._transposed = not product.attribute("transB")
        self._axis = axis
        self._q, self._k, self._v = places["q"], places["k"], places["v"]
        self._masks = masks
        self._factors = [  # each with its power
            (places[role], power)
            for name in FACTORS
            for role, power in ((f"{name} times", 1), (f"{name} over", -1))
            if role in places
        ]
        self._reshapes = [places.get(f"{name} sizes") for name in RESHAPES]
        self._is_reshaped = any(place is not None for place in self._reshapes)

    def run(self, *operands: Tensor) -> Tensor:
        try:
            y = self._fused(operands)
            require(self._is_exact or not doubts.has_spoilt_rows(y))
        except (ValueError, IndexError):
            return self._by_nodes(*operands)
        return y

    def count(self, result: Tensor, *operands: Tensor) -> float:
        keys = operands[self._v].shape[-2:][0]
        return float(keys * (operands[self._q].size + result.size))

    def _fused(self, operands: Sequence[Tensor]) -> Tensor:
        q, k, v = operands[self._q], operands[self._k], operands[self._v]
        k = k.swapaxes(-1, -2) if self._transposed else k
        mask = None
        for term in map(operands.__getitem__, self._masks):
            mask = term if mask is None else mask.astype(np.float32) + term
        if not self._is_reshaped:
            require(self._suits(q, k, v))
            return self._attend(q, k, v, mask, self._scale(operands))

        batches = [q.shape[:-2]]  # of the scores at first, and after each place for a Reshape
        matrix = q.shape[-2], k.shape[-2]
        for place in self._reshapes:
            shape = batches[-1] + matrix
            if place is not None and (sizes := tuple(operands[place].tolist())) != shape:
                shape = reshaped(shape, sizes).shape
                require(shape[-2:] == matrix and 0 not in sizes)
            batches.append(shape[:-2])
        first, masked, normalised, _, final = batches
        require(k.shape[:-2] == first and v.shape[:-2] == final and self._axis in (-1, len(normalised) + 1))
        if mask is None and first == final:
            return self._attend(q, k, v, None, self._scale(operands))
        q, k, v = (x.reshape(masked + x.shape[-2:]) for x in (q, k, v))
        y = self._attend(q, k, v, mask, self._scale(operands))
        return y.reshape(final + y.shape[-2:])

    def _suits(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether `attention` reads these shapes as the nodes would."""
        if q.ndim == k.ndim == v.ndim == 4 and q.shape[1] == k.shape[1] == v.shape[1]:  # the usual case
            return self._axis in (-1, 3)
        ranks = q.ndim, k.ndim, v.ndim
        # It would share out fewer heads of k among q's, where MatMul refuses them.
        heads = {x.shape[-3] for x in (q, k, v) if x.ndim > 2} - {1}
        return min(ranks) > 1 and self._axis in (-1, max(ranks) - 1) and len(heads) < 2

    def _scale(self, operands: Sequence[Tensor]) -> float:
        scale: float = self._alpha
        for place, power in self._factors:
            require(operands[place].shape in ((), (1,)) and operands[place].item())
            scale *= operands[place].item() ** power
        require(math.isfinite(scale))
        return scale
