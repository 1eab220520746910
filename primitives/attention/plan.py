"""From an attention problem to its jobs: one for each class of key counts, so that a cache can grow."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import Way
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels import softmax
from brgemm.kernels.attention import AttentionDriver, Operands, Parameters, Scratch
from brgemm.kernels.epilogue import Finish, FinishSettings
from brgemm.kernels.stage import FLOAT, Stage
from brgemm.primitives import staged
from brgemm.primitives.attention.checks import Problem
from brgemm.primitives.staged import TileChoice, odd_lines
from brgemm.runtime import selection
from brgemm.runtime.job import Job, Work

NO_MORE_KEYS = 2**62
CHUNK_TILES = 8  # down a chunk: enough to repay bringing a panel into L1
MOST_BLOCK_KEYS = 512  # more would not make the softmax's work for each row any cheaper
SCORE_OPERATIONS = 30  # vector operations in the softmax, for each register of scores
USUAL_SCALES = 1e-30, 1e30  # between these, the softmax may scale after it has subtracted the peak


@dataclass(frozen=True)
class KeyClass:
    """Key counts that one job serves."""

    counts: range
    threads: int


def _cycles_a_key(problem: Problem, target: Target, rows: float) -> float:
    """A rough cost of staging one key and its value, and of using them for so many rows."""
    costs, features = target.costs, problem.depth + problem.value_depth
    staging = problem.depth * costs.transpose + features * 2 * costs.load
    return (staging + rows * (features + SCORE_OPERATIONS) * costs.fma) / target.isa.lanes


def _keys_for(problem: Problem, target: Target, threads: int) -> int:
    """The fewest keys that give so many threads enough work."""
    cycles = problem.heads // problem.group * _cycles_a_key(problem, target, problem.group * problem.queries)
    keys = math.ceil(threads * target.costs.thread / cycles)
    return keys if problem.seen(keys) == keys else NO_MORE_KEYS


def key_classes(problem: Problem, target: Target, available: int) -> Iterator[KeyClass]:
    """In order. Threads double from one to the next, and a class also ends where a call stops being brief."""
    most = min(available, problem.heads * problem.queries)
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    starts = [1, *(_keys_for(problem, target, threads) for threads in counts[1:]), NO_MORE_KEYS]
    for threads, (start, stop) in zip(counts, itertools.pairwise(starts), strict=True):
        too_long = threads * target.isa.backend.first_slice // problem.multiply_adds_a_key + 1
        cut = min(max(too_long, start), stop)
        yield from (KeyClass(part, threads) for part in (range(start, cut), range(cut, stop)) if part)


class Schedule:
    """How generated code runs a problem, for one class of key counts."""

    def __init__(self, problem: Problem, target: Target, keys: KeyClass) -> None:
        self.problem, self.target, self.keys = problem, target, keys
        width, tallest = target.panel, staged.whole_tile(target).rows
        feature_bytes = (problem.depth + problem.value_depth) * FLOAT
        # Half of what stays in L2 is for a block of keys and values, and half for queries and their sums.
        half = target.tuning.outer_bytes // 2
        self.block_keys = max(width, min(half // feature_bytes, MOST_BLOCK_KEYS) // width * width)
        self.inner_steps = max(target.tuning.unroll, target.tuning.inner_bytes // (width * FLOAT))
        chunk_rows = CHUNK_TILES * tallest
        self.piece_heads, self.query_parts = self._split(chunk_rows)
        self.pieces = self._pieces(self.piece_heads, self.query_parts)
        self.threads = min(keys.threads, self.pieces)

        part = ceil_div(problem.queries, self.query_parts)
        self.block_queries = _even(part, max(half // feature_bytes, chunk_rows) // self.piece_heads)
        whole_tiles = tallest // math.gcd(tallest, self.piece_heads)  # queries
        chunk = _even(self.block_queries, chunk_rows // self.piece_heads)
        self.chunk_queries = min(round_up(chunk, whole_tiles), self.block_queries)
        rows = self.chunk_queries * self.piece_heads
        self.tiles = TileChoice.of(
            target, [width, problem.value_depth], lambda most: range(1, min(most, rows) + 1)
        )

        self.ld_queries, self.ld_sums = (
            odd_lines(size * FLOAT) for size in (problem.depth, problem.value_depth)
        )
        self.ld_scores = odd_lines((self.block_keys + 2 * softmax.room(target.isa)) * FLOAT)
        block_rows, value_keys = self.block_queries * self.piece_heads, self.block_keys + target.tuning.unroll
        self.offsets, self.scratch = staged.lay_out(
            queries=block_rows * self.ld_queries,
            sums=block_rows * self.ld_sums,
            states=block_rows * softmax.RowState.SIZE,
            scores=rows * self.ld_scores,
            mask=rows * self.ld_scores if problem.mask else 0,
            keys=self.block_keys * problem.depth * FLOAT,
            values=value_keys * round_up(problem.value_depth, width) * FLOAT,
        )

    def _pieces(self, piece_heads: int, query_parts: int) -> int:
        problem = self.problem
        return problem.heads // problem.group * ceil_div(problem.group, piece_heads) * query_parts

    def _split(self, most_heads: int) -> tuple[int, int]:
        """The heads in a piece and the parts of the queries with which the last thread ends soonest."""
        problem, threads = self.problem, self.keys.threads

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
    def called(self) -> dict[str, Routine]:
        """What the driver calls besides the tiles, by its name in the parameters."""
        problem, width = self.problem, self.target.panel
        return {
            "stage_q": Stage(problem.q, width),
            "stage_k": Stage(problem.k, width),
            "stage_v": Stage(problem.v, width),
            "stage_mask": Stage(problem.mask or problem.q, width),
            "softmax": softmax.Softmax(),
            "finish": Finish("float32", problem.q, "", self.target.tuning.lmul),
        }

    @property
    def work(self) -> Work:
        problem, most_keys = self.problem, self.keys.counts[-1]
        chunk_scores = self.chunk_queries * self.piece_heads * self.block_keys
        return Work(
            driver=AttentionDriver(),
            operands=len(Operands._fields),
            multiply_adds=problem.multiply_adds_a_key * problem.seen(most_keys),
            between_checkpoints=chunk_scores * (problem.depth + problem.value_depth),
            threads=self.threads,
            pieces=self.pieces,
            scratch=self.scratch,
            scalable=most_keys >= _keys_for(problem, self.target, 2),
        )

    @property
    def routines(self) -> list[Routine]:
        """All that the job loads."""
        return [*self.called.values(), *self.tiles.routines, *self.work.routines]

    @property
    def details(self) -> dict[str, str]:
        return {
            "tile": str(self.tiles),
            "blocks": f"{self.block_keys} keys, {self.block_queries} queries by {self.chunk_queries}",
            "pieces": f"{self.pieces}, of up to {self.piece_heads} heads",
        }

    def job(self, way: Way, threads: int | None) -> Job:
        """Loads the code. `threads` is the caller's own limit."""
        problem, isa, machine = self.problem, self.target.isa, selection.machine(self.target, way)
        least_scale, most_scale = USUAL_SCALES
        parameters = Parameters.pack(
            scale=problem.scale,
            causal=problem.causal,
            zero_mask=not least_scale < problem.scale < most_scale,
            group=problem.group,
            piece_heads=self.piece_heads,
            query_parts=self.query_parts,
            block_queries=self.block_queries,
            chunk_queries=self.chunk_queries,
            block_keys=self.block_keys,
            inner_steps=self.inner_steps,
            run=self.target.tuning.unroll,
            ld_queries=self.ld_queries,
            ld_scores=self.ld_scores,
            ld_sums=self.ld_sums,
            scratch=Scratch.pack(**self.offsets),
            tiles=self.tiles.pack(lambda routine: machine.address(routine, isa)),
            settings=FinishSettings.pack(first=0, second=0, zero_point=0),
            **{name: machine.address(routine, isa) for name, routine in self.called.items()},
        )
        return Job(machine, isa, self.work, parameters + bytes(self.ld_scores), threads=threads)


def _even(total: int, most: int) -> int:
    """The step that cuts `total` most evenly into the fewest blocks of up to `most`."""
    return ceil_div(total, ceil_div(total, most))


def routines(target: Target) -> set[Routine]:
    """Every routine that attention can need."""
    types = staged.float_types(target)
    return {
        AttentionDriver(),
        softmax.Softmax(),
        *staged.every_tile(target),
        *(Stage(type, target.panel) for type in (*types, "bool")),
        *(Finish("float32", type, "", target.tuning.lmul) for type in types),
    }
