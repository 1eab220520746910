"""`InnerProduct`: a fully connected layer that packs its weights once."""

import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy import ndarray

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import choice, invalid
from brgemm.isa.capabilities import BYTES, FLOATS, QUANTIZED
from brgemm.kernels.activations import Activation
from brgemm.primitives.gemm import dispatch, storage
from brgemm.primitives.gemm.arrange import arrange
from brgemm.primitives.gemm.checks import check_call
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.gemm.quantize import quantize as quantize_rows
from brgemm.primitives.gemm.weights import Options, Weights, zero_operand
from brgemm.runtime import shortcuts

ALWAYS_EXACT_IC = (2**31 - 1) // 255**2  # whatever the zero points


class InnerProduct:
    """`layer(src)` is `activation(src @ wei.T + bias)`, for any batch size and from any thread.

    The layer owns a copy of its weights. `quantize` ("int8" or "int4") keeps float weights in fewer bits.
    The other options are those of `inner_product`.
    """

    def __init__(
        self,
        wei: Any,
        bias: Any = None,
        *,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
        activation: Activation = None,
        quantize: str | None = None,
        out_dtype: Any = None,
        scale: Any = None,
        src_zero_point: Any = None,
        wei_zero_point: Any = None,
        out_zero_point: Any = None,
    ) -> None:
        options = Options.check(target, threads, impl, activation, out_dtype, out_zero_point)
        weights = Weights.check(
            wei, bias, scale, wei_zero_point, src_zero_point, arrays.float_type(wei, bias)
        )
        if weights.bias is not None:
            weights = replace(weights, bias=weights.bias.copy())
        if quantize is not None:
            weights = _quantized(weights, choice("quantize", quantize, QUANTIZED))
        self._adopt(weights, options, owned=quantize is not None)

    def _adopt(self, weights: Weights, options: Options, *, owned: bool) -> None:
        self._options = options
        self._weights, self._impl = arrange(weights, options, owned=owned)
        self._shortcuts, self._zero = shortcuts.NONE, zero_operand(weights.src_zero_point)

    def __call__(
        self,
        src: Any,
        out: Any = None,
        *,
        mul: Any = None,
        add: Any = None,
        scale: Any = None,
        src_zero_point: Any = None,
    ) -> Any:
        """`activation(src @ wei.T + bias) * mul + add`.

        For 8-bit src that is quantised afresh each time, `scale` and `src_zero_point` replace the layer's.
        """
        if (
            type(src) is not ndarray
            and out is scale is src_zero_point is None
            and (torch := arrays.torch_of(src))
        ):
            return arrays.to_tensor(torch, self._on_tensor(torch, src, mul, add))

        zero = self._zero if src_zero_point is None else self._safe_zero(src, src_zero_point)
        operands = out, src, mul, add, zero
        if scale is None and (result := self._shortcuts.run(operands)) is not None:
            return result

        weights = self._weights.requantized(scale, None, src_zero_point)
        call = check_call(src, weights, self._options, out, mul, add)
        if scale is None and (
            known := dispatch.learn(self._shortcuts, operands, call, self._options, self._impl)
        ):
            self._shortcuts = known
            if (result := known.run(operands)) is not None:
                return result
        result, _ = dispatch.execute(call, self._options, self._impl)
        return arrays.like(src, result) if out is None else out

    def _safe_zero(self, src: Any, zero_point: Any) -> Array | bool | None:
        """A call's own zero point as an operand, or False if only the full checks can judge it."""
        if not isinstance(zero_point, ndarray | np.generic) or type(src) is not ndarray:
            return False
        in_range = zero_point.size == 1 and zero_point.dtype == src.dtype and src.dtype.char in "bB"
        exact = self._weights.type in BYTES and self._weights.ic <= ALWAYS_EXACT_IC
        return zero_operand(zero_point.item()) if in_range and exact else False

    def use_team(self, team: int) -> None:
        """For `offload`: run on an OpenMP runtime's threads. See `Options.team`; it is not saved."""
        self._options, self._shortcuts = replace(self._options, team=team), shortcuts.NONE

    def _on_tensor(self, torch: Any, src: Any, mul: Any, add: Any) -> Any:
        """An offloaded model comes here for every layer, so a repeated float32 call is kept short."""
        if src.dtype is torch.float32:
            try:
                operands = (
                    None,
                    src.numpy(),
                    mul if mul is None else mul.numpy(),
                    add if add is None else add.numpy(),
                    self._zero,
                )
            except (AttributeError, TypeError, RuntimeError):
                pass  # one is not a tensor that NumPy can view as it is
            else:
                if (result := self._shortcuts.run(operands)) is not None:
                    return result
        mul, add = (
            arrays.view(name, x) if arrays.torch_of(x) else x for name, x in (("mul", mul), ("add", add))
        )
        return self(arrays.view("src", src), mul=mul, add=add)

    def explain(self, src: Any, out: Any = None, *, mul: Any = None, add: Any = None) -> Plan:
        """The plan that this call would follow. Nothing is compiled or run."""
        call = check_call(src, self._weights, self._options, out, mul, add)
        return dispatch.plan_for(call.problem, self._options, self._impl)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds: weights, bias, scales and zero points."""
        weights = self._weights
        return sum(
            x.nbytes for x in (weights.data, weights.bias, weights.scale, weights.zero_point) if x is not None
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the packed layer to one file. If that fails, any old file stays whole."""
        storage.save(path, self._weights, self._options)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
    ) -> Self:
        """Map a saved layer into memory. It is repacked if it was saved for another layout."""
        weights, settings = storage.load(path)
        layer = cls.__new__(cls)
        layer._adopt(weights, Options.check(target, threads, impl, **settings), owned=True)
        return layer

    def __getstate__(self) -> dict[str, Any]:
        options = self._options
        where = {"target": options.named, "threads": options.threads, "impl": options.impl}
        return {"records": storage.to_records(self._weights, options), **where}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights, settings = storage.from_records(state["records"])
        self._adopt(
            weights, Options.check(state["target"], state["threads"], state["impl"], **settings), owned=True
        )

    def __repr__(self) -> str:
        weights, target = self._weights, self._options.target.name
        return f"InnerProduct(ic={weights.ic}, oc={weights.oc}, {weights.type}, target={target!r})"


def _quantized(weights: Weights, kind: str) -> Weights:
    if weights.type not in (*FLOATS, "float64"):
        raise invalid("quantize", kind, f"needs float weights, and wei is {weights.type}")
    rows, scale = quantize_rows(weights.data, kind)
    bias = weights.bias
    if bias is not None and weights.type == "float64" == bias.dtype.name:
        bias = bias.astype(np.float32)  # asking to quantise is asking to narrow
    format = "int8" if kind == "int8" else "int4x64"
    return replace(weights, data=rows, type=QUANTIZED[kind], format=format, scale=scale, bias=bias)
