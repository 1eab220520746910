"""Chooses how a layer keeps its weights, and puts them so."""

from dataclasses import replace

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import FLOATS, QUANTIZED, TABLE, Way, way_for
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import Target
from brgemm.kernels.packing import PackWeights
from brgemm.primitives.gemm import dispatch, quantize
from brgemm.primitives.gemm.executor import aligned
from brgemm.primitives.gemm.plan import GENERATED, offer
from brgemm.primitives.gemm.problem import Problem, ceil_div, last_pitch
from brgemm.primitives.gemm.tiles import panel_width
from brgemm.primitives.gemm.weights import Options, Weights
from brgemm.runtime import selection

TYPICAL_MB = 32  # a layer settles its order of summation before it has seen any batch


def arrange(weights: Weights, options: Options, *, owned: bool) -> tuple[Weights, str]:
    """Weights in the layout of the implementation that suits them, and its name.

    They are copied unless they are `owned` and already in that layout.
    """
    target, impl = options.target, options.impl
    # Of the types of src that these weights take, the first that has a kernel here: their own, else float32.
    rows = [row.on(target) for row in TABLE.values() if row.weights == weights.type]
    rows.sort(key=lambda row: (not row.way, row.src != weights.type))
    src = rows[0].src if rows else weights.type
    try:
        if impl != "numpy" and weights.oc * weights.ic:
            way = way_for(target, src, weights.type)
            if impl not in GENERATED:
                impl = choose_impl(weights, target, way)
            if impl == "packed":
                return _packed(weights, target, way), impl
            if weights.type in QUANTIZED.values():
                raise UnsupportedError(f"impl {impl}: quantised weights are kept in panels")
    except UnsupportedError as error:
        dispatch.tolerate(error, options, src, weights.type)
        impl = None
    if weights.format == "bfloat16x2":
        weights = replace(weights, data=weights.matrix(), format="bfloat16")
    data = np.array(weights.rows(), order="F" if impl == "direct" else "C", copy=None if owned else True)
    return replace(weights, data=data), "direct" if impl == "direct" else "dot"


def choose_impl(weights: Weights, target: Target, way: Way) -> str:
    width = panel_width(target, way.packed)
    if weights.type not in FLOATS or weights.oc >= max(width, target.limits.small_oc):
        return "packed"
    type, size = weights.type, ELEMENTS[weights.type].size
    row = weights.ic * size
    rows = Problem(TYPICAL_MB, weights.ic, weights.oc, 1, type, type, type, type, row, (row, size))
    panels = replace(rows, format=way.packed, panel=width)
    return "dot" if offer(rows, target, "dot", way)[0] < offer(panels, target, "packed", way)[0] else "packed"


def panel_packer(target: Target, format: str) -> PackWeights:
    stored = FORMATS[format].stored
    return PackWeights(stored, stored, panel_width(target, format), True)


def _packed(weights: Weights, target: Target, way: Way) -> Weights:
    packer = panel_packer(target, way.packed)
    if (weights.format, weights.panel) == (way.packed, packer.width):
        return weights
    machine = selection.machine(target, way)
    address = machine.address(packer, target.isa)
    rows = weights.rows() if weights.format == way.packed else weights.matrix()
    width, depth = (
        packer.width,
        ceil_div(rows.shape[1], 2) if way.packed != weights.format == "bfloat16" else rows.shape[1],
    )
    dtype = arrays.dtype_of(packer.source)
    panels = (
        aligned(ceil_div(weights.oc, width) * depth * width * dtype.itemsize)
        .view(dtype)
        .reshape(-1, depth, width)
    )
    for index, panel in enumerate(panels):
        part: Array = rows[index * width : (index + 1) * width]
        part = arrays.with_rows(part) if part.dtype == dtype else quantize.pair_up(part)
        with machine.mapped([panel, part]) as (to, source):
            machine.call(address, source, part.strides[0], to, depth, len(part), 0)
    pitch = last_pitch(weights.oc, width, dtype.itemsize)
    panels[-1].reshape(-1)[: depth * pitch] = panels[-1, :, :pitch].flatten()
    return replace(weights, data=panels, format=way.packed)
