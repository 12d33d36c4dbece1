"""Inputs and circumstances that are known to break GEMM libraries, as far as a CPU can show them."""

import gc
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from cutlass_backend import CutlassBackendWarning, linear, ops
from cutlass_backend import eager as eager_linear
from cutlass_backend.eager import forget_choices
from cutlass_backend.jit import locate
from cutlass_backend.runtime import dispatch, validation
from cutlass_backend.runtime.launcher import Launcher
from tests import host_side
from tests.gpu.awkward import ALIASED, EMPTY, check_awkward
from tests.gpu.checks import ALONE
from tests.gpu.jobs import DDP_WIDTH, Model, train_beside_eager
from tests.gpu.random_layers import COMPRESSED_OPS, check_compressed_layer, check_eager_linear, compressed
from tests.gpu.suite import one_kernel_for_each_spec


@pytest.fixture
def eager(cpu, monkeypatch):
    """Makes eager GEMMs take the CPU for a GPU, and each launch passes the real C launcher's checks."""
    host_side.install(monkeypatch)
    one_kernel_for_each_spec(monkeypatch)
    for module in (dispatch, validation):
        monkeypatch.setattr(module, "Launcher", Launcher)
    for module in (eager_linear, ops):
        monkeypatch.setattr(module, "gpu_of", lambda _: cpu.gpu)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    yield
    forget_choices()


def test_random_views_through_linear(eager):
    for seed in range(40):
        check_eager_linear(seed, "cpu", most=64)


@pytest.mark.parametrize("op", ["dense", "int4"])
def test_tuning_keeps_none_of_the_callers_tensors_alive(eager, op):
    layer = compressed(torch.nn.Linear(128, 24, dtype=torch.bfloat16), op)

    def call():
        x = torch.randn(5, 128, dtype=torch.bfloat16)
        linear(x, layer.weight, layer.bias)
        return weakref.ref(x)

    call()  # torch's lazy imports leave cycles of their own
    forget_choices()
    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("op", COMPRESSED_OPS)
def test_random_views_through_a_compressed_layer(eager, op):
    for seed in range(6):
        check_compressed_layer(op, seed, "cpu", most=200)


@pytest.mark.parametrize("name", ["no rows", "no terms", "a gram matrix", "overlapping rows", "an expanded bias"])
def test_empty_and_aliased_operands(cpu, name):
    check_awkward((EMPTY | ALIASED)[name], cpu.specs_in, "cpu")


class UsersPass(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        UsersPass.calls += 1

    def uuid(self):
        return "a user's pass"


def test_the_selection_reaches_a_backward_graph_beside_a_users_pass_and_no_other_cached_graph(cpu, monkeypatch):
    monkeypatch.setattr(UsersPass, "calls", 0)
    x, w = (torch.randn(32, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))

    def step(options):
        """How many of the three GEMMs are ours, and how many of the two graphs came from the cache."""
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda x, w: x @ w.T, options=options | {"post_grad_custom_post_pass": UsersPass()})
        for _ in range(2):
            _, ours = cpu.specs_in(lambda: torch.autograd.grad(compiled(x, w), [x, w], x.detach()))
        return len(ours), counters["inductor"]["fxgraph_cache_hit"]

    without = ALONE | {"max_autotune_gemm_backends": "ATEN"}
    assert step(ALONE) == (3, 0)
    assert UsersPass.calls == 2
    assert [step(without), step(ALONE), step(without)] == [(0, 0), (3, 2), (0, 2)]


def test_ddp_training_keeps_our_backend_in_every_piece_of_the_graph(cpu, one_rank):
    layers = (torch.nn.Linear(DDP_WIDTH, DDP_WIDTH, bias=False) for _ in range(3))  # so no C++ is compiled
    train_beside_eager(Model(*layers).bfloat16(), cpu.specs_in)


@pytest.mark.parametrize(
    ("major", "newest_cuda", "message"),
    [
        (7, None, "is sm70, and our kernels need sm80 to sm90, sm100, sm103, sm120 or sm121$"),
        (13, None, "is sm130, .*; CUTLASS_BACKEND_ARCH=sm80 runs"),
        (9, 11, r"is NVRTC \d+.\d+, and the driver supports only CUDA 11; upgrade the driver"),
    ],
    ids=["old GPU", "new GPU", "old driver"],
)
def test_a_dense_model_compiles_with_one_warning_where_no_kernel_can_run(
    lowering, monkeypatch, major, newest_cuda, message
):
    lowering.card.major = major
    monkeypatch.setattr(locate, "cuda_major", lambda: newest_cuda)
    x, w = lowering.tensor(64, 64), lowering.tensor(64, 64)
    with pytest.warns(CutlassBackendWarning, match=message) as caught:
        code = lowering.compile(lambda x, w: x @ w @ w.T, x, w, options=ALONE)
    assert code.count("extern_kernels.mm(") == 2
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1
