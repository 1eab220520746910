"""Wall times of several calls, taken in turns so that a disturbance falls on all alike."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

K = TypeVar("K")
LEAST_ROUNDS = 3


def interleaved(
    calls: Mapping[K, Callable[[], object]], seconds: float, *, burst: float, pause: float = 0
) -> dict[K, list[float]]:
    """Each call's time in each round, for about `seconds` in all. A turn is a `pause`, then a `burst`."""
    times: dict[K, list[float]] = {key: [] for key in calls}
    deadline = time.monotonic() + seconds
    rounds = 0
    while rounds < LEAST_ROUNDS or time.monotonic() < deadline:
        for key, call in calls.items():
            if pause:
                time.sleep(pause)
            times[key].append(_turn(call, burst))
        rounds += 1
    return times


def _turn(call: Callable[[], object], burst: float) -> float:
    """The fastest of a burst of calls: noise only ever adds time, and the first call warms the caches."""
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or stamps[-1] - stamps[0] < burst:
        call()
        stamps.append(time.perf_counter())
    return min(after - before for before, after in pairwise(stamps))
