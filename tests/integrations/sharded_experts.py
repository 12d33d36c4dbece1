"""Checks of mixtures of experts, and of block scales, across ranks. Each runs on every rank, on the CPU."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from cutlass_backend import CutlassConfig, dequantize_, quantize_
from cutlass_backend.errors import UnsupportedError, WeightError
from cutlass_backend.weights.formats import gathered
from tests.experts import FORMATS, experts_of, moe
from tests.integrations import sharded
from tests.integrations.models import assert_near, dense, tokens
from tests.integrations.pretrained import PROMPT, output

HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")  # later releases shard experts only by expert parallelism
SHARDINGS = [{"ep_size": 2}] if HAS_EP_SIZE else [{}, {"enable_expert_parallel": True}]


def converted(kind="int4", family="GptOss"):
    quantize_(model := moe(family, torch.float32), *FORMATS[kind])
    return model


def parameters(model):
    return [(name, id(x)) for name, x in model.named_parameters()]


def fsdp_and_ddp_work(kind):
    model, whole = converted(kind), converted(kind)
    assert torch.equal(
        DistributedDataParallel(converted(kind))(PROMPT, use_cache=False)[0], whole(PROMPT, use_cache=False)[0]
    )
    fully_shard(model.model.layers[0], mesh=(mesh := init_device_mesh("cpu", (2,))))
    fully_shard(model, mesh=mesh)
    assert sharded.held_bytes(experts_of(model)) < 0.55 * sharded.held_bytes(experts_of(whole))
    assert torch.equal(output(model), output(whole))
    state = {key: gathered(x) for key, x in get_model_state_dict(model).items()}
    torch.testing.assert_close(state, dict(whole.state_dict()), rtol=0, atol=0)
    with pytest.raises(WeightError, match="gate_up_proj': it is sharded"):
        dequantize_(model)


def sharded_experts_are_not_converted():
    model = fully_shard(moe(dtype=torch.float32), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=False)
    for _ in range(2):  # after a call, FSDP's parameters are whole and plain
        before = parameters(model)
        with pytest.raises(WeightError, match=r"gate_up_proj': .* sharded"):
            quantize_(model, "int4")
        assert parameters(model) == before
        output(model)


def plans_are_refused():
    model, mesh = converted(family="Mixtral"), init_device_mesh("cpu", (2,))
    before, message = parameters(model), r"experts\.\w+_proj': tensor and expert parallelism cannot shard"
    plan = {f"model.layers.0.{name}": ColwiseParallel() for name in ("self_attn.q_proj", "mlp.experts.down_proj")}
    with pytest.raises(WeightError, match=message):
        parallelize_module(model, mesh, plan)
    with pytest.raises(WeightError, match=message):
        if HAS_EP_SIZE:
            from transformers.distributed.expert_parallel import apply_expert_parallelism

            apply_expert_parallelism(model, mesh, mesh, {"model.layers.0.mlp.experts.down_proj": "grouped_gemm"})
        else:
            apply_tensor_parallelism(model, mesh)
    assert parameters(model) == before


def load(folder, config=None, **options):
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)


def loading_sharded_is_refused(folder):
    with pytest.raises(UnsupportedError, match="gate_up_proj': distributed_config cannot shard quantised experts"):
        load(folder, DistributedConfig(tp_size=2, **SHARDINGS[0]), quantization_config=CutlassConfig("int8"))


def dense_experts_run_in_parallel(folder):
    for options in SHARDINGS:
        model = load(folder, DistributedConfig(tp_size=2, **options), experts_implementation="cutlass")
        assert sharded.held_bytes(experts_of(model)) < 0.55 * sharded.held_bytes(experts_of(load(folder)))
        assert_near(output(model) + 0, output(load(folder, experts_implementation="eager")))


def blocks_are_sharded_whole(how):
    model, whole, narrow = dense(), dense(), dense(384)
    for each in (model, whole, narrow):
        quantize_(each, *FORMATS["fp8 blocks"])
    sharded.shard_(model, how, "cpu")
    assert sharded.held_bytes(model) < 0.55 * sharded.held_bytes(whole)
    sharded.assert_same_model(model, whole, "cpu", 1e-4)
    with pytest.raises(WeightError, match="shards of 192, which would cut its blocks of 128"):
        sharded.shard_(narrow, "tp", "cpu")(tokens())
