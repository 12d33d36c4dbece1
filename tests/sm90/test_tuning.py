"""Choices that repeat, that are made ahead of time, and that are made without room for a race."""

import gc
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, settings
from cutlass_backend.cli.main import main
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.toolchain.nvrtc import NvrtcSources
from cutlass_backend.tuning import timer
from cutlass_backend.tuning.records import Record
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
    monkeypatch.delattr(timer, "race")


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
    assert outcomes[0]["eager"] == outcomes[0]["static"] == outcomes[0]["symbolic"]


def test_after_warm_nothing_is_built_or_timed(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["warm", "--shape", "12x392x256", "--shape", "1-16x392x256"])
    winners = capsys.readouterr().out.split()
    monkeypatch.delattr(timer, "race")
    monkeypatch.delattr(NvrtcSources, "compile")

    x, symbolic, w = randn(12, 256), randn(5, 256), randn(392, 256)
    torch._dynamo.mark_dynamic(symbolic, 0, min=2, max=16)
    (eager,) = check(cutlass_backend.linear, product, x, w)
    check(ours_alone(product), product, x, w)
    torch.compiler.reset()
    check(ours_alone(product), product, symbolic, w)
    assert eager in winners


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


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_full_gpu_gives_aten_and_a_warning_and_is_not_remembered(monkeypatch, is_compiled):
    monkeypatch.setattr(Record, "load", lambda _: None)
    x, w = randn(128, 4096), randn(8192, 4096)
    expected = product(x, w)  # which also gives cuBLAS its workspace
    function = ours_alone(product) if is_compiled else cutlass_backend.linear
    with room_for(w.nbytes // 2), pytest.warns(CutlassBackendWarning, match="too little free GPU memory"):
        out = function(x, w)
    assert not our_launches(lambda: function(x, w))[1]
    assert_close_in_norm(out, expected.double())

    torch.compiler.reset()
    check(ours_alone(product), product, x, w)
