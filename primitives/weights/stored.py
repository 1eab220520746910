"""Checked weights, with what belongs to each output channel."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import QUANTIZED, has_integer_sums
from brgemm.isa.elements import element, limits
from brgemm.isa.formats import BLOCK_FORMATS, BlockFormat
from brgemm.primitives.common import options
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.layout import Layout, Panels, layouts_of


@dataclass(frozen=True)
class Weights:
    data: Array  # a row for each output channel, in any strides; or (panels, rows, panel) once packed
    shape: tuple[int, ...]  # as the user gave them
    type: str  # as the capability table names them
    format: str
    bias: Array | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    src_zero_point: int = 0
    sums: Array | None = None  # of each channel's bytes, if they are packed in words

    @classmethod
    def check(
        cls,
        wei: object,
        bias: object = None,
        *,
        scale: object = None,
        zero_point: object = None,
        src_zero_point: object = None,
        list_type: np.dtype[Any] | None = None,
    ) -> "Weights":
        """`list_type` is the type that lists of numbers take."""
        data = arrays.read("wei", wei, list_type)
        if not 2 <= data.ndim <= 5:
            raise invalid("the shape of wei", data.shape, "must have 2 to 5 dimensions, OC first")
        if data.ndim > 2 or not data.size:  # flattening may copy
            arrays.copyable("wei", data)
        type = arrays.type_name(data.dtype)
        weights = cls(data.reshape(len(data), math.prod(data.shape[1:])), data.shape, type, type)
        weights = weights.with_bias(bias, list_type)
        return weights.requantized(scale=scale, zero_point=zero_point, src_zero_point=src_zero_point)

    @classmethod
    def in_blocks(
        cls, data: Array, shape: tuple[int, ...], format: BlockFormat, scale: Array | None
    ) -> "Weights":
        """Quantised ones. `scale` is each channel's, which the epilogue applies."""
        return cls(data, shape, type_in_blocks(format), format.name, scale=scale)

    def check_compute(self, compute: str | None) -> None:
        format = BLOCK_FORMATS.get(self.format)
        if compute and not (format and format.has_integers):
            found = format.levels if format else self.type
            raise invalid(
                "compute", compute, f"needs quantize= or integer QuantizedWeights, and wei is {found}"
            )

    def requantized(self, *, scale: object, zero_point: object = None, src_zero_point: object) -> Self:
        """With other integer parameters. None keeps the present one."""
        given = {"scale": scale, "wei_zero_point": zero_point, "src_zero_point": src_zero_point}
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if value is None:
                continue
            values = arrays.read_whole(name, value)
            if not has_integer_sums(self.type):
                if name == "scale" or values.any():
                    raise invalid(
                        name, value, f"is only for int8, uint8 and int16 operands, and wei is {self.type}"
                    )
            elif name != "scale" and not element(self.type).is_byte:
                if values.any():
                    raise invalid(name, value, f"is only for int8 and uint8, and wei is {self.type}")
            elif name == "src_zero_point":
                changes[name] = options.zero_point(name, values)
            elif name == "scale":
                if values.dtype.kind == "c" or not np.isfinite(values := arrays.cast(values, FLOAT32)).all():
                    raise invalid(name, value, "must be real, and finite in float32")
                changes[name] = self._per_channel(name, values)
            else:
                zeros = self._per_channel(name, _integers(name, values, self.type)).astype(np.int16)
                changes["zero_point"] = zeros if zeros.any() else None
        return replace(self, **changes) if changes else self

    def _per_channel(self, name: str, values: Array) -> Array:
        if values.size != 1 and values.shape != (self.oc,):
            raise invalid(
                f"the shape of {name}", values.shape, f"must be one value, or ({self.oc},) for each OC"
            )
        return arrays.copyable(name, np.broadcast_to(values.reshape(-1), self.oc)).copy()

    def with_bias(self, value: object, list_type: np.dtype[Any] | None = None) -> "Weights":
        if value is None:
            return replace(self, bias=None)
        bias = arrays.read_whole("bias", value, list_type)
        if bias.shape != (self.oc,):
            raise invalid("the shape of bias", bias.shape, f"must be ({self.oc},), one value for each OC")
        if element(self.type).is_byte and bias.dtype.kind in "iu":  # only int16 src can use more than int32
            bias = _integers("bias", bias, "int32" if _fits(bias, "int32") else "int64")
        elif element(arrays.type_name(bias.dtype)).is_float:
            bias = arrays.cast(bias, FLOAT32)
        return replace(self, bias=np.ascontiguousarray(bias))

    def summed_in(self, sums: str) -> "Weights":
        """With an integer bias in the type of integer sums."""
        if self.bias is None or self.bias.dtype.kind not in "iu" or not element(sums).is_integer:
            return self
        return replace(self, bias=_integers("bias", self.bias, sums))

    @property
    def oc(self) -> int:
        return self.shape[0]

    @property
    def ic(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return layouts_of(self.data, self.format)

    @property
    def nbytes(self) -> int:
        held = self.data, self.bias, self.scale, self.zero_point, self.sums
        return sum(x.nbytes for x in held if x is not None)

    def rows(self, channels: slice = slice(None)) -> Array:
        """The stored row of each of those output channels, out of any panels."""
        panels = [layout for layout in self.layouts if isinstance(layout, Panels)]
        return panels[0].rows(self.data, self.oc, channels) if panels else self.data[channels]

    def matrix(self, channels: slice = slice(None)) -> Array:
        """Their weights, before any zero point and scale of a whole channel."""
        return codec.decode(self.rows(channels), self.format, self.ic)

    def values(self, channels: slice) -> Array:
        """Their weights as float32, with the zero point and the scale applied."""
        values = arrays.cast(self.matrix(channels), FLOAT32)
        with np.errstate(over="ignore", under="ignore"):
            if self.zero_point is not None:
                values = values - self.zero_point[channels, None]
            return values if self.scale is None else values * self.scale[channels, None]

    def dequantize(self) -> Array:
        """As float32, in the shape that the user gave."""
        result = np.empty((self.oc, self.ic), np.float32)
        for chunk in codec.chunks(self.oc, self.ic):
            result[chunk] = self.values(chunk)
        return result.reshape(self.shape)


def type_in_blocks(format: BlockFormat) -> str:
    """The capability table's name for weights in a block format."""
    return QUANTIZED["int8" if format.stored_bits == 8 else "int4"]


@functools.cache
def zero_operand(zero_point: int) -> Array | None:
    """src's zero point, as the driver takes it."""
    return np.array([zero_point], np.int16) if zero_point else None


def _fits(values: Array, type: str) -> bool:
    low, high = limits(type)
    return low <= int(values.min(initial=0)) and int(values.max(initial=0)) <= high


def _integers(name: str, values: Array, type: str) -> Array:
    if values.dtype != type and (values.dtype.kind not in "iu" or not _fits(values, type)):
        raise invalid(name, values.tolist(), f"must hold integers that fit {type}")
    return values.astype(type, copy=False)
