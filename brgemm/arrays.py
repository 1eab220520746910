"""From what users pass to ndarrays that a kernel can read, and back."""

import sys
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from brgemm.errors import InvalidArgumentError, UnsupportedError, invalid

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# NumPy has no bfloat16 and ml_dtypes is optional, so inside the library it is this record of bits.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
_NAMES = {np.dtype(name): name for name in ("float32", "float16", "int8", "uint8", "int32")} | {
    BFLOAT16: "bfloat16"
}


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
        "s32": "int32",
    }
    if text in spelt or text in _NAMES.values():
        return spelt.get(text, text)
    try:
        return type_name(np.dtype(value))
    except (TypeError, ValueError):
        raise invalid(name, value, "must be a data type") from None


def torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor, else None. It is never imported here."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


def to_tensor(torch: Any, array: Array) -> Any:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def view(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """`value` as an ndarray, in its own memory unless it is a list or a number, which take `list_type`."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif torch_of(value):
            array = _from_tensor(value)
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
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__} that is not a CPU array: {error}"
        ) from error
    if array.dtype.kind not in "biufc":
        if array.dtype != BFLOAT16 and array.dtype.name != "bfloat16":
            raise invalid(f"the type of {name}", str(array.dtype), "must be a number type")
        return array.view(BFLOAT16)
    return array


def _from_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad or tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().resolve_neg().resolve_conj()
    array: Array = (
        tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    )
    return array


def read(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """Like `view`, but aligned and in this machine's byte order, by a copy if need be."""
    array = view(name, value, list_type)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))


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


def like(src: object, result: Array) -> Any:
    """`result` as the kind of array that `src` is."""
    if torch := torch_of(src):
        return to_tensor(torch, result)
    if result.dtype == BFLOAT16 and getattr(src, "dtype", None) != BFLOAT16:
        try:
            import ml_dtypes
        except ImportError as error:
            raise UnsupportedError("a bfloat16 result needs ml_dtypes, or a PyTorch src") from error
        return result.view(ml_dtypes.bfloat16)
    return result


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """`astype` that knows bfloat16, and does not copy without need."""
    if array.dtype == dtype:
        return array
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
    if name in ("int8", "uint8"):
        floor, limits = np.floor(y), np.iinfo(name)  # np.rint would follow the caller's rounding mode
        y = floor + ((y > floor + 0.5) | ((y == floor + 0.5) & (floor % 2 == 1)))
        y = np.fmin(np.fmax(y + zero_point, limits.min), limits.max)
    return cast(y, dtype_of(name))


def has_rows(matrix: Array) -> bool:
    """Whether the last axis is contiguous."""
    return matrix.shape[-1] <= 1 or matrix.strides[-1] == matrix.itemsize


def with_rows(matrix: Array) -> Array:
    return matrix if has_rows(matrix) else np.ascontiguousarray(matrix)
