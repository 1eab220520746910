"""Which register tiles suit a problem. The bundle is built from the same rules, so it has them all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from brgemm.integers import ceil_div
from brgemm.isa.elements import ELEMENTS, accumulator, element
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS
from brgemm.isa.matrix_unit import MatrixUnit
from brgemm.isa.targets import MAX_ROWS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.block_products import BlockSums, Dequantized, PartProduct, RoundedPart
from brgemm.kernels.micro.dot import Dot
from brgemm.kernels.micro.integer_products import WordDots, byte_partner, shift_between
from brgemm.kernels.micro.matrix_product import MatrixProduct, matrix_tile
from brgemm.kernels.micro.nest import TileShape, edge
from brgemm.kernels.micro.product import StepProduct, product_for
from brgemm.kernels.micro.tile import Tile
from brgemm.kernels.moves.copy import CopyRows
from brgemm.kernels.moves.packing import PackSrc, PackWeights, SpreadSrc, SpreadWeights
from brgemm.kernels.moves.rounding import RoundSrc
from brgemm.kernels.moves.shift_bias import ShiftBias
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.layout import Columns, Layout, Panels, Rows, panel_vectors, panels_for

DOT_COLUMNS = 7  # at most, since each takes a pointer
WIDENING_GROUPS = 3  # of registers in a dot tile, for operands on their way to the operand type
WIDE_REGISTERS = 8  # sums that hide a multiply-add's latency
WIDE_PANELS = 4  # streams that keep a core's share of memory busy
PACES = (0, 1, 2, 4)  # the values of Tile.prefetch

Shape: TypeAlias = TileShape | Dot


@dataclass(frozen=True)
class Tiling:
    """The micro-kernels of one way to run a problem, and what is rearranged for them."""

    layout: Layout  # in which the weights are read
    operand: str
    tile: Shape
    tail: Shape | None  # for the last columns
    width: int  # of `tile`
    pack_src: PackSrc | None = None
    gather_src: CopyRows | None = None  # brings src into L1 for `pack_src`
    pack_weights: PackWeights | None = None
    pace: int = 0  # steps between the prefetches of `tile`, or 0 for none
    round_src: RoundSrc | None = None
    shift_bias: ShiftBias | None = None

    @property
    def movers(self) -> list[Routine]:
        """The routines that make the operands ready for the kernels."""
        routines = self.pack_src, self.gather_src, self.round_src, self.pack_weights, self.shift_bias
        return [routine for routine in routines if routine]

    @property
    def suits_unit(self) -> bool:
        """Whether its kernels have a form for the matrix unit."""
        return isinstance(self.tile, TileShape) and isinstance(self.tile.product, MatrixProduct)

    def a_size(self, src: str) -> float:
        """Bytes for each step of a row of src, where the kernel reads it."""
        if self.round_src:
            return RoundedPart(self.round_src.steps).size / self.round_src.steps
        return ELEMENTS[self.operand if self.pack_src else src].size

    def kernel(self, height: int, *, tail: bool) -> Tile | Dot:
        shape = self.tail if tail else self.tile
        assert shape
        shape = replace(shape, rows=height)
        if isinstance(shape, Dot):
            return shape
        pace = 0 if tail else self.pace
        return Tile(shape, min(pace, 1) if isinstance(shape.product, PartProduct) else pace)


def layout_for(problem: Problem, impl: str) -> Layout | None:
    """The layout in which an implementation would read the weights, if there is one."""
    if impl == "dot":
        return problem.layout(Rows)
    return problem.layout(Columns) if impl == "direct" else next(iter(problem.layouts), None)


def tilings(problem: Problem, target: Target, impl: str, operand: str) -> Iterator[Tiling]:
    layout = layout_for(problem, impl)
    assert layout
    if impl == "dot":
        yield from _dots(problem, target, layout, operand)
        return
    if layout.format in BLOCK_FORMATS:
        yield from _part_tiles(problem, target, layout)
        if not problem.compute:
            stage = PackWeights(
                layout.format, operand, panels_for(target, layout.format).width, transposed=False
            )
            yield from _tiles(problem, target, layout, operand, stage)
        return
    if element(FORMATS[layout.format].in_words).is_byte:
        yield from _byte_tiles(problem, target, layout)
        return
    unit = target.confirmed_unit
    in_bytes = element(problem.src).is_byte and problem.operands.isdisjoint(["src_zero", "wei_zero"])
    if unit and in_bytes and impl == "packed" and not isinstance(layout, Panels):
        stage = SpreadWeights(layout.format, layout.format, unit.panel, isinstance(layout, Rows), unit.depth)
        yield replace(_matrix_tiling(problem, target, layout, unit), pack_weights=stage)
    # Weights are staged through L1 if they must be rearranged, and may be if decoding them is dear.
    in_panels = isinstance(layout, Panels)
    must_stage = (impl == "packed" and not in_panels) or "wei_zero" in problem.operands
    if not must_stage:
        yield from _tiles(problem, target, layout, operand, None)
    if must_stage or (in_panels and layout.format != operand):
        width = panels_for(target, layout.format).width
        transposed = isinstance(layout, Rows)
        pairs = _in_words(target, operand) and not transposed
        stage = PackWeights(layout.format, operand, width, transposed, together=2 if pairs else 1)
        yield from _tiles(problem, target, layout, operand, stage)


def _byte_tiles(problem: Problem, target: Target, layout: Layout) -> Iterator[Tiling]:
    """Bytes are multiplied as they are, so src's zero point is taken off the bias instead."""
    assert ELEMENTS[problem.src].is_byte
    if target.matrix_unit:
        tiling = _matrix_tiling(problem, target, layout, target.matrix_unit)
        return iter([replace(tiling, shift_bias=ShiftBias(0) if "src_zero" in problem.operands else None)])
    operand = byte_partner(problem.weights)
    shift = shift_between(problem.src, operand)
    shift_bias = ShiftBias(shift) if shift or "src_zero" in problem.operands else None
    return (replace(x, shift_bias=shift_bias) for x in _tiles(problem, target, layout, operand, None))


def _matrix_tiling(problem: Problem, target: Target, layout: Layout, unit: MatrixUnit) -> Tiling:
    tile = matrix_tile(unit, target.isa, problem.src, problem.weights)
    tile = replace(tile, rows=min(tile.rows, problem.mb))
    tail = tile if problem.oc % unit.panel else None
    pack_src = SpreadSrc(problem.src, problem.src, unit.depth)
    return Tiling(layout, problem.src, tile, tail, unit.panel, pack_src=pack_src)


def _in_words(target: Target, operand: str) -> bool:
    return target.isa.backend.dots_pairs and accumulator(operand) == "int32"


def _step_product(target: Target, layout: Layout, operand: str, stage: PackWeights | None) -> StepProduct:
    if not stage:
        b = layout.format
    else:
        b = stage.operand if stage.together == 1 else f"{stage.operand}x{stage.together}"
    return (WordDots if _in_words(target, operand) else product_for)(operand, b, operand)


def _dots(problem: Problem, target: Target, layout: Layout, operand: str) -> Iterator[Tiling]:
    # One LMUL for every tile, since it fixes the order of summation. LMUL 1 loads at two thirds the rate.
    lmul = min(2, target.isa.lmuls[-1])
    groups = target.isa.registers // lmul
    if not problem.src == layout.format == operand:
        groups -= WIDENING_GROUPS
    if accumulator(operand) == "int64":
        groups //= 2
    if problem.oc > 1:
        tallest = 4
    elif target.isa.in_order:
        tallest = groups - 5  # in a fixed order, the rows that pass by a lone column take turns in two groups
    else:
        tallest = 6
    for rows in range(1, min(tallest, problem.mb) + 1):
        # Each column takes a group for each of its sums, and one for its weights.
        columns = max(1, min(problem.oc, DOT_COLUMNS, (groups - rows) // (rows + 1)))
        tile = Dot(rows, columns, lmul, problem.src, layout.format, operand)
        tail = replace(tile, columns=problem.oc % columns) if problem.oc % columns else None
        yield Tiling(layout, operand, tile, tail, columns)


def _tiles(
    problem: Problem, target: Target, layout: Layout, operand: str, stage: PackWeights | None
) -> Iterator[Tiling]:
    isa, tuning = target.isa, target.tuning
    mb = problem.mb
    product = _step_product(target, layout, operand, stage)
    panel = panel_vectors(target, layout.format)
    tallest = min(tuning.rows * tuning.vectors // panel, MAX_ROWS, product.most_rows(isa, panel, tuning.lmul))
    if tallest < 1 or (not stage and product.format.steps > product.depth and mb > tallest):
        return  # decoding in registers pays only if it is done once
    vectors = panel if stage else _widened(problem, target, layout, product)
    width = vectors * tuning.lmul * isa.lanes

    tile = TileShape(min(mb, tallest), vectors, tuning.lmul, panel, tuning.unroll, product)
    tail = edge(tile, isa, problem.oc % width) if problem.oc % width else None
    pace = int(tuning.prefetch and vectors == panel)
    if tail and problem.oc < width and isa.backend.free_tails:
        # With no whole tile, the rows can be grouped for the tail, whose sums take less room.
        tail = replace(tail, rows=min(MAX_ROWS, mb, product.most_rows(isa, tail.vectors, tail.lmul)))
        tile = replace(tile, rows=tail.rows)
    yield from _with_src(
        problem, target, Tiling(layout, operand, tile, tail, width, pack_weights=stage, pace=pace)
    )


def _with_src(problem: Problem, target: Target, in_place: Tiling) -> Iterator[Tiling]:
    """With src packed, and as it lies, as far as each is possible and worth pricing."""
    operand = in_place.operand
    converts = problem.src != operand or problem.depth != problem.ic
    if not ELEMENTS[operand].is_byte:
        converts |= "src_zero" in problem.operands or _in_words(target, operand)
    if converts or (problem.mb > 1 and problem.ic >= target.limits.small_ic):
        # Packing reads a stream for each row, and writes one.
        gather = CopyRows(problem.src) if in_place.tile.rows >= target.costs.sure_streams else None
        yield replace(
            in_place, pack_src=PackSrc(problem.src, operand, target.tuning.unroll), gather_src=gather
        )
    if not converts:
        yield in_place


def _part_tiles(problem: Problem, target: Target, layout: Layout) -> Iterator[Tiling]:
    """Tiles that read a block format in place. A tail has the same LMUL, and reads its panel's padding."""
    assert isinstance(layout, Panels)
    isa = target.isa
    tuning = target.tuning
    operand = problem.compute or "float32"
    product = (BlockSums if problem.compute else Dequantized)(operand, layout.format, operand)
    lanes = tuning.lmul * isa.lanes
    vectors = panel = layout.width // lanes
    if not problem.compute:
        if problem.mb > product.most_rows(isa, vectors, tuning.lmul):
            return  # decoding floats in registers pays only if it is done once
        if problem.mb == tuning.lmul == 1 and product.most_rows(isa, 2 * vectors, tuning.lmul):
            vectors *= 2  # so that no multiply-add waits for the last
    rows = min(problem.mb, product.most_rows(isa, vectors, tuning.lmul))
    width = vectors * lanes
    shape = TileShape(rows, vectors, tuning.lmul, panel, tuning.unroll, product)
    rest = problem.oc % width
    tail = replace(shape, vectors=ceil_div(rest, lanes), ragged=True) if rest else None
    # Where a ragged end is free, one kernel serves both cases.
    tile = replace(shape, ragged=isa.backend.free_tails and vectors == 1)
    tiling = Tiling(layout, operand, tile, tail, width, pace=int(tuning.prefetch and vectors == panel))
    if problem.compute:
        yield replace(tiling, round_src=RoundSrc(problem.src, product.format.part))
    else:
        yield from _with_src(problem, target, tiling)


def _widened(problem: Problem, target: Target, layout: Layout, product: StepProduct) -> int:
    """A tile's vectors. With a row or two, panels side by side keep more sums and more streams in flight."""
    isa = target.isa
    lmul = target.tuning.lmul
    mb = problem.mb
    vectors = panel_vectors(target, layout.format)
    native = product.b == product.operand
    if isinstance(layout, Panels):
        narrow_end = layout.last_pitch(problem.oc) < layout.width
        load_bound = native and isa.in_order
        if narrow_end or load_bound:
            return vectors
    if mb > 2 or product.sum_groups > 1:
        return vectors
    # A weight that is used once can go from memory straight into its multiply-add.
    spare = 0 if mb == 1 and native and isa.backend.memory_operands else product.temporaries(isa)
    most = max(WIDE_REGISTERS, WIDE_PANELS * vectors)
    while mb * 2 * vectors * lmul <= most and isa.tile_rows(2 * vectors, lmul, spare) >= mb:
        vectors *= 2
    return vectors
