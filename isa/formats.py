"""How weights are stored, and how a kernel turns stored rows back into operands.

A plain format is an element type. A word format puts several steps along IC into each 32-bit word of a
column, so that integer operations build the floats: conversion instructions are slow on RVV cores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise

from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Value

Rows = Callable[[int], Value]  # loads the stored row with that index
EXPONENT = 0x7F800000


@dataclass(frozen=True)
class Step:
    """A step whose integer work is done. The rest is kept apart so that the two units can overlap."""

    bits: Value
    offset: float = 0
    scale: Value | None = None

    def finish(self) -> Value:
        x = self.bits.cast("bitcast", "float")
        x = x - self.offset if self.offset else x
        return x if self.scale is None else x * self.scale.cast("bitcast", "float")


@dataclass(frozen=True)
class Format:
    stored: str  # the element type in memory
    steps: int = 1  # a block holds this many steps along IC ...
    rows: int = 1  # ... in this many stored rows
    block: Callable[[Rows], Iterator[Step]] | None = None  # decodes one block of a word format
    temporaries: int = 0  # vectors that decoding keeps alive
    operations: float = 0  # decoding one step, in multiply-adds' worth

    @property
    def size(self) -> float:
        """Bytes a weight."""
        return ELEMENTS[self.stored].size * self.rows / self.steps

    def decode(self, row: Rows, count: int) -> Iterator[Value]:
        """`count` steps as float32, with loads and integer work running one step ahead."""
        assert self.block
        rows = count // self.steps * self.rows
        loaded = cache(row)

        def fetch(first: int, index: int) -> Value:
            word = loaded(first + index)
            loaded(min(first + index + 1, rows - 1))  # so that it has arrived when it is needed
            return word

        steps = (step for first in range(0, rows, self.rows) for step in self.block(partial(fetch, first)))
        for step, _ in pairwise(chain(steps, [None])):
            assert step
            yield step.finish()


def _half(word: Value, half: int) -> Value:
    return word & -0x10000 if half else word << 16


def _nibbles(word: Value, scale: Value) -> Iterator[Step]:
    """Each nibble of a word, low to high, less 8.

    With all exponent bits set, one AND both isolates a nibble and picks the exponent at which it counts
    in units. Subtracting the implied leading one and the offset is then exact.
    """
    for half in (0, 1):
        word = word >> 16 if half else word
        marked = word | EXPONENT
        for shift in range(0, 16, 4):
            mask = 15 << shift | (150 - shift) << 23
            yield Step(marked & mask, 2 ** (23 - shift) + 8, scale)


def _bfloat16_pairs(row: Rows) -> Iterator[Step]:
    word = row(0)
    return (Step(_half(word, half)) for half in (0, 1))


def _int4_groups(row: Rows) -> Iterator[Step]:
    """Row 0 holds the bfloat16 scales of two groups of 32, and four rows of nibbles follow for each."""
    for group in (0, 1):
        scale = _half(row(0), group)
        for index in range(4):
            yield from _nibbles(row(1 + 4 * group + index), scale)


FORMATS = {
    **{name: Format(name, operations=0 if name in ("float32", "int16") else 1) for name in ELEMENTS},
    "bfloat16x2": Format("int32", 2, 1, _bfloat16_pairs, 4, 1.5),
    "int4x64": Format("int32", 64, 9, _int4_groups, 7, 3.5),
}
