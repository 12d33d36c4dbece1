"""Converted models on two real ranks, on the CPU."""

import pytest

from tests.integrations import sharded
from tests.integrations.models import WEIGHT_ONLY
from tests.weights import ALL_KINDS


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("how", ["tp", "fsdp", "fsdp layers", "tp and fsdp"])
@pytest.mark.parametrize("convert_first", [True, False])
def test_each_rank_holds_its_share_and_the_results_are_unchanged(ranks, kind, how, convert_first):
    ranks.run(sharded.shards_match, "cpu", kind, how, convert_first)


@pytest.mark.parametrize(
    ("kind", "hidden"), [("int4", 192), ("int8", 100), ("fp8", 72), ("2:4", 96), ("2:4", 80), ("fp8 2:4", 112)]
)
@pytest.mark.parametrize("convert_first", [True, False])
def test_shares_that_end_inside_a_tile(ranks, kind, hidden, convert_first):
    ranks.run(sharded.odd_shares_match, "cpu", kind, hidden, convert_first)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_columns_that_do_not_divide_evenly(ranks, kind):
    ranks.run(sharded.uneven_columns_match, "cpu", kind)


def test_a_shard_that_would_cut_a_group_is_refused_with_the_model_unchanged(ranks):
    ranks.run(sharded.cutting_a_group_is_refused, "cpu")


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_ranks_whose_weights_differ_take_those_of_the_first(ranks, kind):
    ranks.run(sharded.the_first_rank_is_the_source, "cpu", kind)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_fsdp_mixed_precision_casts_neither_codes_nor_scales(ranks, kind):
    ranks.run(sharded.mixed_precision_keeps_codes_and_scales, "cpu", kind)


def test_a_head_that_is_tied_under_fsdp_is_converted_alone(ranks):
    ranks.run(sharded.a_tied_embedding_stays_dense, "cpu")


@pytest.mark.parametrize("kind", ["int4", "2:4", "fp8 2:4"])
@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_checkpoints_do_not_depend_on_the_ranks(ranks, kind, how, tmp_path):
    ranks.run(sharded.checkpoints_do_not_depend_on_the_ranks, "cpu", kind, how, tmp_path)


@pytest.mark.parametrize("kind", WEIGHT_ONLY)
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_lora_gradients_are_those_of_the_dequantised_model(ranks, kind, how):
    ranks.run(sharded.lora_gradients_match, "cpu", kind, how)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_sharded_models_compile(ranks, how):
    ranks.run(sharded.compiled_shards_match, "cpu", "int4", how)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_loading_into_fsdp_after_a_forward(ranks, kind):
    ranks.run(sharded.loading_after_a_forward, "cpu", kind)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_is_checked_and_cast_before_any_shard_changes(ranks, how, broadcast):
    ranks.run(sharded.full_state_dicts_are_checked_before_they_are_copied, "cpu", how, broadcast)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_accelerate_loads_fsdp_from_the_first_rank(ranks, kind):
    ranks.run(sharded.accelerate_sends_the_first_ranks_weights, "cpu", kind)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_layers_that_are_replicated_as_dtensors(ranks, kind):
    ranks.run(sharded.replicas_match, "cpu", kind)
