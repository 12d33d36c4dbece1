"""Stored benchmark results, `compare`, and the plot's curves."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from cutlass_backend.bench import plot, results
from cutlass_backend.cli.main import main

V1 = Path(__file__).parent / "fixtures/bench_results_v1.jsonl"
QUIET, NOISY, MODEL = results.read(V1)


@pytest.fixture
def compare(tmp_path, capsys):
    """Compares the stored results with these figures, or these bytes."""

    def run(new, *options):
        (path := tmp_path / "new.jsonl").write_bytes(new if isinstance(new, bytes) else b"")
        if not isinstance(new, bytes):
            results.append(path, new)
        with pytest.raises(SystemExit) as stop:
            main(["compare", str(V1), str(path), *options])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def slower(figure, factor):
    return replace(figure, us=figure.us * factor)


def test_version_1_is_read_whole_and_written_alike(tmp_path):
    results.append(tmp_path / "copy", [QUIET, NOISY, MODEL])
    assert (tmp_path / "copy").read_text() == V1.read_text()


def test_a_slowdown_counts_only_beyond_noise_and_the_tolerance(compare):
    assert compare([slower(QUIET, 1.02), slower(NOISY, 1.15), MODEL]) == (0, "None of 3 figures regressed\n")
    status, out = compare([slower(QUIET, 1.05), slower(NOISY, 1.2), slower(MODEL, 0.8)])
    assert status == 1
    assert all(x in out for x in ("SLOWER by 5.0%", "SLOWER by 20.0%", "faster by 25.0%", "2 of 3 figures regressed"))
    assert compare([slower(QUIET, 1.05)], "--tolerance", "6")[0] == 0


def test_a_slower_card_is_no_regression_but_is_named(compare):
    status, out = compare([replace(QUIET, us=20, baseline_us=24, environment={**QUIET.environment, "gpu": "another"})])
    assert status == 0
    assert "differs in gpu: a made-up card -> another" in out
    assert out.count("only in OLD") == 2


def test_another_kernel_is_shown_and_another_dtype_fails(compare):
    status, out = compare([replace(MODEL, kernel="one, three", baseline="max-autotune")])
    assert (status, "baseline default -> max-autotune; kernel two -> three" in out) == (0, True)
    status, out = compare([replace(MODEL, dtype="fp32 x fp32")])
    assert (status, "DTYPE bf16 x int4 -> fp32 x fp32" in out) == (1, True)


def test_the_last_run_of_each_dtype_counts(compare):
    status, out = compare([slower(QUIET, 2), QUIET, replace(slower(QUIET, 2), dtype="fp16")])
    assert (status, "only in NEW" in out) == (0, True)


def test_files_that_passed_through_windows(compare):
    assert compare(V1.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))[0] == 0


def test_only_a_newline_ends_a_result(compare):
    status, out = compare(V1.read_text().replace("made-up", "made\u2028up\x85").encode())
    assert (status, "None of 3 figures regressed" in out) == (0, True)


def test_results_are_added_on_a_line_of_their_own(tmp_path):
    (path := tmp_path / "results").write_text(V1.read_text().strip())
    results.append(path, [QUIET])
    assert results.read(path) == [QUIET, NOISY, MODEL, QUIET]


def edited(**fields):
    return json.dumps(json.loads(V1.read_text().splitlines()[0]) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no results"),
        (V1.read_text().encode("utf-16"), "cannot be read: it is not in UTF-8"),
        (V1.read_bytes()[:-20], "line 3 of"),
        (b"[1]", "it has no version"),
        (b'{"version": 1}', "it has no section"),
        (edited(version=2), "its version is 2, and this release reads 1"),
        (edited(us=0), "its us is 0"),
        (edited(noise=float("nan")), "its noise is nan"),
        (edited(work=[]), "its work is []"),
        (edited(work="1x2x3"), "no work in common"),
    ],
)
def test_a_bad_file_is_wrong_usage_in_one_line(compare, content, cause):
    status, out = compare(content)
    assert (status, out.count("\n")) == (2, 1)
    assert cause in out


def test_a_time_knows_its_noise():
    steady, shaky = results.Time.of([10] * 6 + [50]), results.Time.of([8, 9, 10, 10, 10, 11, 12])
    assert (steady, steady.noise, shaky) == (10, 0, 10)
    assert 0.05 < shaky.noise < 0.1


def test_a_curve_has_the_geometric_mean_at_each_m():
    assert plot.curves([QUIET, replace(NOISY, baseline="Triton"), MODEL]) == {
        "dense, over Triton or cuBLAS": {16: pytest.approx(0.9**0.5)}
    }
