"""The driver of convolutions. A tile's rows are pixels, its columns output channels, and its batch the taps.

    for each piece: a block of one image's pixels, and some of one group's output channels
      for each outer block of input channels        the pixels that it needs are staged, and stay in L2
        for each strip of output channels           a checkpoint
          for each inner block of channels and taps its weights stay in L1
            micro-kernel, over the block's lines
          after the last block, the epilogue

The staged pixels have their padding, and each has a run of its channels side by side; further runs are in
further planes. So a tap is an offset, and a stride is the tile's `lda`. Each sum takes its terms in the order
of the inner blocks, which threads do not change.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.micro.strips import Matrix, Strip, StripTiles
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.stage import FLOAT, StageArguments, fill, stage_matrix
from brgemm.runtime.shares import Share

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """Those that change from call to call come first, since a shortcut is given only those."""

    out: T
    src: T
    add: T
    wei: T  # float32: for each group, for each strip, (taps, depth, the strip's columns)
    bias: T  # float32. Never absent


class Strides(Struct):
    """Of an operand, in bytes."""

    image: Word
    channel: Word
    line: Word
    pixel: Word

    def of(self, place: "_Place", channel: Value) -> Value:
        image = place.image * self.image + channel * self.channel
        return image + place.lines.first * self.line + place.pixels.first * self.pixel


class Axis(Struct):
    """The height or the width. Along it, staging copies `windows` ranges of src's positions, side by side.

    There is one for all taps; or, if the taps are far apart, one for each.
    """

    inputs: Word
    outputs: Word
    parts: Word  # blocks that the outputs are cut into
    stride: Word
    dilation: Word
    padding: Word  # before the first input
    windows: Word
    window: Word  # the room for each, in staged positions
    reach: Word  # of the taps past the first, in a window
    skip: Word  # src's positions from one staged position to the next ...
    step: Word  # ... and staged positions from one output to the next


class Parameters(Struct):
    """Tables follow: each tap's offset in the staged pixels, its Hop in a whole strip, and in the last."""

    height: Axis
    width: Axis
    src: Strides
    out: Strides
    add: Strides
    groups: Word
    in_channels: Word  # of a group
    out_channels: Word
    channel_parts: Word  # pieces that a group's strips are cut into

    taps: Word  # products in the batch of a whole sum
    depth: Word  # steps in each. With few channels, a line of the kernel is one product
    outer_steps: Word
    inner_steps: Word
    inner_taps: Word
    run: Word  # channels in a plane

    pixel_bytes: Word  # as staged
    line_bytes: Word
    plane_bytes: Word
    a_run: Word  # from one run of a product's steps to the next
    sums: Word  # their offset in the thread's scratch
    sums_bytes: Word  # for each output channel, if they wait between outer blocks; else 0
    turned: Word  # the offset of a band of sums, with channels first
    ld_turned: Word
    band: Word  # its pixels; or 0 if the output has channels last
    joined: Word  # a block's lines follow each other without a gap, in out and in add

    tiles: StripTiles
    stage: Word  # addresses
    turn: Word
    finish: Word
    add_size: Word
    settings: FinishSettings


@dataclass(frozen=True)
class ConvolutionDriver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa).emit()
        return share.f


@dataclass(frozen=True)
class _Span:
    first: Value
    count: Value

    @classmethod
    def part(cls, total: Value, index: Value, parts: Value) -> "_Span":
        first = total * index / parts
        return cls(first, total * (index + 1) / parts - first)


@dataclass(frozen=True)
class _Place:
    """Where a piece is in the output."""

    image: Value
    group: Value
    lines: _Span
    pixels: _Span


class _Window:
    """The positions that some outputs need along an axis. Those from `low` to `high` are not padding."""

    def __init__(self, axis: Axis, outputs: _Span, index: Value) -> None:
        f = index.f
        origin = outputs.first * axis.stride + index * axis.dilation - axis.padding
        self.length = (outputs.count - 1) * axis.step + axis.reach + 1
        self.low, self.high = (
            f.min(f.ceil_div(f.max(edge - origin, 0), axis.skip), self.length) for edge in (0, axis.inputs)
        )
        self.count, self.padded = self.high - self.low, self.high - self.low < self.length
        self.source = origin + self.low * axis.skip  # the position in src that goes to `low`
        self.staged = index * axis.window


class _Loops:
    def __init__(self, share: Share, isa: Isa) -> None:
        self.f, self.share, self.job = share.f, share, Parameters(share.parameters)
        self.lanes = isa.vector(self.f, min(2, isa.lmuls[-1]))
        self.data = Operands(*(header.data.get() for header in share.operands(len(Operands._fields))))

    def emit(self) -> None:
        f, job, share, width = self.f, self.job, self.share, self.job.tiles.width
        with share.pieces() as piece:
            rest = f.variable(piece)

            def next_digit(base: Value) -> Value:
                digit = rest % base
                rest.set(rest / base)
                return digit

            def next_part(total: Value, parts: Value) -> _Span:
                return _Span.part(total, next_digit(parts), parts)

            strips = next_part(f.ceil_div(job.out_channels, width), job.channel_parts)
            pixels, lines = (next_part(axis.outputs, axis.parts) for axis in (job.width, job.height))
            place = _Place(group=next_digit(job.groups), image=rest.get(), lines=lines, pixels=pixels)
            first_channel = strips.first * width
            channels = f.min(strips.count * width, job.out_channels - first_channel)
            with (
                share.blocks(job.depth, job.outer_steps) as (step, steps),
                share.blocks(channels, width) as (column, columns),
            ):
                share.checkpoint()
                with f.when(column.eq(0)):
                    self._stage(place, _Span(step, f.min(steps, job.in_channels)))
                strip = _Span(place.group * job.out_channels + first_channel + column, columns)
                ld_sums = columns * FLOAT
                sums = Matrix(
                    share.scratch + job.sums + column * job.sums_bytes, ld_sums, pixels.count * ld_sums
                )
                self._multiply(place, strip, _Span(step, steps), sums)
                with f.when((step + steps).eq(job.depth)):
                    self._finish(place, strip, sums)

    def _stage(self, place: _Place, channels: _Span) -> None:
        f, job = self.f, self.job
        channel = place.group * job.in_channels + channels.first
        image = self.data.src + place.image * job.src.image + channel * job.src.channel
        with f.loop(job.height.windows) as i, f.loop(job.width.windows) as j:
            lines, pixels = _Window(job.height, place.lines, i), _Window(job.width, place.pixels, j)
            corner = self.share.scratch + lines.staged * job.line_bytes + pixels.staged * job.pixel_bytes
            with f.when((lines.count > 0) & (pixels.count > 0)):
                StageArguments.call(
                    job.stage,
                    lines=lines.count,
                    rows=pixels.count,
                    columns=channels.count,
                    src=image + lines.source * job.src.line + pixels.source * job.src.pixel,
                    src_line=job.height.skip * job.src.line,
                    src_row=job.width.skip * job.src.pixel,
                    src_column=job.src.channel,
                    dst=corner + lines.low * job.line_bytes + pixels.low * job.pixel_bytes,
                    dst_line=job.line_bytes,
                    dst_row=job.pixel_bytes,
                    dst_run=job.plane_bytes,
                )
            with f.when(lines.padded | pixels.padded), f.loop(f.ceil_div(channels.count, job.run)) as plane:
                self._pad(corner + plane * job.plane_bytes, lines, pixels)

    def _pad(self, corner: Value, lines: _Window, pixels: _Window) -> None:
        f, job = self.f, self.job
        floats = job.pixel_bytes / FLOAT
        with f.loop(lines.length) as line:
            inside, start = (line >= lines.low) & (line < lines.high), corner + line * job.line_bytes
            fill(self.lanes, start, f.where(inside, pixels.low, pixels.high) * floats)
            fill(self.lanes, start + pixels.high * job.pixel_bytes, (pixels.length - pixels.high) * floats)

    def _multiply(self, place: _Place, channels: _Span, steps: _Span, sums: Matrix) -> None:
        f, job, ldb = self.f, self.job, channels.count * FLOAT
        strip = Strip(
            job.tiles.of(channels.count),
            rows=place.pixels.count,
            columns=channels.count,
            lines=place.lines.count,
        )
        weights = self.data.wei + channels.first * job.taps * job.depth * FLOAT
        bias = Matrix(self.data.bias + channels.first * FLOAT, 0)
        offsets = Words(job.address + Parameters.SIZE)
        hops = offsets[job.taps].address + f.where(channels.count < job.tiles.width, job.taps * Hop.SIZE, 0)
        with f.loop(steps.count, job.inner_steps) as inner_step:
            step, planes = steps.first + inner_step, self.share.scratch + inner_step / job.run * job.a_run
            with f.loop(job.taps, job.inner_taps) as tap:
                strip.multiply(
                    a=Matrix(
                        planes + offsets[tap],
                        job.width.step * job.pixel_bytes,
                        job.height.step * job.line_bytes,
                        job.a_run,
                    ),
                    b=Matrix(weights + (tap * job.depth + step) * ldb, ldb),
                    init=sums.unless((step | tap).eq(0), bias),
                    c=sums,
                    k=f.min(job.inner_steps, steps.count - inner_step),
                    hop_count=f.min(job.inner_taps, job.taps - tap) - 1,
                    hops=hops + tap * Hop.SIZE,
                )

    def _finish(self, place: _Place, channels: _Span, sums: Matrix) -> None:
        f, job, joined = self.f, self.job, self.job.joined.ne(0)
        pixels = place.pixels.count * f.where(joined, place.lines.count, 1)
        out, add = (
            self.data.out + job.out.of(place, channels.first),
            self.data.add + job.add.of(place, channels.first),
        )

        def finish(part: Matrix, rows: Value, n: Value, *, line: Value, pixel: Value, last: bool) -> None:
            FinishArguments.call(
                job.finish,
                sums=part.start,
                ld_sums=part.row,
                out=out + line * job.out.line + pixel * job.out.pixel,
                ld_out=job.out.pixel if last else job.out.channel,
                rows=rows,
                n=n,
                add=add + line * job.add.line + pixel * job.add.pixel,  # null has strides of 0
                ld_add=job.add.pixel if last else job.add.channel,
                add_size=job.add_size,
                settings=job.settings.address,
            )

        with f.loop(f.where(joined, 1, place.lines.count)) as line:
            line_sums = Matrix(sums.start + line * sums.line, sums.row)
            with f.when(job.band.eq(0)):
                finish(line_sums, pixels, channels.count, line=line, pixel=f.value(0), last=True)
            with f.when(job.band > 0), f.loop(pixels, job.band) as pixel:
                band = f.min(job.band, pixels - pixel)
                turned = Matrix(self.share.scratch + job.turned, job.ld_turned, plane=job.tiles.width * FLOAT)
                by_channel = Matrix(line_sums.start + pixel * sums.row, FLOAT)
                stage_matrix(job.turn, by_channel, sums.row, turned, rows=channels.count, columns=band)
                finish(turned, channels.count, band, line=line, pixel=pixel, last=False)
