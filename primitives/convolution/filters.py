"""What a convolution owns: its weights, packed in strips, and how they move over an image."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError, choice, integer, invalid
from brgemm.isa.capabilities import FLOATS
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.kernels.micro.descriptor import MAX_SIZE
from brgemm.primitives.common.checks import read_floats

FORMAT = 1


@dataclass(frozen=True)
class Slide:
    """How the kernel moves along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.kernel - 1) * self.dilation

    def outputs(self, inputs: int) -> int:
        return (self.before + inputs + self.after - self.reach - 1) // self.stride + 1


POINTWISE = Slide()  # each output reads the input at its own position


@dataclass(frozen=True, eq=False)
class Filters:
    """`data` is flat: for each group, for each strip of output channels, (taps, input channels, columns)."""

    shape: tuple[int, ...]  # as the caller gave them
    type: str  # the same. They are kept as float32, unless it is float64
    groups: int
    slides: tuple[Slide, ...]  # one for each spatial axis
    strip: int  # columns in a whole one
    data: Array
    bias: Array | None

    @classmethod
    def check(
        cls,
        wei: Any,
        bias: Any,
        *,
        stride: object,
        padding: object,
        dilation: object,
        groups: object,
        strip: int,
    ) -> Self:
        weights = arrays.copyable("wei", read_floats("wei", wei))
        if weights.ndim not in (3, 4) or not weights.size:
            rule = "must be (OC, IC / groups, width) or (OC, IC / groups, height, width), with no size 0"
            raise invalid("the shape of wei", weights.shape, rule)
        count = _check_groups(groups, len(weights))
        slides = _check_slides(weights.shape[2:], stride, padding, dilation)
        type = arrays.type_name(weights.dtype)
        data = _pack(arrays.cast(weights, _kept_as(type)), count, strip)
        return cls(weights.shape, type, count, slides, strip, data, None).with_bias(bias)

    @property
    def in_channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.shape[0]

    @property
    def bias_or_zeros(self) -> Array:
        return np.zeros(self.out_channels, np.float32) if self.bias is None else self.bias

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.data, self.bias) if x is not None)

    def dequantize(self) -> Array:
        return arrays.cast(self.unpacked(), arrays.FLOAT32)

    def with_bias(self, bias: Any) -> Self:
        if bias is None:
            return replace(self, bias=None)
        values = read_floats("bias", bias, self.data.dtype)
        if values.shape != (self.out_channels,):
            raise invalid("the shape of bias", values.shape, f"must be ({self.out_channels},)")
        return replace(self, bias=np.array(arrays.cast(values, self.data.dtype)))

    def in_strips_of(self, strip: int) -> Self:
        if strip == self.strip:
            return self
        return replace(self, strip=strip, data=_pack(self.unpacked(), self.groups, strip))

    def unpacked(self) -> Array:
        """A new array, in the shape that the caller gave."""
        weights = np.empty(self.shape, self.data.dtype)
        for packed, plain in _strips(self.data, weights, self.groups, self.strip):
            plain[...] = packed
        return weights

    def to_records(self, activation: Activation) -> list[Array]:
        header = {
            "brgemm_convolution": FORMAT,
            **{name: getattr(self, name) for name in ("shape", "type", "groups", "strip")},
            "slides": [astuple(slide) for slide in self.slides],
            "activation": activations.split(activation),
        }
        bias = [] if self.bias is None else [self.bias]
        return [np.frombuffer(json.dumps(header).encode(), np.uint8), self.data, *bias]

    @classmethod
    def from_records(cls, records: Iterable[Array]) -> tuple[Self, dict[str, Any]]:
        """Kernels trust the sizes, so all are checked again."""
        text, data, *bias = records
        header = json.loads(text.tobytes())
        if "brgemm_convolution" not in header:
            raise ValueError("it does not hold a convolution")
        if (format := header["brgemm_convolution"]) != FORMAT:
            raise UnsupportedError(
                f"the convolution has format version {format}; this release reads {FORMAT}"
            )
        shape = tuple(integer("a size", size, 1, MAX_SIZE) for size in header["shape"])
        type = choice("type", header["type"], (*FLOATS, "float64"))
        if len(shape) not in (3, 4) or data.shape != (math.prod(shape),) or data.dtype != _kept_as(type):
            raise ValueError("its weights do not match its header")
        _, stride, dilation, before, after = zip(*header["slides"], strict=True)
        slides = _check_slides(shape[2:], stride, list(zip(before, after, strict=True)), dilation)
        groups, strip = (
            _check_groups(header["groups"], shape[0]),
            integer("strip", header["strip"], 0, MAX_SIZE),
        )
        filters = cls(shape, type, groups, slides, strip, np.require(data, requirements=["C", "A"]), None)
        settings = {"activation": activations.join(*header["activation"])}
        return filters.with_bias(bias[0] if bias else None), settings


def _kept_as(type: str) -> np.dtype[Any]:
    return np.dtype(np.float64 if type == "float64" else np.float32)


def _strips(data: Array, weights: Array, groups: int, strip: int) -> Iterator[tuple[Array, Array]]:
    """Matching views of the packed and the plain weights: of the whole strips, and of the narrower last ones.

    A `strip` of 0 has no limit. Each view is (groups, strips, columns, input channels, *kernel).
    """
    channels, filter = len(weights) // groups, weights.shape[1:]
    width, packed, plain = (
        strip or channels,
        data.reshape(groups, -1),
        weights.reshape(groups, channels, *filter),
    )
    whole = channels - channels % width
    for first, stop, columns in ((0, whole, width), (whole, channels, channels - whole)):
        if stop > first:
            part = packed[:, first * math.prod(filter) : stop * math.prod(filter)]
            part = part.reshape(groups, -1, *filter[1:], filter[0], columns)
            yield (
                np.moveaxis(part, (-1, -2), (2, 3)),
                plain[:, first:stop].reshape(groups, -1, columns, *filter),
            )


def _pack(weights: Array, groups: int, strip: int) -> Array:
    data = arrays.aligned(weights.nbytes).view(weights.dtype)
    for packed, plain in _strips(data, weights, groups, strip):
        packed[...] = plain
    return data


def _check_groups(groups: object, out_channels: int) -> int:
    count = integer("groups", groups, 1, MAX_SIZE)
    if out_channels % count:
        raise invalid("groups", groups, f"must divide the {out_channels} output channels")
    return count


def _spread(name: str, value: Any, count: int) -> Sequence[Any]:
    """`count` values, from as many or from one."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise invalid(name, value, f"must be one value{f', or {count}' if count > 1 else ''}")
    return list(values) * (count // len(values))


def _check_slides(
    kernel: Sequence[int], stride: object, padding: object, dilation: object
) -> tuple[Slide, ...]:
    strides, dilations = (
        [integer(name, x, 1, MAX_SIZE) for x in _spread(name, value, len(kernel))]
        for name, value in (("stride", stride), ("dilation", dilation))
    )
    slides = [Slide(*values) for values in zip(kernel, strides, dilations, strict=True)]
    if not isinstance(padding, str):
        ends = [_spread("padding", x, 2) for x in _spread("padding", padding, len(kernel))]
    elif choice("padding", padding, ("same", "valid")) == "valid":
        return tuple(slides)
    elif max(strides) > 1:
        raise invalid("padding", padding, "needs a stride of 1")
    else:
        ends = [(slide.reach // 2, slide.reach - slide.reach // 2) for slide in slides]
    return tuple(
        replace(
            slide,
            before=integer("padding", before, 0, MAX_SIZE),
            after=integer("padding", after, 0, MAX_SIZE),
        )
        for slide, (before, after) in zip(slides, ends, strict=True)
    )
