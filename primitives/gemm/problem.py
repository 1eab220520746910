"""A checked problem: everything about a call except its data."""

from dataclasses import dataclass

from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import LINE, Limits
from brgemm.kernels.activations import Activation


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def last_pitch(oc: int, panel: int, size: int) -> int:
    """Elements from row to row in the last panel. A narrow one is closed up, to skip no cache line."""
    return min(panel, round_up(oc % panel or panel, LINE // size))


@dataclass(frozen=True)
class Problem:
    mb: int
    ic: int
    oc: int
    batch: int = 1  # of matmul
    src: str = "float32"
    weights: str = "float32"  # as the capability table names them
    format: str = "float32"  # as they are stored
    out: str = "float32"
    src_stride: int = 0  # bytes
    wei_strides: tuple[int, int] = (0, 0)  # along OC and IC, of weights that are not in panels
    panel: int = 0  # columns a panel, or 0
    activation: Activation = None
    out_zero_point: int = 0
    operands: frozenset[str] = frozenset()  # which of the optional ones there are
    obstacle: str = ""  # why no kernel may run, if the types above do not say

    @property
    def depth(self) -> int:
        """IC, padded to whole blocks of the weights' format."""
        return round_up(self.ic, FORMATS[self.format].steps)

    @property
    def ic_contiguous(self) -> bool:
        return not self.panel and (self.ic == 1 or self.wei_strides[1] == ELEMENTS[self.format].size)

    @property
    def oc_contiguous(self) -> bool:
        return not self.panel and (self.oc == 1 or self.wei_strides[0] == ELEMENTS[self.format].size)

    def guards(self, limits: Limits) -> tuple[str, ...]:
        """The names of the guards that fire. Each keeps the problem away from `direct`."""
        fired = {
            "small_oc": self.oc < limits.small_oc,
            "small_ic": self.ic < limits.small_ic,
            "l1_conflict": self.mb < 4 and self.oc > 0 and self.oc % limits.conflict_oc == 0,
            "tlb_thrash": self.mb > 4 and self.oc >= limits.tlb_oc,
        }
        return tuple(name for name, fires in fired.items() if fires)

    def __str__(self) -> str:
        batch = f"{self.batch} x " * (self.batch != 1)
        return f"{batch}mb{self.mb}ic{self.ic}oc{self.oc} {self.src} x {self.weights} -> {self.out}"
