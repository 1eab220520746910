"""Pooling, resizing and padding. A form on which ONNX and ONNX Runtime disagree is left."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import calling, integers
from brgemm.frontends.onnx.patterns.convolutions import same_padding, stated_padding
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task, Tensor
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.drivers.images import Windows
from brgemm.primitives.images import windows
from brgemm.primitives.images.operation import Resample
from brgemm.primitives.images.windows import Pad, Parts, Pool, Rule
from brgemm.primitives.rows.functions import translate
from brgemm.primitives.rows.levels import Levels
from brgemm.strides import Sizes

Rules = dict[int, Rule]  # by axis
OVERHANG_FROM = 19  # the opset. Before it, ONNX Runtime counts a window's overhang as padding
TIE = 1e-6  # to ONNX Runtime, a coordinate so near to halfway is halfway
# Where in src a result lies, from its position, the scale and the two sizes. All are float32.
COORDINATES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda x, scale, *_: x / scale,
    "half_pixel": lambda x, scale, *_: (x + 0.5) / scale - 0.5,
    "tf_half_pixel_for_nn": lambda x, scale, *_: (x + 0.5) / scale,
    "pytorch_half_pixel": lambda x, scale, _, outputs: ((x + 0.5) / scale - 0.5) * (outputs > 1),
    "align_corners": lambda x, _, inputs, outputs: x * (inputs - 1) / max(outputs - 1, np.float32(1)),
}
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + TIE),
}

_function = functools.lru_cache(256)(calling.function)


class _Step(Chain):
    """One node's task. Between a DequantizeLinear and a QuantizeLinear, it reads and writes their bytes."""

    def __init__(self, context: Context, node: Node) -> None:
        super().__init__(context, node)
        self.src = node.input(0)
        self.levels: tuple[Levels, Levels] | None = None  # of src, and of the result
        graph = self.graph
        last = None
        if "QLinear" in node.op:
            before = integers.quantized(graph, *map(node.input, (0, 1, 2)))
            after = integers.quantized(graph, self.result, node.input(3), node.input(4))
        elif (before := integers.dequantized(graph, self.src)) and (last := self.next("QuantizeLinear")):
            after = integers.quantized(graph, last.output(0), last.input(1), last.input(2))
        else:
            return
        if before and after and before.dtype == after.dtype:
            self.src = before.name
            self.levels = before.levels, after.levels
            if last:
                self.absorb("quantize", last)
        elif not last:
            raise UnsupportedError("its input or its result lacks one constant scale and zero point")

    def resampling(self, reduction: str, rules: Callable[..., Rules], *frozen: str) -> Task:
        """`rules` takes src's shape, and then the values that `frozen` names."""
        context = self.context
        dtype = self.graph.dtype(self.src)
        if dtype is None or dtype not in integers.BYTES:
            dtype = context.float_type(self.src)
        first = later = Resample(context.options, (Parts(),), reduction)
        calling.kernel(context, first, dtype)  # which raises if the target has no kernels
        if self.levels and reduction == "sum":  # which must be rounded and saturated only once
            before, after = self.levels
            first = replace(first, scale=before.scale / after.scale, src_zero_point=before.zero_point)
            first = first.with_options(context.options_with(out_zero_point=after.zero_point))
            self.levels = None

        def run(x: Tensor, *operands: Array) -> Tensor:
            pairs = sorted(rules(x.shape, *operands).items(), key=itemgetter(0)) or [(-1, Pad((0, 0)))]
            for start in range(0, len(pairs), 2):
                x = _resampled(x, later if start else first, *zip(*pairs[start : start + 2], strict=True))
            return x

        return replace(self.running(run, *frozen), what=f"{self.nodes[0].proto.op_type}, {dtype}")

    def running(self, run: Callable[..., Tensor], *frozen: str) -> Task:
        """`run` gets src in the result's levels."""
        task = Task(self.nodes, (self.src, *frozen), (self.result,), run, frozen=frozen, fusions=self.fusions)
        if self.levels and self.levels[0] != self.levels[1]:
            before, after = self.levels
            table = before.table_to(after)
            choices = self.context.choices
            task.run = lambda x, *operands: run(translate(x, table, after.type, **choices), *operands)
        return task


def _resampled(x: Tensor, operation: Resample, axes: Sizes, rules: tuple[Rule, ...]) -> Tensor:
    """Along one or two of x's axes, whichever they are."""
    last = range(-len(axes), 0)
    x = np.moveaxis(x, axes, last)
    leading = x.shape[: -len(axes)]
    images = x.reshape(np.prod(leading[:-1]), *x.shape[-1 - len(axes) :]) if len(leading) > 2 else x
    y = _function(replace(operation, rules=rules))(images)
    return np.moveaxis(y.reshape(*leading, *y.shape[-len(axes) :]), last, axes)


def pool(context: Context, node: Node) -> list[Task]:
    kernel, mode = node.attribute("kernel_shape", []), node.attribute("auto_pad", "NOTSET")
    stride, dilation = (node.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    ceil_mode, counts_padding = (bool(node.attribute(name)) for name in ("ceil_mode", "count_include_pad"))
    stated = stated_padding(node, len(kernel))
    is_same = mode.startswith("SAME")
    if len(kernel) not in (1, 2) or context.graph.needed(node.output(1)):
        raise UnsupportedError("it is not 1-D or 2-D, or its indices are needed")
    for size, step, gap, ends in zip(kernel, stride, dilation, stated, strict=True):
        if min(size, step, gap) < 1 or not 0 <= min(ends) <= max(ends) < size:
            raise UnsupportedError("a window could hold only padding")
        if (is_same and (gap > 1 or step > size)) or (ceil_mode and mode == "VALID"):
            raise UnsupportedError("its auto_pad has no agreed meaning with its other settings")
    if ceil_mode and counts_padding and (context.graph.opset < OVERHANG_FROM or "QLinear" in node.op):
        raise UnsupportedError("it is not agreed whether a window's overhang counts as padding")
    first = 1 if node.attribute("channels_last") else 2

    def rules(shape: Sizes) -> Rules:
        if len(shape) != len(kernel) + 2:
            raise ValueError(f"its input is {shape}, and its kernel is {kernel}")
        sizes = shape[first : first + len(kernel)]
        padding = same_padding(sizes, kernel, stride, mode == "SAME_UPPER") if is_same else stated
        axes = zip(kernel, stride, padding, dilation, strict=True)
        return dict(enumerate((Pool(*axis, ceil_mode, counts_padding) for axis in axes), first))

    return [_Step(context, node).resampling("fmax" if node.op == "MaxPool" else "sum", rules)]


def global_pool(context: Context, node: Node) -> list[Task]:
    spatial = slice(1, -1) if node.attribute("channels_last") else slice(2, None)
    step = _Step(context, node)
    reduction = "max" if node.op == "GlobalMaxPool" else "sum"
    return [step.resampling(reduction, lambda shape: dict.fromkeys(range(len(shape))[spatial], Parts()))]


def spatial_mean(context: Context, node: Node) -> list[Task]:
    """A ReduceMean over two axes."""
    given = context.graph.constant(node.input(1))
    axes = tuple(node.attribute("axes", []) if given is None else given.tolist())
    if len(axes) != 2 or context.graph.dtype(node.input(0)) not in (np.float32, np.float16):
        return []
    task = _Step(context, node).resampling("sum", lambda shape: {range(len(shape))[x]: Parts() for x in axes})
    mean = task.run
    return [task if node.attribute("keepdims", 1) else replace(task, run=lambda x: mean(x).squeeze(axes))]


@dataclass(frozen=True)
class _Resized(Rule):
    """With ONNX Runtime's roundings to float32, which decide between two nearest positions."""

    size: int
    scale: np.float32
    coordinates: str
    rounding: str  # or none, for linear resizing

    def outputs(self, inputs: int) -> int:
        return self.size

    def windows(self, inputs: int, result: Array) -> Windows[ArrayLike]:
        x = COORDINATES[self.coordinates](
            np.float32(result), self.scale, *map(np.float32, (inputs, self.size))
        )
        if self.rounding:
            return windows.nearest(ROUNDINGS[self.rounding](x.astype(np.float64)), inputs)
        return windows.linear(x, inputs)


def resize(context: Context, node: Node) -> list[Task]:
    """Upsample and the first Resize have neither a choice of coordinates nor sizes."""
    graph = context.graph
    mode = node.attribute("mode", "nearest")
    axes = node.attribute("axes")
    is_old = node.op == "Upsample" or graph.opset < 11
    names = (node.input(1), "") if is_old else (node.input(2), node.input(3))
    coordinates = "asymmetric" if is_old else node.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = "" if mode == "linear" else node.attribute("nearest_mode", "round_prefer_floor")
    stated = node.attribute("scales")
    known = graph.constant(names[0])
    extras = any(map(node.attribute, ("antialias", "exclude_outside")))
    stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode not in ("nearest", "linear") or extras or not stretches:
        raise UnsupportedError("it is not plain nearest or linear resizing")
    if coordinates not in COORDINATES or rounding not in ("", *ROUNDINGS):
        raise UnsupportedError(f"its coordinates are {coordinates}, rounded by {rounding or 'nothing'}")
    if coordinates == "align_corners" and not names[1] and (known is None or (known % 1).any()):
        raise UnsupportedError("it is not agreed where the corners are, if a scale is not whole")

    def rules(shape: Sizes, scales: Any, sizes: Any) -> Rules:
        chosen = [range(len(shape))[axis] for axis in axes or range(len(shape))]
        inputs = np.array([shape[axis] for axis in chosen], np.float32)
        if sizes is not None and sizes.size:
            scales = sizes.astype(np.float32) / np.maximum(inputs, 1)
        else:
            scales = np.float32(stated) if scales is None else scales
            sizes = (scales * inputs).astype(np.int64)
        found: Rules = {}
        for axis, size, scale in zip(chosen, sizes.tolist(), scales, strict=True):
            own = ("ceil" if scale < 1 else "floor") if is_old and rounding else rounding
            if scale != 1 and (size or shape[axis]):
                found[axis] = _Resized(size, scale, coordinates, own)
        return found if (sizes != inputs).any() else {}

    return [_Step(context, node).resampling("max" if rounding else "sum", rules, *names)]


def pad(context: Context, node: Node) -> list[Task]:
    """By concatenation, so that src's producer writes it in place."""
    if (mode := node.attribute("mode", "constant")) not in Pad.MODES:
        raise UnsupportedError(f"its mode is {mode}")
    step = _Step(context, node)
    levels = step.levels and step.levels[1]
    stated_pads = node.attribute("pads")
    stated_value = np.float32(node.attribute("value", 0))

    def run(x: Tensor, pads: Any, value: Any, axes: Any) -> Tensor:
        value = np.reshape(stated_value if value is None else value, ())
        value = levels.from_floats(value) if levels else value.astype(x.dtype)
        ends = np.reshape(stated_pads if pads is None else pads, (2, -1)).T.tolist()
        for axis, (before, after) in zip(range(x.ndim) if axes is None else axes, ends, strict=True):
            if before or after:
                parts = _parts(x.swapaxes(0, axis), before, after, mode, value)
                x = np.concatenate([part.swapaxes(0, axis) for part in parts], axis)
        return x[...]

    return [replace(step.running(run, *map(node.input, (1, 2, 3))), cheap=not levels)]


def _parts(x: Tensor, before: int, after: int, mode: str, value: Array) -> list[Tensor]:
    """Of x padded along its first axis. Negative padding crops, and does so first."""

    def border(x: Tensor, count: int) -> Tensor:
        if mode == "wrap":
            return np.concatenate([x] * (count // max(1, len(x)) + 1))[::-1][:count][::-1]
        if mode == "reflect":
            return x[count:0:-1]
        return np.broadcast_to(x[:1] if mode == "edge" else value, (count, *x.shape[1:]))

    kept = x[max(0, -before) : max(0, len(x) + min(0, after))]
    size = before + len(x) + after
    first, last = (max(0, min(count, size)) for count in (before, after))
    parts = [border(kept, first), kept, border(kept[::-1], last)[::-1]]
    if sum(map(len, parts)) != size:
        raise ValueError(f"it crops or reflects more than the {len(x)} positions that there are")
    return parts
