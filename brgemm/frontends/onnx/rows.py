"""Layer norm, RMS norm, and the activations that follow no product."""

from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.graph import Graph
from brgemm.frontends.onnx.steps import Context, Spelling, Step
from brgemm.kernels.activations import Activation


def float_type(graph: Graph, name: str, what: str = "input is") -> np.dtype[Any]:
    dtype = graph.dtype(name)
    if dtype is None or dtype not in (np.float32, np.float16):
        kind = "" if dtype is None else f"{dtype.name}, "
        raise UnsupportedError(f"its {what} {kind}not float32 or float16")
    return dtype


def activator(context: Context, activation: Activation, dtype: np.dtype[Any]) -> Callable[[Array], Array]:
    raise UnsupportedError("its activation follows a scale, or a C that is not a row")


def lone_activation(context: Context, spelling: Spelling) -> list[Step]:
    return []
