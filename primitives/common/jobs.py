"""From a plan to a job; or to NumPy, where there are no kernels."""

from collections.abc import Callable
from typing import TypeVar

from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import Way
from brgemm.isa.targets import Target
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import JobPlan
from brgemm.runtime import selection
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job

T = TypeVar("T")


def with_kernels(options: Options, find_way: Callable[[], Way], make: Callable[[Way], T]) -> T | Fallback:
    """What `make` gives; or if either function raises UnsupportedError, the reason for using NumPy.

    NumPy never stands in when `impl=` rules it out, nor for a named target that has a way but cannot run it.
    """
    if options.impl == "numpy":
        return Fallback("numpy was chosen by impl=", requested=True)
    way = None
    try:
        way = find_way()
        return make(way)
    except UnsupportedError as error:
        if options.impl or (options.named and way):
            raise
        return Fallback(str(error), requested=bool(options.named and not options.target.isa.arch))


def loadable(plan: JobPlan, target: Target) -> JobPlan:
    """`plan`, unless one of its routines is neither stored nor can be compiled."""
    cache.require(plan.routines, target.isa)
    return plan


def load(plan: JobPlan, way: Way, options: Options, cpus: int) -> Job:
    """Loads the code of a plan that was made for so many `cpus`."""
    isa = options.target.isa
    machine = selection.machine(options.target, way)

    def address(routine: Routine | None) -> int:
        return machine.address(routine, isa) if routine else 0

    work = plan.work
    on_unit = plan.parameters(lambda x: address(x and x.for_matrix_unit())) if work.matrix_unit else b""
    return Job(
        machine, isa, work, plan.parameters(address), limit=options.threads, cpus=cpus, on_unit=on_unit
    )
