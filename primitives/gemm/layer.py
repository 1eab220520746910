"""`InnerProduct`: a fully connected layer that packs its weights once."""

import os
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from numpy import ndarray

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike, Tensor
from brgemm.errors import BrgemmError, choice
from brgemm.isa.capabilities import QUANTIZED
from brgemm.isa.elements import element
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import dispatch
from brgemm.primitives.gemm.arrange import arrange, typical_src
from brgemm.primitives.gemm.checks import check_call, never_overflows
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights import storage
from brgemm.primitives.weights.quantize import quantized
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.primitives.weights.stored import Weights, zero_operand
from brgemm.runtime import shortcuts
from brgemm.runtime.native import native
from brgemm.tensors import borrow, torch_of

UNCHECKED = False  # stands for an operand that no shortcut may take


class CallKeywords(TypedDict, total=False):
    """The keyword arguments of a layer's call."""

    mul: ArrayLike | None
    add: ArrayLike | None
    scale: ArrayLike | None
    src_zero_point: ArrayLike | None


class InnerProduct:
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
        options = Options.check(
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
            weights = wei.stored().with_bias(bias, np.dtype(np.float32)).requantized(**integers)
        else:
            weights = Weights.check(wei, bias, **integers, list_type=arrays.float_type(wei, bias))
            arrays.copyable("wei", weights.data)
        if weights.bias is not None:
            weights = replace(weights, bias=weights.bias.copy())
        if kind:
            weights = quantized(weights, kind, options)
        weights.check_compute(options.compute)
        self._adopt(weights, options, owned=weights.type in QUANTIZED.values())

    def _adopt(self, weights: Weights, options: Options, *, owned: bool) -> None:
        self._options = options
        self._weights, self._impl = arrange(weights, options, owned=owned)
        self._zero = zero_operand(weights.src_zero_point)
        self._takes_any_zero = element(weights.type).is_byte and never_overflows(weights.ic, weights.bias)
        self._tensor_types: set[object] = set()  # of src, that have given a result of the same type
        # Calls with a zero point of their own pass other checks, so they have their own table.
        self._shortcuts = self._own_zero_shortcuts = shortcuts.NONE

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
    ) -> Array | Tensor:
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
            if type(src) is not ndarray and out is None and torch_of(src):
                return self._on_tensor(src, mul, add)
            operands: tuple[Any, ...] = out, src, mul, add, self._zero  # the first of the driver's Operands
            result = self._shortcuts.run(operands)
        else:
            operands = (
                out,
                src,
                mul,
                add,
                self._safe_zero(src, src_zero_point) if scale is None else UNCHECKED,
            )
            result = self._own_zero_shortcuts.run(operands)
        if result is not None:
            return result

        weights = self._weights.requantized(scale=scale, src_zero_point=src_zero_point)
        call = check_call(src, weights, self._options, out=out, mul=mul, add=add)
        known = self._shortcuts if src_zero_point is None else self._own_zero_shortcuts
        if learnt := dispatch.learn(known, operands, call, self._options, self._impl):
            if src_zero_point is None:
                self._shortcuts = learnt
            else:
                self._own_zero_shortcuts = learnt
            if (result := learnt.run(operands)) is not None:
                return result
        return arrays.returned(dispatch.execute(call, self._options, self._impl), like=src, out=out)

    def _safe_zero(self, src: object, zero_point: object) -> Array | bool | None:
        """A call's own zero point as an operand, or UNCHECKED if only the full checks can judge it."""
        if not isinstance(zero_point, ndarray | np.generic) or type(src) is not ndarray:
            return UNCHECKED
        in_range = zero_point.size == 1 and zero_point.dtype == src.dtype and src.dtype.char in "bB"
        return zero_operand(zero_point.item()) if in_range and self._takes_any_zero else UNCHECKED

    def use_team(self, team: int) -> None:
        """Run this thread's calls through the OpenMP GOMP_parallel at `team`, or for 0 on the pool."""
        native().use_team(team)

    def variant(self, *, bias: ArrayLike | None, threads: int | None, activation: Activation) -> Self:
        """A layer that shares these packed weights, with another `bias`, `threads` and `activation`."""
        checked = Options.check(target="numpy", threads=threads, activation=activation)
        layer = type(self).__new__(type(self))
        options = replace(self._options, threads=checked.threads, activation=checked.activation)
        layer._adopt(
            self._weights.with_bias(None if bias is None else arrays.read_whole("bias", bias).copy()),
            options,
            owned=True,
        )
        return layer

    def dequantize(self) -> Array:
        """The weights that the layer multiplies by, as float32 and in the shape that `wei` had."""
        return self._weights.dequantize()

    def _on_tensor(self, src: Any, mul: Any, add: Any) -> Tensor:
        """An offloaded model comes here for every layer, so a repeated call is kept short."""
        if src.dtype in self._tensor_types:
            try:
                out: Tensor = src.new_empty((*src.shape[:-1], self._weights.oc))
                operands = (
                    borrow(out),
                    borrow(src),
                    None if mul is None else borrow(mul),
                    None if add is None else borrow(add),
                    self._zero,
                )
            except (AttributeError, TypeError, RuntimeError):
                pass  # one is not a plain tensor
            else:
                if self._shortcuts.run(operands) is not None:
                    return out
        mul, add = (arrays.view(name, x) if torch_of(x) else x for name, x in (("mul", mul), ("add", add)))
        result: Any = arrays.returned(self(arrays.view("src", src), mul=mul, add=add), like=src)
        if result.dtype == src.dtype:
            self._tensor_types.add(src.dtype)
        return result  # type: ignore[no-any-return]

    def explain(
        self,
        src: ArrayLike,
        out: ArrayLike | None = None,
        *,
        mul: ArrayLike | None = None,
        add: ArrayLike | None = None,
    ) -> Plan:
        """The plan that a call with this `src`, `out`, `mul` and `add` would follow. Nothing is compiled."""
        call = check_call(src, self._weights, self._options, out=out, mul=mul, add=add)
        return dispatch.plan_for(call.problem, self._options, self._impl)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds: weights, bias, scales and zero points."""
        return self._weights.nbytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the packed layer to one file at `path`. If that fails, any old file stays whole."""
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
        """Map the layer that was saved at `path` into memory. It is repacked if it has another layout.

        `threads`, `target` and `impl` are as for a new layer. The file holds the other settings.
        """
        weights, settings = storage.load(path)
        layer = cls.__new__(cls)
        layer._adopt(
            weights, Options.check(target=target, threads=threads, impl=impl, **settings), owned=True
        )
        return layer

    def __getstate__(self) -> dict[str, Any]:
        options = self._options
        where = {"target": options.named, "threads": options.threads, "impl": options.impl}
        return {"records": storage.to_records(self._weights, options), **where}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights, settings = storage.from_records(state["records"])
        options = Options.check(
            target=state["target"], threads=state["threads"], impl=state["impl"], **settings
        )
        self._adopt(weights, options, owned=True)

    def __repr__(self) -> str:
        weights, options = self._weights, self._options
        parts = [
            f"ic={weights.ic}, oc={weights.oc}, {weights.type}",
            *([f"format={weights.format!r}"] if weights.type in QUANTIZED.values() else []),
            *([f"compute={options.compute!r}"] if options.compute else []),
            f"bias={weights.bias is not None}",
            f"activation={options.activation!r}",
            f"target={options.target.name!r}",
            self._runs_on(),
        ]
        return f"InnerProduct({', '.join(parts)})"

    def _runs_on(self) -> str:
        """What would compute one row of the type that the weights were packed for."""
        src = np.zeros(
            (1, self._weights.ic), arrays.dtype_of(typical_src(self._options.target, self._weights.type))
        )
        try:
            plan = self.explain(src)
        except BrgemmError as error:
            return f"no kernels: {error}"
        return f"{plan.impl} kernels" if plan.schedule else f"no kernels, so NumPy: {plan.declined['packed']}"
