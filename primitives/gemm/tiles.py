"""Which register tiles suit a problem. The bundle is built from the same rules, so it has them all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import MAX_ROWS, Target
from brgemm.kernels.dot import Dot
from brgemm.kernels.nest import Tile, edge, temporaries
from brgemm.kernels.packing import PackSrc, PackWeights
from brgemm.primitives.gemm.problem import Problem, ceil_div, last_pitch

DOT_GROUPS = 16  # register groups for a dot tile's sums and operands
WIDE_REGISTERS = 8  # sums that hide a multiply-add's latency
PACES = (0, 1, 2, 4)  # the values of Tile.prefetch


@dataclass(frozen=True)
class Tiling:
    tile: Tile | Dot
    tail: Tile | Dot | None  # for the last columns
    width: int
    pack_src: PackSrc | None = None
    pack_wei: PackWeights | None = None

    @property
    def rows(self) -> int:
        """Blocks and shares are multiples of this, so that only the very last row group is short."""
        return (self.tail or self.tile).rows

    def paced(self, steps: int) -> "Tiling":
        """With that many steps between prefetches, if the tile makes any."""
        if isinstance(self.tile, Tile) and self.tile.prefetch:
            return replace(self, tile=replace(self.tile, prefetch=steps))
        return self

    def kernels(self, rows: int, columns: int) -> dict[str, Tile | Dot]:
        """The micro-kernels that an output of this size needs, by their names in the driver's record."""
        kernels = {}
        for name, tile in (("tile", self.tile if columns >= self.width else None), ("tail", self.tail)):
            if tile and rows >= tile.rows:
                kernels[f"{name}_full"] = tile
            if tile and rows % tile.rows:
                kernels[f"{name}_last"] = replace(tile, rows=rows % tile.rows)
        return kernels


def panel_vectors(target: Target, format: str) -> int:
    """A word format's decoder leaves room for only one group of several registers."""
    return 1 if FORMATS[format].block and target.tuning.lmul > 1 else target.tuning.vectors


def panel_width(target: Target, format: str) -> int:
    return panel_vectors(target, format) * target.tuning.lmul * target.isa.lanes


def tilings(problem: Problem, target: Target, impl: str, operand: str) -> Iterator[Tiling]:
    if impl == "dot":
        yield from _dots(problem, target, operand)
        return
    # Weights are staged through L1 if they must be rearranged, and may be if decoding them is dear.
    must = (impl == "packed" and not problem.panel) or "wei_zero" in problem.operands
    if not must:
        yield from _tiles(problem, target, operand, None)
    if must or (problem.panel and problem.format != operand):
        transposed = not (problem.panel or problem.oc_contiguous)
        stage = PackWeights(problem.format, operand, panel_width(target, problem.format), transposed)
        yield from _tiles(problem, target, operand, stage)


def _dots(problem: Problem, target: Target, operand: str) -> Iterator[Tiling]:
    # One LMUL for every tile, since it fixes the order of summation. LMUL 1 loads at two thirds the rate.
    lmul = min(2, target.isa.lmuls[-1])
    groups = DOT_GROUPS if problem.src == problem.format == operand else DOT_GROUPS - 3
    # In a fixed order, the rows that pass by a lone column take turns in two groups.
    tallest = 4 if problem.oc > 1 else groups - 5 if target.isa.in_order else 6
    for rows in range(1, min(tallest, problem.mb) + 1):
        columns = max(1, min(problem.oc, (groups - rows) // (rows + 1)))
        tile = Dot(rows, columns, lmul, problem.src, problem.format, operand)
        yield Tiling(
            tile, replace(tile, columns=problem.oc % columns) if problem.oc % columns else None, columns
        )


def _tiles(problem: Problem, target: Target, operand: str, stage: PackWeights | None) -> Iterator[Tiling]:
    isa, tuning, mb = target.isa, target.tuning, problem.mb
    format, panel = operand if stage else problem.format, panel_vectors(target, problem.format)
    spare = temporaries(isa, format, operand)
    most = min(tuning.rows * tuning.vectors // panel, MAX_ROWS, isa.tile_rows(panel, tuning.lmul, spare))
    if most < 1 or (FORMATS[format].block and mb > most):
        return
    vectors = panel if stage else _widened(problem, target, operand)
    width, prefetch = vectors * tuning.lmul * isa.lanes, int(tuning.prefetch and vectors == panel)
    converts = problem.src != operand or "src_zero" in problem.operands or problem.depth != problem.ic

    for rows in sorted({min(mb, most), ceil_div(mb, ceil_div(mb, most))}, reverse=True):
        tile = Tile(
            rows, vectors, tuning.lmul, False, panel, tuning.unroll, operand, format, operand, prefetch
        )
        tail = edge(tile, isa, problem.oc % width)
        if converts or (mb > 1 and problem.ic >= target.limits.small_ic):
            yield Tiling(tile, tail, width, PackSrc(problem.src, operand, tuning.unroll), stage)
        if converts:
            continue
        if tail and isa.arch == "riscv64":
            # Rows that are read in place can be grouped otherwise for the tail, whose sums take less room.
            room = min(MAX_ROWS, mb, isa.tile_rows(tail.vectors, tail.lmul, spare))
            tail = replace(tail, rows=max(rows, room // rows * rows))
        yield Tiling(tile, tail, width, None, stage)


def _widened(problem: Problem, target: Target, operand: str) -> int:
    """A tile's vectors. With a row or two, panels side by side keep more sums and more streams in flight."""
    isa, lmul, mb, native = target.isa, target.tuning.lmul, problem.mb, problem.format == operand
    vectors, size = panel_vectors(target, problem.format), ELEMENTS[FORMATS[problem.format].stored].size
    narrow_end = problem.panel and last_pitch(problem.oc, problem.panel, size) < problem.panel
    load_bound = problem.panel and native and isa.in_order
    if mb > 2 or narrow_end or load_bound:
        return vectors
    # On x86, a weight that is used once goes from memory straight into its multiply-add.
    spare = 0 if mb == 1 and native and isa.arch == "x86_64" else temporaries(isa, problem.format, operand)
    while mb * 2 * vectors * lmul <= WIDE_REGISTERS and isa.tile_rows(2 * vectors, lmul, spare) >= mb:
        vectors *= 2
    return vectors
