"""Element types, and exact or correctly rounded conversions between them in IR."""

import math
from dataclasses import dataclass

from brgemm.isa.ir import Value


@dataclass(frozen=True)
class Element:
    ir: str
    size: int
    c: str
    limits: tuple[int, int] | None = None  # of an integer type


ELEMENTS = {
    "float32": Element("float", 4, "float"),
    "float16": Element("half", 2, "uint16_t"),
    "bfloat16": Element("i16", 2, "uint16_t"),  # kept as bits, so that it needs no extension
    "int8": Element("i8", 1, "int8_t", (-128, 127)),
    "uint8": Element("i8", 1, "uint8_t", (0, 255)),
    "int16": Element("i16", 2, "int16_t", (-(2**15), 2**15 - 1)),
    "int32": Element("i32", 4, "int32_t", (-(2**31), 2**31 - 1)),
}


def accumulator(element: str) -> str:
    return "int32" if ELEMENTS[element].limits else "float32"


def longest_exact_sum(*factors: tuple[str, list[int]]) -> int:
    """How many products of these types, less their zero points, always fit int32."""
    sizes = (
        max(abs(end - zero) for end in ELEMENTS[type].limits or () for zero in zeros)
        for type, zeros in factors
    )
    return (2**31 - 1) // math.prod(sizes)


def widen(x: Value, source: str, to: str) -> Value:
    """Convert a scalar or a vector to a type that holds every value of its own."""
    if source == to:
        return x
    if source == "bfloat16":
        return (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    if ELEMENTS[source].limits and to == "float32":
        return x.cast("sitofp", "float")
    return x.cast({"float16": "fpext", "uint8": "zext"}.get(source, "sext"), ELEMENTS[to].ir)


def narrow(x: Value, to: str) -> Value:
    """Round float32 to a float type, half to even."""
    if to != "bfloat16":
        return x.cast("fptrunc", ELEMENTS[to].ir)
    bits = x.cast("bitcast", "i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.f.where(x.eq(x), rounded, 0x7FC0).cast("trunc", "i16")
