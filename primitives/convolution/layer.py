"""`Convolution`: a 1-D or 2-D convolution layer that packs its weights once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Explanation
from brgemm.primitives.convolution.filters import Filters, check_weights
from brgemm.primitives.convolution.operation import Convolve
from brgemm.primitives.weights.packed_layer import PackedLayer
from brgemm.runtime.shortcuts import Shortcuts


class CallKeywords(TypedDict, total=False):
    """The keyword arguments of a layer's call."""

    scale: ArrayLike | None
    src_zero_point: ArrayLike | None


class Convolution(PackedLayer[Filters]):
    """`conv(src)` is `activation(conv1d or conv2d(src, wei) + bias)`, for any image size and from any thread.

    Shapes and options are PyTorch's. The layer owns a copy of its weights, packed for its target.

    Args:
        wei: (OC, IC / groups, width) or (OC, IC / groups, height, width).
        bias: (OC,).
        stride, dilation: One integer, or one for each spatial axis.
        padding: Zeros at both ends, given in the same way. An axis may have a pair instead: before and after.
            Or "valid" for none, or "same" to keep the size at a stride of 1.
        groups: Each of so many equal parts of the output channels reads its own part of the input channels.
        activation, threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.
        scale, src_zero_point, wei_zero_point, out_dtype, out_zero_point: For 8-bit operands, as for
            `inner_product`. The padding is then `src_zero_point`.
    """

    def __init__(
        self,
        wei: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | str | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Activation = None,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
        out_dtype: DTypeLike | None = None,
        scale: ArrayLike | None = None,
        src_zero_point: ArrayLike | None = None,
        wei_zero_point: ArrayLike | None = None,
        out_zero_point: ArrayLike | None = None,
    ) -> None:
        recording.note_new_layer(self, wei, bias, scale, src_zero_point, wei_zero_point)
        options = Options.check(
            target=target,
            threads=threads,
            impl=impl,
            activation=activation,
            out_dtype=out_dtype,
            out_zero_point=out_zero_point,
        )
        plain = check_weights(
            wei, bias, scale=scale, zero_point=wei_zero_point, src_zero_point=src_zero_point
        )
        filters = Filters.of(
            plain, options.target, stride=stride, padding=padding, dilation=dilation, groups=groups
        )
        self._adopt(filters, options)

    def _adopt(self, weights: Filters, options: Options) -> None:
        self._weights = weights.for_target(options.target)
        self._options = options
        self._operation = Convolve(options, self._weights)
        self._shortcuts = Shortcuts()

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        src: AnyTensor,
        out: ArrayLike | None = None,
        add: ArrayLike | None = None,
        **keywords: Unpack[CallKeywords],
    ) -> AnyTensor: ...
    @overload
    def __call__(
        self,
        src: ArrayLike,
        out: ArrayLike | None = None,
        add: ArrayLike | None = None,
        **keywords: Unpack[CallKeywords],
    ) -> Array: ...
    def __call__(
        self, src: Any, out: Any = None, add: Any = None, *, scale: Any = None, src_zero_point: Any = None
    ) -> Any:
        """`activation(convolution + bias) + add`. Floats keep src's type.

        Args:
            src: (images, IC, [height,] width), or one image without that axis. If its strides put the
                channels last in memory, so do the result's.
            out: Takes the result. It may overlap an input.
            add: Broadcasts to the result.
            scale, src_zero_point: Replace the layer's, for 8-bit src that is quantised afresh each time.

        Returns:
            `out` if it is given, a tensor if `src` is one, and otherwise an ndarray.
        """
        given = out, src, add
        if scale is not None or src_zero_point is not None:
            filters = self._weights.requantized(scale=scale, src_zero_point=src_zero_point)
            return replace(self._operation, filters=filters).run(given)
        known = self._shortcuts
        if (result := known.run(given)) is not None or (result := known.run_on_tensors(given)) is not None:
            return result
        return self._operation.run(given, known)

    def explain(
        self, src: ArrayLike, out: ArrayLike | None = None, add: ArrayLike | None = None
    ) -> Explanation:
        """How a call with this `src`, `out` and `add` would run. Nothing is compiled or run."""
        return self._operation.explain(out, src, add)

    def _to_records(self) -> list[Array]:
        return self._weights.to_records(self._options)

    _from_records = staticmethod(Filters.from_records)

    def _summary(self) -> list[str]:
        filters = self._weights
        slides = self._weights.slides
        return [
            f"ic={filters.in_channels}, oc={filters.oc}, kernel={filters.shape[2:]}",
            f"stride={tuple(x.stride for x in slides)}",
            f"padding={tuple(x.before if x.before == x.after else (x.before, x.after) for x in slides)}",
            f"dilation={tuple(x.dilation for x in slides)}, groups={filters.groups}, {filters.type}",
            f"bias={filters.bias is not None}",
        ]

    def _runs_on(self) -> str:
        filters = self._weights
        sizes = (max(1, x.reach + 1 - x.before - x.after) for x in filters.slides)
        zero = np.zeros((), arrays.dtype_of(filters.type))
        found = self.explain(np.broadcast_to(zero, (filters.in_channels, *sizes)))
        return f"no kernels, so NumPy: {found.reason}" if found.reason else "kernels"
