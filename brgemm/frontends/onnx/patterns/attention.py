"""Attention as exporters spell it out, and the call that every form of it comes down to."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.attention import are_finite, is_ordinary
from brgemm.frontends.onnx.ort import sessions
from brgemm.frontends.onnx.patterns import rows
from brgemm.frontends.onnx.patterns.expressions import AnyOf, Expression, Named, match_at
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.primitives.attention.function import attention, explain_attention

FUSED = "com.microsoft.FusedMatMul"
HIDDEN = -3e38  # float32's lowest, however it is rounded. It swamps a score, so filling with it is adding it
MODERATE = 2.0**20  # factors within this of 1 can be multiplied together in any order


def require(condition: object) -> None:
    """Unless it holds, this run of a task is ONNX Runtime's."""
    if not condition:
        raise ValueError("the operands are in no form that was compared with ONNX Runtime")


def kernel(context: Context, dtype: np.dtype[Any], *, zero_rows: bool = False) -> Callable[..., Array]:
    """`attention`, with the session's settings. Raises UnsupportedError if there is no kernel.

    `zero_rows` says that the nodes give zeros for a query that sees no key, as `attention` does.
    """
    threads, target = context.settings.threads, context.settings.target
    has_stock = context.graph.known_to_onnx_runtime

    def attend(
        q: Array, k: Array, v: Array, mask: Array | None, scale: float | None, causal: bool = False
    ) -> Array:
        out = None
        # With the tokens outside the heads, the Transpose and the Reshape that follow copy nothing.
        if q.ndim == 4:
            batch, heads, queries, _ = q.shape
            out = np.empty((batch, queries, heads, v.shape[-1]), dtype).swapaxes(1, 2)
        y = attention(q, k, v, mask, causal=causal, scale=scale, out=out, threads=threads, target=target)
        if has_stock:
            require(is_ordinary(y) or (zero_rows and y.size and are_finite(y, q, k)))
            require(not causal or are_finite(k, v))  # the kernel skips some that ONNX Runtime multiplies by 0
        return y

    one = np.ones((1, 1), dtype)
    if reason := explain_attention(one, one, one, threads=threads, target=target).reason:
        raise UnsupportedError(reason)
    return attend


def or_stock(
    context: Context,
    nodes: Sequence[Node],
    reads: Sequence[str],
    writes: Sequence[str],
    ours: Callable[..., Any],
    count: Callable[..., float],
) -> Callable[..., Any]:
    """A task's `run`: `ours`, or if that refuses the operands, the nodes themselves in ONNX Runtime.

    `count` gives the multiply-adds, from the first result and then the operands.
    """
    stock, tally = sessions.on_demand(context.graph, nodes, reads, writes), context.tally
    several = len(writes) > 1

    def run(*operands: Array | None) -> Any:
        try:
            result = ours(*operands)
        except (ValueError, IndexError):
            result = stock(*operands)
            tally.left += count(result[0] if several else result, *operands)
        else:
            tally.taken += count(result[0] if several else result, *operands)
        return result

    return run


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


FACTORS, MASKS = ("q", "k", "scores"), ("first", "second")
_PRODUCT = AnyOf(*((op, _scaled("q", "q"), _scaled("k", "k")) for op in ("MatMul", FUSED)))
_WEIGHTS = ("Softmax", _masked(_masked(_scaled(_PRODUCT, "scores"), "first"), "second"))
# PyTorch's exporter turns the NaN of a fully masked row into zeros.
SPELLING = ("MatMul", AnyOf(_WEIGHTS, ("Where", ("IsNaN", _WEIGHTS), 0.0, _WEIGHTS)), "v")


def spelt_out(context: Context, last: Node) -> list[Task]:
    graph = context.graph
    if not (match := match_at(graph, SPELLING, last)):
        return []
    if graph.static.issuperset(match.values[name] for name in "kv"):
        return []  # they are two layers, whose weights can be packed
    product, softmax = match.node("MatMul", FUSED), match.node("Softmax")
    if any(product.attribute(name) for name in ("transA", "transBatchA", "transBatchB")):
        return []
    axis, rank = rows.softmax_axis(graph, softmax), len(graph.shape(softmax.input(0)))
    # Where the rank is not known, each run checks it.
    if axis not in ((-1, rank - 1) if rank else (-1, 2, 3)):
        return []
    dtype = rows.float_type(graph, match.values["q"])
    reads, roles = tuple(match.values.values()), tuple(match.values)
    ours = _Spelt(
        roles=roles,
        attend=kernel(context, dtype, zero_rows=any(node.op == "IsNaN" for node in match.nodes)),
        alpha=product.attribute("alpha", 1.0),
        transposed=not product.attribute("transB"),
        axis=axis,
    )
    count = partial(_count, roles.index("q"), roles.index("v"))
    run = or_stock(context, match.nodes, reads, last.writes, ours, count)
    nodes = [product, *(node for node in match.nodes if node is not product)]
    return [Task(nodes, reads, last.writes, run, f"spelt out, attention, {dtype}")]


def _count(q_place: int, v_place: int, result: Array, *operands: Array) -> float:
    keys = operands[v_place].shape[-2:][0]
    return float(keys * (operands[q_place].size + result.size))


class _Spelt:
    """Runs a match, given the values that its `roles` name."""

    def __init__(
        self,
        roles: Sequence[str],
        attend: Callable[..., Array],
        alpha: float,
        transposed: bool,
        axis: int,
    ) -> None:
        self._attend = attend
        self._alpha = alpha
        self._transposed = transposed
        self._axis = axis
        place = {role: index for index, role in enumerate(roles)}
        self._q, self._k, self._v = place["q"], place["k"], place["v"]
        self._factors = [  # each with its power
            (place[role], power)
            for name in FACTORS
            for role, power in ((f"{name} times", 1), (f"{name} over", -1))
            if role in place
        ]
        self._masks = [  # each with its kind, and any filler
            (place[f"{name} {kind}"], kind, place.get(f"{name} filler"))
            for name in MASKS
            for kind in ("added", "hidden", "seen")
            if f"{name} {kind}" in place
        ]

    def __call__(self, *operands: Array) -> Array:
        q, k, v = operands[self._q], operands[self._k], operands[self._v]
        require(self._suits(q, k, v))
        k = k.swapaxes(-1, -2) if self._transposed else k
        return self._attend(q, k, v, self._mask(operands), self._scale(operands))

    def _suits(self, q: Array, k: Array, v: Array) -> bool:
        """Whether `attention` reads these shapes as the nodes would."""
        if q.ndim == k.ndim == v.ndim == 4 and q.shape[1] == k.shape[1] == v.shape[1]:  # the usual case
            return self._axis in (-1, 3)
        ranks = q.ndim, k.ndim, v.ndim
        # It would share out fewer heads of k among q's, where MatMul refuses them.
        heads = {x.shape[-3] for x in (q, k, v) if x.ndim > 2} - {1}
        return min(ranks) > 1 and self._axis in (-1, max(ranks) - 1) and len(heads) < 2

    def _scale(self, operands: Sequence[Array]) -> float:
        scale = self._alpha
        for place, power in self._factors:
            require(operands[place].shape in ((), (1,)) and operands[place].item())
            scale *= operands[place].item() ** power
        require(math.isfinite(scale))
        return scale

    def _mask(self, operands: Sequence[Array]) -> Array | None:
        """The masks as one that is added."""
        total = None
        for place, kind, filler_place in self._masks:
            mask = operands[place]
            if filler_place is None:
                total = mask if total is None else np.add(total, mask, dtype=np.float32)
                continue
            filler = operands[filler_place]
            kept = np.zeros_like(filler) if total is None else total
            total = np.where(mask, kept, filler) if kind == "seen" else np.where(mask, filler, kept)
        return total
