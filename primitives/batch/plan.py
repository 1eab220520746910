"""From a public kernel's descriptor to the plan of its Python calls."""

from functools import partial
from typing import Any

import numpy as np

from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import TABLE, Way
from brgemm.isa.elements import ELEMENTS, sums_of
from brgemm.isa.records import WORD
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.batch import BatchDriver, Factor, Operands, Parameters
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.descriptor import Descriptor
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.packing import ZERO_POINT, PackSrc, PackWeights
from brgemm.primitives.common import strips
from brgemm.primitives.common.plan import JobPlan, Loader, threads_worth, vector_cycles
from brgemm.primitives.common.strips import TileChoice
from brgemm.runtime.job import Work

BLOCK_TILES = 16  # down a block of rows: enough to repay bringing part of b into L1


def _called(d: Descriptor, target: Target, operand: str) -> dict[str, Routine | None]:
    """What the driver calls besides the tiles."""
    sums = sums_of(d.dtype)
    lmul = target.tuning.lmul
    finishes = not d.sums_are_result and not d.is_exact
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


class BatchPlan(JobPlan):
    """For batches of up to `count` products."""

    def __init__(self, d: Descriptor, target: Target, way: Way, count: int, cpus: int) -> None:
        self.descriptor = d
        self.target = target
        self.by_name = _called(d, target, way.operand)
        self.multiply_adds = count * d.m * round_up(d.n, target.isa.lanes) * d.k
        self.paid_threads = threads_worth(vector_cycles(self.multiply_adds, target), target)

        width = target.panel
        whole = strips.whole_tile(target, way.operand)
        across = ceil_div(d.n, width)
        wanted = min(cpus, self.paid_threads)
        row_blocks = max(ceil_div(d.m, BLOCK_TILES * whole.rows), ceil_div(wanted, across))
        self.rows = rows = min(d.m, round_up(ceil_div(d.m, row_blocks), whole.rows))
        self.pieces = ceil_div(d.m, rows) * across
        self.threads = min(wanted, self.pieces)
        self.tiles = TileChoice.of(target.isa, whole, [d.n], partial(heights, [rows, d.m % rows or rows]))

        room = strips.l1_steps(target)
        self.operand_size = ELEMENTS[way.operand].size
        self.steps = round_up(ceil_div(d.k, ceil_div(d.k, room)), target.tuning.unroll)
        self.products = 1 if self.by_name["pack_a"] or self.by_name["pack_b"] else max(1, room // d.k)
        sum_size = ELEMENTS[sums_of(d.dtype)].size
        self.offsets, self.scratch = strips.lay_out(
            a=rows * self.steps * self.operand_size,
            b=self.steps * width * self.operand_size,
            sums=rows * width * sum_size,
            old=rows * width * sum_size,
            hops=self.products * Hop.SIZE,
        )

    @property
    def work(self) -> Work:
        return Work(
            driver=BatchDriver(sums_of(self.descriptor.dtype)),
            operands=len(Operands._fields),
            multiply_adds=self.multiply_adds,
            between_checkpoints=self.rows * self.target.panel * self.steps * self.products,
            threads=self.threads,
            pieces=self.pieces,
            scratch=self.scratch,
            scalable=self.paid_threads > 1,
        )

    def parameters(self, load: Loader) -> bytes:
        d = self.descriptor
        width = self.target.panel
        at = {name: load(routine) for name, routine in self.by_name.items()}
        zero_points = np.array([[d.a_zero_point], [d.b_zero_point]], ZERO_POINT).repeat(
            round_up(width, WORD), axis=1
        )

        def factor(name: str, type: str, ld: int, packed_columns: int, zero_point: int) -> bytes:
            return Factor.pack(
                size=ELEMENTS[type].size,
                ld=ld * ELEMENTS[type].size,
                packer=at[f"pack_{name}"],
                packed=self.offsets[name],
                ld_packed=packed_columns * self.operand_size,
                zero_point=Parameters.SIZE + zero_point,
            )

        parameters = Parameters.pack(
            m=d.m,
            n=d.n,
            k=d.k,
            block_rows=self.rows,
            inner_count=self.products,
            inner_steps=self.steps,
            a=factor("a", d.dtype, d.lda, self.steps, 0),
            b=factor("b", d.b_dtype, d.ldb, width, zero_points[0].nbytes),
            a_run=self.target.tuning.unroll * self.operand_size,
            c_size=ELEMENTS[d.out_dtype].size,
            ldc=d.ldc * ELEMENTS[d.out_dtype].size,
            from_bias=d.starts_from_bias,
            from_c=d.beta == 1 and not self.by_name["finish"],
            alpha=d.alpha,
            beta=d.beta,
            tiles=self.tiles.pack(load),
            settings=FinishSettings.of(d.activation, d.out_zero_point),
            **{name: self.offsets[name] for name in ("sums", "old", "hops")},
            **{name: at[name] for name in ("scale_old", "add_old", "finish")},
        )
        return parameters + zero_points.tobytes()


def routines(target: Target) -> set[Routine]:
    """Every routine that a kernel's Python call can need."""
    found: set[Routine | None] = set()
    for row in TABLE.values():
        if row.weights not in ELEMENTS or not (way := row.on(target).way):
            continue
        found |= {
            BatchDriver(row.accumulator),
            *strips.every_tile(target.isa, strips.whole_tile(target, way.operand)),
        }
        for out in set(row.outputs) - {"int32", "int64"}:
            for name in activations.FUNCTIONS:
                for beta in (0, 2) if ELEMENTS[out].is_float else (0,):
                    options: dict[str, Any] = {"dtype": row.src, "b_dtype": row.weights, "out_dtype": out}
                    d = Descriptor(
                        1, 1, 1, alpha=2, beta=beta, activation=activations.join(name, 1, 1), **options
                    )
                    found.update(_called(d, target, way.operand).values())
    return {routine for routine in found if routine}
