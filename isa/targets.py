"""Targets and their core profiles. A new core is one row of `TARGETS`."""

from dataclasses import dataclass, replace

KIB = 1024
LINE, PAGE = 64, 4096
MAX_ROWS = 12  # each row of a tile needs a pointer and a scalar register


@dataclass(frozen=True)
class Isa:
    """All that the generated code depends on."""

    arch: str  # "riscv64", "x86_64", or "" for no generated code
    vlen: int
    extensions: frozenset[str]
    in_order: bool = False
    schedule: str = "generic"  # LLVM's scheduling model

    @property
    def registers(self) -> int:
        return 32 if self.arch == "riscv64" else 16

    @property
    def lanes(self) -> int:
        """32-bit elements in one register."""
        return self.vlen // 32

    @property
    def lmuls(self) -> tuple[int, ...]:
        return (1, 2, 4) if self.arch == "riscv64" else (1,)

    def tile_rows(self, vectors: int, lmul: int, temporaries: int = 1) -> int:
        """The most rows that fit in the registers, if each vector of weights needs that many groups."""
        # In order, the next weights are loaded while these are in use. x86 broadcasts src into a register.
        spare = max(vectors * temporaries, 2 if self.in_order else 0) + (self.arch == "x86_64")
        return (self.registers // lmul - spare) // vectors

    def __str__(self) -> str:
        return " ".join(
            [self.arch, str(self.vlen), *sorted(self.extensions), self.schedule, str(self.in_order)]
        )


@dataclass(frozen=True)
class Tuning:
    """The choices that `brgemm tune` may change."""

    rows: int  # MR
    lmul: int
    vectors: int  # NR, in register groups
    unroll: int  # steps along IC an iteration; also the run in which src is packed
    inner_bytes: int  # of weights in an inner K block, which stays in L1
    outer_bytes: int  # of src in an outer K block, which stays in L2
    prefetch: bool


@dataclass(frozen=True)
class Costs:
    """Cycles, for the planner's model. Only their ratios matter."""

    fma: float  # for one register
    load: float
    transpose: float
    latency: float  # between dependent multiply-adds
    reduce: float
    tile: float  # entering and leaving a tile's loop
    strip: float  # the driver's work for one kernel call
    l2: tuple[float, float]  # an L1 miss that continues a stream, and one that does not
    memory: tuple[float, float]  # the same for an L2 miss
    tlb: float
    thread: float  # the least work for which one more thread pays


@dataclass(frozen=True)
class Caches:
    l1: int = 32 * KIB
    ways: int = 4
    l2: int = 512 * KIB  # what one core can count on
    tlb: int = 32


@dataclass(frozen=True)
class Limits:
    """Where the four guards fire. The defaults are oneDNN's."""

    small_oc: int = 16
    small_ic: int = 64
    conflict_oc: int = 1024
    tlb_oc: int = 2048


@dataclass(frozen=True)
class Target:
    name: str
    isa: Isa
    tuning: Tuning
    costs: Costs
    caches: Caches
    limits: Limits
    note: str = ""  # why there are no kernels, or where the tuning came from

    @property
    def vlen(self) -> int:
        return self.isa.vlen

    @property
    def extensions(self) -> frozenset[str]:
        return self.isa.extensions

    @property
    def panel(self) -> int:
        """NR: the columns of one panel of packed weights."""
        return self.tuning.vectors * self.tuning.lmul * self.isa.lanes

    def extended(self, extensions: frozenset[str]) -> "Target":
        return replace(self, isa=replace(self.isa, extensions=self.extensions | extensions))

    def with_caches(self, caches: Caches) -> "Target":
        return replace(self, caches=caches, tuning=_tuning(self.isa, caches))

    def __repr__(self) -> str:
        return f"Target({self.name!r}, vlen={self.vlen}, extensions={sorted(self.extensions)})"


def _tuning(isa: Isa, caches: Caches) -> Tuning:
    """The largest tile that leaves two register groups for weights, with blocks sized from the caches."""
    if isa.arch == "riscv64":
        # Wider than 64 columns, an L1 block is too shallow to repay loading and storing its accumulators.
        lmul = 4 if isa.vlen <= 512 else 2
        # Renaming stands in for the second weight buffer, so a short vector can be doubled instead.
        vectors = 2 if not isa.in_order and isa.vlen == 128 else 1
    else:
        lmul, vectors = 1, 2
    rows = min(MAX_ROWS, isa.tile_rows(vectors, lmul, 2 // vectors))
    # Pages fall unevenly on a cache's sets, so a block gets under half. In L1, 8 ways even that out.
    inner = caches.l1 // 2 if caches.ways >= 8 else caches.l1 * 3 // 8
    return Tuning(rows, lmul, vectors, 16, inner, caches.l2 * 7 // 16, isa.arch == "x86_64")


# Vector costs are rvv-bench's X60 figures and LLVM's P670 model; miss costs follow the K1's latencies.
IN_ORDER = Costs(1, 2, 10, 5, 25, 40, 400, (4, 20), (20, 180), 8, 60_000)
OUT_OF_ORDER = Costs(0.5, 1, 5, 6, 12, 10, 120, (4, 20), (20, 180), 8, 60_000)
# Fitted loosely on one Zen 3 core, where prefetching hides most of a stream.
X86 = Costs(0.5, 0.5, 3, 4, 3, 15, 100, (0.05, 1), (2, 15), 2, 30_000)


def _core(name: str, isa: Isa, costs: Costs, caches: Caches | None = None) -> Target:
    limits = Limits()
    if caches:
        # Rows collide when they are a cache way apart, but address bits above the page are scattered.
        limits = Limits(conflict_oc=min(caches.l1 // caches.ways, PAGE) // 4, tlb_oc=PAGE // 4)
    caches = caches or Caches()
    return Target(name, isa, _tuning(isa, caches), costs, caches, limits)


def _rvv(
    name: str, vlen: int, extensions: str = "", caches: Caches | None = None, *, in_order: bool = True
) -> Target:
    schedule = "spacemit-x60" if in_order else "sifive-p670"
    isa = Isa("riscv64", vlen, frozenset(["v", *extensions.split()]), in_order, schedule)
    return _core(name, isa, IN_ORDER if in_order else OUT_OF_ORDER, caches)


TARGETS = {
    target.name: target
    for target in (
        *(_rvv(f"rvv{vlen}", vlen) for vlen in (128, 256, 512, 1024)),
        _rvv("spacemit-x60", 256, "zvfh", Caches()),
        _rvv("spacemit-x100", 256, "zvfh zvfbfwma", Caches(64 * KIB, 4, 1024 * KIB), in_order=False),
        _rvv("spacemit-a100", 1024, "zvfh zvfbfwma"),
        _rvv("xuantie-c908", 128, "zvfh", Caches(l2=256 * KIB)),
        _rvv("xuantie-c920v2", 128, "zvfh", Caches(64 * KIB, 2), in_order=False),
        _rvv("sifive-x280", 512, "zvfh"),
        _rvv("sifive-p670", 128, in_order=False),
        _core("avx2", Isa("x86_64", 256, frozenset(["avx2", "fma", "f16c"])), X86, Caches(ways=8, tlb=64)),
        _core("numpy", Isa("", 0, frozenset()), X86),
    )
}
