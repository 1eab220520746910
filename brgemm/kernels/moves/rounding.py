"""Rounds src to 8 bits for `compute="int8"`, once for all threads and columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Value
from brgemm.isa.vector import SRC_PEAK
from brgemm.jit.routine import Routine
from brgemm.kernels.gemm_record import Operands, Parameters, output_rows
from brgemm.kernels.micro.block_products import RoundedPart
from brgemm.kernels.moves.packing import clipped, covering
from brgemm.runtime.shares import Share

# Below TINY, 127 over the peak might overflow, so the values are first multiplied by BOOST.
TINY, BOOST = 2.0**-100, 2.0**64
# Sums of levels are larger than the result, if the epilogue has yet to apply each channel's scale. So a row
# with a value above HUGE has its scales divided by HEADROOM, which the epilogue then restores.
HUGE, HEADROOM = 2.0**88, 2.0**40
ROW_SCALE_BYTES = 4
MAGNITUDE = 0x7FFFFFFF


class PartReader:
    """Loads `steps` floats of the type `source` as float32, in `vectors` that are all like `lanes`."""

    def __init__(self, f: Function, isa: Isa, source: str, steps: int) -> None:
        self.f = f
        self.source = source
        self.steps = steps
        self.vectors = covering(f, isa, steps)
        self.lanes = self.vectors[0][1]

    def read(self, address: Value, left: Value) -> list[Value]:
        """Only `left` elements are there to read, and zeros stand for the rest."""
        f, source = self.f, self.source
        size = ELEMENTS[self.source].size
        start = f.variable(address)
        copy = f.stack(f"[{self.steps} x {ELEMENTS[source].ir}]")
        with f.when(left < self.steps):
            for at, present in clipped(self.vectors, left):
                self.lanes.store(copy + at * size, self.lanes.zero(source))
                present.store(copy + at * size, present.load(address + at * size, source))
            start.set(copy)
        loaded = [lanes.load(start + at * size, source) for at, lanes in self.vectors]
        return [self.lanes.widen(x, source, "float32") for x in loaded]


@dataclass(frozen=True)
class RoundSrc(Routine):
    """Prepares a job: fills the shared scratch with a row of `RoundedPart`s for each row of src.

    Each row ends in the float by which the epilogue multiplies it, if `Parameters.scales_rows` is set.
    A part that holds NaN or infinity gets NaN for its scale, which spoils every result in its row.
    """

    source: str
    steps: int  # in a part

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        job = Parameters(share.parameters)
        rounded = RoundedPart(self.steps)
        headers = Operands(*share.operands(len(Operands._fields)))
        reader = PartReader(f, isa, self.source, self.steps)
        size = ELEMENTS[self.source].size
        k, depth = job.k.get(), job.depth.get()
        centre = job.centre.cast("trunc", "i32")
        parts = output_rows(headers.out, job) * (depth / self.steps)
        # This thread's steps, counted through all rows.
        first, stop = (parts * (share.index + edge) / share.prepare_threads * self.steps for edge in (0, 1))

        with f.loop(f.ceil_div(stop, depth), counter=f.variable(first / depth)) as row:
            src = headers.src.data + row * job.src_stride
            rounded_row = share.shared_scratch + row * job.a_stride
            unit = f.variable(f.value(1 / SRC_PEAK, "float"))
            with f.when(job.scales_rows.ne(0)):
                row_scale = f.where(_peak(reader, src, k) > HUGE, f.value(HEADROOM, "float"), 1.0)
                (rounded_row + (job.a_stride - ROW_SCALE_BYTES)).store(row_scale)
                unit.set(unit / row_scale)
            start = f.variable(f.where(first > row * depth, first - row * depth, 0))
            dst = f.variable(rounded_row + start / self.steps * rounded.size)
            with f.loop(f.min(depth, stop - row * depth), self.steps, start) as step:
                self._round(reader, reader.read(src + step * size, k - step), dst.get(), centre, unit.get())
                dst.set(dst + rounded.size)
        return f

    def _round(self, reader: PartReader, values: list[Value], dst: Value, centre: Value, unit: Value) -> None:
        """`unit` is the scale of a part whose peak is 1."""
        f = dst.f
        rounded = RoundedPart(self.steps)
        lanes = reader.lanes
        peak = lanes.largest(magnitudes(values)).cast("bitcast", "float")
        scale = peak * unit + (peak - peak)
        boost = f.variable(peak.like(1))
        divisor = f.variable(peak)
        with f.when(peak < TINY):
            f.barrier()  # keeps this rare case a branch
            boost.set(BOOST)
            divisor.set(f.where(peak > 0.0, peak * BOOST, 1.0))
        inverse = peak.like(SRC_PEAK) / divisor
        levels = [lanes.round(x * boost * inverse) for x in values]
        for (at, _), level in zip(reader.vectors, levels, strict=True):
            lanes.store(rounded.level(dst, at), level.cast("trunc", "i8"))
        total = lanes.sum(sum(levels[1:], levels[0]))
        rounded.scale(dst).set(scale)
        rounded.total(dst).set(total.cast("sitofp", "float") * scale)
        rounded.start(dst).set(0 - total * centre)


def _peak(reader: PartReader, row: Value, k: Value) -> Value:
    """The largest size among a row's `k` values."""
    f = reader.f
    size = ELEMENTS[reader.source].size
    largest = f.variable(reader.lanes.zero("int32"))
    with f.loop(k, reader.steps) as step:
        found = magnitudes(reader.read(row + step * size, k - step))
        largest.set(f.call(found.type, "@llvm.smax", largest, found))
    return reader.lanes.largest(largest.get()).cast("bitcast", "float")


def magnitudes(values: Sequence[Value]) -> Value:
    """In each lane, the bits of the largest size. As integers they are in order, with NaN above infinity."""
    largest, *others = (x.get().cast("bitcast", "i32") & MAGNITUDE for x in values)
    for x in others:
        largest = x.f.call(x.type, "@llvm.smax", largest, x)
    return largest
