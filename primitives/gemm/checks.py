"""Checks a call's operands against each other, and describes them as a problem."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array, type_name
from brgemm.errors import invalid
from brgemm.isa.capabilities import QUANTIZED, TABLE, has_integer_sums
from brgemm.isa.elements import element
from brgemm.kernels.gemm_record import Operands
from brgemm.primitives.common.checks import check_out
from brgemm.primitives.common.operation import Call
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.problem import ABSENT, Problem, Side
from brgemm.primitives.weights.layout import Columns, Rows
from brgemm.primitives.weights.stored import Weights, zero_operand
from brgemm.primitives.weights.sums import check_integers


@dataclass(frozen=True, kw_only=True)
class ProductCall(Call):
    """Its inputs are matrices with contiguous rows, or stacks of them."""

    problem: Problem
    weights: Weights


def check_call(
    src: object,
    weights: Weights,
    options: Options,
    *,
    out: object = None,
    mul: object = None,
    add: object = None,
    layer_impl: str | None = None,
) -> ProductCall:
    float_weights = element(weights.type).is_float or weights.type == "float64"
    list_type = arrays.dtype_of(weights.type) if float_weights else None
    matrix = arrays.read("src", src, FLOAT32 if weights.type in QUANTIZED.values() else list_type)
    shape = _result_shape(matrix.shape, weights)
    mb, ic, oc = math.prod(shape[:-1]), weights.ic, weights.oc
    matrix = _as_rows("src", matrix, mb, ic)

    if row := TABLE.get((type_name(matrix.dtype), weights.type)):
        weights = weights.summed_in(row.accumulator)

    side_type = matrix.dtype if matrix.itemsize > 4 and matrix.dtype.kind == "f" else FLOAT32
    sides = {
        name: _broadcast(name, value, shape, side_type)
        for name, value in (("mul", mul), ("add", add))
        if value is not None
    }
    given = check_out(out, shape)
    result, obstacle = _result_type(matrix, weights, options, given, list(sides.values()))
    if given is not None and type_name(given.dtype.newbyteorder("=")) != result:
        raise invalid("the type of out", type_name(given.dtype), f"must be {result}, the result's")
    for name, side in sides.items():
        # The epilogue reads float32, or the float type that it writes.
        if not obstacle and not (type_name(side.dtype) == result and element(result).is_float):
            sides[name] = arrays.with_rows(arrays.cast(side, FLOAT32))

    src_type = type_name(matrix.dtype)
    check_integers(src_type, weights, options, result, {"activation": options.activation, **sides})
    operands = Operands(
        out=None,
        src=matrix,
        mul=sides.get("mul"),
        add=sides.get("add"),
        src_zero=zero_operand(weights.src_zero_point),
        wei=weights.data,
        bias=weights.bias,
        scale=weights.scale,
        wei_zero=weights.zero_point,
        wei_sums=weights.sums,
    )
    problem = Problem(
        mb=mb,
        ic=ic,
        oc=oc,
        src=src_type,
        weights=weights.type,
        out=result,
        layouts=weights.layouts,
        layer_impl=layer_impl,
        src_stride=matrix.strides[0],
        mul=_side(operands.mul),
        add=_side(operands.add),
        activation=options.activation,
        out_zero_point=options.out_zero_point,
        operands=frozenset(name for name, array in operands._asdict().items() if array is not None),
        obstacle=obstacle,
        compute=options.compute,
    )
    return ProductCall(
        inputs=operands[1:],
        out=given,
        shape=shape,
        dtype=arrays.dtype_of(result),
        multiply_adds=problem.multiply_adds,
        driver_shape=(mb, oc),
        problem=problem,
        weights=weights,
    )


def _side(matrix: Array | None) -> Side:
    return ABSENT if matrix is None else Side(matrix.strides[0], matrix.itemsize)


def readable(weights: Weights, impl: str | None) -> Weights:
    """A one-off call's weights, copied if no kernel, or not the forced one, can read them as they lie."""
    wanted = {"direct": Columns, "dot": Rows}.get(impl or "", object)
    if impl == "numpy" or any(isinstance(layout, wanted) for layout in weights.layouts):
        return weights
    data = np.array(arrays.copyable("wei", weights.data), order="F" if impl == "direct" else "C")
    return replace(weights, data=data)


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
    return _as_rows(name, array, math.prod(shape[:-1]), shape[-1])


def _as_rows(name: str, array: Array, rows: int, columns: int) -> Array:
    if array.ndim > 2 and any(array.strides[:-1]):  # flattening may copy
        arrays.copyable(name, array)
    return arrays.with_rows(array.reshape(rows, columns))


def _result_type(
    src: Array, weights: Weights, options: Options, out: Array | None, sides: list[Array]
) -> tuple[str, str]:
    """The result's type, and why no kernel gives it, if that is because of a wide bias, mul or add."""
    row = TABLE.get((type_name(src.dtype), weights.type))
    side_types = [FLOAT32 if x.dtype == arrays.BFLOAT16 else x.dtype for x in sides]
    wide = [f"{type_name(dtype)} mul or add" for dtype in side_types if not np.can_cast(dtype, FLOAT32)]
    if row and weights.bias is not None and type_name(weights.bias.dtype) != row.accumulator:
        wide.append(f"a {type_name(weights.bias.dtype)} bias")

    outputs: tuple[str, ...]
    if not row or wide:
        outputs = (_promoted(type_name(src.dtype), weights, side_types),)
    elif element(row.src).is_integer:
        outputs = row.outputs[:1] if weights.scale is None else row.outputs[1:]
    else:
        outputs = row.outputs

    if options.out_dtype and options.out_dtype not in outputs:
        hint = " without scale=" if has_integer_sums(weights.type) and weights.scale is None else ""
        raise invalid(
            "out_dtype", options.out_dtype, f"must be {' or '.join(outputs)} for these operands{hint}"
        )
    offered = "" if out is None else type_name(out.dtype)
    result = options.out_dtype or (
        offered if offered in outputs and element(offered).is_float else outputs[0]
    )
    return result, f"there is no kernel for {wide[0]} beside {row.src} src" if row and wide else ""


def _promoted(src: str, weights: Weights, side_types: list[np.dtype[Any]]) -> str:
    """NumPy's result type, except that integers are summed as they are by the kernels."""
    factors = [src, weights.type]
    if (src, weights.type) in TABLE and element(src).is_integer:
        types = [TABLE[src, weights.type].accumulator]
    else:
        types = ["float32" if name in ("bfloat16", *QUANTIZED.values()) else name for name in factors]
    others = [x.dtype for x in (weights.bias, weights.scale) if x is not None]
    name = np.result_type(*types, *side_types, *others).name
    of_bytes = all(element(factor).is_byte or factor == "bool" for factor in factors)
    return "int32" if element(name).is_byte or (name == "int16" and of_bytes) else name
