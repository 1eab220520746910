"""`InnerProduct`: a fully connected layer that packs its weights once."""

from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy import ndarray

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike
from brgemm.errors import choice
from brgemm.isa.capabilities import QUANTIZED
from brgemm.isa.elements import element
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.arrange import arrange, typical_src
from brgemm.primitives.gemm.operation import LayerProduct, RequantizedProduct, ShiftedProduct, check_options
from brgemm.primitives.gemm.plan import IMPLS, Plan
from brgemm.primitives.weights import storage
from brgemm.primitives.weights.embedding import Embedding
from brgemm.primitives.weights.packed_layer import PackedLayer
from brgemm.primitives.weights.quantize import quantized
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.primitives.weights.stored import Weights, zero_operand
from brgemm.primitives.weights.sums import never_overflows
from brgemm.runtime.shortcuts import Shortcuts


class CallKeywords(TypedDict, total=False):
    """The keyword arguments of a layer's call."""

    mul: ArrayLike | None
    add: ArrayLike | None
    scale: ArrayLike | None
    src_zero_point: ArrayLike | None


class InnerProduct(PackedLayer[Weights]):
    """`layer(src)` is `activation(src @ wei.T + bias)`, for any batch size and from any thread.

    The layer owns a copy of its weights, packed for its target.

    Args:
        wei: (OC, IC). With 3 to 5 dimensions, both it and src are flattened after axis 0.
            Or `QuantizedWeights`, whose values are used exactly.
        bias: (OC,).
        quantize: "int8" or "int4" keeps float weights in that many bits.
        compute: "int8" rounds src to 8 bits in each call, 16 or 32 values at a time, which is faster and
            adds an error of about 0.5%. It needs `quantize`, or `QuantizedWeights` with integer levels.
        threads, target, impl, activation, out_dtype: As for `inner_product`.
        scale, src_zero_point, wei_zero_point, out_zero_point: For 8-bit operands, as for `inner_product`.
    """

    _IMPLS = IMPLS

    def __init__(
        self,
        wei: ArrayLike | QuantizedWeights,
        bias: ArrayLike | None = None,
        *,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
        activation: Activation = None,
        quantize: str | None = None,
        compute: str | None = None,
        out_dtype: DTypeLike | None = None,
        scale: ArrayLike | None = None,
        src_zero_point: ArrayLike | None = None,
        wei_zero_point: ArrayLike | None = None,
        out_zero_point: ArrayLike | None = None,
    ) -> None:
        recording.note_new_layer(self, wei, bias, scale, src_zero_point, wei_zero_point)
        options = check_options(
            target=target,
            threads=threads,
            impl=impl,
            activation=activation,
            out_dtype=out_dtype,
            out_zero_point=out_zero_point,
            compute=compute,
        )
        kind = None if quantize is None else choice("quantize", quantize, QUANTIZED)
        integers = {"scale": scale, "zero_point": wei_zero_point, "src_zero_point": src_zero_point}
        if isinstance(wei, QuantizedWeights):
            weights = wei.stored().with_bias(bias, arrays.FLOAT32).requantized(**integers)
        else:
            weights = Weights.check(wei, bias, **integers, list_type=arrays.float_type(wei, bias))
            arrays.copyable("wei", weights.data)
        if weights.bias is not None:
            weights = replace(weights, bias=weights.bias.copy())
        if kind:
            weights = quantized(weights, kind, options)
        weights.check_compute(options.compute)
        self._adopt(weights, options, owned=weights.type in QUANTIZED.values())

    def _adopt(self, weights: Weights, options: Options, *, owned: bool = True) -> None:
        self._options = options
        self._weights, impl = arrange(weights, options, owned=owned)
        self._product = LayerProduct(options, self._weights, impl)
        self._zero = zero_operand(weights.src_zero_point)
        self._takes_any_zero = element(weights.type).is_byte and never_overflows(weights.ic, weights.bias)
        self._shortcuts = Shortcuts()
        self._own_zero_shortcuts = Shortcuts()  # for calls with a zero point, which pass other checks
        self._embedding = Embedding(options, self._weights)
        self._lookup_shortcuts = Shortcuts()

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, src: AnyTensor, out: ArrayLike | None = None, **keywords: Unpack[CallKeywords]
    ) -> AnyTensor: ...
    @overload
    def __call__(
        self, src: ArrayLike, out: ArrayLike | None = None, **keywords: Unpack[CallKeywords]
    ) -> Array: ...
    def __call__(
        self,
        src: ArrayLike,
        out: ArrayLike | None = None,
        *,
        mul: ArrayLike | None = None,
        add: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        src_zero_point: ArrayLike | None = None,
    ) -> Any:
        """`activation(src @ wei.T + bias) * mul + add`.

        Args:
            src: (..., IC).
            out: Takes the result. It may overlap an input.
            mul, add: Broadcast to the result.
            scale, src_zero_point: Replace the layer's, for 8-bit src that is quantised afresh each time.

        Returns:
            `out` if it is given, a tensor if `src` is one, and otherwise an ndarray.
        """
        if scale is src_zero_point is None:
            given = out, src, mul, add, self._zero
            known = self._shortcuts
            if (result := known.run(given)) is not None or (
                result := known.run_on_tensors(given)
            ) is not None:
                return result
            return self._product.run(given, known)

        if scale is None and self._is_safe_zero(src, src_zero_point) and not recording.thread.recorder:
            given = out, src, mul, add, zero_operand(src_zero_point.item())  # type: ignore[union-attr]
            if (result := self._own_zero_shortcuts.run(given)) is not None:
                return result
            weights = self._weights.requantized(scale=None, src_zero_point=src_zero_point)
            return replace(self._product, weights=weights).run(given, self._own_zero_shortcuts)
        product = RequantizedProduct(self._options, self._weights, self._product.impl, self._product.unpacked)
        return product.run((out, src, mul, add, src_zero_point, scale))

    def _shifted(self) -> ShiftedProduct:
        """For a front end whose programs compute src's zero point."""
        assert self._takes_any_zero
        return ShiftedProduct(self._options, self._weights, self._product.impl)

    def _is_safe_zero(self, src: object, zero_point: object) -> bool:
        """Whether a call's own zero point passes the checks whatever its value."""
        if not isinstance(zero_point, ndarray | np.generic) or type(src) is not ndarray:
            return False
        in_range = zero_point.size == 1 and zero_point.dtype == src.dtype and src.dtype.char in "bB"
        return in_range and self._takes_any_zero

    @overload
    def lookup(self, indices: AnyTensor, out: ArrayLike | None = None) -> AnyTensor: ...  # type: ignore[overload-overlap]
    @overload
    def lookup(self, indices: ArrayLike, out: ArrayLike | None = None) -> Array: ...
    def lookup(self, indices: ArrayLike, out: ArrayLike | None = None) -> Any:
        """Rows of the weights as float32, read from the packed copy: an embedding, tied or not.

        Args:
            indices: Integers from 0 to OC - 1, of any type and shape.
            out: Takes the result, which has the shape of `indices` and then IC.
        """
        given = out, indices
        known = self._lookup_shortcuts
        if (result := known.run(given)) is not None or (result := known.run_on_tensors(given)) is not None:
            return result
        return self._embedding.run(given, known)

    def explain(
        self,
        src: ArrayLike,
        out: ArrayLike | None = None,
        *,
        mul: ArrayLike | None = None,
        add: ArrayLike | None = None,
    ) -> Plan:
        """The plan that a call with this `src`, `out`, `mul` and `add` would follow. Nothing is compiled."""
        return self._product.describe(out, src, mul, add, None)

    def _to_records(self) -> list[Array]:
        return storage.to_records(self._weights, self._options)

    _from_records = staticmethod(storage.from_records)

    def _summary(self) -> list[str]:
        weights = self._weights
        compute = self._options.compute
        return [
            f"ic={weights.ic}, oc={weights.oc}, {weights.type}",
            *([f"format={weights.format!r}"] if weights.type in QUANTIZED.values() else []),
            *([f"compute={compute!r}"] if compute else []),
            f"bias={weights.bias is not None}",
        ]

    def _runs_on(self) -> str:
        type = typical_src(self._options.target, self._weights.type)
        plan = self.explain(np.zeros((1, self._weights.ic), arrays.dtype_of(type)))
        return f"{plan.impl} kernels" if plan.job_plan else f"no kernels, so NumPy: {plan.declined['packed']}"
