"""Every routine that the operations can need on a target: the contents of a bundle."""

from collections.abc import Callable
from functools import partial

from brgemm.isa.capabilities import TABLE, Capability
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.dynamic import QuantizeTensor
from brgemm.primitives.attention import plan as attention
from brgemm.primitives.convolution import plan as convolution
from brgemm.primitives.gemm import inventory as gemm
from brgemm.runtime import job
from brgemm.runtime.guest import Server


def rows(target: Target) -> list[Capability]:
    """The rows of the capability table that have kernels."""
    return [row for row in TABLE.values() if row.on(target).way]


def runtime(target: Target) -> set[Routine]:
    """What belongs to no one operation."""
    server = [Server()] if target.isa.backend.emulated else []
    return {*job.ROUTINES, *job.THREAD_ROUTINES, QuantizeTensor(target.tuning.lmul), *server}


def listings(target: Target) -> list[Callable[[], set[Routine]]]:
    """Functions that list the routines between them. Each can run in a process of its own."""
    operations = runtime, attention.routines, convolution.routines
    products = (partial(gemm.routines, target, row) for row in rows(target))
    return [*(partial(listing, target) for listing in operations), *products]
