"""Attention's kernel gives NaN wherever the nodes might give anything else, and a walk then runs the nodes.

A program cannot branch. So it gives a probe, which has an element of each row, and the walk repeats its run.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from brgemm.arrays import Array
from brgemm.graph.values import Value

_probes: ContextVar[list[Value]] = ContextVar("probes")


@contextmanager
def collected_in(probes: list[Value]) -> Iterator[None]:
    token = _probes.set(probes)
    try:
        yield
    finally:
        _probes.reset(token)


def is_spoilt(probe: Array) -> bool:
    return bool(probe.size) and math.isnan(probe.max())


def has_spoilt_rows(y: Any) -> bool:
    """Whether a row is all NaN. Of a program's value, that is left for each run to see."""
    if isinstance(y, Value):
        _probes.get().append(y[..., :1])
        return False
    return is_spoilt(y[..., :1])
