"""From the arguments of a convolution's call to a checked call, and to the problem that the driver sees."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.kernels.drivers.convolution import Strides
from brgemm.primitives.common.strips import check_out, kernels_can_write, read_floats
from brgemm.primitives.convolution.filters import POINTWISE, Filters, Slide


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
        return f"{sizes} pixels, {channels}, {self.taps} taps"


@dataclass(frozen=True)
class Call:
    filters: Filters
    src: Array
    add: Array | None  # as it was given, not yet broadcast
    out: Array | None
    shape: tuple[int, ...]  # of the result
    dtype: np.dtype[Any]

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.filters.slides)

    def new_result(self) -> Array:
        """With its channels last in memory, if src has them so."""
        src, axis = self.src, self.channel_axis
        spatial = [abs(src.strides[i]) for i in range(axis + 1, 0) if src.shape[i] > 1]
        if src.shape[axis] == 1 or not spatial or not 0 < abs(src.strides[axis]) < min(spatial):
            return np.empty(self.shape, self.dtype)
        last = (*self.shape[:axis], *self.shape[axis + 1 :], self.shape[axis])
        return np.moveaxis(np.empty(last, self.dtype), -1, axis)

    def with_add_like(self, result: Array) -> "Call":
        """With a copy of `add` that lies as `result` does."""
        assert self.add is not None
        add = np.empty_like(result, self.add.dtype)
        add[...] = self.add
        return replace(self, add=add)

    def problem(self, result: Array) -> Problem | None:
        """For writing `result`; or None if it, or `add`, lies in a way that the epilogue cannot follow."""
        filters, src, add = self.filters, self.src, self.add
        add_strides = (0,) * src.ndim if add is None else np.broadcast_to(add, self.shape).strides
        steps = [Steps(*along) for along in zip(src.strides, result.strides, add_strides, strict=True)]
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
        return problem if problem.channels_last is not None and kernels_can_write(result) else None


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


def check_call(filters: Filters, src: Any, *, out: Any, add: Any) -> Call:
    src, axis = read_floats("src", src, filters.data.dtype), -1 - len(filters.slides)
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
    return Call(
        filters=filters,
        src=src,
        add=None if add is None else _read_add(add, shape, dtype),
        out=None if out is None else check_out(out, shape, dtype),
        shape=shape,
        dtype=dtype,
    )


def _read_add(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """In the result's type, or else in one that the sums have."""
    working = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    add = read_floats("add", value, working)
    sizes = zip(reversed(add.shape), reversed(shape), strict=False)
    if add.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise invalid("the shape of add", add.shape, f"must broadcast to {shape}")
    return add if add.dtype == dtype else arrays.cast(add, working)
