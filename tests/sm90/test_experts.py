"""Mixtures of experts on our kernels. Tests share one size, since each format and layout costs two builds."""

import copy

import pytest
import torch
from torch import nn

from cutlass_backend import dequantize_, load_quantized, quantize_, report
from cutlass_backend.weights import routing, routing_kernels
from cutlass_backend.weights.gemms import eager_gemms
from tests.experts import FORMATS, error, expected, layer, moe, plain, routed, tolerance
from tests.gpu.checks import poisoned
from tests.importers.test_experts import checkpoints, gptq_act_order
from tests.test_routing import check_kernels, check_top_k

pytestmark = pytest.mark.filterwarnings("ignore:.*most weights were skipped")
CASES = [("Qwen3Moe", kind) for kind in (None, *FORMATS)] + [("GptOss", None), ("GptOss", "int4")]


def on_gpu(tokens, **options):
    return routed(tokens, device="cuda", **options)


def grouped(launches):
    return [name for name in launches if "_grouped" in name]


def test_the_routing_kernels_are_right_and_compile_once():
    def compiled():
        kernels = routing_kernels.sort_pairs, routing_kernels.sum_pairs
        return [len(kernel.device_caches[torch.cuda.current_device()][0]) for kernel in kernels]

    check_kernels("cuda")
    counts = []
    for tokens in (5, 1, 8, 16, 3001):
        x, ids, weights = on_gpu(tokens + 1, top_k=1)
        rows = routing.route(ids[1:], 4).rows  # from an address that is not aligned
        assert routing.combine(x, rows, weights[1:], x.dtype).shape == (tokens, 128)
        counts.append(compiled())
    assert counts == counts[:1] * 5


def test_the_fused_top_k_picks_the_experts_that_torch_does():
    check_top_k("cuda")
    for tokens in (3, 4099):
        scores = torch.randn(tokens, 128, device="cuda").mul(4).round().add(0.5).bfloat16()  # with many ties
        values, ids, *_ = torch.ops.cutlass_backend.route_top_k(scores, 8, 8)
        assert torch.equal(values, scores.topk(8).values)
        assert torch.equal(ids.sort().values, scores.topk(8).indices.sort().values)


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_eager_calls_and_a_cuda_graph_whose_routing_changes(family, kind):
    module = layer(family, kind, device="cuda")
    assert len(eager_gemms(module)) == 2
    for tokens in (1, 37):
        module(*on_gpu(tokens))
        inputs = on_gpu(tokens, seed=1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            first = module(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        got, ours = poisoned(lambda: module(*inputs))  # noqa: B023
        assert len(grouped(ours)) == 2 and torch.equal(got, first)
        assert error(got, expected(module, *inputs)) < tolerance(kind)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(*inputs)
    x, ids, weights = inputs
    for new in (on_gpu(37, seed=2)[1], torch.full_like(ids, 3), ids.masked_fill(ids == 0, 4)):  # 4 is no expert
        ids.copy_(new)
        graph.replay()
        assert error(out, expected(module, x, ids % 4, weights * (ids < 4))) < tolerance(kind)


@pytest.mark.parametrize("kind", [None, "int4", "fp8 blocks"])
def test_a_compiled_layer_is_in_the_report(kind):
    module, inputs = layer(kind=kind, device="cuda"), on_gpu(37)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="cutlass", fullgraph=True)
    gemms = report(compiled, *inputs).gemms
    assert len(gemms) == 2 and not any(gemm.declined for gemm in gemms)
    got, ours = poisoned(lambda: compiled(*inputs))
    assert len(grouped(ours)) == 2
    assert error(got, expected(module, *inputs)) < tolerance(kind)


def test_gradients_pass_through_quantised_experts():
    module, (x, ids, weights) = layer(kind="int4", device="cuda"), on_gpu(37)
    twin, grad = plain(module), x.flip(0)
    leaves = x.requires_grad_(), weights.requires_grad_()
    wanted = torch.autograd.grad(twin(x.float(), ids % 3, weights.float() * (ids < 3)), leaves, grad.float())

    def step():
        return torch.autograd.grad(module(x, ids.masked_fill(ids == 3, 4), weights), leaves, grad)

    step()
    got, ours = poisoned(step)
    assert len(grouped(ours)) == 4
    assert max(map(error, got, wanted)) < 0.02


@torch.no_grad()
def test_a_linear_layer_with_block_scales():
    quantize_(linear := nn.Linear(512, 200, dtype=torch.bfloat16, device="cuda"), *FORMATS["fp8 blocks"])
    x = on_gpu(37, width=512)[0]
    wanted = copy.deepcopy(linear).cpu()(x.cpu())
    torch.compiler.reset()
    for call in (linear, torch.compile(linear, backend="cutlass", fullgraph=True)):
        call(x)
        got, ours = poisoned(lambda: call(x))  # noqa: B023
        assert len(ours) == 1 and error(got.cpu(), wanted) < 0.01


def test_converting_takes_less_than_one_more_layer():
    module = layer(device="cuda")
    for name, size in [("gate_up_proj", (32, 1536, 2048)), ("down_proj", (32, 2048, 768))]:
        setattr(module, name, nn.Parameter(torch.randn(size, dtype=torch.bfloat16, device="cuda")))
    dense, before = sum(x.nbytes for x in module.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    quantize_(module, "int4")
    assert torch.cuda.max_memory_allocated() - before < 0.75 * dense
    assert before - torch.cuda.memory_allocated() > 0.7 * dense


@torch.no_grad()
def test_a_checkpoint_with_act_order(tmp_path):
    checkpoint, reference = checkpoints(moe("Mixtral"), gptq_act_order, tmp_path / "dense")
    module = load_quantized(checkpoint.save(tmp_path / "gptq"), device="cuda").model.layers[0].mlp.experts
    x, ids, weights = inputs = on_gpu(37)
    module(*inputs)
    got, ours = poisoned(lambda: module(*inputs))
    assert len(grouped(ours)) == 2
    assert error(got, reference.model.layers[0].mlp.experts.cuda()(x.float(), ids, weights.float())) < 0.01


@torch.no_grad()
def test_generate_compiles_to_cuda_graphs():
    import transformers

    model = moe().cuda()
    quantize_(model, "int4", filter_fn=lambda _, name: name.endswith("experts"))
    dequantize_(twin := copy.deepcopy(model))
    how = {"compile_config": transformers.CompileConfig(fullgraph=True), "cache_implementation": "static"}
    how |= {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    prompt = torch.arange(3, 7, device="cuda").view(1, 4)
    torch.compiler.reset()
    model.generate(prompt, **how)
    out, ours = poisoned(lambda: model.generate(prompt, **how))
    assert len(grouped(ours)) == 2 * 5
    wanted = twin(out.sequences[:, :-1]).logits[0, 3:]
    assert sorted(map(error, torch.cat(out.logits), wanted))[2] < 0.03  # a near tie may route one token otherwise
