"""What the operations that run strips of tiles share: convolution, attention and public kernels."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError, choice, invalid
from brgemm.integers import ceil_div, round_up
from brgemm.isa.backend import Isa
from brgemm.isa.capabilities import FLOATS, TABLE, Way, way_for
from brgemm.isa.targets import LINE, MAX_ROWS, MOST_PLANNED_L2, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.nest import TileShape, edge
from brgemm.kernels.micro.product import product_for
from brgemm.kernels.micro.strips import StripTiles, Tiles
from brgemm.kernels.micro.tile import Tile
from brgemm.kernels.moves.stage import FLOAT
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import checks
from brgemm.primitives.gemm.dispatch import tolerate
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Arrays

T = TypeVar("T")
SCRATCH_ALIGNMENT = 128
L2_SHARE = 0.6  # for a thread's scratch. The operands pass through the rest
INNER_SLACK = 4 / 3  # an inner block may be this much too large, rather than leave a small one over


@dataclass(frozen=True)
class Explanation:
    """How a convolution or attention would run. Printing it shows the tile and the blocks too.

    Attributes:
        problem: The sizes and types, in words.
        impl: "jit" or "numpy".
        target: The target's name.
        threads: How many would work.
        scratch: The bytes that each of them would use.
        reason: Why NumPy would do the work. Empty if it would not.
    """

    problem: str
    impl: str
    target: str
    threads: int = 1
    scratch: int = 0
    reason: str = ""
    details: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        lines = {"problem": self.problem, "impl": self.impl, "target": self.target, **self.details}
        if self.reason:
            lines["reason"] = self.reason
        else:
            lines |= {"threads": str(self.threads), "scratch": f"{self.scratch:,} bytes a thread"}
        return "\n".join(f"{name:9}{text}" for name, text in lines.items())


def check_options(*, target: object, threads: object, impl: object, activation: object = None) -> Options:
    forced = None if impl is None else choice("impl", impl, ("jit", "numpy"))
    return Options.check(target=target, threads=threads, impl=forced, activation=activation)


def read_floats(name: str, value: Any, list_type: np.dtype[Any] | None = None) -> Array:
    """A float array. A list takes `list_type`, or else float32."""
    array = arrays.read(name, value, list_type or np.dtype(np.float32))
    if (type := arrays.type_name(array.dtype)) not in (*FLOATS, "float64"):
        raise invalid(f"the type of {name}", type, f"must be {', '.join(FLOATS)} or float64")
    return array


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = checks.check_out(out, shape)
    if (type := arrays.type_name(array.dtype)) != arrays.type_name(dtype):
        raise invalid("the type of out", type, f"must be {arrays.type_name(dtype)}")
    return array


def kernels_can_write(out: Array) -> bool:
    """Whether it is aligned and native, and no two of its elements share memory."""
    reach = out.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return out.dtype.isnative and out.flags.aligned


def shortcut_operands(given: Iterable[Any], checked: Arrays) -> list[Array | None] | None:
    """The operands as a repeated call would present them; or None if checking copied one of the ndarrays."""
    operands: list[Array | None] = []
    for raw, view in zip(given, checked, strict=True):
        if type(raw) is np.ndarray and not np.may_share_memory(raw, view):
            return None
        operands.append(raw if type(raw) is np.ndarray else view)
    return operands


def with_kernels(options: Options, types: Collection[str], make: Callable[[Way], T]) -> T | Fallback:
    """What `make` gives, if the target can stage all the `types` and has the code; else why it has not."""
    if options.impl == "numpy":
        return Fallback("numpy was chosen by impl=", requested=True)
    neediest = next((type for type in ("float64", "float16") if type in types), "float32")
    try:
        return make(way_for(options.target, neediest, neediest))
    except UnsupportedError as error:
        return Fallback(tolerate(error, options, neediest, neediest), options.numpy_requested)


def whole_tile(target: Target, operand: str = "float32") -> TileShape:
    """The tallest tile of one panel, as layers use it."""
    tuning, product = target.tuning, product_for(operand, operand, operand)
    rows = min(tuning.rows, product.most_rows(target.isa, tuning.vectors, tuning.lmul))
    return TileShape(rows, tuning.vectors, tuning.lmul, tuning.vectors, tuning.unroll, product)


def _tail_tile(isa: Isa, whole: TileShape, columns: int) -> TileShape:
    """For the last few columns. Where ragged ends are free, its spare registers hold more rows."""
    tail = edge(whole, isa, columns)
    if not isa.backend.free_tails:
        return tail
    return replace(tail, rows=max(tail.rows, min(MAX_ROWS, isa.tile_rows(tail.vectors, tail.lmul))))


@dataclass(frozen=True)
class TileChoice:
    """The micro-kernels of a job, by height."""

    width: int
    whole: dict[int, Tile]
    tail: dict[int, Tile]

    @classmethod
    def of(
        cls,
        isa: Isa,
        whole: TileShape,
        columns: Collection[int],
        heights: Callable[[int], Iterable[int]],
        *,
        plane: int = 0,
    ) -> "TileChoice":
        """For matrices with these numbers of columns. `heights` lists those in use, given the tallest.

        `plane` is as for a `Tile`. A tail must then be exactly one plane wide.
        """

        def by_height(shape: TileShape) -> dict[int, Tile]:
            cut = plane if shape.vectors * shape.lmul * isa.lanes > plane else 0
            return {height: Tile(replace(shape, rows=height), plane=cut) for height in heights(shape.rows)}

        width = whole.vectors * whole.lmul * isa.lanes
        rest = max(count % width for count in columns)
        return cls(
            width=width,
            whole=by_height(whole) if max(columns) >= width else {},
            tail=by_height(_tail_tile(isa, whole, rest)) if rest else {},
        )

    @property
    def routines(self) -> list[Routine]:
        return [*self.whole.values(), *self.tail.values()]

    def pack(self, address: Callable[[Routine], int]) -> bytes:
        def tiles(kernels: dict[int, Tile]) -> bytes:
            by_height = [
                address(kernels[height]) if height in kernels else 0 for height in range(MAX_ROWS + 1)
            ]
            return Tiles.pack(by_height=by_height, tallest=max(kernels, default=0))

        return StripTiles.pack(width=self.width, whole=tiles(self.whole), tail=tiles(self.tail))

    def __str__(self) -> str:
        kernels = self.whole or self.tail
        shape = kernels[max(kernels)].shape
        return f"up to {shape.rows} x {self.width}, LMUL {shape.lmul}"


def every_tile(
    isa: Isa, whole: TileShape, columns: Iterable[int] | None = None, *, plane: int = 0
) -> set[Routine]:
    """All that a `TileChoice` can hold, for these numbers of columns or else for any."""
    width = whole.vectors * whole.lmul * isa.lanes
    counts = columns or [*range(1, width, isa.lanes), *range(isa.lanes, width + 1, isa.lanes)]
    choices = (
        TileChoice.of(isa, whole, [count], lambda most: range(1, most + 1), plane=plane) for count in counts
    )
    return {routine for choice in choices for routine in choice.routines}


def size_class(size: int, per_octave: int) -> range:
    """The sizes that share a plan with this one. `per_octave` is a power of two."""
    step = max(1, 2 ** (size - 1).bit_length() // (2 * per_octave))
    top = round_up(size, step)
    return range(top - step + 1, top + 1)


def float_types(target: Target) -> list[str]:
    """Those that the target can stage."""
    return [type for type in FLOATS if TABLE[type, type].on(target).way]


def l2_room(target: Target, threads: int) -> float:
    """The bytes of scratch that each of so many threads can keep in L2."""
    return min(target.caches.l2_for(threads), MOST_PLANNED_L2) * L2_SHARE


def inner_steps(target: Target) -> int:
    """Of a panel that stays in L1."""
    return max(target.tuning.unroll, target.tuning.inner_bytes // (target.panel * FLOAT))


def lay_out(**sizes: int) -> tuple[dict[str, int], int]:
    """The offset of each part of a thread's scratch, and their size in all."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += round_up(size, SCRATCH_ALIGNMENT)
    return offsets, end


def odd_lines(size: int) -> int:
    """A pitch for rows of `size` bytes that spreads them over all of a cache's sets."""
    return (ceil_div(size, LINE) | 1) * LINE
