"""Torch's ways of allowing TF32."""

from contextlib import contextmanager

import torch

MATMUL = torch.backends.cuda.matmul
SWITCHES = {
    "allow_tf32": lambda on: setattr(MATMUL, "allow_tf32", on),
    "matmul_precision": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
    "fp32_precision": lambda on: setattr(MATMUL, "fp32_precision", "tf32" if on else "ieee"),
}


@contextmanager
def tf32(is_allowed, switch="allow_tf32"):
    SWITCHES[switch](is_allowed)
    try:
        yield
    finally:
        SWITCHES[switch](False)
