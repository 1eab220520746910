"""Chooses how a layer keeps its weights, and puts them so."""

import math
from dataclasses import replace

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import QUANTIZED, TABLE, Way, way_for
from brgemm.isa.elements import ELEMENTS, element
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS
from brgemm.isa.targets import Target
from brgemm.kernels.moves.packing import PackWeights, PackWeightsArguments
from brgemm.primitives.common.options import GENERATED, Options
from brgemm.primitives.gemm import dispatch
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.search import alone
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.layout import Panels, block_panels, dense, panels_for
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime import selection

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
    target, impl = options.target, options.impl
    try:
        if impl != "numpy" and weights.oc * weights.ic:
            way = packing_way(target, weights.type)
            if impl not in GENERATED:
                impl = choose_impl(weights.type, weights.oc, weights.ic, target)
            if impl == "packed":
                return _with_sums(_packed(weights, options, way)), impl
            if weights.type in QUANTIZED.values():
                raise UnsupportedError(f"impl {impl}: quantised weights are kept in panels")
    except UnsupportedError as error:
        dispatch.tolerate(error, options, typical_src(target, weights.type), weights.type)
        impl = None
    if weights.format in FORMATS and FORMATS[weights.format].in_words:
        weights = replace(weights, data=weights.matrix(), format=weights.type, sums=None)
    rows = weights.rows()
    if impl == "direct":
        return replace(weights, data=np.asfortranarray(rows) if owned else rows.copy("F")), "direct"
    return replace(weights, data=np.ascontiguousarray(rows) if owned else rows.copy("C")), "dot"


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
    # Zero points are removed while staging, which reads single bytes.
    return panels_for(target, type if zero_points else packing_way(target, type).packed)


def _with_sums(weights: Weights) -> Weights:
    if not element(FORMATS[weights.format].in_words).is_byte:
        return replace(weights, sums=None)
    if weights.sums is not None:
        return weights
    chunks = codec.chunks(weights.oc, weights.ic)
    return replace(weights, sums=np.concatenate([weights.matrix(x).sum(1, np.int32) for x in chunks]))


def _packed(weights: Weights, options: Options, way: Way) -> Weights:
    target, zero_points = options.target, weights.zero_point is not None
    layout = layer_panels(target, weights.type, weights.format, options.compute, zero_points=zero_points)
    if weights.layouts == (layout,):
        return weights
    dtype, shape = arrays.dtype_of(FORMATS[layout.format].stored), layout.shape(weights.oc, weights.ic)
    panels = arrays.aligned(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    if layout.format in BLOCK_FORMATS:
        for index, panel in enumerate(panels):
            layout.fill(panel, weights.rows(slice(index * layout.width, (index + 1) * layout.width)))
        return replace(weights, data=panels, format=layout.format)

    machine, packer = selection.machine(target, way), panel_packer(target, layout.format)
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
