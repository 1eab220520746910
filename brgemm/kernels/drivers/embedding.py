"""The driver of `lookup`: for each index, one channel's weights as float32.

A channel is spread over its panel, so it is first gathered into scratch. Blocks are gathered into the columns
of a small panel, so that the products' own decoder serves, and one driver reads every block format.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, FLOAT
from brgemm.isa.formats import FORMATS, Format
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.moves.packing import ZERO_POINT, PackWeightsArguments
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share


class EmbeddingParameters(Struct):
    """A `Place` follows for each byte of a block. Strides are in bytes."""

    channels: Word
    least_index: Word
    sign_bit: Word  # of an index that is signed and narrower than a word, or else 0
    ic: Word
    units: Word  # stored elements or blocks, in a channel
    width: Word  # channels in a panel
    panel_bytes: Word
    column_bytes: Word
    pitch: Word  # from unit to unit
    last_pitch: Word  # in the last panel
    decode: Word  # the address of a PackWeights
    decode_width: Word
    block_steps: Word
    block_bytes: Word
    decoded: Word  # offsets in scratch, which starts with the gathered channel
    staged: Word


class Place(Struct):
    """Where a byte of a block is: its offset for the first column, and its move to the next."""

    stored: Word
    stored_move: Word
    staged: Word
    staged_move: Word


def _count(indices: ArrayHeader) -> Value:
    f = indices.address.f
    count = f.variable(1)
    with f.loop(indices.ndim) as axis:
        count.set(count * indices.sizes[axis])
    return count.get()


def _address(array: ArrayHeader, position: Value, skipped: int = 0) -> Value:
    """Of the element at that position in C order, if the `skipped` last axes are left out."""
    f = position.f
    address = f.variable(array.data)
    rest = f.variable(position)
    with f.loop(array.ndim, counter=f.variable(skipped)) as axis:
        address.set(address + rest % array.sizes[axis] * array.strides[axis])
        rest.set(rest / array.sizes[axis])
    return address.get()


def _index(indices: ArrayHeader, position: Value, job: EmbeddingParameters) -> Value:
    f = position.f
    address = _address(indices, position)
    bits = f.variable(0)
    with f.loop(indices.itemsize) as byte:
        bits.set(bits | (address + byte).load("i8").cast("zext", "i64") << byte * 8)
    return (bits ^ job.sign_bit) - job.sign_bit


def _move(dst: Value, dst_stride: Int, src: Value, src_stride: Int, count: Int, type: str) -> None:
    """Copy `count` scalars of an IR type."""
    f = dst.f
    to, source = f.variable(dst), f.variable(src)
    with f.loop(count):
        to.store(source.load(type))
        to.set(to + dst_stride)
        source.set(source + src_stride)


@dataclass(frozen=True)
class CheckIndices(Routine):
    """Prepares a job: refuses it if an index is out of range."""

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        job = EmbeddingParameters(share.parameters)
        _, indices = share.operands(2)
        with f.loop(_count(indices)) as position:
            index = _index(indices, position, job)
            with f.when((index < job.least_index) | (index >= job.channels)):
                share.refuse()
        return f


@dataclass(frozen=True)
class Embed(Routine):
    """Operands: out, indices, the weights, and any scale and zero point of each channel."""

    format: str | None  # a plain one, or None for any block format

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        job = EmbeddingParameters(share.parameters)
        out, indices, wei, scales, zeros = share.operands(5)
        with share.equal_part(_count(indices), 1) as (position, _):
            index = _index(indices, position, job)
            # Clamped, since another thread may have written to the indices after their check.
            channel = f.min(f.max(f.where(index < 0, index + job.channels, index), 0), job.channels - 1)
            panel, column = channel / job.width, channel % job.width
            start = wei.data + panel * job.panel_bytes
            pitch = f.where((panel + 1) * job.width < job.channels, job.pitch, job.last_pitch)
            if self.format:
                format = FORMATS[self.format]
                element = format.in_words or format.stored
                row = _gathered(share, job, start + column * job.column_bytes, pitch, format)
            else:
                element = "float32"
                row = _decoded(share, job, start, column)

            scale, zero = (f.variable(f.value(x, "float")) for x in (1, 0))
            with f.when(scales.data.ne(0)):
                scale.set((scales.data + channel * FLOAT).load("float"))
            with f.when(zeros.data.ne(0)):
                zero.set(
                    (zeros.data + channel * ELEMENTS[ZERO_POINT].size).load("i16").cast("sitofp", "float")
                )
            result = _address(out, position, skipped=1)
            for step, lanes in isa.vector(f, isa.lmuls[-1]).sweep(job.ic.get()):
                x = lanes.widen(lanes.load(row + step * ELEMENTS[element].size, element), element, "float32")
                lanes.store(result + step * FLOAT, (x - zero) * scale)
        return f


def _gathered(share: Share, job: EmbeddingParameters, first: Value, pitch: Value, format: Format) -> Value:
    """The address of a channel's elements, side by side."""
    f = share.f
    size = ELEMENTS[format.stored].size
    unit = format.rows * size
    with f.when(pitch.ne(size)):
        for offset in range(0, unit, size):
            _move(share.scratch + offset, unit, first + offset, pitch, job.units.get(), f"i{8 * size}")
    return f.where(pitch.ne(size), share.scratch, first)


def _decoded(share: Share, job: EmbeddingParameters, panel: Value, column: Value) -> Value:
    """The address of the weights that a channel's blocks stand for."""
    f = share.f
    width = job.decode_width.get()
    steps = job.block_steps.get()
    pitch = job.pitch.get()
    staged, decoded = share.scratch + job.staged, share.scratch + job.decoded
    with f.loop(job.units, width) as first:
        blocks = f.min(width, job.units - first)
        with f.loop(job.block_bytes) as byte:
            place = Place.at(job.address + EmbeddingParameters.SIZE, byte)
            stored = panel + (first * pitch + place.stored + column * place.stored_move)
            _move(staged + place.staged, place.staged_move.get(), stored, pitch, blocks, "i8")
        PackWeightsArguments.call(job.decode, src=staged, stride=width, dst=decoded, k=steps, n=width, zero=0)
        with f.loop(blocks) as block:
            dst = share.scratch + (first + block) * steps * FLOAT
            _move(dst, FLOAT, decoded + block * FLOAT, width * FLOAT, steps, "i32")
    return share.scratch
