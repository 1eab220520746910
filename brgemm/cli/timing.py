"""Wall times of several calls, taken in turns so that a disturbance falls on all alike."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

K = TypeVar("K")
BURST = 0.004  # seconds of one turn: several calls, yet often within one time slice of a busy CPU
LEAST_ROUNDS = 3


def interleaved(
    calls: Mapping[K, Callable[[], object]], seconds: float, *, pause: float = 0
) -> dict[K, list[float]]:
    """Each call's time in each round, for about `seconds` in all. A `pause` comes before every turn."""
    times: dict[K, list[float]] = {key: [] for key in calls}
    deadline, rounds = time.monotonic() + seconds, 0
    while rounds < LEAST_ROUNDS or time.monotonic() < deadline:
        for key, call in calls.items():
            if pause:
                time.sleep(pause)
            times[key].append(_turn(call))
        rounds += 1
    return times


def _turn(call: Callable[[], object]) -> float:
    """The fastest of a burst of calls: noise only ever adds time, and the first call warms the caches."""
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or stamps[-1] - stamps[0] < BURST:
        call()
        stamps.append(time.perf_counter())
    return min(after - before for before, after in pairwise(stamps))
