"""Layers on batch-reduce GEMM kernels, generated at run time for RISC-V Vector and x86-64.

Beside the names below, these take over whole models. Each imports its framework when it is first used.

    offload(model)          a PyTorch model
    OnnxSession(path)       an ONNX model, in place of onnxruntime.InferenceSession
    offload_relax(module)   a module of TVM's Relax
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from brgemm import moved, once
from brgemm.errors import BrgemmError, ExecutionError, FallbackWarning, InvalidArgumentError, UnsupportedError
from brgemm.kernels.micro.activations import Clamp, LeakyRelu
from brgemm.kernels.micro.descriptor import Descriptor
from brgemm.primitives.attention.function import attention, explain_attention
from brgemm.primitives.batch.kernel import Kernel, kernel
from brgemm.primitives.convolution.layer import Convolution
from brgemm.primitives.gemm.inner_product import explain, inner_product
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.primitives.gemm.matmul import matmul
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.runtime.selection import capabilities, host, targets

if TYPE_CHECKING:
    from brgemm.frontends.onnx import OnnxSession as OnnxSession
    from brgemm.frontends.relax import offload_relax as offload_relax
    from brgemm.frontends.torch import offload as offload

__version__ = "0.2.0"
__all__ = [
    "BrgemmError",
    "Clamp",
    "Convolution",
    "Descriptor",
    "ExecutionError",
    "FallbackWarning",
    "InnerProduct",
    "InvalidArgumentError",
    "Kernel",
    "LeakyRelu",
    "Plan",
    "QuantizedWeights",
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
# These import a framework, so they load on first use, and `import *` leaves them out. Each has its front end,
# and then the packages that it needs, of which the first has the name of the extra.
_FRONT_ENDS = {
    "offload": ("torch", "torch"),
    "OnnxSession": ("onnx", "onnx", "onnxruntime"),
    "offload_relax": ("relax", "tvm"),
}

moved.install()


def __dir__() -> list[str]:
    """Tools read every name that is listed, so one whose framework is missing is left out."""
    usable = [name for name, (_, *packages) in _FRONT_ENDS.items() if all(map(find_spec, packages))]
    return sorted({*globals(), *usable})


def __getattr__(name: str) -> Any:
    if name not in _FRONT_ENDS:
        raise AttributeError(f"module 'brgemm' has no attribute {name!r}")
    front_end, extra, *_ = _FRONT_ENDS[name]
    try:
        return getattr(once.module(f"brgemm.frontends.{front_end}"), name)
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"brgemm.{name} needs {error.name}: install the `{extra}` extra") from error
