"""A problem with its weights in each of their layouts, described without any array."""

from dataclasses import replace

from brgemm import arrays
from brgemm.isa.capabilities import QUANTIZED, Way, way_for
from brgemm.isa.targets import Target
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import panel_width


def packing_way(target: Target, weights: str) -> Way:
    """A layer packs before it has seen any src, so the weights' type alone decides how."""
    return way_for(target, "float32" if weights in QUANTIZED.values() else weights, weights)


def in_place(problem: Problem, *, transposed: bool) -> Problem:
    size = arrays.dtype_of(problem.format).itemsize
    return replace(
        problem, wei_strides=(size, problem.oc * size) if transposed else (problem.ic * size, size)
    )


def in_panels(problem: Problem, target: Target) -> Problem:
    format = packing_way(target, problem.weights).packed
    return replace(problem, format=format, panel=panel_width(target, format), wei_strides=(0, 0))
