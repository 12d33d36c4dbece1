"""Checks of transformers' own sharding, and of its Trainer. Each runs on every rank."""

import runpy
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, Trainer
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

import cutlass_backend
from cutlass_backend.errors import WeightError
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights.layer import PackedLinear
from tests.integrations.models import assert_near
from tests.integrations.sharded import held_bytes, place, tolerance
from tests.weights import convert_


def load(folder, device, how=None, **options):
    if how:
        options["distributed_config"] = DistributedConfig(**{f"{how}_size": 2})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=place(device)["dtype"], **options)
    return model if how else model.to(device)


def assert_same_model(model, whole, device):
    ids = torch.arange(12, device=device).view(2, 6)
    assert held_bytes(model.model.layers) < 0.55 * held_bytes(whole.model.layers)
    assert [isinstance(x, PackedLinear) for x in model.modules()] == [
        isinstance(x, PackedLinear) for x in whole.modules()
    ]
    gradients = []
    for each in (model, whole):  # with gradients, transformers calls a layer on DTensors
        each(ids, labels=ids).loss.backward()
        gradients.append(each.model.norm.weight.grad)
    assert_near(getattr(gradients[0], "full_tensor", lambda: gradients[0])(), gradients[1], 3 * tolerance(device))
    with torch.no_grad():
        assert_near(model(ids).logits + 0, whole(ids).logits, 3 * tolerance(device))
        if device == "cuda":
            assert our_launches(lambda: model(ids))[1]
    assert model.generate(ids, max_new_tokens=2, do_sample=False).shape == (2, 8)


def converted_after_sharding(device, folder, kind, how):
    model, whole = convert_(load(folder, device, how), kind), convert_(load(folder, device), kind)
    assert_same_model(model, whole, device)


def converted_before_the_plan_is_applied(device, folder, kind):
    model, whole = (convert_(load(folder, device), kind) for _ in range(2))
    config, mesh = DistributedConfig(tp_size=2), init_device_mesh(device, (2,))
    if hasattr(model, "_resolve_parallel_plans"):  # later releases take the plan as an argument
        model._mesh_manager = None
        apply_tensor_parallelism(model, mesh, model._resolve_parallel_plans(config)[0])
    else:
        apply_tensor_parallelism(model, mesh)
    assert_same_model(model, whole, device)


def converted_while_loading(device, folder, how):
    model, whole = (
        load(folder, device, x, quantization_config=cutlass_backend.CutlassConfig("int4")) for x in (how, None)
    )
    assert_same_model(model, whole, device)


def saved_and_loaded(device, folder, kind, how):
    whole = convert_(load(folder, device), kind)
    whole.save_pretrained(first := f"{folder}/{kind} {how}")
    distributed.barrier()
    model = load(first, device, how)
    model.save_pretrained(second := f"{first} again")
    distributed.barrier()
    assert_same_model(model, whole, device)
    again = load(second, device).state_dict()
    assert all(torch.equal(again[key], x) for key, x in whole.state_dict().items())


def cutting_a_group_is_refused(device, folder):
    with pytest.raises(WeightError, match=r"layer 'model\.layers\.0\.mlp\.down_proj'.* group of 128"):
        load(folder, device, "tp", quantization_config=cutlass_backend.CutlassConfig("int4"))


def run_finetune(*arguments):
    """Runs the example, and gives its Trainer. On a GPU, its last step must be compiled and run our int4 kernels."""
    training_step, ours = Trainer.training_step, []

    def profiled(trainer, *args, **kwargs):
        step = partial(training_step, trainer, *args, **kwargs)
        if not torch.cuda.is_available() or trainer.state.global_step + 1 < trainer.state.max_steps:
            return step()
        loss, ours[:] = our_launches(step)
        return loss

    counters.clear()
    with (
        mock.patch.object(sys, "argv", ["finetune", *map(str, arguments)]),
        mock.patch.object(Trainer, "training_step", profiled),
    ):
        trainer = runpy.run_path("examples/finetune.py", run_name="__main__")["trainer"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0], losses
    if torch.cuda.is_available():
        assert counters["stats"]["unique_graphs"]
        assert any("_int4_" in name for name in ours), ours
    return trainer


def finetunes(*arguments):
    trainer = run_finetune(*arguments)
    wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    mine = torch.cat([x.detach().flatten() for x in trainer.model.parameters() if x.requires_grad])
    distributed.broadcast(first := mine.clone(), 0)
    assert torch.equal(mine, first)
