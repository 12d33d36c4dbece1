"""Random epilogues as data, and the GPU suite's own checks with float64 in place of a kernel."""

import json
from types import SimpleNamespace

import pytest
import torch

from cutlass_backend import Epilogue, GemmSpec, Kernel
from cutlass_backend.errors import MismatchError
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import reference
from cutlass_backend.spec import Broadcast, Call, DType, Problem, SpecialType
from cutlass_backend.spec.functions import FUNCTIONS
from tests.gpu.expressions import random_epilogue, random_kernel
from tests.gpu.ragged import runs_rightly
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS
from tests.supported import fitted

EPILOGUES = [random_epilogue(seed, gated=seed % 3 == 0, stores=seed % 2) for seed in range(300)]


def test_a_run_of_seeds_uses_every_function_broadcast_and_type():
    some = EPILOGUES[: len(FUNCTIONS)]
    assert {node.function for x in some for node in x.nodes() if isinstance(node, Call)} == set(FUNCTIONS)
    assert {node.broadcast for x in some for node in x.inputs} == set(Broadcast)
    assert {node.dtype for x in some for node in x.inputs} == {*DType, SpecialType.BOOL}


def test_epilogues_survive_strict_json():
    assert [Epilogue.from_json(json.loads(json.dumps(x.to_json(), allow_nan=False))) for x in EPILOGUES] == EPILOGUES


def test_distinct_epilogues_have_distinct_names():
    specs = {GemmSpec("bf16", epilogue=x) for x in EPILOGUES}
    assert len({Kernel(spec, KERNELS[0].config).name for spec in specs}) == len(specs) > 250


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_renders_each_of_its_functions(seed):
    kernel = random_kernel(seed)
    assert Kernel.from_json(json.loads(json.dumps(kernel.to_json()))) == kernel
    source = registry.render(kernel).files["kernel.cu"]
    assert all(f"{node.function}(" in source for node in kernel.spec.epilogue.nodes() if isinstance(node, Call))


class InFloat64(SimpleNamespace):
    def __call__(self, *operands, out):
        reference.run(self.kernel.spec, *operands, out=out)
        self.spoil(out)


@pytest.mark.parametrize("kernel", [KERNELS[2], MIXED_KERNELS[2], *FEATURE_KERNELS], ids=lambda kernel: kernel.name)
def test_the_gpu_suite_passes_a_right_kernel_and_no_other(kernel):
    def check(spoil):
        return runs_rightly(InFloat64(kernel=kernel, spoil=spoil), fitted(kernel.spec, Problem(9, 21, 130)), "cpu")

    assert check(lambda _: None)
    with pytest.raises((AssertionError, MismatchError), match="wrong"):
        check(lambda out: out.copy_(out.roll(1, -2)))
    with pytest.raises(AssertionError, match="outside the output"):
        check(lambda out: torch.as_strided(out, (), (), out.storage_offset() - 1).zero_())
