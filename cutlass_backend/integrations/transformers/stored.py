"""What the names in a checkpoint mean in a transformers model, which may rename, merge or split its tensors."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from cutlass_backend.errors import FormatError
from cutlass_backend.weights import experts, naming, saving
from cutlass_backend.weights.formats import SAVED_PARTS
from cutlass_backend.weights.importers import files
from cutlass_backend.weights.packed import PackedWeight


class StoredNames:
    """For a dense model, and the transforms that transformers applies when it loads one."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self._model = model
        self.state = model.state_dict()
        self.projections = set(expert_projections(model))
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def rename(self, key: str, state: dict[str, Any] | None = None) -> tuple[str, str | None]:
        """The key in `state` that a stored one means, and the pattern of the converter that it goes through."""
        state = self.state if state is None else state
        prefix = self._model.base_model_prefix
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, prefix, state)
        return (key, None) if renamed not in state and key in state else (renamed, pattern)

    def key_of(self, layer: str) -> str:
        """The dense model's key for a layer's weight. A projection of experts is a parameter until it is converted."""
        return layer if layer in self.projections else f"{layer}.weight"

    def converter_of(self, pattern: str) -> Any:
        return next(converter for converter in self._converters if pattern in converter.source_patterns)

    def take_weights(self, tensors: dict[str, torch.Tensor]) -> dict[str, PackedWeight]:
        """Removes our own weights from `tensors`, and returns them by layer, uncopied. Raises FormatError."""
        taken = self._take_headers_and_parts(tensors)
        parts = {name: saving.pop_parts(taken, f"{name}.weight") for name in files.saved_layers(taken)}
        weights: dict[str, PackedWeight] = {}
        tied = tied_weights(self._model)
        # Layers that share a weight each have its header, and only one of them has all of its parts.
        for name in sorted(parts, key=lambda name: -len(parts[name])):
            text = bytes(taken.pop(f"{name}.weight").tolist())
            sharers = [key.removesuffix(".weight") for key in tied.get(self.key_of(name), ())]
            shared = [weights[other] for other in sharers if other in weights]
            with naming(name):
                is_shared = shared and parts[name].keys() <= {"positions"}
                weights[name] = shared[0] if is_shared else saving.restore(text, parts[name])
        if taken:
            raise FormatError(f"the checkpoint holds {min(taken)}, but not that weight's header")
        return weights

    def _take_headers_and_parts(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Under the keys that the model's state dict had for them.

        save_pretrained renames them as if they were dense, and may have merged some, such as q, k and v.
        """
        weights = [f"{name}.weight" for name in (*linear_layers(self._model), *self.projections)]
        parts = {key.rpartition(".")[2] for key in tensors} & set(SAVED_PARTS)
        state = dict.fromkeys([*weights, *(f"{key}.{part}" for key in weights for part in parts)], True)

        taken, pending = {}, {}
        for key in sorted(tensors, key=dot_natural_key):
            # Converted experts are saved under the model's own names, which a converter of dense ones may match too.
            own, _ = rename_source_key(key, [], [], self._model.base_model_prefix, state)
            is_projection = own in state and own.rpartition(".weight")[0] in self.projections
            renamed, pattern = (own, None) if is_projection else self.rename(key, state)
            if renamed not in state or (renamed in self.state and not files.is_header(key, tensors[key])):
                continue
            if pattern is None:
                taken[renamed] = tensors.pop(key)
                continue
            if renamed not in pending:
                pending[renamed] = copy.deepcopy(self.converter_of(pattern))
            pending[renamed].add_tensor(renamed, key, pattern, tensors.pop(key))
        merged = []
        for renamed, converter in pending.items():
            converted = converter.convert(renamed, model=self._model, config=self._model.config)
            taken |= {key: x[0] if isinstance(x, list) else x for key, x in converted.items()}
            if len(converted) > 1 and renamed in self.state:
                merged.append(list(converted))
        for keys in merged:
            files.split_by_headers(taken, keys)
        return taken


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Under each of their names, as in a state dict."""
    return {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, nn.Linear)}


def expert_projections(model: nn.Module) -> list[str]:
    """Under each of their names, as in a state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return [f"{name}.{leaf}" for name, x in modules if experts.is_experts(x) for leaf in experts.projections(x)]


def tied_weights(model: Any) -> dict[str, list[str]]:
    """For each key that the model's config ties to others, all the keys of that one parameter."""
    groups: dict[str, list[str]] = {}
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        groups[target] = groups.setdefault(source, [source])
        groups[target].append(target)
    return groups
