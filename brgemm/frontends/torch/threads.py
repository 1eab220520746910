"""Runs kernels on as many threads as PyTorch uses, and on those very threads if they are OpenMP's."""

import ctypes
import functools
import os

import torch

from brgemm.frontends.torch.sites import Site
from brgemm.runtime import cpus

OMP_PAUSE_SOFT = 1


def count(site: Site) -> int:
    """PyTorch's count for the calling thread, within what was available when the site first met it."""
    wanted, known = torch.get_num_threads(), site.thread_counts
    return known.get(wanted) or known.setdefault(wanted, min(wanted, cpus.available()))


@functools.cache
def team() -> int:
    """PyTorch's GOMP_parallel, or 0. Its threads spin between operators, and would starve ours."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel") or not hasattr(library, "omp_pause_resource_all"):
        return 0
    # The child of a fork would wait for threads that it does not have. So they end, until next needed.
    os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, OMP_PAUSE_SOFT))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
