"""Fully connected layers on batch-reduce GEMM kernels, generated at run time for RISC-V Vector and AVX2."""

from brgemm.activations import Clamp, LeakyRelu
from brgemm.descriptor import Descriptor
from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.kernels import Kernel, kernel
from brgemm.primitives.inner_product import explain, inner_product
from brgemm.primitives.layer import InnerProduct
from brgemm.primitives.matmul import matmul
from brgemm.primitives.plan import Plan
from brgemm.selection import capabilities, host, targets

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
