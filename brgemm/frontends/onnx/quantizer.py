"""Runs QuantizeLinear and DynamicQuantizeLinear on generated kernels."""

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.kernels.moves import quantize_tensor as dynamic
from brgemm.kernels.moves.quantize_tensor import BLOCK, ZERO_POINT_AT, ChooseScale, Parameters, QuantizeTensor
from brgemm.runtime import cpus, selection, shortcuts
from brgemm.runtime.job import Job, Work, run_fresh
from brgemm.runtime.shortcuts import Variation

STEPS = 40  # an element takes about as long as this many multiply-adds, most of it in the division


class Quantizer:
    """Raises UnsupportedError if the target has no such kernels."""

    def __init__(self, target: Target, threads: int | None) -> None:
        self._target, self._threads = target, threads
        self._machine = selection.machine(target)
        cache.require(dynamic.routines(target.tuning.lmul), target.isa)
        self._shortcuts = {ChooseScale: shortcuts.NONE, QuantizeTensor: shortcuts.NONE}

    def static(self, x: Array, scale: Array, zero_point: Array) -> Array:
        """Bytes of the zero point's type. It and the scale are 0-D."""
        y = np.empty(x.shape, zero_point.dtype)
        operands = y.ravel(), x.ravel(), scale, zero_point
        if self._shortcuts[QuantizeTensor].run(operands) is None and x.size:
            self._run(QuantizeTensor(self._target.tuning.lmul, y.dtype.name), operands)
        return y

    def dynamic(self, x: Array) -> tuple[Array, Array, Array]:
        """uint8, with the scale and the zero point that its range gives."""
        chosen = np.array([1, 0], np.float32)  # which is the answer for no elements
        operands = chosen, x.ravel()
        if self._shortcuts[ChooseScale].run(operands) is None and x.size:
            self._run(ChooseScale(self._target.tuning.lmul), operands)
        scale, zero_point = chosen[0, ...], np.ndarray((), np.uint8, chosen, ZERO_POINT_AT)
        return self.static(x, scale, zero_point), scale, zero_point

    def _run(self, routine: ChooseScale | QuantizeTensor, operands: tuple[Array, ...]) -> None:
        """Run the slow way, and learn a shortcut for vectors of about this length."""
        out, *inputs = operands
        aligned = [out, *(np.require(x, requirements="A") for x in inputs)]
        least = 1 << inputs[0].size.bit_length() - 1
        sizes, is_elementwise = range(least, 2 * least), isinstance(routine, QuantizeTensor)
        job = run_fresh(lambda: self._job(routine, len(operands), sizes, threaded=is_elementwise), aligned)
        if job and job.native:
            labels = {(0, -1): 0, (1, -1): 0} if is_elementwise else {(1, -1): 0}
            known = self._shortcuts[type(routine)]
            self._shortcuts[type(routine)] = known.adding(job, aligned, [], out, Variation(labels, sizes))

    def _job(self, routine: Routine, operands: int, sizes: range, *, threaded: bool) -> Job:
        target = self._target
        cycles = sizes.start * STEPS * target.costs.fma / target.isa.lanes
        useful = int(cycles / target.costs.thread) if threaded else 1
        threads = max(1, min(useful, cpus.available(self._threads)))
        work = Work(
            driver=routine,
            operands=operands,
            multiply_adds=sizes.stop * STEPS,
            between_checkpoints=BLOCK * STEPS,
            threads=threads,
            pieces=threads,
            scalable=useful > 1,
        )
        return Job(self._machine, target.isa, work, Parameters.pack(pieces=threads), threads=self._threads)
