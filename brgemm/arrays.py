"""From what users pass to ndarrays that a kernel can read, and back."""

import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from brgemm import once, tensors
from brgemm.errors import InvalidArgumentError, UnsupportedError, invalid
from brgemm.isa.elements import ELEMENTS, element
from brgemm.tensors import BFLOAT16 as BFLOAT16
from brgemm.tensors import torch_of

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Tensor(Protocol):
    """A PyTorch tensor, which cannot be named without importing PyTorch."""

    def data_ptr(self) -> int: ...


class SupportsDlpack(Protocol):
    def __dlpack_device__(self) -> object: ...


AnyTensor = TypeVar("AnyTensor", bound=Tensor)
ArrayLike: TypeAlias = npt.ArrayLike | Tensor | SupportsDlpack
DTypeLike: TypeAlias = npt.DTypeLike | Hashable  # a NumPy, ml_dtypes or PyTorch type, or its name

# Zero strides make an array of any size for nothing. One that repeats its memory this often may be copied
# only up to this size.
MANY_REPEATS = 1000
MOST_REPEATED_ELEMENTS = 2**30

_WORDS = tensors.MEMORY.cast("B").cast("q")
_DATA_FIELD = object.__basicsize__ - tensors.FIRST_ADDRESS

FLOAT32 = np.dtype(np.float32)
_NAMES = {BFLOAT16 if name == "bfloat16" else np.dtype(name): name for name in ELEMENTS}


def type_name(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype) or dtype.name


def dtype_of(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def parse_type(name: str, value: Any) -> str:
    """The name of a NumPy, ml_dtypes or PyTorch type, or of a type spelt out."""
    text = str(value).strip().lower().removeprefix("torch.")
    spelt = {
        "f32": "float32",
        "f16": "float16",
        "bf16": "bfloat16",
        "s8": "int8",
        "u8": "uint8",
        "s16": "int16",
        "s32": "int32",
    }
    if text in spelt or text in _NAMES.values():
        return spelt.get(text, text)
    try:
        return type_name(np.dtype(value))
    except (TypeError, ValueError):
        raise invalid(name, value, "must be a data type") from None


def view(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """`value` as an ndarray, in its own memory unless it is a list or a number, which take `list_type`."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif torch_of(value):
            array = tensors.view(value)
        elif hasattr(value, "__dlpack__"):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
            if (
                list_type is not None
                and isinstance(value, list | tuple | int | float)
                and array.dtype.kind in "biuf"
            ):
                array = cast(array, list_type)
    except (TypeError, ValueError, RuntimeError, BufferError, AttributeError) as error:
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__} that is not a CPU array: {error}"
        ) from error
    if array.dtype.kind not in "biufc":
        if array.dtype != BFLOAT16 and array.dtype.name != "bfloat16":
            raise invalid(f"the type of {name}", str(array.dtype), "must be a number type")
        return array.view(BFLOAT16)
    return array


def address_of(array: Array) -> int:
    """`array.ctypes.data` in a tenth of the time. It is the first field of NumPy's C struct."""
    return _WORDS[(id(array) + _DATA_FIELD) >> 3]


def extent(array: Array) -> tuple[int, int]:
    """The bytes that a non-empty array may touch, as offsets from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return sum(min(0, r) for r in reaches), sum(max(0, r) for r in reaches) + array.itemsize


def copyable(name: str, array: Array) -> Array:
    """`array`, which is about to be packed, copied or searched, unless that would take without bound."""
    elements = array.size or math.prod(filter(None, array.shape))  # empty rows are walked too
    if elements > MOST_REPEATED_ELEMENTS:
        low, high = extent(array) if array.size else (0, 0)
        if elements * array.itemsize > MANY_REPEATS * (high - low):
            rule = f"an array that only repeats its memory is copied up to {MOST_REPEATED_ELEMENTS} elements"
            raise invalid(f"the shape of {name}", array.shape, rule)
    return array


def read_whole(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """Like `read`, for an operand that is never used in place."""
    return copyable(name, read(name, value, list_type))


def read(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """Like `view`, but aligned and in this machine's byte order, by a copy if need be."""
    array = view(name, value, list_type)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return copyable(name, array).astype(array.dtype.newbyteorder("="))


def writable(name: str, value: Any) -> Array:
    if not hasattr(value, "__dlpack__"):
        raise invalid(name, value, "must be an array")
    array = view(name, value)
    if torch_of(value) and (value.is_neg() or value.is_conj()):
        raise InvalidArgumentError(
            f"{name} is a lazily negated or conjugated tensor: it must be plain memory"
        )
    if not array.flags.writeable:
        raise InvalidArgumentError(f"{name} is read-only: it must be writable")
    return array


def float_type(*values: Any) -> np.dtype[Any] | None:
    """The type of the first float array among `values`, which lists beside it take."""
    for value in values:
        if value is not None and not isinstance(value, list | tuple | int | float):
            with suppress(InvalidArgumentError):  # raised again when the operand is read under its name
                dtype = view("an operand", value).dtype
                if dtype.kind == "f" or dtype == BFLOAT16:
                    return dtype.newbyteorder("=")
    return None


def _like(src: object, result: Array) -> Any:
    """`result` as the kind of array that `src` is."""
    if torch := torch_of(src):
        return tensors.copy_of(torch, result)
    if result.dtype == BFLOAT16 and getattr(src, "dtype", None) != BFLOAT16:
        try:
            ml_dtypes = once.module("ml_dtypes")
        except ImportError as error:
            raise UnsupportedError("a bfloat16 result needs ml_dtypes, or a PyTorch src") from error
        return result.view(ml_dtypes.bfloat16)
    return result


def returned(result: Array, *, like: object, out: Any = None) -> Array | Tensor:
    """What an operation returns: the caller's `out`, or else `result` as the kind of array that `like` is."""
    return _like(like, result) if out is None else out  # type: ignore[no-any-return]


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """`astype` that knows bfloat16, and does not copy without need."""
    if array.dtype == dtype:
        return array
    copyable("an operand", array)
    if array.dtype == BFLOAT16:
        array = np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        if dtype != BFLOAT16:
            return np.asarray(array, dtype)
        floats = np.asarray(array, np.float32)
        bits = floats.view(np.uint32)
        halves = np.where(np.isnan(floats), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return halves.astype(np.uint16).view(BFLOAT16)


def rounded(y: Array, name: str, zero_point: int) -> Array:
    """Results in their output type. 8-bit ones are rounded half to even, shifted and saturated."""
    if element(name).is_byte:
        floor = np.floor(y)  # np.rint would follow the caller's rounding mode
        limits = np.iinfo(name)
        y = floor + ((y > floor + 0.5) | ((y == floor + 0.5) & (floor % 2 == 1)))
        y = np.fmin(np.fmax(y + zero_point, limits.min), limits.max)
    return cast(y, dtype_of(name))


def aligned(size: int, alignment: int = 64) -> Array:
    """`size` bytes of zeros, which start at a multiple of `alignment`."""
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def has_rows(matrix: Array) -> bool:
    """Whether the last axis is contiguous."""
    return matrix.shape[-1] <= 1 or matrix.strides[-1] == matrix.itemsize


def with_rows(matrix: Array) -> Array:
    return matrix if has_rows(matrix) else np.ascontiguousarray(copyable("an operand", matrix))


def integer_peak(array: Array | None) -> int:
    """The largest size in an array of integers. It is 0 for any other array, and for None."""
    if array is None or array.dtype.kind not in "iu":
        return 0
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))
