"""One named class for each kind of mistake."""


class CutlassBackendError(Exception):
    """The base of every error that this package raises."""


class CutlassBackendWarning(UserWarning):
    """The result is right, but it was not computed in the way that was asked for."""


class SettingError(CutlassBackendError, ValueError):
    """A `CUTLASS_BACKEND_*` variable holds a value that makes no sense."""


class SpecError(CutlassBackendError, ValueError):
    """An op, epilogue, config or set of operands is malformed."""


class WeightError(CutlassBackendError, ValueError):
    """A weight cannot be quantised, sparsified or packed as asked."""


class FormatError(CutlassBackendError, RuntimeError):
    """A saved weight is damaged, or its format is unknown or not the one expected."""


class UnsupportedError(CutlassBackendError):
    """The request is well formed, but none of our kernels can run it."""


class ToolchainError(CutlassBackendError):
    """A compiler or a set of headers is missing."""


class BuildError(CutlassBackendError):
    """A compiler rejected a kernel."""


class CacheError(CutlassBackendError):
    """The cache directory cannot be used."""


class FolderError(CutlassBackendError):
    """The folder for a standalone program is not empty, or cannot be written."""


class LaunchError(CutlassBackendError):
    """The driver could not load or launch a kernel."""


class TuningError(CutlassBackendError):
    """Kernels could not be timed."""


class MismatchError(CutlassBackendError):
    """A result differs from its reference by more than rounding explains."""


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise SpecError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
