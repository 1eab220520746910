"""`scaled_dot_product_attention`, where PyTorch is scalar."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled

from brgemm.frontends.torch import internals
from brgemm.frontends.torch.operands import MASK_TYPES, Sizes, new, order_of, read
from brgemm.frontends.torch.records import ATTENTION, FASTER, Declined, Site
from brgemm.primitives.attention.function import attention
from brgemm.tables import remember

_orders: dict[Hashable, Sizes] = {}  # of results' axes, by all that PyTorch chooses its kernel by


def attend(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not site.scalar_peer:
        raise Declined(FASTER)
    if dropout_p:
        raise Declined("it has dropout")
    q, k, v = read(query), read(key), read(value)
    if not (q.dtype is k.dtype is v.dtype and q.ndim == k.ndim == v.ndim > 1):
        raise Declined("its inputs differ in type or in their number of axes")
    leading = q.shape[:-2]
    alike = k.shape[:-2] == v.shape[:-2] and (
        leading[:-1] == k.shape[:-3] if enable_gqa else leading == k.shape[:-2]
    )
    if not alike:
        leading = np.broadcast_shapes(leading, k.shape[:-2], v.shape[:-2])
    mask = None
    if attn_mask is not None:
        mask = read(attn_mask, MASK_TYPES)
        if is_causal or mask.ndim < 2 or attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise Declined("its mask is of a kind that versions of PyTorch treat differently")

    shape = (*leading, q.shape[-2], v.shape[-1])
    order = None
    if not query.is_contiguous():
        layouts = [x if x is None else (x.shape, x.strides, x.dtype) for x in (q, k, v, mask)]
        call = *layouts, is_causal, enable_gqa, flash_sdp_enabled()  # type: ignore[no-untyped-call]
        order = _orders.get(call) or remember(
            _orders,
            call,
            _result_order(shape, query, key, value, attn_mask, 0.0, is_causal, enable_gqa=enable_gqa),
        )
    result, out = new(shape, query.dtype, order)
    attention(q, k, v, mask, causal=is_causal, scale=scale, out=out, **site.options())
    site.note(ATTENTION, (q.size + out.size) * k.shape[-2])
    return result


def _result_order(shape: Sizes, query: Tensor, *others: Any, enable_gqa: bool) -> Sizes:
    """PyTorch's flash attention lays its result out as the query, and its plain attention contiguously."""
    if internals.attention_backend(query, *others, enable_gqa=enable_gqa) != internals.FLASH:
        return tuple(range(len(shape)))
    if shape != query.shape or not internals.self_test().flash_follows_query:
        raise Declined("the layout of PyTorch's result is not known")
    return order_of(torch.empty_like(query))
