"""Real torch.compile, as far as the generated wrapper, on fake tensors and a pretend H100.

Only what needs a GPU is replaced: device queries, the timer's numbers, and loading the wrapper.
"""

import ast
import re
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._subclasses import FakeTensorMode

from cutlass_backend.autotune import measurement
from cutlass_backend.inductor import timing, unfused
from cutlass_backend.jit import locate
from cutlass_backend.kernels import Plan, registry
from cutlass_backend.runtime import device
from tests.lowering.on_cpu import Validator, pretend

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    warp_size=32,
)


class WrapperWritten(Exception):  # noqa: N818
    pass


@dataclass
class Lowering:
    """Compiles a function, and keeps the wrapper and each list of timed choices. Names that match `winner` win."""

    fake_mode: FakeTensorMode
    card: SimpleNamespace
    validator: Validator
    winner: str = "cutlass_plugin_"
    code: str = ""
    autotuned: list[list[str]] = field(default_factory=list)

    def tensor(self, *size, dtype=torch.bfloat16, stride=None):
        with self.fake_mode:
            if stride:
                return torch.empty_strided(size, stride, dtype=dtype, device="cuda:0")
            return torch.empty(size, dtype=dtype, device="cuda:0")

    def compile(self, function, *inputs, **how):
        self.code = ""
        torch.compiler.reset()
        with pytest.raises(BackendCompilerFailed) as stop, torch.no_grad():
            torch.compile(function, fullgraph=True, **how)(*inputs)
        if not isinstance(stop.value.inner_exception, WrapperWritten):
            raise stop.value
        ast.parse(self.code)
        return self.code

    @property
    def plans(self):
        """The plans that the wrapper calls, read as a new process would read them."""
        bound = re.findall(r"^(\w+) = cutlass_plugin\.bind\((.*)\)$", self.code, re.MULTILINE)
        return [Plan.loads(ast.literal_eval(text)) for name, text in bound if f" {name}(" in self.code]

    def time(self, choices):
        self.autotuned.append([choice.name for choice in choices])
        return {choice: 1.0 if re.match(self.winner, choice.name) else 2.0 for choice in choices}


@pytest.fixture(autouse=True)
def _nvcc_and_no_cached_stock_kernels(monkeypatch):
    """Nothing is built here, so neither this machine's compilers nor what other tests have built should matter."""
    monkeypatch.setattr(locate, "nvcc_version", lambda: "13.0.0")
    monkeypatch.setattr(registry, "indexed_stock_kernels", lambda *_: [])


@pytest.fixture
def lowering(monkeypatch, fresh_inductor, empty_cache):
    if not torch.version.cuda:
        pytest.skip("lowering for a GPU needs a CUDA build of torch")
    state = Lowering(
        FakeTensorMode(allow_non_fake_inputs=True), SimpleNamespace(**vars(H100)), Validator().install(monkeypatch)
    )

    def write_wrapper(graph):
        state.code = graph.codegen()[0].value
        raise WrapperWritten

    def estimates(spec, problem, choices, _device, *_strides):
        gpu = device.gpu_of(torch.device("cuda:0"))
        return {kernel: registry.estimate_us(kernel, problem, gpu) if kernel else 1e9 for kernel in choices}

    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        monkeypatch.setattr(owner, "get_device_properties", lambda *_: state.card)
        monkeypatch.setattr(owner, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (state.card.major, state.card.minor))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: state.card.name)
    monkeypatch.setattr(CudaInterface, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "")
    monkeypatch.setattr(GraphLowering, "compile_to_module", write_wrapper)
    monkeypatch.setattr(AlgorithmSelectorCache, "make_precompile_fn", lambda *_, **__: dict)
    monkeypatch.setattr(
        AlgorithmSelectorCache, "benchmark_in_current_process", lambda choices, **_: state.time(choices)
    )
    monkeypatch.setattr(timing, "time_all", lambda _gemm, _inputs, choices: state.time(choices))
    monkeypatch.setattr(AlgorithmSelectorCache, "get_inputs", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(measurement, "time_kernels", estimates)
    monkeypatch.setattr(unfused, "_may_win", lambda *_: True)  # at any size
    monkeypatch.setattr(registry, "start_builds", lambda _: {})
    device._describe.cache_clear()
    with config.patch(compile_threads=1, shape_padding=False):
        yield state
    device._describe.cache_clear()


@pytest.fixture
def cpu(monkeypatch, fresh_inductor, empty_cache):
    return pretend(monkeypatch)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture
def pin(monkeypatch, tmp_path):
    """Makes these lines the file of pins."""

    def write(*lines):
        (path := tmp_path / "pins.txt").write_text("\n".join(lines))
        monkeypatch.setenv("CUTLASS_BACKEND_PINS", str(path))

    return write
