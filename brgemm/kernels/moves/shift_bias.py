"""Takes src's zero point off the bias, for weights whose bytes are multiplied as they are."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function
from brgemm.jit.routine import Routine
from brgemm.kernels.gemm_record import Operands
from brgemm.runtime.shares import Share


@dataclass(frozen=True)
class ShiftBias(Routine):
    """Prepares a job: puts `bias - (src's zero point + shift) * wei_sums` into the shared scratch.

    That may wrap round, and the products then wrap it back.
    """

    shift: int

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        headers = Operands(*share.operands(len(Operands._fields)))
        zero = f.variable(f.value(self.shift, "i32"))
        bias = headers.bias.data
        size = ELEMENTS["int32"].size
        with f.when(headers.src_zero.data.ne(0)):
            zero.set(zero + headers.src_zero.data.load("i16").cast("sext", "i32"))
        for column, lanes in isa.vector(f, 1).sweep(headers.wei_sums.sizes[0].get()):
            start = f.variable(lanes.zero("int32"))
            with f.when(bias.ne(0)):
                start.set(lanes.load(bias + size * column, "int32"))
            sums = lanes.load(headers.wei_sums.data + size * column, "int32")
            lanes.store(share.shared_scratch + size * column, start - sums * zero)
        return f
