"""The examples that run on a CPU. tests/sm90 runs the others."""

import re

import pytest

from tests import models


@pytest.mark.filterwarnings("ignore::cutlass_backend.CutlassBackendWarning")
def test_perplexity_barely_moves_in_any_format(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text(" ".join(map(str, range(64))))
    models.run_example("perplexity", monkeypatch, models.save_llama(tmp_path), text, "--window=32", "--device=cpu")
    dense, *quantised = map(float, re.findall(r"^\w+(?: g128)? +(\d+\.\d\d)", capsys.readouterr().out, re.MULTILINE))
    assert quantised == pytest.approx([dense] * 3, rel=0.05)
