"""The back end for x86-64 with AVX-512: F, BW, DQ and VL, and VNNI where the CPU has it."""

from brgemm.isa.avx2 import Avx2, Avx2Dot, Avx2Lanes
from brgemm.isa.ir import Value

VNNI = "avx512vnni"


class Avx512Dot(Avx2Dot):
    BYTES, PAIRS, SUMS = "<64 x i8>", "<32 x i16>", "<16 x i32>"
    MULTIPLY_BYTES = "@llvm.x86.avx512.pmaddubs.w.512"
    ROWS_IN_TURN = True

    @staticmethod
    def centre(bits: int, extensions: frozenset[str]) -> int:
        """With VNNI no sum of two products can saturate, so bytes too are made unsigned."""
        return 2 ** (bits - 1) if VNNI in extensions else Avx2Dot.centre(bits, extensions)

    @staticmethod
    def most_rows(bits: int, lmul: int) -> int:
        return 8

    def settle(self) -> None:
        super().settle()
        self._sums = self.lanes.pinned(self._sums)

    def _with_signs(self, src: Value, levels: Value) -> Value:
        return src.f.where(levels < 0, 0 - src, src)

    def _add_products(self, unsigned: Value, signed: Value) -> None:
        if VNNI not in self.lanes.extensions:
            super()._add_products(unsigned, signed)
            assert self._pairs is not None
            self._pairs = self.lanes.pinned(self._pairs)
            return
        self._sums = self.lanes.dot_quads(self._sums, unsigned, signed)


class Avx512Lanes(Avx2Lanes):
    COLUMNS = 16
    DOT = Avx512Dot
    MULTIPLY_PAIRS = "@llvm.x86.avx512.pmaddw.d.512"
    SHUFFLE_BYTES = "@llvm.x86.avx512.pshuf.b.512"

    def store(self, address: Value, x: Value) -> None:
        if self.length is None:
            address.store(x)
        else:
            self.f.call("void", "@llvm.masked.store", x, address, self._mask)

    def _transposed(self, rows: list[Value]) -> list[Value]:
        """Each round zips the two halves of the list together, and log2(n) rounds make a transpose."""
        half = self.width // 2
        low = [lane for i in range(half) for lane in (i, self.width + i)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [
                self.shuffle(a, b, [lane + start for lane in low]) for a, b in pairs for start in (0, half)
            ]
        return rows

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        if VNNI not in self.extensions:
            return super().dot_pairs(total, a, b)
        a, b = (self.reinterpreted(x, "i16") for x in (a, b))
        return self.f.call(total.type, "@llvm.x86.avx512.vpdpwssd.512", total, a, b)

    def dot_quads(self, total: Value, unsigned: Value, signed: Value) -> Value:
        a, b = (self.reinterpreted(x, "i8") for x in (unsigned, signed))
        return self.f.call(total.type, "@llvm.x86.avx512.vpdpbusd.512", total, a, b)


class Avx512(Avx2):
    extensions = Avx2.extensions | {"avx512f", "avx512bw", "avx512dq", "avx512vl", VNNI}
    vector = Avx512Lanes
    registers = 32
    skips_lanes = True  # an unaligned register spans two lines, and loads from L2 at half the rate

    def tile_shape(self, vlen: int, *, in_order: bool) -> tuple[int, int]:
        # 6 x 4 sums make 10 loads for 24 multiply-adds, and their six rows of src fit x86's few pointers.
        return 1, 4

    def dots_quads(self, extensions: frozenset[str]) -> bool:
        return VNNI in extensions

    def llvm_options(self, vlen: int, extensions: frozenset[str]) -> dict[str, str]:
        # Or LLVM would split each vpdpwssd in two, to shorten a latency that the other sums already hide.
        return super().llvm_options(vlen, extensions | {"fast-dpwssd"})
