"""Appending to a KV cache, on the shell; and the cache's layout in NumPy."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import InvalidArgumentError, invalid
from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import FLOATS, Way
from brgemm.isa.elements import FLOAT
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.kv_cache import FEATURES, HEADS, PANEL, POSITIONS, AppendDriver, AppendParameters
from brgemm.kernels.moves.stage import Stage
from brgemm.primitives.attention.checks import read_operand
from brgemm.primitives.attention.plan import plane_columns, readable
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import JobPlan, Loader, size_class, threads_worth
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS
from brgemm.runtime.shortcuts import Variation
from brgemm.strides import Sizes

FEATURE_CYCLES = 8  # for one feature of a key and of its value


def storage_shape(heads: int, depth: int, capacity: int) -> Sizes:
    return heads, 2 * round_up(capacity, PANEL), round_up(depth, PANEL)


def _panels(storage: Array) -> tuple[Array, Array]:
    """Views of the keys, (heads, panels, depth, PANEL), and of the values, (heads, panels, tokens, PANEL)."""
    heads, _, depth = storage.shape
    keys, values = np.split(storage, 2, axis=POSITIONS)
    return keys.reshape(heads, -1, depth, PANEL), values.reshape(heads, depth // PANEL, -1, PANEL)


def stored(storage: Array, length: int, depth: int) -> tuple[Array, Array]:
    """The first keys and values, each as (heads, length, depth)."""
    keys, values = _panels(storage)
    panels = ceil_div(length, PANEL)
    shape = len(storage), panels * PANEL, storage.shape[FEATURES]
    keys = keys[:, :panels].swapaxes(2, 3).reshape(shape)
    values = values[:, :, : panels * PANEL].swapaxes(1, 2).reshape(shape)
    return keys[:, :length, :depth], values[:, :length, :depth]


def store(storage: Array, start: int, k: Array, v: Array) -> None:
    """Write keys and values of (heads, tokens, depth), the first at `start`."""
    keys, values = _panels(storage)
    _, tokens, depth = k.shape
    panel, column = np.divmod(np.arange(start, start + tokens), PANEL)
    keys[:, panel, :depth, column] = arrays.cast(k, storage.dtype).swapaxes(0, 1)
    panel, column = np.divmod(np.arange(depth), PANEL)
    values[:, panel, start : start + tokens, column] = arrays.cast(v, storage.dtype).transpose(2, 0, 1)


class Problem(NamedTuple):
    rows: int  # heads times the most tokens in their class
    depth: int
    k: str  # types
    v: str
    stored: str


@dataclass(frozen=True, kw_only=True)
class AppendCall(Call):
    storage: Array
    k: Array
    v: Array
    length: Array

    @property
    def token_class(self) -> range:
        return size_class(self.k.shape[POSITIONS], per_octave=1)

    def new_result(self) -> Array:
        return self.storage


@dataclass(frozen=True)
class Append(Operation[AppendCall, Problem]):
    """Its operands are a cache's storage, which is updated in place, k, v and the cache's length."""

    depth: int
    capacity: int

    def check(self, *given: Any) -> AppendCall:
        storage, k, v, length = given
        k = read_operand("k", k)
        v = read_operand("v", v)
        heads = len(storage)
        if storage.shape != storage_shape(heads, self.depth, self.capacity):
            raise InvalidArgumentError("a cache's depth and capacity cannot be changed")
        shape = heads, k.shape[POSITIONS], self.depth
        for name, x in (("k", k), ("v", v)):
            if (1, *x.shape)[HEADS:] != shape or math.prod(x.shape[:HEADS]) != 1:
                rule = f"must be {shape}: the cache's heads, the tokens of k, and the cache's depth"
                raise invalid(f"the shape of {name}", x.shape, rule)
        return AppendCall(
            inputs=(k, v, length),
            out=storage,
            shape=storage.shape,
            dtype=storage.dtype,
            multiply_adds=k.size * FEATURE_CYCLES,
            storage=storage,
            k=k,
            v=v,
            length=length,
        )

    def check_values(self, call: AppendCall) -> None:
        """An infinite key could give a finite result that is wrong, so none is made from a finite one."""
        for name, x in (("k", call.k), ("v", call.v)):
            given = x if x.dtype == np.float64 else arrays.cast(x, FLOAT32)
            lost = given[np.isfinite(given) & np.isinf(arrays.cast(arrays.cast(given, call.dtype), FLOAT32))]
            if lost.size:
                raise InvalidArgumentError(
                    f"{name} holds {lost[0]:g}, too large for a {arrays.type_name(call.dtype)} cache: "
                    'one with dtype="bfloat16" or "float32" has the range of float32'
                )

    def problem(self, call: AppendCall, out_strides: Sizes) -> Problem | None:
        if out_strides != call.result_strides:
            return None
        k, v, stored = (arrays.type_name(x.dtype) for x in (call.k, call.v, call.storage))
        return Problem(len(call.storage) * call.token_class[-1], self.depth, k, v, stored)

    def way(self, problem: Problem) -> Way:
        target = self.options.target
        return float_way(target, {readable(target, type) for type in (problem.k, problem.v, problem.stored)})

    def plan(self, problem: Problem, cpus: int) -> "AppendPlan":
        return AppendPlan(problem, self.options.target, cpus)

    def on_numpy(self, call: AppendCall, result: Array) -> None:
        shape = len(result), call.k.shape[POSITIONS], self.depth
        store(result, int(call.length[0]), call.k.reshape(shape), call.v.reshape(shape))

    def variations(self, call: AppendCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        """k and v may have any strides, and any number of tokens in their class."""
        labels = {(operand, POSITIONS): 0 for operand in (1, 2)}
        free = {(operand, axis) for operand in (1, 2) for axis in (HEADS, POSITIONS, FEATURES)}
        return [(problem, Variation(labels, call.token_class, free))]


def _driver(target: Target, stored: str) -> AppendDriver:
    return AppendDriver(readable(target, stored), plane_columns(target), target.tuning.lmul)


class AppendPlan(JobPlan):
    def __init__(self, problem: Problem, target: Target, cpus: int) -> None:
        self.problem = problem
        self.driver = _driver(target, problem.stored)
        self.stages = [Stage(readable(target, type), self.driver.run) for type in (problem.k, problem.v)]
        self.padded_depth = round_up(problem.depth, max(PANEL, target.panel))
        self.block = ceil_div(CHECKPOINT_ELEMENTS, problem.depth)
        self.worth = min(problem.rows, threads_worth(problem.rows * problem.depth * FEATURE_CYCLES, target))
        self.threads = min(self.worth, cpus)

    @property
    def work(self) -> Work:
        a_row = self.problem.depth * FEATURE_CYCLES
        return Work(
            driver=self.driver,
            operands=4,
            multiply_adds=self.problem.rows * a_row,
            between_checkpoints=self.block * a_row,
            threads=self.threads,
            pieces=self.threads,
            scratch=2 * self.padded_depth * FLOAT,
            scalable=self.worth > 1,
        )

    def parameters(self, load: Loader) -> bytes:
        stage_k, stage_v = map(load, self.stages)
        return AppendParameters.pack(
            block=self.block, padded_depth=self.padded_depth, stage_k=stage_k, stage_v=stage_v
        )


def routines(target: Target) -> set[Routine]:
    """Every routine that appending can need."""
    stages = (Stage(readable(target, type), plane_columns(target)) for type in FLOATS)
    return {*stages, *(_driver(target, type) for type in FLOATS)}
