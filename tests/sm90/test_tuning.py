"""Choices that repeat, that are made ahead of time, and that are made without room for timing."""

import gc
import itertools
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, settings
from cutlass_backend.autotune import timer
from cutlass_backend.autotune.records import Record
from cutlass_backend.cli.main import main
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.standalone.validation import Validator
from tests.gpu import repeating
from tests.gpu.checks import assert_close_in_norm, bits, check, ours_alone, randn
from tests.kernels import MIXED_KERNELS

pytestmark = pytest.mark.usefixtures("fresh_inductor")
SPLIT_K = MIXED_KERNELS[0]


def product(x, w):
    return x @ w.T


@pytest.fixture
def pinned(monkeypatch, tmp_path):
    (tmp_path / "pins.txt").write_text(f"{repeating.INT4_PROBLEM} {SPLIT_K.name}")
    monkeypatch.setenv(settings.pins.variable, str(tmp_path / "pins.txt"))
    monkeypatch.delattr(timer, "time_rounds")


def test_a_pinned_split_k_kernel_gives_the_same_bits_every_time(pinned):
    layer, x = repeating.int4_layer()
    compiled = ours_alone(layer)
    first = layer(x)
    compiled(x)
    outs, ours = our_launches(lambda: [function(x) for function in [layer, compiled] * 200])
    assert SPLIT_K.config.split_k > 1
    assert ours == [SPLIT_K.name] * 400
    assert all(torch.equal(bits(out), bits(first)) for out in outs)
    assert_close_in_norm(first, x.double() @ layer.weight.dequantize().double().T + layer.bias.double())


def test_pins_and_deterministic_mode_give_the_same_bits_in_every_process(pinned, tmp_path):
    """One shares the suite's cache, and the other starts from nothing."""
    own_caches = {settings.cache_dir.variable: tmp_path / "cache", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "other"}
    outcomes = []
    for changes in ({}, own_caches):
        command = [sys.executable, "-m", repeating.__name__]
        child = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True, timeout=300)
        assert child.returncode == 0, child.stderr
        outcomes.append(json.loads(child.stdout.splitlines()[-1]))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0]["pinned"][0] == [SPLIT_K.name]
    assert [len(ours) for ours, _ in outcomes[0].values()] == [1] * 4
    assert outcomes[0]["eager"] == outcomes[0]["symbolic"]


@pytest.mark.whole_pool
def test_after_warm_nothing_is_built_or_timed(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["warm", "--shape", "12x392x256", "--shape", "1-16x392x256"])
    winners = capsys.readouterr().out.split()
    monkeypatch.delattr(timer, "time_rounds")
    monkeypatch.delattr(NvrtcSources, "compile")

    x, symbolic, w = randn(12, 256), randn(5, 256), randn(392, 256)
    torch._dynamo.mark_dynamic(symbolic, 0, min=2, max=16)
    (eager,) = check(cutlass_backend.linear, product, x, w)
    check(ours_alone(product), product, x, w)
    torch.compiler.reset()
    check(ours_alone(product), product, symbolic, w)
    assert eager in winners


@pytest.mark.whole_pool
def test_a_new_number_of_tokens_builds_and_validates_nothing(monkeypatch):
    layer, x = repeating.int4_layer()
    layer(x)
    monkeypatch.delattr(NvrtcSources, "compile")
    monkeypatch.delattr(Validator, "_try_all")
    for m in (1, 7, 100, 777, 9000):
        x = randn(m, layer.in_features)
        out, ours = our_launches(partial(layer, x))
        assert len(ours) == 1
        assert_close_in_norm(out, x.double() @ layer.weight.dequantize().double().T + layer.bias.double())


@pytest.mark.whole_pool
def test_after_warming_a_model_generate_builds_and_times_nothing(monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=1024)
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    cutlass_backend.quantize_(model, "int4")
    assert cutlass_backend.warm(model, max_tokens=64).kernels
    monkeypatch.delattr(timer, "time_rounds")
    monkeypatch.delattr(NvrtcSources, "compile")

    tokens, how = torch.randint(1024, (4, 9), device="cuda"), transformers.CompileConfig(backend="cutlass")
    options = {"cache_implementation": "static", "compile_config": how, "max_new_tokens": 3, "min_new_tokens": 3}
    gemms = cutlass_backend.report(model.generate, tokens, **options).gemms
    assert sum(x.winner.startswith("cutlass_plugin_sm90_") and "_int4_" in x.winner for x in gemms) == 2 * 4 + 1


def test_a_choice_that_has_clearly_lost_is_timed_less():
    def sleeping(cycles):
        return lambda _: torch.cuda._sleep(cycles), [[torch.empty(1, device="cuda")]]

    rounds = timer.time_rounds([sleeping(x) for x in (10**7, 10**7, 10**8)], is_quick=True)
    assert len(rounds[2]) == 2
    assert min(timer.level(rounds)[:2]) < timer.level(rounds)[2] / 2


@contextmanager
def room_for(nbytes):
    """Limits this process's allocator, so that the GPU stays free for other tests."""
    gc.collect()
    torch.cuda.empty_cache()
    reserved, total, plugs = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1], []
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with suppress(torch.OutOfMemoryError):  # other tests' tensors may keep large segments that are mostly free
            for _ in range(reserved // nbytes):
                plugs.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_full_gpu_gives_a_dense_gemm_to_aten_and_is_not_remembered(monkeypatch):
    monkeypatch.setattr(Record, "load", lambda _: None)
    x, w = randn(128, 4096), randn(8192, 4096)
    expected = product(x, w)  # which also gives cuBLAS its workspace
    function = ours_alone(product)
    with room_for(w.nbytes // 2), pytest.warns(CutlassBackendWarning, match="too little free GPU memory"):
        out = function(x, w)
    assert not our_launches(lambda: function(x, w))[1]
    assert_close_in_norm(out, expected.double())

    torch.compiler.reset()
    check(ours_alone(product), product, x, w)


@pytest.mark.filterwarnings("ignore::cutlass_backend.CutlassBackendWarning")
@pytest.mark.parametrize("way", ["eager", "eager without the worker", "static", "symbolic"])
def test_a_compressed_layer_runs_our_kernel_on_a_full_gpu(monkeypatch, empty_cache, way):
    monkeypatch.setenv(settings.worker.variable, str(int(way != "eager without the worker")))
    layer = torch.nn.Linear(4096, 32000, bias=False, dtype=torch.bfloat16, device="cuda").requires_grad_(False)
    cutlass_backend.quantize_(layer, "int4")
    x, function = randn(4, 4096), layer if way.startswith("eager") else ours_alone(layer)
    if way == "symbolic":
        torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    with room_for(2**25):
        out = function(x)
    again, ours = our_launches(lambda: function(x))
    assert len(ours) == 1
    assert torch.equal(out, again)
    assert_close_in_norm(out, product(x.double(), layer.weight.dequantize().double()))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_compile_gives_back_the_memory_that_timing_took(monkeypatch, is_symbolic):
    monkeypatch.setattr(Record, "load", lambda _: None)
    x, w = randn(16, 4096), randn(4096, 4096)
    if is_symbolic:
        torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    gc.collect()
    torch.cuda.empty_cache()
    # Earlier tests may have left free blocks in segments that cannot be released, and timing would fit into those.
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    _fillers = [x.new_empty(block["size"], dtype=torch.uint8) for block in blocks if block["state"] == "inactive"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    ours_alone(product)(x, w)
    assert torch.cuda.max_memory_reserved() - before > 2**28
    assert torch.cuda.memory_reserved() - before < 2**27  # cuBLAS keeps a workspace for each stream


@pytest.mark.parametrize("failures", [1, 100])
def test_a_failed_capture_leaves_the_process_usable(monkeypatch, failures):
    monkeypatch.setattr(Record, "load", lambda _: None)
    begin, captures = torch.cuda.CUDAGraph.capture_begin, itertools.count()

    def begin_and_spoil(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        if next(captures) < failures:
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(torch.cuda.synchronize).exception()

    layer, x = repeating.int4_layer()
    compiled = ours_alone(layer)
    with monkeypatch.context() as failing, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        failing.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_spoil)
        compiled(x)
    assert any("capture failed" in str(each.message) for each in caught) == (failures > 1)
    out, ours = our_launches(lambda: compiled(x))
    assert len(ours) == 1
    assert_close_in_norm(out, x.double() @ layer.weight.dequantize().double().T + layer.bias.double())

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    assert torch.rand(2**26, device="cuda").mean().item() == pytest.approx(0.5, abs=0.01)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    check(ours_alone(product), product, randn(16, 256), randn(128, 256))
