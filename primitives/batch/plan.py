"""From a public kernel's descriptor to the job that runs its Python calls."""

from functools import partial
from typing import Any

import numpy as np

from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import TABLE, Way
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.records import WORD
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.batch import BatchDriver, Factor, Operands, Parameters
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.descriptor import Descriptor
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.packing import ZERO_POINT, PackSrc, PackWeights
from brgemm.primitives.common import strips as staged
from brgemm.primitives.common.strips import TileChoice
from brgemm.runtime import cpus, selection
from brgemm.runtime.job import Job, Work

BLOCK_TILES = 16  # down a block of rows: enough to repay bringing part of b into L1


def _called(d: Descriptor, target: Target, operand: str) -> dict[str, Routine | None]:
    """What the driver calls besides the tiles."""
    sums, lmul = accumulator(d.dtype), target.tuning.lmul
    finishes = not d.sums_are_result and d.out_dtype != "int32"
    with_old = finishes and d.beta
    name = activations.split(d.activation)[0]
    return {
        "pack_a": PackSrc(d.dtype, operand, target.tuning.unroll) if d.dtype != operand else None,
        "pack_b": PackWeights(d.b_dtype, operand, target.panel, transposed=False)
        if d.b_dtype != operand
        else None,
        "scale_old": Finish(d.out_dtype, "float32", "", lmul) if with_old else None,
        "add_old": Finish(sums, "float32", "", lmul) if with_old else None,
        "finish": Finish("float32" if with_old else sums, d.out_dtype, name, lmul) if finishes else None,
    }


def make_job(d: Descriptor, target: Target, way: Way, count: int, threads: int | None) -> Job:
    """For batches of up to `count` products. `threads` is the caller's own limit."""
    isa, width, run, machine = target.isa, target.panel, target.tuning.unroll, selection.machine(target, way)
    address, whole = partial(machine.address, isa=isa), staged.whole_tile(target, way.operand)
    at = {name: address(x) if x else 0 for name, x in _called(d, target, way.operand).items()}

    multiply_adds, strips = max(count, 1) * d.m * round_up(d.n, isa.lanes) * d.k, ceil_div(d.n, width)
    paid_threads = int(multiply_adds * target.costs.fma / isa.lanes / target.costs.thread)
    wanted = max(1, min(cpus.available(threads), paid_threads))
    row_blocks = max(ceil_div(d.m, BLOCK_TILES * whole.rows), ceil_div(wanted, strips))
    rows = min(d.m, round_up(ceil_div(d.m, row_blocks), whole.rows))
    pieces = ceil_div(d.m, rows) * strips
    tiles = TileChoice.of(isa, whole, [d.n], partial(heights, [rows, d.m % rows or rows]))

    operand_size, room = ELEMENTS[way.operand].size, staged.inner_steps(target)
    steps = round_up(ceil_div(d.k, ceil_div(d.k, room)), run)
    products = 1 if at["pack_a"] or at["pack_b"] else max(1, room // d.k)
    offsets, scratch = staged.lay_out(
        a=rows * steps * operand_size,
        b=steps * width * operand_size,
        sums=rows * width * SUM_BYTES,
        old=rows * width * SUM_BYTES,
        hops=products * Hop.SIZE,
    )
    zero_points = np.array([[d.a_zero_point], [d.b_zero_point]], ZERO_POINT).repeat(
        round_up(width, WORD), axis=1
    )

    def factor(name: str, type: str, ld: int, packed_columns: int, zero_point: int) -> bytes:
        return Factor.pack(
            size=ELEMENTS[type].size,
            ld=ld * ELEMENTS[type].size,
            packer=at[f"pack_{name}"],
            packed=offsets[name],
            ld_packed=packed_columns * operand_size,
            zero_point=Parameters.SIZE + zero_point,
        )

    _, first, second = activations.split(d.activation)
    parameters = Parameters.pack(
        m=d.m,
        n=d.n,
        k=d.k,
        block_rows=rows,
        inner_count=products,
        inner_steps=steps,
        a=factor("a", d.dtype, d.lda, steps, 0),
        b=factor("b", d.b_dtype, d.ldb, width, zero_points[0].nbytes),
        a_run=run * operand_size,
        c_size=ELEMENTS[d.out_dtype].size,
        ldc=d.ldc * ELEMENTS[d.out_dtype].size,
        from_bias=d.starts_from_bias,
        from_c=d.beta == 1 and not at["finish"],
        alpha=d.alpha,
        beta=d.beta,
        tiles=tiles.pack(address),
        settings=FinishSettings.pack(first=first, second=second, zero_point=d.out_zero_point),
        **{name: offsets[name] for name in ("sums", "old", "hops")},
        **{name: at[name] for name in ("scale_old", "add_old", "finish")},
    )
    work = Work(
        driver=BatchDriver(accumulator(d.dtype)),
        operands=len(Operands._fields),
        multiply_adds=multiply_adds,
        between_checkpoints=rows * width * steps * products,
        threads=min(wanted, pieces),
        pieces=pieces,
        scratch=scratch,
        scalable=paid_threads > 1,
    )
    return Job(machine, isa, work, parameters + zero_points.tobytes(), threads=threads)


def routines(target: Target) -> set[Routine]:
    """Every routine that a kernel's Python call can need."""
    found: set[Routine | None] = set()
    for row in TABLE.values():
        if row.weights not in ELEMENTS or not (way := row.on(target).way):
            continue
        found |= {
            BatchDriver(row.accumulator),
            *staged.every_tile(target.isa, staged.whole_tile(target, way.operand)),
        }
        for out in set(row.outputs) - {"int32"}:
            for name in activations.FUNCTIONS:
                for beta in (0, 2) if ELEMENTS[out].is_float else (0,):
                    options: dict[str, Any] = {"dtype": row.src, "b_dtype": row.weights, "out_dtype": out}
                    d = Descriptor(
                        1, 1, 1, alpha=2, beta=beta, activation=activations.join(name, 1, 1), **options
                    )
                    found.update(_called(d, target, way.operand).values())
    return {routine for routine in found if routine}
