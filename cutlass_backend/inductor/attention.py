"""Removes the copies around the attention of one new token, which in decoding can take longer than the GEMMs.

With a mask, transformers repeats the whole KV cache for each query head of a group, and every layer converts the mask.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Graph, Node

from cutlass_backend.inductor import sizes
from cutlass_backend.inductor.cse import merge_equal_steps
from cutlass_backend.inductor.epilogue_fusion import is_in_memory
from cutlass_backend.inductor.matcher import arguments_of
from cutlass_backend.inductor.replacement import erase_unused, inherit_origin
from cutlass_backend.inductor.views import CAST, RESHAPES, add_call, aten, base_of, same_sizes, value
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_ATTENTIONS = (
    aten._scaled_dot_product_cudnn_attention.default,
    _EFFICIENT,
    aten._scaled_dot_product_flash_attention.default,
)
# Every op by which `scaled_dot_product_attention` makes a bias from a mask.
_MASK_STEPS = (
    *(aten.where, aten.full, aten.scalar_tensor, aten.logical_not, CAST.overloadpacket),
    *(aten.constant_pad_nd, aten.slice, aten.expand),
)


def rewrite_decode_attention(graph: Graph) -> None:
    calls = [x for op in _ATTENTIONS for x in graph.find_nodes(op="call_function", target=op) if _is_decoding(x)]
    merge_equal_steps(map(_bias, calls), _MASK_STEPS)
    for bias, count in Counter(base_of(bias) for bias in map(_bias, calls) if bias).items():
        if count > 1:
            _store_once(bias)
    for call in calls:
        _drop_repeats(call)


def _bias(call: Any) -> Any:
    return arguments_of(call).get("attn_bias")


def _is_decoding(call: Node) -> bool:
    """Whether it has one query for each head, which sees every key, and no result but the output is used."""
    given = arguments_of(call)
    has_one_result = all(user.target is operator.getitem and user.args[1] == 0 for user in call.users)
    has_one_query = same_sizes(value(given["query"]).shape[2:3], [1])
    return has_one_result and has_one_query and not (given["is_causal"] or given["dropout_p"])


def _store_once(bias: Node) -> None:
    """Inductor would compute so cheap a tensor again for each reader."""
    strides = value(bias).stride()
    if not is_in_memory(bias) and value(bias).is_contiguous() and all(isinstance(x, int) for x in strides):
        with bias.graph.inserting_after(bias):
            stored = add_call(bias.graph, inductor_prims.force_stride_order, bias, strides)
        bias.replace_all_uses_with(stored, lambda user: user is not stored and user.op != "output")


def _drop_repeats(call: Any) -> None:
    repeated = call.args[1:3]
    keys, values = map(_before_repeat, repeated)
    if not (keys and values and value(keys).shape[1] == value(values).shape[1]):
        return
    if call.target is _EFFICIENT:
        _fold_groups_into_rows(call, keys, values)
    else:  # these support grouped-query attention, and cuDNN's fast kernel needs a single query row
        call.args = (call.args[0], keys, values, *call.args[3:])
    erase_unused(repeated)


def _fold_groups_into_rows(call: Any, keys: Node, values: Node) -> None:
    """The query heads of a group become the rows of one head, which attends to that group's own keys and values."""
    query, bias, graph = call.args[0], _bias(call), call.graph
    heads, (_, groups, _, depth), value_depth = value(call.args[1]).shape[1], value(keys).shape, value(values).shape[3]
    with graph.inserting_before(call):
        batches, rows = sizes.read(query, 0), [groups, heads // groups]
        query = add_call(graph, aten.reshape.default, query, [batches, *rows, depth])
        if bias:  # this op needs one for every head, so it is folded too
            bias = add_call(graph, aten.reshape.default, bias, [sizes.read(bias, 0), *rows, sizes.read(bias, 3)])
        new = add_call(graph, _EFFICIENT, query, keys, values, bias, *call.args[4:], **call.kwargs)
        inherit_origin(new, call)
        output = add_call(graph, operator.getitem, new, 0)
        output = add_call(graph, aten.reshape.default, output, [batches, heads, 1, value_depth])
    for user in list(call.users):
        user.replace_all_uses_with(output)
        graph.erase_node(user)
    graph.erase_node(call)  # which would outlive its users, as dropout makes the op count as random


def _before_repeat(repeated: Any) -> Node | None:
    """`x`, if these are its heads as from `x[:, :, None].expand(B, H, G, S, D).reshape(B, H * G, S, D)`."""
    node = repeated
    for ops in (RESHAPES, [aten.clone.default], [aten.expand.default]):
        if node.target not in ops:
            return None
        expanded, node = value(node), node.args[0]
    if node.target is not aten.unsqueeze.default or node.args[1] not in (2, -3) or value(node).dim() != 5:
        return None
    x: Node = node.args[0]
    batches, heads, length, depth = value(x).shape
    copies = expanded.shape[2]
    is_repeat = same_sizes(expanded.shape, [batches, heads, copies, length, depth])
    is_repeat &= same_sizes(value(repeated).shape, [batches, heads * copies, length, depth])
    is_static = all(isinstance(size, int) for size in (heads, copies, depth))
    return x if is_repeat and is_static and _is_aligned(value(x)) else None


def _is_aligned(x: torch.Tensor) -> bool:
    """The kernels read rows of whole 16-byte vectors, which the copy always had."""
    *strides, step = x.stride()
    remainders = [offset * x.itemsize % ALIGNMENT_BYTES for offset in (x.storage_offset(), *strides)]
    return same_sizes([step, *remainders], [1, *[0] * len(remainders)])
