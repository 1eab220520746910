"""From the arguments of a convolution's call to a checked call, and to the problem that the driver sees."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays, strides
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.kernels.drivers.convolution import Strides
from brgemm.primitives.common.checks import check_broadcasts, check_out, read_floats
from brgemm.primitives.common.operation import Call
from brgemm.primitives.convolution.filters import POINTWISE, Filters, Slide
from brgemm.strides import Sizes


class Steps(NamedTuple):
    """Bytes along one axis, in each operand. They are 0 if there is no `add`."""

    src: int = 0
    out: int = 0
    add: int = 0


@dataclass(frozen=True)
class Axis:
    inputs: int
    steps: Steps
    slide: Slide = POINTWISE

    @property
    def outputs(self) -> int:
        return self.slide.outputs(self.inputs)

    @property
    def is_unit(self) -> bool:
        return self.inputs == 1 and self.slide == POINTWISE


UNIT = Axis(1, Steps())


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    images: Axis
    height: Axis
    width: Axis
    channel_steps: Steps
    groups: int
    in_channels: int  # of a group
    out_channels: int
    src: str  # types
    out: str
    add_size: int  # bytes an element, or 0

    @property
    def taps(self) -> int:
        return self.height.slide.kernel * self.width.slide.kernel

    @property
    def multiply_adds(self) -> int:
        pixels = self.images.outputs * self.height.outputs * self.width.outputs
        return pixels * self.groups * self.out_channels * self.in_channels * self.taps

    @property
    def channels_last(self) -> bool | None:
        """Whether the epilogue runs along channels or else pixels. None if out and add allow neither."""
        sizes = arrays.dtype_of(self.out).itemsize, self.add_size
        along_pixels, along_channels = (
            steps[1:] == sizes for steps in (self.width.steps, self.channel_steps)
        )
        if along_pixels and self.width.outputs > 1:
            return False
        if along_channels or self.out_channels == 1:
            return True
        return False if self.width.outputs == 1 else None

    def packed_strides(self) -> dict[str, bytes]:
        """Of src, out and add, as the drivers read them."""
        axes = self.images.steps, self.channel_steps, self.height.steps, self.width.steps
        return {
            name: Strides.pack(image=image, channel=channel, line=line, pixel=pixel)
            for name, image, channel, line, pixel in zip(Steps._fields, *axes, strict=True)
        }

    def __str__(self) -> str:
        sizes = " x ".join(str(axis.inputs) for axis in (self.images, self.height, self.width))
        channels = f"{self.groups} x {self.in_channels} to {self.out_channels} channels"
        return f"convolution of {sizes} pixels, {channels}, {self.taps} taps"


@dataclass(frozen=True, kw_only=True)
class ConvolutionCall(Call):
    filters: Filters
    src: Array
    add: Array | None  # not yet broadcast

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.filters.slides)

    def __str__(self) -> str:
        return f"{self.src.shape} to {super().__str__()}"

    def problem(self, out_strides: Sizes) -> Problem | None:
        """None if the result, or `add`, would lie in a way that the epilogue cannot follow."""
        filters, src, add = self.filters, self.src, self.add
        add_strides = (0,) * src.ndim if add is None else np.broadcast_to(add, self.shape).strides
        steps = [Steps(*along) for along in zip(src.strides, out_strides, add_strides, strict=True)]
        spatial = [
            Axis(src.shape[i], steps[i], slide)
            for i, slide in enumerate(filters.slides, self.channel_axis + 1)
        ]
        images = Axis(len(src), steps[0]) if src.ndim > -self.channel_axis else UNIT
        images, height, width = _simplified(images, *[UNIT, *spatial][-2:])
        problem = Problem(
            images=images,
            height=height,
            width=width,
            channel_steps=steps[self.channel_axis],
            groups=filters.groups,
            in_channels=filters.in_channels // filters.groups,
            out_channels=filters.out_channels // filters.groups,
            src=arrays.type_name(src.dtype),
            out=arrays.type_name(self.dtype),
            add_size=0 if add is None else add.itemsize,
        )
        return None if problem.channels_last is None else problem


def _simplified(*axes: Axis) -> list[Axis]:
    """The images, height and width, arranged so that lines are long and blocks of them large.

    Pointwise axes that follow each other in memory become one. Axes of one position are dropped.
    """
    kept: list[Axis] = []
    for axis in axes:
        if axis.is_unit:
            continue
        follows = Steps(*(step * axis.inputs for step in axis.steps))
        if kept and kept[-1].slide == axis.slide == POINTWISE and kept[-1].steps == follows:
            kept[-1] = replace(axis, inputs=kept[-1].inputs * axis.inputs)
        else:
            kept.append(axis)
    return [UNIT, UNIT, UNIT, *kept][-3:]


def check_call(filters: Filters, src: Any, *, out: Any, add: Any) -> ConvolutionCall:
    src = read_floats("src", src, filters.data.dtype)
    axis = -1 - len(filters.slides)
    if src.ndim not in (-axis, 1 - axis) or src.shape[axis] != filters.in_channels:
        sizes = f"{filters.in_channels}, {'height, ' * (len(filters.slides) - 1)}width"
        raise invalid(
            "the shape of src", src.shape, f"must be (images, {sizes}) or ({sizes}), whatever its strides"
        )
    inputs = src.shape[axis + 1 :]
    outputs = [slide.outputs(size) for slide, size in zip(filters.slides, inputs, strict=True)]
    if min(*inputs, *outputs) < 1:
        kernel = tuple(slide.reach + 1 for slide in filters.slides)
        raise invalid(
            "the shape of src", src.shape, f"must have pixels, and when padded must hold a kernel of {kernel}"
        )
    shape = (*src.shape[:axis], filters.out_channels, *outputs)
    dtype = filters.data.dtype if filters.type == "float64" else src.dtype
    add = None if add is None else _read_add(add, shape, dtype)
    call = ConvolutionCall(
        inputs=(src, add, filters.data, filters.bias_or_zeros),
        out=check_out(out, shape, dtype),
        shape=shape,
        dtype=dtype,
        multiply_adds=math.prod(shape) * math.prod(filters.shape[1:]),
        order=_channels_last(src.ndim, axis) if _has_channels_last(src, axis) else None,
        filters=filters,
        src=src,
        add=add,
    )
    if add is not None and call.multiply_adds and not call.problem(call.result_strides):
        add = _along_fastest_axis(add, call)
        call = replace(call, inputs=(src, add, *call.inputs[2:]), add=add)
    return call


def _has_channels_last(src: Array, axis: int) -> bool:
    spatial = [abs(src.strides[i]) for i in range(axis + 1, 0) if src.shape[i] > 1]
    return src.shape[axis] > 1 and bool(spatial) and 0 < abs(src.strides[axis]) < min(spatial)


def _channels_last(ndim: int, axis: int) -> Sizes:
    return (*range(ndim + axis), *range(ndim + axis + 1, ndim), ndim + axis)


def _along_fastest_axis(add: Array, call: Call) -> Array:
    """A copy of `add` that lies as a new result does. Its other axes still broadcast."""
    sizes = [*[1] * (len(call.shape) - add.ndim), *add.shape]
    fastest = [axis for axis in call.order or range(len(sizes)) if call.shape[axis] > 1][-1]
    sizes[fastest] = call.shape[fastest]
    copy: Array = np.ndarray(sizes, add.dtype, strides=strides.dense(tuple(sizes), add.itemsize, call.order))
    copy[...] = add
    return copy


def _read_add(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """In the result's type, or else in one that the sums have."""
    working = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    add = read_floats("add", value, working)
    check_broadcasts("add", add, shape)
    return add if add.dtype == dtype else arrays.cast(add, working)
