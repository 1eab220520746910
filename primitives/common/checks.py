"""Checks that several operations make of their operands."""

from collections.abc import Collection
from typing import Any

import numpy as np

from brgemm import arrays, strides
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import FLOATS, TABLE, Way, way_for
from brgemm.isa.targets import Target
from brgemm.strides import Sizes


def read_floats(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """A float array. A list takes `list_type`, or else float32."""
    array = arrays.read(name, value, list_type or FLOAT32)
    if (type := arrays.type_name(array.dtype)) not in (*FLOATS, "float64"):
        raise invalid(f"the type of {name}", type, f"must be {', '.join(FLOATS)} or float64")
    return array


def check_out(value: Any, shape: Sizes, dtype: np.dtype[Any] | None = None) -> Array | None:
    """The caller's `out`, if there is one."""
    if value is None:
        return None
    out = arrays.writable("out", value)
    if out.shape != shape:
        raise invalid("the shape of out", out.shape, f"must be {shape}")
    if dtype is not None and out.dtype.newbyteorder("=") != dtype:
        raise invalid("the type of out", arrays.type_name(out.dtype), f"must be {arrays.type_name(dtype)}")
    return out


def check_broadcasts(name: str, array: Array, shape: Sizes) -> None:
    if not strides.broadcasts(array.shape, shape):
        raise invalid(f"the shape of {name}", array.shape, f"must broadcast to {shape}")


def float_way(target: Target, types: Collection[str]) -> Way:
    """For an operation that computes in float32, and reads and writes these types."""
    neediest = next((type for type in ("float64", "float16") if type in types), "float32")
    return way_for(target, neediest, neediest)


def float_types(target: Target) -> list[str]:
    """Those for which `float_way` finds one."""
    return [type for type in FLOATS if TABLE[type, type].on(target).way]
