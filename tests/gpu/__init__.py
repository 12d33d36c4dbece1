"""What tests/sm80 and tests/sm90 share. The classes here are collected through each suite's test_matrix.py."""

import pkgutil

import pytest

pytest.register_assert_rewrite(*(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")))
