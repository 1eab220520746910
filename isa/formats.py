"""How weights are stored. A column is one output channel, and a step is one position along IC.

A plain format is an element type. The others hold a block of steps in a few stored rows.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, product

from brgemm.integers import ceil_div
from brgemm.isa.elements import ELEMENTS

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
LEVEL_BITS = {f"int{bits}": bits for bits in (2, 3, 4, 5, 6, 8)} | dict.fromkeys(FLOAT8, 8)
LONGEST_PART = 32  # steps
QUAD = 4  # bytes
# The levels for which a nibble stands, in GGUF's IQ4 types and in MXFP4. Those of MXFP4 are doubled.
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


@dataclass(frozen=True)
class Format:
    name: str
    stored: str  # the element type in memory
    steps: int = 1  # a block holds this many steps ...
    rows: int = 1  # ... in this many stored rows
    operations: float = 0  # decoding one step, in multiply-adds' worth
    in_words: str = ""  # the element type of the steps in each stored word, the first in its low bits

    @property
    def size(self) -> float:
        """Bytes a weight."""
        return ELEMENTS[self.stored].size * self.rows / self.steps

    def rows_for(self, ic: int) -> int:
        """The stored rows that hold that many steps."""
        return ceil_div(ic, self.steps) * self.rows


@dataclass(frozen=True)
class Field:
    """`count` elements in one column's block, from the byte at `offset` on."""

    type: str
    count: int
    offset: int
    stride: int  # bytes to the same field of the next part; 0 if the block has it once

    @property
    def size(self) -> int:
        return self.count * ELEMENTS[self.type].size


@dataclass(frozen=True)
class Plane:
    """Some `bits` of each stored level. Byte j holds steps j, j + size and so on, from its low bits up."""

    bits: range
    steps: int  # after which the next `size` bytes begin

    @property
    def size(self) -> int:
        return self.steps * len(self.bits) // 8


@dataclass(frozen=True, kw_only=True)
class BlockFormat(Format):
    """Quantised weights. A block is cut into parts, each of which has one scale and one offset:

        weight = (level - zero) * scale * part_scale, or else
        weight = (level + centre) * scale * part_scale + minimum * part_minimum

    A format has only some of those fields. A part's own are int8, or the two nibbles of `part_pair`. Levels
    are signed, and those of fewer than 8 bits are stored plus `centre`. With a `table`, a nibble is stored
    that picks the level. The field `levels` has a plane of the low 2, 4 or 8 bits, and `tops` one of any
    others. All lie in the order of their use.

    In a panel, each element of a field is followed by the same one of the next column. Bytes of levels go
    `together` at a time, to suit the back end's dot product.
    """

    levels: str  # a name in LEVEL_BITS
    part: int  # steps
    fields: dict[str, Field]
    planes: dict[str, Plane]  # by their fields' names
    table: tuple[int, ...] = ()
    together: int = 1

    @property
    def bits(self) -> int:
        return LEVEL_BITS[self.levels]

    @property
    def has_integers(self) -> bool:
        return self.levels not in FLOAT8

    @property
    def centre(self) -> int:
        return 2 ** (self.bits - 1) if self.bits < 8 else 0

    @property
    def zero_excess(self) -> int:
        """What has been added to the zero point. A fraction is kept as it comes with unsigned levels."""
        return 1 << self.bits - 1 if self.fields["zero"].type == "float32" else 0

    @property
    def parts(self) -> int:
        return self.steps // self.part

    @property
    def stored_bits(self) -> int:
        return sum(len(plane.bits) for plane in self.planes.values())

    @property
    def stored_table(self) -> list[int]:
        """The table's levels, as they would be stored without it."""
        return [level + self.centre for level in self.table]

    @property
    def has_any_scale(self) -> bool:
        """Whether scales span all of float32. The other formats' leave room to be multiplied by 2**20."""
        return self.table == E2M1

    def unit(self, name: str) -> int:
        """The bytes of a field that one column has side by side in a panel."""
        return self.together if name in self.planes else self.fields[name].size

    def laid(self, together: int) -> "BlockFormat":
        """The same blocks, in panels that keep that many bytes of a column together."""
        name = self.name.partition("/")[0]
        return replace(self, name=name if together == 1 else f"{name}/{together}", together=together)


def _blocks(
    name: str, levels: str, steps: int, part: int = LONGEST_PART, table: tuple[int, ...] = (), /, **types: str
) -> BlockFormat:
    """`types` has the type of each field that comes before the levels: the block's, then each part's."""
    part = min(part, steps)
    bits = 4 if table else LEVEL_BITS[levels]
    low_bits = 1 << bits.bit_length() - 1
    planes = {"levels": Plane(range(low_bits), part)}
    if bits > low_bits:  # a plane is whole quads, so two short parts may have to share one
        planes = {"tops": Plane(range(low_bits, bits), max(part, 8 * QUAD // (bits - low_bits))), **planes}
    repeated = [x for x in types if x.startswith("part_")] + [x for x in planes if planes[x].steps == part]
    counts = dict.fromkeys(types, 1)
    counts |= {x: plane.size * (1 if x in repeated else steps // plane.steps) for x, plane in planes.items()}
    types |= dict.fromkeys(planes, "uint8")
    sizes = {x: counts[x] * ELEMENTS[types[x]].size for x in sorted(types, key=lambda x: x in repeated)}
    stride = sum(sizes[x] for x in repeated)
    offsets = accumulate(sizes.values(), initial=0)
    fields = {x: Field(types[x], counts[x], next(offsets), stride if x in repeated else 0) for x in sizes}
    is_intricate = "tops" in planes or bool(table) or levels in FLOAT8
    operations = 3 + ("scale" in types) + ("zero" in types) + 2 * is_intricate
    rows = sum(sizes.values()) + (steps // part - 1) * stride
    return BlockFormat(
        name,
        "uint8",
        steps,
        rows,
        operations,
        levels=levels,
        part=part,
        fields=fields,
        planes=planes,
        table=table,
    )


def _grouped(levels: str, steps: int, scale: str, zero: str = "") -> BlockFormat:
    types = {field: type for field, type in (("scale", scale), ("zero", zero)) if type}
    return _blocks("-".join([levels, f"g{steps}", *types.values()]), levels, steps, LONGEST_PART, **types)


_TWO_TIERS = {"scale": "float16", "minimum": "float16", "part_scale": "int8", "part_minimum": "int8"}

# A scale and perhaps a zero point for each block. A longer group repeats them, and a narrower type is
# widened, so these are enough to keep any weights within 1.15 times their packed size.
# One with no scale leaves a whole channel's to the epilogue.
GROUPED = [
    *(_grouped("int4", 32, scale) for scale in ("float16", "bfloat16")),
    *(_grouped("int4", 16, scale, "int8") for scale in ("float16", "bfloat16")),
    *(
        _grouped("int4", steps, "float32", zero)
        for steps, zero in product((16, 32, 64, 128), ("int8", "float32"))
    ),
    _grouped("int8", 32, "float16"),
    *(
        _grouped("int8", steps, "float32", zero)
        for steps, zero in product((16, 32, 128), ("int8", "float32"))
    ),
    *(
        _grouped(levels, steps, scale)
        for levels in ("int8", *FLOAT8)
        for steps, scale in ((32, ""), (16, "float32"), (32, "float32"))
    ),
]
# For the rest of GGUF's types. Half of a K type's block is as much as fits L1 when it is decoded.
_OTHERS = [
    _blocks("q4_1", "int4", 32, scale="float16", minimum="float16"),
    _blocks("q5_0", "int5", 32, scale="float16"),
    _blocks("q5_1", "int5", 32, scale="float16", minimum="float16"),
    _blocks("q2_k", "int2", 128, 16, scale="float16", minimum="float16", part_pair="uint8"),
    _blocks("q3_k", "int3", 128, 16, scale="float16", part_scale="int8"),
    _blocks("q4_k", "int4", 128, 32, **_TWO_TIERS),
    _blocks("q5_k", "int5", 128, 32, **_TWO_TIERS),
    _blocks("q6_k", "int6", 128, 16, scale="float16", part_scale="int8"),
    _blocks("iq4_nl", "int8", 32, 32, IQ4, scale="float16"),
    _blocks("iq4_xs", "int8", 128, 32, IQ4, scale="float16", part_scale="int8"),
    _blocks("mxfp4", "int5", 32, 32, E2M1, scale="bfloat16"),
]
BLOCK_FORMATS = {
    format.laid(together).name: format.laid(together)
    for format, together in product([*GROUPED, *_OTHERS], (1, QUAD))
}
FORMATS: dict[str, Format] = {
    **{name: Format(name, name, operations=0 if name in ("float32", "int16") else 1) for name in ELEMENTS},
    # Two steps in each word, so that integer operations build the floats: converting is slow on RVV cores.
    "bfloat16x2": Format("bfloat16x2", "int32", steps=2, operations=1.5, in_words="bfloat16"),
    # For instructions that add up the products in a word.
    **{
        f"{name}x{steps}": Format(f"{name}x{steps}", "int32", steps=steps, in_words=name)
        for name, steps in (("int16", 2), ("int8", 4), ("uint8", 4))
    },
    # For a matrix unit. In a panel, the words of a column's block lie together.
    **{
        f"{name}x{steps}": Format(f"{name}x{steps}", "int32", steps, rows=steps // QUAD, in_words=name)
        for name, steps in product(("int8", "uint8"), (8, 16))
    },
    **BLOCK_FORMATS,
}
