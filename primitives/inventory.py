"""Every routine that the operations can need on a target: the contents of a bundle."""

from collections.abc import Callable
from functools import partial

from brgemm.isa.capabilities import TABLE, Capability
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.primitives.attention import append
from brgemm.primitives.attention import plan as attention
from brgemm.primitives.batch import plan as batch
from brgemm.primitives.convolution import inventory as convolution
from brgemm.primitives.gemm import inventory as gemm
from brgemm.primitives.images import operation as images
from brgemm.primitives.rows import inventory as rows
from brgemm.primitives.weights import embedding
from brgemm.runtime import job
from brgemm.runtime.guest import Server
from brgemm.runtime.script import RunScript
from brgemm.runtime.steps import RunSteps


def table_rows(target: Target) -> list[Capability]:
    """The rows of the capability table that have kernels."""
    return [row for row in TABLE.values() if row.on(target).way]


def runtime(target: Target) -> set[Routine]:
    """What belongs to no one operation."""
    server = [Server()] if target.isa.backend.emulated else []
    return {
        *job.ROUTINES,
        *job.THREAD_ROUTINES,
        RunSteps(),
        RunScript(),
        *embedding.routines(target),
        *server,
    }


def listings(target: Target, poorer: Target | None = None) -> list[Callable[[], set[Routine]]]:
    """Functions that list the routines between them. Each can run in a process of its own.

    `poorer` is the same target with fewer extensions. What that one needs too may be left out.
    """
    changed = {
        row.weights for row in TABLE.values() if not poorer or row.on(target).way != row.on(poorer).way
    }
    products = [partial(gemm.routines, target, row) for row in table_rows(target) if row.weights in changed]
    operations = (
        runtime,
        rows.routines,
        attention.routines,
        append.routines,
        convolution.routines,
        batch.routines,
        images.routines,
    )
    return [*(partial(listing, target) for listing in operations), *products]
