"""Whether a compiled model is as accurate as eager."""

import torch

from cutlass_backend.errors import MismatchError


def check_model(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """Our relative error and eager's. Raises MismatchError if ours is clearly the larger."""
    our_error, eager_error = (float((x.double() - exact).norm() / exact.norm()) for x in (ours, eager))
    if not our_error <= 1.5 * eager_error:
        raise MismatchError(f"the compiled model's error is {our_error:.1e}, where eager's is {eager_error:.1e}")
    return our_error, eager_error
