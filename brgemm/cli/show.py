"""`explain`, `ir` and `asm`: a problem's plan and its kernel, for any target and with nothing run."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from brgemm.cli import benchdnn, case, options
from brgemm.errors import UnsupportedError
from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.jit import compiler
from brgemm.jit.routine import Routine
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import arrange
from brgemm.primitives.gemm.inner_product import RawProduct
from brgemm.primitives.gemm.operation import check_options
from brgemm.primitives.gemm.plan import GENERATED, Plan
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.layout import dense
from brgemm.runtime import selection


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("problem", nargs="+", help=options.PROBLEM)
    options.add(parser, options.CALL)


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
    if not (job_plan := plan.job_plan):
        raise UnsupportedError(f"{plan.problem} runs in NumPy, with no kernel: {plan.declined['packed']}")
    tallest = next(iter((job_plan.kernels or job_plan.tail_kernels).values()))
    return tallest, job_plan.target.isa


def _plan(args: Namespace) -> Plan:
    shape = benchdnn.parse(" ".join(args.problem))
    # One row of each operand settles the types. The other sizes are only numbers, so they can be huge.
    sample = case.from_shape(args, shape._replace(mb=1, oc=1))
    _, typed = replace(sample, settings=sample.settings | {"target": "numpy", "impl": None}).prepare()
    problem = replace(typed.problem, mb=shape.mb, oc=shape.oc, src_stride=sample.src.nbytes)

    checked = check_options(target="numpy", threads=args.threads, impl=args.impl)
    checked = replace(checked, target=selection.resolve(args.target), named=selection.requested(args.target))
    impl = _layer_impl(problem, checked) if sample.layer else None
    panels = impl == "packed" and arrange.layer_panels(
        checked.target, problem.weights, problem.format, problem.compute, zero_points=False
    )
    if panels and arrange.suits_src(panels.format, problem.src):
        problem = replace(problem, layouts=(panels,))
    elif problem.weights in ELEMENTS:
        transposed = {"direct": True, "dot": False}.get(impl or checked.impl or "", args.transposed)
        problem = replace(problem, layouts=dense(problem.weights, shape.oc, shape.ic, transposed=transposed))
    return RawProduct(checked).describe_problem(replace(problem, layer_impl=impl))


def _layer_impl(problem: Problem, checked: Options) -> str | None:
    """The implementation for which a layer would arrange its weights."""
    try:
        best = arrange.choose_impl(problem.weights, problem.oc, problem.ic, checked.target)
    except UnsupportedError:
        return None  # the planner will say why
    return checked.impl if checked.impl in GENERATED else best
