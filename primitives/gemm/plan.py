"""From a problem to a plan: the implementation first, then threads, then blocks."""

from dataclasses import dataclass, field, replace

from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.isa.capabilities import QUANTIZED, Way, way_for
from brgemm.isa.elements import sums_of
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import Finish
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.kernels.micro.strips import heights
from brgemm.primitives.common.options import PLAIN_IMPLS
from brgemm.primitives.common.plan import threads_worth
from brgemm.primitives.common.strips import L2_SHARE
from brgemm.primitives.gemm import partition
from brgemm.primitives.gemm.blocks import prefetch_pace
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.record import ProductPlan
from brgemm.primitives.gemm.search import alone, on_threads, output_of, paid_threads
from brgemm.primitives.gemm.tiles import Tiling, layout_for
from brgemm.primitives.weights.layout import Panels

GENERATED = ("direct", "packed", "dot")
IMPLS = (*GENERATED, *PLAIN_IMPLS)
DIRECT_MARGIN = 1.25  # weights that pass the guards stay in place unless packing is clearly faster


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
    job_plan: ProductPlan | None = field(default=None, repr=False)

    @property
    def threads(self) -> int:
        return len(self.job_plan.shares) if self.job_plan else 1

    @property
    def split(self) -> str:
        """How the threads share the output: "mb", "oc", "both" or "none"."""
        shares = self.job_plan.shares if self.job_plan else ()
        by_rows = any(share.product or share.row_part for share in shares)
        if any(share.column for share in shares):
            return "both" if by_rows else "oc"
        return "mb" if by_rows else "none"

    def __str__(self) -> str:
        lines = {"problem": self.problem, "impl": self.impl, "target": self.target}
        if self.job_plan:
            tiling, blocks = self.job_plan.tiling, self.job_plan.blocks
            depths = f"K by {blocks.outer_steps} and {blocks.inner_steps}"
            lines |= {
                "tile": f"{tiling.tile.rows} x {tiling.width}, LMUL {tiling.tile.lmul}",
                "way": self.job_plan.way.name,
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


def way_of(problem: Problem, target: Target) -> Way:
    if problem.obstacle:
        raise UnsupportedError(problem.obstacle)
    return way_for(target, problem.src, problem.weights, problem.compute)


def make_plan(problem: Problem, target: Target, impl: str | None, cpus: int) -> ProductPlan:
    """For the problem's class, or UnsupportedError. `impl` is one of GENERATED, or None for the best."""
    way = way_of(problem, target)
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

    unit = target.confirmed_unit if best.tiling.suits_unit else None
    on_unit = unit.threads if unit else 0
    offer = on_threads(largest, target, chosen, way, best, min(cpus, on_unit or cpus))
    tiling = replace(offer.tiling, pace=prefetch_pace(largest, offer.tiling, offer.blocks))
    output = output_of(largest, target, tiling)
    in_rvv = []
    if unit and offer.grid.threads == on_unit:
        spare = min(cpus - on_unit, threads_worth(offer.cycles / unit.slowdown, target))
        in_rvv = partition.slow_shares(output, fast=on_unit, slow=spare, slowdown=unit.slowdown)
    if in_rvv:
        output = output._replace(columns=in_rvv[0].column)
    pieces = partition.pieces(output, offer.grid, offer.finer)
    rows = problem.row_class(target)
    row_parts = offer.grid.rows * offer.finer.rows
    piece_rows = range(rows[0] // row_parts, ceil_div(rows[-1], 1 if in_rvv else row_parts) + 1)
    return ProductPlan(
        problem=largest,
        impl=chosen,
        declined=declined,
        target=target,
        way=replace(way, name="matrix unit") if on_unit else way,
        tiling=tiling,
        blocks=offer.blocks,
        shares=(*partition.shares(output, offer.grid), *in_rvv),
        pieces=(*pieces[:on_unit], *in_rvv, *pieces[on_unit:]),
        kernels=kernels_for(tiling, piece_rows, problem.oc, tail=False),
        tail_kernels=kernels_for(tiling, piece_rows, problem.oc, tail=True),
        finish=finish_for(problem, target, copies=bool(on_unit) and _far_out(largest, target)),
        scalable=paid_threads(largest, target, best) > 1,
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
    needed = heights(rows[: tallest * tallest], tallest, fills=tiling.suits_unit)  # more rows add no new one
    return {height: tiling.kernel(height, tail=tail) for height in sorted(needed, reverse=True)}


def _far_out(problem: Problem, target: Target) -> bool:
    """Whether a tile's rows would be more streams into memory than a prefetcher is known to follow."""
    size = problem.ic * (problem.mb + problem.oc) + problem.mb * problem.oc * SUM_BYTES
    return problem.mb > target.costs.sure_streams and size > target.caches.l2 * L2_SHARE


def finish_for(problem: Problem, target: Target, *, copies: bool = False) -> Finish | None:
    """The epilogue. If the sums are the result there is none, unless one that `copies` them is wanted."""
    sums = sums_of(problem.src)
    activation = activations.split(problem.activation)[0]
    is_plain = problem.out == sums and not activation and problem.operands.isdisjoint(["mul", "add", "scale"])
    if is_plain and not copies:
        return None
    return Finish(sums, problem.out, activation, target.tuning.lmul)
