"""Checked weights, with what belongs to each output channel, and the options of a call."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import choice, integer, invalid
from brgemm.isa.capabilities import BYTES
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.targets import Target
from brgemm.kernels import activations
from brgemm.kernels.activations import Activation
from brgemm.primitives.gemm import quantize
from brgemm.primitives.gemm.plan import IMPLEMENTATIONS
from brgemm.primitives.gemm.problem import last_pitch
from brgemm.runtime import selection
from brgemm.runtime.pool import MAX_THREADS


@dataclass(frozen=True)
class Options:
    target: Target
    named: str | None  # the target that was asked for. NumPy does not stand in when that one cannot run
    threads: int | None = None
    impl: str | None = None
    activation: Activation = None
    out_dtype: str | None = None
    out_zero_point: int = 0
    team: int = 0  # the address of an OpenMP runtime's GOMP_parallel, whose threads stand in for the pool

    @classmethod
    def check(
        cls,
        target: Any,
        threads: Any,
        impl: Any = None,
        activation: Any = None,
        out_dtype: Any = None,
        out_zero_point: Any = 0,
    ) -> "Options":
        resolved = selection.resolve(target)
        selection.check_runnable(resolved)
        return cls(
            resolved,
            selection.requested(target),
            None if threads is None else integer("threads", threads, 1, MAX_THREADS),
            None if impl is None else choice("impl", impl, (*IMPLEMENTATIONS, "jit")),
            activations.check(activation),
            None if out_dtype is None else arrays.parse_type("out_dtype", out_dtype),
            _zero_point("out_zero_point", out_zero_point),
        )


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

    @classmethod
    def check(
        cls,
        wei: Any,
        bias: Any,
        scale: Any,
        zero_point: Any,
        src_zero_point: Any,
        list_type: np.dtype[Any] | None,
    ) -> "Weights":
        data = arrays.read("wei", wei, list_type)
        if not 2 <= data.ndim <= 5:
            raise invalid("the shape of wei", data.shape, "must have 2 to 5 dimensions, OC first")
        type = arrays.type_name(data.dtype)
        weights = cls(data.reshape(len(data), math.prod(data.shape[1:])), data.shape, type, type)
        return replace(weights, bias=weights._bias(bias, list_type)).requantized(
            scale, zero_point, src_zero_point
        )

    def requantized(self, scale: Any, zero_point: Any, src_zero_point: Any) -> "Weights":
        """With other integer parameters. None keeps the present one."""
        given = {"scale": scale, "wei_zero_point": zero_point, "src_zero_point": src_zero_point}
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if value is None:
                continue
            values = arrays.read(name, value)
            if self.type not in BYTES:
                if name == "scale" or values.any():
                    raise invalid(name, value, f"is only for int8 and uint8 operands, and wei is {self.type}")
            elif name == "src_zero_point":
                changes[name] = _zero_point(name, values)
            elif name == "scale":
                if (
                    values.dtype.kind == "c"
                    or not np.isfinite(values := arrays.cast(values, np.dtype(np.float32))).all()
                ):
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
        return np.broadcast_to(values.reshape(-1), self.oc).copy()

    def _bias(self, value: Any, list_type: np.dtype[Any] | None) -> Array | None:
        if value is None:
            return None
        bias = arrays.read("bias", value, list_type)
        if bias.shape != (self.oc,):
            raise invalid("the shape of bias", bias.shape, f"must be ({self.oc},), one value for each OC")
        if self.type in BYTES and bias.dtype.kind in "iu":
            bias = _integers("bias", bias, "int32").astype(np.int32, copy=False)
        elif arrays.type_name(bias.dtype) in ("float16", "bfloat16"):
            bias = arrays.cast(bias, np.dtype(np.float32))
        return np.ascontiguousarray(bias)

    @property
    def oc(self) -> int:
        return self.shape[0]

    @property
    def ic(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def panel(self) -> int:
        return self.data.shape[2] if self.data.ndim == 3 else 0

    def rows(self) -> Array:
        """The stored row of each output channel, out of any panels."""
        if not self.panel:
            return self.data
        panels, rows, width = self.data.shape
        pitch = last_pitch(self.oc, width, self.data.itemsize)
        whole = self.data[:-1].transpose(0, 2, 1).reshape((panels - 1) * width, rows)
        last = self.data[-1].reshape(-1)[: rows * pitch].reshape(rows, pitch).T
        return np.concatenate([whole, last])[: self.oc]

    def matrix(self) -> Array:
        return quantize.decode(self.rows(), self.format, self.ic)


@functools.cache
def zero_operand(zero_point: int) -> Array | None:
    """src's zero point, as the driver takes it."""
    return np.array([zero_point], np.int16) if zero_point else None


def _integers(name: str, values: Array, type: str) -> Array:
    limits = ELEMENTS[type].limits
    assert limits
    if values.dtype.kind not in "iu" or (
        values.size and not limits[0] <= int(values.min()) <= int(values.max()) <= limits[1]
    ):
        raise invalid(name, values.tolist(), f"must hold integers that fit {type}")
    return values


def _zero_point(name: str, value: Any) -> int:
    if value is None or (type(value) is int and not value):
        return 0
    values = arrays.read(name, value)
    return integer(name, values.item() if values.size == 1 else value, -128, 255)
