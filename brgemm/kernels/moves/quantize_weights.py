"""Quantises float weights for `quantize=`, straight into a layer's panels."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, narrow, widen
from brgemm.isa.formats import BLOCK_FORMATS, QUAD, BlockFormat
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.moves.rounding import PartReader, magnitudes
from brgemm.runtime.shares import Share

SIGN = -(2**31)


class QuantizeParameters(Struct):
    """The operands are the output's bytes and an (OC, IC) matrix. Each panel is a piece."""

    width: Word  # of a panel
    panel_bytes: Word
    peaks: Word  # the offset in the output of each channel's largest size, which may be NaN


@dataclass(frozen=True)
class QuantizeWeights(Routine):
    """Gives the same levels and scales as primitives/weights/quantize.py does in NumPy."""

    source: str
    format: str  # 4 bits with a bfloat16 scale, or 8 bits with the channel's peak over 127 for a scale

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        job = QuantizeParameters(share.parameters)
        out, wei = share.operands(2)
        format = BLOCK_FORMATS[self.format]
        width = job.width.get()
        with share.pieces() as panel:
            first = panel * width
            with share.blocks(f.min(width, wei.size(-2) - first), 1) as (column, _):
                share.checkpoint()
                channel = _Channel(format, PartReader(f, isa, self.source, format.steps), width, column)
                row = wei.data + (first + column) * wei.stride(-2)
                peak = channel.quantize(row, wei.size(-1), out.data + panel * job.panel_bytes)
                (out.data + job.peaks + (first + column) * 4).store(peak)
        return f


@dataclass(frozen=True)
class _Channel:
    format: BlockFormat
    reader: PartReader
    width: Value
    column: Value

    def quantize(self, row: Value, ic: Value, panel: Value) -> Value:
        """Returns the bits of the peak."""
        f = row.f
        reader, format = self.reader, self.format
        size = ELEMENTS[reader.source].size
        lanes = reader.lanes
        peak = f.variable(f.value(0, "i32"))
        block = f.variable(panel)
        if format.bits == 8:
            peaks = f.variable(lanes.zero("int32"))
            with f.loop(ic, format.steps) as step:
                peaks.set(_larger(peaks.get(), magnitudes(reader.read(row + step * size, ic - step))))
            peak.set(lanes.largest(peaks.get()))
            channel_scale = peak.cast("bitcast", "float") / 127.0
        with f.loop(ic, format.steps) as step:
            values = reader.read(row + step * size, ic - step)
            if format.bits == 8:
                self._store_levels(block.get(), values, channel_scale, -127, 127)
            else:
                scale, block_peak = self._nibble_scale(values)
                peak.set(_larger(peak.get(), block_peak))
                (block + self.column * 2).store(scale)
                self._store_levels(block.get(), values, widen(scale, "bfloat16", "float32"), -8, 7)
            block.set(block + format.rows * self.width)
        return peak.get()

    def _nibble_scale(self, values: list[Value]) -> tuple[Value, Value]:
        """A block's bfloat16 scale, and the bits of its peak."""

        def extreme(sign: int) -> Value:
            """The bits of the largest size on one side of zero."""
            largest, *others = (x.cast("bitcast", "i32") ^ sign for x in values)
            for x in others:
                largest = _larger(largest, x)
            found = self.reader.lanes.largest(largest)
            return _larger(found, found.like(0))

        f = values[0].f
        above = extreme(0)
        below = extreme(SIGN)
        longer, shorter = _larger(above, below), f.call("i32", "@llvm.smin", above, below)
        sizes = longer.cast("bitcast", "float") * 0.125, shorter.cast("bitcast", "float") / 7.0
        size = f.where(sizes[0] > sizes[1], *sizes)
        return narrow(f.where(above > below, size * -1.0, size), "bfloat16"), longer

    def _store_levels(self, block: Value, values: list[Value], scale: Value, low: int, high: int) -> None:
        f = block.f
        format = self.format
        lanes = self.reader.lanes
        divisor = f.where(scale.eq(0.0), 1.0, scale)
        levels = f.stack(f"[{format.steps} x i8]")
        for (at, _), weights in zip(self.reader.vectors, values, strict=True):
            x = weights / divisor
            x = f.call(x.type, "@llvm.minnum", f.call(x.type, "@llvm.maxnum", x, x.like(low)), x.like(high))
            lanes.store(levels + at, lanes.round(x).cast("trunc", "i8") + format.centre)

        together = format.together
        to = block + format.fields["levels"].offset * self.width + self.column * together
        for byte in range(0, format.fields["levels"].size, QUAD):
            quad = (levels + byte).load("i32")
            if format.bits == 4:
                quad = quad | (levels + (byte + format.fields["levels"].size)).load("i32") << 4
            for within in range(0, QUAD, together):
                to.store((quad >> 8 * within).cast("trunc", f"i{8 * together}"))
                to = to + self.width * together


def _larger(a: Value, b: Value) -> Value:
    return a.f.call(a.type, "@llvm.smax", a, b)
