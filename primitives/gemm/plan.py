"""From a problem to a plan: the implementation first, then threads, then blocks."""

import functools
from dataclasses import dataclass, field, replace
from operator import itemgetter

from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import QUANTIZED, Way, way_for
from brgemm.isa.elements import accumulator
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.kernels import activations
from brgemm.kernels.driver import Enter, Member, Share
from brgemm.kernels.epilogue import Finish
from brgemm.primitives.gemm.cost import Blocks, best_blocks, cycles, prefetch_pace
from brgemm.primitives.gemm.partition import Rectangle, partition, subdivide
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import Tiling, tilings
from brgemm.runtime.pool import Worker
from brgemm.runtime.shortcuts import Lookup

GENERATED = ("direct", "packed", "dot")
IMPLEMENTATIONS = (*GENERATED, "numpy")
THREAD_ROUTINES: dict[str, Routine] = {"worker": Worker(), "member": Member()}
DIRECT_MARGIN = 1.25  # weights that pass the guards stay in place unless packing is clearly faster


@dataclass(frozen=True)
class Schedule:
    """How generated code runs a problem."""

    target: Target
    way: Way
    tiling: Tiling
    blocks: Blocks
    shares: tuple[Rectangle, ...]  # one for each thread
    pieces: tuple[Rectangle, ...]  # the shares cut finer, for threads that finish early to take
    routines: dict[str, Routine]  # by their names in the driver's record
    scalable: bool  # there is work for more than one thread


@dataclass(frozen=True)
class Plan:
    """What was chosen for a problem, what was declined, and why."""

    problem: Problem
    impl: str
    target: str
    guards: tuple[str, ...]
    declined: dict[str, str]
    schedule: Schedule | None = field(default=None, repr=False)

    @property
    def threads(self) -> int:
        return len(self.schedule.shares) if self.schedule else 1

    @property
    def split(self) -> str:
        shares = self.schedule.shares if self.schedule else ()
        mb, oc = any(s.batch or s.row for s in shares), any(s.column for s in shares)
        return ("none", "mb", "oc", "both")[mb + 2 * oc]

    def __str__(self) -> str:
        lines = {"problem": self.problem, "impl": self.impl, "target": self.target}
        if self.schedule:
            tiling, blocks = self.schedule.tiling, self.schedule.blocks
            lines |= {
                "tile": f"{tiling.tile.rows} x {tiling.width}, LMUL {tiling.tile.lmul}",
                "way": self.schedule.way.name,
                "blocks": f"{blocks.mc} rows, {blocks.nc} columns, K by {blocks.ko} and {blocks.kc}",
                "src": "packed" if tiling.pack_src else "in place",
                "weights": "staged block by block" if tiling.pack_wei else "in place",
            }
        lines |= {
            "threads": f"{self.threads}, split {self.split}",
            "guards": ", ".join(self.guards) or "none",
        }
        declined = [f"{'declined':9}{impl}: {reason}" for impl, reason in self.declined.items()]
        return "\n".join([*(f"{name:9}{text}" for name, text in lines.items()), *declined])


def on_numpy(problem: Problem, target: Target, reason: str) -> Plan:
    return Plan(
        problem, "numpy", target.name, problem.guards(target.limits), dict.fromkeys(GENERATED, reason)
    )


def make_plan(problem: Problem, target: Target, impl: str | None, cpus: int) -> Plan:
    """A plan for generated code, or UnsupportedError. `impl` is one of GENERATED, or None for the best."""
    if problem.obstacle:
        raise UnsupportedError(problem.obstacle)
    way, guards = way_for(target, problem.src, problem.weights), problem.guards(target.limits)
    declined = {name: _objection(problem, name, impl, guards) for name in GENERATED}
    offers = {name: offer(problem, target, name, way) for name in GENERATED if not declined[name]}
    if not offers:
        raise UnsupportedError(f"impl {impl}: {declined[impl or 'packed']}")
    chosen = min(offers, key=lambda name: offers[name][0] / (DIRECT_MARGIN if name == "direct" else 1))
    cost, tiling, blocks = offers.pop(chosen)
    for name, (other, *_) in offers.items():
        declined[name] = f"estimated at {other / cost:.2f} times the cycles of {chosen}"
    del declined[chosen]

    worth = int(problem.batch * cost / target.costs.thread)
    estimate = functools.cache(functools.partial(cycles, problem, target, tiling, blocks))
    sizes, tile = (problem.batch, problem.mb, problem.oc), (tiling.rows, tiling.width)
    pieces = shares = partition(sizes, tile, max(1, min(cpus, worth)), estimate)
    if len(shares) > 1:
        pieces = subdivide(shares, tile, worth // (4 * len(shares)), estimate)
        m, n = max(piece.rows for piece in pieces), max(piece.columns for piece in pieces)
        _, blocks = best_blocks(problem, target, tiling, m, n)
    tiling = tiling.paced(prefetch_pace(problem, tiling, blocks))
    routines = routines_for(problem, target, tiling)
    routines |= THREAD_ROUTINES if len(shares) > 1 else {}
    cache.require(routines.values(), target.isa)
    schedule = Schedule(target, way, tiling, blocks, tuple(shares), tuple(pieces), routines, worth > 1)
    return Plan(problem, chosen, target.name, guards, declined, schedule)


def offer(problem: Problem, target: Target, impl: str, way: Way) -> tuple[float, Tiling, Blocks]:
    """An implementation's least cost on one thread, and how it gets there."""
    offers = []
    for tiling in tilings(problem, target, impl, way.operand):
        cost, blocks = best_blocks(problem, target, tiling, problem.mb, problem.oc)
        offers.append((cost, tiling, blocks))
    return min(offers, key=itemgetter(0))


def _objection(problem: Problem, name: str, forced: str | None, guards: tuple[str, ...]) -> str:
    if problem.panel:
        return "" if name == "packed" else "the layer keeps its weights in panels"
    if forced and name != forced:
        return f"{forced} was chosen by impl= or by the layer"
    if name != "packed" and problem.weights in QUANTIZED.values():
        return "quantised weights are kept in panels"
    if name == "direct" and guards and not forced:
        return f"guards: {', '.join(guards)}"
    if name == "direct" and not problem.oc_contiguous:
        return "the weights are not OC-contiguous"
    if name == "dot" and not problem.ic_contiguous:
        return "the weights are not IC-contiguous"
    if name != "packed" and problem.operands & {"wei_zero", "src_zero" if name == "dot" else ""}:
        return "zero points are removed while packing"
    return ""


def routines_for(problem: Problem, target: Target, tiling: Tiling) -> dict[str, Routine]:
    sums = accumulator(problem.src)
    finish = Finish(sums, problem.out, activations.split(problem.activation)[0], target.tuning.lmul)
    plain = finish == replace(finish, out=sums, activation="") and not problem.operands & {
        "mul",
        "add",
        "scale",
    }
    routines: dict[str, Routine | None] = {
        **tiling.kernels(problem.mb, problem.oc),
        "pack_src": tiling.pack_src,
        "pack_wei": tiling.pack_wei,
        "finish": None if plain else finish,
        "share": Share(),
        "enter": Enter(),
        "lookup": Lookup(),
    }
    return {name: routine for name, routine in routines.items() if routine}
