"""The parts of tuning that need no GPU."""

import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf
from types import SimpleNamespace

import pytest
import torch

from cutlass_backend import Epilogue, GemmSpec, candidates
from cutlass_backend.autotune import measurement, pool, records, timer
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import CutlassBackendWarning, MismatchError, ToolchainError
from cutlass_backend.jit import locate
from cutlass_backend.runtime import operands, reference, validation
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Problem
from cutlass_backend.standalone.manifest import recorded_times
from tests.kernels import KERNELS
from tests.lowering.on_cpu import Validator
from tests.test_reference import FORMS

PROBLEM = Problem(16, 64, 128)
DEVICE = torch.device("cuda:0")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def gate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # a forked child cannot use CUDA
    return Validator().install(monkeypatch)


@pytest.fixture
def timings(monkeypatch, empty_cache):
    """The times that the next measurements will give."""
    outcomes = []
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(
        measurement, "time_kernels", lambda _s, _p, choices, _d: dict(zip(choices, outcomes.pop(0), strict=True))
    )
    return outcomes


def measure(choices=(KERNELS[0], None), problem=PROBLEM):
    return measurement.measure(KERNELS[0].spec, problem, choices, DEVICE)


def test_a_measurement_is_remembered_until_the_gpu_or_a_setting_changes(timings, monkeypatch):
    timings += [1.0, 2.0], [4.0, 3.0], [5.0, 6.0]
    assert measure() == measure() == {KERNELS[0]: 1.0, None: 2.0}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H200")
    assert measurement.winner(measure()) is None
    monkeypatch.setenv("CUTLASS_BACKEND_PDL", "off")
    assert measure()[None] == 6.0


def test_a_failure_is_not_remembered(timings):
    timings += [inf, 2.0], [1.0, 2.0]
    assert [measurement.winner(measure()) for _ in range(2)] == [None, KERNELS[0]]


def test_another_driver_or_toolchain_has_its_own_records_and_fingerprint(timings, monkeypatch):
    timings += [1.0, 2.0], [3.0, 4.0], [5.0, 6.0]
    seen = [(measure()[None], records.fingerprint())]
    monkeypatch.setattr(locate, "machine", lambda: locate.Machine("H100", "999.1"))
    seen.append((measure()[None], records.fingerprint()))
    monkeypatch.setattr(records, "toolchain", lambda: {"nvrtc": "99.0"})
    seen.append((measure()[None], records.fingerprint()))
    assert [us for us, _ in seen] == [2, 4, 6]
    assert len({fingerprint for _, fingerprint in seen}) == 3


def test_pins_and_denials_change_the_fingerprint_and_keep_the_records(timings, monkeypatch, tmp_path):
    timings.append([1.0, 2.0])
    times, fingerprints = measure(), [records.fingerprint()]
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", "*_pingpong*")
    fingerprints.append(records.fingerprint())
    for name, text in [("a", "1x8x8 aten"), ("b", "2x8x8 aten"), ("c", "# the same\n2X8X8 ATEN")]:
        (tmp_path / name).write_text(text)
        monkeypatch.setenv("CUTLASS_BACKEND_PINS", str(tmp_path / name))
        fingerprints.append(records.fingerprint())
    assert len(set(fingerprints)) == 4
    assert fingerprints[-1] == fingerprints[-2]
    assert measure() == times


def test_the_toolchain_is_known_without_compilers_and_has_no_paths(monkeypatch):
    def missing():
        raise ToolchainError("it is missing")

    whole, identify = records.toolchain(), records._toolchain.__wrapped__
    assert whole.keys() >= {"cutlass_backend", "templates", "torch", "nvrtc", "cutlass", "cuda"}
    assert "/" not in json.dumps(whole)
    for name in ("c_compiler", "cxx_compiler", "nvcc"):
        monkeypatch.setattr(locate, name, missing)
    assert identify(None) == whole
    for name in ("nvrtc_version", "cutlass_headers"):
        monkeypatch.setattr(locate, name, missing)
    assert identify(None).keys() == {"cutlass_backend", "templates", "torch"}


def test_a_version_2_record_is_readable_and_a_damaged_one_is_a_miss(timings, empty_cache, monkeypatch):
    monkeypatch.setattr(locate, "machine", lambda: locate.Machine("H100", "580.1"))
    record = Record(PROBLEM, ["kernel", "aten", "triton"], DEVICE)
    record.save([1.505, 1.5, inf], {})
    (path,) = empty_cache.rglob("*.json")
    assert json.loads(path.read_text()) == {
        "version": 2,
        "gpu": "H100",
        "driver": "580.1",
        "toolchain": records.toolchain(),
        "pdl": True,
        "problem": "16x64x128",
        "operands": "",
        "winner": "kernel",
        "us": {"kernel": 1.505, "aten": 1.5, "triton": None},
        "plans": {},
    }
    assert record.load() == [1.505, 1.5, inf]
    assert [recorded_times(name)[0].has_won for name in ("kernel", "aten")] == [True, False]
    for times in ('"aten": 4', '"aten": NaN, "kernel": 3', '"aten": null, "kernel": null', '"aten": "4", "kernel": 3'):
        path.write_text(f'{{"version": 2, "us": {{"triton": null, {times}}}}}')
        assert record.load() is None
    for damage in ("", "[]", "[" * 10**5, '{"version": 3, "us": {"aten": 4, "kernel": 3, "triton": 1}}'):
        path.write_text(damage)
        assert record.load() is None


@pytest.mark.parametrize(("times", "place"), [([100.9, 100.5, 100], 0), ([101.2, 100.5, 100], 1), ([103, 102, 100], 2)])
def test_a_near_tie_goes_to_the_first_listed(timings, times, place):
    choices = [*KERNELS[:2], None]
    timings.append(times)
    assert measurement.winner(measure(choices)) == choices[place]


def test_a_kernel_that_fails_its_check_is_not_timed_and_the_rest_are_remembered(timings, gate):
    gate.faulty = KERNELS[0].name
    timings.append([1.0, 2.0])
    assert measure([*KERNELS[:2], None]) == measure([*KERNELS[:2], None]) == {KERNELS[1]: 1, None: 2}
    assert gate.checked == [(kernel, PROBLEM) for kernel in KERNELS[:2]]


def test_a_measurement_with_aten_answers_for_one_without(timings):
    timings.append([2.0, 1.0])
    assert (measurement.winner(measure()), measure(KERNELS[:1])) == (None, {KERNELS[0]: 2})


def test_a_cache_that_cannot_be_written_costs_one_measurement_and_one_warning(timings, empty_cache):
    empty_cache.touch()
    timings.append([1.0, 2.0])
    with pytest.warns(CutlassBackendWarning, match="not being saved"):
        assert measure() == measure()


def test_threads_tune_each_problem_once_and_one_at_a_time(timings, monkeypatch):
    inside, timed = threading.Lock(), []

    def time_them(_spec, problem, choices, _device):
        assert inside.acquire(blocking=False)
        time.sleep(0.05)
        timed.append(problem.m)
        inside.release()
        return dict.fromkeys(choices, 1.0)

    monkeypatch.setattr(measurement, "time_kernels", time_them)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda m: measure(problem=PROBLEM._replace(m=m)), [8, 16] * 3))
    assert sorted(timed) == [8, 16]


def test_ranks_tune_once_and_agree_even_if_the_first_is_killed(timings, monkeypatch, tmp_path):
    is_racing, answers = FORK.Semaphore(0), FORK.SimpleQueue()

    def stall(*_):
        is_racing.release()
        time.sleep(60)

    def time_them(_spec, _problem, choices, _device):
        (tmp_path / f"timed-{os.getpid()}").touch()
        time.sleep(0.1)
        return dict.fromkeys(choices, float(os.getpid()))

    def start(how):
        monkeypatch.setattr(measurement, "time_kernels", how)
        rank = FORK.Process(target=lambda: answers.put(measure()[None]), daemon=True)
        rank.start()
        return rank

    records.toolchain()
    first = start(stall)
    assert is_racing.acquire(timeout=30)
    others = [start(time_them) for _ in range(3)]
    os.kill(first.pid, signal.SIGKILL)
    for rank in [first, *others]:
        rank.join(30)
    assert [rank.exitcode for rank in others] == [0] * 3
    assert len({answers.get() for _ in others}) == len(list(tmp_path.glob("timed-*"))) == 1


def test_a_child_that_is_forked_during_timing_can_time_too(timings):
    timings.append([1.0, 2.0])
    is_inside, may_leave = threading.Event(), threading.Event()

    def time_them():
        with timer.alone():
            is_inside.set()
            may_leave.wait()

    threading.Thread(target=time_them, daemon=True).start()
    is_inside.wait()
    child = FORK.Process(target=measure, daemon=True)
    child.start()
    may_leave.set()
    child.join(30)
    assert child.exitcode == 0


def test_only_strides_that_matter_are_unusual():
    spec = GemmSpec("bf16")
    assert operands.unless_usual(spec, PROBLEM, [(128, 1), (1, 128)]) == ()
    assert operands.unless_usual(spec, PROBLEM._replace(m=1), [(4096, 1), (1, 128)]) == ()
    assert operands.unless_usual(spec, PROBLEM, [(256, 1), (1, 128)]) == ((256, 1), (1, 128))
    batched = GemmSpec("bf16", batched=True), PROBLEM._replace(batches=3)
    assert operands.unless_usual(*batched, [(2048, 128, 1), (8192, 1, 128)]) == ()


def test_timing_runs_on_the_strides_that_it_is_given(monkeypatch):
    spec, given, seen = GemmSpec("bf16", batched=True), ((4096, 256, 1), (0, 1, 128)), set()

    def launch(a, b, out):
        seen.add((a.stride(), b.stride()))
        reference.run(spec, a, b, out=out)

    monkeypatch.setattr(validation, "Launcher", lambda *_: launch)
    monkeypatch.setattr(timer, "weight_copies", lambda weight, _m: [weight])
    monkeypatch.setattr(timer, "rank", lambda choices, _: dict.fromkeys(choices, 1.0))
    kernel = candidates(spec, *PROBLEM[:3])[0]
    assert measurement.time_kernels(spec, PROBLEM._replace(batches=3), [kernel], torch.device("cpu"), *given) == {
        kernel: 1
    }
    assert seen == {given}


def test_a_clock_step_does_not_reorder_choices():
    # The clock drops by a tenth in the fourth round, after the slower choice has had its turn.
    slower, faster = [101] * 4 + [111.1] * 3, [100] * 3 + [110] * 4
    levelled = timer.level([slower, faster])
    assert levelled[0] / levelled[1] == pytest.approx(1.01)


def test_only_close_choices_go_on_after_the_first_rounds():
    assert timer.contenders([[100, 100], [105, 120], [107, 108], [300, 300]]) == [0, 1]
    # The clock drops after the loser has stopped, which must not bring it closer.
    winner, _, loser = timer.level([[100] * 2 + [120] * 5, [101] * 2 + [121.2] * 5, [110] * 2])
    assert loser / winner == pytest.approx(1.1)


def test_copies_of_a_weight_keep_its_values_strides_and_alignment(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=1000))
    monkeypatch.setattr(timer, "free_bytes", lambda _: 2**30)
    weight = torch.randint(255, (33, 48), dtype=torch.uint8)[:, :40].t(), torch.randn(3, 35).to(torch.float8_e4m3fn)
    first, *copies = timer.weight_copies(weight, 16)
    assert first is weight
    assert len({x.data_ptr() for copy in copies for x in copy}) == 2 * len(copies) > 30
    for copy in copies:
        for x, own in zip(weight, copy, strict=True):
            assert (own.stride(), own.data_ptr() % 16) == (x.stride(), 0)
            assert torch.equal(own.float(), x.float())


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1000])
def test_the_check_passes_rounding_and_catches_a_bad_corner(wrong):
    spec = GemmSpec("bf16", epilogue=(Epilogue.acc() + Epilogue.input(0, "row", "bf16")).apply("relu"))
    a, b, bias = RandomOperands(spec, torch.device("cpu"))(Problem(700, 300, 100))
    out = torch.addmm(bias, a, b).relu()
    right = Reference(spec, a, b, bias)
    right.check("right", out)
    out[-1, -1] = wrong
    with pytest.raises(MismatchError, match="got 1 of"):
        right.check("wrong", out)


@pytest.mark.parametrize("form", ["stores", "gated_int4", "parts", "masked_bmm", "int32"])
def test_timing_accepts_a_right_kernel_and_drops_one_that_writes_nothing(monkeypatch, form):
    spec, problem = FORMS[form], Problem(16, 96, 128, 2)
    right, idle = candidates(spec, *problem[:3])[:2]

    def launcher(kernel, _device):
        return lambda *operands, out: kernel == right and reference.run(spec, *operands, out=out)

    def rank(choices, copies):
        return {kernel: choice(*copies[1]) or 1.0 for kernel, choice in choices.items()}

    monkeypatch.setattr(validation, "Launcher", launcher)
    monkeypatch.setattr(timer, "weight_copies", lambda weight, _m: [weight, [x.clone() for x in weight]])
    monkeypatch.setattr(timer, "rank", rank)
    with pytest.warns(CutlassBackendWarning, match="was dropped: it got"):
        times = measurement.time_kernels(spec, problem, [right, idle, None], torch.device("cpu"))
    assert times == {right: 1, None: 1}


def test_the_ranges_of_a_large_batch_stop_early():
    assert [pool.bounds(FORMS["bmm"], 1024, batches=batches)[-1] for batches in (1, 64, 4096)] == [8192, 1024, 256]
