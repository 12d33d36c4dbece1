"""The examples on language models, offline, with a tiny random model."""

import multiprocessing
import os
import re
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from cutlass_backend import report
from cutlass_backend.runtime.device import our_launches
from tests import models

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from tests.integrations import sharded_transformers


def test_generate_runs_int8_kernels_in_the_prefill_and_in_one_compiled_graph(
    tmp_path, monkeypatch, capsys, fresh_inductor
):
    monkeypatch.setattr(sys, "argv", ["generate", models.save_llama(tmp_path / "model"), "1 2 3", "4 5 6 7 8"])
    names = runpy.run_path("examples/generate.py", run_name="__main__")
    text = re.search(r"^4 5 6 7 8( \d+){24}$", capsys.readouterr().out, re.MULTILINE)[0]

    model, tokens = names["model"], names["tokenizer"]("4 5 6 7 8", return_tensors="pt").to("cuda")
    with torch.no_grad():
        assert len(our_launches(lambda: model(**tokens))[1]) == 7 * models.LAYERS + 1
    with torch.compiler.set_stance("fail_on_recompile"):
        again, ours = our_launches(lambda: names["complete"]("4 5 6 7 8"))
        winners = {gemm.winner for gemm in report(names["complete"], "1 2 3").gemms if gemm.b == "int8"}
    assert again == text
    assert winners & set(ours)
    assert len(ours) >= 7 * models.LAYERS + 1 + 23  # the prefill's, and some in each decode step


def finetune(*arguments):
    """Keeps the Trainer, which cannot be pickled, in its process."""
    sharded_transformers.run_finetune(*arguments)


def test_finetune_learns_through_a_compiled_step_on_int4_kernels(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
    (text := tmp_path / "text").write_text(" ".join(map(str, [*range(16)] * 16)))
    arguments = models.save_llama(tmp_path / "model"), text, tmp_path / "lora", "--window=16", "--steps=4"
    # It changes Inductor's settings for good, and Trainer changes the environment.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(finetune, *arguments).result()
    assert (tmp_path / "lora/adapter_model.safetensors").exists()
