"""Element types, and exact or correctly rounded conversions between them in IR."""

import math
from dataclasses import dataclass

from brgemm.isa.ir import SIZE_OF, Value, element_of

FLOAT = 4  # bytes in a float32
QUIET_NAN = 0x7FC0  # in bfloat16
INFINITY = 0x7F800000  # in float32


@dataclass(frozen=True)
class Element:
    ir: str
    size: int  # bytes
    c: str
    limits: tuple[int, int] | None = None  # of an integer type

    @property
    def is_integer(self) -> bool:
        return self.limits is not None

    @property
    def is_float(self) -> bool:
        return self.size > 0 and self.limits is None

    @property
    def is_unsigned(self) -> bool:
        return self.limits is not None and self.limits[0] == 0

    @property
    def is_byte(self) -> bool:
        """Only these take a zero point: less one, a value must still fit int16."""
        return self.is_integer and self.size == 1

    @property
    def is_high_half(self) -> bool:
        """A float that is kept as the upper bits of a float32, so that it needs no extension."""
        return self.is_float and self.ir == "i16"


ELEMENTS = {
    "float32": Element("float", 4, "float"),
    "float16": Element("half", 2, "uint16_t"),
    "bfloat16": Element("i16", 2, "uint16_t"),
    "int8": Element("i8", 1, "int8_t", (-128, 127)),
    "uint8": Element("i8", 1, "uint8_t", (0, 255)),
    "int16": Element("i16", 2, "int16_t", (-(2**15), 2**15 - 1)),
    "int32": Element("i32", 4, "int32_t", (-(2**31), 2**31 - 1)),
    "int64": Element("i64", 8, "int64_t", (-(2**63), 2**63 - 1)),
}
_FOREIGN = Element("", 0, "")


def element(name: str) -> Element:
    """Any type by its name. One that kernels do not know, such as float64, has none of the properties."""
    return ELEMENTS.get(name, _FOREIGN)


def limits(name: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    found = ELEMENTS[name].limits
    assert found, f"{name} is not an integer type"
    return found


def accumulator(operand: str) -> str:
    """The type in which products of that one are summed. For integers, twice its width or more."""
    if not ELEMENTS[operand].is_integer:
        return "float32"
    return "int64" if operand == "int32" else "int32"


def sums_of(src: str) -> str:
    """The accumulator for that type of src. int16 is multiplied as int32: two products can pass that."""
    return accumulator("int32" if src == "int16" else src)


def staged_type(source: str) -> str:
    """The type in which a `Stage` leaves that one."""
    return "int16" if element(source).is_byte else "float32"


def longest_exact_sum(*factors: tuple[str, list[int]], start: int = 0) -> int:
    """How many products always fit their sums' type, when added to a number of the size `start`.

    Each factor, of which src is the first, is a type and the zero points that it may have.
    """
    largest = (max(abs(end - zero) for end in limits(type) for zero in zeros) for type, zeros in factors)
    return max(0, limits(sums_of(factors[0][0]))[1] - start) // math.prod(largest)


def widen(x: Value, source: str, to: str) -> Value:
    """Convert a scalar or a vector to a type that holds every value of its own."""
    narrower, wider = ELEMENTS[source], ELEMENTS[to]
    if source == to:
        return x
    if narrower.is_high_half:
        return (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    if narrower.is_float:
        return x.cast("fpext", wider.ir)
    if wider.is_float:
        return x.cast("uitofp" if narrower.is_unsigned else "sitofp", wider.ir)
    return x.cast("zext" if narrower.is_unsigned else "sext", wider.ir)


def widen_small_float(x: Value, exponent_bits: int) -> Value:
    """The bits of a finite 8-bit or 16-bit float, to float32. No operation meets a subnormal number."""
    f = x.f
    bits = 8 * SIZE_OF[element_of(x.type)]
    bias = 2 ** (exponent_bits - 1) - 1
    mantissa_bits = bits - 1 - exponent_bits
    magnitude = (x & 2 ** (bits - 1) - 1).cast("zext", "i32")
    normal = ((magnitude << 23 - mantissa_bits) + (127 - bias << 23)).cast("bitcast", "float")
    # With an exponent of 0 there is no leading one. This is the value then, and is the larger otherwise.
    subnormal = normal + normal - 2.0 ** (1 - bias)
    size = f.call(normal.type, "@llvm.minnum", normal, subnormal)
    return f.call(size.type, "@llvm.copysign", size, x.cast("sext", "i32").cast("bitcast", "float"))


def widen_half_bits(x: Value) -> Value:
    """Any float16, given as its bits, to float32. It needs no extension."""
    y = widen_small_float(x, exponent_bits=5)
    not_finite = (y.cast("bitcast", "i32") | INFINITY).cast("bitcast", "float")
    return x.f.where(abs(y) >= 2.0**16, not_finite, y)


def narrow_to_half_bits(x: Value) -> Value:
    """Round float32 to the bits of a float16, half to even. It needs no extension."""
    f = x.f
    size = abs(x).cast("bitcast", "i32")
    normal = (size - (127 - 15 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # The last bit of 0.5 is worth the least float16, so this sum rounds as a subnormal one does.
    subnormal = (abs(x) + 0.5).cast("bitcast", "i32") & 0x7FF
    finite = f.where(abs(x) < 2.0**-14, subnormal, normal)
    bits = f.where(abs(x) < 2.0**16, finite, f.where(x.eq(x), size.like(0x7C00), 0x7E00))
    return (bits | x.cast("bitcast", "i32") >> 16 & 0x8000).cast("trunc", "i16")


def narrow(x: Value, to: str) -> Value:
    """Round float32 to a float type, half to even."""
    if not ELEMENTS[to].is_high_half:
        return x.cast("fptrunc", ELEMENTS[to].ir)
    bits = x.cast("bitcast", "i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.f.where(x.eq(x), rounded, QUIET_NAN).cast("trunc", "i16")
