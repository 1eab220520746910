"""The running softmax of attention, which sees each row of scores one block of keys at a time.

A row keeps its largest score so far, its peak. Scores become weights, exp(score - peak), and the row keeps
their total. When the peak rises, that total and the row's weighted sum of values shrink to match.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Float, Pointer, Signature, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.activations import EXP2, ROUNDER, power_of_two

VECTORS = 2  # in flight at once, so that an in-order core need not wait for each result
MOST_LMUL = 2  # larger groups would leave no registers for the polynomial's coefficients
LEAST_POWER = -127.0  # of two. Its exponent field is 0, so it gives exactly 0


class RowState(Struct):
    peak: Float
    total: Float
    reciprocal: Float  # of the total; or `masked_rows` if every key was masked


class SoftmaxArguments(Signature):
    """Strides are in bytes. Scores and mask have room for a whole number of steps."""

    scores: Pointer  # (rows, keys), in planes. They are replaced by their weights
    scores_plane: Word
    rows: Word
    keys: Word
    visible: Word  # keys that the first row may see: at least 1
    rows_alike: Word  # after each so many rows, one more key is visible
    mask: Pointer  # null, or rows of float32 to add to the scaled scores
    ld_mask: Word
    scale: Float  # positive, unless there is a mask
    masked_rows: Float
    first: Word  # this is the rows' first block
    states: Pointer  # a RowState for each row
    sums: Pointer  # (rows, depth): the weighted values so far
    ld_sums: Word
    depth: Word


def _larger(a: Value, b: Value) -> Value:
    """One instruction everywhere, since it may give anything for a NaN."""
    return a.f.emit(a.type, f"call nnan {a.type} @llvm.maxnum({a}, {b})")


class _Exp2:
    """2**power, for a power up to 0. It is 0 for -inf, and NaN for the NaN that arithmetic gives.

    Its constants are made once, here. Each operation is emitted for all the powers before the next.
    """

    def __init__(self, f: Function, isa: Isa, type: str) -> None:
        self.f = f
        self.isa = isa
        self.least, *self.coefficients = (
            f.value(f.value(x, "float"), type) for x in (LEAST_POWER, *EXP2[:-2])
        )

    def _limited(self, power: Value) -> Value:
        """In one instruction. As unsigned integers, negative floats rise with size, above such a NaN."""
        if not self.isa.backend.positive_nans:
            return self.f.where(self.least > power, self.least, power)
        bits, most = (x.cast("bitcast", "i32") for x in (power, self.least))
        return self.f.call(bits.type, "@llvm.umin", bits, most).cast("bitcast", "float")

    def __call__(self, powers: list[Value]) -> list[Value]:
        powers = [self._limited(power) for power in powers]
        wholes = [power + ROUNDER for power in powers]
        rounded = [whole - ROUNDER for whole in wholes]
        fractions = [power - x for power, x in zip(powers, rounded, strict=True)]
        totals = [fraction * EXP2[-1] for fraction in fractions]
        totals = [total + EXP2[-2] for total in totals]
        for coefficient in reversed(self.coefficients):
            pairs = zip(totals, fractions, strict=True)
            totals = [self.f.call(total.type, "@llvm.fma", total, x, coefficient) for total, x in pairs]
        scales = [power_of_two(whole) for whole in wholes]
        return [total * scale for total, scale in zip(totals, scales, strict=True)]


@dataclass(frozen=True)
class Softmax(Routine):
    run: int  # keys in a plane: one vector, or two

    def lmul(self, isa: Isa) -> int:
        return min(MOST_LMUL, isa.least_lmul(self.run))

    def step(self, isa: Isa) -> int:
        """The keys that one iteration of a pass covers."""
        return VECTORS * self.lmul(isa) * isa.lanes

    def emit(self, isa: Isa) -> Function:
        given = SoftmaxArguments()
        f = given.f
        lanes = isa.vector(given.f, self.lmul(isa))
        exp2, scalar_exp2 = _Exp2(f, isa, lanes.type("float32")), _Exp2(f, isa, "float")
        # Without a mask, scaling can wait until the peak has been subtracted, where it costs nothing.
        to_power = f.where(given.mask.eq(0), given.scale, 1.0) * math.log2(math.e)
        alike, lowest = f.variable(given.rows_alike), f.value(float(np.finfo(np.float32).min), "float")
        with f.loop(given.rows) as index:
            visible = f.min(given.visible, given.keys)
            row = _Row(
                lanes, self.run, given.scores + index * (self.run * FLOAT), given.scores_plane.get(), visible
            )
            with f.when(given.mask.ne(0)):
                row.add_mask(given.mask + index * given.ld_mask, given.scale.get())
            row.pad(given.keys.get())

            state = RowState.at(given.states, index)
            own_peak = row.peak()
            peak = f.variable(own_peak)
            total = f.variable(f.value(0, "float"))
            with f.when(given.first.eq(0)):
                total.set(state.total)
                with f.when(peak > state.peak):
                    [shrink] = scalar_exp2([(state.peak - peak) * to_power])
                    total.set(total * shrink)
                    _scale(lanes, given.sums + index * given.ld_sums, given.depth.get(), shrink)
                peak.set(_larger(own_peak, state.peak))
            # While every key is masked the weights are 0, and not the NaN of -inf less -inf.
            base = _larger(peak.get(), lowest)
            state.total.set(total + row.weigh(exp2, base, to_power))
            state.peak.set(peak)

            alike.set(alike - 1)
            with f.when(alike.eq(0)):
                alike.set(given.rows_alike)
                given.visible.set(given.visible + 1)
        for index, some in lanes.sweep(given.rows):
            state = RowState.at(given.states, index)
            pitch = f.value(RowState.SIZE)
            totals = some.load_strided(state.total.address, pitch, "float32")
            reciprocals = f.where(totals.eq(0.0), given.masked_rows, totals.like(1) / totals)
            some.store_strided(state.reciprocal.address, pitch, reciprocals)
        return f


def _scale(whole: Lanes, row: Value, count: Value, factor: Value) -> None:
    for index, lanes in whole.sweep(count):
        lanes.store(row + index * FLOAT, lanes.load(row + index * FLOAT, "float32") * factor)


class _Row:
    """Emits the passes over a row's visible scores. They are padded with -inf to whole steps."""

    def __init__(self, lanes: Lanes, run: int, scores: Value, plane: Value, visible: Value) -> None:
        self.f = lanes.f
        self.lanes = lanes
        self.type = lanes.type("float32")
        self.run = run
        self.scores = scores
        self.plane = plane
        self.visible = visible
        self.step = VECTORS * lanes.width
        self.firsts = range(0, self.step, lanes.width)  # the first key of each vector in a step
        assert self.step % run == 0

    def _addresses(self, start: Value) -> list[Value]:
        return [start + first // self.run * self.plane + first % self.run * FLOAT for first in self.firsts]

    def _step_at(self, key: Int) -> Value:
        return self.scores + (self.f.value(key) >> self.run.bit_length() - 1) * self.plane

    @contextmanager
    def _steps(self, first: Int, stop: Value) -> Iterator[tuple[Value, list[Value]]]:
        """A loop that gives each step's first key, and its vectors' addresses. From 0 it is never empty."""
        start, key = self.f.variable(self._step_at(first)), self.f.variable(first)
        again = self.f.variable(self.f.value(1, "i1") if isinstance(first, int) else key < stop)
        with self.f.repeat(again):
            yield key.get(), self._addresses(start.get())
            key.set(key + self.step)
            again.set(key < stop)
            start.set(start + self.step // self.run * self.plane)

    def _load(self, address: Value) -> Value:
        return self.lanes.load(address, "float32")

    def add_mask(self, mask: Value, scale: Value) -> None:
        with self._steps(0, self.visible) as (key, addresses):
            for first, address in zip(self.firsts, addresses, strict=True):
                self.lanes.store(
                    address, self._load(address) * scale + self._load(mask + (key + first) * FLOAT)
                )

    def pad(self, keys: Value) -> None:
        """Past the padded scores, the rest of the `keys` get their weights of 0 at once."""
        f = self.f
        rest = self.visible & (self.step - 1)
        with f.when(rest > 0):
            lane = f.call(self.lanes.type("int32"), "@llvm.stepvector")
            for first, address in zip(
                self.firsts, self._addresses(self._step_at(self.visible - rest)), strict=True
            ):
                with f.when(rest < first + self.lanes.width):
                    seen = lane < (rest - first).cast("trunc", "i32")
                    self.lanes.store(address, f.where(seen, self._load(address), -math.inf))
        with self._steps((self.visible + (self.step - 1)) & -self.step, keys) as (_, addresses):
            for address in addresses:
                self.lanes.store(address, self.lanes.zero("float32"))

    def peak(self) -> Value:
        """The largest score; or anything, if one is NaN."""
        peaks = self.f.variable(self.f.value(-math.inf, self.type))
        with self._steps(0, self.visible) as (_, addresses):
            peaks.set(_larger(peaks.get(), _larger(*map(self._load, addresses))))
        return self.f.emit("float", f"call nnan float @llvm.vector.reduce.fmax({peaks})")

    def weigh(self, exp2: _Exp2, peak: Value, to_power: Value) -> Value:
        """Replace the scores by their weights, and give their total."""
        total = self.f.variable(self.lanes.zero("float32"))
        with self._steps(0, self.visible) as (_, addresses):
            below_peak = [scores - peak for scores in [*map(self._load, addresses)]]
            for address, weights in zip(addresses, exp2([x * to_power for x in below_peak]), strict=True):
                self.lanes.store(address, weights)
                total.set(total + weights)
        return self.lanes.sum(total.get())
