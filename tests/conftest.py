import gc
import os
import tempfile

import pytest

from cutlass_backend import log, settings


def pytest_addoption(parser):
    parser.addoption("--all-kernels", action="store_true", help="build every listed kernel, not one of each kind")


def pytest_configure(config):
    """Kernels are shared by the whole run, workers included, and never go into the user's cache."""
    if settings.cache_dir.variable not in os.environ:
        directory = tempfile.TemporaryDirectory(prefix="cutlass_backend_tests_")
        config.add_cleanup(directory.cleanup)
        os.environ[settings.cache_dir.variable] = directory.name
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all_kernels"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("all_kernels")])
        items[:] = [item for item in items if not item.get_closest_marker("all_kernels")]


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def _forget_warnings():
    log._warned.clear()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.cache_dir.variable, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh_inductor(tmp_path, monkeypatch):
    import torch
    from torch._inductor import config
    from torch._inductor.utils import clear_caches

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # for child processes
    clear_caches()
    torch.compiler.reset()
    with config.patch({"cpp.vec_isa_ok": False}):  # probing the CPU costs seconds in each new cache
        yield
    torch.compiler.reset()


def pytest_terminal_summary(terminalreporter):
    counts = [dict(x.user_properties).get("random problems", 0) for x in terminalreporter.stats.get("passed", [])]
    if any(counts):
        terminalreporter.write_line(f"{sum(counts)} random problems gave no wrong result")
