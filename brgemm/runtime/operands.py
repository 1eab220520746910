"""A call's operands, as generated code sees them. The first is the output."""

from typing import Annotated, Any

import numpy as np

from brgemm.arrays import Array
from brgemm.isa.ir import Value
from brgemm.isa.records import Pointer, Struct, Word, Words

MOST_AXES = 6
MOST_OPERANDS = 12
ALIGNMENT = 8  # the most that any element needs


class ArrayHeader(Struct):
    """One operand. Axes are stored last first. Of an absent one, `data`, `kind` and `ndim` are 0."""

    data: Pointer
    kind: Word  # tells element types apart
    itemsize: Word
    ndim: Word
    sizes: Annotated[Words, MOST_AXES]
    strides: Annotated[Words, MOST_AXES]  # in bytes

    def size(self, axis: int) -> Value:
        """Along a negative axis. As in broadcasting, an axis that the array lacks has size 1."""
        return self.address.f.where(self.ndim >= -axis, self.sizes[-axis - 1], 1)

    def stride(self, axis: int) -> Value:
        """Along a negative axis. It is 0 where the size is 1, so that such an axis broadcasts."""
        return self.address.f.where(self.size(axis) > 1, self.strides[-axis - 1], 0)

    def copy(self, source: "ArrayHeader", data: Value) -> None:
        """Make this like another, but for its address."""
        self.address.store(source.address.load(f"<{self.SIZE} x i8>"))
        self.data.set(data)

    def extent(self) -> tuple[Value, Value, Value]:
        """The first byte that may be touched, the byte after the last, and whether any is misaligned."""
        f = self.address.f
        start = self.data.cast("ptrtoint", "i64")
        low = f.variable(start)
        high = f.variable(start + self.itemsize)
        address_bits = f.variable(start)
        with f.loop(self.ndim) as axis, f.when(self.sizes[axis] > 1):
            reach = (self.sizes[axis] - 1) * self.strides[axis]
            low.set(low + f.min(reach, 0))
            high.set(high + f.max(reach, 0))
            address_bits.set(address_bits | self.strides[axis])
        return low.get(), high.get(), (address_bits & self.itemsize - 1 & ALIGNMENT - 1).ne(0)


def kind_of(array: Array) -> int:
    """An unpickled array has a dtype object of its own, so a plain type is known by its letters."""
    return id(array.dtype) if array.dtype.kind == "V" else letters_of(array.dtype)


def letters_of(dtype: np.dtype[Any]) -> int:
    return int.from_bytes((dtype.kind + dtype.char + dtype.byteorder).encode(), "little")


ABSENT = bytes(ArrayHeader.SIZE)


def header(array: Array | None, address: int) -> bytes:
    """The packed header of an array whose first element is at `address`."""
    if array is None:
        return ABSENT
    unused = (0,) * (MOST_AXES - array.ndim)
    return ArrayHeader.pack(
        data=address,
        kind=kind_of(array),
        itemsize=array.itemsize,
        ndim=array.ndim,
        sizes=array.shape[::-1] + unused,
        strides=array.strides[::-1] + unused,
    )
