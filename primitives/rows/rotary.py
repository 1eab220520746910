"""Rotary position embedding."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.kernels.drivers.rows import RopeDriver
from brgemm.primitives.common.operation import Call
from brgemm.primitives.rows.norms import read_beside, read_rows
from brgemm.primitives.rows.walking import Problem, Walking, float_choices, walked_call, widened, write


class Positioned(Protocol):
    """What knows the next token's position, as a `KVCache` does."""

    def position(self, tokens: int, limit: int, what: str) -> Any:
        """An int64 array of shape (1,). Raises InvalidArgumentError if `tokens` more would pass `limit`."""


def check_start(start: int, tokens: int, positions: int) -> None:
    if not 0 <= start <= positions - tokens:
        raise invalid(
            "start", start, f"{tokens} tokens from there must lie in the {positions} rows of cos and sin"
        )


@dataclass(frozen=True)
class Rope(Walking):
    """Its operands are out, src, cos, sin, and the first position as an int64 array of shape (1,)."""

    WHOLE_ROWS = True

    interleaved: bool

    def check(self, *given: Any) -> Call:
        src = read_rows(given[1], least_axes=2)
        cos, sin = read_beside(src, "cos", given[2]), read_beside(src, "sin", given[3])
        if cos.ndim != 2 or 2 * cos.shape[1] > src.shape[-1]:
            rule = f"must be (positions, pairs), with at most {src.shape[-1] // 2} pairs"
            raise invalid("the shape of cos", cos.shape, rule)
        if sin.shape != cos.shape:
            raise invalid("the shape of sin", sin.shape, f"must be that of cos, {cos.shape}")
        position = arrays.read("the position", given[4])
        if position.shape != (1,) or position.dtype != np.int64:
            raise invalid("the position", position, "must be an int64 array of shape (1,)")
        return walked_call(given[0], [src, cos, sin, position], src.shape, src.dtype, like=[src])

    def check_values(self, call: Call) -> None:
        _, cos, _, position = map(np.asarray, call.inputs)
        check_start(int(position[0]), call.shape[-2], len(cos))

    def types(self, problem: Problem) -> tuple[str, ...]:
        return float_choices(self.options.target, problem.types[:-1])

    def driver(self, problem: Problem) -> RopeDriver:
        return RopeDriver(self.interleaved, self.types(problem))

    def on_numpy(self, call: Call, result: Array) -> None:
        src, *tables, [start] = (widened(np.asarray(x)) for x in call.inputs)
        cos, sin = (table[start : start + src.shape[-2]] for table in tables)
        pairs = cos.shape[1]
        halves = slice(0, pairs), slice(pairs, 2 * pairs)
        first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if self.interleaved else halves
        turned = src.copy()
        turned[..., first] = src[..., first] * cos - src[..., second] * sin
        turned[..., second] = src[..., second] * cos + src[..., first] * sin
        write(result, turned)
