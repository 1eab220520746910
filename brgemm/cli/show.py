"""`explain`, `ir` and `asm`: a problem's plan and its kernel, for any target and with nothing run."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from brgemm.cli import benchdnn, case, options
from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import QUANTIZED
from brgemm.isa.targets import Isa
from brgemm.jit import compiler
from brgemm.jit.routine import Routine
from brgemm.primitives.gemm import arrange, dispatch, layouts
from brgemm.primitives.gemm.plan import GENERATED, Plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.weights import Options, Weights
from brgemm.runtime import selection


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("problem", nargs="+", help=options.PROBLEM)
    options.call(parser)


def explain(args: Namespace) -> None:
    """Show the plan for a problem: what was chosen, what was declined, and why."""
    print(_plan(args))


def ir(args: Namespace) -> None:
    """Show the LLVM IR of the micro-kernel that does most of a problem's work."""
    print(compiler.ir(*_hot_kernel(args)))


def asm(args: Namespace) -> None:
    """Show the assembly of the micro-kernel that does most of a problem's work."""
    print(compiler.assembly(*_hot_kernel(args)))


def _hot_kernel(args: Namespace) -> tuple[Routine, Isa]:
    plan = _plan(args)
    if not (schedule := plan.schedule):
        raise UnsupportedError(f"{plan.problem} runs in NumPy, with no kernel: {plan.declined['packed']}")
    # Full tiles come first, and edges after them.
    name = next(iter(schedule.tiling.kernels(plan.problem.mb, plan.problem.oc)))
    return schedule.routines[name], schedule.target.isa


def _plan(args: Namespace) -> Plan:
    shape = benchdnn.parse(" ".join(args.problem))
    # One row of each operand settles the types. The other sizes are only numbers, so they can be huge.
    sample = case.from_shape(args, shape._replace(mb=1, oc=1))
    _, typed = replace(sample, settings=sample.settings | {"target": "numpy", "impl": None}).prepare()
    problem = replace(typed.problem, mb=shape.mb, oc=shape.oc, src_stride=sample.src.nbytes)

    checked = Options.check("numpy", args.threads, args.impl)
    checked = replace(checked, target=selection.resolve(args.target), named=selection.requested(args.target))
    if sample.layer:
        problem, impl = _in_layer(problem, checked, sample)
        return dispatch.plan_for(problem, checked, impl)
    transposed = {"direct": True, "dot": False}.get(checked.impl or "", args.transposed)
    return dispatch.plan_for(layouts.in_place(problem, transposed=transposed), checked)


def _in_layer(problem: Problem, checked: Options, sample: case.Case) -> tuple[Problem, str | None]:
    """The problem once a layer has arranged its weights, and the layer's implementation."""
    try:
        way = layouts.packing_way(checked.target, problem.weights)
    except UnsupportedError:
        return problem, None  # the planner will say why
    weights = Weights(sample.wei, (problem.oc, problem.ic), problem.weights, problem.format)
    impl = checked.impl if checked.impl in GENERATED else arrange.choose_impl(weights, checked.target, way)
    if impl == "packed":
        return layouts.in_panels(problem, checked.target), impl
    if problem.weights in QUANTIZED.values():
        return problem, impl
    return layouts.in_place(problem, transposed=impl == "direct"), impl
