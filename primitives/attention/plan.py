"""From an attention problem to its jobs: one for each class of key counts, so that a cache can grow."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import FLOATS
from brgemm.isa.elements import FLOAT
from brgemm.isa.targets import LINE, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.attention import CACHE_OPERANDS, AttentionDriver, Operands, Parameters, Scratch
from brgemm.kernels.drivers.kv_cache import PANEL
from brgemm.kernels.drivers.softmax import RowState, Softmax
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.kernels.micro.nest import TileShape, edge
from brgemm.kernels.micro.product import product_for
from brgemm.kernels.moves.stage import HALF_BITS, Stage
from brgemm.primitives.attention.checks import Problem
from brgemm.primitives.common import strips
from brgemm.primitives.common.checks import float_types
from brgemm.primitives.common.plan import JobPlan, Loader, least_cycles
from brgemm.primitives.common.strips import TileChoice, odd_lines
from brgemm.runtime.job import Work

NO_MORE_KEYS = 2**62
BLOCK_KEYS = 224  # repays the softmax's work for each row, in as many planes as a prefetcher can follow
FEWEST_TILES = 8  # down a block, to repay staging its keys and values
MASK_ROWS = 8  # staged at a time, so that they stay in L1
MANY_TILES = 4  # with fewer, staging is most of the work
DIRECT_ROWS = 16  # up to so many, widening a cache in each tile costs less than staging it once
SCORE_OPERATIONS = 30  # vector operations in the softmax, for each register of scores
USUAL_SCALES = 1e-30, 1e30  # between these, the softmax may scale after it has subtracted the peak


@dataclass(frozen=True)
class KeyClass:
    """Key counts that one job serves."""

    counts: range
    threads: int


def _cycles_a_key(problem: Problem, target: Target, rows: float) -> float:
    """A rough cost of staging one key and its value, and of using them for so many rows."""
    costs = target.costs
    features = problem.depth + problem.value_depth
    transposing = 0 if problem.capacity else problem.depth * costs.transpose
    staging = transposing + features * 2 * costs.load
    return (staging + rows * (features + SCORE_OPERATIONS) * costs.fma) / target.isa.lanes


def _keys_for(problem: Problem, target: Target, threads: int) -> int:
    """The fewest keys that give so many threads enough work."""
    cycles = problem.heads // problem.group * _cycles_a_key(problem, target, problem.group * problem.queries)
    keys = math.ceil(least_cycles(threads, target) / cycles)
    return keys if problem.seen(keys) == keys else NO_MORE_KEYS


def key_classes(problem: Problem, target: Target, available: int) -> Iterator[KeyClass]:
    """In order. Threads double from one to the next, and a class also ends where a call stops being brief."""
    most = min(available, problem.heads * problem.queries)
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    starts = [1, *(_keys_for(problem, target, threads) for threads in counts[1:]), NO_MORE_KEYS]
    for threads, (start, stop) in zip(counts, itertools.pairwise(starts), strict=True):
        busy = threads // 2 + 1  # at least: heads may not share out evenly
        too_long = busy * target.isa.backend.first_slice // problem.multiply_adds_a_key + 1
        cut = min(max(too_long, start), stop)
        yield from (KeyClass(part, threads) for part in (range(start, cut), range(cut, stop)) if part)


def plane_columns(target: Target) -> int:
    """The columns in a plane: a cache line of them, if that is whole registers and a tile is whole planes."""
    return math.gcd(max(LINE // FLOAT, target.isa.lanes), target.panel)


def _tile(target: Target) -> TileShape:
    return replace(strips.whole_tile(target), unroll=plane_columns(target))


def readable(target: Target, type: str) -> str:
    """The name by which the target's routines read and write a float type."""
    return HALF_BITS if type == "float16" and type not in float_types(target) else type


def _cache_tiles(target: Target, type: str, rows: int) -> TileChoice:
    """Those that read a cache as it lies, for keys and values alike. Its panels are all whole."""
    isa = target.isa
    width = min(PANEL, target.panel)
    shape = edge(_tile(target), isa, width)
    product = product_for("float32", type, "float32")
    tallest = min(shape.rows, product.most_rows(isa, shape.vectors, shape.lmul))
    shape = replace(shape, rows=tallest, product=product, ragged=False)
    tiles = TileChoice.of(
        isa, shape, [width], lambda most: range(1, min(most, rows) + 1), plane=plane_columns(target)
    )
    return replace(tiles, tail=tiles.whole)


def _narrow_keys(target: Target) -> int:
    """The width of the tiles for a short last panel of keys, or 0 if they would gain little."""
    return plane_columns(target) if target.isa.in_order and plane_columns(target) < target.panel else 0


class AttentionPlan(JobPlan):
    """How generated code runs a problem, for one class of key counts, and for any queries up to its own."""

    def __init__(self, problem: Problem, target: Target, keys: KeyClass) -> None:
        self.problem = problem
        self.target = target
        self.keys = keys
        self.run = plane_columns(target)
        # The blocks of keys follow from this, and so a result's bits. It must not depend on the threads.
        few_rows = problem.group * problem.queries <= DIRECT_ROWS
        self.direct = bool(problem.capacity) and few_rows and problem.k in float_types(target)
        self.width = min(PANEL, target.panel) if self.direct else target.panel
        self.block_keys = round_up(BLOCK_KEYS, self.width)
        tallest = _tile(target).rows
        row_bytes = (problem.depth + self.block_keys + problem.value_depth) * FLOAT
        most_rows = max(FEWEST_TILES * tallest, int(strips.l2_room(target, keys.threads)) // row_bytes)
        self.piece_heads, self.query_parts = self._split(most_rows)
        self.pieces = self._pieces(self.piece_heads, self.query_parts)
        self.threads = min(keys.threads, self.pieces)
        self.block_queries = min(ceil_div(problem.queries, self.query_parts), most_rows // self.piece_heads)
        self.mask_queries = ceil_div(MASK_ROWS, self.piece_heads)
        self.rows = self.block_queries * self.piece_heads
        if self.direct:
            self.inner_keys = self.block_keys
            self.inner_depth = problem.depth
            self.narrow_keys = 0
            self.score_tiles = self.value_tiles = _cache_tiles(target, problem.k, self.rows)
        else:
            self._plan_staging()
        self._lay_out_scratch()

    def _plan_staging(self) -> None:
        problem, target, width = self.problem, self.target, self.width

        def heights(most: int) -> range:
            return range(1, min(most, self.rows) + 1)

        # With few rows, all panels of values should stay in L1, and narrow tiles would not repay compiling.
        many_rows = self.rows >= MANY_TILES * _tile(target).rows
        steps = strips.l1_steps(target)
        most_steps = int(steps * strips.INNER_SLACK)
        value_panels = ceil_div(problem.value_depth, width)
        self.inner_keys = round_up(most_steps if many_rows else max(1, steps // value_panels), self.run)
        self.inner_depth = round_up(ceil_div(problem.depth, ceil_div(problem.depth, most_steps)), self.run)
        self.narrow_keys = _narrow_keys(target) if many_rows else 0
        self.score_tiles = TileChoice.of(
            target.isa, _tile(target), [width, self.narrow_keys], heights, plane=self.run
        )
        self.value_tiles = TileChoice.of(target.isa, _tile(target), [problem.value_depth], heights)

    def _lay_out_scratch(self) -> None:
        problem, run, width = self.problem, self.run, self.width
        padded_keys = round_up(self.block_keys, Softmax(run).step(self.target.isa))
        self.plane = odd_lines(self.rows * run * FLOAT)
        self.ld_mask = padded_keys * FLOAT
        self.ld_sums = round_up(problem.value_depth * FLOAT, width * FLOAT if self.direct else LINE)
        keys = 0 if self.direct else problem.depth * width * FLOAT
        values = 0 if self.direct else self.inner_keys * round_up(problem.value_depth, width) * FLOAT
        self.offsets, self.scratch = strips.lay_out(
            queries=max(ceil_div(problem.depth, run) * self.plane, values),
            sums=max(self.rows * self.ld_sums, keys),
            states=self.rows * RowState.SIZE,
            scores=padded_keys // run * self.plane,
            mask=self.mask_queries * self.piece_heads * self.ld_mask if problem.mask else 0,
            panels=max(keys, values),
        )

    def _pieces(self, piece_heads: int, query_parts: int) -> int:
        problem = self.problem
        return problem.heads // problem.group * ceil_div(problem.group, piece_heads) * query_parts

    def _split(self, most_heads: int) -> tuple[int, int]:
        """The heads in a piece and the parts of the queries with which the last thread ends soonest."""
        problem = self.problem
        threads = self.keys.threads

        def duration(split: tuple[int, int]) -> float:
            heads, parts = split
            pieces = self._pieces(heads, parts)
            turns: float = ceil_div(pieces, threads)
            if problem.causal and parts > 1:
                turns = pieces / threads + 0.5  # unequal pieces, of which the lightest come last
            return turns * _cycles_a_key(problem, self.target, heads * ceil_div(problem.queries, parts))

        fewest = ceil_div(problem.group, most_heads)
        runs = range(fewest, min(problem.group, fewest + threads - 1) + 1)
        parts = range(1, min(problem.queries, 2 * threads - 1) + 1)
        splits = [(ceil_div(problem.group, runs[0]), count) for count in parts]
        return min([*splits, *((ceil_div(problem.group, count), parts[-1]) for count in runs)], key=duration)

    @property
    def work(self) -> Work:
        problem = self.problem
        most_keys = self.keys.counts[-1]
        return Work(
            driver=AttentionDriver(self.run, self.width, cached=bool(problem.capacity)),
            operands=len(Operands._fields) + (CACHE_OPERANDS if problem.capacity else 0),
            multiply_adds=problem.multiply_adds_a_key * problem.seen(most_keys),
            between_checkpoints=self.rows * self.block_keys * (problem.depth + problem.value_depth),
            threads=self.threads,
            pieces=self.pieces,
            scratch=self.scratch,
            scalable=most_keys >= _keys_for(problem, self.target, 2),
        )

    @property
    def details(self) -> dict[str, str]:
        return {
            "tile": str(self.value_tiles),
            "keys": "read as they lie" if self.direct else "staged",
            "blocks": f"up to {self.block_keys} keys and {self.block_queries} queries",
            "pieces": f"{self.pieces}, of up to {self.piece_heads} heads",
        }

    def parameters(self, load: Loader) -> bytes:
        problem = self.problem
        least_scale, most_scale = USUAL_SCALES
        plain = problem.q == problem.v == "float32" and self.piece_heads == 1 and not problem.capacity
        parameters = Parameters.pack(
            scale=problem.scale,
            masked_rows=math.nan if problem.nan_if_masked else 0.0,
            causal=problem.causal,
            capacity=problem.capacity,
            zero_mask=not least_scale < problem.scale < most_scale,
            group=problem.group,
            piece_heads=self.piece_heads,
            query_parts=self.query_parts,
            block_queries=self.block_queries,
            mask_queries=self.mask_queries,
            block_keys=self.block_keys,
            inner_keys=self.inner_keys,
            inner_depth=self.inner_depth,
            small_head=self.target.caches.l1 // FLOAT if plain else 0,
            plane=self.plane,
            ld_mask=self.ld_mask,
            ld_sums=self.ld_sums,
            scratch=Scratch.pack(**self.offsets),
            score_tiles=self.score_tiles.pack(load),
            narrow_keys=self.narrow_keys,
            value_tiles=self.value_tiles.pack(load),
            settings=FinishSettings.of(None),
            stage_q=load(Stage(problem.q, self.run)),
            stage_k=0 if self.direct else load(Stage(readable(self.target, problem.k), self.width)),
            stage_v=0 if self.direct else load(Stage(readable(self.target, problem.v), self.width)),
            stage_mask=load(Stage(problem.mask or problem.q, self.run)),
            softmax=load(Softmax(self.run)),
            finish=load(Finish("float32", problem.q, "", self.target.tuning.lmul)),
        )
        return parameters + bytes(self.ld_mask)


def routines(target: Target) -> set[Routine]:
    """Every routine that attention can need."""
    types = float_types(target)
    run = plane_columns(target)
    return {
        AttentionDriver(run, target.panel, cached=False),
        *(AttentionDriver(run, width, cached=True) for width in (target.panel, min(PANEL, target.panel))),
        *(tile for type in types for tile in _cache_tiles(target, type, DIRECT_ROWS).routines),
        Softmax(run),
        *strips.every_tile(target.isa, _tile(target)),
        *strips.every_tile(target.isa, _tile(target), [target.panel, _narrow_keys(target)], plane=run),
        *(Stage(type, run) for type in (*types, "bool")),
        *(Stage(readable(target, type), target.panel) for type in FLOATS),
        *(Finish("float32", type, "", target.tuning.lmul) for type in types),
    }
