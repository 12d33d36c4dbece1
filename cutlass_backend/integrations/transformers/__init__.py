"""Loads and saves converted models through transformers. Importing this package imports neither it nor torch."""

from types import ModuleType

from cutlass_backend.inductor import compat

_MODEL = "transformers.modeling_utils:PreTrainedModel"
HOOK = compat.Hook(
    "transformers",
    "integrations.transformers.patches",
    wraps={
        f"{_MODEL}._load_pretrained_model(model, state_dict, checkpoint_files, load_config)": "load_pretrained_model",
        f"{_MODEL}._finalize_model_loading(model, load_config)": "finalize_model_loading",
        f"{_MODEL}._get_resized_lm_head(old_lm_head, new_num_tokens)": "get_resized_lm_head",
        f"{_MODEL}.get_expanded_tied_weights_keys": "get_expanded_tied_weights_keys",
        f"{_MODEL}.save_pretrained": "save_pretrained",
        f"{_MODEL}.num_parameters(only_trainable)": "num_parameters",
        f"{_MODEL}.dequantize": "dequantize",
        f"{_MODEL}.half": "cast",
        f"{_MODEL}.float": "cast",
    },
    loss="transformers cannot load converted models, or save their quantization_config",
)
EXPERTS_HOOK = compat.Hook(
    "transformers",
    "integrations.transformers.experts",
    uses=["transformers.integrations.moe:_grouped_mm(input, weight, offs)"],
    loss='there is no experts_implementation="cutlass", and quantised experts cannot run',
)


def install(_modeling_utils: ModuleType) -> None:
    """Runs inside the import of transformers' models, which must succeed whatever its release."""
    compat.apply(HOOK, _register)
    compat.apply(EXPERTS_HOOK, _register_experts)


def _register_experts() -> None:
    from transformers.integrations.moe import ExpertsInterface

    from cutlass_backend.integrations.transformers.experts import forward
    from cutlass_backend.weights.experts import IMPLEMENTATION

    ExpertsInterface.register(IMPLEMENTATION, forward)


def _register() -> None:
    from transformers.quantizers.auto import register_quantization_config, register_quantizer

    from cutlass_backend.integrations.transformers.config import QUANT_METHOD, CutlassConfig
    from cutlass_backend.integrations.transformers.quantizer import CutlassQuantizer

    register_quantization_config(QUANT_METHOD)(CutlassConfig)
    register_quantizer(QUANT_METHOD)(CutlassQuantizer)
