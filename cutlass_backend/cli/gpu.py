"""Asks whether our kernels can run on this machine."""

from cutlass_backend.errors import UnsupportedError

_NO_GPU = "found no usable NVIDIA GPU or driver; `nvidia-smi` must list a GPU, and a driver for CUDA {}"
_NO_CUDA = "was built without CUDA; install a CUDA build"


def require_gpu() -> str:
    """Describes the current GPU. Raises UnsupportedError, with the reason, if it cannot run our kernels."""
    import torch

    from cutlass_backend.runtime.device import gpu_of

    if not torch.cuda.is_available():
        reason = _NO_GPU.format(torch.version.cuda) if torch.version.cuda else _NO_CUDA
        raise UnsupportedError(f"torch {torch.__version__} {reason}")
    arch = gpu_of(torch.device("cuda")).arch
    return f"{torch.cuda.get_device_name()} with {arch} kernels, torch {torch.__version__}, CUDA {torch.version.cuda}"
