"""The driver of 1 x 1 convolutions with channels first, which are `weights @ src` with vectors along pixels.

    for each piece: part of a line of pixels, in one group      the group's weights are staged as rows
      for each block of pixels                                  staged in panels
        for each chunk of the output channels                   a checkpoint
          micro-kernel, and then the epilogue

Unlike the general driver it transposes the weights, and not src and the result. Its sums have the same bits.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.convolution import Operands, Strides
from brgemm.kernels.micro.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.micro.strips import Matrix, Strip, StripTiles
from brgemm.kernels.moves.stage import stage_matrix
from brgemm.runtime.shares import Share


class Parameters(Struct):
    src: Strides
    out: Strides
    add: Strides
    groups: Word
    in_channels: Word  # of a group
    out_channels: Word
    lines: Word
    pixels: Word  # in a line
    piece_pixels: Word  # both are whole panels
    block_pixels: Word
    chunk_channels: Word
    in_place: Word  # the sums go straight to out

    weights: Word  # offsets in scratch
    bias: Word
    panels: Word
    sums: Word
    plane_bytes: Word  # of the staged weights
    ld_sums: Word

    tiles: StripTiles
    stage_weights: Word  # addresses
    stage_src: Word
    finish: Word  # 0 if the sums are the result
    add_size: Word
    settings: FinishSettings


@dataclass(frozen=True)
class PointwiseDriver(Routine):
    run: int  # input channels in a plane of the staged weights
    width: int  # of a whole tile, and of a strip of the packed weights

    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa, self.run, self.width).emit()
        return share.f


class _Loops:
    def __init__(self, share: Share, isa: Isa, run: int, width: int) -> None:
        self.f = share.f
        self.share = share
        self.job = Parameters(share.parameters)
        self.run = run
        self.width = width
        self.ldb = width * FLOAT
        self.lanes = isa.vector(self.f, isa.lmuls[-1])
        self.data = Operands(*(header.data.get() for header in share.operands(len(Operands._fields))))
        self.panels = Matrix(share.scratch + self.job.panels, self.ldb, plane=self.job.in_channels * self.ldb)

    def emit(self) -> None:
        f, job, share = self.f, self.job, self.share
        parts = f.ceil_div(job.pixels, job.piece_pixels)
        with share.pieces() as piece:
            first_pixel, line = piece % parts * job.piece_pixels, piece / parts % job.lines
            plane = piece / parts / job.lines
            image, group = plane / job.groups, plane % job.groups
            with (
                share.blocks(f.min(job.piece_pixels, job.pixels - first_pixel), job.block_pixels) as (
                    pixel,
                    pixels,
                ),
                share.blocks(job.out_channels, job.chunk_channels) as (channel, channels),
            ):
                share.checkpoint()

                def at(start: Value, strides: Strides, channel: Value) -> Matrix:
                    place = (
                        image * strides.image + line * strides.line + (first_pixel + pixel) * strides.pixel
                    )
                    return Matrix(start + place + channel * strides.channel, strides.channel)

                with f.when((pixel | channel).eq(0)):
                    self._stage_weights(group * job.out_channels)
                with f.when(channel.eq(0)):
                    src = at(self.data.src, job.src, group * job.in_channels)
                    stage_matrix(
                        job.stage_src, src, job.src.pixel, self.panels, rows=job.in_channels, columns=pixels
                    )
                out_channel = group * job.out_channels + channel
                out, add = at(self.data.out, job.out, out_channel), at(self.data.add, job.add, out_channel)
                sums = Matrix(share.scratch + job.sums, job.ld_sums).unless(job.in_place.ne(0), out)
                whole, rest = pixels / self.width, pixels % self.width
                with f.when(whole > 0):
                    self._multiply(
                        sums, channel, channels, first=0, panels=whole, columns=f.value(self.width)
                    )
                with f.when(rest > 0):
                    self._multiply(sums, channel, channels, first=whole, panels=1, columns=rest)
                with f.when(job.finish.ne(0)):
                    self._finish(sums, out, add, channels, pixels)

    def _finish(self, sums: Matrix, out: Matrix, add: Matrix, channels: Value, pixels: Value) -> None:
        FinishArguments.call(
            self.job.finish,
            sums=sums.start,
            ld_sums=sums.row,
            out=out.start,
            ld_out=out.row,
            rows=channels,
            n=pixels,
            add=add.start,  # null has strides of 0
            ld_add=add.row,
            add_size=self.job.add_size,
            settings=self.job.settings.address,
        )

    def _weights(self, channel: Value) -> Matrix:
        start = self.share.scratch + self.job.weights + channel * (self.run * FLOAT)
        return Matrix(start, self.run * FLOAT, plane=self.job.plane_bytes)

    def _bias(self, channel: Value) -> Matrix:
        return Matrix(self.share.scratch + self.job.bias + channel * self.ldb, self.ldb)

    def _stage_weights(self, first_channel: Value) -> None:
        """And the bias, each value of it repeated across a tile."""
        f, job = self.f, self.job
        with f.loop(job.out_channels, self.width) as channel:
            channels = f.min(self.width, job.out_channels - channel)
            strip = Matrix(self.data.wei + (first_channel + channel) * job.in_channels * FLOAT, FLOAT)
            stage_matrix(
                job.stage_weights,
                strip,
                channels * FLOAT,
                self._weights(channel),
                rows=channels,
                columns=job.in_channels,
            )
        with f.loop(job.out_channels) as channel:
            bias = (self.data.bias + (first_channel + channel) * FLOAT).load("float")
            for column, lanes in self.lanes.sweep(f.value(self.width)):
                lanes.store(self._bias(channel).start + column * FLOAT, f.value(bias, lanes.type("float32")))

    def _multiply(
        self, sums: Matrix, channel: Value, channels: Value, *, first: Int, panels: Int, columns: Value
    ) -> None:
        """For some panels of one width, from the `first`."""
        Strip(self.job.tiles.of(columns), rows=channels, columns=columns, lines=panels).multiply(
            a=self._weights(channel),
            b=Matrix(
                self.panels.start + self.f.value(first) * self.panels.plane, self.ldb, self.panels.plane
            ),
            init=self._bias(channel),
            c=Matrix(sums.start + first * self.ldb, sums.row, self.ldb),
            k=self.job.in_channels,
        )
