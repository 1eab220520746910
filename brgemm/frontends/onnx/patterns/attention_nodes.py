"""Attention as one node: ONNX's Attention, and ONNX Runtime's three operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.ort import sessions
from brgemm.frontends.onnx.patterns import attention, layers, rows, weights
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading.node import INTERNAL, Node

ANY = object()  # an attribute that may have any value
SHORT_MASKS_FROM = 24  # the opset. Since then, a mask hides the keys past its end


def _check(
    context: Context, node: Node, attributes: Mapping[str, Any], inputs: int, outputs: int
) -> np.dtype[Any]:
    """The type to compute in, if the node uses no more than its first `inputs` and `outputs`.

    `attributes` has the values that each may take. Any other attribute must be 0.
    """
    graph = context.graph
    for name in (attribute.name for attribute in node.proto.attribute):
        if (allowed := attributes.get(name, (0,))) is not ANY and node.attribute(name) not in allowed:
            raise UnsupportedError(f"there is no kernel for its {name}")
    if extra := next(filter(None, node.inputs[inputs:]), None):
        raise UnsupportedError(f"there is no kernel for its input {extra!r}")
    if extra := next((name for name in node.proto.output[outputs:] if name and graph.needed(name)), None):
        raise UnsupportedError(f"no kernel gives its output {extra!r}")
    dtype = rows.float_type(graph, node.input(0))
    types = [graph.dtype(name) for name in node.reads]
    if any(other is None or (other.kind == "f" and other != dtype) for other in types):
        raise UnsupportedError("its operands differ in type")
    return dtype


def _task(
    node: Node, dtype: np.dtype[Any], reads: Sequence[str], run: Callable[..., Sequence[Array]]
) -> Task:
    """`run` gives the result, and then all the keys and all the values, whether or not the node does."""
    writes = tuple(node.output(index) or f"{INTERNAL}{node.writes[0]}/{index}" for index in range(3))
    return Task([node], tuple(reads), writes, run, f"{node.proto.op_type}, attention, {dtype}", count=_count)


def _count(results: Sequence[Array], *_: Any) -> float:
    result, keys, values = results
    rows_of_scores = result.size / max(values.shape[3], 1)
    return float(rows_of_scores * keys.shape[2] * (keys.shape[3] + values.shape[3]))


def _split(x: Array, heads: int) -> Array:
    """From (batch, tokens, heads * depth) to (batch, heads, tokens, depth), unless it is that already."""
    return x.view() if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join(x: Array) -> Array:
    batch, heads, tokens, depth = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * depth)


def _after(past: Array | None, x: Array) -> Array:
    return x if past is None else np.concatenate([past, x], axis=2)


def _hide(mask: Array | None, seen: Array) -> Array:
    """A mask of either kind that also hides what is not `seen`."""
    if mask is None:
        return seen
    return mask & seen if mask.dtype == bool else np.where(seen, mask, mask.dtype.type(-np.inf))


def _attend(
    kernel: Callable[..., Array],
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    scale: float | None,
    past: Any,
) -> Array:
    """If `past` is not None, a query sees that many keys and then those up to its own."""
    queries, keys = q.shape[2], k.shape[2]
    if past is None or np.all(past >= keys - 1):
        return kernel(q, k, v, mask, scale)
    if not np.any(past):
        return kernel(q, k, v, mask, scale, causal=True)
    return kernel(q, k, v, _hide(mask, np.arange(keys) <= np.arange(queries)[:, None] + past), scale)


def standard(context: Context, node: Node) -> list[Task]:
    free = ("scale", "is_causal", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision")
    windows = "left_window_size", "right_window_size"
    dtype = _check(context, node, dict.fromkeys(free + windows, ANY), inputs=7, outputs=3)
    if (mask_type := context.graph.dtype(node.input(3))) is not None and mask_type.kind not in "bf":
        raise UnsupportedError(f"its mask is {mask_type}")
    kernel, lengthens_mask = attention.kernel(context, dtype), context.graph.opset >= SHORT_MASKS_FROM
    scale, causal = node.attribute("scale"), node.attribute("is_causal")
    heads, kv_heads = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    before, after = (node.attribute(name, -1) for name in windows)

    def run(
        q: Array, k: Array, v: Array, mask: Any, past_k: Any, past_v: Any, lengths: Any
    ) -> Sequence[Array]:
        k, v = _after(past_k, _split(k, kv_heads)), _after(past_v, _split(v, kv_heads))
        queries, keys = q.shape[-2], np.arange(k.shape[2])
        past = 0 if past_k is None else past_k.shape[2]
        if lengthens_mask and np.ndim(mask) and (missing := len(keys) - mask.shape[-1]) > 0:
            filler = False if mask.dtype == bool else -np.inf
            mask = np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, missing)], constant_values=filler)
        if lengths is not None:
            lengths = lengths.reshape(-1, 1, 1, 1)
            mask, past = _hide(mask, keys < lengths), lengths - queries
        if before >= 0:
            mask = _hide(mask, keys >= np.arange(queries)[:, None] + past - before)
        if after >= 0:
            mask = _hide(mask, keys <= np.arange(queries)[:, None] + past + after)
        y = _attend(kernel, _split(q, heads), k, v, mask, scale, past if causal else None)
        return y if q.ndim == 4 else _join(y), k, v

    return [_task(node, dtype, [node.input(index) for index in range(7)], run)]


def _multi_head(
    context: Context, node: Node, dtype: np.dtype[Any], mask: str
) -> Callable[..., Sequence[Array]]:
    """What ONNX Runtime's Attention and MultiHeadAttention both do, once they have q, k and v."""
    if mask and len(context.graph.shape(mask)) > 3:
        raise UnsupportedError("its mask has four axes")
    kernel, filler = attention.kernel(context, dtype), dtype.type(node.attribute("mask_filter_value", -10000))
    heads, scale, causal = map(node.attribute, ("num_heads", "scale", "unidirectional"))

    def run(
        q: Array, k: Array, v: Array, padding: Any, added: Any, past_k: Any = None, past_v: Any = None
    ) -> Sequence[Array]:
        k, v = _after(past_k, _split(k, heads)), _after(past_v, _split(v, heads))
        if padding is not None:
            hidden = np.where(_seen(padding, batch=len(q), keys=k.shape[2]), dtype.type(0), filler)
            added = hidden if added is None else hidden + added
        past = 0 if past_k is None else past_k.shape[2]
        is_causal = causal and q.shape[1] > 1
        y = _attend(kernel, _split(q, heads), k, v, added, scale or None, past if is_causal else None)
        return _join(y), k, v

    return run


def _seen(padding: Array, batch: int, keys: int) -> Any:
    """The keys that are not padding: those marked 1, or those before each end and not before any start."""
    if padding.ndim > 1:
        return padding.reshape(batch, 1, -1, keys) > 0
    if len(padding) not in (batch, 2 * batch):
        raise ValueError(f"the mask has {len(padding)} positions, for a batch of {batch}")
    ends, *starts = padding.reshape(-1, batch, 1, 1, 1)
    return (np.arange(keys) < ends) & (np.arange(keys) >= (starts[0] if starts else 0))


MULTI_HEAD = dict.fromkeys(("num_heads", "scale", "unidirectional", "mask_filter_value"), ANY)


def multi_head(context: Context, node: Node) -> list[Task]:
    dtype = _check(context, node, MULTI_HEAD, inputs=8, outputs=3)
    if not (node.input(1) and node.input(2)):
        raise UnsupportedError("its keys and values are packed together")
    attend = _multi_head(context, node, dtype, mask=node.input(4))

    def run(q: Array, k: Array, v: Array, bias: Array | None, *others: Array | None) -> Sequence[Array]:
        if bias is not None:
            width = q.shape[-1]
            q = q + bias[:width]
            if k.ndim == 3:  # with four axes they come from a cache, and have had theirs
                k, v = k + bias[width : 2 * width], v + bias[2 * width :]
        return attend(q, k, v, *others)

    return [_task(node, dtype, [node.input(index) for index in range(8)], run)]


def with_projection(context: Context, node: Node) -> list[Task]:
    """ONNX Runtime's Attention, which has the weights of q, k and v side by side."""
    graph, (src, name, bias, mask, past, added) = context.graph, map(node.input, range(6))
    dtype = _check(context, node, {**MULTI_HEAD, "qkv_hidden_sizes": ANY}, inputs=6, outputs=1)
    if past:
        raise UnsupportedError("it has past keys and values")
    attend, found = _multi_head(context, node, dtype, mask), weights.read(graph, name, transposed=True)
    constant_bias = weights.required(graph, bias, "its bias is") if bias else None
    project = layers.with_sides(layers.for_floats(context, found, dtype, bias=constant_bias), found.oc)
    width = node.attribute("qkv_hidden_sizes", [found.oc // 3])[0]

    def run(qkv: Array, *masks: Array | None) -> Sequence[Array]:
        return attend(qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :], *masks)

    qkv, what = f"{INTERNAL}{node.writes[0]}/qkv", f"Attention, {layers.describe(context, found)}"
    projection = Task([node], (src,), (qkv,), project, what, depth=found.ic)
    return [projection, _task(node, dtype, (qkv, mask, added), run)]


GROUPED = {
    **dict.fromkeys(("num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved"), ANY),
    **dict.fromkeys(("local_window_size", "qk_norm_epsilon"), ANY),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    "causal": (1,),
    "smooth_softmax": (-1, 0),
}


def grouped(context: Context, node: Node) -> list[Task]:
    """GroupQueryAttention. ONNX Runtime gets the runs with padding, or with room to spare in the cache."""
    dtype = _check(context, node, GROUPED, inputs=9, outputs=3)
    if not (node.output(1) and node.output(2)):
        raise UnsupportedError("it does not give its keys and values")
    heads, kv_heads, scale = map(node.attribute, ("num_heads", "kv_num_heads", "scale"))
    rotates, interleaved = node.attribute("do_rotary"), node.attribute("rotary_interleaved")
    window = node.attribute("local_window_size", -1)
    reads, kernel = [node.input(index) for index in range(9)], attention.kernel(context, dtype)
    stock = sessions.on_demand(context.graph, context.tally, [node], reads, node.writes[:3], _count)

    def run(*operands: Any) -> Any:
        q, k, v, past_k, past_v, last_positions, total, cos, sin = operands
        past, tokens = 0 if past_k is None else past_k.shape[2], q.shape[1]
        is_plain = total.item() == past + tokens and (last_positions == past + tokens - 1).all()
        # Versions differ by one in the length of a window, so it must not matter.
        if not is_plain or 0 <= window < past + tokens:
            return stock(*operands)
        if k is None:
            q, k, v = np.split(_split(q, heads + 2 * kv_heads), [heads, heads + kv_heads], axis=1)
        q, k, v = _split(q, heads), _split(k, kv_heads), _split(v, kv_heads)
        if rotates:
            angles = cos[past : past + tokens], sin[past : past + tokens]
            q, k = _rotated(q, *angles, interleaved), _rotated(k, *angles, interleaved)
        k, v = _after(past_k, k), _after(past_v, v)
        return _join(_attend(kernel, q, k, v, None, scale or None, past)), k, v

    return [_task(node, dtype, reads, run)]


def _rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """With rotary position embedding, which turns pairs of features."""
    pairs = cos.shape[-1]
    halves = (slice(0, pairs), slice(pairs, 2 * pairs))
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else halves
    a, b, y = x[..., first], x[..., second], x.copy()
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return y
