"""Calls an operation as a public function would, with settings that were checked once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns.tasks import Context, Tensor
from brgemm.primitives.common.operation import Operation
from brgemm.runtime.shortcuts import Shortcuts


def function(operation: Operation[Any, Any]) -> Callable[..., Tensor]:
    """It takes the operands that follow `out`, which is a keyword."""
    known = Shortcuts()

    def run(*operands: Tensor, out: Tensor = None) -> Tensor:
        given = out, *operands
        result = known.run(given)
        return operation.run(given, known) if result is None else result

    return run


def kernel(
    context: Context, operation: Operation[Any, Any], *types: np.dtype[Any] | None
) -> Callable[..., Tensor]:
    """As `function`, shared by equal operations. Raises UnsupportedError if NumPy would do the work.

    `types` are those of the operands, with None for one that is absent.
    """
    key = operation, *map(str, types)
    if key not in context.kernels:
        trial = [None if dtype is None else np.ones((2, 2), dtype) for dtype in types]
        if reason := operation.explain(None, *trial).reason:
            raise UnsupportedError(reason)
        context.kernels[key] = function(operation)
    found: Callable[..., Tensor] = context.kernels[key]
    return found
