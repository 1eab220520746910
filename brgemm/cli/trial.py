"""Trials of tunings on this machine: are their kernels exact, and how fast are they?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import numpy as np

from brgemm.cli import timing
from brgemm.cli.benchdnn import Shape
from brgemm.isa.targets import Target, Tuning
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.arrange import arrange
from brgemm.primitives.gemm.inner_product import RawProduct
from brgemm.primitives.gemm.operation import LayerProduct, Product
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime import cpus
from brgemm.runtime.job import Job

# From one row to many, with ragged edges, and whether each is a layer or a one-off call.
WORKLOAD = (
    (Shape(1, 1024, 1024), True),
    (Shape(14, 768, 1500), True),
    (Shape(50, 2000, 328), True),
    (Shape(128, 640, 512), True),
    (Shape(64, 512, 448), False),
)
BURST = 0.004  # seconds: several calls, yet often within one time slice of a busy CPU


class Trial:
    def __init__(self, target: Target) -> None:
        self._target = target
        generator = np.random.default_rng(0)
        self._problems = []
        for (mb, ic, oc), layer in WORKLOAD:
            # Small integers, whose sums are exact in any order.
            src, wei, bias = (
                generator.integers(-4, 5, size).astype("f4") for size in ((mb, ic), (oc, ic), oc)
            )
            expected = np.einsum("mk,nk->mn", src, wei) + bias  # not BLAS, whose threads would spin on
            self._problems.append((src, Weights.check(wei, bias), expected, layer))

    def prepare(self, tuning: Tuning) -> list[Callable[[], object]] | None:
        """The workload's calls, on one thread and on all, each run once. None if a result is wrong."""
        target = replace(self._target, tuning=tuning)
        calls: list[Callable[[], object]] = []
        for threads, (src, raw, expected, layer) in product(sorted({1, cpus.available()}), self._problems):
            options = Options(target=target, named=target.name, threads=threads, impl="jit")
            out = np.full_like(expected, np.nan)
            operation: Product = RawProduct(options)
            given: tuple[object, ...] = out, src, None, None, None, raw.data, raw.bias
            if layer:
                operation = LayerProduct(options, *arrange(raw, options, owned=False))
                given = given[:5]
            call = operation.check(*given)
            binding = operation.bind(call, out.strides)
            job = binding and binding.job
            if not (isinstance(job, Job) and job(call.operands(out)) and np.array_equal(out, expected)):
                return None
            calls.append(partial(job, call.operands(out)))
        return calls


def speeds(workloads: Sequence[list[Callable[[], object]]], seconds: float) -> list[float]:
    """Each workload's speed over the first one's.

    Times are compared within a round, since a machine's speed drifts; the median drops disturbed rounds.
    """
    ratios = []
    for calls in zip(*workloads, strict=True):
        rounds = timing.interleaved(dict(enumerate(calls)), seconds / len(workloads[0]), burst=BURST)
        ratios.append([median(np.divide(rounds[0], times)) for times in rounds.values()])
    return [geometric_mean(column) for column in zip(*ratios, strict=True)]
