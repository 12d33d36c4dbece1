"""Checks of sharded models. Each runs on every rank, on the CPU in fp32 or on a GPU in bf16."""

import copy
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import cutlass_backend
from cutlass_backend.errors import FormatError, WeightError
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights.formats import gathered, local
from cutlass_backend.weights.layer import PackedLinear
from tests.integrations.models import assert_near, converted, dense, dequantized, tokens
from tests.weights import convert_


def place(device):
    return {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}


def tolerance(device, kind="", how=""):
    if how.startswith("tp") and kind in ("W8A8", "fp8 W8A8", "fp8 2:4"):
        return 0.06  # each rank scales its own share of a token
    return 1e-5 if device == "cpu" else 0.02


def shard_(model, how, device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if how == "tp and fsdp":
        mesh = init_device_mesh(device, (distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        return fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    mesh = init_device_mesh(device, (2,))
    if how == "tp":
        return parallelize_module(model, mesh, plan)
    for layer in (model[0], model[2]) if how == "fsdp layers" else ():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def held_bytes(model):
    return sum(local(x).untyped_storage().nbytes() for x in model.parameters())


def output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    model.zero_grad()
    (out := model(x) + 0).square().sum().backward()
    return out.detach(), x.grad, gathered(model[0].bias.grad), gathered(model[2].bias.grad)


def assert_same_model(model, whole, device, allowed):
    x = tokens(**place(device))
    for got, expected in zip(output_and_gradients(model, x), output_and_gradients(whole, x), strict=True):
        assert_near(got, expected, allowed)
    with torch.no_grad():
        assert_near(model(x) + 0, whole(x), allowed)
        if device == "cuda" and isinstance(model[0], PackedLinear):
            assert len(our_launches(lambda: model(x))[1]) == 2


def shards_match(device, kind, how, convert_first):
    whole, model = converted(kind, **place(device)), dense(**place(device))
    if convert_first:
        shard_(convert_(model, kind), how, device)
    else:
        shard_(model, how, device)(tokens(**place(device)))  # FSDP finishes its set-up in the first call
        convert_(model, kind)
    assert held_bytes(model) < 0.55 * held_bytes(whole)
    assert_same_model(model, whole, device, tolerance(device, kind, how))
    assert torch.equal(model[2].weight.to_dense(), whole[2].weight.to_dense())

    cutlass_backend.dequantize_(model)
    assert not isinstance(model[0], PackedLinear)
    assert isinstance(model[0], FSDPModule) == (how == "fsdp layers")
    assert_same_model(model, dequantized(whole), device, tolerance(device))
    output_and_gradients(model, tokens(**place(device)))
    assert isinstance(model[0].weight.grad, DTensor)


def odd_shares_match(device, kind, hidden, convert_first):
    """Shares that end inside a tile of scales, metadata or codes."""
    whole, model = dense(hidden, **place(device)), dense(hidden, **place(device))

    def convert(x):
        return cutlass_backend.quantize_(x, "int4", -1) if kind == "int4" else convert_(x, kind)

    convert(whole)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*every rank holds all")
        steps = [convert, lambda x: shard_(x, "tp", device)]
        for step in steps if convert_first else reversed(steps):
            step(model)
    assert_same_model(model, whole, device, tolerance(device, kind, "tp"))


def uneven_columns_match(device, kind):
    whole = convert_(dense(251, **place(device))[:1], kind)
    model, x = copy.deepcopy(whole), tokens(**place(device))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*every rank holds all")
        parallelize_module(model, init_device_mesh(device, (2,)), {"0": ColwiseParallel(use_local_output=False)})
    out = model(x)
    assert out.placements == (Shard(2),)
    assert_near(out.full_tensor(), whole(x), tolerance(device))


@contextmanager
def refused_unchanged(model, x, cause):
    expected, parameters = model(x) + 0, list(model.parameters())
    with pytest.raises(WeightError, match=cause):
        yield
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(model(x) + 0, expected)


def cutting_a_group_is_refused(device):
    x, cause = tokens(**place(device)), "layer '2': sharding its K of 384 over 2 ranks .* group of 128"
    cutlass_backend.quantize_(model := dense(384, **place(device)), "int4")
    with refused_unchanged(model, x, cause):
        shard_(model, "tp", device)
    model = shard_(dense(384, **place(device)), "tp", device)
    with refused_unchanged(model, x, cause):
        cutlass_backend.quantize_(model, "int4")
    model = converted("2:4", 260, **place(device))
    with refused_unchanged(model, x, "2:4 metadata"):
        shard_(model, "tp", device)


def the_first_rank_is_the_source(device, kind):
    model = shard_(converted(kind, seed=distributed.get_rank(), **place(device)), "tp", device)
    assert_same_model(model, converted(kind, **place(device)), device, tolerance(device, kind, "tp"))


def mixed_precision_keeps_codes_and_scales(device, kind):
    whole, x = converted(kind, device=device, dtype=torch.float16).float(), tokens(device=device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh(device, (2,)), mp_policy=policy)
    assert torch.equal(model(x), whole.bfloat16()(x.bfloat16()))


def a_tied_embedding_stays_dense(device):
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(256, 256), nn.Linear(256, 256, bias=False)).to(**place(device))
        model[1].weight = model[0].weight
        return model

    whole, model = convert_(tied(), "int4"), convert_(fully_shard(tied(), mesh=init_device_mesh(device, (2,))), "int4")
    ids = torch.arange(6, device=device)
    assert torch.equal(model(ids), whole(ids))


def checkpoints_do_not_depend_on_the_ranks(device, kind, how, folder):
    whole, x = converted(kind, **place(device)), tokens(**place(device))
    allowed = tolerance(device, kind, how)

    def other():
        return shard_(converted(kind, seed=1, **place(device)), how, device)

    saved = shard_(copy.deepcopy(whole), how, device)
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=folder)
    for model in (other(), converted(kind, seed=1, **place(device))):
        checkpoint.load(state := get_model_state_dict(model), checkpoint_id=folder)
        set_model_state_dict(model, state)
        assert_near(model(x) + 0, whole(x), allowed)

    if "fp8" in kind:
        return  # gloo cannot gather FP8
    full = get_model_state_dict(saved, options=StateDictOptions(full_state_dict=True))
    assert {key: x.flatten().view(torch.uint8).tolist() for key, x in full.items()} == {
        key: x.flatten().view(torch.uint8).tolist() for key, x in whole.state_dict().items()
    }
    for broadcast in (False, True):
        state = {} if broadcast and distributed.get_rank() else dict(full)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_model_state_dict(model := other(), state, options=options)
        assert_near(model(x) + 0, whole(x), allowed)


def lora_gradients_match(device, kind, how):
    import peft

    def gradients(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False))
        wrapped = (
            DistributedDataParallel(model) if how == "ddp" else fully_shard(model, mesh=init_device_mesh(device, (2,)))
        )
        wrapped(tokens(distributed.get_rank(), **place(device))).square().sum().backward()
        return [gathered(x.grad) for x in model.parameters() if x.requires_grad]

    model = converted(kind, **place(device))
    for expected, got in zip(gradients(dequantized(model)), gradients(model), strict=True):
        assert_near(got, expected, 3 * tolerance(device))


def compiled_shards_match(device, kind, how):
    whole = converted(kind, **place(device))
    model = shard_(copy.deepcopy(whole), how, device)
    torch.compiler.reset()
    model.compile(backend="aot_eager" if device == "cpu" else "cutlass", fullgraph=how == "tp")
    assert_same_model(model, whole, device, tolerance(device))


def loading_after_a_forward(device, kind):
    """FSDP leaves its root unsharded then."""
    model, source = (shard_(converted(kind, seed=seed, **place(device)), "fsdp", device) for seed in (1, 0))
    with torch.no_grad():
        model(tokens(**place(device)))
    model.load_state_dict(source.state_dict())
    assert_same_model(model, converted(kind, **place(device)), device, tolerance(device))


def full_state_dicts_are_checked_before_they_are_copied(device, how, broadcast):
    def load(source):
        if how == "fsdp":
            model.reshard()  # or torch could not load even the bias
        state = {} if broadcast and distributed.get_rank() else source.state_dict()
        set_model_state_dict(model, state, options=StateDictOptions(True, broadcast_from_rank0=broadcast))

    model, x = shard_(converted("int8", seed=1, **place(device)), how, device), tokens(**place(device))
    expected = model(x) + 0
    with pytest.raises(FormatError, match=r"layer '0': the weight is int8 .* is fp8"):
        load(converted("fp8", **place(device)))
    assert torch.equal(model(x) + 0, expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rounds the saved scales")
        load(source := converted("int8", device=device, dtype=torch.float16).to(x.dtype))
    assert_near(model(x) + 0, source(x), 0.02)


def accelerate_sends_the_first_ranks_weights(device, kind):
    from accelerate.utils import fsdp_utils

    whole, model = converted(kind, **place(device)), shard_(convert_(dense(device="meta"), kind), "fsdp", device)
    accelerator = SimpleNamespace(is_main_process=distributed.get_rank() == 0, device=torch.device(device))
    fsdp_utils.fsdp2_load_full_state_dict(accelerator, model, whole.state_dict())
    assert_same_model(model, whole, device, tolerance(device))


def replicas_match(device, kind):
    whole, mesh = converted(kind, **place(device)), init_device_mesh(device, (2,))
    model = distribute_module(
        copy.deepcopy(whole),
        mesh,
        input_fn=lambda _, inputs, __: DTensor.from_local(inputs[0], mesh, [Replicate()]),
        output_fn=lambda _, out, __: out.to_local(),
    )
    assert_same_model(model, whole, device, tolerance(device))
