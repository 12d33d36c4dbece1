"""Fills in the template, with `cutlass_library`'s names for types and schedules."""

from cutlass_backend import templates
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.kernels.stock import catalogue
from cutlass_backend.kernels.stock.epilogue import with_scales
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.spec import DType, GemmSpec

TARGET = "sm_90a"


def render(kernel: Kernel) -> str:
    spec, config = kernel.spec, kernel.config
    assert isinstance(config, StockSm90Config)
    epilogue, a = with_scales(spec), spec.operands or spec.dtype
    return templates.render(
        "stock/sm90/gemm.cu.jinja",
        name=kernel.name,
        spec=spec,
        config=config,
        a=catalogue.type_tag(a),
        b=catalogue.type_tag(spec.weights.dtype if spec.weights else a),
        out=catalogue.type_tag(spec.dtype),
        epilogue=epilogue,
        inputs=[(x.broadcast, catalogue.type_tag(DType(x.dtype))) for x in epilogue.inputs],
        first_input=3 if spec.sparse else 2,
        **_policies(spec, config),
    )


def _policies(spec: GemmSpec, config: StockSm90Config) -> dict[str, str]:
    library = catalogue.library()
    mainloop = "TmaWarpSpecialized" + ("Pingpong" if config.pingpong else "Cooperative")
    mainloop += "FP8FastAccum" * spec.fast_accumulation
    epilogue = "TmaWarpSpecialized" if config.pingpong else "TmaWarpSpecializedCooperative"
    return {
        "op_class": library.OpcodeClassTag[library.OpcodeClass["SparseTensorOp" if spec.sparse else "TensorOp"]],
        "mainloop_schedule": library.KernelScheduleTag[library.KernelScheduleType[mainloop]],
        "epilogue_schedule": library.EpilogueScheduleTag[library.EpilogueScheduleType[epilogue]],
        "scheduler": library.TileSchedulerTag[
            library.TileSchedulerType["StreamK" if config.stream_k else "Persistent"]
        ],
    }
