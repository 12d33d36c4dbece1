"""Does what a vLLM worker does with a model, on the CPU, and writes what happened as JSON to the path it is given."""

import json
import sys
from pathlib import Path

import pytest
import torch
from vllm.compilation.counter import compilation_counter
from vllm.plugins import load_general_plugins


def main():
    assert "cutlass_backend" not in sys.modules
    load_general_plugins()
    assert "cutlass_backend" in sys.modules, "vLLM found no entry point; install this checkout again"

    from tests.lowering.on_cpu import assert_like_eager, pretend
    from tests.vllm_plugin.model import WIDTH, build, config_of

    cpu = pretend(pytest.MonkeyPatch())
    compiled, eager = build(config_of(compile_sizes=[4]))
    compiled(torch.randn(2048, WIDTH).bfloat16())  # a worker's first call has the most tokens that it will see
    gated = {}
    for tokens in (1, 4, 33, 2048):
        x = torch.randn(tokens, WIDTH).bfloat16()
        out, specs = cpu.specs_in(lambda x=x: compiled(x))
        assert_like_eager(out, eager(x))
        gated[tokens] = [bool(spec.gated) for spec in specs]
    Path(sys.argv[1]).write_text(json.dumps({"gated": gated, "timed": len(cpu.timed), **vars(compilation_counter)}))


if __name__ == "__main__":
    main()
