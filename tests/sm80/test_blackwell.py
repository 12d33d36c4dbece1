"""Blackwell's source on whichever GPU is here. On any other card it is built for that card's target, not its own."""

from dataclasses import replace

import pytest
import torch

from cutlass_backend import settings
from cutlass_backend.cli.main import main
from cutlass_backend.kernels import config
from cutlass_backend.runtime import device
from cutlass_backend.spec import Arch
from tests.ampere_kernels import AMPERE_KERNELS
from tests.gpu.ragged import check_ragged_problems
from tests.kernels import MIXED_KERNELS

# From sm89 on, e4m3 is converted by an instruction that sm80's PTX lacks.
E4M3_KERNELS = [replace(x, arch=Arch.SM120) for x in (AMPERE_KERNELS[6], AMPERE_KERNELS[7], MIXED_KERNELS[18])]


@pytest.fixture(autouse=True)
def _as_sm120(_sm80, monkeypatch):
    major, minor = torch.cuda.get_device_capability()
    monkeypatch.setenv(settings.arch.variable, "")
    monkeypatch.setitem(device._ARCHS, major, Arch.SM120)
    monkeypatch.setitem(config.TARGETS, Arch.SM120, f"sm_{major}{minor}")
    device._describe.cache_clear()
    yield
    device._describe.cache_clear()


@pytest.mark.parametrize("kernel", E4M3_KERNELS, ids=lambda kernel: kernel.name)
def test_e4m3_weights(kernel):
    check_ragged_problems(kernel)


def test_doctors_self_test(capsys):
    def doctor():
        with pytest.raises(SystemExit) as stop:
            main(["doctor"])
        return stop.value.code

    status, ours = device.our_launches(doctor)
    out = capsys.readouterr().out
    assert status == 0, out
    assert len(set(ours)) == out.count("self-test: ") == 6
    assert all(name.startswith("cutlass_plugin_sm120_") and f"{name} matches float64" in out for name in ours)
