"""The program's operands, reference, checks and reports, without a GPU."""

import json
import re
import subprocess

import pytest
import torch

from cutlass_backend.runtime.evaluation import dense_weight, evaluate
from cutlass_backend.runtime.operands import RandomOperands, torch_dtype
from cutlass_backend.runtime.recorder import Capture
from cutlass_backend.spec import Family, Problem
from cutlass_backend.spec.functions import FUNCTIONS
from cutlass_backend.spec.tensors import stores_in, tensors_of
from cutlass_backend.standalone import runner
from cutlass_backend.standalone.manifest import Case
from tests.builds import BLACKWELL
from tests.gpu.checks import exact
from tests.grouped import GROUPED_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.standalone.programs import load, manifest_of
from tests.stock import needs_nvcc
from tests.supported import ALIGNED, OP_KERNELS, RAGGED, SUPPORTED, fitted, op_kernels, written_values

LISTED = KERNELS + MIXED_KERNELS + SPARSE_KERNELS + FEATURE_KERNELS + GROUPED_KERNELS
PLAIN, SMALL = KERNELS[0], Problem(20, 24, 64)


def each_spec_of(kernels):
    """The fake GPU is a Hopper."""
    by_spec = {x.spec: x for x in kernels if x.arch not in BLACKWELL}
    return pytest.mark.parametrize("kernel", by_spec.values(), ids=lambda kernel: kernel.name)


def random_operands(kernel, problem):
    return RandomOperands(kernel.spec, torch.device("cpu"))(problem)


def seeded_operands(fake_gpu, kernel, problem, *options):
    fake_gpu.run("--rounds", "0", "--save", fake_gpu.folder / "saved", *options)
    return [load(fake_gpu.folder / "saved", role) for role in tensors_of(kernel.spec, problem)]


def answer_rightly(fake_gpu, kernel, operands):
    """Returns the right output, which the kernel now gives. What it stores is now among the operands."""
    right = exact(kernel, *operands).to(torch_dtype(kernel.spec.out_dtype))
    fake_gpu.answer(right, operands, len(stores_in(kernel.spec, operands)))
    return right


def capture(fake_gpu, kernel, operands, out=None):
    right = answer_rightly(fake_gpu, kernel, operands)
    captured = Capture(kernel, operands, right if out is None else out, with_values=True)
    fake_gpu.install(captured.case)
    return captured, right


def test_the_cxx_reference_has_the_same_epilogue_functions_as_the_spec():
    table = re.findall(r'^ *\{"(\w+)", (\d+), OF_X', (runner.SOURCES / "bounds.h").read_text(), re.MULTILINE)
    assert sorted(table) == sorted((name, str(function.arity)) for name, function in FUNCTIONS.items())


@each_spec_of(SUPPORTED + LISTED)
def test_seeded_operands_are_like_the_tuners_and_the_reference_agrees_with_torch(fake_gpu, kernel):
    spec, problem = kernel.spec, fitted(kernel.spec, RAGGED)
    fake_gpu.install(Case(kernel, problem))
    operands = seeded_operands(fake_gpu, kernel, problem)
    for ours, tuners, role in zip(operands, random_operands(kernel, problem), tensors_of(spec, problem), strict=True):
        if ours.numel() > 100 and not role.is_written:
            assert ours.double().std() == pytest.approx(tuners.double().std(), rel=0.25)
        if role.whole_up_to or role.name.startswith("metadata"):
            assert set(ours.unique().tolist()) <= {
                *tuners.unique().tolist(),
                *range(-role.whole_up_to, role.whole_up_to + 1),
            }

    right = answer_rightly(fake_gpu, kernel, operands)
    status, report = fake_gpu.run("--rounds", "0")
    assert (status, report["checked_values"]) == (0, written_values(spec, problem))
    assert report["relative_error"] < 2**-8
    assert report["worst_share_of_tolerance"] <= 1

    operands[0] = operands[0].double()
    operands[0][..., -1] = 0  # as if the kernel stopped one short
    short = answer_rightly(fake_gpu, kernel, operands)
    status, report = fake_gpu.run("--rounds", "0")
    assert status == 1
    assert report["wrong_values"] > (short != right).sum() / 100


@each_spec_of(OP_KERNELS + LISTED)
def test_captured_operands_are_loaded_with_their_strides(fake_gpu, kernel):
    operands = random_operands(kernel, fitted(kernel.spec, RAGGED))
    captured, _ = capture(fake_gpu, kernel, operands)
    captured.add_output(fake_gpu.folder)
    status, report = fake_gpu.run()
    assert (status, report["differences_from_capture"]) == (0, 0)
    assert [x["strides"] for x in manifest_of(fake_gpu.folder)["operands"][:2]] == [
        list(x.stride()[-2:]) for x in operands[:2]
    ]


@needs_nvcc
@pytest.mark.parametrize("kernel", op_kernels(Family.STOCK, ALIGNED), ids=lambda kernel: kernel.name)
def test_the_reference_agrees_with_torch_on_the_operands_of_stock_kernels(fake_gpu, kernel):
    capture(fake_gpu, kernel, random_operands(kernel, ALIGNED))
    status, report = fake_gpu.run()
    assert (status, report["checked_values"]) == (0, ALIGNED.m * ALIGNED.n)


def test_a_seed_gives_the_same_operands_each_time_and_replaces_captured_ones(fake_gpu):
    operands = random_operands(PLAIN, SMALL)
    capture(fake_gpu, PLAIN, operands)
    assert all(map(torch.equal, seeded_operands(fake_gpu, PLAIN, SMALL), operands))
    first, again, other = (seeded_operands(fake_gpu, PLAIN, SMALL, "--seed", seed)[0] for seed in "778")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("kernel", [MIXED_KERNELS[0], MIXED_KERNELS[5]], ids=["groups", "offsets"])
def test_weights_may_be_rounded_even_when_their_errors_add_up(fake_gpu, kernel):
    a, *rest = random_operands(kernel, Problem(8, 256, 8192))
    capture(fake_gpu, kernel, [a.fill_(2**-4), *rest])
    weight, inputs = rest[: kernel.spec.weight_operands], rest[kernel.spec.weight_operands :]
    rounded = dense_weight(kernel.spec, a.shape[1], *weight, dtype=torch.float64).to(a.dtype)
    fake_gpu.answer(evaluate(kernel.spec.epilogue, a.double() @ rounded.double(), inputs).to(a.dtype))
    assert fake_gpu.run()[0] == 0


def test_nan_and_overflow_pass_only_where_they_belong(fake_gpu):
    kernel = KERNELS[1]
    a, b, bias = random_operands(kernel, SMALL)
    a[0, 0], a[1] = torch.nan, 30000
    _, right = capture(fake_gpu, kernel, [a, b, bias])
    assert right[1].isinf().any()
    assert fake_gpu.run()[0] == 0
    right[0, 3], right[2, 0] = 1, torch.inf
    fake_gpu.answer(right)
    _, report = fake_gpu.run()
    assert (report["wrong_values"], report["first_wrong_row"], report["first_wrong_column"]) == (2, 0, 3)


def test_an_infinite_operand_does_not_excuse_its_row(fake_gpu):
    a, *rest = random_operands(KERNELS[2], SMALL)
    a[0, 0] = torch.inf
    _, right = capture(fake_gpu, KERNELS[2], [a, *rest])
    assert fake_gpu.run()[0] == 0
    right[0] = torch.where(right[0] == 0, 1000, -torch.inf)
    fake_gpu.answer(right)
    assert fake_gpu.run()[1]["wrong_values"] == SMALL.n


def test_a_large_problem_is_checked_at_its_edges_and_in_every_tile(fake_gpu):
    problem = Problem(7168, 1000, 640)
    _, right = capture(fake_gpu, PLAIN, random_operands(PLAIN, problem))

    def wrong_values(rows, cols, *options):
        spoilt = right.clone()
        spoilt[rows, cols] += 1000
        fake_gpu.answer(spoilt)
        _, report = fake_gpu.run("--rounds", "0", *options)
        assert (report["checked_values"] == right.numel()) == bool(options)
        return report["wrong_values"]

    assert wrong_values(slice(-128, None), 5) == 128
    assert wrong_values(slice(None), -256) == problem.m
    every_third_tile = torch.arange(problem.m) // 128 % 3 == 0
    assert wrong_values(every_third_tile, 300) == 2 * 19  # groups of 112 and 16 rows
    assert wrong_values(4321, 300, "--all") == 1


@pytest.mark.parametrize(
    ("fault", "count"),
    [
        *((fault, "stray_bytes") for fault in ("before", "after", "between", "operand", "workspace")),
        *((fault, "unrepeatable_values") for fault in ("race", "once")),
        ("late", "stray_bytes_after_timing"),
    ],
)
def test_a_kernel_with_right_values_can_still_fail(fake_gpu, fault, count):
    capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL), torch.empty(20, 40, dtype=torch.bfloat16)[:, 3:27])
    assert manifest_of(fake_gpu.folder)["out"]["misalignment"] % 16 == 6
    assert fake_gpu.run()[0] == 0
    status, report = fake_gpu.run(FAKE_FAULT=fault)
    assert (status, report["result"], report["wrong_values"]) == (1, "mismatch", 0)
    assert report[count] == {"race": 1, "once": 20 * 24}.get(fault, 2)


def test_one_bit_of_difference_from_the_capture_fails(fake_gpu):
    captured, right = capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL))
    right.view(torch.int16)[3, 4] ^= 1
    captured.add_output(fake_gpu.folder)
    status, report = fake_gpu.run()
    assert (status, report["wrong_values"], report["differences_from_capture"]) == (1, 0, 1)
    assert "overwrite the captured" in fake_gpu.run("--save", fake_gpu.folder / "tensors/.")[1]["error"]


def test_a_kernel_that_writes_nothing_fails(fake_gpu):
    fake_gpu.install(Case(PLAIN, SMALL))
    status, report = fake_gpu.run()
    assert (status, report["unwritten_values"]) == (1, 20 * 24)


def test_rates_follow_from_the_time(fake_gpu):
    capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL))
    _, report = fake_gpu.run()
    assert (report["gpu"], report["us"]) == ('Fake "GPU"', 1000)
    assert report["tflops"] == pytest.approx(2 * 20 * 24 * 64 / 1e9)
    assert report["gb_per_s"] == pytest.approx(2 * (20 * 24 + 44 * 64) / 1e6)


@pytest.mark.parametrize(
    ("options", "variables", "status", "cause"),
    [
        ("", {"FAKE_FAULT": "launch"}, 3, "the fake launch failed"),
        ("", {"FAKE_STREAM_STATUS": "700"}, 3, "CUDA error 700"),
        ("--timeout 1", {"FAKE_STREAM_STATUS": "600"}, 3, "still running after 1 s"),
        ("", {"FAKE_INIT_STATUS": "100"}, 4, "cuInit"),
        ("", {"FAKE_MAJOR": "8"}, 4, "the kernel is for sm90"),
        ("--device 1", {}, 4, "GPU 1"),
        ("--rounds many", {}, 2, "--rounds takes a whole number"),
        ("--seed", {}, 2, "--seed needs a value"),
        ("--fast", {}, 2, "no option --fast"),
        ("--save /dev/null/folder", {}, 2, "/dev/null/folder/a.bin"),
    ],
)
def test_each_kind_of_failure_has_its_exit_status(fake_gpu, options, variables, status, cause):
    capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL))
    outcome, report = fake_gpu.run(*options.split(), **variables)
    assert outcome == status
    assert cause in report["error"]


@pytest.mark.parametrize(("major", "status"), [("9", 4), ("10", 4), ("12", 0)])
def test_a_kernel_for_sm120_needs_such_a_gpu(fake_gpu, major, status):
    kernel = next(x for x in OP_KERNELS if x.arch == "sm120")
    capture(fake_gpu, kernel, random_operands(kernel, SMALL))
    outcome, report = fake_gpu.run("--rounds", "0", FAKE_MAJOR=major)
    assert (outcome, "the kernel is for sm120" in report.get("error", "")) == (status, status == 4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda manifest: manifest.update(version=2), "version must be 1"),
        (lambda manifest: manifest.pop("problem"), 'lacks "problem"'),
        (lambda manifest: manifest["problem"].update(k=4096), "the problem needs 4096x24"),
        (lambda manifest: manifest["operands"].pop(), "no operand b"),
        (lambda manifest: manifest["operands"][0].update(shape=[21, 64]), "a.bin has 2560 bytes"),
        (lambda manifest: manifest["operands"][0].update(type="fp4"), "operands.0.type is not a known type"),
        (lambda manifest: manifest["out"].update(strides=[2**47, 1]), "this host has"),
        (lambda manifest: manifest["kernel"]["spec"].update(epilogue=["sin", "acc"]), "not a known function"),
    ],
)
def test_a_damaged_manifest_is_named(fake_gpu, damage, cause):
    capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL))
    damage(manifest := manifest_of(fake_gpu.folder))
    (fake_gpu.folder / "manifest.json").write_text(json.dumps(manifest))
    status, report = fake_gpu.run()
    assert status == 2
    assert cause in report["error"]


def test_help_and_text(fake_gpu):
    capture(fake_gpu, PLAIN, random_operands(PLAIN, SMALL))
    variables = {"LD_LIBRARY_PATH": fake_gpu.fakes, "FAKE_ANSWER": fake_gpu.folder / "answer"}
    assert "Exit status" in subprocess.check_output([fake_gpu.folder / "repro", "--help"], env={}, text=True)
    text = subprocess.check_output([fake_gpu.folder / "repro"], env=variables, text=True)
    for part in (PLAIN.name, "relative to float64", "1000.00 us", "TFLOP/s", "GB/s", "passed"):
        assert part in text
