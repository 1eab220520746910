"""How weights are stored. A column is one output channel, and a step is one position along IC.

A plain format is an element type. The others hold a block of steps in a few stored rows.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, product

from brgemm.integers import ceil_div
from brgemm.isa.elements import ELEMENTS

LEVEL_BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "float8_e4m3fn": 8, "float8_e5m2": 8}
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
LONGEST_PART = 32  # steps
QUAD = 4  # bytes


@dataclass(frozen=True)
class Format:
    name: str
    stored: str  # the element type in memory
    steps: int = 1  # a block holds this many steps ...
    rows: int = 1  # ... in this many stored rows
    operations: float = 0  # decoding one step, in multiply-adds' worth
    in_words: str = ""  # the element type of which each stored word holds `steps`, the first in its low bits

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


@dataclass(frozen=True, kw_only=True)
class BlockFormat(Format):
    """Quantised weights. A block is cut into parts, each of which has one scale and one offset:

        weight = (level - zero) * scale * part_scale, or else
        weight = (level + centre) * scale * part_scale + minimum * part_minimum

    A format has only some of those fields, and a part's own are int8. Levels are signed. Those of fewer than
    8 bits are stored plus `centre`, in planes: any bits above the nibble, then the nibbles. Byte j of a
    plane of n bytes holds steps j, j + n and so on, from its low bits up. All lie in the order of their use.

    In a panel, each element of a field is followed by the same one of the next column. Bytes of levels go
    `together` at a time, to suit the back end's dot product.
    """

    levels: str  # a name in LEVEL_BITS
    part: int  # steps
    fields: dict[str, Field]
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
    def part_bytes(self) -> int:
        """Of levels."""
        return self.part * self.bits // 8

    @property
    def planes(self) -> list[range]:
        """The bits of a level that each plane holds."""
        return [range(self.bits)] if self.bits in (4, 8) else [range(4, self.bits), range(4)]

    def laid(self, together: int) -> "BlockFormat":
        """The same blocks, in panels that keep that many bytes of a column together."""
        name = self.name.partition("/")[0]
        return replace(self, name=name if together == 1 else f"{name}/{together}", together=together)


def _blocks(name: str, levels: str, steps: int, part: int = LONGEST_PART, **types: str) -> BlockFormat:
    """`types` has the type of each field that comes before the levels: the block's, then each part's."""
    part, bits = min(part, steps), LEVEL_BITS[levels]
    counts = {**dict.fromkeys(types, 1), "levels": part * bits // 8}
    types["levels"] = "uint8"
    sizes = {field: count * ELEMENTS[types[field]].size for field, count in counts.items()}
    repeated = [field for field in types if field.startswith(("part_", "levels"))]
    stride, offsets = sum(sizes[field] for field in repeated), accumulate(sizes.values(), initial=0)
    fields = {
        field: Field(type, counts[field], next(offsets), stride if field in repeated else 0)
        for field, type in types.items()
    }
    operations = 3 + ("scale" in types) + ("zero" in types) + 2 * (bits in (5, 6) or levels in FLOAT8)
    rows = sum(sizes.values()) + (steps // part - 1) * stride
    return BlockFormat(name, "uint8", steps, rows, operations, levels=levels, part=part, fields=fields)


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
    _blocks("q4_k", "int4", 128, 32, **_TWO_TIERS),
    _blocks("q5_k", "int5", 128, 32, **_TWO_TIERS),
    _blocks("q6_k", "int6", 128, 16, scale="float16", part_scale="int8"),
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
    **BLOCK_FORMATS,
}
