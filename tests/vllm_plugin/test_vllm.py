"""The real vLLM's plugin loader, compile adaptors, caches and passes, without a GPU and without a server."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from torch.nn import functional

from cutlass_backend.autotune import records
from tests.lowering.conftest import _nvcc_and_no_cached_stock_kernels, cpu, lowering, one_rank  # noqa: F401
from tests.lowering.on_cpu import assert_like_eager

# ruff: noqa: F811  # fixtures that are imported

ROOT = Path(__file__).parents[2]
GATED = [False, False, True, False] * 2  # of each GEMM in the model's two layers


@pytest.fixture
def model(_vllm):
    from vllm import envs
    from vllm.plugins import load_general_plugins

    from tests.vllm_plugin import model

    load_general_plugins()
    yield model
    vars(envs).pop("VLLM_DISABLE_COMPILE_CACHE", None)


@pytest.fixture
def start(model, cpu):
    """Builds and calls a model as a new worker would. Gives its count of our launches, and whether it was compiled."""
    from vllm.compilation.counter import compilation_counter

    def start(*options, **more):
        torch.compiler.reset()
        before = asdict(compilation_counter)
        compiled, eager = model.build(model.config_of(*options, **more))
        compiled(x := torch.randn(40, model.WIDTH).bfloat16())
        out, specs = cpu.specs_in(lambda: compiled(x))
        assert_like_eager(out, eager(x))
        return len(specs), compilation_counter.num_inductor_compiles > before["num_inductor_compiles"]

    return start


def key_of(config):
    from vllm.compilation.caching import aot_compile_hash_factors

    config.compilation_config.init_backend(config)
    return aot_compile_hash_factors(config)


@pytest.mark.slow
@pytest.mark.parametrize("is_bundled", [False, True])
@pytest.mark.usefixtures("fresh_inductor", "empty_cache")
def test_a_new_worker_runs_our_kernels_from_the_saved_artifact(monkeypatch, tmp_path, is_bundled):
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", f"{is_bundled:d}")

    def worker():
        subprocess.run([sys.executable, "-m", "tests.vllm_plugin.worker", tmp_path / "seen"], cwd=ROOT, check=True)
        return json.loads((tmp_path / "seen").read_text())

    cold, warm = worker(), worker()
    assert list(cold["gated"].values()) == list(warm["gated"].values()) == [GATED] * 4
    assert cold["timed"] and cold["num_inductor_compiles"] == 6  # three pieces, for a range and for one size
    assert (warm["timed"], warm["num_inductor_compiles"], warm["num_aot_artifacts_loaded"]) == (0, 0, 1)


def test_the_adaptor_that_does_not_use_standalone_compile(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_STANDALONE_COMPILE", "0")
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # which that adaptor sets
    assert [start(), start()] == [(8, True), (8, False)]


def test_the_cache_key_follows_our_version_and_settings(model, monkeypatch):
    keys = [key_of(model.config_of())]
    assert key_of(model.config_of()) == keys[0]
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", "*_pingpong*")
    keys.append(key_of(model.config_of()))
    monkeypatch.setenv("CUTLASS_BACKEND_PDL", "0")
    keys.append(key_of(model.config_of()))
    monkeypatch.setattr(records, "toolchain", lambda: {"cutlass_backend": "another"})
    keys.append(key_of(model.config_of()))
    assert len(set(map(str, keys))) == len(keys)


def test_models_that_share_a_config_share_its_key_and_directory(model, tmp_path):
    config = model.config_of(cache_dir=str(tmp_path))
    assert key_of(config) == key_of(config)
    assert Path(config.compilation_config.cache_dir).parent == tmp_path


def test_a_server_that_does_not_select_us_is_left_alone(model, monkeypatch, tmp_path):
    from vllm.compilation.caching import aot_compile_hash_factors

    monkeypatch.setenv("CUTLASS_BACKEND_PDL", "not a switch")
    config = model.config_of({}, cache_dir=str(tmp_path))
    assert aot_compile_hash_factors(config) == key_of(config)
    assert config.compilation_config.cache_dir == str(tmp_path)


def test_a_directory_that_the_user_named_serves_no_graph_of_other_settings(start, monkeypatch, tmp_path):
    named = {"cache_dir": str(tmp_path / "named")}
    assert start(**named) == (8, True)
    with monkeypatch.context() as other:
        other.setenv("CUTLASS_BACKEND_PDL", "0")
        assert start(**named) == (8, True)
    assert start(**named) == (8, False)


def test_a_graph_that_was_compiled_while_our_kernels_failed_is_not_kept(start, cpu):
    from vllm import envs

    cpu.validator.faulty = "cutlass_plugin_"
    assert start() == (0, True)
    cpu.validator.faulty, cpu.validator.failed = "$", set()
    vars(envs).pop("VLLM_DISABLE_COMPILE_CACHE", None)  # as in a new process
    assert start() == (8, True)


@pytest.mark.parametrize("overlaps", [False, True])
def test_async_tensor_parallelism_still_finds_its_gemms(model, lowering, one_rank, monkeypatch, overlaps):
    from vllm.compilation.passes.fusion import collective_fusion
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    group = SimpleNamespace(unique_name="tp", device_group=distributed.group.WORLD)
    monkeypatch.setattr(collective_fusion, "get_tp_group", lambda: group)
    monkeypatch.setattr(collective_fusion, "get_tensor_model_parallel_world_size", lambda: 1)
    config = model.config_of()
    config.compilation_config.pass_config.fuse_gemm_comms = overlaps  # VllmConfig turns it off for one rank
    options = config.compilation_config.init_backend(config).inductor_config
    if overlaps:
        config.model_config = SimpleNamespace(dtype=torch.float16)
        options["post_grad_custom_post_pass"] = collective_fusion.AsyncTPPass(config)

    def mlp(x, gate_up, down):
        gate, up = functional.linear(torch.ops.vllm.all_gather(x, 0, 1, "tp"), gate_up).chunk(2, -1)
        return torch.ops.vllm.reduce_scatter(functional.linear(functional.silu(gate) * up, down), 0, 1, "tp")

    inputs = [lowering.tensor(*size, dtype=torch.float16) for size in [(256, 512), (2048, 512), (512, 1024)]]
    with pass_context(Range(1, 256)):
        code = lowering.compile(mlp, *inputs, options=options)
    for op in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        assert (f"torch.ops.symm_mem.{op}" in code) == overlaps
    assert [bool(plan.spec.gated) for plan in lowering.plans] == ([] if overlaps else [True, False])
