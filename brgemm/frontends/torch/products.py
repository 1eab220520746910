"""Matrix products: by packed parameters on every target, and by anything else where PyTorch is scalar."""

import math
import string
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgemm.frontends.torch import internals, packed
from brgemm.frontends.torch.operands import new, read, read_beside
from brgemm.frontends.torch.records import FASTER, PRODUCT, Declined, Site
from brgemm.frontends.torch.released import Released
from brgemm.primitives.gemm.inner_product import inner_product
from brgemm.primitives.gemm.matmul import matmul as batched_matmul

# Multiply-adds. A product with nothing packed is planned for each new shape, which costs about this many.
LEAST_UNPACKED = 1 << 15
GROUPED_ROW_BYTES = 16  # to which a grouped product aligns its rows


def linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(site, input, weight, bias, transposed=False)


def addmm(site: Site, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_axes(2, mat1, mat2)
    if input.ndim == 1 and input.shape[0] == mat2.shape[1] and beta == alpha == 1:
        return _product(site, mat1, mat2, input, transposed=True)
    return _scaled_sum(site, input, mat1, mat2, beta, alpha)


def baddbmm(
    site: Site, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    _require_axes(3, batch1, batch2)
    return _scaled_sum(site, input, batch1, batch2, beta, alpha)


def mm(site: Site, input: Tensor, mat2: Tensor) -> Tensor:
    _require_axes(2, input, mat2)
    return matmul(site, input, mat2)


def bmm(site: Site, input: Tensor, mat2: Tensor) -> Tensor:
    _require_axes(3, input, mat2)
    return matmul(site, input, mat2)


def matmul(site: Site, input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, Tensor):
        raise Declined("an input is not a tensor")
    if (
        input.ndim == 2
        and other.ndim
        and not _is_packed(site, other, True)
        and _is_packed(site, input, False)
    ):
        if other.ndim == 1:
            return _product(site, other, input, None, transposed=False)
        return _product(site, other.mT, input, None, transposed=False).mT.clone(
            memory_format=torch.contiguous_format
        )
    if other.ndim == 2:
        return _product(site, input, other, None, transposed=True)

    if not site.scalar_peer:
        raise Declined(FASTER)
    left, right = read(input), read(other)
    if input.dtype is not other.dtype or min(left.ndim, right.ndim) < 2:
        raise Declined("its inputs are not matrices of one type")
    _require_size(left.size * right.shape[-1])
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result, out = new((*batch, left.shape[-2], right.shape[-1]), input.dtype)
    batched_matmul(left, right, out=out, **site.options())
    site.note("matmul", out.size * left.shape[-1])
    return result


def grouped_mm(
    site: Site, input: Tensor, mat2: Tensor, offs: Any = None, bias: None = None, out_dtype: None = None
) -> Tensor:
    """A mixture of experts: the rows up to each offset meet one matrix of `mat2`."""
    if (input.ndim, mat2.ndim) != (2, 3) or offs is None or len(offs) != len(mat2) or bias is not out_dtype:
        raise Declined("it is not rows in groups, each with a matrix")
    if mat2.shape[-1] * input.itemsize % GROUPED_ROW_BYTES:
        raise Declined("PyTorch pads the rows of its result")
    read(input)
    result = input.new_zeros(len(input), mat2.shape[-1])
    for expert, (start, stop) in enumerate(pairwise([0, *offs.tolist()])):
        if start < stop:
            result[start:stop] = _product(site, input[start:stop], mat2[expert], None, transposed=True)
    return result


class Contraction:
    """An `einsum` that is one product, once the axes are reordered and merged. Any other is declined."""

    def __init__(self, equation: str, first: Any, second: Any) -> None:
        terms, _, output = equation.replace(" ", "").partition("->")
        left, right = terms.split(",")
        if "..." in left and "..." not in right:  # its axes are given digits for letters
            digits = string.digits[: first.ndim - len(left) + len("...")]
            left, output = left.replace("...", digits), output.replace("...", digits)
        sizes = dict(zip(left, first.shape, strict=True)) | dict(zip(right, second.shape, strict=True))
        batch = [axis for axis in output if axis in left and axis in right]
        rows, columns = ([axis for axis in output if axis not in term] for term in (right, left))
        summed = [axis for axis in left if axis not in output]
        if (
            not (output and any(sizes[axis] > 1 for axis in summed))
            or [sorted(left), sorted(right)] != [sorted(batch + summed + own) for own in (rows, columns)]
            or len(sizes) != len(batch + summed + rows + columns)
            or first.shape != tuple(sizes[axis] for axis in left)
        ):
            raise Declined("it is not a plain product")
        self._output, self._sizes = output, sizes
        self._batch, self._rows, self._columns = batch, rows, columns
        self._factors = (first, left, rows, summed), (second, right, summed, columns)

    def compute(self, multiply: Callable[[Any, Any], Any]) -> Any:
        result = multiply(*(self._matrices(*factor) for factor in self._factors))
        axes = self._batch + self._rows + self._columns
        return result.view([self._sizes[axis] for axis in axes]).permute(list(map(axes.index, self._output)))

    def _matrices(self, tensor: Any, term: str, *groups: list[str]) -> Any:
        groups = (self._batch, *groups) if self._batch else groups
        ordered = tensor.permute([term.index(axis) for group in groups for axis in group])
        return ordered.reshape([math.prod(self._sizes[axis] for axis in group) for group in groups])

    def laid_out(self, result: Tensor) -> Tensor:
        """As PyTorch's own product would lay the axes out. Those of size 1 count as columns."""
        output, sizes = self._output, self._sizes
        batch, rows = ([axis for axis in group if sizes[axis] > 1] for group in (self._batch, self._rows))
        columns = [axis for axis in output if axis not in batch + rows]
        swap = rows and columns and output.index(columns[-1]) < output.index(rows[0])
        order = batch + (columns + rows if swap and internals.self_test().einsum_swaps else rows + columns)
        flat = result.permute(list(map(output.index, order))).contiguous().view(-1)
        return flat.view([sizes[axis] for axis in order]).permute(list(map(order.index, output)))


def einsum(site: Site, equation: str, *operands: Any) -> Tensor:
    first, second = listed(operands)
    contraction = Contraction(equation, first, second)
    if not site.scalar_peer and 2 not in (first.ndim, second.ndim):
        raise Declined(FASTER)
    return contraction.laid_out(contraction.compute(partial(matmul, site)))


def listed(operands: Any) -> Any:
    """`einsum`'s operands, which may come in one list."""
    return operands[0] if isinstance(operands[0], list | tuple) else operands


def _is_packed(site: Site, weight: Tensor, transposed: bool) -> bool:
    site.settled = True
    return weight.ndim == 2 and packed.find(site, weight, transposed) is not None


def _product(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
    """`input @ weight.T + bias`, or `input @ weight + bias` if the weight is `transposed`."""
    site.settled = True
    src = read(input)
    if weight.ndim != 2 or weight.dtype is not input.dtype or not src.ndim:
        raise Declined("its weight is not a matrix of the input's type")
    use = packed.find(site, weight, transposed)
    if use is None:
        return _unpacked(site, input, weight.T if transposed else weight, bias)
    layer = use.layer(site, read_beside(bias, input, (use.oc,)))
    result, out = new((*src.shape[:-1], use.oc), input.dtype)
    layer(src, out)
    record = use.record
    record.ran = True
    record.taken += src.size * use.oc
    return result


def _unpacked(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if type(weight) is Released:
        weight = weight.dequantized()
    if not site.scalar_peer:
        raise Declined(f"its weight cannot be packed, and then {FASTER}")
    src, wei = read(input), read(weight)
    _require_size(src.size * len(wei))
    result, out = new((*src.shape[:-1], len(wei)), input.dtype)
    inner_product(src, wei, read_beside(bias, input, wei.shape[:1]), out=out, **site.options())
    site.note(PRODUCT, src.size * len(wei))
    return result


def _scaled_sum(site: Site, input: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta * input + alpha * (left @ right)`. With a `beta` of 0, even NaN in `input` is ignored."""
    read(input)
    shape = (*left.shape[:-1], right.shape[-1])
    if input.dtype is not left.dtype or np.broadcast_shapes(input.shape, shape) != shape:
        raise Declined("its addend does not suit the product")
    if alpha == 0:
        raise Declined("with an alpha of 0, PyTorch may not read the matrices")
    if left.dtype is not torch.float32 and alpha != 1:
        raise Declined("its product might overflow before it is scaled")
    result = matmul(site, left, right)
    if alpha != 1:
        result.mul_(alpha)
    return result.add_(input, alpha=beta) if beta else result


def _require_axes(count: int, left: Tensor, right: Tensor) -> None:
    if left.ndim != count or right.ndim != count or left.shape[:-2] != right.shape[:-2]:
        raise Declined("its shapes do not match")


def _require_size(multiply_adds: int) -> None:
    if multiply_adds < LEAST_UNPACKED:
        raise Declined("it is too small to gain")
