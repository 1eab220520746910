"""The way of a checked call: find or make its job, and run it; or hand it to NumPy."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from brgemm import arrays, log
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import TABLE
from brgemm.kernels.gemm_record import Operands
from brgemm.primitives.common.options import GENERATED, Options
from brgemm.primitives.gemm import fallback
from brgemm.primitives.gemm.checks import Call
from brgemm.primitives.gemm.plan import Plan, make_plan, on_numpy
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.record import make_job
from brgemm.primitives.gemm.tiles import layout_for
from brgemm.runtime import cpus
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job, run_fresh
from brgemm.runtime.shortcuts import EXACT, Shortcuts, Variation
from brgemm.tables import remember

POSITIONS = Operands(*range(len(Operands._fields)))

_jobs: dict[Hashable, Job | Fallback] = {}


def tolerate(error: UnsupportedError, options: Options, src: str, weights: str) -> str:
    """The reason for using NumPy; or raises, if the caller ruled that out."""
    row = TABLE.get((src, weights))
    if options.impl or (options.named and row and row.on(options.target).way):
        raise error
    return str(error)


def plan_for(problem: Problem, options: Options, impl: str | None = None) -> Plan:
    """`impl` is a layer's own choice, which unlike the caller's may fall back to NumPy."""
    available, target = cpus.available(options.threads), options.target
    if options.impl == "numpy":
        return on_numpy(problem, target, "numpy was chosen by impl=")
    if not problem.multiply_adds:
        return on_numpy(problem, target, "a dimension is empty")
    try:
        return make_plan(problem, target, options.impl if options.impl in GENERATED else impl, available)
    except UnsupportedError as error:
        src = "" if problem.obstacle else problem.src  # an obstacle is not the named target's fault
        return on_numpy(problem, target, tolerate(error, options, src, problem.weights))


def job_for(
    problem: Problem, options: Options, operands: Operands[Array | None], impl: str | None = None
) -> Job | Fallback:
    sides = (
        None if x is None else (x.strides[-2], x.itemsize) for x in (operands.out, operands.mul, operands.add)
    )
    largest = problem.largest_of_class(options.target)
    key = (largest, options, impl, cpus.available(options.threads), *sides)
    if found := _jobs.get(key):
        return found
    plan = plan_for(problem, options, impl)
    try:
        if plan.schedule:
            job = make_job(largest, plan.schedule, operands, options)
            log.info("%s: %s on %s, %s threads", problem, plan.impl, plan.target, plan.threads)
            return remember(_jobs, key, job)
        reason = plan.declined["packed"]
    except UnsupportedError as error:
        reason = tolerate(error, options, problem.src, problem.weights)
    log.info("%s: numpy on %s, %s", problem, plan.target, reason)
    return remember(_jobs, key, Fallback(reason, options.numpy_requested))


def suit_layout(call: Call, impl: str | None) -> Call:
    """Copy a one-off call's weights if no kernel, or not the forced one, can read them as they lie."""
    problem = call.problem
    if (
        (problem.src, problem.weights) not in TABLE
        or impl == "numpy"
        or layout_for(problem, impl or "packed")
    ):
        return call
    data = np.array(arrays.copyable("wei", call.weights.data), order="F" if impl == "direct" else "C")
    weights = replace(call.weights, data=data)
    return replace(call, problem=replace(problem, layouts=weights.layouts), weights=weights)


def learn(
    known: Shortcuts, given: tuple[Any, ...], call: Call, options: Options, impl: str | None = None
) -> Shortcuts | None:
    """`known` with a shortcut for this call, if a job in this process can use the caller's own arrays."""
    problem = call.problem
    for raw, view in zip(given, call.operands(call.out), strict=False):
        if raw is not None and not (type(raw) is np.ndarray and np.may_share_memory(raw, view)):
            return None
    matrix = _new_result(problem) if call.out is None else _as_matrix(call.out, problem)
    if matrix is None:
        return None
    operands = call.operands(matrix)
    job = job_for(problem, options, operands, impl)
    if not (isinstance(job, Job) and job.native):
        return None
    result: Any = arrays.returned(matrix.reshape(call.shape), like=given[1], out=given[0])
    variation = _any_rows(given, call.shape, problem.row_class(options.target))
    return known.adding(job, given, operands[len(given) :], result, variation)


def _any_rows(given: tuple[Any, ...], shape: tuple[int, ...], rows: range) -> Variation:
    """Lets the axes that make up the rows have any sizes whose product is in `rows`."""
    if len(rows) == 1:
        return EXACT
    raw = Operands(*given, *[None] * (len(Operands._fields) - len(given)))
    labels = {}
    for axis in (axis for axis in range(-len(shape), -1) if shape[axis] > 1):
        labels[POSITIONS.out, axis] = axis
        # src has these axes first, whatever follows them.
        labels[POSITIONS.src, axis + len(shape) - raw.src.ndim] = axis
        for position, side in ((POSITIONS.mul, raw.mul), (POSITIONS.add, raw.add)):
            if side is not None and side.ndim >= -axis and side.shape[axis] > 1:
                labels[position, axis] = axis
    return Variation(labels, rows)


def execute(call: Call, options: Options, impl: str | None = None) -> Array:
    """The result, which is `call.out` if there is one."""
    problem, out = call.problem, call.out
    if out is not None and (matrix := _as_matrix(out, problem)) is not None:
        operands = call.operands(matrix)
        job = job_for(problem, options, operands, impl)
        if isinstance(job, Job) and job(operands):
            return out

    result = _new_result(problem)
    if not run_generated(problem, options, call.operands(result), impl):
        result = fallback.compute(call)
    if out is None:
        return result.reshape(call.shape)
    out[...] = result.reshape(call.shape)
    return out


def run_generated(
    problem: Problem, options: Options, operands: Operands[Array | None], impl: str | None = None
) -> bool:
    """Into a new array. False, with nothing done, if the caller must use NumPy instead."""
    return bool(run_fresh(lambda: job_for(problem, options, operands, impl), operands, problem.multiply_adds))


def _new_result(problem: Problem) -> Array:
    return np.empty((problem.mb, problem.oc), arrays.dtype_of(problem.out))


def _as_matrix(out: Array, problem: Problem) -> Array | None:
    """`out` as a matrix that a kernel can write, if it is one."""
    matrix = out.reshape(problem.mb, problem.oc)
    apart = problem.mb == 1 or abs(matrix.strides[0]) >= problem.oc * out.itemsize
    usable = apart and arrays.has_rows(matrix) and out.dtype.isnative and out.flags.aligned
    return matrix if usable and np.may_share_memory(matrix, out) else None
