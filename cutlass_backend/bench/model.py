"""A whole model: BERT-base from transformers, in fp16, with random weights."""

import copy

import torch

from cutlass_backend.bench.accuracy import check_model
from cutlass_backend.bench.harness import DEVICE, QUIET
from cutlass_backend.bench.optional import library
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.inductor.backend import backend
from cutlass_backend.inductor.tokens import KEY, TOKEN
from cutlass_backend.runtime.device import our_launches

_BATCH, _TOKENS = 8, 128


@torch.no_grad()
def run(options: Options) -> Report:
    transformers = library("transformers")
    options.announce("compiling BERT-base")
    torch.manual_seed(0)
    config = transformers.BertConfig()
    model = transformers.BertModel(config).eval().to(DEVICE, torch.float16)
    tokens = torch.randint(config.vocab_size, (_BATCH, _TOKENS), device=DEVICE)
    compiled = torch.compile(model, backend=backend, options={**QUIET, KEY: TOKEN})
    compiled(tokens)
    output, launches = our_launches(lambda: compiled(tokens))

    exact, eager = copy.deepcopy(model).double()(tokens), model(tokens)
    errors = check_model(output.last_hidden_state, eager.last_hidden_state, exact.last_hidden_state)
    linears = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    return Report(
        f"BERT-base in fp16 on {_BATCH} x {_TOKENS} tokens, with {TOKEN} alone",
        ["linear layers", "our launches in the profile", "our error against float64", "eager's error"],
        [[str(linears), str(len(launches)), *(f"{error:.1e}" for error in errors)]],
    )
