"""The back end for RISC-V with RVV 1.0."""

from dataclasses import replace
from typing import Self

from brgemm.isa.backend import Backend, Relocation
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Int, Value, element_of, retyped
from brgemm.isa.vector import Lanes

NEAREST_EVEN, DYNAMIC = 0, 7  # rounding modes
UNDISTURBED, AGNOSTIC = 2, 3  # tail policies
VLMAX = -1
PCREL_HI20, PCREL_LO12_I = 23, 24  # relocations
MULTIPLY_ADD = {"float32": "vfmacc", "float16": "vfwmacc", "bfloat16": "vfwmaccbf16", "int16": "vwmacc"}


class RvvLanes(Lanes):
    COLUMNS = 1

    @property
    def vl(self) -> Int:
        if self.length is not None:
            return self.length
        # VLMAX is what LLVM gives plain IR, so the two mix without a vsetvli between them.
        return self.width if self.f.any_vlen else VLMAX

    def _op(self, name: str, returns: str, *arguments: "Int | str") -> Value:
        return self.f.call(returns, f"@llvm.riscv.{name}", *arguments)

    def type(self, element: str) -> str:
        return f"<vscale x {2 * self.lmul} x {ELEMENTS[element].ir}>"

    def load(self, address: Value, element: str) -> Value:
        type = self.type(element)
        return self._op("vle", type, f"{type} poison", address, self.vl)

    def store(self, address: Value, x: Value) -> None:
        self._op("vse", "void", x, address, self.vl)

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
            type, one = self.type(to), self.f.value(1, "half")
            return self._op("vfwmul", type, f"{type} poison", x, one, DYNAMIC, self.vl)
        return super().widen(x, source, to)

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
        element = "float32" if x.is_float else "int32"
        zero = replace(self, lmul=1).zero(element)
        name, rounding = ("vfredusum", [DYNAMIC]) if x.is_float else ("vredsum", [])
        total = self._op(name, zero.type, f"{zero.type} poison", x, zero, *rounding, self.first(None).vl)
        return self.f.emit(ELEMENTS[element].ir, f"extractelement {total}, i64 0")

    def round(self, x: Value) -> Value:
        type = retyped(x.type, "i32")
        return self._op("vfcvt.x.f.v", type, f"{type} poison", x, NEAREST_EVEN, self.vl)


class Rvv(Backend):
    arch = "riscv64"
    extensions = frozenset(["v", "zfhmin", "zvfh", "zvfhmin", "zvfbfwma"])
    vector = RvvLanes
    registers = 32
    lmuls = (1, 2, 4)
    free_tails = True
    hand_scheduled = True  # LLVM's own schedule hoists loads until whole register groups spill
    emulated = True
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
