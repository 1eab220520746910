"""The two operators behind the fast paths of PyTorch's transformer modules, in steps that can be taken.

They take their arguments as those modules pass them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from brgemm.frontends.torch.records import Declined

PADDING_MASK = 1  # the `mask_type` of a mask that is (batch, keys)


def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Any]:
    width, heads, *parameters, mask, need_weights, average_weights, mask_type = others
    qkv_weight, qkv_bias, out_weight, out_bias = parameters
    if query is not key or key is not value or query.is_nested or query.ndim != 3 or not query.numel():
        raise Declined("it is not self-attention over a dense batch")
    hidden = None if mask is None else mask.bool()  # the operator hides a key for any number but 0
    if hidden is not None:
        hidden = hidden[:, None, None] if mask_type == PADDING_MASK else hidden
        if hidden.shape[-1] != query.shape[1] or hidden.all(-1).any():
            raise Declined("its mask does not fit, or hides every key from a query")

    qkv = functional.linear(query, qkv_weight, qkv_bias)
    q, k, v = torch.unflatten(qkv, -1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    weights = None
    if need_weights:
        scores = (q * (width // heads) ** -0.5) @ k.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = functional.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(src: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    projections = others[:4]
    use_gelu, norm_first, eps, first_gain, first_shift, second_gain, second_shift = others[4:11]
    up_weight, up_bias, down_weight, down_bias, mask, mask_type = others[11:]
    lengths = [len(sequence) for sequence in src.unbind()] if src.is_nested else None
    x = src
    if lengths:
        x = src.to_padded_tensor(0.0)
        mask = torch.arange(x.shape[1]) >= torch.tensor(lengths)[:, None]
        mask_type = PADDING_MASK

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        up = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(up) if use_gelu else up.relu(), down_weight, down_bias)

    for block, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        if norm_first:
            x = block(functional.layer_norm(x, (width,), gain, shift, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), gain, shift, eps)
    if lengths:
        return torch.nested.as_nested_tensor([rows[:length] for rows, length in zip(x, lengths, strict=True)])
    return x
