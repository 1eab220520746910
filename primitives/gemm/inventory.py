"""Every routine that a layer or a one-off call can need, found by asking the planner about small problems."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from brgemm.isa.capabilities import COMPUTES, QUANTIZED, Capability, way_for
from brgemm.isa.elements import ELEMENTS, element
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.isa.targets import MAX_ROWS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.gemm import Driver
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import Finish
from brgemm.kernels.moves.quantize_weights import QuantizeWeights
from brgemm.primitives.gemm.arrange import layer_panels, panel_packer, suits_src
from brgemm.primitives.gemm.plan import finish_for, kernels_for
from brgemm.primitives.gemm.problem import Problem, row_class
from brgemm.primitives.gemm.tiles import PACES, WIDE_REGISTERS, Tiling, tilings
from brgemm.primitives.weights.layout import Panels, block_panels, dense
from brgemm.primitives.weights.quantize import FORMAT_OF
from brgemm.primitives.weights.stored import type_in_blocks
from brgemm.runtime.pinning import Pinned, ProbeUnit

LARGE = 4096
ZERO_POINTS = [frozenset(names.split()) for names in ("", "src_zero", "wei_zero", "src_zero wei_zero")]


def routines(target: Target, row: Capability) -> set[Routine]:
    """What one row of the capability table needs."""
    found: set[Routine | None] = {Driver(ELEMENTS[row.accumulator].size), *_packers(target, row)}
    operand = way_for(target, row.src, row.weights).operand
    seen: set[tuple[Tiling, bool]] = set()
    for problem, impl in _problems(target, row, _shapes(target)):
        for tiling in tilings(problem, target, impl, problem.compute or operand):
            # Many widths share a tiling, and a tiling is all that the kernels know of OC.
            if (key := (tiling, problem.oc < tiling.width)) not in seen:
                seen.add(key)
                rows = range(1, problem.mb + 1)  # that a thread may be given
                found.update(tiling.movers)
                found.update(kernels_for(tiling, rows, problem.oc, tail=True).values())
                for pace in PACES if tiling.pace else [0]:
                    found.update(
                        kernels_for(replace(tiling, pace=pace), rows, problem.oc, tail=False).values()
                    )
    found.update(finish_for(problem, target) for problem in _epilogues(row))
    return {routine for routine in found if routine} | _for_matrix_unit(target, row)


def _for_matrix_unit(target: Target, row: Capability) -> set[Routine]:
    """Convolutions use the same tiles."""
    if not target.matrix_unit or not ELEMENTS[row.src].is_byte:
        return set()
    unit = replace(target.matrix_unit, cpus=frozenset([0]))
    target = replace(target, matrix_unit=unit)
    found: set[Routine] = {Pinned(), ProbeUnit(unit.depth), Finish("int32", "int32", "", target.tuning.lmul)}
    for problem, impl in _problems(target, row, [(LARGE, LARGE, LARGE)]):
        for tiling in tilings(problem, target, impl, way_for(target, row.src, row.weights).operand):
            if tiling.suits_unit:
                found.update(tiling.movers, kernels_for(tiling, range(1, LARGE), LARGE, tail=False).values())
    return found | {routine.for_matrix_unit() for routine in found}


def _packers(target: Target, row: Capability) -> list[Routine]:
    """What a new layer runs."""
    if row.weights not in QUANTIZED.values():
        return [panel_packer(target, _panels(target, row, x).format) for x in _zero_points(row)]
    formats = (format for format in FORMAT_OF.values() if type_in_blocks(format) == row.weights)
    layouts = (
        block_panels(target, format, compute) for format, compute in product(formats, (None, *COMPUTES))
    )
    # Weights whose rows are not contiguous reach the quantiser as float32.
    return [QuantizeWeights(source, x.format) for x, source in product(layouts, (row.src, "float32"))]


def _zero_points(row: Capability) -> list[frozenset[str]]:
    types = {"src_zero": row.src, "wei_zero": row.weights}
    return [names for names in ZERO_POINTS if all(element(types[name]).is_byte for name in names)]


def _panels(target: Target, row: Capability, operands: frozenset[str]) -> Panels:
    return layer_panels(target, row.weights, row.weights, None, zero_points="wei_zero" in operands)


def _shapes(target: Target) -> Iterator[tuple[int, int, int]]:
    """Each class of rows that has tiles of its own, and every remainder of columns."""
    lanes = target.isa.lanes
    widest = max(WIDE_REGISTERS * lanes, target.panel)
    heights = sorted({row_class(mb, target.tuning.rows)[-1] for mb in [*range(1, MAX_ROWS + 2), LARGE]})
    # A tile's columns go by registers, whole or not, and a dot tile's one by one.
    widths = {*range(1, 17), *range(lanes, 2 * widest + 1, lanes), *range(1, 2 * widest, lanes), LARGE}
    yield from product(heights, [LARGE], sorted(widths))
    yield from product(heights, [1, 33, 64, LARGE + 1], [1, widest + 1, LARGE])


def _problems(
    target: Target, row: Capability, shapes: Iterable[tuple[int, int, int]]
) -> Iterator[tuple[Problem, str]]:
    """Each shape, with each choice of zero points, in each layout, and the implementation that reads it."""
    if row.weights in QUANTIZED.values():
        yield from ((problem, "packed") for problem in _block_problems(target, row))
        return
    for operands, (mb, ic, oc) in product(_zero_points(row), shapes):
        panels = (_panels(target, row, operands),)
        problem = Problem(mb, ic, oc, src=row.src, weights=row.weights, layouts=panels, operands=operands)
        if suits_src(panels[0].format, row.src):
            yield problem, "packed"
        by_ic = replace(problem, layouts=dense(row.weights, oc, ic, transposed=False)[-1:])
        by_oc = replace(problem, layouts=dense(row.weights, oc, ic, transposed=True))
        yield from ((by_ic, "packed"), (by_oc, "packed"))
        if "wei_zero" not in operands:
            yield by_oc, "direct"
        if not operands:
            yield by_ic, "dot"


def _block_problems(target: Target, row: Capability) -> Iterator[Problem]:
    """Staged tiles are alike for every format, so one has all the shapes. Others are a panel or two wide."""
    formats = [x for x in BLOCK_FORMATS.values() if x.together == 1 and type_in_blocks(x) == row.weights]
    for format, compute in product(formats, (None, *COMPUTES)):
        if compute and not format.has_integers:
            continue
        panels = block_panels(target, format, compute)
        widths = range(2 * panels.width + 1, 4 * panels.width + 1, target.tuning.lmul * target.isa.lanes)
        shapes = (
            _shapes(target) if format == formats[0] and not compute else product((1, 2, LARGE), [1], widths)
        )
        for mb, ic, oc in shapes:
            yield Problem(mb, ic, oc, src=row.src, weights=row.weights, layouts=(panels,), compute=compute)


def _epilogues(row: Capability) -> Iterator[Problem]:
    for out, name in product(row.outputs, activations.FUNCTIONS):
        if out not in ("int32", "int64"):  # which are exact, and have none
            activation = activations.join(name, 1, 1)
            yield Problem(1, 1, 1, src=row.src, out=out, activation=activation, operands=frozenset(["mul"]))
