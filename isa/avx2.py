"""The back end for x86-64 with AVX2, FMA and F16C."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from brgemm.isa.backend import Backend, Relocation
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import SIZE_OF, Int, Value, element_of
from brgemm.isa.vector import ByteDot, Lanes

PC32 = 2  # a relocation


def _indices(indices: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {i}' for i in indices)}>"


class Avx2Dot(ByteDot):
    """pmaddubsw adds two products of an unsigned byte and a signed one. Here they can never saturate."""

    DEPTH = 4
    ROWS_IN_TURN = False
    BYTES, PAIRS, SUMS = "<32 x i8>", "<16 x i16>", "<8 x i32>"
    MULTIPLY_BYTES = "@llvm.x86.avx2.pmadd.ub.sw"

    def __init__(self, lanes: Lanes, bits: int, start: Value | None, alongside: int) -> None:
        super().__init__(lanes, bits, start, alongside)
        self._pairs: Value | None = None
        self._sums = lanes.f.value(0 if start is None else start, self.SUMS)
        self._terms = 0

    @staticmethod
    def most_rows(bits: int, lmul: int) -> int:
        return 6  # a sum that waits on the stack costs only a load and a store for each part

    @classmethod
    def load(cls, lanes: Lanes, address: Value, rows: int) -> list[Value]:
        return [address.load(cls.BYTES)]

    def add(self, src: Value, levels: Value) -> None:
        f = src.f
        src = self.lanes.reinterpreted(f.value(src, self.SUMS), "i8")
        if self.bits == 8 and self.start is not None:  # adds the centre
            levels = levels ^ -128
        elif self.bits == 8:  # the level's sign moves to src, which is never -128
            src = self._with_signs(src, levels)
            levels = f.call(self.BYTES, "@llvm.abs", levels, "i1 false")
        self._add_products(levels, src)

    def _with_signs(self, src: Value, levels: Value) -> Value:
        return src.f.call(self.BYTES, "@llvm.x86.avx2.psign.b", src, levels)

    def _add_products(self, unsigned: Value, signed: Value) -> None:
        f = signed.f
        pairs = f.call(self.PAIRS, self.MULTIPLY_BYTES, unsigned, signed)
        self._pairs = pairs if self._pairs is None else self._pairs + pairs
        self._terms += 2

    def settle(self) -> None:
        if self._terms + 2 > self.int16_terms:
            self._widen()

    def _widen(self) -> None:
        if (pairs := self._pairs) is not None:
            self._sums = self.lanes.dot_pairs(self._sums, pairs, pairs.like(1))
            self._pairs, self._terms = None, 0

    def result(self) -> Value:
        self._widen()
        return self._sums.cast("sitofp", "float")


class Avx2Lanes(Lanes):
    COLUMNS = 8
    DOT: ClassVar[type[ByteDot]] = Avx2Dot
    MULTIPLY_PAIRS = "@llvm.x86.avx2.pmadd.wd"
    SHUFFLE_BYTES = "@llvm.x86.avx2.pshuf.b"

    @property
    def _mask(self) -> Value:
        assert self.length is not None
        lane = Value(self.f, self.type("int32"), _indices(range(self.width)))
        mask = lane < self.f.value(self.length).cast("trunc", "i32")
        return mask if self.skipped is None else mask & (lane >= self.skipped.cast("trunc", "i32"))

    def shuffle(self, a: Value, b: Value, indices: Sequence[int]) -> Value:
        type = f"<{len(indices)} x {element_of(a.type)}>"
        picks = f"<{len(indices)} x i32> {_indices(indices)}"
        return self.f.emit(type, f"shufflevector {a}, {b}, {picks}")

    def type(self, element: str) -> str:
        return f"<{self.width} x {ELEMENTS[element].ir}>"

    def reinterpreted(self, x: Value, element: str) -> Value:
        type = f"<{self.width * 4 // SIZE_OF[element]} x {element}>"
        return x if x.type == type else x.bits_as(type)

    def pinned(self, x: Value) -> Value:
        return self.f.emit(x.type, f'call {x.type} asm sideeffect "", "=v,0"({x})')

    def join(self, rows: list[Value], source: str, to: str) -> Value:
        count = self.width
        while len(rows) > 1:  # zipping the list's halves together, again and again, interleaves them all
            half = len(rows) // 2
            picks = [lane for i in range(count) for lane in (i, count + i)]
            rows = [self.shuffle(a, b, picks) for a, b in zip(rows[:half], rows[half:], strict=True)]
            count *= 2
        return self.reinterpreted(self.widen(rows[0], source, to), "i32")

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        a, b = (self.reinterpreted(x, "i16") for x in (a, b))
        return total + self.f.call(total.type, self.MULTIPLY_PAIRS, a, b)

    def load(self, address: Value, element: str) -> Value:
        if self.length is None:
            return address.load(self.type(element))
        return self.f.call(self.type(element), "@llvm.masked.load", address, self._mask, self.zero(element))

    def store(self, address: Value, x: Value) -> None:
        if self.length is None:
            address.store(x)
            return
        # A masked store is microcoded on AMD's cores, and far slower than up to three plain ones.
        size = SIZE_OF[element_of(x.type)]
        spill = self.f.stack(x.type)
        done = self.f.variable(0)
        spill.store(x)
        for count in (8, 4, 2, 1):
            with self.f.when((self.f.value(self.length) & count).ne(0)):
                (address + done).store((spill + done).load(f"<{count * size} x i8>"))
                done.set(done + count * size)

    def _gathered(self, addresses: Iterable[Value], element: str) -> Value:
        x = self.zero(element)
        for lane, at in enumerate(addresses):
            x = self.f.emit(x.type, f"insertelement {x}, {at.load(ELEMENTS[element].ir)}, i64 {lane}")
        return x

    def load_strided(self, address: Value, stride: Value, element: str) -> Value:
        return self._gathered(self._addresses(address, stride), element)

    def load_indexed(self, table: Value, indices: Value) -> Value:
        places = (indices.lane(lane) for lane in range(self.width))
        return self._gathered((table + place.cast("zext", "i64") for place in places), "uint8")

    def store_strided(self, address: Value, stride: Value, x: Value) -> None:
        for lane, at in reversed(list(enumerate(self._addresses(address, stride)))):
            at.store(x.lane(lane))

    def _addresses(self, address: Value, stride: Value) -> list[Value]:
        """Of each lane. One that is not active has the last active one's."""
        lanes = range(self.width)
        return [
            address + stride * (i if self.length is None else self.f.min(i, self.length - 1)) for i in lanes
        ]

    def store_columns(self, address: Value, stride: Int, columns: list[Value]) -> None:
        for lane, row in enumerate(self._transposed(columns)):
            if self.length is None:
                (address + lane * stride).store(row)
            else:
                with self.f.when(self.f.value(self.length) > lane):
                    (address + lane * stride).store(row)

    def _transposed(self, rows: list[Value]) -> list[Value]:
        def interleave(rows: list[Value], step: int, low: list[int], high: list[int]) -> list[Value]:
            pairs = [(rows[i], rows[i + step]) for i in range(8) if not i & step]
            return [self.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]

        rows = interleave(rows, 1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
        rows = interleave(rows, 2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])
        rows = interleave(rows, 4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
        return [rows[lane % 4 * 2 + lane // 4] for lane in range(8)]

    def fma(self, total: Value, a: Value, b: Value, operand: str, *, keep_tail: bool = False) -> Value:
        # Masked loads fill inactive lanes with zeros, which keeps the tail as it is.
        if ELEMENTS[operand].is_float:
            # The constrained form cannot sink past a barrier, where it would make a full tile spill.
            modes = 'metadata !"round.dynamic"', 'metadata !"fpexcept.strict"'
            return self.f.call(
                total.type, "@llvm.experimental.constrained.fma", total.like(a), b, total, *modes
            )
        if operand == "int32":
            return total + b.like(a).cast("sext", "i64") * b.cast("sext", "i64")
        # With the high half of each lane of b zero, a product of pairs is a widening multiply.
        a = a.cast("zext", "i32") if a.type.startswith("<") else self.f.value(a, f"<{2 * self.width} x i16>")
        return self.dot_pairs(total, a, b.cast("zext", "i32"))

    def sum(self, x: Value) -> Value:
        half = self.width
        while half := half // 2:
            x = x + self.shuffle(x, x, [lane ^ half for lane in range(self.width)])
        return x.lane(0)

    def largest(self, x: Value) -> Value:
        return self.f.call("i32", "@llvm.vector.reduce.smax", x)

    def table(self, entries: Sequence[int]) -> Callable[[Value], Value]:
        type = f"<{4 * self.width} x i8>"
        table = f"{type} <{', '.join(f'i8 {x}' for x in [*entries] * (self.width // 4))}>"  # in each 128 bits

        def look_up(x: Value) -> Value:
            found = self.f.call(type, self.SHUFFLE_BYTES, table, self.reinterpreted(x, "i8"))
            if x.type == type:
                return found
            return self.reinterpreted(found, "i32").cast("trunc", "i8").cast("sext", "i32")

        return look_up

    def round(self, x: Value) -> Value:
        return self.f.call(x.type, "@llvm.roundeven", x).cast("fptosi", "i32")


class Avx2(Backend):
    arch = "x86_64"
    extensions = frozenset(["avx2", "fma", "f16c"])
    vector: ClassVar[type[Lanes]] = Avx2Lanes
    broadcast_registers = 1
    memory_operands = True
    prefetches = True
    dots_pairs = True
    first_slice = 2**29
    futex, sched_yield, sched_getaffinity = 202, 24, 204

    def llvm_options(self, vlen: int, extensions: frozenset[str]) -> dict[str, str]:
        return {"cpu": "x86-64", "features": ",".join(f"+{name}" for name in sorted(extensions))}

    def relocate(self, word: int, relocation: Relocation, distances: dict[int, int]) -> int:
        if relocation.kind == PC32:
            return distances[relocation.place]
        return super().relocate(word, relocation, distances)
