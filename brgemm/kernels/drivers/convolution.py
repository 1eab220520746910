"""The driver of convolutions. A tile's rows are pixels, its columns output channels, and its batch the taps.

    for each piece: a block of one image's pixels, and some of one group's output channels
      for each outer block of input channels        the pixels that it needs are staged, and stay in L2
        for each strip of output channels           a checkpoint
          for each inner block of channels and taps its weights stay in L1
            micro-kernel, over the block's lines
          after the last block, the epilogue        with channels last, for several strips at once

The staged pixels have their padding, and each has a run of its channels side by side; further runs are in
further planes. So a tap is an offset, and a stride is the tile's `lda`. Each sum takes its terms in the order
of the inner blocks, which threads do not change.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.micro.strips import Matrix, Strip, StripTiles
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.stage import StageArguments, fill, stage_matrix
from brgemm.runtime.shares import Share

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """Those that change from call to call come first, since a shortcut is given only those."""

    out: T
    src: T
    add: T
    wei: T  # float32, int16 or bytes: for each group, for each strip, (taps, depth, the strip's columns)
    bias: T  # of the sums' type, in the weights' order. Never absent
    scale: T  # float32, for integer sums
    src_zero: T  # one int16


class Strides(Struct):
    """Of an operand, in bytes."""

    image: Word
    channel: Word
    line: Word
    pixel: Word

    def of(self, place: "Place", channel: Value) -> Value:
        image = place.image * self.image + channel * self.channel
        return image + place.lines.first * self.line + place.pixels.first * self.pixel


class Axis(Struct):
    """The height or the width. Along it, staging copies `windows` ranges of src's positions, side by side.

    There is one for all taps; or one for each, if they are far apart; or one for each phase of a stride.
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


class BlockParameters(Struct):
    """What both this driver and the depthwise one read. Each has more fields after these."""

    height: Axis
    width: Axis
    src: Strides
    out: Strides
    add: Strides
    groups: Word
    in_channels: Word  # of a group
    out_channels: Word
    channel_parts: Word  # pieces that the strips are cut into

    run: Word  # channels in a plane
    keeps_zero: Word  # staged bytes still have their zero point, and so the padding has it too
    size: Word  # bytes of a staged element, and of a weight
    pixel_bytes: Word  # as staged
    line_bytes: Word
    plane_bytes: Word
    sums: Word  # their offset in the thread's scratch
    done: Word  # the same, for the whole sums of several strips side by side
    ld_done: Word
    turned: Word  # the offset of a band of sums, with channels first
    ld_turned: Word
    turn_bytes: Word  # of the run that `turn` writes
    band: Word  # its pixels; or 0 if the output has channels last
    joined: Word  # a block's lines follow each other without a gap, in out and in add

    tiles: StripTiles
    stage: Word  # addresses
    turn: Word
    finish: Word
    add_size: Word
    settings: FinishSettings


class Parameters(BlockParameters):
    """Tables follow: each tap's offset in the staged pixels, its Hop in a whole strip, and in the last."""

    taps: Word  # products in the batch of a whole sum
    depth: Word  # steps in each. With few channels, a line of the kernel is one product
    outer_steps: Word
    inner_steps: Word
    inner_taps: Word
    together: Word  # steps in a stored row of the weights
    stored_columns: Word  # a strip of the weights has a multiple of so many
    a_run: Word  # from one run of a product's steps to the next
    in_place: Word  # src is read as it lies, and not staged
    sums_bytes: Word  # for each output channel, if they wait between outer blocks; else 0
    span: Word  # channels that the epilogue takes at once: one strip, or else several in `done`
    sweeps: (
        Word  # 1 if those are multiplied at once too. They must be whole, and a block one line and one pass
    )


J = TypeVar("J", bound=BlockParameters)


@dataclass(frozen=True)
class ConvolutionDriver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa, Parameters(share.parameters)).emit()
        return share.f


@dataclass(frozen=True)
class Span:
    first: Value
    count: Value

    @classmethod
    def part(cls, total: Value, index: Value, parts: Value) -> "Span":
        first = total * index / parts
        return cls(first, total * (index + 1) / parts - first)


@dataclass(frozen=True)
class Place:
    """Where a piece is in the output."""

    image: Value
    group: Value
    lines: Span
    pixels: Span


class _Window:
    """The positions that some outputs need along an axis. Those from `low` to `high` are not padding."""

    def __init__(self, axis: Axis, outputs: Span, index: Value) -> None:
        f = index.f
        origin = outputs.first * axis.stride + index * axis.dilation - axis.padding
        self.length = (outputs.count - 1) * axis.step + axis.reach + 1
        self.low, self.high = (
            f.min(f.ceil_div(f.max(edge - origin, 0), axis.skip), self.length) for edge in (0, axis.inputs)
        )
        self.count, self.padded = self.high - self.low, self.high - self.low < self.length
        self.source = origin + self.low * axis.skip  # the position in src that goes to `low`
        self.staged = index * axis.window


class BlockLoops(Generic[J]):
    """How a driver finds its block of pixels, stages it, and writes its sums out."""

    def __init__(self, share: Share, isa: Isa, job: J) -> None:
        self.f = share.f
        self.share = share
        self.job = job
        self.isa = isa
        self.lanes = isa.vector(self.f, isa.lmuls[-1])
        self.data = Operands(*(header.data.get() for header in share.operands(len(Operands._fields))))
        self.zero = self.f.variable(0)
        with self.f.when(self.data.src_zero.ne(0)):
            self.zero.set(self.data.src_zero.load("i16").cast("sext", "i64"))

    def locate(self, piece: Value, *, columns: Value, together: Value, repeats: Int) -> tuple[Place, Span]:
        """A piece's place, and its part of `columns`. Those are cut at multiples of `together`.

        An image has `repeats` sets of such columns, which the place counts as its group.
        """
        f, job = self.f, self.job
        rest = f.variable(piece)

        def next_digit(base: Int) -> Value:
            digit = rest % base
            rest.set(rest / base)
            return digit

        def next_part(total: Value, parts: Value) -> Span:
            return Span.part(total, next_digit(parts), parts)

        strips = next_part(f.ceil_div(columns, together), job.channel_parts)
        pixels, lines = (next_part(axis.outputs, axis.parts) for axis in (job.width, job.height))
        place = Place(group=next_digit(repeats), image=rest.get(), lines=lines, pixels=pixels)
        first = strips.first * together
        return place, Span(first, f.min(strips.count * together, columns - first))

    def stage(self, place: Place, channels: Span, planes: Value, *, apart: Int = 1) -> None:
        """Copy the block's pixels into `planes`, with their padding. The channels are so far `apart`."""
        f, job = self.f, self.job
        image = self.data.src + place.image * job.src.image + channels.first * job.src.channel
        with f.loop(job.height.windows) as i, f.loop(job.width.windows) as j:
            lines, pixels = _Window(job.height, place.lines, i), _Window(job.width, place.pixels, j)
            corner = planes + lines.staged * job.line_bytes + pixels.staged * job.pixel_bytes
            with f.when((lines.count > 0) & (pixels.count > 0)):
                StageArguments.call(
                    job.stage,
                    lines=lines.count,
                    rows=pixels.count,
                    columns=channels.count,
                    src=image + lines.source * job.src.line + pixels.source * job.src.pixel,
                    src_line=job.height.skip * job.src.line,
                    src_row=job.width.skip * job.src.pixel,
                    src_column=job.src.channel * apart,
                    dst=corner + lines.low * job.line_bytes + pixels.low * job.pixel_bytes,
                    dst_line=job.line_bytes,
                    dst_row=job.pixel_bytes,
                    dst_run=job.plane_bytes,
                    zero=self.zero,
                )
            with f.when(lines.padded | pixels.padded), f.loop(f.ceil_div(channels.count, job.run)) as plane:
                self._pad(corner + plane * job.plane_bytes, lines, pixels)

    def _pad(self, corner: Value, lines: _Window, pixels: _Window) -> None:
        """In halves of a float32, since a staged pixel may be an odd number of int16."""
        f, job = self.f, self.job
        halves = job.pixel_bytes >> 1
        zero = ((self.zero & 0xFF) * 0x0101 * job.keeps_zero).cast("trunc", "i16")
        with f.loop(lines.length) as line:
            inside, start = (line >= lines.low) & (line < lines.high), corner + line * job.line_bytes
            fill(self.lanes, start, f.where(inside, pixels.low, pixels.high) * halves, "int16", zero)
            after = start + pixels.high * job.pixel_bytes
            fill(self.lanes, after, (pixels.length - pixels.high) * halves, "int16", zero)

    def finish(self, place: Place, channels: Span, sums: Matrix) -> None:
        """Run the epilogue on the block's sums, whose rows are pixels."""
        f, job = self.f, self.job
        joined = job.joined.ne(0) & (place.pixels.count * sums.row).eq(sums.line)
        pixels = place.pixels.count * f.where(joined, place.lines.count, 1)
        out = self.data.out + job.out.of(place, channels.first)
        add = self.data.add + job.add.of(place, channels.first)
        scale = self.data.scale + f.where(self.data.scale.ne(0), channels.first * FLOAT, 0)

        def finish(part: Matrix, rows: Value, n: Value, *, line: Value, pixel: Value, last: bool) -> None:
            FinishArguments.call(
                job.finish,
                sums=part.start,
                ld_sums=part.row,
                out=out + line * job.out.line + pixel * job.out.pixel,
                ld_out=job.out.pixel if last else job.out.channel,
                rows=rows,
                n=n,
                scale=scale if last else 0,
                row_scale=0 if last else scale,
                ld_row_scale=FLOAT,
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
                turned = Matrix(self.share.scratch + job.turned, job.ld_turned, plane=job.turn_bytes)
                by_channel = Matrix(line_sums.start + pixel * sums.row, FLOAT)
                stage_matrix(job.turn, by_channel, sums.row, turned, rows=channels.count, columns=band)
                finish(turned, channels.count, band, line=line, pixel=pixel, last=False)


class _Loops(BlockLoops[Parameters]):
    def emit(self) -> None:
        f, job, share, width = self.f, self.job, self.share, self.job.tiles.width
        at_once = f.where(job.sweeps.ne(0), job.span, width)
        with share.pieces() as piece:
            place, channels = self.locate(piece, columns=job.out_channels, together=width, repeats=job.groups)
            first_channel = place.group * job.out_channels + channels.first
            with (
                share.blocks(job.depth, job.outer_steps) as (step, steps),
                share.blocks(channels.count, at_once) as (column, columns),
            ):
                share.checkpoint()
                inputs = Span(place.group * job.in_channels + step, f.min(steps, job.in_channels - step))
                with f.when((column | job.in_place).eq(0)):
                    self.stage(place, inputs, share.scratch)
                ld_sums = columns * FLOAT
                sums = Matrix(
                    share.scratch + job.sums + column * job.sums_bytes, ld_sums, place.pixels.count * ld_sums
                )
                waiting = column % job.span  # channels before this strip, that the epilogue has yet to take
                wide = Matrix(share.scratch + job.done, job.ld_done, place.pixels.count * job.ld_done)
                done = sums.unless(job.span > width, wide)
                self._multiply(
                    place,
                    Span(first_channel + column, columns),
                    Span(step, steps),
                    pixels=self._pixels(place, inputs),
                    sums=sums,
                    done=replace(done, start=done.start + waiting * FLOAT),
                )
                ends_span = (waiting + at_once).eq(job.span) | (column + columns).eq(channels.count)
                with f.when(ends_span & (step + steps).eq(job.depth)):
                    self.finish(place, Span(first_channel + column - waiting, waiting + columns), done)

    def _pixels(self, place: Place, inputs: Span) -> Matrix:
        """Where the first tap reads, for each output of the block."""
        job = self.job
        staged = Matrix(
            self.share.scratch, job.width.step * job.pixel_bytes, job.height.step * job.line_bytes, job.a_run
        )
        row, line = job.width.stride * job.src.pixel, job.height.stride * job.src.line
        image = self.data.src + place.image * job.src.image + inputs.first * job.src.channel
        own = Matrix(image + place.lines.first * line + place.pixels.first * row, row, line, job.a_run)
        return staged.unless(job.in_place.ne(0), own)

    def _multiply(
        self, place: Place, channels: Span, steps: Span, *, pixels: Matrix, sums: Matrix, done: Matrix
    ) -> None:
        """The sums wait in `sums` between inner blocks, and the last of all leaves them in `done`."""
        f, job = self.f, self.job
        columns, spare = f.min(channels.count, job.tiles.width), job.stored_columns - 1
        step_bytes = (columns + spare & (spare ^ -1)) * job.size
        # In a sweep, the strips take the place of the lines.
        sweeps, strip_sums = job.sweeps.ne(0), job.sweeps * columns * FLOAT
        strip_weights = job.sweeps * job.taps * job.depth * step_bytes
        pixels = replace(pixels, line=f.where(sweeps, 0, pixels.line))
        done = replace(done, line=f.where(sweeps, strip_sums, done.line))
        lines = f.variable(place.lines.count)
        with f.when(sweeps):
            lines.set(channels.count / columns)
        strip = Strip(job.tiles.of(columns), rows=place.pixels.count, columns=columns, lines=lines.get())
        first_stored = channels.first + place.group * (0 - job.out_channels & spare)
        weights = self.data.wei + first_stored * job.taps * job.depth * job.size
        bias = Matrix(self.data.bias + channels.first * FLOAT, 0, strip_sums)
        offsets = Words(job.address + Parameters.SIZE)
        hops = offsets[job.taps].address + f.where(channels.count < job.tiles.width, job.taps * Hop.SIZE, 0)
        with f.loop(steps.count, job.inner_steps) as inner_step:
            step, planes = steps.first + inner_step, pixels.start + inner_step / job.run * job.a_run
            k = f.min(job.inner_steps, steps.count - inner_step)
            next_strip = steps.first + job.taps * job.depth
            following = f.where(inner_step + k < steps.count, step + k, next_strip)
            with f.loop(job.taps, job.inner_taps) as tap:
                taps = f.min(job.inner_taps, job.taps - tap)
                strip.multiply(
                    a=replace(pixels, start=planes + offsets[tap]),
                    b=Matrix(
                        weights + (tap * job.depth + step) * step_bytes,
                        step_bytes * job.together,
                        strip_weights,
                    ),
                    ahead=(following - step) * step_bytes if self.isa.backend.prefetches else 0,
                    init=sums.unless((step | tap).eq(0), bias),
                    c=sums.unless((step + k).eq(job.depth) & (tap + taps).eq(job.taps), done),
                    k=k,
                    hop_count=taps - 1,
                    hops=hops + tap * Hop.SIZE,
                )
