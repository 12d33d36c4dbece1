"""From a name in the AUTOTUNE table or the profiler to a folder."""

import re

import pytest
import torch

import cutlass_backend
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import SpecError
from cutlass_backend.kernels import Plan, Range
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import Problem
from cutlass_backend.standalone import folder
from tests.kernels import KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.standalone.programs import manifest_of
from tests.supported import OP_KERNELS, SUPPORTED

DIGESTED = KERNELS[4]


def test_a_name_spells_out_its_kernel_unless_it_has_a_digest():
    for kernel in SUPPORTED + KERNELS + MIXED_KERNELS + SPARSE_KERNELS:
        has_digest = re.search("_[0-9a-f]{8}(_|$)", kernel.name)
        assert kernel_named(kernel.name) == (None if has_digest else kernel)


def test_a_spelt_name_needs_no_record(tmp_path):
    cutlass_backend.repro(f" {OP_KERNELS[0].name}\n", tmp_path, shape=(3, 8, 16))
    assert manifest_of(tmp_path)["name"] == OP_KERNELS[0].name


@pytest.fixture
def record(monkeypatch, empty_cache):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(folder, "write", lambda case, *_, **__: case)

    def save(name, plan, problem, us):
        Record(Problem(*problem), [name, "aten"], torch.device("cuda")).save([us, 10], {name: plan})

    return save


def test_a_record_gives_the_kernel_and_the_shape_at_which_it_won(record, empty_cache):
    record(DIGESTED.name, Plan.single(DIGESTED), (16, 64, 64), 9)
    record(DIGESTED.name, Plan.single(DIGESTED), (32, 64, 64), 11)
    for index, damage in enumerate(["{", '{"version": 2, "us": {"%s": 1}}', '["%s"]']):
        (empty_cache / f"tuning/{index}.json").write_text(damage.replace("%s", DIGESTED.name))
    case = cutlass_backend.repro(DIGESTED.name, "unused")
    assert (case.kernel, case.problem) == (DIGESTED, Problem(16, 64, 64))
    assert cutlass_backend.repro(DIGESTED.name, "unused", shape=(1, 2, 3)).problem == Problem(1, 2, 3)


def test_a_record_keeps_the_batch_size(record):
    kernel = next(kernel for kernel in SUPPORTED if kernel.spec.batched)
    record(kernel.name, Plan.single(kernel), (16, 64, 64, 12), 9)
    assert cutlass_backend.repro(kernel.name, "unused").problem == Problem(16, 64, 64, 12)


def test_a_choice_for_a_symbolic_m_gives_the_winner_of_the_range(record):
    small, large = (cutlass_backend.candidates(KERNELS[0].spec, m, 4096, 4096)[0] for m in (8, 4096))
    name = "cutlass_plugin_sm90_dense_bf16_rc_by_m_0123abcd"
    record(name, Plan(small.spec, (Range(8, small), Range(64, None), Range(128, large))), (5, 64, 64), 9)
    assert cutlass_backend.repro(name, "unused").kernel == small
    assert cutlass_backend.repro(name, "unused", shape=(999, 64, 64)).kernel == large
    with pytest.raises(SpecError, match="leaves M = 9 to ATen"):
        cutlass_backend.repro(name, "unused", shape=(9, 64, 64))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (DIGESTED.name, "only where it was tuned"),
        (KERNELS[0].name[:-9], "Copy the whole name"),
        (KERNELS[0].name.replace("_s4", "_s9"), "bytes of shared memory"),
        ("", "neither spells out"),
    ],
)
def test_a_name_that_leads_nowhere_says_why(record, name, cause):
    with pytest.raises(SpecError, match=cause):
        cutlass_backend.repro(name, "unused", shape=(8, 8, 8))


def test_only_a_batched_kernel_takes_a_batch_size(tmp_path):
    with pytest.raises(SpecError, match="is not batched"):
        cutlass_backend.repro(KERNELS[0].name, tmp_path, shape=(8, 8, 8, 4))
    assert not list(tmp_path.iterdir())
