"""Torch's two fused attention ops, spelt out so that they can take packed weights.

Eager modules avoid them when they see a tensor subclass. Under Dynamo they do not see ours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING_MASK, _MASK_PER_HEAD = 1, 2


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if mask is not None and mask_type == _MASK_PER_HEAD:
        mask = mask.flatten(0, 1)
    out, weights = functional.multi_head_attention_forward(
        query.transpose(0, 1),
        key.transpose(0, 1),
        value.transpose(0, 1),
        width,
        heads,
        qkv_weight,
        qkv_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        key_padding_mask=mask if mask_type == _KEY_PADDING_MASK else None,
        attn_mask=None if mask_type == _KEY_PADDING_MASK else mask,
        need_weights=need_weights,
        average_attn_weights=average_weights,
    )
    return out.transpose(0, 1), weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, width, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = functional.linear(y, up_weight, up_bias)
        return functional.linear(functional.gelu(y) if use_gelu else y.relu(), down_weight, down_bias)

    def residual(y: Tensor, block: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor) -> Tensor:
        if norm_first:
            return y + block(functional.layer_norm(y, [width], weight, bias, eps))
        return functional.layer_norm(y + block(y), [width], weight, bias, eps)

    x = residual(x, attend, first_norm_weight, first_norm_bias)
    return residual(x, feed_forward, second_norm_weight, second_norm_bias)


UNFUSED: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: multi_head_attention,
    torch._transformer_encoder_layer_fwd: encoder_layer,
}
