"""From a problem to a plan: the implementation first, then threads, then blocks."""

from dataclasses import dataclass, field, replace

from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.isa.capabilities import QUANTIZED, Way, way_for
from brgemm.isa.elements import accumulator
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.gemm import Driver
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import Finish
from brgemm.kernels.micro.strips import heights
from brgemm.primitives.common.options import GENERATED
from brgemm.primitives.gemm import partition
from brgemm.primitives.gemm.blocks import Blocks, prefetch_pace
from brgemm.primitives.gemm.partition import Rectangle
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.search import Offer, alone, on_threads, output_of, threads_worth
from brgemm.primitives.gemm.tiles import Tiling, layout_for
from brgemm.primitives.weights.layout import Panels
from brgemm.runtime import job

DIRECT_MARGIN = 1.25  # weights that pass the guards stay in place unless packing is clearly faster


@dataclass(frozen=True)
class Schedule:
    """How generated code runs a class of problems, which differ only in their number of rows."""

    target: Target
    way: Way
    tiling: Tiling
    blocks: Blocks
    shares: tuple[Rectangle, ...]  # one for each thread
    pieces: tuple[Rectangle, ...]  # the shares cut finer, for threads that finish early to take
    kernels: dict[int, Routine]  # for whole tiles, by height
    tail_kernels: dict[int, Routine]
    finish: Finish | None
    scalable: bool = False  # there is work for more than one thread

    @property
    def routines(self) -> list[Routine]:
        """All that the job loads."""
        optional = *self.tiling.movers, self.finish
        threaded = job.THREAD_ROUTINES if len(self.shares) > 1 else ()
        kernels = *self.kernels.values(), *self.tail_kernels.values()
        return [*kernels, *filter(None, optional), Driver(), *job.ROUTINES, *threaded]


@dataclass(frozen=True)
class Plan:
    """What was chosen for a problem, what was declined, and why.

    Attributes:
        impl: "direct", "packed", "dot" or "numpy".
        target: The target's name.
        guards: The names of the guards that fired.
        declined: Why each other implementation lost.
    """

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
        """How the threads share the output: "mb", "oc", "both" or "none"."""
        shares = self.schedule.shares if self.schedule else ()
        by_rows = any(share.product or share.row_part for share in shares)
        if any(share.column for share in shares):
            return "both" if by_rows else "oc"
        return "mb" if by_rows else "none"

    def __str__(self) -> str:
        lines = {"problem": self.problem, "impl": self.impl, "target": self.target}
        if self.schedule:
            tiling, blocks = self.schedule.tiling, self.schedule.blocks
            depths = f"K by {blocks.outer_steps} and {blocks.inner_steps}"
            lines |= {
                "tile": f"{tiling.tile.rows} x {tiling.width}, LMUL {tiling.tile.lmul}",
                "way": self.schedule.way.name,
                "blocks": f"{blocks.rows} rows, {blocks.columns} columns, {depths}",
                "src": "rounded to int8" if tiling.round_src else "packed" if tiling.pack_src else "in place",
                "weights": "staged block by block" if tiling.pack_weights else "in place",
            }
        lines |= {
            "threads": f"{self.threads}, split {self.split}",
            "guards": ", ".join(self.guards) or "none",
        }
        declined = [f"{'declined':9}{impl}: {reason}" for impl, reason in self.declined.items()]
        return "\n".join([*(f"{name:9}{text}" for name, text in lines.items()), *declined])


def on_numpy(problem: Problem, target: Target, reason: str) -> Plan:
    guards = problem.guards(target.limits)
    return Plan(problem, "numpy", target.name, guards, declined=dict.fromkeys(GENERATED, reason))


def make_plan(problem: Problem, target: Target, impl: str | None, cpus: int) -> Plan:
    """A plan for generated code, or UnsupportedError. `impl` is one of GENERATED, or None for the best."""
    if problem.obstacle:
        raise UnsupportedError(problem.obstacle)
    way = way_for(target, problem.src, problem.weights, problem.compute)
    guards = problem.guards(target.limits)
    largest = problem.largest_of_class(target)
    declined = {name: _objection(largest, name, impl, guards) for name in GENERATED}
    offers = {name: alone(largest, target, name, way) for name in GENERATED if not declined[name]}
    if not offers:
        raise UnsupportedError(f"impl {impl}: {declined[impl or 'packed']}")
    chosen = min(offers, key=lambda name: offers[name].cycles / (DIRECT_MARGIN if name == "direct" else 1))
    best = offers.pop(chosen)
    for name, other in offers.items():
        declined[name] = f"estimated at {other.cycles / best.cycles:.2f} times the cycles of {chosen}"
    del declined[chosen]

    schedule = _schedule(largest, target, way, on_threads(largest, target, chosen, way, best, cpus))
    schedule = replace(schedule, scalable=threads_worth(best, target) > 1)
    cache.require(schedule.routines, target.isa)
    return Plan(problem, chosen, target.name, guards, declined, schedule)


def _schedule(problem: Problem, target: Target, way: Way, offer: Offer) -> Schedule:
    tiling = replace(offer.tiling, pace=prefetch_pace(problem, offer.tiling, offer.blocks))
    output, rows = output_of(problem, target, tiling), problem.row_class(target)
    row_parts = offer.grid.rows * offer.finer.rows
    piece_rows = range(rows[0] // row_parts, ceil_div(rows[-1], row_parts) + 1)
    return Schedule(
        target=target,
        way=way,
        tiling=tiling,
        blocks=offer.blocks,
        shares=tuple(partition.shares(output, offer.grid)),
        pieces=tuple(partition.pieces(output, offer.grid, offer.finer)),
        kernels=kernels_for(tiling, piece_rows, problem.oc, tail=False),
        tail_kernels=kernels_for(tiling, piece_rows, problem.oc, tail=True),
        finish=finish_for(problem, target),
    )


def _objection(problem: Problem, name: str, forced: str | None, guards: tuple[str, ...]) -> str:
    if problem.layout(Panels):
        return "" if name == "packed" else "the layer keeps its weights in panels"
    if forced and name != forced:
        return f"{forced} was chosen by impl= or by the layer"
    if name != "packed" and problem.weights in QUANTIZED.values():
        return "quantised weights are kept in panels"
    if name == "direct" and guards and not forced:
        return f"guards: {', '.join(guards)}"
    if not layout_for(problem, name):
        return f"the weights are not {'OC' if name == 'direct' else 'IC'}-contiguous"
    needs_packing = "wei_zero" in problem.operands or (name == "dot" and "src_zero" in problem.operands)
    return "zero points are removed while packing" if needs_packing and name != "packed" else ""


def kernels_for(tiling: Tiling, rows: range, oc: int, *, tail: bool) -> dict[int, Routine]:
    """The micro-kernels for whole tiles, or for the tail, by height: the tallest first."""
    if not (tiling.tail if tail else oc >= tiling.width):
        return {}
    tallest = tiling.tile.rows
    needed = sorted(heights(rows[: tallest * tallest], tallest), reverse=True)  # more rows add no new height
    return {height: tiling.kernel(height, tail=tail) for height in needed}


def finish_for(problem: Problem, target: Target) -> Finish | None:
    """The epilogue, unless the sums are the result."""
    sums, activation = accumulator(problem.src), activations.split(problem.activation)[0]
    if problem.out == sums and not activation and problem.operands.isdisjoint(["mul", "add", "scale"]):
        return None
    return Finish(sums, problem.out, activation, target.tuning.lmul)
