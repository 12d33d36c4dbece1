"""Whole models, as their users run them."""

import copy
import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config

from cutlass_backend import report
from cutlass_backend.bench.harness import check_model
from cutlass_backend.bench.model_process import COMPILERS, DECODES, OURS, PREFILL, Configuration
from cutlass_backend.bench.models import step_time
from cutlass_backend.bench.report import Options
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import DType
from tests import models
from tests.gpu.checks import ALONE, ours_alone, randn
from tests.precision import tf32
from tests.weights import dense_twin

pytestmark = pytest.mark.usefixtures("fresh_inductor")


@pytest.mark.parametrize("weights", models.FORMATS)
def test_generate_replays_one_cuda_graph_whatever_the_prompt(weights):
    model = models.llama("cuda")
    models.FORMATS[weights](model)
    generate = models.Generator(model, mode="reduce-overhead")
    counters.clear()
    with config.patch(ALONE):
        for length in (8, 16):  # prompts run eagerly, and a compressed weight is tuned once for each range of M
            generate(length)
        with (
            torch.compiler.set_stance("fail_on_recompile"),
            mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", side_effect=AssertionError("a new capture")),
            mock.patch.object(
                torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
            ) as replay,
        ):
            for length, step in [(5, 1), (7, 3), (9, 2), (15, 1)]:
                replay.reset_mock()
                _, ours = our_launches(lambda: generate(length, step))  # noqa: B023
                assert replay.call_count == models.NEW_TOKENS - 1
                assert len(ours) >= (4 * models.LAYERS + 1) * replay.call_count
                assert all(name.startswith("cutlass_plugin_sm90_") and f"_{weights}_" in name for name in ours)
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 0.02), ("tf32", 0.005), ("fp32", 0.001)])
def test_an_encoders_loss_follows_eager(kind, tolerance):
    model = models.encoder("cuda")
    compiled = ours_alone(model)
    with tf32(kind == "tf32"):
        models.train_beside_eager(model, compiled, kind == "bf16", tolerance)
        found, ours = our_launches(lambda: report(models.losses, model, compiled, kind == "bf16", steps=1))
    linears = 6 * models.LAYERS + 2
    if kind == "fp32":
        assert not ours
        assert all("does not allow TF32" in gemm.declined for gemm in found.gemms)
    else:  # gradients in TF32 have layouts that the tensor cores do not take
        assert len(ours) >= linears * (3 if kind == "bf16" else 1)
    assert len(found.gemms) >= 3 * linears


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@torch.no_grad()
def test_a_diffusion_block_under_max_autotune(layout):
    block = models.DiffusionBlock().to("cuda", torch.float16, memory_format=layout)
    x = randn(2, 64, 32, 32, dtype=torch.float16).contiguous(memory_format=layout)
    with config.patch(**ALONE, conv_1x1_as_mm=True, max_autotune_conv_backends="ATEN"):
        compiled = torch.compile(block, backend="cutlass", mode="max-autotune", fullgraph=True)
        for _ in range(3):  # the third replays a CUDA graph
            compiled(x)
        out, ours = our_launches(lambda: compiled(x))
    assert len(ours) == 5
    assert models.distance(out, copy.deepcopy(block).double()(x.double())) < 0.003


@torch.no_grad()
def test_a_vision_transformer_and_its_report():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", depth=2).eval().to("cuda", torch.float16)
    compiled, images = torch.compile(model, backend="cutlass"), randn(8, 3, 224, 224, dtype=torch.float16)
    compiled(images)
    out, ours = our_launches(lambda: compiled(images))
    assert models.distance(out, copy.deepcopy(model).double()(images.double())) < 0.005

    found = report(compiled, images)
    assert not found.wide
    timed = [gemm for gemm in found.gemms if not gemm.declined]
    assert len(timed) >= 9
    assert all(0 < gemm.winner_us <= gemm.runner_up_us for gemm in timed)
    assert ours
    assert {gemm.winner for gemm in timed if gemm.winner.startswith("cutlass_plugin_")} <= set(ours)


@pytest.mark.parametrize("weights", ["dense", "int8", "int4"])
@pytest.mark.filterwarnings("ignore:.*most weights were skipped")  # its embeddings outweigh its linears
@torch.no_grad()
def test_a_pretrained_encoder_is_as_accurate_as_in_eager(weights, record_property):
    """Trained activations have outliers that random weights do not make."""
    transformers = pytest.importorskip("transformers")
    name = os.environ.get("PRETRAINED_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).cuda()
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    models.FORMATS[weights](model)
    lines = Path("README.md").read_text().split("\n\n")[:16]
    tokens = tokenizer(lines, padding="max_length", truncation=True, max_length=32, return_tensors="pt").to("cuda")
    compiled, eager = ours_alone(model), dense_twin(model)
    compiled(**tokens)
    out, ours = our_launches(lambda: compiled(**tokens))
    assert len(ours) == sum(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    results = out, eager(**tokens), eager.double()(**tokens)
    record_property("errors", check_model(*(result.last_hidden_state for result in results)))


def test_the_benchmark_times_backends_that_each_have_a_process():
    small, works = partial(models.llama, "cuda"), [DECODES[1], PREFILL._replace(size=64)]
    configurations = [(Configuration(small, compiler), works) for compiler in COMPILERS]
    configurations.append((Configuration(small, OURS, "fp8 x fp8"), works[1:]))
    found = step_time(Options([], DType.BF16, rounds=7, announce=print), configurations)
    assert not found.failures
    assert ["fp8 x fp8" in x.dtype for x in found.figures] == [False, False, True]
    assert all(x.kernel and 0.2 < x.speedup < 5 for x in found.figures)
