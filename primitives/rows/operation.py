"""`Rows`: norms, softmax, activations and element-wise arithmetic, for the front ends. It is not public."""

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import invalid, real
from brgemm.isa.capabilities import FLOATS, TABLE, way_for
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.rows import (
    BETWEEN_CHECKPOINTS,
    BINARY,
    NORMS,
    OPERATIONS,
    WHOLE_ROW,
    Operands,
    Parameters,
    RowDriver,
)
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import Options
from brgemm.runtime import cpus, selection, shortcuts
from brgemm.runtime.job import Job, Work, run_fresh
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shortcuts import Variation

# Roughly the vector instructions that an element takes, in the cheapest operations and in the others.
LIGHT_STEPS, HEAVY_STEPS = 6, 24
LIGHT = (*BINARY, "scale_rows", "relu", "clamp", "leaky_relu")


class Rows:
    """One operation, on ndarrays of float32, float16 or bfloat16 of any shape. It computes in float32.

    | `operation` | `rows(src, other, bias)` is |
    |---|---|
    | "layer_norm", "rms_norm" | that norm of the last axis, times `other + weight_offset`, plus `bias` |
    | "softmax" | the softmax of the last axis |
    | "scale_rows" | `src * other[:, None] + bias[:, None]`, as in a batch norm |
    | "add", "multiply" | `src` with `other`, which has its shape or no axes |
    | an activation | that activation |

    `eps` is added to a norm's variance. `threads` and `target` are as for a layer. NumPy never stands in:
    where there is no kernel a call raises UnsupportedError, and the framework's own code should run.
    """

    def __init__(
        self,
        operation: Activation,
        *,
        eps: float = 0.0,
        weight_offset: float = 0.0,
        threads: int | None = None,
        target: str | None = None,
    ) -> None:
        self._options = Options.check(target=target, threads=threads)
        if isinstance(operation, str) and operation in (*WHOLE_ROW, *BINARY):
            split = operation, real("eps", eps), real("weight_offset", weight_offset)
        else:
            split = activations.split(activations.check(operation or ""))
        self.operation, self._first, self._second = split
        self._jobs: dict[tuple[str, range, int], Job] = {}
        self._shortcuts = shortcuts.NONE

    def __call__(
        self, src: Array, other: Array | None = None, bias: Array | None = None, out: Array | None = None
    ) -> Array:
        """The result, in `out` if that is given. Operands that are not contiguous are copied."""
        result = self._shortcuts.run((out, src, other, bias))
        if result is not None:
            return result

        self._check(Operands(out, src, other, bias))
        if not src.size:
            return np.empty_like(src) if out is None else out
        shape = src.shape if 0 < src.ndim <= MOST_AXES else (-1, *src.shape[-1:])
        if other is not None and other.ndim and self.operation in BINARY:
            other = other.reshape(shape)
        inputs = [
            None if x is None else np.require(x, requirements=["C", "A"])
            for x in (src.reshape(shape), other, bias)
        ]
        result = np.empty(src.shape, src.dtype)
        self._run(Operands(result.reshape(shape), *inputs))
        if out is None:
            return result
        out[...] = result
        return out

    def _check(self, given: Operands[Array | None]) -> None:
        src = given.src
        assert src is not None
        if arrays.type_name(src.dtype) not in FLOATS:
            raise invalid("the type of src", src.dtype, f"must be one of {', '.join(FLOATS)}")
        if src.ndim < (self.operation in WHOLE_ROW) + (self.operation == "scale_rows"):
            raise invalid("the shape of src", src.shape, "must have more axes")
        per_column = [None, src.shape[-1:]] if self.operation in NORMS else [None]
        vectors = [src.shape[-2:-1]] if self.operation == "scale_rows" else per_column
        others = [src.shape, ()] if self.operation in BINARY else vectors
        allowed = Operands([None, src.shape], [src.shape], others, vectors)
        for name, array, shapes in zip(Operands._fields, given, allowed, strict=True):
            shape = None if array is None else array.shape
            if shape not in shapes:
                raise invalid(f"the shape of {name}", shape, f"must be {' or '.join(map(str, shapes))}")
            if array is not None and array.dtype != src.dtype:
                raise invalid(f"the type of {name}", array.dtype, "must be that of src")

    def _run(self, operands: Operands[Array | None]) -> None:
        """Run on contiguous arrays, and learn a shortcut for all such arrays of about this size."""
        out = operands.out
        assert out is not None
        least = 1 << out.size.bit_length() - 1
        sizes = range(least, 2 * least)
        job = run_fresh(lambda: self._job(arrays.type_name(out.dtype), sizes), operands)
        if job and job.native:
            present = ((position, x) for position, x in enumerate(operands) if x is not None)
            labels = {(position, axis): axis for position, x in present for axis in range(-x.ndim, 0)}
            if self.operation == "scale_rows":
                labels |= {(Operands._fields.index(name), -1): -2 for name in ("other", "bias")}
            # NumPy gives an axis of size 1 any stride, so the sample is made afresh.
            sample = [None if x is None else np.empty((2,) * x.ndim, x.dtype) for x in operands]
            assert sample[0] is not None
            variation = Variation(labels, sizes)
            for given in (sample, [None, *sample[1:]]):
                self._shortcuts = self._shortcuts.adding(job, given, [], sample[0], variation)

    def _job(self, type: str, sizes: range) -> Job:
        target, limit = self._options.target, self._options.threads
        available = cpus.available(limit)
        if job := self._jobs.get((type, sizes, available)):
            return job
        machine = selection.machine(target, way_for(target, type, type))
        steps = LIGHT_STEPS if self.operation in LIGHT else HEAVY_STEPS
        useful = int(sizes.start * steps * target.costs.fma / target.isa.lanes / target.costs.thread)
        threads = max(1, min(useful, available))
        work = Work(
            driver=RowDriver(self.operation, type),
            operands=len(Operands._fields),
            multiply_adds=sizes.stop * steps,
            between_checkpoints=BETWEEN_CHECKPOINTS * steps,
            threads=threads,
            pieces=threads,
            scalable=useful > 1,
        )
        parameters = Parameters.pack(first=self._first, second=self._second, pieces=threads)
        job = self._jobs[type, sizes, available] = Job(machine, target.isa, work, parameters, threads=limit)
        return job


def routines(target: Target) -> set[Routine]:
    """All that `Rows` can need on a target."""
    types = [type for type in FLOATS if TABLE[type, type].on(target).way]
    return {RowDriver(operation, type) for operation in OPERATIONS for type in types}
