"""The program on GEMMs with stores, batches, parts, two weights or other types, and on random epilogues."""

import pytest
import torch

from cutlass_backend import GemmSpec, Kernel, candidates
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.spec import Problem
from cutlass_backend.spec.functions import FUNCTIONS
from tests.gpu.expressions import random_epilogue
from tests.standalone.programs import manifest_of, raw
from tests.standalone.test_program import PLAIN, capture, random_operands
from tests.supported import fitted
from tests.test_reference import AWKWARD, FORMS, emulate, in_tf32

SMALL = Problem(20, 24, 64)


def prepare(form):
    problem = fitted(FORMS[form], SMALL)
    kernel = candidates(FORMS[form], *SMALL[:3])[0]
    return kernel, random_operands(kernel, problem)


def first_wrong(fake_gpu):
    status, report = fake_gpu.run()
    assert (status, report["wrong_values"]) == (1, 1)
    return [report[f"first_wrong_{what}"] for what in ("matrix", "batch", "row", "column")]


@pytest.mark.parametrize(
    "epilogue",
    [*AWKWARD.values(), *(random_epilogue(seed) for seed in range(2 * len(FUNCTIONS)))],
    ids=[*AWKWARD, *map(str, range(2 * len(FUNCTIONS)))],
)
def test_the_evaluator_agrees_with_torch_in_fp32(fake_gpu, epilogue):
    kernel = Kernel(GemmSpec("bf16", epilogue=epilogue, out_dtype="fp32"), PLAIN.config)
    operands, out = random_operands(kernel, SMALL), empty_output(kernel.spec, SMALL, "cpu")
    capture(fake_gpu, kernel, operands)
    emulate(kernel.spec, *operands, out=out)
    fake_gpu.answer(out)
    assert fake_gpu.run("--rounds", "0")[0] == 0
    fake_gpu.answer(torch.where(out.isfinite(), out + 0.1 * out.abs().clamp(min=1), 1))
    assert fake_gpu.run("--rounds", "0")[1]["wrong_values"] > 0.3 * out.numel()


def test_stores_are_checked_guarded_saved_and_compared_with_the_capture(fake_gpu):
    kernel, operands = prepare("stores")
    captured, right = capture(fake_gpu, kernel, operands)
    assert not (fake_gpu.folder / "tensors/store0.bin").exists()
    captured.add_output(fake_gpu.folder)
    assert fake_gpu.run("--save", fake_gpu.folder / "saved")[0] == 0
    assert (fake_gpu.folder / "saved/store1.bin").read_bytes() == raw(operands[-1])
    assert fake_gpu.run(FAKE_FAULT="before_store")[1]["stray_bytes"] == 4
    fake_gpu.answer(right, operands, 1)
    assert fake_gpu.run()[1]["unwritten_values"] == right.numel()
    operands[-1][3, 4] += 1
    fake_gpu.answer(right, operands, 2)
    assert first_wrong(fake_gpu) == ["store1", 0, 3, 4]
    assert fake_gpu.run()[1]["differences_from_capture"] == 1


def test_batches_keep_their_strides_and_a_shared_matrix_is_captured_once(fake_gpu):
    kernel, (a, b, bias) = prepare("baddbmm")
    a = a.transpose(0, 1).contiguous().transpose(0, 1)
    _, right = capture(fake_gpu, kernel, [a, b[:1].expand_as(b), bias[0]])
    assert [x.get("batch_stride") for x in manifest_of(fake_gpu.folder)["operands"]] == [64, None, None]
    status, report = fake_gpu.run()
    assert (status, report["problem"]) == (0, "20x24x64x3")
    assert report["tflops"] == pytest.approx(2 * 20 * 24 * 64 * 3 / 1e9)
    assert report["gb_per_s"] == pytest.approx(2 * (a.numel() + 64 * 24 + 4 * 20 * 24) / 1e6)
    right[2, 5, 6] += 1
    fake_gpu.answer(right)
    assert first_wrong(fake_gpu) == ["out", 2, 5, 6]


def test_a_gated_kernel_counts_both_products_and_tells_its_weights_apart(fake_gpu):
    kernel, (a, gate, up) = prepare("gated")
    _, right = capture(fake_gpu, kernel, [a, gate, up])
    assert fake_gpu.run()[1]["tflops"] == pytest.approx(4 * 20 * 24 * 64 / 1e9)
    capture(fake_gpu, kernel, [a, up, gate])
    fake_gpu.answer(right)
    assert fake_gpu.run()[1]["wrong_values"] > 0.9 * right.numel()


@pytest.mark.parametrize("form", ["parts", "int32"])
def test_an_error_of_one_in_the_last_column_is_found(fake_gpu, form):
    _, right = capture(fake_gpu, *prepare(form))
    right[7, -1] += 1
    fake_gpu.answer(right)
    assert first_wrong(fake_gpu) == ["out", 0, 7, 23]


def test_tf32_may_be_rounded_even_when_its_errors_add_up(fake_gpu):
    kernel, (a, b) = prepare("tf32")
    capture(fake_gpu, kernel, [a.fill_(1 + 2**-11 - 2**-20), b.fill_(1 + 2**-11 - 2**-20)])
    fake_gpu.answer(in_tf32(a, b))
    assert fake_gpu.run()[0] == 0
    fake_gpu.answer(in_tf32(a, b) * (1 - 2**-9))
    assert fake_gpu.run()[0] == 1
