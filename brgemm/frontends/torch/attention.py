"""`scaled_dot_product_attention`, where PyTorch is scalar."""

import numpy as np
import torch
from torch import Tensor

from brgemm.frontends.torch import threads
from brgemm.frontends.torch.operands import MASK_TYPES, new, read
from brgemm.frontends.torch.sites import FASTER, Declined, Site
from brgemm.primitives.attention.function import attention

ATTENTION = "attention"  # the kind of record
HEADS_INSIDE = (0, 2, 1, 3)  # the order in memory of (batch, heads, queries, depth), as projections give it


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

    # As in PyTorch, the result lies as the query does, which spares the caller's next transposition a copy.
    inside = alike and q.ndim == 4 and q.strides[1] < q.strides[2] and q.shape[-1] == v.shape[-1]
    result, out = new((*leading, q.shape[-2], v.shape[-1]), query.dtype, HEADS_INSIDE if inside else None)
    count, target = threads.count(site), site.settings.target
    attention(q, k, v, mask, causal=is_causal, scale=scale, out=out, threads=count, target=target, impl="jit")
    site.note(ATTENTION, (q.size + out.size) * k.shape[-2])
    return result
