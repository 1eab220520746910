"""Every routine that a layer or a one-off call can need, found by asking the planner about small problems."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from brgemm.isa.capabilities import BYTES, QUANTIZED, TABLE, Capability, way_for
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.targets import MAX_ROWS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels import activations
from brgemm.kernels.dynamic import QuantizeTensor
from brgemm.primitives.gemm import layouts
from brgemm.primitives.gemm.arrange import panel_packer
from brgemm.primitives.gemm.plan import THREAD_ROUTINES, routines_for
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import PACES, WIDE_REGISTERS, Tiling, tilings
from brgemm.runtime.guest import Server

LARGE = 4096
ZERO_POINTS = [frozenset(names.split()) for names in ("", "src_zero", "wei_zero", "src_zero wei_zero")]


def rows(target: Target) -> list[Capability]:
    """The rows of the capability table that have kernels."""
    return [row for row in TABLE.values() if row.on(target).way]


def runtime(target: Target) -> set[Routine]:
    """What belongs to no one row of the capability table."""
    server = [Server()] if target.isa.arch == "riscv64" else []
    return {*THREAD_ROUTINES.values(), QuantizeTensor(target.tuning.lmul), *server}


def routines(target: Target, row: Capability) -> set[Routine]:
    """What one row of the capability table needs, beside `runtime`."""
    found: set[Routine] = {panel_packer(target, layouts.packing_way(target, row.weights).packed)}
    operand = way_for(target, row.src, row.weights).operand
    seen: set[tuple[Tiling, int, bool]] = set()
    for problem, impl in _problems(target, row):
        for tiling in tilings(problem, target, impl, operand):
            # Many widths share a tiling, and a tiling is all that the kernels know of OC.
            if (key := (tiling, problem.mb, problem.oc < tiling.width)) not in seen:
                seen.add(key)
                for paced in {tiling.paced(steps) for steps in PACES}:
                    found.update(routines_for(problem, target, paced).values())
    # The epilogue is a routine of its own, the same beside any tiling.
    for finished in _epilogues(problem, row):
        found.update(routines_for(finished, target, tiling).values())
    return found


def _shapes(target: Target) -> Iterator[tuple[int, int, int]]:
    """Every remainder of rows and of columns, both alone and after a whole tile."""
    lanes, widest = target.isa.lanes, max(WIDE_REGISTERS * target.isa.lanes, target.panel)
    heights = [*range(1, 2 * MAX_ROWS + 2), LARGE]
    # A tile's columns go by registers, whole or not, and a dot tile's one by one.
    widths = {*range(1, 17), *range(lanes, 2 * widest + 1, lanes), *range(1, 2 * widest, lanes), LARGE}
    yield from product(heights, [LARGE], sorted(widths))
    yield from product(heights, [1, 33, 64, LARGE + 1], [1, widest + 1, LARGE])


def _problems(target: Target, row: Capability) -> Iterator[tuple[Problem, str]]:
    """Each shape, with each choice of zero points, in each layout, and the implementation that reads it."""
    quantized = row.weights in QUANTIZED.values()
    empty = Problem(0, 0, 0, 1, row.src, row.weights, row.weights, row.outputs[0])
    for operands in ZERO_POINTS if row.src in BYTES else ZERO_POINTS[:1]:
        for mb, ic, oc in _shapes(target):
            stride = ic * ELEMENTS[row.src].size
            problem = replace(empty, mb=mb, ic=ic, oc=oc, src_stride=stride, operands=operands)
            yield layouts.in_panels(problem, target), "packed"
            if not quantized:
                by_ic, by_oc = (layouts.in_place(problem, transposed=flag) for flag in (False, True))
                yield from ((by_ic, "packed"), (by_oc, "packed"))
                if "wei_zero" not in operands:
                    yield by_oc, "direct"
                if not operands:
                    yield by_ic, "dot"


def _epilogues(problem: Problem, row: Capability) -> Iterator[Problem]:
    for out, name in product(row.outputs, activations.FUNCTIONS):
        if out != "int32":  # which is exact, and has none
            activation = activations.join(name, 1, 1)
            yield replace(problem, out=out, activation=activation, operands=problem.operands | {"mul"})
