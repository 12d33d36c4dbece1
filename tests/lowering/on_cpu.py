"""Races and runs compiled graphs on the CPU. The float64 reference stands in for our kernels."""

import re
import sys
from dataclasses import dataclass, field

import torch
from torch._inductor import graph, utils

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import activation  # noqa: F401  # loads every module that `pretend` patches
from cutlass_backend.runtime import dispatch, quantized, reference
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, TORCH_DTYPES, layout_of
from cutlass_backend.spec import Gpu
from cutlass_backend.spec.sparsity import kept_values, metadata_shape, semi_structured_shape
from cutlass_backend.tuning import timer, trial
from tests.lowering.test_selection import ALONE


@dataclass
class Cpu:
    """Names that match `winner` win."""

    winner: str = "cutlass_plugin_"
    spoil: bool = False
    gpu: Gpu = field(default_factory=Gpu)
    launches: list = field(default_factory=list)  # of (spec, operands)
    timed: list = field(default_factory=list)

    def launcher(self, kernel, _device):
        def launch(a, b, *inputs, out):
            spec = kernel.spec
            self.launches.append((spec, [a, b, *inputs]))
            sides, inputs = inputs[: spec.side_operands], inputs[spec.side_operands :]
            for x, layout in [(a, spec.a_layout), (b, spec.b_layout)]:
                as_if_bytes = x.element_size() * ALIGNMENT_BYTES // spec.alignment
                if layout_of("it", x.shape, x.stride(), x.storage_offset(), layout, as_if_bytes) is not layout:
                    raise UnsupportedError("it has another layout")
            assert [x.dtype for x in inputs] == [TORCH_DTYPES[node.dtype] for node in spec.epilogue.inputs]
            if spec.sparse:
                b = checked_to_dense(spec, a.shape[1], b, *sides)
            if spec.weights:
                assert all(x.shape == (spec.weights.groups(a.shape[1]), b.shape[1]) for x in sides)
                assert b.dtype == quantized.CODE_DTYPES[spec.weights.dtype]
                assert all(x.dtype == TORCH_DTYPES[spec.weights.scale_dtype] for x in sides)
                b = quantized.dequantize(spec.weights, a.shape[1], b, *sides, dtype=torch.float64)
            out.copy_(reference.evaluate(spec.epilogue, a.double() @ b.double(), inputs) * (-1 if self.spoil else 1))

        return launch

    def rank(self, contenders, weights):
        names = {key: key.name if key else "aten" for key in contenders}
        self.timed += names.values()
        for contender in contenders.values():
            for weight in weights:
                contender(*weight)
        return {key: 1.0 if re.match(self.winner, name) else 2.0 for key, name in names.items()}

    def specs_in(self, work):
        """Its result, and the spec of each kernel that it launches."""
        self.launches.clear()
        return work(), [spec for spec, _ in self.launches]


def checked_to_dense(spec, k, b, metadata):
    shape_of = semi_structured_shape if spec.semi_structured else metadata_shape
    assert (b.shape[0], metadata.shape, metadata.dtype) == (kept_values(k), shape_of(b.shape[1], k), torch.uint8)
    assert metadata.is_contiguous()
    for nibbles in (metadata & 15, metadata >> 4):
        assert (nibbles & 3 < nibbles >> 2).all(), "the tensor cores need each pair of places in order"
    return reference.dense_weight(spec, k, b, metadata, dtype=b.dtype)


def strided_copy(x):
    """`clone` would drop the padding."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def pretend(monkeypatch):
    state = Cpu()
    for name, module in list(sys.modules.items()):
        if name.startswith(("cutlass_backend.inductor", "cutlass_backend.tuning")) and hasattr(module, "gpu_of"):
            monkeypatch.setattr(module, "gpu_of", lambda _: state.gpu)
    for module in (dispatch, trial):
        monkeypatch.setattr(module, "Launcher", state.launcher)
    monkeypatch.setattr(graph, "should_assume_input_aligned", utils.tensor_is_aligned)  # as on a GPU
    monkeypatch.setattr(timer, "rank", state.rank)
    monkeypatch.setattr(timer, "weight_copies", lambda weight, _m: [weight, [strided_copy(x) for x in weight]])
    monkeypatch.setattr(families, "start_builds", lambda _: {})
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "CPU")
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    torch.manual_seed(0)
    return state


def assert_like_eager(out, eager):
    assert (out.dtype, out.shape) == (eager.dtype, eager.shape)
    assert (out.double() - eager.double()).norm() < 0.01 * eager.double().norm()


def run(cpu, function, inputs, options=ALONE):
    """Checks the result, and returns the specs that it took."""
    compiled = torch.compile(function, options=options, fullgraph=True)
    compiled(*inputs)
    out, specs = cpu.specs_in(lambda: compiled(*inputs))
    assert_like_eager(out, function(*inputs))
    return specs
