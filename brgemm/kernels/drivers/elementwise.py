"""Work on each element alone: arithmetic, activations and copies. Operands may have any strides."""

import operator
from dataclasses import dataclass, replace

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.walk import Block, Numbers, Walk
from brgemm.kernels.micro import activations

ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
TILE_ROWS, TILE_COLUMNS = 32, 64  # of a block whose operands lie across each other. It stays in L1


@dataclass(frozen=True)
class ElementDriver(Routine):
    """One of ARITHMETIC or an activation, in float32. Operands: out, and two inputs or one."""

    name: str
    types: tuple[str, ...]
    lmul: int

    def emit(self, isa: Isa) -> Function:
        walk = Walk(3 if self.name in ARITHMETIC else 2, self.types)
        numbers = Numbers(walk.own)
        function = ARITHMETIC.get(self.name) or activations.FUNCTIONS[self.name]
        parameters = () if self.name in ARITHMETIC else (numbers.first.get(), numbers.second.get())
        with walk.each_block(strided=True) as block, block.each_row() as (out, *inputs):
            for column, lanes in isa.vector(walk.f, self.lmul).sweep(block.columns):
                out.store(lanes, column, function(*(row.load(lanes, column) for row in inputs), *parameters))
        return walk.f


@dataclass(frozen=True)
class CopyDriver(Routine):
    """Moves elements unchanged. Operands: out and src."""

    type: str  # an integer type of their size
    lmul: int
    transposes: bool = False  # src is contiguous along the rows, and out along the columns

    def emit(self, isa: Isa) -> Function:
        walk = Walk(2, (self.type,))
        # Where a tail is free, narrow elements fill as many registers as wide ones would.
        packed = 4 // ELEMENTS[self.type].size if isa.backend.free_tails else 1
        with walk.each_block(strided=True) as block:
            moved = self._turned(walk, block, isa) if self.transposes else block
            with moved.each_row() as (out, src):
                for column, lanes in isa.vector(walk.f, self.lmul * packed).sweep(block.columns):
                    out.write(lanes, column, src.read(lanes, column, self.type), self.type)
        return walk.f

    def _turned(self, walk: Walk, block: Block, isa: Isa) -> Block:
        """The block, with src transposed into scratch. Out's own rows could evict each other from L1."""
        f = walk.f
        size = ELEMENTS[self.type].size
        out, src = block.operands
        assert src.step is not None
        pitch = walk.course.block_columns * size
        for row, lanes in isa.vector(f, isa.least_lmul(TILE_ROWS)).sweep(block.rows):
            with f.loop(block.columns, lanes.COLUMNS) as column:
                columns = [column, *(f.min(column + i, block.columns - 1) for i in range(1, lanes.COLUMNS))]
                vectors = [lanes.load(src.address + row * size + at * src.step, self.type) for at in columns]
                lanes.store_columns(walk.scratch + row * pitch + column * size, pitch, vectors)
        tile = replace(src, address=f.variable(walk.scratch), step=None, pitch=pitch)
        return replace(block, operands=[replace(out, step=None), tile])
