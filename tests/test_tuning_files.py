"""The two files that users keep: pins, and recorded runs."""

import multiprocessing

import pytest

from cutlass_backend import CutlassBackendWarning, GemmSpec
from cutlass_backend.autotune import jobs, pins
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.errors import SettingError, SpecError
from cutlass_backend.spec import Arch, Problem
from tests.ampere_kernels import AMPERE_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.stock_sm90_kernels import STOCK_SM90_KERNELS

KERNEL = KERNELS[0]
PINS_V1 = """version 1
16x4096x4096                 cutlass_plugin_sm90_dense_bf16_rc_128x256x64_s4_c2x1
17-64x4096x4096              aten_dense_bf16_rc
65-*x4096x4096               cutlass_plugin_sm90_dense_bf16_rc_128x256x64_s4_c2x1
*x64x128x12                  aten_dense_bf16_rc
"""
RUN_V1 = (
    '{"version": 1, "way": "static", "shapes": ["16x64x128"], "aten": true, "deterministic": false, '
    '"strides": [[256, 1], [1, 128]], '
    '"spec": {"dtype": "bf16", "a_layout": "row", "b_layout": "column", "epilogue": "acc"}}'
)
JOB = Job(Way.STATIC, GemmSpec("bf16"), (Problem(16, 64, 128),), with_aten=True, strides=((256, 1), (1, 128)))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_PINS", str(tmp_path / "file"))
    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "file"))
    return tmp_path / "file"


def choice_at(m, spec=KERNEL.spec):
    pin = pins.find(spec, Problem(m, 4096, 4096), Arch.SM90)
    return pin and pin.choice


def test_version_1_pins_are_read_and_written(path):
    path.write_text(PINS_V1)
    assert [choice_at(m) for m in (15, 16, 64, 10**6)] == [None, KERNEL.name, "aten_dense_bf16_rc", KERNEL.name]
    assert pins.dumps((x.shapes, KERNEL.spec, x.kernel(KERNEL.spec, Arch.SM90)) for x in pins.load()) == PINS_V1


@pytest.mark.parametrize(
    "text",
    [
        "\N{BYTE ORDER MARK}# mine\r\n\r\n16X4096X4096\t{upper}  # fast\r\n",
        "16, 4096, 4096, {name}",
        "  16 x 4096 \N{MULTIPLICATION SIGN} 4096 = {name}\r",
        "*,4096,4096: {name}",
        "9 - 16x4096x4096;{name};",
    ],
)
def test_pins_may_be_typed_loosely(path, text):
    path.write_bytes(text.format(name=KERNEL.name, upper=KERNEL.name.upper()).encode())
    assert choice_at(16) == KERNEL.name


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("16x4096x4096", "expected a shape and then"),
        ("aten", "expected a shape and then"),
        ("16x4096x4096 cublas", "expected a shape and then"),
        ("16x4096 aten", "not three positive sizes"),
        ("16x*x4096 aten", "not three positive sizes"),
        ("0-8x64x64 aten", "not a range such as"),
        ("32-16x64x64 aten", "runs backwards"),
        ("16x64x64 cutlass_plugin_sm90_dense_bf16_rc_100x256x64_s4", "names no kernel"),
        ("version 2", "reads pins of version 1"),
        ("x " * 10**5, "expected a shape and then"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_pin_is_named_by_file_line_and_cause(path, line, cause):
    path.write_text(f"# mine\n1x8x8 aten\n{line}\n")
    with pytest.raises(SettingError, match=f"{path}:3: .*{cause}") as error:
        pins.load()
    assert len(str(error.value)) < 400


def test_a_file_of_pins_that_cannot_be_read_is_an_error(path):
    with pytest.raises(SettingError, match="No such file"):
        pins.load()
    path.write_text("1x8x8 aten", encoding="utf-16")
    with pytest.raises(SettingError, match="not UTF-8"):
        pins.load()


def test_the_narrowest_pin_holds_and_then_the_one_that_names_the_op(path):
    path.write_text(f"*x4096x4096 aten\n*x4096x4096 {KERNEL.name}\n8x4096x4096 aten")
    assert [choice_at(8), choice_at(9), choice_at(9, GemmSpec("fp16"))] == ["aten", KERNEL.name, "aten"]


def test_a_pin_for_another_op_warns(path):
    path.write_text(f"16x4096x4096 {KERNEL.name}")
    with pytest.warns(CutlassBackendWarning, match=r"file:1 is not honoured: .* than \w+_fp16_rc_\*"):
        assert choice_at(16, GemmSpec("fp16")) is None


def test_any_kernel_can_be_pinned(path):
    kernels = KERNELS + MIXED_KERNELS + SPARSE_KERNELS + FEATURE_KERNELS + AMPERE_KERNELS
    kernels = dict(enumerate(kernels + STOCK_SM80_KERNELS + STOCK_SM90_KERNELS, start=1))
    path.write_text(pins.dumps((pins.Shapes(m, Problem(m, 8, 8)), x.spec, x) for m, x in kernels.items()))
    for m, kernel in kernels.items():
        assert pins.find(kernel.spec, Problem(m, 8, 8), kernel.arch).kernel(kernel.spec, kernel.arch) == kernel


def test_a_version_1_run_is_written_and_read(path):
    for _ in range(2):
        jobs.record(JOB)
    assert path.read_text() == RUN_V1 + "\n"
    path.write_bytes(f"\N{BYTE ORDER MARK}{RUN_V1}\r\n\r\n{RUN_V1}".encode())
    assert jobs.read(path) == [JOB]


def test_ranks_record_into_one_file_after_one_was_killed_in_mid_line(path):
    def rank(n):
        for m in range(1, 51):
            jobs.record(Job(Way.EAGER, JOB.spec, (Problem(m, n, 8),)))

    path.write_text(RUN_V1[:70])
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[n]) for n in range(1, 5)]
    for step in ("start", "join"):
        for each in ranks:
            getattr(each, step)()
    with pytest.warns(CutlassBackendWarning, match="file:1 is cut short"):
        assert len(jobs.read(path)) == 200


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "reads runs of version 1"),
        ('"static"', '"lazy"', "unknown way"),
        ('"aten": true, ', "", "has no 'aten'"),
        ('["16x64x128"]', "[]", "0 shapes"),
        ("16x64x128", "16x64", "not three positive sizes"),
        ("[256, 1]", "[-1, 1]", "not the strides"),
        ("bf16", "bf17", "bf17"),
        (RUN_V1, "16x64x128", "not a line that CUTLASS_BACKEND_RECORD writes"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_line_of_a_run_is_named(path, old, new, cause):
    path.write_text(f"{RUN_V1}\n{RUN_V1.replace(old, new)}\n")
    with pytest.raises(SpecError, match=f"{path}:2: .*{cause}"):
        jobs.read(path)


def test_a_run_that_cannot_be_recorded_goes_on_with_a_warning(path):
    path.mkdir()
    with pytest.warns(CutlassBackendWarning, match="not being recorded"):
        jobs.record(JOB)
