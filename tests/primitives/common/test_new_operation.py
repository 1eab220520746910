"""The recipe of docs/architecture.md, followed for a small operation: the sum of each row."""

from dataclasses import dataclass

import numpy as np
import pytest
from support import BOTH, EVERYWHERE, assert_exact, ints, needs_kernels

import brgemm
from brgemm.errors import invalid
from brgemm.jit.routine import Routine
from brgemm.primitives.common.checks import check_out, float_way, read_floats
from brgemm.primitives.common.operation import Call, Operation
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import PlainPlan, threads_worth, vector_cycles
from brgemm.runtime.job import Work
from brgemm.runtime.shares import Share
from brgemm.runtime.shortcuts import Shortcuts

FLOAT = 4  # bytes


@dataclass(frozen=True)
class RowSumDriver(Routine):
    def emit(self, isa):
        share = Share()
        f, (out, src) = share.f, share.operands(2)
        with share.equal_part(src.size(-2), 1) as (row, _):
            whole = isa.vector(f, 1)
            sums = f.variable(whole.zero("float32"))
            for column, lanes in whole.sweep(src.size(-1)):
                x = lanes.load(src.data + row * src.stride(-2) + column * FLOAT, "float32")
                sums.set(lanes.fma(sums.get(), f.value(1, "float"), x, "float32", keep_tail=True))
            (out.data + row * out.stride(-1)).store(whole.sum(sums.get()))
        return f


@dataclass(frozen=True)
class RowSum(Operation):
    def check(self, *given):
        src = read_floats("src", given[1])
        if src.ndim != 2 or src.dtype != np.float32:
            raise invalid("src", src, "must be a float32 matrix")
        return Call(
            inputs=(src if src.strides[1] == FLOAT else np.ascontiguousarray(src),),
            out=check_out(given[0], src.shape[:1], src.dtype),
            shape=src.shape[:1],
            dtype=src.dtype,
            multiply_adds=src.size,
        )

    def problem(self, call, out_strides):
        return call.inputs[0].shape

    def way(self, problem):
        return float_way(self.options.target, ["float32"])

    def plan(self, problem, cpus):
        rows, columns = problem
        target = self.options.target
        worth = threads_worth(vector_cycles(rows * columns, target), target)
        threads = min(worth, rows, cpus)
        work = Work(
            driver=RowSumDriver(),
            operands=2,
            multiply_adds=rows * columns,
            between_checkpoints=columns,
            threads=threads,
            pieces=threads,
            scalable=worth > 1,
        )
        return PlainPlan(work)

    def on_numpy(self, call, result):
        call.inputs[0].sum(axis=1, out=result)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_it_runs_on_every_target_and_layout(target):
    operation, src = RowSum(Options.check(target=target)), ints(5, 77)
    for x in (src, src.T, src[::-1], src[:, :0]):
        assert_exact(operation.run((None, x)), x.sum(axis=1))
    assert operation.explain(None, src).impl == ("numpy" if target == "numpy" else "jit")


@pytest.mark.parametrize("target", BOTH)
def test_it_has_threads_and_slices(target, variant, short_slices):
    operation, src = RowSum(Options.check(target=variant(target, tiny=True), threads=3)), ints(20, 77)
    assert operation.explain(None, src).threads == 3
    assert_exact(operation.run((None, src)), src.sum(axis=1))


@needs_kernels
def test_a_repeated_call_takes_a_shortcut():
    known, src = Shortcuts(), ints(5, 77)
    RowSum(Options.check()).run((None, src), known)
    assert_exact(known.run((None, -src)), -src.sum(axis=1))


@needs_kernels
def test_it_is_a_step_of_a_program():
    operation, src = RowSum(Options.check()), ints(5, 77)
    run = brgemm.program(lambda x: x.T - operation.run((None, x)))
    assert_exact(run(src), src.T - src.sum(axis=1))
    assert [(step.name, step.reason) for step in run.explain(src).steps] == [("rowsum", ""), ("subtract", "")]
