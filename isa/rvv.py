"""The back end for RISC-V with RVV 1.0."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import ClassVar, Self

from brgemm.isa.backend import Backend, Relocation
from brgemm.isa.elements import ELEMENTS, widen_small_float
from brgemm.isa.ir import SIZE_OF, Function, Int, Value, element_of, retyped
from brgemm.isa.vector import ByteDot, Lanes

NEAREST_EVEN, DYNAMIC = 0, 7  # rounding modes
UNDISTURBED, AGNOSTIC = 2, 3  # tail policies
VLMAX = -1
REGISTER, PAIR = "<vscale x 8 x i8>", "<vscale x 16 x i8>"  # of registers
PCREL_HI20, PCREL_LO12_I = 23, 24  # relocations
MULTIPLY_ADD = {
    "float32": "vfmacc",
    "float16": "vfwmacc",
    "bfloat16": "vfwmaccbf16",
    "int16": "vwmacc",
    "int32": "vwmacc",
}


def _whole(name: str, returns: str, *arguments: "Int | str") -> Value:
    """An operation on all lanes. Its last argument is a value."""
    last = arguments[-1]
    assert isinstance(last, Value)
    accumulates = name.startswith(("vwmacc", "vnmsac"))
    operands = [*arguments, VLMAX, AGNOSTIC] if accumulates else [f"{returns} poison", *arguments, VLMAX]
    return last.f.call(returns, f"@llvm.riscv.{name}", *operands)


class RvvDot(ByteDot):
    """Multiply-adds from 8 bits into 16, which run at twice the rate of any into 32.

    With up to 4 bits the centred sum of 32 steps fits int16. So it may wrap on the way, and is never widened.
    """

    DEPTH = 1
    CHAINS = 4  # sums that take turns, so that none waits for its last multiply-add
    LEAST_BATCH = 5
    WAITING = (8, 6, 2, 1)  # loaded rows that there are registers for, by the number of sums

    def __init__(self, lanes: Lanes, bits: int, start: Value | None, alongside: int) -> None:
        super().__init__(lanes, bits, start, alongside)
        self._wraps = bits <= 4
        chains = max(1, (self.CHAINS if bits == 8 else self.CHAINS // 2) // alongside)
        self._chains: list[Value | None] = [None] * chains
        self._steps = 0  # since the chains were widened
        self._sums: Value | None = None
        if start is not None and self._wraps:
            self._chains[0] = start.f.value(start.cast("trunc", "i16"), lanes.type("int16"))
        elif start is not None:
            self._sums = start.f.value(start, lanes.type("int32"))

    @staticmethod
    def most_rows(bits: int, lmul: int) -> int:
        return 4 if bits <= 4 or lmul < 4 else 2

    @classmethod
    def rows_a_load(cls, lanes: Lanes, panel: int) -> int:
        # Two whole registers come in two thirds of the time of two loads, and need one address.
        return 2 if lanes.lmul == 4 and panel == lanes.width else 1

    @classmethod
    def load(cls, lanes: Lanes, address: Value, rows: int) -> list[Value]:
        if rows == 1:
            return [lanes.load(address, "uint8")]
        # As 16-bit elements they need no other setting of the vector unit.
        both = lanes.load(address, "int16").bits_as(PAIR)
        type = lanes.type("uint8")
        return [lanes.f.call(type, "@llvm.vector.extract", both, first) for first in (0, 8)]

    @classmethod
    def nibbles(cls, lanes: Lanes, rows: Iterator[Value], alongside: int) -> Iterator[Value]:
        """SpacemiT's cores multiply at twice the rate of a shift or a mask, but with a long latency.

        So rows are split one by one until enough have been loaded to make a batch, if there is room for one.
        """
        type = lanes.type("uint8")
        sixteen = lanes.constant("sixteen")
        room = cls.WAITING[alongside - 1]
        waiting = deque(islice(rows, 2))
        while waiting:
            if len(waiting) < cls.LEAST_BATCH:
                row = waiting.popleft()
                ready = [row >> 4, row & 15]
            else:
                highs = [_whole("vmulhu", type, row, sixteen) for row in waiting]
                ready = []
                for high in highs:
                    ready += high, _whole("vnmsac", type, waiting.popleft(), sixteen, high)
            for x in ready:
                yield x
                if len(waiting) < room:
                    waiting += islice(rows, 1)

    def add(self, src: Value, levels: Value) -> None:
        turn = self._steps % len(self._chains)
        type = self.lanes.type("int16")
        chain = self._chains[turn]
        self._chains[turn] = (
            _whole("vwmul", type, levels, src)
            if chain is None
            else _whole("vwmacc", type, chain, src, levels)
        )
        self._steps += 1

    def settle(self) -> None:
        if not self._wraps and self._steps == self.int16_terms * len(self._chains):
            self._widen()

    def _widen(self) -> None:
        type = self.lanes.type("int32")
        chains = [chain for chain in self._chains if chain is not None]
        if self._sums is None:
            first = chains.pop()
            second = chains.pop() if chains else first.f.value(0, "i16")
            self._sums = _whole("vwadd", type, first, second)
        for chain in chains:
            self._sums = _whole("vwadd.w", type, self._sums, chain)
        self._chains, self._steps = [None] * len(self._chains), 0

    def result(self) -> Value:
        if self._wraps:
            first, *others = (chain for chain in self._chains if chain is not None)
            self._sums = sum(others, first)
        else:
            self._widen()
        assert self._sums is not None
        return self._sums.cast("sitofp", "float")


class RvvLanes(Lanes):
    COLUMNS = 1
    DOT = RvvDot
    CONSTANTS: ClassVar = {"one": (1, "half"), "sixteen": (16, "i8")}
    CODED_ORIGIN, CODED_UNIT = 1.75, 2**-9

    @property
    def vl(self) -> Int:
        if self.length is not None:
            return self.length
        # VLMAX is what LLVM gives plain IR, so the two mix without a vsetvli between them.
        return self.width if self.f.any_vlen else VLMAX

    def _op(self, name: str, returns: str, *arguments: "Int | str") -> Value:
        return self.f.call(returns, f"@llvm.riscv.{name}", *arguments)

    def _new(self, name: str, returns: str, *arguments: Int) -> Value:
        """An operation on the active lanes, which keeps nothing of its destination."""
        return self._op(name, returns, f"{returns} poison", *arguments, self.vl)

    def type(self, element: str) -> str:
        return f"<vscale x {2 * self.lmul} x {ELEMENTS[element].ir}>"

    def load(self, address: Value, element: str) -> Value:
        return self._new("vle", self.type(element), address)

    def store(self, address: Value, x: Value) -> None:
        self._op("vse", "void", x, address, self.vl)

    def load_strided(self, address: Value, stride: Value, element: str) -> Value:
        return self._new("vlse", self.type(element), address, stride)

    def load_indexed(self, table: Value, indices: Value) -> Value:
        return self._new("vluxei", indices.type, table, indices)

    def store_strided(self, address: Value, stride: Value, x: Value) -> None:
        self.store_columns(address, stride, [x])

    def store_columns(self, address: Value, stride: Int, columns: list[Value]) -> None:
        self._op("vsse", "void", columns[0], address, stride, self.vl)

    # A widening float instruction on half a register is reported to trap on the A100. So it gets a whole one.
    @property
    def _wider(self) -> Self:
        return replace(self, lmul=2, length=self.width if self.length is None else self.length)

    def _doubled(self, x: Value) -> Value:
        if not x.type.startswith("<"):
            return x
        type = f"<vscale x 4 x {element_of(x.type)}>"
        return self.f.call(type, "@llvm.vector.insert", f"{type} poison", x, 0)

    def _halved(self, x: Value) -> Value:
        return self.f.call(f"<vscale x 2 x {element_of(x.type)}>", "@llvm.vector.extract", x, 0)

    def widen(self, x: Value, source: str, to: str) -> Value:
        if (source, to) == ("float16", "float32") and "zvfh" in self.extensions:
            if self.lmul == 1:
                return self._halved(self._wider.widen(self._doubled(x), source, to))
            # As exact as vfwcvt, and twice as fast on SpacemiT's cores.
            return self._new("vfwmul", self.type(to), x, self.constant("one"), DYNAMIC)
        return super().widen(x, source, to)

    def widen_finite_half(self, x: Value) -> Value:
        if not self.extensions & {"zvfh", "zvfhmin"}:
            return widen_small_float(x, exponent_bits=5)
        return super().widen_finite_half(x)

    def half_times_byte(self, half: Value, byte: Value) -> Value:
        if "zvfh" not in self.extensions or self.lmul == 1:
            return super().half_times_byte(half, byte)
        factors = half.cast("bitcast", "half"), byte.cast("sitofp", "half")
        return self._new("vfwmul", self.type("float32"), *factors, DYNAMIC)

    def load_levels(self, address: Value, element: str) -> Value:
        return self.load(address, element)

    def coding_stages(self) -> list[Callable[[Value], Value]]:
        # Two widenings, in a third of the time of extending and converting. Less 128, a level's high byte is
        # all ones, and the multiplication moves those into the exponent.
        f = self.f
        return [
            lambda x: _whole("vwadd", self.type("int16"), x, f.value(-128, "i8")),
            lambda x: _whole("vwmulu", self.type("int32"), x, f.value(2**14, "i16")).cast("bitcast", "float"),
        ]

    def fma(self, total: Value, a: Value, b: Value, operand: str, *, keep_tail: bool = False) -> Value:
        if self.lmul == 1 and ELEMENTS[operand].is_float and ELEMENTS[operand].size == 2:
            total, a, b = map(self._doubled, (total, a, b))
            return self._halved(self._wider.fma(total, a, b, operand, keep_tail=keep_tail))
        if ELEMENTS[operand].is_high_half:
            a, b = a.cast("bitcast", "bfloat"), b.cast("bitcast", "bfloat")
        rounding = [DYNAMIC] if total.is_float else []
        policy = UNDISTURBED if keep_tail else AGNOSTIC
        return self._op(MULTIPLY_ADD[operand], total.type, total, a, b, *rounding, self.vl, policy)

    def sum(self, x: Value) -> Value:
        element = element_of(x.type)
        zero = self.f.value(0, f"<vscale x {8 // SIZE_OF[element]} x {element}>")  # one register
        name, rounding = ("vfredusum", [DYNAMIC]) if x.is_float else ("vredsum", [])
        return self._new(name, zero.type, x, zero, *rounding).lane(0)

    def largest(self, x: Value) -> Value:
        least = self.f.value(-(2**31), replace(self, lmul=1).type("int32"))
        return self._new("vredmax", least.type, x, least).lane(0)

    def table(self, entries: Sequence[int]) -> Callable[[Value], Value]:
        def whole(x: Value | str) -> Value:  # part of a register might not reach all the entries
            return self.f.call(REGISTER, "@llvm.vector.insert", f"{REGISTER} poison", x, 0)

        table = whole(f"<16 x i8> <{', '.join(f'i8 {x}' for x in entries)}>")
        return lambda x: self.f.call(
            x.type, "@llvm.vector.extract", _whole("vrgather.vv", REGISTER, table, whole(x)), 0
        )

    def round(self, x: Value) -> Value:
        return self._new("vfcvt.x.f.v", retyped(x.type, "i32"), x, NEAREST_EVEN)

    def round_within(self, x: Value, low: Value, high: Value) -> Value:
        for name, bound in (("vfmax", low), ("vfmin", high)):
            x = self._new(name, x.type, x, bound)
        return self._new("vfncvt.x.f.w", retyped(x.type, "i16"), x, NEAREST_EVEN)


class Rvv(Backend):
    arch = "riscv64"
    extensions = frozenset(["v", "zfhmin", "zvfh", "zvfhmin", "zvfbfwma"])
    vector = RvvLanes
    registers = 32
    lmuls = (1, 2, 4)
    free_tails = True
    hand_scheduled = True  # LLVM's own schedule hoists loads until whole register groups spill
    emulated = True
    positive_nans = True
    first_slice = 2**25  # short even under QEMU
    idle_yields = 1000  # Python is slow on these cores. It is still well under a millisecond
    futex, sched_yield, sched_getaffinity = 98, 124, 123

    def running_vlen(self, f: Function, vlen: int) -> Value:
        element_bytes_log2, lmul_log2 = 0, 0
        return f.call("i64", "@llvm.riscv.vsetvlimax", element_bytes_log2, lmul_log2) * 8

    def tile_shape(self, vlen: int, *, in_order: bool) -> tuple[int, int]:
        # Wider than 64 columns, an L1 block is too shallow to repay loading and storing its sums.
        lmul = 4 if vlen <= 512 else 2
        # Renaming stands in for the second buffer of weights, so a short vector can be doubled instead.
        return lmul, 2 if vlen == 128 and not in_order else 1

    def llvm_options(self, vlen: int, extensions: frozenset[str]) -> dict[str, str]:
        names = [*sorted(extensions), "m", "a", "f", "d", "c", f"zvl{vlen}b", "zicbop"]
        features = [*(f"+{name}" for name in names), "-relax"]
        return {"cpu": "generic-rv64", "abiname": "lp64d", "features": ",".join(features)}

    def relocate(self, word: int, relocation: Relocation, distances: dict[int, int]) -> int:
        if relocation.kind == PCREL_HI20:
            return word | (distances[relocation.place] + 0x800) & ~0xFFF
        if relocation.kind == PCREL_LO12_I:
            return word | distances[relocation.goal] << 20  # its goal is the auipc that holds the high part
        return super().relocate(word, relocation, distances)
