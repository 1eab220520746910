"""Targets and their core profiles. A new core is one row of `TARGETS`."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

from brgemm.isa.avx2 import Avx2
from brgemm.isa.avx512 import VNNI, Avx512
from brgemm.isa.backend import Backend, Isa
from brgemm.isa.matrix_unit import MatrixUnit
from brgemm.isa.rvv import Rvv

KIB = 1024
LINE, PAGE = 64, 4096
STREAMS = 12  # rows that a good prefetcher follows at once, beside the other operands
MOST_PLANNED_L2 = 1024 * KIB  # larger blocks gain next to nothing, and take scratch
MAX_ROWS = 12  # each row of a tile needs a pointer and a scalar register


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
class Miss:
    """The cycles that a cache miss costs."""

    streamed: float  # of the line after the last one, which a prefetcher has seen coming
    scattered: float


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
    l2: Miss  # of L1, served by L2
    memory: Miss  # of L2
    tlb: float
    thread: float  # the least work for which one more thread pays
    bus: float  # the least time for a line from memory, for all the cores together
    sure_streams: int  # of misses, that the prefetcher is known to follow at once
    unaligned: float = 0  # added to a load from an array that the caller placed
    thread_bytes: float = inf  # of a layer's weights, for which one more thread pays whatever the work


@dataclass(frozen=True)
class Caches:
    l1: int = 32 * KIB
    ways: int = 4  # of L1
    l2: int = 512 * KIB  # the whole of one L2
    l2_cores: int = 1  # that share it
    tlb: int = 32

    def l2_for(self, threads: int) -> int:
        """The part of L2 that each of so many threads can count on. They fill one cluster before the next."""
        return self.l2 // min(threads, self.l2_cores)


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
    matrix_unit: MatrixUnit | None = None

    @property
    def confirmed_unit(self) -> MatrixUnit | None:
        """The matrix unit, if it has passed the probe on some CPU."""
        return self.matrix_unit if self.matrix_unit and self.matrix_unit.cpus else None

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

    def __hash__(self) -> int:
        return hash(self.name)  # it is in every job's key, and all its fields would take long

    def __repr__(self) -> str:
        return f"Target({self.name!r}, vlen={self.vlen}, extensions={sorted(self.extensions)})"


def _tuning(isa: Isa, caches: Caches) -> Tuning:
    """The largest tile that leaves two register groups for weights, with blocks sized from the caches."""
    lmul, vectors = isa.backend.tile_shape(isa.vlen, in_order=isa.in_order)
    return Tuning(
        rows=min(MAX_ROWS, isa.tile_rows(vectors, lmul, temporaries=2 if vectors == 1 else 1)),
        lmul=lmul,
        vectors=vectors,
        unroll=16,
        # Pages fall unevenly on a cache's sets, so a block gets under half. In L1, 8 ways even that out.
        inner_bytes=caches.l1 // 2 if caches.ways >= 8 else caches.l1 * 3 // 8,
        outer_bytes=min(caches.l2, MOST_PLANNED_L2) * 7 // 16,
        prefetch=isa.backend.prefetches,
    )


# Vector costs are rvv-bench's X60 figures and LLVM's P670 model; the memory costs are the K1's:
# hardware counters for streams, and half its latencies for scattered misses. A bus that is not known is
# taken to be wide, so that it keeps no core idle.
IN_ORDER = Costs(
    fma=1,
    load=2,
    transpose=10,
    latency=5,
    reduce=25,
    tile=40,
    strip=400,
    l2=Miss(8.4, 20),
    memory=Miss(9.5, 180),
    tlb=8,
    thread=8000,
    bus=1,
    sure_streams=2,
)
OUT_OF_ORDER = replace(
    IN_ORDER, fma=0.5, load=1, transpose=5, latency=6, reduce=12, tile=10, strip=120, sure_streams=16
)
# Fitted loosely on one Zen 3 core, where prefetching hides most of a stream.
X86 = Costs(
    fma=0.5,
    load=0.5,
    transpose=3,
    latency=4,
    reduce=3,
    tile=15,
    strip=100,
    l2=Miss(0.05, 1),
    memory=Miss(2, 15),
    tlb=2,
    thread=30_000,
    thread_bytes=64 * KIB,
    bus=0.5,
    sure_streams=16,
)
# Fitted loosely on one Ice Lake core. A register is as wide as a line, so an unaligned one always spans two.
AVX512 = replace(X86, transpose=7, reduce=6, unaligned=1.5)


def _core(name: str, isa: Isa, costs: Costs, caches: Caches | None = None) -> Target:
    limits = Limits()
    if caches:
        # Rows collide when they are a cache way apart, but address bits above the page are scattered.
        limits = Limits(conflict_oc=min(caches.l1 // caches.ways, PAGE) // 4, tlb_oc=PAGE // 4)
    caches = caches or Caches()
    return Target(name, isa, _tuning(isa, caches), costs, caches, limits)


def _rvv(
    name: str,
    vlen: int,
    extensions: str = "",
    caches: Caches | None = None,
    *,
    in_order: bool = True,
    matrix_unit: MatrixUnit | None = None,
    **costs: Any,
) -> Target:
    """`costs` are those that differ from the usual ones for that kind of core."""
    schedule = "spacemit-x60" if in_order else "sifive-p670"
    isa = Isa(Rvv(), vlen, frozenset(["v", *extensions.split()]), in_order, schedule)
    core = _core(name, isa, replace(IN_ORDER if in_order else OUT_OF_ORDER, **costs), caches)
    return replace(core, matrix_unit=matrix_unit)


K1_BUS, K3_BUS = 12.4, 5  # 8.2 GB/s and about 28
TARGETS = {
    target.name: target
    for target in (
        *(_rvv(f"rvv{vlen}", vlen) for vlen in (128, 256, 512, 1024)),
        _rvv(
            "spacemit-x60",
            256,
            "zvfh",
            Caches(l2=512 * KIB, l2_cores=4),
            matrix_unit=MatrixUnit(side=4, depth=8, cpu_limit=4),
            bus=K1_BUS,
        ),
        _rvv(
            "spacemit-x100",
            256,
            "zvfh zvfbfwma",
            Caches(l1=64 * KIB, l2=4096 * KIB, l2_cores=4),
            in_order=False,
            matrix_unit=MatrixUnit(side=4, depth=8),
            fma=1,
            load=1.5,
            reduce=25,
            bus=K3_BUS,
        ),
        _rvv(
            "spacemit-a100",
            1024,
            "zvfh zvfbfwma",
            Caches(l2=1024 * KIB, l2_cores=4),
            matrix_unit=MatrixUnit(side=8, depth=16),
            fma=2,
            transpose=40,
            reduce=50,
            bus=K3_BUS,
        ),
        _rvv("xuantie-c908", 128, "zvfh", Caches(l2=256 * KIB)),
        _rvv("xuantie-c920v2", 128, "zvfh", Caches(64 * KIB, 2, 2048 * KIB, l2_cores=4), in_order=False),
        _rvv("sifive-x280", 512, "zvfh", Caches(l2=128 * KIB)),
        _rvv("sifive-p670", 128, in_order=False),
        _core("avx2", Isa(Avx2(), 256, frozenset(["avx2", "fma", "f16c"])), X86, Caches(ways=8, tlb=64)),
        _core(
            "avx512",
            Isa(Avx512(), 512, Avx512.extensions - {VNNI}),
            AVX512,
            Caches(ways=8, l2=1024 * KIB, tlb=64),
        ),
        _core("numpy", Isa(Backend(), 0, frozenset()), X86),
    )
}
