"""The executor: turns a plan into the driver's record, and runs it slice by slice."""

import struct
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import PAGE
from brgemm.kernels import activations, driver
from brgemm.kernels.dot import Dot
from brgemm.kernels.driver import REFUSED, STACK_BYTES, UNFINISHED
from brgemm.primitives.gemm.plan import Plan, Schedule
from brgemm.primitives.gemm.problem import Problem, ceil_div, last_pitch, round_up
from brgemm.runtime import cpus, selection
from brgemm.runtime.machine import extent
from brgemm.runtime.native import Native

# Python sees Ctrl-C only between slices. The first is short even under QEMU, and they double from there.
FIRST_SLICE = {"riscv64": 2**25, "x86_64": 2**29}  # multiply-adds a thread
SLICE_SECONDS = 0.05
PREFETCH_BYTES = 8192  # about a busy DRAM's latency times one core's bandwidth
FINISH_ROWS = 24  # few enough that their sums are still in L1

Operands = Sequence[Array | None]  # in the order of driver.OPERANDS; absent ones may be left off the end


def aligned(size: int, alignment: int = 64) -> Array:
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


class _Space:
    """A workspace. Each running call has one to itself, and idle ones wait in `_spaces`."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned(size, PAGE)
        self.address = self.memory.ctypes.data


_spaces: list[_Space] = []


class Job:
    """A plan with its code loaded. It runs any operands of the geometry that it was made for."""

    def __init__(self, plan: Plan, operands: Operands, threads: int | None, team: int = 0) -> None:
        assert plan.schedule
        self.plan, schedule = plan, plan.schedule
        self._isa, self._shares, self._threads = schedule.target.isa, plan.threads, threads
        self._cpus = cpus.available(threads) if schedule.scalable and threads != 1 else 0
        self._machine = machine = selection.machine(schedule.target, schedule.way)

        fields = {name: machine.address(routine, self._isa) for name, routine in schedule.routines.items()}
        fields |= (
            _geometry(plan.problem, schedule) | _operand_facts(operands) | {"pool": machine.pool_address}
        )
        self._team = fields["team"] = team if self._shares > 1 and isinstance(machine, Native) else 0
        bounds = [word for piece in schedule.pieces for word in piece]
        fields["zeros"] = 8 * (len(driver.FIELDS) + len(bounds))
        zeros = [0] * ceil_div(fields["span"], 2)  # the bias of a strip that has none
        self.record = np.array([*(fields.get(name, 0) for name in driver.FIELDS), *bounds, *zeros], np.int64)
        self.enter, self.lookup = fields["enter"], fields["lookup"] if isinstance(machine, Native) else None
        self._size = driver.HEADER_BYTES + self._shares * fields["share_bytes"]
        # One thread, one slice, and scratch that fits on the stack.
        self.small = not self._cpus and self._size <= STACK_BYTES and fields["strips"] <= fields["budget"]

    def run(self, first_slice: Callable[[int], int]) -> bool:
        """Run in this process. `first_slice` takes a workspace's address, and supplies the operands.

        False, with nothing written, if the driver refuses the operands or the number of CPUs has changed.
        """
        if self.small:
            return first_slice(0) != REFUSED
        if self._cpus:
            if self._cpus != cpus.available(self._threads):
                return False
            if not self._team:
                self._machine.start_threads(self._shares, self._isa)
        try:
            space = _spaces.pop()
        except IndexError:
            space = _Space(self._size)
        if space.size < self._size:
            space = _Space(self._size)
        status = first_slice(space.address)
        if status == UNFINISHED:
            _remaining_slices(
                partial(self._machine.call, self.enter, self.record.ctypes.data, space.address, 0)
            )
        _spaces.append(space)
        return status != REFUSED

    def __call__(self, operands: Operands) -> bool:
        """Like `run`, on any machine."""
        machine, table = self._machine, np.zeros(len(driver.OPERANDS), np.int64)
        space = None if self.lookup else np.zeros(self._size, np.uint8)
        with machine.mapped([*operands, self.record, space, table]) as (*addresses, record, workspace, at):
            machine.write(at, struct.pack(f"{len(addresses)}q", *addresses))
            if space is None:
                return self.run(lambda space: machine.call(self.enter, record, space, at, 0))
            machine.start_threads(self._shares, self._isa)
            if machine.call(self.enter, record, workspace, at, 0) == UNFINISHED:
                _remaining_slices(partial(machine.call, self.enter, record, workspace, at))
        return True


def _remaining_slices(run: Callable[[int], int]) -> None:
    size, start = 1, time.monotonic()
    while run(size) == UNFINISHED:
        size += time.monotonic() - start < SLICE_SECONDS
        start = time.monotonic()


def _operand_facts(operands: Operands) -> dict[str, int]:
    fields = {}
    for name, array in zip(driver.OPERANDS, operands, strict=False):
        if array is not None:
            fields[f"{name}_low"], fields[f"{name}_high"] = extent(array)
            fields[f"{name}_misaligned"] = array.itemsize - 1
            if name in ("out", "mul", "add"):
                fields[f"{name}_stride"], fields[f"{name}_size"] = array.strides[-2], array.itemsize
    return fields


def _geometry(problem: Problem, schedule: Schedule) -> dict[str, int]:
    tiling, blocks, tuning = schedule.tiling, schedule.blocks, schedule.target.tuning
    width, depth, format = tiling.width, problem.depth, FORMATS[problem.format]
    operand, element = ELEMENTS[tiling.tile.operand].size, ELEMENTS[format.stored].size

    if problem.panel:
        column, step, ldb = depth * format.size, problem.panel * format.size, problem.panel * element
    else:
        column, step = problem.wei_strides
        along_ic = isinstance(tiling.tile, Dot) or (tiling.pack_wei and tiling.pack_wei.transposed)
        ldb = problem.wei_strides[0 if along_ic else 1]
    panel = problem.panel or schedule.target.panel

    rows, columns = round_up(blocks.mc, tiling.rows), round_up(blocks.nc, width)
    span = columns if blocks.across else width
    tail = last_pitch(problem.oc, problem.panel, element) / problem.panel if problem.panel else 1
    scratch = {
        "packed_src": rows * round_up(blocks.ko, tuning.unroll) * operand if tiling.pack_src else 0,
        "staged": (columns * depth if blocks.keep else width * blocks.kc) * operand if tiling.pack_wei else 0,
        "sums": blocks.mc
        * (columns if blocks.ko < depth else span)
        * 4
        * (blocks.kc < depth or "finish" in schedule.routines),
    }
    fields, end = {}, driver.COUNTERS_BYTES
    for name, size in scratch.items():
        fields[name], end = end, end + round_up(size, 128)

    _, first, second = activations.split(problem.activation)
    with np.errstate(over="ignore"):
        numbers = np.array([first, second, problem.out_zero_point, 0], np.float32).view(np.int64)
    return fields | {
        "shares": len(schedule.shares),
        "pieces": len(schedule.pieces),
        "share_bytes": end,
        "budget": ceil_div(FIRST_SLICE[schedule.target.isa.arch], blocks.mc * span * blocks.ko),
        "strips": problem.batch
        * ceil_div(problem.mb, blocks.mc)
        * (problem.oc // span + 2)
        * ceil_div(depth, blocks.ko),
        "span": span,
        "tail_ldb": round(ldb * tail),
        "tail_16_steps": round(16 * step * tail),
        "k": problem.ic,
        "depth": depth,
        **{name: getattr(blocks, name) for name in ("mc", "nc", "ko", "kc", "keep")},
        "width": width,
        "tile_rows": tiling.tile.rows,
        "tail_rows": tiling.rows,
        "src_stride": problem.src_stride,
        "src_size": ELEMENTS[problem.src].size,
        "operand_size": operand,
        "run": tuning.unroll,
        "ldb": ldb,
        "wei_panel": int(panel * column),
        "wei_column": int(column),
        "wei_16_steps": int(16 * step),
        # While a strip is computed the next is prefetched, at so many 256ths of a byte a row and step. A lone
        # row group uses weights as fast as they come, so it only runs a little ahead in its own panel.
        "ahead": PREFETCH_BYTES if problem.panel and blocks.mc == tiling.tile.rows else int(width * column),
        "ahead_rate": int(256 * width * format.size / blocks.mc),
        "out_batch": problem.mb * problem.oc * ELEMENTS[problem.out].size,
        "finish_rows": round_up(FINISH_ROWS, tiling.rows),
        "late_bias": "scale" in problem.operands and not ELEMENTS[problem.src].limits,
        "numbers": numbers[0],
        "numbers_2": numbers[1],
    }
