"""`scaled_dot_product_attention`, where PyTorch is scalar."""

import numpy as np
import torch
from torch import Tensor

from brgemm.frontends.torch import internals
from brgemm.frontends.torch.operands import MASK_TYPES, new, new_like, read
from brgemm.frontends.torch.records import ATTENTION, FASTER, Declined, Site
from brgemm.primitives.attention.function import attention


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
    # PyTorch's flash attention lays its result out as the query, and its plain attention contiguously.
    choice = query, key, value, attn_mask, 0.0, is_causal
    if (
        query.is_contiguous()
        or internals.attention_backend(*choice, enable_gqa=enable_gqa) != internals.FLASH
    ):
        result, out = new(shape, query.dtype)
    elif shape == q.shape and internals.self_test().flash_follows_query:
        result, out = new_like(query)
    else:
        raise Declined("the layout of PyTorch's result is not known")
    attention(q, k, v, mask, causal=is_causal, scale=scale, out=out, **site.options())
    site.note(ATTENTION, (q.size + out.size) * k.shape[-2])
    return result
