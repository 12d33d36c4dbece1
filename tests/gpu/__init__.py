"""What tests/sm80 and tests/sm90 share. The classes here are collected through each suite's test_matrix.py."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("checks", "layers", "programs", "ragged", "single")))
