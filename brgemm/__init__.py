"""Fully connected layers on batch-reduce GEMM kernels, generated at run time for RISC-V Vector and AVX2."""

import importlib
from typing import TYPE_CHECKING, Any

from brgemm.activations import Clamp, LeakyRelu
from brgemm.descriptor import Descriptor
from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.kernels import Kernel, kernel
from brgemm.primitives.inner_product import explain, inner_product
from brgemm.primitives.layer import InnerProduct
from brgemm.primitives.matmul import matmul
from brgemm.primitives.plan import Plan
from brgemm.selection import capabilities, host, targets

if TYPE_CHECKING:
    from brgemm.primitives.onnx_offload import OnnxSession as OnnxSession
    from brgemm.primitives.torch_offload import offload as offload

__version__ = "0.1.0"
__all__ = [
    "BrgemmError",
    "Clamp",
    "Descriptor",
    "ExecutionError",
    "InnerProduct",
    "InvalidArgumentError",
    "Kernel",
    "LeakyRelu",
    "Plan",
    "UnsupportedError",
    "capabilities",
    "explain",
    "host",
    "inner_product",
    "kernel",
    "matmul",
    "targets",
]
# These import a framework, so they load on first use, and `import *` leaves them out.
_EXTRAS = {"offload": "torch", "OnnxSession": "onnx"}


def __getattr__(name: str) -> Any:
    if name not in _EXTRAS:
        raise AttributeError(f"module 'brgemm' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"brgemm.primitives.{_EXTRAS[name]}_offload"), name)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"brgemm.{name} needs {error.name}: install the `{_EXTRAS[name]}` extra"
        ) from error
