"""`cutlass_backend.warm`, and the work that a compile leaves out."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, warmup
from cutlass_backend.autotune import timer, warming
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import lookahead, unfused
from cutlass_backend.inductor.fused_op import FusedSpec, Pattern
from cutlass_backend.kernels import registry
from cutlass_backend.spec import Accumulator, DType, GemmSpec, Gpu, Problem
from cutlass_backend.weights.layer import PackedLinear
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE

_may_win = unfused._may_win


@pytest.fixture
def warmed(cpu, monkeypatch):
    """Warms on the CPU. From then on, to time anything or to need another kernel is a failure."""

    def warm(model, **options):
        ready = set()

        def find(kernels):
            assert not {kernel.name for kernel in set(kernels) - ready}

        monkeypatch.setattr(warmup, "gpu_of", lambda _: cpu.gpu)
        monkeypatch.setattr(PackedLinear, "_dtype_on_gpu", lambda _: torch.bfloat16)
        monkeypatch.setattr(unfused, "_may_win", _may_win)
        monkeypatch.setattr(warming, "build", lambda tuners, _: [x for tuner in tuners for x in tuner.to_build])
        monkeypatch.setattr(registry, "start_builds", ready.update)
        report = cutlass_backend.warm(model, **options)
        monkeypatch.setattr(timer, "rank", lambda *_: pytest.fail("something was timed"))
        monkeypatch.setattr(registry, "start_builds", find)
        return report

    return warm


def test_a_language_model_then_decodes_at_any_batch_size_without_building_or_timing(warmed, cpu, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=64)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    cutlass_backend.quantize_(model, "int4")
    assert warmed(model, max_tokens=8).sizes
    assert "tuning" in capsys.readouterr().err
    assert model.training

    for batch in (1, 4):
        cache, tokens = transformers.StaticCache(config, max_cache_len=16), torch.zeros(batch, 1, dtype=torch.long)
        with torch.no_grad():
            model.eval()(tokens, past_key_values=cache)
            found = lookahead.trace(lambda: model(tokens, past_key_values=cache))  # noqa: B023
        assert len(found) == 5
        for gemm in [*found, *(x._replace(max_m=8) for x in found if batch > 1)]:
            assert all(tuner.tune(gemm.device).used_preferred_kernels for tuner in gemm.tuners())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(128, 64), nn.Dropout()

    def forward(self, x):
        return self.dropout(functional.gelu(self.linear(x)))


def test_any_model_is_warmed_from_example_inputs(warmed, cpu):
    model, x = Block().bfloat16(), torch.randn(5, 128).bfloat16()
    cutlass_backend.quantize_(model, "int8")
    state = torch.get_rng_state()
    warmed(torch.compile(model), max_tokens=16, inputs=(x,))
    assert torch.equal(state, torch.get_rng_state())
    for is_symbolic in (False, True):
        torch.compiler.reset()
        if is_symbolic:
            torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
        with torch.no_grad():
            out, specs = cpu.specs_in(lambda: torch.compile(model.eval(), options=ALONE)(x))
            assert_like_eager(out, model(x))
        assert len(specs) == 1


def test_tracing_a_model_with_a_graph_break_does_not_use_up_its_recompiles(cpu):
    class Broken(Block):
        def forward(self, x):
            x = self.linear(x)
            torch._dynamo.graph_break()
            return x * 2

    model, x, graphs = Broken().bfloat16(), torch.randn(5, 128).bfloat16(), []
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=1):
        assert len(lookahead.trace(lambda: model(x))) == 1
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)(x)
    assert len(graphs) == 2


def test_without_inputs_it_says_what_it_left_out(warmed):
    with (
        pytest.warns(CutlassBackendWarning, match="example `inputs`"),
        pytest.raises(UnsupportedError, match="nothing"),
    ):
        warmed(Block().bfloat16())


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({}, UnsupportedError, "on cpu"),
        ({"max_tokens": 0}, SpecError, "positive integer"),
        ({"max_tokens": "8k"}, SpecError, "positive integer"),
        ({"inputs": "Hello"}, SpecError, "a tensor, a tuple or a dict"),
    ],
)
def test_a_mistake_is_named(options, error, cause):
    with pytest.raises(error, match=cause):
        cutlass_backend.warm(Block(), **options)


@pytest.mark.parametrize(("gemm_us", "is_compiled"), [(3.0, False), (1.0, True)])
def test_an_unfused_choice_is_compiled_only_if_its_gemm_alone_could_win(cpu, monkeypatch, gemm_us, is_compiled):
    compiled = []
    monkeypatch.setattr(unfused, "_may_win", _may_win)
    monkeypatch.setattr(unfused.UnfusedChoice, "to_callable", lambda self: compiled.append(self) or (lambda *_, out: 0))
    times = iter([gemm_us, 5.0])

    def rank(calls, weights):
        cpu.rank(calls, weights)
        return {x: next(times) if x.name == "aten_unfused" else 2.0 for x in calls}

    monkeypatch.setattr(timer, "rank", rank)
    model, x = Block().bfloat16().eval(), torch.randn(5, 128).bfloat16()
    with torch.no_grad():
        (gemm,) = cutlass_backend.report(torch.compile(model, backend="cutlass"), x).gemms
    assert gemm.winner.startswith("cutlass_plugin_")
    assert bool(compiled) == is_compiled


def test_our_unfused_kernels_compete_only_where_the_epilogue_is_a_small_part():
    fused = FusedSpec(Pattern.DENSE, GemmSpec("bf16"), Accumulator().apply("gelu"), DType.BF16)
    sizes = Problem(8, 4096, 4096), Problem(8192, 3072, 768), Problem(4096, 4096, 16384)
    assert [bool(unfused.kernel_tuners(fused, size, Gpu())) for size in sizes] == [False, False, True]
