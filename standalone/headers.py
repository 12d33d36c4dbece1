"""The headers that a folder needs to rebuild anywhere, and their licences."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cutlass_backend import templates
from cutlass_backend.jit import keys, locate
from cutlass_backend.jit.build import Sources
from cutlass_backend.standalone import runner

_LICENCE_NAMES = ("LICENSE*", "License*", "EULA.txt")
_CCCL_TERMS = "Apache-2.0 with the LLVM exception (https://llvm.org/LICENSE.txt)"
_TOOLKIT_DEPTH = 4  # from targets/x86_64-linux/include/cccl up to a toolkit's root


class _Origin(NamedTuple):
    name: str
    root: Path
    package: str | None = None  # on PyPI
    terms: str = ""


def collect(sources: Sources) -> dict[str, Path | bytes]:
    """Files to copy, or their content, by their place in the folder."""
    origins = [  # CCCL may lie inside CUDA's directory, so it is tried first
        _Origin("plugin", templates.ROOT),
        _Origin(
            "cutlass",
            locate.cutlass_headers(),
            "nvidia_cutlass",
            "BSD-3-Clause (https://spdx.org/licenses/BSD-3-Clause.html)",
        ),
        _Origin("cccl", locate.cccl_headers(), "nvidia_cuda_cccl", _CCCL_TERMS),
        _Origin(
            "cuda", locate.cuda_headers(), "nvidia_cuda_runtime", "NVIDIA's EULA (https://docs.nvidia.com/cuda/eula)"
        ),
    ]
    files: dict[str, Path | bytes] = {}
    for path in _included(sources):
        if origin := next((origin for origin in origins if path.is_relative_to(origin.root)), None):
            files[f"include/{origin.name}/{path.relative_to(origin.root)}"] = path
    for origin in origins[1:]:
        if not any(name.startswith(f"include/{origin.name}/") for name in files):
            continue
        texts = [path.read_bytes() for path in dict.fromkeys(_licences(origin))]
        notice = f"The headers in include/{origin.name} are under {origin.terms}, and the notices that they carry.\n"
        files[f"licenses/{origin.name}.txt"] = b"\n".join([notice.encode(), *texts])
    return files


def _included(sources: Sources) -> set[Path]:
    searches = [(text, sources.search_path()) for text in sources.files.values()]
    searches += [(path.read_text(encoding="utf-8"), locate.search_path()) for path in runner.SOURCES.iterdir()]
    return {path for text, search_path in searches for path in keys.headers(text, search_path)}


def _licences(origin: _Origin) -> Iterator[Path]:
    """Those of the wheel that installed it, and those at the top of its own tree."""
    for depth, parent in enumerate(origin.root.resolve().parents):
        wheels = [*parent.glob(f"{origin.package}*.dist-info"), *parent.glob(f"dist-info/{origin.package}*")]
        is_package_root = parent.name in ("site-packages", "dist-packages")
        own = [parent, parent / origin.name] if depth < _TOOLKIT_DEPTH and not is_package_root else []
        directories = [*own, *wheels, *(wheel / "licenses" for wheel in wheels)]
        found = [path for each in directories for name in _LICENCE_NAMES for path in each.glob(name) if path.is_file()]
        yield from found
        if wheels or is_package_root:
            return
