"""Quantises a float32 tensor to bytes, with the bits of ONNX's QuantizeLinear and DynamicQuantizeLinear."""

from dataclasses import replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.kernels.moves.quantize_tensor import ZERO_POINT_AT, ChooseScale, QuantizeTensor
from brgemm.primitives.common.operation import Call
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import PlainPlan
from brgemm.primitives.rows.shared import EqualShares, Problem
from brgemm.runtime.shortcuts import Shortcuts

STEPS = 40  # an element takes about as long as this many multiply-adds, most of it in the division


class Quantizer:
    """Raises UnsupportedError if the target has no such kernels."""

    def __init__(self, target: Target, threads: int | None) -> None:
        cache.require(routines(target), target.isa)
        options = Options(target, named=target.name, threads=threads)
        self._round = _Round(options)
        self._choose = _Choose(replace(options, threads=1))
        self._round_shortcuts = Shortcuts()
        self._choose_shortcuts = Shortcuts()

    def static(self, x: Array, scale: Array, zero_point: Array) -> Array:
        """Bytes of the zero point's type. It and the scale are 0-D."""
        given = None, x.ravel(), scale, zero_point
        y: Array | None = self._round_shortcuts.run(given)
        return (self._round.run(given, self._round_shortcuts) if y is None else y).reshape(x.shape)

    def dynamic(self, x: Array) -> tuple[Array, Array, Array]:
        """uint8, with the scale and the zero point that its range gives."""
        given = None, x.ravel()
        if (chosen := self._choose_shortcuts.run(given)) is None:
            chosen = self._choose.run(given, self._choose_shortcuts)
        scale, zero_point = chosen[0, ...], np.ndarray((), np.uint8, chosen, ZERO_POINT_AT)
        return self.static(x, scale, zero_point), scale, zero_point


class _Round(EqualShares):
    """Its operands are out, a vector, the scale and the zero point."""

    def check(self, *given: Any) -> Call:
        src, scale, zero_point = (arrays.read("an operand", x) for x in given[1:])
        inputs = src, scale, zero_point
        return Call(inputs=inputs, out=None, shape=src.shape, dtype=zero_point.dtype, multiply_adds=src.size)

    def plan(self, problem: Problem, cpus: int) -> PlainPlan:
        driver = QuantizeTensor(self.options.target.tuning.lmul, problem.out)
        return PlainPlan(self.work(driver, problem, cpus, steps=STEPS))

    def on_numpy(self, call: Call, result: Array) -> None:
        src, scale, zero_point = map(np.asarray, call.inputs)
        result[...] = arrays.rounded(src / scale, result.dtype.name, int(zero_point))


class _Choose(EqualShares):
    """Its operands are out and a vector. The result holds the scale, and then the zero point's byte."""

    def check(self, *given: Any) -> Call:
        src = arrays.read("src", given[1])
        return Call(inputs=(src,), out=None, shape=(2,), dtype=FLOAT32, multiply_adds=src.size)

    def plan(self, problem: Problem, cpus: int) -> PlainPlan:
        return PlainPlan(self.work(ChooseScale(self.options.target.tuning.lmul), problem, cpus, steps=STEPS))

    def on_numpy(self, call: Call, result: Array) -> None:
        [src] = map(np.asarray, call.inputs)
        low, high = np.fmin.reduce(src, initial=0), np.fmax.reduce(src, initial=0)
        result[0] = 1 if low == high else (high - low) / np.float32(255)
        result.view(np.uint8)[ZERO_POINT_AT] = np.rint(np.fmin(-low / result[0], 255))

    def result_axes(self, call: Call) -> dict[int, int]:
        return {}


def routines(target: Target) -> set[Routine]:
    lmul = target.tuning.lmul
    return {ChooseScale(lmul), QuantizeTensor(lmul, "uint8"), QuantizeTensor(lmul, "int8")}
