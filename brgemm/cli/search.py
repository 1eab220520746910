"""The search for a better tuning: one group of settings at a time, keeping only clear gains."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from brgemm.cli import trial
from brgemm.cli.info import describe_tuning
from brgemm.errors import ExecutionError, InvalidArgumentError
from brgemm.isa.backend import Isa
from brgemm.isa.targets import MAX_ROWS, Target, Tuning
from brgemm.jit import profiles

CLEAR_GAIN = 1.03  # two timings of one tuning differ by about 1%
SCALES = (0.5, 2, 0.75, 1.5, 0.25, 4)
FINALISTS = 2


def _tiles(best: Tuning, isa: Isa) -> Iterable[Tuning]:
    """The tallest few tiles of each width, those with the most sums first."""
    tiles = [
        replace(best, rows=min(MAX_ROWS, isa.tile_rows(vectors, lmul)) - fewer, lmul=lmul, vectors=vectors)
        for lmul, vectors, fewer in product(isa.lmuls, (1, 2, 3, 4), (0, 1, 2))
    ]
    return sorted(tiles, key=lambda tile: (-tile.rows * tile.vectors * tile.lmul, -tile.lmul))


def _loops(best: Tuning, isa: Isa) -> Iterable[Tuning]:
    settings = product((best.unroll, 16, 8, 32, 4), (best.prefetch, not best.prefetch))
    return [replace(best, unroll=unroll, prefetch=prefetch) for unroll, prefetch in settings]


def _inner(best: Tuning, isa: Isa) -> Iterable[Tuning]:
    return [replace(best, inner_bytes=int(best.inner_bytes * scale)) for scale in SCALES]


def _outer(best: Tuning, isa: Isa) -> Iterable[Tuning]:
    return [replace(best, outer_bytes=int(best.outer_bytes * scale)) for scale in SCALES]


# Each with its share of the time. The rest is for the contests with the defaults, before and after.
STAGES = ((_tiles, 0.35), (_loops, 0.2), (_inner, 0.13), (_outer, 0.13))
CONTEST = 0.06
STEPS = len(STAGES) + 2


def valid(candidates: Iterable[Tuning], isa: Isa) -> Iterator[Tuning]:
    for tuning in dict.fromkeys(candidates):
        with suppress(InvalidArgumentError):
            yield profiles.check(tuning, isa)


class Search:
    """Starts from a target's tuning. `best` holds the outcome once `steps` has been run through."""

    def __init__(self, target: Target, defaults: Tuning, seconds: float) -> None:
        self._isa = target.isa
        self._trial = trial.Trial(target)
        self._seconds = seconds
        self._start = target.tuning
        self._defaults = self.best = defaults
        self.tried = {defaults}
        self.over_start = self.over_defaults = 1.0
        if not (workload := self._prepare(defaults)):
            raise ExecutionError("the default kernels give wrong results on this machine")
        self._workloads = {defaults: workload}

    def steps(self) -> Iterator[None]:
        """Yields after each step."""
        self._stage([self._start], CONTEST)
        yield
        for candidates, share in STAGES:
            self._stage(candidates(self.best, self._isa), share)
            yield
        self._confirm()
        yield

    def _prepare(self, tuning: Tuning) -> list[Callable[[], object]] | None:
        self.tried.add(tuning)
        if not (workload := self._trial.prepare(tuning)):
            warnings.warn(f"wrong results, so passing over {describe_tuning(tuning)}", stacklevel=1)
        return workload

    def _speeds(self, tunings: list[Tuning], seconds: float) -> dict[Tuning, float]:
        tunings = list(dict.fromkeys(tunings))
        return dict(zip(tunings, trial.speeds([self._workloads[t] for t in tunings], seconds), strict=True))

    def _stage(self, candidates: Iterable[Tuning], share: float) -> None:
        start = time.monotonic()
        seconds = share * self._seconds
        rivals = []
        for tuning in valid(candidates, self._isa):
            if tuning != self.best and (workload := self._workloads.get(tuning) or self._prepare(tuning)):
                self._workloads[tuning] = workload
                rivals.append(tuning)
                if time.monotonic() - start > seconds / 2:  # compiling is slow on a board
                    break
        # The fastest of many has partly been lucky, so it must win again among a few.
        for heats_left in (2, 1):
            if rivals:
                speeds = self._speeds([self.best, *rivals], (start + seconds - time.monotonic()) / heats_left)
                rivals = [tuning for tuning in rivals if speeds[tuning] >= CLEAR_GAIN]
                rivals = sorted(rivals, key=speeds.__getitem__, reverse=True)[:FINALISTS]
        self.best = rivals[0] if rivals else self.best
        # Each workload holds its own packed weights.
        kept = (self._defaults, self._start, self.best)
        self._workloads = {tuning: calls for tuning, calls in self._workloads.items() if tuning in kept}

    def _confirm(self) -> None:
        start = self._start if self._start in self._workloads else self._defaults
        if start == self.best == self._defaults:
            return
        speeds = self._speeds([self._defaults, start, self.best], 2 * CONTEST * self._seconds)
        if speeds[self.best] < CLEAR_GAIN:
            self.best = self._defaults
        self.over_defaults = speeds[self.best]
        self.over_start = speeds[self.best] / speeds[start]
