"""Attention as one node: ONNX's Attention, and ONNX Runtime's three operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from onnx import helper

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.attention import are_finite
from brgemm.frontends.onnx.ort import sessions
from brgemm.frontends.onnx.patterns import attention, doubts, layers, weights
from brgemm.frontends.onnx.patterns.attention import require
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading import stock
from brgemm.frontends.onnx.reading.node import INTERNAL, Node
from brgemm.frontends.onnx.walk import Kind
from brgemm.primitives.common import recording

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
    dtype = context.float_type(node.input(0))
    types = [graph.dtype(name) for name in node.reads]
    if any(other is None or (other.kind == "f" and other != dtype) for other in types):
        raise UnsupportedError("its operands differ in type")
    return dtype


def _kernel(context: Context, dtype: np.dtype[Any], *, zero_rows: bool = False) -> Callable[..., Array]:
    """Raises ValueError for a result that ONNX Runtime might not give, if that is there to ask.

    `zero_rows` says that the node gives zeros for a query that sees no key.
    """
    attend = attention.kernel(context, dtype)
    has_stock = partial(stock.knows, context.graph.opset)

    def run(q: Array, k: Array, v: Array, mask: Any, scale: float | None, causal: bool = False) -> Array:
        y: Array = attend(q, k, v, mask, scale, causal)
        require(y.size and k.size)
        if doubts.has_spoilt_rows(y):
            if zero_rows and are_finite(q, k, v) and (mask is None or mask.dtype == bool or not has_stock()):
                return np.nan_to_num(y, copy=False)
            require(not has_stock())
        # The kernel skips some that ONNX Runtime multiplies by 0.
        require(not causal or are_finite(k, v) or not has_stock())
        return y

    return run


def _task(
    context: Context,
    node: Node,
    compute: Callable[..., Sequence[Array]],
    *,
    inputs: int,
    pasts: int,
    reads_numbers: object,
) -> Task:
    """`compute` takes the first `inputs`, and gives the result, all the keys and all the values.

    If it raises, ONNX Runtime runs the node. `pasts` is the place of the past keys among the inputs.
    `reads_numbers` says that it looks into its operands, which keeps it out of programs.
    """
    if node.input(pasts) and not (node.input(pasts + 1) and node.output(1) and node.output(2)):
        raise UnsupportedError("it has past keys, but does not give both its keys and its values")
    reads = tuple(map(node.input, range(inputs)))
    wanted = [index for index in range(3) if node.output(index)]
    writes = tuple(map(node.output, wanted))
    pick = itemgetter(*wanted)

    on_stock = sessions.on_demand(context.graph, node, reads, writes)
    tally = context.tally

    def count(result: Any, *operands: Any) -> float:
        y = result[0] if len(writes) > 1 else result
        q = operands[0]
        k = operands[1]
        past = operands[pasts]
        keys = (q if k is None else k).shape[-2] + (0 if past is None else past.shape[-2])
        return float(keys * (y.size + (y if k is None else q).size))

    def run(*operands: Any) -> Any:
        try:
            return pick(compute(*operands))
        except (ValueError, IndexError):
            if recording.thread.recorder:
                raise
        result = on_stock(*operands)
        tally.left += count(result, *operands)
        tally.taken -= count(result, *operands)  # since the walk counts every run as taken
        return result

    what = f"{node.proto.op_type}, attention, {context.graph.dtype(node.input(0))}"
    return Task([node], reads, writes, run, what, count, Kind.PYTHON if reads_numbers else Kind.KERNEL)


def _split(x: Array, heads: int) -> Array:
    """From (batch, tokens, heads * depth) to (batch, heads, tokens, depth), unless it is that already."""
    return x[...] if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join(x: Array) -> Array:
    batch, heads, tokens, depth = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * depth)


def _after(past: Array | None, x: Array) -> Array:
    return x if past is None else np.concatenate([past, x], axis=2)


def _hide(mask: Array | None, seen: Array) -> Array:
    """A mask of either kind that also hides what is not `seen`."""
    if mask is None:
        return seen
    return mask & seen if mask.dtype == bool else np.where(seen, _infinite(mask), -np.inf)


def _infinite(mask: Array) -> Array:
    """With -inf for the lowest number.

    ONNX Runtime hides keys with that too, so in a row that has nothing else they tie. That run is its own.
    """
    return mask if mask.dtype == bool else np.where(mask == np.finfo(mask.dtype).min, -np.inf, mask)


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
    require(len(q) == len(k) and k.shape[:3] == v.shape[:3] and q.shape[1] >= k.shape[1])  # none broadcasts
    queries = q.shape[2]
    keys = k.shape[2]
    if past is None or np.all(past >= keys - 1):
        return kernel(q, k, v, mask, scale)
    require(mask is None or mask.max() < np.inf)  # also where it is hidden, NaN or +inf may count
    if not np.any(past):
        return kernel(q, k, v, None if mask is None else _infinite(mask), scale, causal=True)
    return kernel(q, k, v, _hide(mask, np.arange(keys) <= np.arange(queries)[:, None] + past), scale)


def standard(context: Context, node: Node) -> list[Task]:
    free = ("scale", "is_causal", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision")
    windows = "left_window_size", "right_window_size"
    dtype = _check(context, node, dict.fromkeys(free + windows, ANY), inputs=7, outputs=3)
    if (mask_type := context.graph.dtype(node.input(3))) is not None and mask_type.kind not in "bf":
        raise UnsupportedError(f"its mask is {mask_type}")
    # Where bools hide every key, the result is zeros. What a float mask gives there is ONNX Runtime's to say.
    kernel = _kernel(context, dtype, zero_rows=True)
    lengthens_mask = context.graph.opset >= SHORT_MASKS_FROM
    scale, causal = node.attribute("scale"), node.attribute("is_causal")
    heads, kv_heads = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    before, after = (node.attribute(name, -1) for name in windows)

    def run(
        q: Array, k: Array, v: Array, mask: Any, past_k: Any, past_v: Any, lengths: Any
    ) -> Sequence[Array]:
        k, v = _after(past_k, _split(k, kv_heads)), _after(past_v, _split(v, kv_heads))
        queries = q.shape[-2]
        keys = np.arange(k.shape[2])
        past = 0 if past_k is None else past_k.shape[2]
        if lengthens_mask and np.ndim(mask) and (missing := len(keys) - mask.shape[-1]) > 0:
            filler = False if mask.dtype == bool else -np.inf
            mask = np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, missing)], constant_values=filler)
        if mask is not None and mask.dtype != bool:  # ONNX Runtime reads a row of the lowest as fully masked
            require(np.atleast_1d(mask).max(axis=-1).min() > np.finfo(mask.dtype).min)
        if lengths is not None:
            require(lengths.min() >= 0 and lengths.max() <= len(keys))
            lengths = lengths.reshape(-1, 1, 1, 1)
            mask, past = _hide(mask, keys < lengths), lengths - queries
        if before >= 0:
            mask = _hide(mask, keys >= np.arange(queries)[:, None] + past - before)
        if after >= 0:
            mask = _hide(mask, keys <= np.arange(queries)[:, None] + past + after)
        y = _attend(kernel, _split(q, heads), k, v, mask, scale, past if causal else None)
        return y if q.ndim == 4 else _join(y), k, v

    is_masked = causal or node.input(3) or node.input(6) or max(before, after) >= 0
    return [_task(context, node, run, inputs=7, pasts=4, reads_numbers=is_masked)]


MULTI_HEAD = dict.fromkeys(("num_heads", "scale", "unidirectional", "mask_filter_value"), ANY)


def multi_head(context: Context, node: Node) -> list[Task]:
    dtype = _check(context, node, MULTI_HEAD, inputs=8, outputs=3)
    if not (node.input(1) and node.input(2)):
        raise UnsupportedError("its keys and values are packed together")
    kernel = _kernel(context, dtype)
    filler = np.float32(node.attribute("mask_filter_value", -10000))  # float16 may not hold it
    heads, scale, causal = map(node.attribute, ("num_heads", "scale", "unidirectional"))

    def run(
        q: Array, k: Array, v: Array, bias: Any, padding: Any, added: Any, past_k: Any, past_v: Any
    ) -> Sequence[Array]:
        batch, queries, width = q.shape
        is_causal = causal and queries > 1
        require(not is_causal or k.shape[-2] == queries)  # otherwise its diagonal is not ours
        require(k.ndim == v.ndim == 3 or (k.shape[1] == heads and past_k is None))
        if bias is not None:
            q = q + bias[:width]
            if k.ndim == 3:  # with four axes they come from a cache, and have had theirs
                k, v = k + bias[width : 2 * width], v + bias[2 * width :]
        k, v = _after(past_k, _split(k, heads)), _after(past_v, _split(v, heads))
        keys = k.shape[2]
        require(added is None or added.shape[2:] == (queries, keys))
        if padding is not None:
            if padding.shape == (batch,):  # the length of each sequence
                padding = np.arange(keys) < padding[:, None]
            require(padding.shape in ((batch, keys), (batch, queries, keys)))
            hidden = np.where(padding.reshape(batch, 1, -1, keys) > 0, np.float32(0), filler)
            added = hidden if added is None else hidden + added
        past = keys - queries if is_causal else None
        return _join(_attend(kernel, _split(q, heads), k, v, added, scale or None, past)), k, v

    return [_task(context, node, run, inputs=8, pasts=6, reads_numbers=causal or node.input(4))]


def with_projection(context: Context, node: Node) -> list[Task]:
    """ONNX Runtime's Attention: a layer that gives q, k and v side by side, and then a MultiHeadAttention."""
    graph = context.graph
    src, name, bias, mask, past, added = map(node.input, range(6))
    dtype = _check(context, node, {**MULTI_HEAD, "qkv_hidden_sizes": ANY}, inputs=6, outputs=1)
    if past or len(graph.shape(mask)) > 3:
        raise UnsupportedError("it has past keys and values, or a mask with four axes")
    found = weights.read(graph, name, transposed=True)
    constant_bias = weights.required(graph, bias, "its bias is") if bias else None
    project = layers.for_floats(context, found, dtype, bias=constant_bias)
    width = node.attribute("qkv_hidden_sizes", [found.oc // 3])[0]

    def split(qkv: Array, padding: Array | None) -> Sequence[Any]:
        seen = None if padding is None else _seen(padding, batch=len(qkv), keys=qkv.shape[1])
        return qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :], seen

    qkv, q, k, v, seen = (f"{INTERNAL}{node.writes[0]}/{role}" for role in ("qkv", "q", "k", "v", "seen"))
    for value, like in {q: src, k: src, v: src, seen: mask or src}.items():
        graph.types[value] = graph.types[like]
    inputs = q, k, v, "", mask and seen, added
    inner = helper.make_node("MultiHeadAttention", inputs, node.writes[:1], node.name, domain="com.microsoft")
    inner.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name in MULTI_HEAD)
    (attend,) = multi_head(context, Node(inner))
    what = f"Attention, {layers.describe(context, found)}"
    depth = found.ic
    return [
        Task([node], (src,), (qkv,), project, what, lambda y, _: y.size * depth),
        Task([node], (qkv, mask), (q, k, v, seen), split, kind=Kind.PYTHON),
        replace(attend, nodes=[node], what=f"Attention, attention, {dtype}"),
    ]


def _seen(padding: Array, batch: int, keys: int) -> Array:
    """Any of Attention's masks, with 1 for each key that is not padding."""
    if padding.shape in ((batch, 1), (1, 1)):  # whatever it holds
        return np.ones((batch, keys), np.int32)
    if padding.ndim > 1:
        return padding
    if padding.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ValueError(f"the mask has {padding.size} positions, for a batch of {batch}")
    ends = padding[:batch, None]
    starts = padding[batch:, None] if len(padding) == 2 * batch else 0
    return ((starts <= np.arange(keys)) & (np.arange(keys) < ends)).astype(np.int32)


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
    kernel = _kernel(context, dtype)

    def run(*operands: Any) -> Any:
        q, k, v, past_k, past_v, last_positions, total, cos, sin = operands
        batch, tokens, _ = q.shape
        past = 0 if past_k is None else past_k.shape[2]
        keys = past + tokens
        require(total.item() == keys and last_positions.ravel().tolist() == [keys - 1] * batch)
        require(not 0 <= window < keys)  # versions differ by one in its length, so it must not matter
        if k is None:
            q, k, v = np.split(_split(q, heads + 2 * kv_heads), [heads, heads + kv_heads], axis=1)
        q, k, v = _split(q, heads), _split(k, kv_heads), _split(v, kv_heads)
        if rotates:
            require(cos.ndim == 2 and cos.shape == sin.shape and keys <= len(cos))
            angles = cos[past:keys], sin[past:keys]
            q, k = _rotated(q, *angles, interleaved), _rotated(k, *angles, interleaved)
        require(k.shape[2] == tokens)
        k, v = _after(past_k, k), _after(past_v, v)
        return _join(_attend(kernel, q, k, v, None, scale or None, past)), k, v

    return [_task(context, node, run, inputs=9, pasts=3, reads_numbers=True)]


def _rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """With rotary position embedding, which turns pairs of features."""
    pairs = cos.shape[-1]
    halves = (slice(0, pairs), slice(pairs, 2 * pairs))
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else halves
    a = x[..., first]
    b = x[..., second]
    y = x.copy()
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return y
