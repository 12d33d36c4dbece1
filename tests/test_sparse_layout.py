"""Values, positions and metadata in plain torch."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_backend.jit import locate
from cutlass_backend.runtime import compressed
from cutlass_backend.spec.formats import kept_values, metadata_shape

VALID_NIBBLES = {early | late << 2 for late in range(4) for early in range(late)}


def nibbles_of(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def random_weight(n, k, dtype):
    groups = (k + 3) // 4
    keep = (torch.rand(n, groups, 4).argsort() < torch.randint(3, (n, groups, 1))).flatten(1)[:, :k]
    return torch.where(keep, torch.randn(n, k), 0).to(dtype), keep


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.integers(1, 200), st.integers(1, 400), st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn]))
def test_a_weight_comes_back_bit_for_bit(n, k, dtype):
    weight, keep = random_weight(n, k, dtype)
    values, positions = compressed.compress(weight, keep)
    metadata = compressed.to_metadata(positions, weight.element_size())
    assert (values.shape, metadata.shape) == ((n, kept_values(k)), metadata_shape(n, k))
    assert set(nibbles_of(metadata).unique().tolist()) <= VALID_NIBBLES
    dense = compressed.to_dense(k, values.T, metadata).T
    assert torch.equal(dense.contiguous().view(torch.uint8), weight.view(torch.uint8))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_metadata_is_where_cutlass_expects_it(tmp_path):
    # Torch's CUDA headers lack those for host code, which Triton ships.
    triton = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    includes = [f"-I{path}" for path in (triton, *locate.search_path())]
    source, program = Path(__file__).with_name("sparse_layout.cpp"), tmp_path / "layout"
    subprocess.run(["c++", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
    _, positions = compressed.compress(*random_weight(130, 264, torch.bfloat16))
    for element_bytes, line in zip((1, 2), subprocess.check_output(program, text=True).splitlines(), strict=True):
        places = torch.tensor([int(place) for place in line.split()]).view(130, -1)
        assert torch.equal(
            nibbles_of(compressed.to_metadata(positions, element_bytes)).flatten()[places], nibbles_of(positions)
        )
