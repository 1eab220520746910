"""Chooses how a layer keeps its weights, and puts them so."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.isa.capabilities import QUANTIZED, TABLE, Way, way_for
from brgemm.isa.elements import ELEMENTS, element
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS
from brgemm.isa.targets import Target
from brgemm.kernels.moves.packing import PackWeights, PackWeightsArguments
from brgemm.primitives.common import jobs
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.plan import GENERATED
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.search import alone
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.layout import Panels, block_panels, dense, panels_for
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime import matrix_unit, selection
from brgemm.runtime.fallbacks import Fallback

TYPICAL_MB = 32  # a layer settles its order of summation before it has seen any batch


def typical_src(target: Target, weights: str) -> str:
    """The first type of src that has a kernel for these weights here: their own, else float32."""
    rows = [row.on(target) for row in TABLE.values() if row.weights == weights]
    rows.sort(key=lambda row: (not row.way, row.src != weights))
    return rows[0].src if rows else weights


def packing_way(target: Target, weights: str) -> Way:
    """A layer packs before it has seen any src, so the weights' type alone decides how."""
    return way_for(target, typical_src(target, weights), weights)


def arrange(weights: Weights, options: Options, *, owned: bool) -> tuple[Weights, str]:
    """Weights in the layout of the implementation that suits them, and its name.

    They are copied unless they are `owned` and already in that layout.
    """
    target = options.target

    def choose(way: Way) -> tuple[Weights, str]:
        forced = options.impl in GENERATED and options.impl
        impl = forced or choose_impl(weights.type, weights.oc, weights.ic, target)
        if impl == "packed":
            return _with_sums(_packed(weights, options, way)), impl
        if weights.type in QUANTIZED.values():
            raise UnsupportedError(f"impl {impl}: quantised weights are kept in panels")
        return _in_rows(weights, impl, owned=owned), impl

    if weights.oc * weights.ic:
        found = jobs.with_kernels(options, lambda: packing_way(target, weights.type), choose)
        if not isinstance(found, Fallback):
            return found
    return _in_rows(weights, "dot", owned=owned), "dot"


def _in_rows(weights: Weights, impl: str, *, owned: bool) -> Weights:
    """As a matrix, for "direct" or "dot"."""
    if weights.format in FORMATS and FORMATS[weights.format].in_words:
        weights = replace(weights, data=weights.matrix(), format=weights.type, sums=None)
    order: Literal["C", "F"] = "F" if impl == "direct" else "C"
    rows = weights.rows()
    return replace(weights, data=np.asarray(rows, order=order) if owned else rows.copy(order))


def choose_impl(type: str, oc: int, ic: int, target: Target) -> str:
    """For a layer with weights of that type and shape."""
    way = packing_way(target, type)
    if not element(type).is_float:
        return "packed"
    panels = panels_for(target, way.packed)
    if oc >= max(panels.width, target.limits.small_oc):
        return "packed"
    problem = Problem(
        TYPICAL_MB, ic, oc, src=type, weights=type, out=type, src_stride=ic * ELEMENTS[type].size
    )
    dot = alone(replace(problem, layouts=dense(type, oc, ic, transposed=False)), target, "dot", way)
    packed = alone(replace(problem, layouts=(panels,)), target, "packed", way)
    return "dot" if dot.cycles < packed.cycles else "packed"


def panel_packer(target: Target, format: str) -> PackWeights:
    stored = FORMATS[format].stored
    return PackWeights(stored, stored, panels_for(target, format).width, transposed=True)


def layer_panels(target: Target, type: str, format: str, compute: str | None, *, zero_points: bool) -> Panels:
    """In which a layer keeps weights of that type, that are now in that format."""
    if format in BLOCK_FORMATS:
        return block_panels(target, BLOCK_FORMATS[format], compute)
    if element(type).is_byte and not zero_points and (unit := target.confirmed_unit):
        return Panels(unit.format(type), unit.panel)
    # Zero points are removed while staging, which reads single bytes.
    return panels_for(target, type if zero_points else packing_way(target, type).packed)


def suits_src(format: str, src: str) -> bool:
    """Bytes are packed in words for instructions that take only bytes of src."""
    return src != "int16" or format not in FORMATS or not element(FORMATS[format].in_words).is_byte


def _with_sums(weights: Weights) -> Weights:
    if not element(FORMATS[weights.format].in_words).is_byte:
        return replace(weights, sums=None)
    if weights.sums is not None:
        return weights
    chunks = codec.chunks(weights.oc, weights.ic)
    return replace(weights, sums=np.concatenate([weights.matrix(x).sum(1, np.int32) for x in chunks]))


def _packed(weights: Weights, options: Options, way: Way) -> Weights:
    target = matrix_unit.confirmed(options.target) if element(weights.type).is_byte else options.target
    zero_points = weights.zero_point is not None
    layout = layer_panels(target, weights.type, weights.format, options.compute, zero_points=zero_points)
    if weights.layouts == (layout,):
        return weights
    dtype = arrays.dtype_of(FORMATS[layout.format].stored)
    shape = layout.shape(weights.oc, weights.ic)
    panels = arrays.aligned(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    if (format := FORMATS[layout.format]).rows > 1:
        for chunk in codec.chunks(weights.oc, weights.ic, layout.width):
            its_panels = panels[chunk.start // layout.width : ceil_div(chunk.stop, layout.width)]
            rows = weights.rows(chunk) if layout.format in BLOCK_FORMATS else weights.matrix(chunk)
            layout.fill(its_panels, codec.padded(rows, format.steps) if format.in_words else rows)
        return replace(weights, data=panels, format=layout.format)

    machine = selection.machine(target, way)
    packer = panel_packer(target, layout.format)
    address = machine.address(packer, target.isa)
    rows = weights.rows() if weights.format == layout.format else weights.matrix()
    for index, panel in enumerate(panels):
        part: Array = rows[index * layout.width : (index + 1) * layout.width]
        part = arrays.with_rows(part) if part.dtype == dtype else codec.as_words(part)
        with machine.mapped([panel, part]) as (dst, src):
            arguments = PackWeightsArguments.ordered(
                src=src, stride=part.strides[0], dst=dst, k=len(panel), n=len(part), zero=0
            )
            machine.call(address, *arguments)
    layout.close_up(panels, weights.oc)
    return replace(weights, data=panels, format=layout.format)
