"""Asks whether our kernels can run on this machine."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Arch


def require_gpu(*, dense: bool = True) -> str:
    """Describes the current GPU. Raises UnsupportedError, with the reason, if it cannot run our kernels.

    Those for quantised weights run on more GPUs than the `dense` ones.
    """
    import torch

    from cutlass_backend.runtime.device import gpu_of

    if not torch.cuda.is_available():
        reason = "found no usable NVIDIA GPU or driver" if torch.version.cuda else "was built without CUDA"
        raise UnsupportedError(f"torch {torch.__version__} {reason}")
    gpu = gpu_of(torch.device("cuda"))
    if dense and gpu.arch is not Arch.SM90:
        raise UnsupportedError(
            f"on {torch.cuda.get_device_name()}, only quantised weights have kernels; dense ones need sm90"
        )
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
