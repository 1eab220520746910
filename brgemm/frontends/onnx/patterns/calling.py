"""Calls an operation as a public function would, with settings that were checked once."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns.tasks import Context, Tensor
from brgemm.primitives.common import recording
from brgemm.primitives.common.operation import Operation
from brgemm.runtime.shortcuts import Shortcuts

Function = Callable[..., Tensor]
PLANNED_SHAPES = 8  # after which a small call with a new shape is not worth a plan


def function(operation: Operation[Any, Any], if_small: Function | None = None) -> Function:
    """It takes the operands that follow `out`, which is a keyword.

    `if_small` is for an operation that plans anew for each length, as that of a past is new in every run.
    It computes in NumPy if that is quicker than planning, and otherwise gives None.
    """
    known = Shortcuts()
    misses = itertools.count()

    def run(*operands: Tensor, out: Tensor = None) -> Tensor:
        given = out, *operands
        result = known.run(given)
        if result is None and if_small and not recording.thread.recorder and next(misses) >= PLANNED_SHAPES:
            result = if_small(*operands)
        return operation.run(given, known) if result is None else result

    return run


def kernel(
    context: Context,
    operation: Operation[Any, Any],
    *types: np.dtype[Any] | None,
    if_small: Function | None = None,
) -> Function:
    """As `function`, shared by equal operations. Raises UnsupportedError if NumPy would do the work.

    `types` are those of the operands, with None for one that is absent.
    """
    key = operation, *map(str, types)
    if key not in context.kernels:
        trial = [None if dtype is None else np.ones((2, 2), dtype) for dtype in types]
        if reason := operation.explain(None, *trial).reason:
            raise UnsupportedError(reason)
        context.kernels[key] = function(operation, if_small)
    found: Function = context.kernels[key]
    return found
