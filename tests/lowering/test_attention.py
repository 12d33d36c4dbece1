"""The copies around the attention of one new token."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_backend.inductor import attention
from tests.attention import DEPTH, GROUPS, HEADS, inputs, interleaved, repeated, sdpa, tiled, two_layers

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _nothing_is_folded_on_the_gpu():
    with config.patch(joint_graph_constant_folding=False):
        yield


def bias_of(mask):
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=torch.bfloat16, device=mask.device))


def cudnn(query, keys, values, mask, **options):
    return aten._scaled_dot_product_cudnn_attention(query, keys, values, bias_of(mask), False, **options)[0]


def efficient(query, keys, values, mask):
    bias = bias_of(mask).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, keys, values, bias, False)[0]


def flash(query, keys, values, _mask):
    return aten._scaled_dot_product_flash_attention(query, keys, values)[0]


def causal(*operands):
    return cudnn(*operands, is_causal=True)


def with_logsumexp(query, keys, values, mask):
    out, logsumexp, *_ = aten._scaled_dot_product_cudnn_attention(query, keys, values, bias_of(mask), True)
    return out * logsumexp.view(*query.shape[:3], 1).to(out.dtype)


def compiled_code(lowering, function, is_symbolic=False, **sizes):
    *operands, mask = inputs(lowering.tensor, **sizes)
    operands.append(lowering.tensor(*mask.shape, dtype=torch.bool))
    for x in operands * is_symbolic:
        torch._dynamo.mark_dynamic(x, 0)
    return lowering.compile(function, *operands, backend="cutlass")


def reads_the_cache_itself(code):
    """Whether both attentions take inputs of the graph as their keys and values."""
    return len(re.findall(r"_attention\.default\((?:\w+\(.*?\), \w+\)|\w+), arg\d_1, arg\d_1", code)) == 2


@pytest.mark.parametrize("attend", [cudnn, efficient, flash])
@pytest.mark.parametrize(("repeat", "is_symbolic"), [(repeated, False), (interleaved, True)])
def test_the_cache_is_not_repeated_and_the_mask_is_converted_once(lowering, attend, repeat, is_symbolic):
    code = compiled_code(lowering, two_layers(attend, repeat), is_symbolic)
    assert reads_the_cache_itself(code)
    assert "clone" not in code
    assert code.count("_attention.default(") == 2
    assert len(re.findall(r"tl\.store\(", code)) == 2 + (attend is not flash) + (attend is efficient)  # heads last


def test_a_batch_that_depends_on_data(lowering):
    def function(count, *operands):
        torch._check((batch := count.item()) >= 0)
        torch._check(batch <= 3)
        return two_layers(efficient)(*(x[:batch] for x in operands))

    *operands, mask = inputs(lowering.tensor)
    operands = lowering.tensor(dtype=torch.int64), *operands, lowering.tensor(*mask.shape, dtype=torch.bool)
    assert "clone" not in lowering.compile(function, *operands, backend="cutlass")


def misaligned(x):
    return repeated(torch.cat([x, x.sin()], -1)[..., 1 : DEPTH + 1])


def test_misaligned_keys_are_still_copied(lowering):
    assert "clone" in compiled_code(lowering, two_layers(cudnn, misaligned))


@pytest.mark.parametrize(
    ("attend", "repeat", "queries"),
    [(cudnn, tiled, 1), (cudnn, repeated, 2), (causal, repeated, 1), (with_logsumexp, repeated, 1)],
)
def test_other_attention_is_left_alone(lowering, attend, repeat, queries):
    assert not reads_the_cache_itself(compiled_code(lowering, two_layers(attend, repeat), queries=queries))


@pytest.mark.parametrize("bias_heads", [1, HEADS])
def test_each_head_still_reads_its_own_keys_and_bias(bias_heads):
    op, shapes = aten._scaled_dot_product_efficient_attention.default, []
    query, keys, values, _ = inputs(torch.randn)
    operands = query, keys, values, torch.randn(3, bias_heads, 1, 40).expand(3, HEADS, 1, 40)

    def on_the_cpu(query, keys, values, bias, *_):
        shapes.append(query.shape[1:])
        return [sdpa(query, keys, values, bias)]

    with FakeTensorMode() as mode, V.set_fake_mode(mode):
        function = two_layers(lambda *x: op(*x, False)[0])
        module = make_fx(function, {aten._unsafe_view.default: aten.view.default})(*map(mode.from_tensor, operands))
        module.graph.eliminate_dead_code()
        view_to_reshape(module)
        attention.rewrite_decode_attention(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=op):
        node.target = on_the_cpu
    module.recompile()
    torch.testing.assert_close(module(*operands), two_layers(sdpa)(*operands))
    assert shapes == [(GROUPS, HEADS // GROUPS, DEPTH)] * 2
