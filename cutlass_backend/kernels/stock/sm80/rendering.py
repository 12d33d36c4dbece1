"""Fills in the template."""

from cutlass_backend import templates
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.kernels.stock import catalogue
from cutlass_backend.kernels.stock.epilogue import with_scales
from cutlass_backend.kernels.stock.sm80.space import shared_bytes
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config


def render(kernel: Kernel) -> str:
    assert isinstance(kernel.config, StockSm80Config)
    return templates.render(
        "stock/sm80/gemm.cu.jinja",
        name=kernel.name,
        spec=kernel.spec,
        config=kernel.config,
        epilogue=with_scales(kernel.spec),
        shared_bytes=shared_bytes(kernel.spec, kernel.config),
        type_tag=catalogue.type_tag,
        layout_tag=catalogue.layout_tag,
    )
