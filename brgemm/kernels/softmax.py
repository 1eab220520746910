"""The running softmax of attention, which sees each row of scores one block of keys at a time.

A row keeps its largest score so far, its peak. Scores become weights, exp(score - peak), and the row keeps
their total. When the peak rises, that total and the row's weighted sum of values shrink to match.
"""

import math
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Float, Pointer, Signature, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.activations import EXP2, ROUNDER, power_of_two
from brgemm.kernels.stage import FLOAT

VECTORS = 2  # in flight at once, so that an in-order core need not wait for each result
LEAST_POWER = -127.0  # of two. Its exponent field is 0, so it gives exactly 0


class RowState(Struct):
    peak: Float
    total: Float


class SoftmaxArguments(Signature):
    """Strides are in bytes."""

    scores: Pointer  # (rows, keys), replaced by their weights. A row has `room` floats of padding
    ld_scores: Word
    rows: Word
    keys: Word
    visible: Word  # keys that the first row may see. It may be negative, or more than `keys`
    rows_alike: Word  # after each so many rows, one more key is visible
    mask: Pointer  # null, or float32 to add to the scaled scores
    ld_mask: Word
    scale: Float  # positive, unless there is a mask
    first: Word  # this is the rows' first block
    states: Pointer  # a RowState for each row
    sums: Pointer  # (rows, depth): the weighted values so far
    ld_sums: Word
    depth: Word


def _lmul(isa: Isa) -> int:
    """Larger groups would leave no registers for the polynomial's coefficients."""
    return min(2, isa.lmuls[-1])


def room(isa: Isa) -> int:
    """The floats that one step of the softmax covers, and that it may write past the end of a row."""
    return VECTORS * _lmul(isa) * isa.lanes


def scale_row(whole: Lanes, row: Value, count: Value, factor: Value) -> None:
    for index, lanes in whole.sweep(count):
        lanes.store(row + index * FLOAT, lanes.load(row + index * FLOAT, "float32") * factor)


def _exp2(power: Value) -> Value:
    """For a power up to 0. It is 0 for -inf, and NaN for NaN."""
    f = power.f
    power = f.where(power < LEAST_POWER, LEAST_POWER, power)
    whole = power + ROUNDER
    fraction = power - (whole - ROUNDER)
    total = power.like(EXP2[-1])
    for coefficient in EXP2[-2::-1]:
        total = f.call(power.type, "@llvm.fma", total, fraction, power.like(coefficient))
    return total * power_of_two(whole)


@dataclass(frozen=True)
class Softmax(Routine):
    def emit(self, isa: Isa) -> Function:
        given = SoftmaxArguments()
        f, lanes = given.f, isa.vector(given.f, _lmul(isa))
        # Without a mask, scaling can wait until the peak has been subtracted, where it costs nothing.
        to_power = f.where(given.mask.eq(0), given.scale, 1.0) * math.log2(math.e)
        alike = f.variable(given.rows_alike)
        with f.loop(given.rows) as index:
            row = _Row(lanes, given.scores + index * given.ld_scores, given.keys.get())
            visible = f.max(f.min(given.visible, given.keys), 0)
            with f.when(given.mask.ne(0)):
                row.add_mask(given.mask + index * given.ld_mask, given.scale.get(), visible)
            row.hide_from(visible)

            state, first = RowState.at(given.states, index), given.first.ne(0)
            old_peak = f.where(first, -math.inf, state.peak)
            total = f.variable(f.where(first, 0.0, state.total))
            peak = row.peak(old_peak)
            with f.when(given.first.eq(0) & (peak > old_peak)):
                shrink = _exp2((old_peak - peak) * to_power)
                total.set(total * shrink)
                scale_row(lanes, given.sums + index * given.ld_sums, given.depth.get(), shrink)
            state.peak.set(peak)
            # While every key is masked the weights are 0, and not the NaN of -inf less -inf.
            state.total.set(total + row.weigh(f.where(peak.eq(-math.inf), 0.0, peak), to_power))

            alike.set(alike - 1)
            with f.when(alike.eq(0)):
                alike.set(given.rows_alike)
                given.visible.set(given.visible + 1)
        return f


class _Row:
    """Emits the passes over one row. Its padding scores -inf, so that most passes need only whole steps."""

    def __init__(self, lanes: Lanes, scores: Value, keys: Value) -> None:
        self.f, self.lanes, self.scores, self.keys = lanes.f, lanes, scores, keys
        self.type, self.step = lanes.type("float32"), VECTORS * lanes.width

    def _vectors(self, key: Value) -> list[Value]:
        """The addresses in the step that starts at `key`."""
        start = self.scores + key * FLOAT
        return [start + i * self.lanes.width * FLOAT for i in range(VECTORS)]

    def add_mask(self, mask: Value, scale: Value, count: Value) -> None:
        for key, lanes in self.lanes.sweep(count):
            score, added = (lanes.load(row + key * FLOAT, "float32") for row in (self.scores, mask))
            lanes.store(self.scores + key * FLOAT, score * scale + added)

    def hide_from(self, first: Value) -> None:
        stop = (self.keys + (self.step - 1)) & -self.step
        with self.f.loop(stop, self.step, self.f.variable(first)) as key:
            for address in self._vectors(key):
                self.lanes.store(address, self.f.value(-math.inf, self.type))

    def peak(self, least: Value) -> Value:
        """It passes over a NaN, which reaches the result through its own weight."""
        f = self.f
        peaks = f.variable(f.value(least, self.type))
        with f.loop(self.keys, self.step) as key:
            first, second = (self.lanes.load(address, "float32") for address in self._vectors(key))
            peaks.set(
                f.call(self.type, "@llvm.maxnum", peaks, f.call(self.type, "@llvm.maxnum", first, second))
            )
        return f.call("float", "@llvm.vector.reduce.fmax", peaks)

    def weigh(self, peak: Value, to_power: Value) -> Value:
        """Replace the scores by their weights, and give the total."""
        total = self.f.variable(self.lanes.zero("float32"))
        with self.f.loop(self.keys, self.step) as key:
            addresses = self._vectors(key)
            first, second = (_exp2((self.lanes.load(x, "float32") - peak) * to_power) for x in addresses)
            for address, weights in zip(addresses, (first, second), strict=True):
                self.lanes.store(address, weights)
            total.set(total + (first + second))
        return self.lanes.sum(total.get())
