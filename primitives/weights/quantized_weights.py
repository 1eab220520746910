"""`QuantizedWeights`: weights that are already quantised, for a layer to use exactly as they are."""

from typing import Any, NoReturn, Self

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array, ArrayLike
from brgemm.errors import InvalidArgumentError, invalid
from brgemm.integers import ceil_div
from brgemm.isa.formats import BLOCK_FORMATS, FLOAT8, GROUPED, BlockFormat
from brgemm.primitives.weights import codec, gguf
from brgemm.primitives.weights.stored import Weights
from brgemm.tensors import torch_of

BITS = (4, 8)
GROUPS = (16, 32, 64, 128)


class QuantizedWeights:
    """An (OC, IC) matrix in which each weight is `(level - zero_point) * scale`. It keeps a packed copy.

    Args:
        levels: (OC, IC), one an element: integers, or float8 (e4m3fn or e5m2). A signed type holds signed
            levels. Beside `zero_points` it may hold unsigned ones instead, as an unpacked checkpoint's does.
        scales: One for each output channel, (OC,), or for each group, (OC, groups). They are read as float32.
        zero_points: Shaped in either of those ways, or one for all. They need not be whole numbers.
        bits: 4 or 8, of a level.
        group: 16, 32, 64 or 128 weights along IC. The last group may be short.
    """

    def __init__(
        self,
        levels: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        bits: int = 8,
        group: int | None = None,
    ) -> None:
        bits = _one_of("bits", bits, BITS)
        group = None if group is None else _one_of("group", group, GROUPS)
        matrix, kind = _read_levels(levels, bits)
        oc, ic = matrix.shape
        shift = _shift(matrix, kind, bits, has_zero_points=zero_points is not None)
        scale = _by_group("scales", scales, matrix.shape, group)
        channel_scales = codec.headroom(abs(scale).max(axis=1))
        if channel_scales is not None:
            scale = scale / channel_scales[:, None]
        zero = _by_group("zero_points", 0 if zero_points is None else zero_points, matrix.shape, group)
        if kind in FLOAT8 and zero.any():
            raise invalid("zero_points", zero_points, f"are not for {kind} levels")

        format = _smallest_format(kind, ic, group, scale, zero.astype(np.float64) - shift)
        if "zero" in format.fields:
            zero = zero + (format.zero_excess - shift)
        rows = codec.empty_rows(format, oc, ic)
        blocks = ceil_div(ic, format.steps)
        groups = np.arange(blocks) * format.steps // (group or max(1, ic))
        numbers = {name: x for name, x in (("scale", scale), ("zero", zero)) if name in format.fields}
        for chunk in codec.chunks(oc, ic):
            stored = codec.padded(matrix[chunk].astype(np.uint8), format.steps)
            stored += np.uint8((format.centre - shift) % 256)
            fields = {name: x[chunk].take(groups, axis=1, mode="clip") for name, x in numbers.items()}
            codec.encode(rows[chunk], format, stored, fields)
        if "scale" not in format.fields:
            channel_scales = scale[:, 0] * (1 if channel_scales is None else channel_scales)
        self._hold(rows, format.name, ic, channel_scales)

    def _hold(self, rows: Array, format: str, ic: int, channel_scales: Array | None = None) -> None:
        self._rows = rows
        self._format = format
        self._ic = ic
        self._channel_scales = channel_scales

    @classmethod
    def from_gguf(cls, data: ArrayLike, kind: object) -> Self:
        """A matrix from a GGUF file, as the `gguf` package reads it.

        Args:
            data: The tensor's `.data`, with a row for each output channel: uint8, or the type's own floats.
            kind: Its `.tensor_type`, or that type's name: F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
                Q2_K to Q6_K, IQ4_NL, IQ4_XS or MXFP4.
        """
        name = getattr(kind, "name", kind)
        known = [*gguf.FLOAT_TYPES, *gguf.TYPES]
        if not isinstance(name, str) or name.strip().upper() not in known:
            raise invalid("kind", name, f"must be one of {', '.join(known)}")
        name = name.strip().upper()
        matrix = arrays.read_whole("data", data)
        weights = cls.__new__(cls)
        if floats := gguf.FLOAT_TYPES.get(name):
            dtype = arrays.dtype_of(floats)
            _check_tensor(matrix, name, dtype.itemsize, floats)
            rows = np.array(matrix, order="C").view(dtype)
            weights._hold(rows, floats, rows.shape[1])
            return weights
        type = gguf.TYPES[name]
        _check_tensor(matrix, name, type.size)
        rows = type.convert(matrix)
        if (channel := codec.first_not_finite(rows, type.format)) is not None:
            raise InvalidArgumentError(
                f"data has a scale that is not finite in row {channel}, read as {name}"
            )
        weights._hold(rows, type.format.name, matrix.shape[1] // type.size * type.steps)
        return weights

    @property
    def shape(self) -> tuple[int, int]:
        """(OC, IC)."""
        return len(self._rows), self._ic

    @property
    def nbytes(self) -> int:
        """The memory that the packed copy takes."""
        return self.stored().nbytes

    def dequantize(self) -> Array:
        """The weights as float32, (OC, IC)."""
        return self.stored().dequantize()

    def stored(self) -> Weights:
        """The form that a layer takes. Its arrays are never written."""
        if self._format not in BLOCK_FORMATS:
            return Weights.check(self._rows)
        return Weights.in_blocks(self._rows, self.shape, BLOCK_FORMATS[self._format], self._channel_scales)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("only InnerProduct takes it, and dequantize() gives its values")

    def __repr__(self) -> str:
        return f"QuantizedWeights(shape={self.shape}, {self._format})"


def _check_tensor(data: Array, kind: str, block_bytes: int, *own_type: str) -> None:
    allowed = ("uint8", *own_type)
    if (found := arrays.type_name(data.dtype)) not in allowed:
        raise invalid("the type of data", found, f"must be {' or '.join(allowed)} for {kind}")
    if data.ndim != 2 or data.shape[1] * data.itemsize % block_bytes:
        rule = f"must have a row for each output channel, of whole {kind} blocks of {block_bytes} bytes"
        raise invalid("the shape of data", data.shape, rule)


def _one_of(name: str, value: object, allowed: tuple[int, ...]) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value not in allowed:
        raise invalid(name, value, f"must be one of {', '.join(map(str, allowed))}")
    return int(value)


def _read_levels(levels: Any, bits: int) -> tuple[Array, str]:
    """Integers, or the bytes of float8; and their name in LEVEL_BITS."""
    kind = str(getattr(levels, "dtype", "")).removeprefix("torch.")
    if kind in FLOAT8:
        if bits != 8:
            raise invalid("bits", bits, f"must be 8 for {kind} levels")
        torch = torch_of(levels)
        levels = levels.detach().view(torch.uint8) if torch else np.asarray(levels).view(np.uint8)
    elif kind in ("int4", "uint4") and isinstance(levels, np.ndarray):  # from ml_dtypes
        levels = arrays.copyable("levels", levels).astype(kind.replace("4", "8"))
    matrix = arrays.read_whole("levels", levels)
    if matrix.dtype.kind not in "iu" and matrix.size:
        rule = f"must be an integer type, {' or '.join(FLOAT8)}"
        raise invalid("the type of levels", arrays.type_name(matrix.dtype), rule)
    if matrix.ndim != 2:
        raise invalid("the shape of levels", matrix.shape, "must be (OC, IC)")
    return matrix, kind if kind in FLOAT8 else f"int{bits}"


def _shift(levels: Array, kind: str, bits: int, *, has_zero_points: bool) -> int:
    """Checks the levels. Returns what must come off them, and off the zero points, to make them signed."""
    if kind in FLOAT8:
        finite = np.isfinite(codec.float8_values(kind))
        if not all(finite[levels[chunk]].all() for chunk in codec.chunks(*levels.shape)):
            raise InvalidArgumentError("levels holds NaN or infinity: each must be finite")
        return 0
    half = 1 << bits - 1
    signed_type = levels.dtype.kind != "u"
    low, high = (int(levels.min()), int(levels.max())) if levels.size else (0, 0)
    if signed_type and -half <= low and high < half:
        return 0
    if low >= 0 and high < 2 * half and (has_zero_points or not signed_type):
        return half
    unsigned = f"0 to {2 * half - 1}"
    allowed = f"{-half} to {half - 1}, or {unsigned} beside zero_points" if signed_type else unsigned
    raise invalid("the range of levels", (low, high), f"with {bits} bits in {levels.dtype} must be {allowed}")


def _by_group(name: str, value: object, shape: tuple[int, ...], group: int | None) -> Array:
    """Finite float32, with a row for each channel and a column for each group, or one column for all."""
    oc, ic = shape
    values = arrays.read_whole(name, value)
    groups = ceil_div(ic, group) if group else 1
    if values.shape not in ((), (oc,), (oc, 1), (oc, groups)):
        grouped = f"{(oc, groups)} for groups of {group}" if group else "come with group="
        raise invalid(f"the shape of {name}", values.shape, f"must be ({oc},) for each OC, or {grouped}")
    if values.dtype.kind in "bc" or not np.isfinite(floats := arrays.cast(values, FLOAT32)).all():
        raise invalid(name, value, "must be real numbers that are finite in float32")
    if not floats.size:
        return np.zeros((oc, 1), np.float32)
    return floats if floats.ndim == 2 else np.broadcast_to(floats.reshape(-1, 1), (oc, 1))


def _smallest_format(kind: str, ic: int, group: int | None, scale: Array, zero: Array) -> BlockFormat:
    """Of those that hold these numbers exactly."""

    def holds(type: str, values: Array) -> bool:
        with np.errstate(all="ignore"):
            return np.array_equal(arrays.cast(arrays.cast(values, arrays.dtype_of(type)), FLOAT32), values)

    def suits(format: BlockFormat) -> bool:
        fields = format.fields
        whole_channels = scale.shape[1] == zero.shape[1] == 1
        return (
            (whole_channels or (group or 0) % format.steps == 0)
            and (
                fields["zero"].type == "float32" or holds("int8", zero)
                if "zero" in fields
                else not zero.any()
            )
            and (holds(fields["scale"].type, scale) if "scale" in fields else scale.shape[1] == 1)
        )

    formats = [format for format in GROUPED if format.levels == kind]
    return next(filter(suits, sorted(formats, key=lambda format: format.rows_for(ic))))
