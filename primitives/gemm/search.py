"""Finds the cheapest tiling, blocks and split among threads, by the cost model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from brgemm.integers import ceil_div
from brgemm.isa.capabilities import Way
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import Target
from brgemm.primitives.common.plan import threads_worth
from brgemm.primitives.gemm import partition
from brgemm.primitives.gemm.blocks import Blocks, Part, candidates
from brgemm.primitives.gemm.cost import call_cycles, cost
from brgemm.primitives.gemm.partition import Grid, Output
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import Tiling, tilings
from brgemm.primitives.weights.layout import Panels

WHOLE = Grid()
NEARLY_FREE = 1.02  # what fewer threads, or finer pieces, may cost
PIECES = (4, 2)  # in a share
LEAST_PIECE = 250_000  # cycles: a smaller one ends before a slow core could matter


@dataclass(frozen=True)
class Offer:
    """One way to run a problem, and its cost."""

    cycles: float
    tiling: Tiling
    blocks: Blocks
    grid: Grid = WHOLE  # of shares
    finer: Grid = WHOLE  # of pieces in a share


def output_of(problem: Problem, target: Target, tiling: Tiling) -> Output:
    return Output(problem.products, problem.row_class(target)[0], problem.oc, tiling.width)


def alone(problem: Problem, target: Target, impl: str, way: Way) -> Offer:
    """An implementation's best on one thread."""
    choices = tilings(problem, target, impl, way.operand)
    return _cheapest(offer for tiling in choices for offer in _offers(problem, target, tiling, WHOLE))


def paid_threads(problem: Problem, target: Target, single: Offer) -> int:
    """In a model, a layer finds its weights gone from the caches, and one core cannot fill the bus."""
    weights = problem.oc * problem.depth * FORMATS[problem.format].size if problem.layout(Panels) else 0
    return max(threads_worth(single.cycles, target), int(weights / target.costs.thread_bytes))


def on_threads(problem: Problem, target: Target, impl: str, way: Way, single: Offer, cpus: int) -> Offer:
    """Its best on up to `cpus` threads. Where the bus is the limit, it takes as few as will fill it."""
    offered = tilings(problem, target, impl, way.operand)
    choices = [tiling for tiling in offered if tiling.suits_unit == single.tiling.suits_unit]

    def best_with(threads: int) -> Offer:
        if threads == 1:
            return single
        return _cheapest(
            offer
            for tiling in choices
            for grid in partition.grids(output_of(problem, target, tiling), threads, target.caches.l2_cores)
            for offer in _offers(problem, target, tiling, grid)
        )

    threads = min(cpus, paid_threads(problem, target, single))
    best = best_with(threads)
    limit = NEARLY_FREE * best.cycles
    # Half as many cannot do if even perfect scaling would be too slow.
    while (threads := threads // 2) and single.cycles / threads <= limit:
        if (fewer := best_with(threads)).cycles > limit:
            break
        best = fewer
    return _in_pieces(problem, target, best) if best.grid.threads > 1 else best


def _in_pieces(problem: Problem, target: Target, whole: Offer) -> Offer:
    """With each share cut into pieces that a faster thread may take, if that is nearly free."""
    output = output_of(problem, target, whole.tiling)
    grid = whole.grid
    share = output._replace(
        products=ceil_div(output.products, grid.products),
        least_rows=output.least_rows // grid.rows,
        columns=partition.widest(output, grid),
    )
    for count in (count for count in PIECES if count * LEAST_PIECE <= whole.cycles):
        cut = _cheapest(
            offer
            for finer in partition.grids(share, count, cluster=1)
            for offer in _offers(problem, target, whole.tiling, grid, finer)
        )
        if cut.cycles <= NEARLY_FREE * whole.cycles:
            return cut
    return whole


def _cheapest(offers: Iterable[Offer]) -> Offer:
    return min(offers, key=lambda offer: offer.cycles)


def _offers(
    problem: Problem, target: Target, tiling: Tiling, grid: Grid, finer: Grid = WHOLE
) -> Iterator[Offer]:
    output = output_of(problem, target, tiling)
    share_columns = partition.widest(output, grid)
    columns = partition.widest(output._replace(columns=share_columns), finer)
    products = ceil_div(problem.products, grid.products)
    neighbours = min(grid.threads, target.caches.l2_cores)
    # Pieces go to whichever thread is free, so neighbours no longer read the same data.
    same_src, same_weights = grid.sharers(neighbours) if finer == WHOLE else (1, 1)
    part = Part(
        rows=ceil_div(problem.mb, grid.rows * finer.rows),
        columns=columns,
        products=products * finer.rows * finer.columns,
        neighbours=neighbours,
        same_src=same_src,
        same_weights=same_weights,
    )
    parts = products * finer.rows * share_columns / columns
    for blocks in candidates(problem, target, tiling, part):
        each = cost(problem, target, tiling, blocks, part)
        yield Offer(call_cycles(target, each, parts=parts, threads=grid.threads), tiling, blocks, grid, finer)
