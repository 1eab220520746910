"""The cheap operators between layers, in NumPy. Running them here saves a cut, and folds constants.

An entry takes a node and gives a function of the node's inputs, with None for one that is left out.
A result is a new array or a view, never an input itself: that is how a session tells what to copy.
Those in VIEWS work on a program's values too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np
from onnx import numpy_helper

from brgemm.arrays import Array, rounded
from brgemm.frontends.onnx.reading.model import NUMERIC
from brgemm.frontends.onnx.reading.node import Node
from brgemm.isa.capabilities import BYTES

Function: TypeAlias = Callable[..., Any]


def _reshape(node: Node) -> Function:
    zero_copies = not node.attribute("allowzero")

    def reshape(x: Array, shape: Array) -> Array:
        sizes = shape.tolist()
        if min(sizes, default=0) < -1:  # which NumPy would read as -1
            raise ValueError(f"the shape {sizes} has a size below -1")
        if zero_copies and 0 in sizes:
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        return x.reshape(sizes)

    return reshape


def _flatten(node: Node) -> Function:
    axis = node.attribute("axis", 1)
    return lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _transpose(node: Node) -> Function:
    return methodcaller("transpose", *node.attribute("perm", ()))


def _with_axes(function: Callable[[Array, Any], Array]) -> Callable[[Node], Function]:
    """For operators whose axes were an attribute before opset 13."""

    def build(node: Node) -> Function:
        stated = node.attribute("axes")
        return lambda x, axes=None: function(x, stated if axes is None else axes.ravel().tolist())

    return build


def _squeeze(x: Array, axes: Sequence[int] | None) -> Array:
    distinct = {axis + x.ndim if -x.ndim <= axis < 0 else axis for axis in axes or ()}
    return np.squeeze(x, tuple(distinct) or None)[...]


def _unsqueeze(x: Array, axes: Sequence[int]) -> Array:
    if len(axes) == 1 and 0 <= axes[0] <= x.ndim:  # NumPy's function takes five times as long
        return x.reshape((*x.shape[: axes[0]], 1, *x.shape[axes[0] :]))
    return np.expand_dims(x, tuple(axes))


def _shape(node: Node) -> Function:
    axes = slice(node.attribute("start"), node.attribute("end"))
    return lambda x: np.array(x.shape[axes], np.int64)


def _gather(node: Node) -> Function:
    axis = node.attribute("axis", 0)

    def gather(x: Any, indices: Array) -> Any:
        if indices.ndim:
            return x.take(indices, axis)
        index: list[Any] = [slice(None)] * x.ndim
        index[axis] = int(indices)
        return x[*index, ...]  # a view, and never a NumPy scalar

    return gather


def _bounds(start: int, end: int, step: int, size: int) -> slice:
    if step >= 0:
        return slice(start, end, step)
    # ONNX starts no lower than the first element, and ONNX Runtime reads the largest ends as "all the way".
    return slice(max(start, -size), None if end in (2**31 - 1, 2**63 - 1) else end, step)


def _slice(node: Node) -> Function:
    def cut(x: Any, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Any:
        index = [slice(None)] * x.ndim
        for place, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            axis = place if axes is None else int(axes[place])
            if index[axis] != slice(None):
                raise ValueError(f"axis {axis} is named twice")
            index[axis] = _bounds(start, end, 1 if steps is None else int(steps[place]), x.shape[axis])
        return x[*index, ...]

    if len(node.inputs) > 1:
        return cut
    stated = [np.array(values) for name in ("starts", "ends", "axes") if (values := node.attribute(name))]
    return lambda x: cut(x, *stated)


def _split(node: Node) -> Function:
    axis = node.attribute("axis", 0)
    stated = node.attribute("split")
    count = len(node.writes)

    def split(x: Array, given: Array | None = None) -> Any:
        total = x.shape[axis]
        sizes = stated if given is None else given.tolist()
        if not sizes:
            most = math.ceil(total / count)
            sizes = [most] * (count - 1) + [total - most * (count - 1)]
        if sum(sizes) != total or len(sizes) != count or min(sizes) < 0:
            raise ValueError(f"{total} elements cannot be split into {sizes}")
        parts = np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)
        return parts if count > 1 else parts[0]

    return split


def _concat(node: Node) -> Function:
    axis = node.attribute("axis")
    # ONNX Runtime ignores the other sizes of an empty operand, and empty KV caches rely on it.
    return lambda *parts: np.concatenate([part for part in parts if part.size] or parts, axis)


def _expand(x: Array, shape: Array) -> Array:
    sizes = tuple(shape.tolist())
    return x[...] if sizes == x.shape else np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes))


def _constant_of_shape(node: Node) -> Function:
    value = node.attribute("value")
    filling = np.zeros((), np.float32) if value is None else numpy_helper.to_array(value).reshape(())
    return lambda shape: np.full(shape.tolist(), filling)


def _cast(node: Node) -> Function:
    to = node.attribute("to")
    return lambda x: x[...] if x.dtype == NUMERIC[to] else x.astype(NUMERIC[to])


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ValueError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b  # towards zero


def _spread(values: Array, x: Array, axis: int, block: int) -> Any:
    """Scales or zero points, so that they broadcast to x."""
    if values.size == 1:
        return values.reshape(())
    if block:
        return values.take(np.arange(x.shape[axis]) // block, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _dequantize(node: Node) -> Function:
    spread = partial(_spread, axis=node.attribute("axis", 1), block=node.attribute("block_size", 0))
    result = NUMERIC.get(node.attribute("output_dtype", 0))

    def dequantize(x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        y = x.astype(np.float32)
        if zero_point is not None:
            y -= spread(zero_point, x).astype(np.float32)
        y *= spread(scale, x)
        return y.astype(result or scale.dtype, copy=False)

    return dequantize


def quantize_weights(node: Node, result: np.dtype[Any] | None) -> Function:
    """QuantizeLinear, only for folding: training leaves the weights in floats."""
    spread = partial(_spread, axis=node.attribute("axis", 1), block=node.attribute("block_size", 0))

    def quantize(x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        if result is None or result.name not in BYTES or not x.dtype == scale.dtype == np.float32:
            raise TypeError("it is not from float32 to bytes")
        return rounded(x / spread(scale, x), result.name, 0 if zero_point is None else spread(zero_point, x))

    return quantize


def _range(start: Array, limit: Array, delta: Array) -> Any:
    if not delta.item():
        raise ValueError("its step is 0")
    count = math.ceil((limit.item() - start.item()) / delta.item())
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


def _triangle(node: Node) -> Function:
    keep = np.triu if node.attribute("upper", 1) else np.tril
    return lambda x, diagonal=None: keep(x, 0 if diagonal is None else diagonal.item())


def elementwise(function: Function) -> Callable[[Node], Function]:
    return lambda _: lambda *operands: np.asarray(function(*operands))


VIEWS: dict[str, Callable[[Node], Function]] = {
    "Identity": lambda _: itemgetter(...),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Transpose": _transpose,
    "Squeeze": _with_axes(_squeeze),
    "Unsqueeze": _with_axes(_unsqueeze),
    "Expand": lambda _: _expand,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Shape": _shape,
}
ELEMENTWISE: dict[str, Function] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "IsNaN": np.isnan,
    "Where": np.where,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
}
OPERATORS: dict[str, Callable[[Node], Function]] = {
    **VIEWS,
    **{op: elementwise(function) for op, function in ELEMENTWISE.items()},
    "Gather": _gather,
    "ConstantOfShape": _constant_of_shape,
    "Range": lambda _: _range,
    "Trilu": _triangle,
    "Cast": _cast,
    "DequantizeLinear": _dequantize,
}
# The first of an operator's inputs whose numbers decide the shape of its result.
SIZES_FROM = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split"), 1),
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
}
