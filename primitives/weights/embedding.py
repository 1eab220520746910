"""Rows of weights by their indices, on the shell: `InnerProduct.lookup`, and the front ends' embeddings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid
from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import BYTES, TABLE, Way, way_for
from brgemm.isa.elements import FLOAT
from brgemm.isa.formats import BLOCK_FORMATS, FORMATS
from brgemm.isa.targets import LINE, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.embedding import CheckIndices, Embed, EmbeddingParameters, Place
from brgemm.kernels.moves.packing import PackWeights
from brgemm.primitives.common.checks import check_out
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import JobPlan, Loader, size_class, threads_worth
from brgemm.primitives.weights.layout import Panels, byte_places, panels_for
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shortcuts import Variation
from brgemm.strides import Sizes

GATHER_CYCLES = 8  # for a weight that is not beside the last, on the X60 model


class Problem(NamedTuple):
    indices: range  # how many
    index_type: np.dtype[Any]
    wraps: bool
    oc: int
    ic: int
    type: str
    format: str
    strides: Sizes  # of the weights' data
    width: int  # of its panels; or OC, for a matrix


@dataclass(frozen=True, eq=False)
class Embedding(Operation[Call, Problem]):
    """Its operands are out and indices. `Weights.check(table)` gives weights that read a table in place."""

    weights: Weights
    wraps: bool = False  # a negative index counts from the end

    def hold(self) -> Arrays:
        return self.weights.data, self.weights.scale, self.weights.zero_point

    def check(self, *given: Any) -> Call:
        indices = arrays.read_whole("indices", given[1])
        ic = self.weights.ic
        if indices.dtype.kind not in "iu" and indices.size:
            raise invalid("the type of indices", arrays.type_name(indices.dtype), "must be an integer type")
        shape = (*indices.shape, ic)
        if indices.ndim >= MOST_AXES:
            indices = indices.reshape(-1)
        return Call(
            inputs=(indices, *self.hold()),
            out=check_out(given[0], shape, FLOAT32),
            shape=shape,
            dtype=FLOAT32,
            multiply_adds=indices.size * ic if self.weights.oc else 0,
            driver_shape=(*indices.shape, ic),
        )

    def check_values(self, call: Call) -> None:
        indices = np.asarray(call.inputs[0])
        oc = self.weights.oc
        least = -oc if self.wraps else 0
        for index in (int(indices.min()), int(indices.max())) if indices.size else ():
            if not least <= index < oc:
                raise invalid("one of the indices", index, f"must be from {least} to {oc - 1}, for {oc} rows")

    def problem(self, call: Call, out_strides: Sizes) -> Problem | None:
        indices = np.asarray(call.inputs[0])
        weights = self.weights
        data = self.weights.data
        if weights.ic > 1 and out_strides[-1] != FLOAT:
            return None
        return Problem(
            indices=size_class(indices.size, per_octave=1),
            index_type=indices.dtype,
            wraps=self.wraps,
            oc=weights.oc,
            ic=weights.ic,
            type=weights.type,
            format=weights.format,
            strides=data.strides,
            width=data.shape[2] if data.ndim == 3 else weights.oc,
        )

    def way(self, problem: Problem) -> Way:
        src = "float32" if ("float32", problem.type) in TABLE else problem.type
        return way_for(self.options.target, src, problem.type)

    def plan(self, problem: Problem, cpus: int) -> JobPlan:
        return _Plan(problem, self.options.target, cpus)

    def on_numpy(self, call: Call, result: Array) -> None:
        indices = np.asarray(call.inputs[0])
        for row, index in zip(result.reshape(indices.size, self.weights.ic), indices.flat, strict=True):
            channel = int(index) % self.weights.oc
            row[:] = self.weights.values(slice(channel, channel + 1))

    def variations(self, call: Call, problem: Problem, given: Arrays) -> Variations[Problem]:
        """Each axis of the indices that is longer than 1 may have any size and stride."""
        axes = [axis for axis in range(1 - len(call.shape), 0) if call.shape[axis - 1] > 1]
        of_indices = {(1, axis): axis for axis in axes}
        labels = of_indices | {(0, axis - 1): axis for axis in axes}
        return [(problem, Variation(labels, problem.indices, free_strides=of_indices))]


class _Plan(JobPlan):
    def __init__(self, problem: Problem, target: Target, cpus: int) -> None:
        self.problem = problem
        self.target = target
        self.cpus = cpus
        self.format = FORMATS[problem.format]
        self.decoder = None
        if blocks := BLOCK_FORMATS.get(problem.format):
            name = blocks.laid(1).name
            self.decoder = PackWeights(name, "float32", panels_for(target, name).width, transposed=False)
        self.decode_width = self.decoder.width if self.decoder else 0
        self.decoded = round_up(round_up(problem.ic, self.format.steps) * FLOAT, LINE)
        self.staged = self.decoded + self.format.steps * self.decode_width * FLOAT

    @property
    def work(self) -> Work:
        problem, target = self.problem, self.target
        is_contiguous = len(problem.strides) == 2 and problem.strides[1] <= FLOAT
        cycles = problem.ic * (1 if is_contiguous else GATHER_CYCLES)
        worth = min(threads_worth(problem.indices[0] * cycles, target), problem.indices[0])
        return Work(
            driver=Embed(None if self.decoder else problem.format),
            operands=5,
            multiply_adds=problem.indices[-1] * cycles * target.isa.lanes,
            between_checkpoints=cycles * target.isa.lanes,
            threads=min(worth, self.cpus),
            pieces=min(worth, self.cpus),
            scratch=self.staged + self.format.rows * self.decode_width,
            scalable=worth > 1,
            prepare=CheckIndices(),
        )

    def parameters(self, load: Loader) -> bytes:
        problem, format = self.problem, self.format
        if len(problem.strides) == 3:
            panels = Panels(problem.format, problem.width)
            column_bytes = problem.strides[2] * format.rows
            pitch, last_pitch = (panels.strides(0, x).block for x in (problem.width, problem.oc))
        else:
            column_bytes, pitch = problem.strides
            last_pitch = pitch
        is_signed = problem.index_type.kind == "i"
        index_bits = 8 * problem.index_type.itemsize
        record = EmbeddingParameters.pack(
            channels=problem.oc,
            least_index=-problem.oc if problem.wraps and is_signed else 0,
            sign_bit=1 << index_bits - 1 if is_signed and index_bits < 64 else 0,
            ic=problem.ic,
            units=ceil_div(problem.ic, format.steps),
            width=problem.width,
            panel_bytes=problem.strides[0],
            column_bytes=column_bytes,
            pitch=pitch,
            last_pitch=last_pitch,
            decode=load(self.decoder),
            decode_width=self.decode_width,
            block_steps=format.steps,
            block_bytes=format.rows,
            decoded=self.decoded,
            staged=self.staged,
        )
        if not self.decoder:
            return record
        stored = byte_places(Panels(problem.format, problem.width))
        staged = byte_places(Panels(self.decoder.source, self.decode_width))
        return record + b"".join(
            Place.pack(stored=a.offset, stored_move=a.move, staged=b.offset, staged_move=b.move)
            for a, b in zip(stored, staged, strict=True)
        )


def routines(target: Target) -> set[Routine]:
    """But for the decoders, which the products list."""
    ways = ((row.weights, way) for row in TABLE.values() if (way := row.on(target).way))
    formats = {format for weights, way in ways if way.packed for format in (weights, way.packed)}
    if target.matrix_unit:
        formats |= set(map(target.matrix_unit.format, BYTES))
    return {CheckIndices(), Embed(None), *map(Embed, formats)}
