"""Mixtures of experts, and block scales, on two real ranks, on the CPU."""

import pytest
import torch

from tests.experts import moe
from tests.integrations import sharded_experts as checks
from tests.integrations.pretrained import saved


@pytest.mark.parametrize("kind", ["int4", "fp8 blocks"])
def test_fsdp_and_ddp_take_quantised_experts(ranks, kind):
    ranks.run(checks.fsdp_and_ddp_work, kind)


def test_experts_that_are_sharded_are_refused_with_the_model_unchanged(ranks):
    ranks.run(checks.sharded_experts_are_not_converted)


def test_plans_that_shard_quantised_experts_are_refused_with_the_model_unchanged(ranks):
    ranks.run(checks.plans_are_refused)


def test_quantised_experts_are_not_loaded_sharded(ranks, tmp_path):
    ranks.run(checks.loading_sharded_is_refused, str(saved(moe("Mixtral"), tmp_path)))


def test_dense_experts_run_under_tensor_and_expert_parallelism(ranks, tmp_path):
    ranks.run(checks.dense_experts_run_in_parallel, str(saved(moe(dtype=torch.float32), tmp_path)))


@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_block_scales_are_sharded(ranks, how):
    ranks.run(checks.blocks_are_sharded_whole, how)
