"""From the arguments of a convolution's call to a checked call, and to the problem that the driver sees."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays, strides
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import BYTES, TABLE
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.kernels.drivers.convolution import Strides
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.primitives.common.checks import check_broadcasts, check_out, read_floats
from brgemm.primitives.common.operation import Call
from brgemm.primitives.common.options import Options
from brgemm.primitives.convolution.filters import POINTWISE, Filters, Slide
from brgemm.primitives.convolution.packing import Packing
from brgemm.primitives.weights.sums import check_integers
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
    add_first: bool  # before the activation
    packing: Packing

    @property
    def taps(self) -> int:
        return self.height.slide.kernel * self.width.slide.kernel

    @property
    def outputs(self) -> int:
        return (
            self.images.outputs * self.height.outputs * self.width.outputs * self.groups * self.out_channels
        )

    @property
    def multiply_adds(self) -> int:
        return self.outputs * self.in_channels * self.taps

    @property
    def columns(self) -> int:
        """The channels that lanes run along."""
        return self.groups if self.packing.across_groups else self.out_channels

    @property
    def repeats(self) -> int:
        """The sets of such columns, in all images."""
        return self.images.inputs * (1 if self.packing.across_groups else self.groups)

    @property
    def operand_size(self) -> int:
        """Of a weight, and of a staged element."""
        return ELEMENTS[self.packing.type].size

    @property
    def src_last(self) -> bool:
        """Whether a pixel's channels lie side by side in src."""
        return self.channel_steps.src == ELEMENTS[self.src].size

    @property
    def out_last(self) -> bool:
        return self.channel_steps.out == ELEMENTS[self.out].size

    @property
    def is_matrix(self) -> bool:
        """Whether each output is the product of one pixel of src, as it lies."""
        slides = self.height.slide, self.width.slide
        return self.src_last and self.taps == 1 and not any(x.before or x.after for x in slides)

    @property
    def channels_last(self) -> bool | None:
        """Whether the epilogue runs along channels or else pixels. None if out and add allow neither."""
        sizes = arrays.dtype_of(self.out).itemsize, self.add_size
        along_pixels, along_channels = (
            steps[1:] == sizes for steps in (self.width.steps, self.channel_steps)
        )
        if along_pixels and self.width.outputs > 1:
            return False
        if along_channels or self.columns == 1:
            return True
        return False if self.width.outputs == 1 else None

    def packed_strides(self) -> dict[str, bytes]:
        """Of src, out and add, as the drivers read them."""
        axes = self.images.steps, self.channel_steps, self.height.steps, self.width.steps
        return {
            name: Strides.pack(image=image, channel=channel, line=line, pixel=pixel)
            for name, image, channel, line, pixel in zip(Steps._fields, *axes, strict=True)
        }

    def finish(self, options: Options) -> Finish:
        name = activations.split(options.activation)[0]
        return Finish(accumulator(self.src), self.out, name, options.target.tuning.lmul)

    def settings(self, options: Options) -> bytes:
        return FinishSettings.of(options.activation, options.out_zero_point, add_first=self.add_first)

    def __str__(self) -> str:
        sizes = " x ".join(str(axis.inputs) for axis in (self.images, self.height, self.width))
        channels = f"{self.groups} x {self.in_channels} to {self.out_channels} channels"
        return f"convolution of {sizes} pixels, {channels}, {self.taps} taps"


@dataclass(frozen=True, kw_only=True)
class ConvolutionCall(Call):
    filters: Filters
    src: Array
    add: Array | None  # not yet broadcast
    add_first: bool

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.filters.slides)

    @property
    def channels_last(self) -> Sizes:
        """That order of the result's axes."""
        *before, channels = range(len(self.shape) + self.channel_axis + 1)
        return *before, *range(channels + 1, len(self.shape)), channels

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
            out_channels=filters.oc // filters.groups,
            src=arrays.type_name(src.dtype),
            out=arrays.type_name(self.dtype),
            add_size=0 if add is None else add.itemsize,
            add_first=self.add_first,
            packing=filters.packing,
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


def check_call(
    filters: Filters, options: Options, src: Any, *, out: Any, add: Any, add_first: bool
) -> ConvolutionCall:
    src = _read_src(src, filters)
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
    shape = (*src.shape[:axis], filters.oc, *outputs)
    src_type = arrays.type_name(src.dtype)
    result = _result_type(src_type, filters, options.out_dtype)
    check_integers(src_type, filters, options, result, {"activation": options.activation, "add": add})
    dtype = arrays.dtype_of(result)
    add = None if add is None else _read_add(add, shape, dtype)
    call = ConvolutionCall(
        inputs=(src, add, *filters.operands),
        out=check_out(out, shape, dtype),
        shape=shape,
        dtype=dtype,
        multiply_adds=math.prod(shape) * math.prod(filters.shape[1:]),
        filters=filters,
        src=src,
        add=add,
        add_first=add_first and add is not None,
    )
    if _has_channels_last(src if call.out is None else call.out, axis):
        call = replace(call, order=call.channels_last)
    if add is not None and call.multiply_adds and not call.problem(call.result_strides):
        add = _along_fastest_axis(add, call)
        call = replace(call, inputs=(src, add, *call.inputs[2:]), add=add)
    return call


def _has_channels_last(src: Array, axis: int) -> bool:
    spatial = [abs(src.strides[i]) for i in range(axis + 1, 0) if src.shape[i] > 1]
    return src.shape[axis] > 1 and bool(spatial) and 0 < abs(src.strides[axis]) < min(spatial)


def _read_src(value: Any, filters: Filters) -> Array:
    if filters.type not in BYTES:
        return read_floats("src", value, filters.data.dtype)
    src = arrays.read("src", value)
    if (type := arrays.type_name(src.dtype)) not in BYTES:
        raise invalid("the type of src", type, f"must be int8 or uint8, as wei is {filters.type}")
    return src


def _result_type(src: str, filters: Filters, out_dtype: str | None) -> str:
    if src in BYTES:
        exact, *scaled = TABLE[src, filters.type].outputs
        types, hint = ([exact], " without scale=") if filters.scale is None else (scaled, "")
    else:
        types = ["float64"] if "float64" in (src, filters.type) else [src, "float32"]
        hint = ""
    if out_dtype and out_dtype not in types:
        rule = f"must be {' or '.join(dict.fromkeys(types))} for these operands{hint}"
        raise invalid("out_dtype", out_dtype, rule)
    return out_dtype or types[0]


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
