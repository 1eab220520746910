"""The way of a checked call: find or make its job, and run it; or hand it to NumPy."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from brgemm import arrays, log
from brgemm.arrays import Array
from brgemm.errors import ExecutionError, UnsupportedError
from brgemm.isa.capabilities import TABLE
from brgemm.primitives.gemm import fallback
from brgemm.primitives.gemm.checks import Call
from brgemm.primitives.gemm.executor import Job, Operands
from brgemm.primitives.gemm.plan import GENERATED, Plan, make_plan, on_numpy
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.weights import Options
from brgemm.runtime import cpus
from brgemm.runtime.shortcuts import Shortcuts

V = TypeVar("V")
REMEMBERED = 256  # geometries in any one table

_jobs: dict[Hashable, Job | None] = {}


def remember(table: dict[Hashable, V], key: Hashable, value: V) -> V:
    if len(table) >= REMEMBERED:
        table.clear()
    table[key] = value
    return value


def tolerate(error: UnsupportedError, options: Options, src: str, weights: str) -> str:
    """The reason for using NumPy; or raises, if the caller ruled that out."""
    row = TABLE.get((src, weights))
    if options.impl or (options.named and row and row.on(options.target).way):
        raise error
    return str(error)


def plan_for(problem: Problem, options: Options, impl: str | None = None) -> Plan:
    """`impl` is a layer's own choice, which unlike the caller's may fall back to NumPy."""
    available = cpus.available(options.threads)
    if options.impl == "numpy":
        return on_numpy(problem, options.target, "numpy was chosen by impl=")
    if not problem.batch * problem.mb * problem.ic * problem.oc:
        return on_numpy(problem, options.target, "a dimension is empty")
    try:
        return make_plan(
            problem, options.target, options.impl if options.impl in GENERATED else impl, available
        )
    except UnsupportedError as error:
        return on_numpy(
            problem,
            options.target,
            tolerate(error, options, "" if problem.obstacle else problem.src, problem.weights),
        )


def job_for(problem: Problem, options: Options, operands: Operands, impl: str | None = None) -> Job | None:
    """The job for operands of this geometry, or None for NumPy."""
    strides = (x is None or (x.shape, x.strides, x.itemsize) for x in operands)
    key = (problem, options, impl, cpus.available(options.threads), *strides)
    try:
        return _jobs[key]
    except KeyError:
        pass
    plan, job = plan_for(problem, options, impl), None
    try:
        job = Job(plan, operands, options.threads, options.team) if plan.schedule else None
    except UnsupportedError as error:
        plan = on_numpy(problem, options.target, tolerate(error, options, problem.src, problem.weights))
    reason = f"{plan.threads} threads" if job else plan.declined["packed"]
    log.info("%s: %s on %s, %s", problem, plan.impl, plan.target, reason)
    return remember(_jobs, key, job)


def suit_layout(call: Call, impl: str | None) -> Call:
    """Copy a one-off call's weights if no kernel, or not the forced one, can read them as they lie."""
    problem = call.problem
    if (problem.src, problem.weights) not in TABLE or impl == "numpy":
        return call
    suits = {"dot": problem.ic_contiguous, "direct": problem.oc_contiguous}
    if suits.get(impl or "", any(suits.values())):
        return call
    data = np.array(call.weights.data, order="F" if impl == "direct" else "C")
    problem = replace(problem, wei_strides=(data.strides[0], data.strides[1]))
    return replace(call, problem=problem, weights=replace(call.weights, data=data))


def learn(
    known: Shortcuts, given: tuple[Any, ...], call: Call, options: Options, impl: str | None = None
) -> Shortcuts | None:
    """`known` with a shortcut for this call, if a job in this process can use the caller's own arrays."""
    problem = call.problem
    for raw, view in zip(given, call.operands(call.out), strict=False):
        if raw is not None and not (type(raw) is np.ndarray and np.may_share_memory(raw, view)):
            return None
    matrix = _new_result(problem) if call.out is None else _as_matrix(call.out, problem)
    operands = call.operands(matrix)
    if matrix is None or not (job := job_for(problem, options, operands, impl)) or not job.lookup:
        return None
    result = arrays.like(given[1], matrix.reshape(call.shape)) if call.out is None else call.out
    return known.adding(job, given, operands[len(given) :], result)


def execute(call: Call, options: Options, impl: str | None = None) -> tuple[Array, Job | None]:
    """The result, which is `call.out` if there is one, and the job that computed it."""
    problem, out = call.problem, call.out
    if out is not None and (matrix := _as_matrix(out, problem)) is not None:
        operands = call.operands(matrix)
        if (job := job_for(problem, options, operands, impl)) and job(operands):
            return out, job

    result = _new_result(problem)
    job = run_fresh(problem, options, call.operands(result), impl)
    result = (result if job else fallback.compute(call)).reshape(call.shape)
    if out is not None:
        out[...] = result
    return result if out is None else out, job


def _new_result(problem: Problem) -> Array:
    return np.empty((problem.mb, problem.oc), arrays.dtype_of(problem.out))


def run_fresh(problem: Problem, options: Options, operands: Operands, impl: str | None = None) -> Job | None:
    """Run into a new array. None, with nothing done, if it is NumPy's turn."""
    # A new array overlaps nothing, so a job refuses only if the number of CPUs has just changed.
    for _ in range(3):
        job = job_for(problem, options, operands, impl)
        if not job or job(operands):
            return job
    raise ExecutionError(f"the driver refused the operands of {problem}")


def _as_matrix(out: Array, problem: Problem) -> Array | None:
    """`out` as a matrix that a kernel can write, if it is one."""
    matrix = out.reshape(problem.mb, problem.oc)
    apart = problem.mb == 1 or abs(matrix.strides[0]) >= problem.oc * out.itemsize
    usable = apart and arrays.has_rows(matrix) and out.dtype.isnative and out.flags.aligned
    return matrix if usable and np.may_share_memory(matrix, out) else None
