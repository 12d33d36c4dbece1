"""An index of the stock kernels in the cache. Having been paid for, they compete without being asked for."""

import json
from contextlib import suppress

from cutlass_backend.errors import CacheError
from cutlass_backend.jit import cache
from cutlass_backend.jit.inventory import STOCK
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.spec import Arch, GemmSpec

FORMAT_VERSION = 1


def remember(kernel: Kernel) -> None:
    name = f"{_prefix(kernel.spec, kernel.arch)}-{cache.digest(kernel.name)}.json"
    text = json.dumps({"version": FORMAT_VERSION, "kernel": kernel.to_json()})
    if cache.read_file(STOCK, name) != text.encode():
        with suppress(CacheError):  # a read-only cache still serves the kernel
            cache.write_file(STOCK, name, text)


def recall(spec: GemmSpec, arch: Arch) -> list[Kernel]:
    """Their libraries may have gone stale since."""
    kernels = []
    for text in cache.read_files(STOCK, f"{_prefix(spec, arch)}-*.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if (entry := json.loads(text))["version"] == FORMAT_VERSION:
                kernels.append(Kernel.from_json(entry["kernel"]))
    return sorted((x for x in kernels if (x.spec, x.arch) == (spec, arch)), key=lambda kernel: kernel.name)


def _prefix(spec: GemmSpec, arch: Arch) -> str:
    return cache.digest(spec.to_json(), arch)
