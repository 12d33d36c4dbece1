"""The manual's recipe for transformers' Trainer, whose own list of backends lacks ours."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config

from cutlass_backend import quantize_


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.trained = nn.Linear(128, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return {"loss": self.trained(self.frozen(x)).float().square().mean()}


@mock.patch.dict(os.environ)  # Trainer leaves its settings there
def test_the_backend_token_reaches_the_compile_that_trainer_starts(cpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    quantize_(model := Regressor().bfloat16(), "int4", filter_fn=lambda _, name: name == "frozen")
    before, samples = model.trained.weight.clone(), [{"x": x} for x in torch.randn(32, 128).bfloat16()]
    options = {"max_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 16, "save_strategy": "no"}
    training = transformers.TrainingArguments(str(tmp_path), torch_compile=True, use_cpu=True, **options)
    with config.patch(max_autotune_gemm=True, max_autotune_gemm_backends="ATEN,CUTLASS_PLUGIN"):
        _, specs = cpu.specs_in(transformers.Trainer(model, training, train_dataset=samples).train)
    assert {bool(spec.weights) for spec in specs} == {True, False}
    assert not torch.equal(model.trained.weight, before)
