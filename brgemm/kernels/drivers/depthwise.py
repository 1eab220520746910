"""The driver of depthwise convolutions, and of any with a few channels in a group. Lanes run across groups.

for each piece: a block of one image's pixels, and some of the groups        a checkpoint
  for each input channel of a group      staged for all those groups, as an image of its own
  for each output channel of a group
    for each vector of groups            micro-kernel, over the block's lines
  the epilogue, on whole pixels

Only the copies at both ends meet src and out, and they go in the order of memory. A sum may take the place
of its first tap's pixel, which no later tile reads. That halves the scratch, and the line is still in L1.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import WORD, Float, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.convolution import BlockLoops, BlockParameters, Place, Span
from brgemm.kernels.micro.depthwise import SMALL, WindowArguments
from brgemm.kernels.micro.strips import Matrix, Strip
from brgemm.kernels.moves.stage import StageArguments, fill
from brgemm.runtime.shares import Share


class Parameters(BlockParameters):
    """The micro-kernel's table of slides follows."""

    padded_groups: Word  # whole vectors, as in the weights and the bias
    filter_bytes: Word  # of one output channel's weights
    ldb: Word
    ld_sums: Word  # where one output channel of each group waits, if groups have several
    channel_bytes: Word  # of the staged image for one input channel of every group
    overwrites: Word  # the sums replace the staged pixels


@dataclass(frozen=True)
class DepthwiseDriver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa, Parameters(share.parameters)).emit()
        return share.f


class _Loops(BlockLoops[Parameters]):
    def emit(self) -> None:
        f, job, share = self.f, self.job, self.share
        # Lanes past the last group are multiplied too, and stale bits there might be slow subnormals.
        with f.when(job.groups < job.padded_groups):
            fill(self.lanes, share.scratch, job.in_channels * job.channel_bytes / FLOAT)
        with share.pieces() as piece:
            share.checkpoint()
            place, groups = self.locate(piece, columns=job.groups, together=job.tiles.width, repeats=1)
            with f.loop(job.in_channels) as channel:
                channels = Span(groups.first * job.in_channels + channel, groups.count)
                self.stage(
                    place, channels, share.scratch + channel * job.channel_bytes, apart=job.in_channels
                )

            done = Matrix(share.scratch + job.done, job.ld_done, place.pixels.count * job.ld_done)
            done = done.unless(job.overwrites.ne(0), Matrix(share.scratch, job.pixel_bytes, job.line_bytes))
            interleaves = job.out_channels > 1
            own = Matrix(share.scratch + job.sums, job.ld_sums, place.pixels.count * job.ld_sums)
            with f.loop(job.out_channels) as channel:
                self._multiply(place, groups, channel, done.unless(interleaves, own))
                with f.when(interleaves):
                    self._interleave(place, groups, channel, own, done)
            self.finish(place, Span(groups.first * job.out_channels, groups.count * job.out_channels), done)

    def _multiply(self, place: Place, groups: Span, channel: Value, sums: Matrix) -> None:
        f, job = self.f, self.job
        strip = Strip(job.tiles.whole, rows=place.pixels.count, columns=0, lines=place.lines.count)
        with f.loop(groups.count, job.tiles.width) as column:
            pixels = self.share.scratch + column * job.size
            filter = channel * job.padded_groups + groups.first + column
            strip.multiply(
                a=Matrix(pixels, job.width.step * job.pixel_bytes, job.height.step * job.line_bytes),
                b=Matrix(self.data.wei + filter * job.filter_bytes, job.ldb),
                init=Matrix(self.data.bias + filter * FLOAT, 0),
                c=Matrix(sums.start + column * FLOAT, sums.row, sums.line),
                k=1,
                hops=job.address + Parameters.SIZE,
            )

    def _interleave(self, place: Place, groups: Span, channel: Value, own: Matrix, done: Matrix) -> None:
        """Put one output channel of each group among the others."""
        StageArguments.call(
            self.job.turn,
            lines=place.lines.count * place.pixels.count,
            rows=groups.count,
            columns=1,
            src=own.start,
            src_line=own.row,
            src_row=FLOAT,
            src_column=0,
            dst=done.start + channel * FLOAT,
            dst_line=done.row,
            dst_row=self.job.out_channels * FLOAT,
            dst_run=0,
        )


class WindowParameters(BlockParameters):
    """Scratch starts with padding, as long as a block's line of src. `sums` has the tile's sources."""

    rewrites: Word  # the epilogue has work to do
    out_zero: Word  # these three are as for the tile
    low: Float
    high: Float


@dataclass(frozen=True)
class WindowDriver(Routine):
    """For a small window, with no copies. A block is a tile's lines, each a stream in src or in out."""

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f, job = share.f, WindowParameters(share.parameters)
        loops, height, width = BlockLoops(share, isa, job), job.height, job.width
        data, sources = loops.data, share.scratch + job.sums
        fill(loops.lanes, share.scratch, job.sums.get(), "int8", loops.zero.cast("trunc", "i8"))
        with share.pieces() as piece:
            share.checkpoint()
            place, groups = loops.locate(piece, columns=job.groups, together=job.tiles.width, repeats=1)
            image = data.src + place.image * job.src.image + groups.first * job.src.channel
            out = Matrix(data.out + job.out.of(place, groups.first), job.out.pixel, job.out.line)
            top = place.lines.first * height.stride - height.padding
            with f.loop(place.pixels.count, count := f.variable(0)) as pixel:
                left = (place.pixels.first + pixel) * width.stride - width.padding
                inside = f.where(left < 0, 0, (width.inputs - SMALL - left + width.stride) / width.stride)
                count.set(f.max(1, f.min(inside, place.pixels.count - pixel)))  # whose padding is the same
                with f.loop((place.lines.count - 1) * height.stride + SMALL) as line:
                    for column in range(SMALL):
                        y, x = top + line, left + column
                        padded = (y < 0) | (y >= height.inputs) | (x < 0) | (x >= width.inputs)
                        source = f.where(padded, share.scratch, image + y * job.src.line + x * job.src.pixel)
                        (sources + (line * SMALL + column) * WORD).store(source)
                WindowArguments.call(
                    job.tiles.whole.by_height[place.lines.count],
                    sources=sources,
                    src_pixel=width.stride * job.src.pixel,
                    pixels=count,
                    channels=groups.count,
                    wei=data.wei + groups.first * SMALL**2 * job.size,
                    bias=data.bias + groups.first * FLOAT,
                    out=out.start + pixel * out.row,
                    out_pixel=out.row,
                    out_line=out.line,
                    scale=data.scale + groups.first * FLOAT,
                    src_zero=loops.zero,
                    out_zero=job.out_zero,
                    low=job.low,
                    high=job.high,
                )
            with f.when(job.rewrites.ne(0)):
                loops.finish(place, groups, out)
        return f
