"""What a convolution owns: its packed weights, and how they move over an image."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError, choice, integer, invalid
from brgemm.isa.capabilities import BYTES, FLOATS
from brgemm.isa.elements import element
from brgemm.isa.targets import Target
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.descriptor import MAX_SIZE
from brgemm.primitives.common.checks import read_floats
from brgemm.primitives.common.options import Options
from brgemm.primitives.convolution.packing import Packing, kept_type
from brgemm.primitives.weights import storage
from brgemm.primitives.weights.stored import Weights, zero_operand
from brgemm.strides import Sizes

PACKED_FORMAT, PLAIN_FORMAT = 1, 2  # of files
TYPES = (*FLOATS, "float64", *BYTES)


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


@dataclass(frozen=True, kw_only=True)
class Filters(Weights):
    """Weights whose `data` is flat, and lies as `packing` says."""

    groups: int
    slides: tuple[Slide, ...]  # one for each spatial axis
    packing: Packing

    @classmethod
    def of(
        cls,
        plain: Weights,
        target: Target,
        *,
        stride: object,
        padding: object,
        dilation: object,
        groups: object,
    ) -> Self:
        """Checks the options, and packs a copy of weights that `check_weights` gave."""
        count = _check_groups(groups, plain.oc)
        slides = _check_slides(plain.shape[2:], stride, padding, dilation)
        return cls._packed(plain, count, slides, Packing.of(target, plain, count))

    @classmethod
    def _packed(cls, plain: Weights, groups: int, slides: tuple[Slide, ...], packing: Packing) -> Self:
        values = arrays.cast(plain.data, np.dtype(packing.type))
        if plain.zero_point is not None:
            values = values - plain.zero_point[:, None]
        data = packing.pack(values.reshape(plain.shape), groups)
        sums = values.sum(axis=1, dtype=np.int32) if packing.for_unit else None
        return cls(
            **{**vars(plain), "data": data, "sums": sums}, groups=groups, slides=slides, packing=packing
        )

    @property
    def in_channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def operands(self) -> tuple[Array | None, ...]:
        """The driver's, from the weights on."""
        sums = np.int32 if element(self.type).is_byte else self.data.dtype
        bias = np.zeros(self.oc, sums) if self.bias is None else self.bias
        if self.sums is not None:  # src keeps its zero point. If this wraps round, the products wrap it back
            bias = bias - np.int32(self.src_zero_point) * self.sums
        return (
            self.data,
            self.packing.by_column(bias, self.groups),
            self.scale,
            zero_operand(self.src_zero_point),
        )

    def unpacked(self) -> Array:
        """As they are kept, in the shape that the caller gave."""
        return self.packing.unpack(self.data, self.shape, self.groups)

    def plain(self) -> Weights:
        """As the caller gave them."""
        values = self.unpacked().reshape(self.oc, -1)
        if self.zero_point is not None:
            values += self.zero_point[:, None]
        same = {field.name: getattr(self, field.name) for field in fields(Weights)}
        return replace(Weights(**same), data=arrays.cast(values, arrays.dtype_of(self.type)))

    def matrix(self, channels: slice = slice(None)) -> Array:
        return self.plain().data[channels]

    def dequantize(self) -> Array:
        return self.plain().dequantize()

    def with_bias(self, value: object, list_type: np.dtype[Any] | None = None) -> Self:
        return replace(self, bias=_check_bias(self, value))

    def for_target(self, target: Target) -> Self:
        packing = Packing.of(target, self, self.groups)
        return (
            self if packing == self.packing else self._packed(self.plain(), self.groups, self.slides, packing)
        )

    def to_records(self, options: Options) -> list[Array]:
        """Dense floats are stored packed, so that they can be mapped. Others follow as an inner product."""
        header = {"groups": self.groups, "slides": [astuple(slide) for slide in self.slides]}
        if element(self.type).is_byte or self.packing.across_groups or options.out_dtype:
            header |= {"brgemm_convolution": PLAIN_FORMAT}
            records = storage.to_records(self.plain(), options)
        else:
            header |= {"brgemm_convolution": PACKED_FORMAT, "shape": self.shape, "type": self.type}
            header |= {"strip": self.packing.strip, "activation": activations.split(options.activation)}
            records = [self.data] if self.bias is None else [self.data, self.bias]
        return [np.frombuffer(json.dumps(header).encode(), np.uint8), *records]

    @classmethod
    def from_records(cls, records: Iterable[Array]) -> tuple[Self, dict[str, Any]]:
        """Kernels trust the sizes, so all are checked again."""
        text, *rest = records
        header = json.loads(text.tobytes())
        if "brgemm_convolution" not in header:
            raise ValueError("it does not hold a convolution")
        if (format := header["brgemm_convolution"]) not in (PACKED_FORMAT, PLAIN_FORMAT):
            raise UnsupportedError(
                f"the convolution has format version {format}; this release reads up to {PLAIN_FORMAT}"
            )
        stored, settings = (
            storage.from_records(rest) if format == PLAIN_FORMAT else _from_packed(header, rest)
        )
        _check_shape(stored.shape, stored.type)
        _, stride, dilation, before, after = zip(*header["slides"], strict=True)
        slides = _check_slides(stored.shape[2:], stride, list(zip(before, after, strict=True)), dilation)
        groups = _check_groups(header["groups"], stored.oc)
        packing = Packing(integer("strip", header.get("strip", 0), 0, MAX_SIZE), kept_type(stored.type))
        if format == PLAIN_FORMAT:
            filters = cls._packed(replace(stored, data=stored.matrix()), groups, slides, packing)
        else:
            filters = cls(**vars(stored), groups=groups, slides=slides, packing=packing)
        return filters.with_bias(stored.bias), settings


def _from_packed(header: dict[str, Any], records: list[Array]) -> tuple[Weights, dict[str, Any]]:
    data, *bias = records
    shape = tuple(integer("a size", size, 1, MAX_SIZE) for size in header["shape"])
    type = choice("type", header["type"], (*FLOATS, "float64"))
    if data.shape != (math.prod(shape),) or data.dtype != kept_type(type):
        raise ValueError("its weights do not match its header")
    weights = Weights(np.require(data, requirements=["C", "A"]), shape, type, type, bias[0] if bias else None)
    return weights, {"activation": activations.join(*header["activation"])}


def check_weights(wei: Any, bias: Any, **integers: Any) -> Weights:
    """`integers` are as for `Weights.check`."""
    data = arrays.read_whole("wei", wei, arrays.FLOAT32)
    _check_shape(data.shape, arrays.type_name(data.dtype))
    weights = Weights.check(data, **integers)
    return replace(weights, bias=_check_bias(weights, bias))


def _check_shape(shape: Sizes, type: str) -> None:
    if type not in TYPES:
        raise invalid("the type of wei", type, f"must be one of {', '.join(TYPES)}")
    if len(shape) not in (3, 4) or 0 in shape:
        rule = "must be (OC, IC / groups, width) or (OC, IC / groups, height, width), with no size 0"
        raise invalid("the shape of wei", shape, rule)


def _check_bias(weights: Weights, value: object) -> Array | None:
    """A copy, in the type of the sums."""
    if value is None:
        return None
    if element(weights.type).is_byte:
        bias = arrays.read_whole("bias", value)
        sums = np.dtype(np.int32)
        if bias.dtype.kind not in "iu":
            raise invalid("the type of bias", arrays.type_name(bias.dtype), "must be an integer, as wei's is")
    else:
        sums = np.dtype(kept_type(weights.type))
        bias = read_floats("bias", value, sums)
    checked = Weights.with_bias(weights, bias).summed_in(sums.name).bias
    assert checked is not None
    return np.array(arrays.cast(checked, sums))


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
