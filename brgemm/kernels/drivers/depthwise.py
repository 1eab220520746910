"""The driver of depthwise convolutions, and of any with a few channels in a group. Lanes run across groups.

for each piece: a block of one image's pixels, and some of the groups        a checkpoint
  for each input channel of a group      staged for all those groups, in planes of its own
  for each output channel of a group
    for each vector of groups            micro-kernel, over the block's lines
  the epilogue, on whole pixels
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Word
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.convolution import BlockLoops, BlockParameters, Place, Span
from brgemm.kernels.micro.strips import Matrix, Strip
from brgemm.kernels.moves.stage import FLOAT, StageArguments, fill
from brgemm.runtime.shares import Share


class Parameters(BlockParameters):
    """The micro-kernel's table of slides follows."""

    padded_groups: Word  # whole vectors, as in the weights and the bias
    filter_bytes: Word  # of one output channel's weights
    ldb: Word
    ld_sums: Word  # where one output channel of each group waits, if groups have several
    channel_bytes: Word  # of the planes for one input channel of every group


@dataclass(frozen=True)
class DepthwiseDriver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa, Parameters(share.parameters)).emit()
        return share.f


class _Loops(BlockLoops[Parameters]):
    def emit(self) -> None:
        f, job, share = self.f, self.job, self.share
        with share.pieces() as piece:
            share.checkpoint()
            place, groups = self.locate(piece, columns=job.groups, together=job.run, repeats=1)
            with f.loop(job.in_channels) as channel:
                planes = share.scratch + channel * job.channel_bytes
                # Lanes past the last group are multiplied too, and stale bits there might be slow subnormals.
                with f.when((groups.count % job.tiles.width).ne(0)):
                    last_plane = planes + groups.count / job.run * job.plane_bytes
                    fill(self.lanes, last_plane, job.plane_bytes / FLOAT)
                channels = Span(groups.first * job.in_channels + channel, groups.count)
                self.stage(place, channels, planes, apart=job.in_channels)

            done = Matrix(share.scratch + job.done, job.ld_done, place.pixels.count * job.ld_done)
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
            pixels = self.share.scratch + column / job.run * job.plane_bytes + column % job.run * job.size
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
