"""Layers on batch-reduce GEMM kernels, generated at run time for RISC-V Vector and x86-64.

Beside the names below, these take over whole models. Each imports its framework when it is first used.

    offload(model)          a PyTorch model
    torch_backend           the same, as torch.compile(model, backend="brgemm")
    OnnxSession(path)       an ONNX model, in place of onnxruntime.InferenceSession
    offload_relax(module)   a module of TVM's Relax
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from brgemm import moved, once
from brgemm.errors import (
    BrgemmError,
    ExecutionError,
    FallbackWarning,
    InvalidArgumentError,
    TraceError,
    UnsupportedError,
)
from brgemm.runtime import cpus as _cpus  # noqa: F401

if TYPE_CHECKING:
    from brgemm.frontends.onnx import OnnxSession as OnnxSession
    from brgemm.frontends.relax import offload_relax as offload_relax
    from brgemm.frontends.torch import offload as offload
    from brgemm.frontends.torch.compiled.backend import torch_backend as torch_backend
    from brgemm.graph.function import program as program
    from brgemm.kernels.micro.activations import Clamp as Clamp
    from brgemm.kernels.micro.activations import HardSigmoid as HardSigmoid
    from brgemm.kernels.micro.activations import LeakyRelu as LeakyRelu
    from brgemm.kernels.micro.descriptor import Descriptor as Descriptor
    from brgemm.primitives.attention.cache import KVCache as KVCache
    from brgemm.primitives.attention.function import attention as attention
    from brgemm.primitives.attention.function import explain_attention as explain_attention
    from brgemm.primitives.batch.kernel import Kernel as Kernel
    from brgemm.primitives.batch.kernel import kernel as kernel
    from brgemm.primitives.convolution.layer import Convolution as Convolution
    from brgemm.primitives.gemm.inner_product import explain as explain
    from brgemm.primitives.gemm.inner_product import inner_product as inner_product
    from brgemm.primitives.gemm.layer import InnerProduct as InnerProduct
    from brgemm.primitives.gemm.matmul import matmul as matmul
    from brgemm.primitives.gemm.plan import Plan as Plan
    from brgemm.primitives.images.functions import adaptive_pool as adaptive_pool
    from brgemm.primitives.images.functions import average_pool as average_pool
    from brgemm.primitives.images.functions import max_pool as max_pool
    from brgemm.primitives.images.functions import pad as pad
    from brgemm.primitives.images.functions import resize as resize
    from brgemm.primitives.rows.functions import activate as activate
    from brgemm.primitives.rows.functions import layer_norm as layer_norm
    from brgemm.primitives.rows.functions import rms_norm as rms_norm
    from brgemm.primitives.rows.functions import rope as rope
    from brgemm.primitives.rows.functions import softmax as softmax
    from brgemm.primitives.weights.quantized_weights import QuantizedWeights as QuantizedWeights
    from brgemm.runtime.selection import capabilities as capabilities
    from brgemm.runtime.selection import host as host
    from brgemm.runtime.selection import targets as targets

__version__ = "0.2.0"
# The module of each public name, which loads when the name is first used. Type checkers read the list above.
_HOMES = {
    "Clamp": "kernels.micro.activations",
    "HardSigmoid": "kernels.micro.activations",
    "LeakyRelu": "kernels.micro.activations",
    "Descriptor": "kernels.micro.descriptor",
    "program": "graph.function",
    "KVCache": "primitives.attention.cache",
    "attention": "primitives.attention.function",
    "explain_attention": "primitives.attention.function",
    "Kernel": "primitives.batch.kernel",
    "kernel": "primitives.batch.kernel",
    "Convolution": "primitives.convolution.layer",
    "explain": "primitives.gemm.inner_product",
    "inner_product": "primitives.gemm.inner_product",
    "InnerProduct": "primitives.gemm.layer",
    "matmul": "primitives.gemm.matmul",
    "Plan": "primitives.gemm.plan",
    "activate": "primitives.rows.functions",
    "layer_norm": "primitives.rows.functions",
    "rms_norm": "primitives.rows.functions",
    "rope": "primitives.rows.functions",
    "softmax": "primitives.rows.functions",
    "adaptive_pool": "primitives.images.functions",
    "average_pool": "primitives.images.functions",
    "max_pool": "primitives.images.functions",
    "pad": "primitives.images.functions",
    "resize": "primitives.images.functions",
    "QuantizedWeights": "primitives.weights.quantized_weights",
    "capabilities": "runtime.selection",
    "host": "runtime.selection",
    "targets": "runtime.selection",
}
__all__ = [
    "BrgemmError",
    "ExecutionError",
    "FallbackWarning",
    "InvalidArgumentError",
    "TraceError",
    "UnsupportedError",
]
__all__ += list(_HOMES)
# These import a framework, so `import *` leaves them out. Each has its front end, and then the package that
# it needs, which is also the name of the extra.
_FRONT_ENDS = {
    "offload": ("torch", "torch"),
    "torch_backend": ("torch.compiled.backend", "torch"),
    "OnnxSession": ("onnx", "onnx"),
    "offload_relax": ("relax", "tvm"),
}

moved.install()


def __dir__() -> list[str]:
    """Tools read every name that is listed, so one whose framework is missing is left out."""
    usable = [name for name, (_, package) in _FRONT_ENDS.items() if find_spec(package)]
    return sorted({*globals(), *_HOMES, *usable})


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = globals()[name] = getattr(once.module(f"brgemm.{_HOMES[name]}"), name)
        return value
    if name not in _FRONT_ENDS:
        raise AttributeError(f"module 'brgemm' has no attribute {name!r}")
    front_end, extra = _FRONT_ENDS[name]
    try:
        return getattr(once.module(f"brgemm.frontends.{front_end}"), name)
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"brgemm.{name} needs {error.name}: install the `{extra}` extra") from error
