"""Checks a call's operands against each other, and describes them as a problem."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array, type_name
from brgemm.errors import InvalidArgumentError, integer, invalid
from brgemm.isa.capabilities import BYTES, FLOATS, QUANTIZED, TABLE
from brgemm.isa.elements import ELEMENTS, accumulator, longest_exact_sum
from brgemm.kernels.driver import OPERANDS
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.weights import Options, Weights, zero_operand

FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Call:
    """Operands as matrices with contiguous rows: views of the caller's where possible, else copies."""

    problem: Problem
    shape: tuple[int, ...]  # of the result
    src: Array
    weights: Weights
    mul: Array | None
    add: Array | None
    out: Array | None  # as the caller shaped it

    def operands(self, out: Array | None) -> list[Array | None]:
        """In the driver's order."""
        weights = self.weights
        given = out, self.src, self.mul, self.add, zero_operand(weights.src_zero_point)
        return [*given, weights.data, weights.bias, weights.scale, weights.zero_point]


def check_call(src: Any, weights: Weights, options: Options, out: Any, mul: Any, add: Any) -> Call:
    list_type = arrays.dtype_of(weights.type) if weights.type in (*FLOATS, "float64") else None
    matrix = arrays.read("src", src, FLOAT32 if weights.type in QUANTIZED.values() else list_type)
    shape = _result_shape(matrix.shape, weights)
    mb, ic, oc = math.prod(shape[:-1]), weights.ic, weights.oc
    matrix = arrays.with_rows(matrix.reshape(mb, ic))

    side_type = matrix.dtype if matrix.itemsize > 4 and matrix.dtype.kind == "f" else FLOAT32
    mul, add = (
        None if x is None else _broadcast(name, x, shape, side_type)
        for name, x in (("mul", mul), ("add", add))
    )
    out = None if out is None else check_out(out, shape)
    result, obstacle = _result_type(matrix, weights, options, out, [mul, add])
    if out is not None and type_name(out.dtype.newbyteorder("=")) != result:
        raise invalid("the type of out", type_name(out.dtype), f"must be {result}, the result's")
    if not obstacle:
        # The epilogue reads float32, or the 16-bit type that it writes.
        kept = ("float32", result if result in FLOATS else "")
        mul, add = (
            x if x is None or type_name(x.dtype) in kept else arrays.with_rows(arrays.cast(x, FLOAT32))
            for x in (mul, add)
        )

    src_type = type_name(matrix.dtype)
    _check_integers(
        src_type, weights, options, result, {"activation": options.activation, "mul": mul, "add": add}
    )
    problem = Problem(
        *(mb, ic, oc, 1, src_type, weights.type, weights.format, result),
        src_stride=matrix.strides[0],
        wei_strides=(0, 0) if weights.panel else (weights.data.strides[0], weights.data.strides[1]),
        panel=weights.panel,
        activation=options.activation,
        out_zero_point=options.out_zero_point,
        obstacle=obstacle,
    )
    call = Call(problem, shape, matrix, weights, mul, add, out)
    present = frozenset(name for name, x in zip(OPERANDS, call.operands(None), strict=False) if x is not None)
    return replace(call, problem=replace(problem, operands=present))


def _result_shape(shape: tuple[int, ...], weights: Weights) -> tuple[int, ...]:
    if len(weights.shape) == 2:
        if shape[-1:] != (weights.ic,):
            raise invalid(
                "the shape of src", shape, f"must end in IC = {weights.ic}, as wei {weights.shape} does"
            )
        return (*shape[:-1], weights.oc)
    if shape[1:] not in (weights.shape[1:], (weights.ic,)):
        raise invalid("the shape of src", shape, f"must match wei {weights.shape} after axis 0")
    return shape[0], weights.oc


def _broadcast(name: str, value: Any, shape: tuple[int, ...], list_type: np.dtype[Any]) -> Array:
    array = arrays.read(name, value, list_type)
    try:
        if array.shape != shape:
            # Rows may repeat through a stride of 0, but each must be there in full.
            array = np.broadcast_to(
                arrays.with_rows(np.broadcast_to(array, (*array.shape[:-1], shape[-1]))), shape
            )
    except ValueError:
        raise invalid(f"the shape of {name}", np.shape(value), f"must broadcast to {shape}") from None
    return arrays.with_rows(array.reshape(math.prod(shape[:-1]), shape[-1]))


def check_out(value: Any, shape: tuple[int, ...]) -> Array:
    out = arrays.writable("out", value)
    if out.shape != shape:
        raise invalid("the shape of out", out.shape, f"must be {shape}")
    return out


def _result_type(
    src: Array, weights: Weights, options: Options, out: Array | None, sides: list[Array | None]
) -> tuple[str, str]:
    """The result's type, and why no kernel gives it, if that is because of a wide bias, mul or add."""
    row = TABLE.get((type_name(src.dtype), weights.type))
    narrow = [FLOAT32 if x.dtype == arrays.BFLOAT16 else x.dtype for x in sides if x is not None]
    wide = [f"{type_name(dtype)} mul or add" for dtype in narrow if not np.can_cast(dtype, FLOAT32)]
    if row and weights.bias is not None and type_name(weights.bias.dtype) != accumulator(row.src):
        wide.append(f"a {type_name(weights.bias.dtype)} bias")

    outputs: tuple[str, ...]
    if row and not wide:
        outputs = row.outputs
        if row.src in BYTES:
            outputs = outputs[:1] if weights.scale is None else outputs[1:]
    else:
        names = [type_name(src.dtype), weights.type]
        types = [
            "int32"
            if row and row.src in BYTES
            else "float32"
            if name in ("bfloat16", *QUANTIZED.values())
            else name
            for name in names
        ]
        others = [x.dtype for x in (weights.bias, weights.scale) if x is not None]
        name = np.result_type(*types, *narrow, *others).name
        outputs = ("int32" if name in BYTES or (name == "int16" and {*names} <= {*BYTES, "bool"}) else name,)

    if options.out_dtype and options.out_dtype not in outputs:
        hint = " without scale=" if weights.type in BYTES and weights.scale is None else ""
        raise invalid(
            "out_dtype", options.out_dtype, f"must be {' or '.join(outputs)} for these operands{hint}"
        )
    offered = None if out is None else type_name(out.dtype)
    result = options.out_dtype or (offered if offered in outputs and offered in FLOATS else outputs[0])
    return result, f"there is no kernel for {wide[0]} beside {row.src} src" if row and wide else ""


def _check_integers(
    src: str, weights: Weights, options: Options, result: str, epilogue: dict[str, Any]
) -> None:
    kind = arrays.dtype_of(result).kind
    for name, value in epilogue.items():
        if (
            value is not None
            and result not in BYTES
            and (kind in "biu" or (kind, name) == ("c", "activation"))
        ):
            raise InvalidArgumentError(
                f"{name}= needs a float result, not {result}; 8-bit operands get one with scale="
            )
    for name, value, type in (
        ("out_zero_point", options.out_zero_point, result),
        ("src_zero_point", weights.src_zero_point, src),
    ):
        if value and type not in BYTES:
            raise invalid(name, value, f"is only for int8 and uint8, not {type}")
        if value:
            integer(name, value, *ELEMENTS[type].limits or (0, 0))
    if src in BYTES and weights.type in BYTES:
        zeros = (
            [0]
            if weights.zero_point is None
            else [int(weights.zero_point.min()), int(weights.zero_point.max())]
        )
        most = longest_exact_sum((src, [weights.src_zero_point]), (weights.type, zeros))
        if weights.ic > most:
            raise invalid(
                "IC", weights.ic, f"int32 can overflow beyond {most} with these types and zero points"
            )
