"""The attention of new tokens to a KV cache, as transformers writes it when there is a mask."""

import torch

HEADS, GROUPS, DEPTH = 8, 2, 64


def repeated(x):
    batch, groups, length, depth = x.shape
    return x[:, :, None].expand(batch, groups, HEADS // groups, length, depth).reshape(batch, HEADS, length, depth)


def tiled(x):
    """Another order of the heads, with the same shape."""
    batch, groups, length, depth = x.shape
    return x[:, None].expand(batch, HEADS // groups, groups, length, depth).reshape(batch, HEADS, length, depth)


def interleaved(x):
    return x.repeat_interleave(HEADS // GROUPS, 1)


def two_layers(attend, repeat=repeated):
    """`attend` takes a query, keys, values and a mask."""

    def function(query, keys, values, mask):
        first = attend(query * 2, repeat(keys), repeat(values), mask)
        return attend(first.sin(), repeat(values), repeat(keys), mask).transpose(1, 2).flatten(2)

    return function


def inputs(make, batch=3, queries=1, length=40):
    """`make` takes sizes. The last is for the mask."""
    cache = batch, GROUPS, length, DEPTH
    return make(batch, HEADS, queries, DEPTH), make(*cache), make(*cache), make(batch, 1, queries, length)


def sdpa(query, keys, values, mask):
    return torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask)
