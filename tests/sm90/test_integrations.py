"""Converted layers under accelerate and peft, and on two ranks that share the GPU."""

import pytest
import torch

from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights import cached_launch
from tests.integrations import sharded
from tests.integrations.models import WEIGHT_ONLY, assert_near, converted, dequantized, tokens
from tests.integrations.ranks import Ranks

HERE = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (started := Ranks(tmp_path_factory, "cuda"))
    started.close()


@pytest.mark.parametrize("kind", WEIGHT_ONLY)
@torch.no_grad()
def test_a_cached_launch_gives_the_bits_of_the_general_path_in_a_graph_too(kind):
    model, x = converted(kind, **HERE), tokens(**HERE)
    expected = model(x)
    assert_near(expected, dequantized(model)(x), 0.02)
    assert model[0]._cached_launch is not cached_launch.miss
    assert model[0]._cached_launch(x, model[0]._parameters) is not None
    out, ours = our_launches(lambda: model(x))
    assert len(ours) == 2
    assert torch.equal(out, expected)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(static)
    static.copy_(x)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
@pytest.mark.parametrize("to_disk", [False, True])
@torch.no_grad()
def test_offloaded_layers_run_on_our_kernels(kind, to_disk, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = converted(kind, **HERE), tokens(**HERE)
    expected = model(x)
    device_map = {"0": 0, "1": 0, "2": "disk" if to_disk else "cpu"}
    accelerate.dispatch_model(model.cpu(), device_map, offload_dir=tmp_path)
    assert model[2].weight.is_meta
    for _ in range(2):
        out, ours = our_launches(lambda: model(x))
        assert len(ours) == 2
        assert torch.equal(out, expected)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
@torch.no_grad()
def test_parameters_are_pinned_and_streamed_back_as_diffusers_does_it(kind):
    model, x = converted(kind, **HERE), tokens(**HERE)
    expected = model(x)
    assert model[0].weight.cpu().pin_memory().is_pinned()
    for parameter in model.parameters():
        parameter.data = parameter.data.cpu().pin_memory()
    assert model[0].weight.is_pinned()
    for parameter in model.parameters():
        parameter.data = parameter.data.to("cuda", non_blocking=True)
    out, ours = our_launches(lambda: model(x))
    assert len(ours) == 2
    assert torch.equal(out, expected)


@pytest.mark.filterwarnings("ignore:.*merging an adapter")
@torch.no_grad()
def test_dora_runs_merges_and_unmerges():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0", "2"], use_dora=True, init_lora_weights=False)
    model, x = peft.get_peft_model(converted("int8", **HERE), config), tokens(**HERE)
    expected = model(x)
    model.merge_adapter()
    out, ours = our_launches(lambda: model(x))
    assert len(ours) == 2
    assert_near(out, expected, 0.05)
    model.unmerge_adapter()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_two_ranks_hold_their_shares_and_run_our_kernels(ranks, how):
    for kind in ("int4", "2:4"):
        for convert_first in (True, False):
            ranks.run(sharded.shards_match, "cuda", kind, how, convert_first)


def test_two_ranks_with_shares_that_end_inside_a_tile(ranks):
    for kind, hidden in [("int8", 100), ("2:4", 96)]:
        ranks.run(sharded.odd_shares_match, "cuda", kind, hidden, True)


def test_lora_gradients_on_two_ranks(ranks):
    pytest.importorskip("peft")
    for how in ("ddp", "fsdp"):
        ranks.run(sharded.lora_gradients_match, "cuda", "int4", how)


def test_two_ranks_compile_their_shards(ranks):
    ranks.run(sharded.compiled_shards_match, "cuda", "int4", "tp")
