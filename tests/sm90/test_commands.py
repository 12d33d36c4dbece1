import re
import runpy

import pytest

from cutlass_backend.cli.main import main
from cutlass_backend.runtime.device import our_launches

pytestmark = pytest.mark.usefixtures("fresh_inductor")


def output_of(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    return capsys.readouterr().out


def test_demo(capsys):
    out = output_of("demo", capsys)
    assert out.count("Winner: ") == 4 <= out.count(" (cuBLAS)  ")
    assert "The block matches eager" in out
    assert f"on {len(re.findall('Winner: (cutlass_)?plugin_', out))} of its 4 GEMMs" in out


def test_doctor(capsys):
    assert "matches float64" in output_of("doctor", capsys)


def test_bench(capsys):
    out = output_of("bench kernels host --shape 8x512x512 --rounds 7", capsys)
    assert re.search(r"8x512x512 +\d+x\d+x\d+_\w+( +\d+\.\d+){5}", out)
    assert "Host time per GEMM" in out


def test_bench_of_quantised_weights(capsys):
    out = output_of("bench int4 --shape 8x512x512 --rounds 7", capsys)
    assert re.search(r"Geometric means at M = 8: speed-up .* int4pack \d.* of copy \d", out)


def test_bench_of_sparse_weights(capsys):
    out = output_of("bench sparse sparse-fp8 --shape 8x512x512 --rounds 7", capsys)
    assert len(re.findall(r"Geometric means at M = 8: speed-up \d", out)) == 2


def test_bert_base_runs_every_linear_on_our_kernels(capsys):
    pytest.importorskip("transformers")
    assert re.search(r"^ 73 +73 ", output_of("bench model", capsys), re.MULTILINE)


@pytest.mark.parametrize("example", ["compile_a_model", "describe_a_kernel"])
def test_examples(example):
    assert our_launches(lambda: runpy.run_path(f"examples/{example}.py"))[1]
