"""A checked problem: everything about a call except its data."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from brgemm.integers import round_up
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import Limits, Target
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.weights.layout import Layout

L = TypeVar("L", bound=Layout)
EXACT_ROWS = 4  # up to here, each number of rows has tiles of its own
FIRST_DOUBLING = 16


def row_class(mb: int, tile_rows: int) -> range:
    """The numbers of rows that share a plan with `mb`: 1 to 4 singly, up to a tile's, then doubling."""
    if mb <= EXACT_ROWS:
        return range(mb, mb + 1)
    if mb <= tile_rows:
        return range(EXACT_ROWS + 1, tile_rows + 1)
    if mb <= FIRST_DOUBLING:
        return range(max(EXACT_ROWS, tile_rows) + 1, FIRST_DOUBLING + 1)
    most = 1 << (mb - 1).bit_length()
    return range(most // 2 + 1, most + 1)


class Side(NamedTuple):
    """How `mul` or `add` lies, in bytes."""

    stride: int
    itemsize: int


ABSENT = Side(0, 0)


@dataclass(frozen=True)
class Problem:
    mb: int
    ic: int
    oc: int
    products: int = 1  # in a stack that `matmul` multiplies
    stacked: bool = False  # the output has axes for that stack
    src: str = "float32"
    weights: str = "float32"  # as the capability table names them
    out: str = "float32"
    layouts: tuple[Layout, ...] = ()  # the ways in which the weights can be read
    layer_impl: str | None = None  # for which a layer has arranged them
    src_stride: int = 0  # bytes, from row to row
    out_stride: int = 0
    mul: Side = ABSENT
    add: Side = ABSENT
    activation: Activation = None
    out_zero_point: int = 0
    operands: frozenset[str] = frozenset()  # the names of those that there are
    obstacle: str = ""  # why no kernel may run, if the types above do not say
    compute: str | None = None  # what src is rounded to

    @property
    def multiply_adds(self) -> int:
        return self.products * self.mb * self.ic * self.oc

    @property
    def format(self) -> str:
        return self.layouts[0].format

    @property
    def depth(self) -> int:
        """IC, padded to whole blocks of the weights' format."""
        return round_up(self.ic, FORMATS[self.format].steps)

    def row_class(self, target: Target) -> range:
        return row_class(self.mb, target.tuning.rows)

    def largest_of_class(self, target: Target) -> "Problem":
        """The problem that is planned for, and whose job runs this one."""
        return replace(self, mb=self.row_class(target)[-1])

    def layout(self, kind: type[L]) -> L | None:
        return next((layout for layout in self.layouts if isinstance(layout, kind)), None)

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
        stack = "" if self.products == 1 else f"{self.products} x "
        return f"{stack}mb{self.mb}ic{self.ic}oc{self.oc} {self.src} x {self.weights} -> {self.out}"
