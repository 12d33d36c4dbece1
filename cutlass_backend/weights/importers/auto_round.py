"""Intel's AutoRound, which stores integer weights in the layouts of GPTQ and AWQ."""

from cutlass_backend.weights.importers.awq import Awq
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.gptq import Gptq
from cutlass_backend.weights.importers.grouped import GroupSettings

_LAYOUTS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def from_config(config: Fields) -> Awq | Gptq:
    layout = _LAYOUTS[config.choice("packing_format", *_LAYOUTS)]
    settings = GroupSettings(config, ["packing_format"])
    return Awq(settings) if layout == "awq" else Gptq(settings, layout)
