"""The transformers model that a checkpoint is for, as `load_quantized` needs it."""

import copy
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from cutlass_backend.errors import CutlassBackendWarning, FormatError, UnsupportedError
from cutlass_backend.integrations.transformers.quantizer import RepackedConfig
from cutlass_backend.integrations.transformers.stored import StoredNames
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.formats import CONFIG_FIELDS

# Masks and rotary tables, which older releases of transformers saved and newer ones compute.
_CONSTANTS = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|\.(inv_freq|cos_cached|sin_cached)$")

# How transformers makes a projection of one layer for each expert, or of a gate and an up layer for each.
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Expert(NamedTuple):
    """One stored layer of one expert."""

    key: str  # of the projection that it is a piece of
    place: int  # among all of that projection's pieces
    experts: int
    pieces: int  # of each expert
    linear: nn.Linear  # on the meta device


class Skeleton:
    """The model on the meta device. It tells which layer a stored name means, and then makes the real model."""

    def __init__(self, folder: Path, config: Fields) -> None:
        self._folder = folder
        self._class = _model_class(config)
        try:
            self._config = _dense_config(self._class, folder)
            with torch.device("meta"):
                self._model = self._class(copy.deepcopy(self._config))
        except Exception as error:  # transformers raises many kinds for a wrong value
            cause = f"{type(error).__name__}: {error}"
            raise FormatError(f"{config.place} does not describe a {self._class.__name__}: {cause}") from error
        self.names = StoredNames(self._model, get_model_conversion_mapping(self._model))

    @property
    def dtype(self) -> torch.dtype | None:
        return cast(torch.dtype | None, self._config.dtype or self._config.get_text_config().dtype)

    def ignores(self, key: str) -> bool:
        """Whether a tensor is no part of the model. Some checkpoints hold more, such as a speculative head."""
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return key not in self.names.state and any(re.search(pattern, key) for pattern in patterns)

    def has(self, stored_key: str) -> bool:
        return self.names.rename(stored_key)[0] in self.names.state

    def find_expert(self, stored_name: str) -> Expert | None:
        """Where a stored layer goes, if transformers stacks it with other experts'. Raises UnsupportedError."""
        key, pattern = self.names.rename(f"{stored_name}.weight")
        if pattern is None or key not in self.names.projections:
            return None
        converter, owner = self.names.converter_of(pattern), self._model.get_submodule(key.rpartition(".")[0])
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        number = re.search(r"\.(\d+)\.\w+$", stored_name)
        if not number or steps not in _STACKINGS or len(converter.target_patterns) > 1 or owner.is_transposed:
            how = ", ".join(name for name, _ in steps)
            raise UnsupportedError(f"transformers makes {key} of it by {how}, which is not supported for experts")
        (count, n, k), pieces = self.names.state[key].shape, len(converter.source_patterns)
        if int(number[1]) >= count:
            raise FormatError(f"the config has only {count} experts")
        index = int(number[1]) * pieces + converter.source_patterns.index(pattern)
        return Expert(key, index, count, pieces, nn.Linear(k, n // pieces, bias=False, device="meta"))

    def find_linear(self, stored_name: str) -> tuple[str, nn.Linear]:
        """A stored layer's name in the model, which may differ, and the layer itself."""
        key, pattern = self.names.rename(f"{stored_name}.weight")
        if pattern is not None:
            raise UnsupportedError(f"transformers merges or reshapes it into {key}, which is not supported")
        return key.rpartition(".")[0], self.linear(key.rpartition(".")[0])

    def linear(self, name: str) -> nn.Linear:
        if f"{name}.weight" not in self.names.state:
            raise FormatError(f"a {self._class.__name__} with this config has no such layer")
        layer = self._model.get_submodule(name)
        if not isinstance(layer, nn.Linear):
            raise UnsupportedError(f"it is a quantised {type(layer).__name__}, and only nn.Linear is supported")
        return layer

    def fill(
        self, tensors: dict[str, torch.Tensor], packed: RepackedConfig, dtype: torch.dtype, **options: Any
    ) -> nn.Module:
        """The real model, with its buffers made and its weights tied. `options` are those of `from_pretrained`."""
        with torch.device("cpu"):
            model, outcome = self._class.from_pretrained(
                None,
                config=self._config,
                state_dict=tensors,
                quantization_config=packed,
                dtype=dtype,
                generation_config=self._generation_config(),
                use_kernels=False,  # newer releases would fetch them from the Hub, and they expect dense weights
                ignore_mismatched_sizes=True,  # to name them below
                output_loading_info=True,
                **options,
            )
        # As after `quantize_`. Trainer would otherwise refuse to train its dense layers.
        model.is_quantized = False
        self._check(outcome, tensors)
        model.name_or_path = model.config.name_or_path = str(self._folder)
        return cast(nn.Module, model)

    def _generation_config(self) -> Any:
        path = self._folder / "generation_config.json"
        if not path.exists():
            return None
        return transformers.GenerationConfig.from_dict(Fields.read(path).values)

    def _check(self, outcome: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        if mismatched := outcome["mismatched_keys"]:
            key, found, wanted = min(mismatched)
            raise FormatError(f"{self._folder}: {key} has shape {list(found)}, but the config implies {list(wanted)}")
        if missing := outcome["missing_keys"]:
            raise FormatError(f"{self._folder} lacks {_some_of(missing)}")
        unused = outcome["unexpected_keys"]
        zero_biases = {key for key in unused if key.endswith(".bias") and key in tensors and not tensors[key].any()}
        # Without these the model would compute something else. AWQ scales the activation functions of some models.
        if needed := [key for key in {*unused} - zero_biases if self._is_inside_a_layer(key) or "scale" in key]:
            raise UnsupportedError(f"{self._folder} holds {_some_of(needed)}, which this model cannot apply")
        if unused:
            message = f"cutlass_backend: {self._folder} holds {_some_of(unused)}, which the model does not use"
            warnings.warn(message, CutlassBackendWarning, stacklevel=4)

    def _is_inside_a_layer(self, key: str) -> bool:
        """False for a separate head or tower, or a block after the last, which the model can do without."""
        module, in_block = self._model, False
        for name in key.split("."):
            if (child := module._modules.get(name)) is None:
                break
            module, in_block = child, in_block or isinstance(module, nn.ModuleList)
        return (in_block or hasattr(module, "weight")) and not _CONSTANTS.search(key)


def _model_class(config: Fields) -> Any:
    name = config.list_of("architectures", str)[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        version = transformers.__version__
        raise UnsupportedError(f"{config.place}: transformers {version} has no {name}, and a folder's code is not run")
    return found


def _dense_config(model_class: Any, folder: Path) -> Any:
    """The config without its quantisation, or transformers would call the library that made the checkpoint."""
    config = model_class.config_class.from_pretrained(folder)
    for holder in (config, config.get_text_config(decoder=True)):
        for name in CONFIG_FIELDS:
            vars(holder).pop(name, None)
    return config


def _some_of(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more tensors" if len(keys) > 1 else "")
