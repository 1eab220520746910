"""One way to call each of the operations on rows."""

from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.frontends.torch.sites import Declined
from brgemm.kernels.micro.activations import Activation, split
from brgemm.primitives.rows import functions


class Rows:
    """`choices` are threads and target. Where there is no kernel, a call raises UnsupportedError."""

    def __init__(
        self, operation: Activation, *, eps: float, weight_offset: float = 0, **choices: Any
    ) -> None:
        self.operation = split(operation)[0]
        self._which = operation
        self._eps = eps
        self._offset = weight_offset
        self._choices = choices

    def __call__(self, src: Array, other: Any, bias: Any, out: Array) -> None:
        name, choices = self.operation, {"out": out, "impl": "jit", **self._choices}
        if any(x is not None and x.dtype != src.dtype for x in (other, bias)):
            raise Declined("its types do not match")
        if self._offset and other is not None:
            other = arrays.cast(other, arrays.FLOAT32) + np.float32(self._offset)
        if name == "layer_norm":
            functions.layer_norm(src, other, bias, self._eps, **choices)
        elif name == "rms_norm":
            functions.rms_norm(src, other, self._eps, **choices)
            if bias is not None:
                functions.combine("add", out.copy(), bias, **choices)
        elif name == "softmax":
            functions.softmax(src, **choices)
        elif name == "scale_rows":
            scaled = functions.combine("multiply", src, other[:, None], **{**choices, "out": None})
            functions.combine("add", scaled, bias[:, None], **choices)
        elif name in ("add", "multiply"):
            functions.combine(name, src, other, **choices)
        else:
            functions.activate(src, self._which, **choices)
