"""SpacemiT's matrix unit. Its one instruction, `vmadot`, adds `a @ b.T` to a square block of int32 sums.

a and b are a register of bytes each, row after row, and the block takes two registers. LLVM does not know the
instruction. So it is given SiFive's `sf.vqmacc`, which has the same operands, and the code is re-encoded.
"""

import re
import struct
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import WORD
from brgemm.isa.rvv import AGNOSTIC, VLMAX

STAND_IN = "xsfvqmaccqoq"  # the extension that has sf.vqmacc
STAND_IN_MASK, STAND_IN_WORD = 0xF200707F, 0xF200205B
VMADOT, REGISTER_FIELDS = 0xE200002B, 0x01FF8F80
# For the types of a and b: the stand-in's suffix and vmadot's `signs`, in the order of the former's encoding.
SIGNS = {
    ("uint8", "uint8"): ("u", 0),
    ("int8", "int8"): ("", 3),
    ("uint8", "int8"): ("us", 1),
    ("int8", "uint8"): ("su", 2),
}
MOST_CPUS = 1024  # in an affinity mask
PANEL_BLOCKS = 4  # side by side. Three rows of them, and their factors, fill 31 registers
BYTE_REGISTER, SUM_REGISTER, BLOCK = "<vscale x 8 x i8>", "<vscale x 2 x i32>", "<vscale x 4 x i32>"


@dataclass(frozen=True)
class MatrixUnit:
    """A core's columns in the table of targets, and then what `runtime.matrix_unit.confirmed` has found."""

    side: int  # of a block of sums
    depth: int  # steps that one instruction takes
    cpu_limit: int = MOST_CPUS  # only CPUs with a lower number have it
    cpus: frozenset[int] = frozenset()  # on which it has passed the probe
    threads: int = 0  # how many of a call's threads can have it now
    slowdown: int = 8  # cycles in RVV over those on the unit, by the X60 model. A plan may know better

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return PANEL_BLOCKS * self.side

    def format(self, weights: str) -> str:
        """The one in which it reads weights of that type."""
        return f"{weights}x{self.depth}"


def encode(text: bytes) -> bytes:
    """Machine code, with `vmadot` in the place of each stand-in."""
    code, place = bytearray(text), 0
    signs = [field for _, field in SIGNS.values()]
    while place < len(code):
        if code[place] & 3 != 3:  # a compressed instruction
            place += 2
            continue
        (word,) = struct.unpack_from("<I", code, place)
        if word & STAND_IN_MASK == STAND_IN_WORD:
            struct.pack_into("<I", code, place, VMADOT | word & REGISTER_FIELDS | signs[word >> 26 & 3] << 12)
        place += 4
    return bytes(code)


def spelt(assembly: str) -> str:
    """The same for its text."""
    return re.sub(r"sf\.vqmacc(\w*)\.4x8x4", r"vmadot\1", assembly)


class Blocks:
    """Emits the work on a unit's operands. Only `multiply_add` needs more than RVV."""

    def __init__(self, f: Function, isa: Isa, depth: int) -> None:
        self.f = f
        self.isa = isa
        self.depth = depth
        self.register_bytes = isa.vlen // 8
        self.side = self.register_bytes // depth
        self._rows_a_register = self.side // 2

    def _op(self, name: str, returns: str, *arguments: "Int | str") -> Value:
        return self.f.call(returns, f"@llvm.{name}", *arguments)

    def factors(self, address: Value, count: int) -> list[Value]:
        """So many registers, which lie one after another from a multiple of 4 bytes.

        A group loads sooner than each alone. As wider elements, it needs no other vtype than `vmadot`'s.
        """
        found: list[Value] = []
        for group in (4, 2, 1):
            if count - len(found) >= group:
                x = (address + len(found) * self.register_bytes).load(f"<vscale x 8 x i{8 * group}>")
                x = x.bits_as(f"<vscale x {8 * group} x i8>")
                found += [self._op("vector.extract", BYTE_REGISTER, x, 8 * i) for i in range(group)]
        return found

    def multiply_add(self, block: Value, a: Value, b: Value, types: tuple[str, str]) -> Value:
        return self._op(f"riscv.sf.vqmacc{SIGNS[types][0]}.4x8x4", BLOCK, block, a, b, VLMAX, AGNOSTIC)

    def load_sums(self, rows: list[Value], columns: Value) -> Value:
        """A block, from the address of each of its rows. Only so many rows and columns are read."""
        lanes = self.isa.vector(self.f, 1, columns)
        loaded = [lanes.load(row, "int32") for row in rows]
        block = Value(self.f, BLOCK, "poison")
        for half, first in enumerate(range(0, len(rows), self._rows_a_register)):
            x, *others = loaded[first : first + self._rows_a_register]
            for i, row in enumerate(others, 1):
                x = self._op("riscv.vslideup", SUM_REGISTER, x, row, i * self.side, VLMAX, AGNOSTIC)
            block = self._op("vector.insert", BLOCK, block, x, 2 * half)
        return block

    def rows_of(self, block: Value, count: int) -> list[Value]:
        """The first rows of a block, each at the start of half a register, which is the quickest to store."""
        slid = [block]
        for i in range(1, min(count, self._rows_a_register)):
            slid.append(
                self._op("riscv.vslidedown", BLOCK, f"{BLOCK} poison", block, i * self.side, VLMAX, AGNOSTIC)
            )
        places = (divmod(row, self._rows_a_register) for row in range(count))
        return [self._op("vector.extract", "<vscale x 1 x i32>", slid[i], 2 * half) for half, i in places]

    def store_row(self, address: Value, row: Value, columns: Value) -> None:
        self._op("riscv.vse", "void", row, address, columns)

    def spread(self, src: Value, count: Value, dst: Value, stride: Int) -> None:
        """Copy `count` bytes in runs of `depth`, which go `stride` bytes apart. Zeros fill the last run."""
        f = self.f
        whole = self.isa.vector(f, 8)  # as many lanes as two registers have bytes
        type = whole.type("int8")
        words = "<vscale x 2 x i64>"
        to = f.variable(dst)
        move = f.value(stride) * (whole.width // self.depth)
        for first, lanes in whole.sweep(count):
            if lanes.length is None:
                x = lanes.load(src + first, "int8")
                runs: Int = f.value(whole.width // self.depth)
            else:
                x = self._op("riscv.vle", type, whole.zero("int8"), src + first, lanes.length)
                runs = lanes.length + (self.depth - 1) >> self.depth.bit_length() - 1
            x = x.bits_as(words)
            if self.depth == WORD:
                self._op("riscv.vsse", "void", x, to, stride, runs)
            else:  # two words a run
                word = self._op("stepvector", words)
                self._op("riscv.vsoxei", "void", x, to, (word >> 1) * stride + (word & 1) * WORD, 2 * runs)
            to.set(to + move)
