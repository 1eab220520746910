"""The capability table: which types have kernels, and what each way of running them needs.

Checks, dispatch, the precompiled bundle, the tests and the table in the manual all read it.
"""

from dataclasses import dataclass, replace

from brgemm.errors import UnsupportedError
from brgemm.isa.elements import element, sums_of
from brgemm.isa.targets import Target

FLOATS = ("float32", "float16", "bfloat16")
BYTES = ("int8", "uint8")
# Weights in a block format, whose levels take a byte, or a nibble and perhaps a bit or two more.
QUANTIZED = {"int8": "quantized-int8", "int4": "quantized-int4"}
COMPUTES = ("int8",)  # what src can be rounded to


@dataclass(frozen=True)
class Way:
    name: str
    operand: str  # the type that is multiplied
    packed: str  # the format in which a layer keeps its weights, unless they come in their own
    all_of: tuple[str, ...] = ()  # extensions that it needs
    any_of: tuple[str, ...] = ("v", "avx2")

    def missing(self, target: Target) -> str:
        """What `target` lacks. Empty if nothing."""
        lacks = [name for name in self.all_of if name not in target.extensions]
        if not target.extensions.intersection(self.any_of):
            lacks.append(" or ".join(self.choices(target) or self.any_of))
        return " and ".join(lacks)

    def choices(self, target: Target) -> list[str]:
        """The part of `any_of` that belongs to the target's architecture."""
        return [name for name in self.any_of if name in target.isa.backend.extensions]

    def __str__(self) -> str:
        """In words, such as "conversion, with Zvfhmin and Zfhmin"."""
        everywhere = self.any_of == Way.any_of and not self.all_of
        needs = " and ".join(map(spelt, self.all_of)) or _either([*map(spelt, self.any_of)])
        return self.name if everywhere else f"{self.name}, with {needs}"


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def spelt(extension: str) -> str:
    """As the vendors' manuals do."""
    return (
        extension.capitalize() if extension.startswith("z") else extension.upper().replace("X512", "X-512 ")
    )


@dataclass(frozen=True)
class Capability:
    src: str
    weights: str
    outputs: tuple[str, ...]  # the first is the default
    ways: tuple[Way, ...]  # best first
    way: Way | None = None  # on one target: the way that is taken ...
    missing: str = ""  # ... or what that target lacks

    @property
    def accumulator(self) -> str:
        return sums_of(self.src)

    def on(self, target: Target) -> "Capability":
        way = next((way for way in self.ways if not way.missing(target)), None)
        lacks = ", or ".join(dict.fromkeys(way.missing(target) for way in self.ways if way.choices(target)))
        return replace(self, way=way, missing="" if way else lacks)

    def __str__(self) -> str:
        status = self.way.name if self.way else f"NumPy: needs {self.missing}"
        return f"{self.src:9} x {self.weights:15} -> {', '.join(self.outputs):28} {status}"


def _half(packed: str) -> Way:
    return Way("conversion", "float32", packed, any_of=("zvfh", "zvfhmin", "f16c"))


def _integer_ways(packed: str) -> tuple[Way, ...]:
    return (
        Way("dot product", "int16", f"{packed}x4", ("avx512vnni",), ("avx2",)),
        Way("widening multiply-add", "int16", packed),
    )


_SHIFTS = Way("shifts", "float32", "bfloat16x2")
_ROWS = [
    Capability("float32", "float32", ("float32",), (Way("multiply-add", "float32", "float32"),)),
    Capability(
        "float16",
        "float16",
        ("float16", "float32"),
        (
            Way("widening multiply-add", "float16", "float16", ("zvfh",), ("v",)),
            # src is converted as scalars too, which Zvfhmin alone cannot do.
            Way("conversion", "float32", "float16", ("zvfhmin", "zfhmin"), ("v",)),
            Way("conversion", "float32", "float16", ("f16c",), ("avx2",)),
        ),
    ),
    Capability(
        "bfloat16",
        "bfloat16",
        ("bfloat16", "float32"),
        (Way("widening multiply-add", "bfloat16", "bfloat16", ("zvfbfwma",), ("v",)), _SHIFTS),
    ),
    Capability("float32", "float16", ("float32",), (_half("float16"),)),
    Capability("float32", "bfloat16", ("float32",), (_SHIFTS,)),
    *(
        Capability(src, wei, ("int32", "float32", *BYTES), _integer_ways(wei))
        for src in BYTES
        for wei in BYTES
    ),
    *(
        Capability("int16", wei, ("int64", "float32"), (Way("widening multiply-add", "int32", wei),))
        for wei in ("int8", "int16")
    ),
    *(
        Capability(
            src,
            weights,
            tuple(dict.fromkeys([src, "float32"])),
            # Scales may be float16, which shifts can widen too.
            (_half(""),) if src == "float16" else (_half(""), Way("shifts", "float32", "")),
        )
        for weights in QUANTIZED.values()
        for src in FLOATS
    ),
]
TABLE = {(row.src, row.weights): row for row in _ROWS}


def has_integer_sums(weights: str) -> bool:
    """Whether kernels multiply such weights as integers, so that they take a scale and an integer bias."""
    return any(row.weights == weights and element(row.src).is_integer for row in TABLE.values())


def way_for(target: Target, src: str, weights: str, compute: str | None = None) -> Way:
    """The best way in which `target` multiplies these types, after rounding src to any `compute`."""
    if not target.isa.arch:
        raise UnsupportedError(target.note or "the target is numpy")
    if (src, weights) not in TABLE:
        raise UnsupportedError(f"there is no kernel for {src} src with {weights} weights")
    row = TABLE[src, weights].on(target)
    if not row.way:
        raise UnsupportedError(
            f"{src} src with {weights} weights needs {row.missing}, which {target.name} lacks"
        )
    return replace(row.way, name="block sums in 8 bits", operand=compute) if compute else row.way
