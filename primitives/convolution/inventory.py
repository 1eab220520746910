"""Every routine that a convolution can need."""

from brgemm.isa.capabilities import BYTES
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.convolution import ConvolutionDriver
from brgemm.kernels.drivers.depthwise import DepthwiseDriver, WindowDriver
from brgemm.kernels.drivers.pointwise import PointwiseDriver
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.depthwise import MOST_ROWS, DepthwiseTile, WindowTile
from brgemm.kernels.micro.epilogue import Finish
from brgemm.kernels.moves.stage import Stage, StageBytes
from brgemm.primitives.common.checks import float_types
from brgemm.primitives.common.strips import every_tile
from brgemm.primitives.convolution.plan import PACE, dense_tile
from brgemm.primitives.convolution.window import MOST_LINES


def routines(target: Target) -> set[Routine]:
    floats = float_types(target)
    tuning = target.tuning
    found = {
        ConvolutionDriver(),
        DepthwiseDriver(),
        WindowDriver(),
        PointwiseDriver(tuning.unroll, target.panel),
    }
    for (type, stride), most in MOST_LINES.items():
        found |= {WindowTile(lines, stride, type) for lines in range(1, most + 1)}
    for operand in ("float32", "int16"):
        found |= every_tile(target.isa, dense_tile(target, operand))
        found |= {DepthwiseTile(rows, operand) for rows in range(1, MOST_ROWS + 1)}
    if tuning.prefetch:
        found |= every_tile(target.isa, dense_tile(target, "float32"), [target.panel], prefetch=PACE)
    for type in (*floats, *BYTES):
        found |= {Stage(type, run) for run in (tuning.unroll, target.panel)}
    if target.matrix_unit:  # the products list its tiles
        found.add(StageBytes(target.matrix_unit.depth))
    for sums, outputs in (("float32", floats), ("int32", ("float32", *BYTES))):
        found |= {Finish(sums, out, name, tuning.lmul) for out in outputs for name in activations.FUNCTIONS}
    return {*found, Finish("int32", "int32", "", tuning.lmul)}
