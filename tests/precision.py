"""Torch's ways of allowing TF32."""

from contextlib import contextmanager

import torch

MATMUL = torch.backends.cuda.matmul
SWITCHES = {
    "allow_tf32": lambda on: setattr(MATMUL, "allow_tf32", on),
    "matmul_precision": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
    "fp32_precision": lambda on: setattr(MATMUL, "fp32_precision", "tf32" if on else "ieee"),
}
CUDNN_SWITCHES = {
    "allow_tf32": lambda on: setattr(torch.backends.cudnn, "allow_tf32", on),
    "fp32_precision": lambda on: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32" if on else "ieee"),
}


@contextmanager
def no_tf32_in_convolutions(switch="allow_tf32"):
    CUDNN_SWITCHES[switch](False)
    try:
        yield
    finally:
        CUDNN_SWITCHES[switch](True)


@contextmanager
def tf32(is_allowed, switch="allow_tf32"):
    SWITCHES[switch](is_allowed)
    try:
        yield
    finally:
        SWITCHES[switch](False)
