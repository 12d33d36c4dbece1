"""The section that times an int4 Llama block from an AOTInductor package, against the same block in torch.compile."""

import copy
import os
import tempfile
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_backend
from cutlass_backend.bench import harness, recipes
from cutlass_backend.bench.fusion import COLUMNS, add_row
from cutlass_backend.bench.harness import DEVICE, QUIET, Timed, with_our_backend
from cutlass_backend.bench.report import Options, Report, library
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.backend_list import with_ours
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.weights.packed import PackedWeight

MODEL, TOKENS = "llama-3-8b", (1, 16, 2048)
_GEMMS = 4  # if q, k and v are one launch, and so are gate and up
# A package keeps for every M the attention that was chosen at its example's, and cuDNN's does not take one token.
# The float64 reference needs MATH.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class Block(nn.Module):
    """transformers' decoder layer, on one sequence with no cache."""

    def __init__(self) -> None:
        super().__init__()
        llama, config = library("transformers.models.llama.modeling_llama"), recipes.config_of(MODEL)
        config._attn_implementation = "sdpa"
        self.layer, self._width = llama.LlamaDecoderLayer(config, 0), config.hidden_size
        self._rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        return self.layer(x, position_embeddings=(cos, sin))

    def inputs(self, tokens: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        x = torch.randn(1, tokens, self._width, dtype=dtype, device=DEVICE)
        return x, *(each.contiguous() for each in self._rotary(x, torch.arange(tokens, device=DEVICE)[None]))


def _forward(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, block: Block) -> Any:
    return block(x, cos, sin)


@torch.no_grad()
def against_compile(options: Options) -> Report:
    """The token counts are the M of any shapes that the user gave."""
    counts = TOKENS if options.is_suite else tuple(dict.fromkeys(problem.m for problem in options.problems))
    dtype, most = TORCH_DTYPES[options.dtype], max(*counts, 2)  # torch specialises on a size of one
    torch.manual_seed(0)
    with DEVICE:
        block = Block().to(dtype).requires_grad_(False).eval()
    cutlass_backend.quantize_(block, "int4")
    eager, exact = (_dequantised(block, each) for each in (dtype, torch.float64))

    report = Report('An int4 Llama block from an AOTInductor package, against backend="cutlass"', COLUMNS)
    with sdpa_kernel(_ATTENTION):
        options.announce("compiling the package")
        package = _packaged(block, block.inputs(most, dtype))
        options.announce("compiling the block with a symbolic M")
        static, symbolic = with_our_backend(_forward), with_our_backend(_forward)
        for x in (example := block.inputs(most, dtype)):
            torch._dynamo.mark_dynamic(x, 1)
        symbolic(*example, block)
        runs = {"static": lambda *x: static(*x, block), "symbolic M": lambda *x: symbolic(*x, block), "ours": package}

        for tokens in counts:
            options.announce(f"compiling the block for {tokens} tokens")
            inputs = block.inputs(tokens, dtype)
            references = eager(*inputs), exact(*(x.double() for x in inputs))
            for run in runs.values():
                harness.check_model(run(*inputs), *references)
            # The package holds its weights, so neither side rotates through copies of them.
            timed: Timed = {name: (run, [inputs]) for name, run in runs.items()}
            if (seen := len(add_row(report, "int4 package", f"M = {tokens}", timed, options))) < _GEMMS:
                raise UnsupportedError(f"at M = {tokens}, the package ran {seen} of our kernels for {_GEMMS} GEMMs")
    return report


def _dequantised(block: Block, dtype: torch.dtype) -> Block:
    cutlass_backend.dequantize_(dense := copy.deepcopy(block))
    dense.to(dtype)
    for name, layer in block.named_modules():
        if isinstance(weight := getattr(layer, "weight", None), PackedWeight):  # `dequantize_` has rounded to 16 bits
            dense.get_parameter(f"{name}.weight").copy_(weight.to_dense(dtype))
    return dense


def _packaged(block: Block, example: tuple[torch.Tensor, ...]) -> Any:
    any_m = {1: torch.export.Dim("tokens", max=example[0].shape[1])}
    program = torch.export.export(block, example, dynamic_shapes=[any_m] * len(example))
    patches = with_ours(QUIET | {"aot_inductor.precompile_headers": False})  # which pays only from a second compile
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "block.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=patches)
        # Otherwise each run waits on an event of the last one's, which a CUDA graph cannot capture.
        return torch._inductor.aoti_load_package(path, run_single_threaded=True)
