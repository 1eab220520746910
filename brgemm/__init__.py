"""Fully connected layers on batch-reduce GEMM kernels, generated at run time for RISC-V Vector and AVX2."""

import importlib
from typing import TYPE_CHECKING, Any

from brgemm import moved
from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.kernels.activations import Clamp, LeakyRelu
from brgemm.kernels.descriptor import Descriptor
from brgemm.primitives.attention.function import attention, explain_attention
from brgemm.primitives.batch_reduce import Kernel, kernel
from brgemm.primitives.convolution.layer import Convolution
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.inner_product import explain, inner_product
from brgemm.primitives.layer import InnerProduct
from brgemm.primitives.matmul import matmul
from brgemm.runtime.selection import capabilities, host, targets

if TYPE_CHECKING:
    from brgemm.frontends.onnx import OnnxSession as OnnxSession
    from brgemm.frontends.torch import offload as offload

__version__ = "0.1.0"
__all__ = [
    "BrgemmError",
    "Clamp",
    "Convolution",
    "Descriptor",
    "ExecutionError",
    "InnerProduct",
    "InvalidArgumentError",
    "Kernel",
    "LeakyRelu",
    "Plan",
    "UnsupportedError",
    "attention",
    "capabilities",
    "explain",
    "explain_attention",
    "host",
    "inner_product",
    "kernel",
    "matmul",
    "targets",
]
# These import a framework, so they load on first use, and `import *` leaves them out.
_EXTRAS = {"offload": "torch", "OnnxSession": "onnx"}

moved.install()


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXTRAS})


def __getattr__(name: str) -> Any:
    if name not in _EXTRAS:
        raise AttributeError(f"module 'brgemm' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"brgemm.frontends.{_EXTRAS[name]}"), name)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"brgemm.{name} needs {error.name}: install the `{_EXTRAS[name]}` extra"
        ) from error
