"""Puts packed weights into the model that `from_pretrained` makes, whether it reads them or quantises dense ones.

While transformers loads, ties and initialises the other tensors, each layer to be converted stays a dense one on the
meta device. Its packed weight waits on its own device, and is installed just before accelerate dispatches the model.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from cutlass_backend.errors import CutlassBackendWarning, FormatError, SpecError, UnsupportedError
from cutlass_backend.integrations.transformers.config import CutlassConfig
from cutlass_backend.integrations.transformers.stored import (
    StoredNames,
    expert_projections,
    linear_layers,
    tied_weights,
)
from cutlass_backend.weights import convert, experts, naming, saving
from cutlass_backend.weights.dequantize import dequantize_
from cutlass_backend.weights.formats import gathered, is_distributed, local
from cutlass_backend.weights.importers import files
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import rounding

Tensors = dict[str, torch.Tensor]


class RepackedConfig(CutlassConfig):
    """How `load_quantized` hands over its weights, by dense key, and their device if there is no device map."""

    def __init__(self, packed: dict[str, PackedWeight], device: torch.device) -> None:
        super().__init__(None)
        self.packed, self.device = packed, device

    def __deepcopy__(self, _memo: object) -> CutlassConfig:
        return CutlassConfig(None)  # transformers copies the model's config, and this with it


class CutlassQuantizer(HfQuantizer):  # type: ignore[misc]
    pre_quantized: bool
    is_trainable = True  # with adapters
    is_compileable = True
    loader: Loader | None = None  # only until the weights are installed; adapters are loaded later, by the same code

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str] | None, **_: Any) -> None:
        with torch.device("cpu"):  # transformers calls this on the meta device
            self.loader = Loader(model, self.quantization_config, self.pre_quantized, checkpoint_files)
        self.pre_quantized = False  # what transformers itself gets to load is dense, and must be cast as usual

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        weight = self.loader.planned.get(param_name) if self.loader else None
        return param.element_size() if weight is None else weight.packed_bytes / weight.numel()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.loader is not None and self.loader.quantizes(param_name)

    def get_quantize_ops(self) -> Loader | None:
        return self.loader

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if self.loader is not None:
            raise UnsupportedError(
                f"{type(model).__name__} overrides how weights are loaded, so they cannot be converted ones"
            )
        self.describe_layers(model)

    def describe_layers(self, model: Any) -> None:
        """Makes the model's config say what its layers are now. With none converted, it is an ordinary model."""
        self.quantization_config = model.config.quantization_config = CutlassConfig.describing(model)
        if not any(isinstance(layer, PackedLinear) for layer in model.modules()):
            self.remove_quantization_config(model)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_(model)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def remove_quantization_config(self, model: Any) -> None:
        """Unlike the base class, this keeps the names that the model was stored under, for saving it."""
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        for module in model.modules():
            for name in ("quantization_config", "_is_quantized"):
                getattr(getattr(module, "config", None), "__dict__", {}).pop(name, None)


class Loader(ConversionOps):  # type: ignore[misc]
    """One call of `from_pretrained`. Weights are known by the dense model's keys, such as `lm_head.weight`.

    The key of a projection of experts has no such ending, and its packed weight is a matrix with every expert's rows.
    """

    def __init__(self, model: Any, config: CutlassConfig, is_saved: bool, checkpoint_files: list[str] | None) -> None:
        self._model, self._config, self._is_saved = model, config, is_saved
        self._dense: Tensors = model.state_dict(keep_vars=True)
        self._tied = tied_weights(model)
        self._projections = set(expert_projections(model))
        self.quantizes_on_load = not is_saved and not isinstance(config, RepackedConfig)
        self._placed: dict[str, PackedWeight] = {}
        self._offloaded: dict[str, Any] = {}
        self._sharded: dict[str, Any] = {}  # the DTensors that transformers reads only this rank's share of
        self._error: Exception | None = None
        # These give a device map its sizes, and hold no memory of their own.
        self.planned: dict[str, PackedWeight] = {}
        if isinstance(config, RepackedConfig):
            self._plan({key: config.packed.pop(key) for key in list(config.packed)})
        elif self.quantizes_on_load:
            self._plan({key: self._quantize(key, self._dense[key]) for key in self._selected()})
        elif checkpoint_files:
            self._plan_saved(_map_files(checkpoint_files), get_model_conversion_mapping(model))

    def load(
        self, load_dense: Callable[..., Any], tensors: Tensors | None, paths: list[str] | None, load_config: Any
    ) -> tuple[Any, Any]:
        """Stands in for transformers' `_load_pretrained_model`, which it calls for the tensors stored dense."""
        self._load_config, mapped = load_config, set()
        if self._is_saved:
            tensors, paths = dict(tensors or _map_files(paths or [])), None
            if not files.has_headers(tensors):
                raise FormatError(
                    f"the config of {load_config.pretrained_model_name_or_path} says that cutlass_backend converted "
                    "the model, but no weight is quantised or 2:4; remove its quantization_config"
                )
            self._plan_saved(tensors, load_config.weight_mapping)
        if tensors and not self.quantizes_on_load:
            mapped = {x.untyped_storage().data_ptr() for x in tensors.values()}
        self._sharded = {key: x for key, x in self._model.named_parameters(remove_duplicate=False) if is_distributed(x)}
        for key in filter(self._sharded.__contains__, self.planned):
            with naming(name := key.removesuffix(".weight")):
                if key in self._projections:
                    raise UnsupportedError(
                        "distributed_config cannot shard quantised experts; spread the model with a device_map, "
                        'or leave them dense with modules_to_not_convert=["experts"]'
                    )
                convert.check_sharding(self._model.get_submodule(name), self.planned[key])

        info, offloaded = load_dense(self._model, tensors, paths, load_config)
        if self._error:
            raise self._error
        self._report_mismatches(info)
        for x in (*self._model.parameters(), *self._model.buffers()):
            if (own := getattr(x, "_local_tensor", x)).is_cpu and own.untyped_storage().data_ptr() in mapped:
                own.data = own.data.clone()  # so that the model outlives its files, and can be saved over them
        if not self.quantizes_on_load:
            self._place_planned(info)
        if offloaded is not None:
            offloaded = {key: entry for key, entry in offloaded.items() if key not in self._placed} | self._offloaded
            tied = self._model.all_tied_weights_keys.items()  # transformers lists them only if it read the files
            offloaded = {target: offloaded[source] for target, source in tied if source in offloaded} | offloaded
        return info, offloaded

    def install(self) -> None:
        sharing: dict[int, list[str]] = {}
        for key, weight in self._placed.items():
            sharing.setdefault(id(weight), []).append(key)
        for keys in sharing.values():
            names = [key.removesuffix(".weight") for key in keys]
            layers = [experts.layer_at(self._model, name) for name in names]
            weight = self._placed[keys[0]]
            convert.install(weight.to(self._device(keys[0])) if keys[0] in self._sharded else weight, layers)
            for name, layer in zip(names, layers, strict=True):
                experts.attach(self._model, name, layer)
        saving.add_model_hook(self._model)
        if self.quantizes_on_load:
            self._warn_if_mostly_dense()

    def quantizes(self, key: str) -> bool:
        """Whether `convert` needs to see that tensor, which it may for the sake of a layer that is tied to it."""
        return self.quantizes_on_load and any(each in self.planned for each in self._tied.get(key, [key]))

    def convert(self, tensors: dict[str, Any], *, missing_keys: set[str], **_: Any) -> Tensors:
        """Quantises what transformers has just read, and returns what stays dense."""
        dense: Tensors = {}
        for key, found in tensors.items():
            x = found[0] if isinstance(found, list) else found
            like = self._sharded.get(key)
            if not self.quantizes(key) or x.shape != local(self._dense[key] if like is None else like).shape:
                dense[key] = x
                continue
            if like is not None:  # every rank quantises the whole layer, to the bits that one process would get
                x = gathered(
                    type(like).from_local(x, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
                )
            # A checkpoint holds a tied parameter once, or else under each key, and then each gets its own.
            keys = [key, *(other for other in self._tied.get(key, ()) if other != key and other in missing_keys)]
            untied = [other for other in keys if other == key or other not in self._model.all_tied_weights_keys]
            dense |= {other: self._share(other, x) for other in untied if other not in self.planned}
            if (packed := [other for other in keys if other in self.planned]) and not self._error:
                try:
                    self._place(packed, self._quantize(packed[0], x.to(self._device(packed[0]))), missing_keys)
                except Exception as error:  # transformers would log it, go on, and raise one that names no cause
                    self._error = error
        return dense

    def _share(self, key: str, whole: torch.Tensor) -> torch.Tensor:
        """What this rank keeps of a dense tensor."""
        if (like := self._sharded.get(key)) is None:
            return whole.to(self._device(key))
        from torch.distributed.tensor import distribute_tensor

        return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))

    def _selected(self) -> list[str]:
        config, model = self._config, self._model
        if config.weights is None:
            raise SpecError('to quantise a dense model, CutlassConfig needs weights="int4", "int8" or "fp8"')
        skipped = config.modules_to_not_convert
        if skipped is None and config.filter_fn is None:
            skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
        names = convert.layers_to_round(model, config.filter_fn)
        chosen = {model.get_submodule(name) for name in names if should_convert_module(name, skipped)}
        owners = [name.rpartition(".")[0] for name in convert.expert_projections(model, config.filter_fn)]
        chosen |= {model.get_submodule(name) for name in owners if should_convert_module(name, skipped)}
        keys = [f"{name}.weight" for name, layer in linear_layers(model).items() if layer in chosen]
        return keys + [key for key in expert_projections(model) if experts.owner_of(model, key) in chosen]

    def _as_matrix(self, key: str, dense: torch.Tensor) -> torch.Tensor:
        owner = experts.owner_of(self._model, key)
        return dense if owner is None else experts.by_channel(owner, dense).flatten(0, 1)

    def _quantize(self, key: str, dense: torch.Tensor) -> PackedWeight:
        """What `quantize_` makes of that weight."""
        config, name = self._config, key.removesuffix(".weight")
        pack, check = rounding(cast(str, config.weights), config.group_size, config.activations)
        owner, dense = experts.owner_of(self._model, key), dense.detach()
        with naming(name), torch.inference_mode(False), torch.no_grad():
            layer = convert.layer_holding(dense) if owner is None else experts.layer_holding(owner, key, dense)
            check(name, layer)
            return pack(name, layer)

    def _plan_saved(self, tensors: Tensors, transforms: list[Any]) -> None:
        names = StoredNames(self._model, transforms)
        self._plan({names.key_of(name): weight for name, weight in names.take_weights(tensors).items()})

    def _plan(self, weights: dict[str, PackedWeight]) -> None:
        """A packed weight is tied to no dense one, so it counts towards a device's memory, and may be on another."""
        self.planned = weights
        tied = self._model.all_tied_weights_keys.items()
        self._model.all_tied_weights_keys = {a: b for a, b in tied if a not in weights and b not in weights}

    def _place_planned(self, info: Any) -> None:
        sharing: dict[int, list[str]] = {}
        for key, weight in self.planned.items():
            shape = self._as_matrix(key, torch.empty(self._dense[key].shape, device="meta")).shape
            if weight.shape == shape:
                sharing.setdefault(id(weight), []).append(key)
            else:
                info.missing_keys.discard(key)
                info.mismatched_keys.add((key, weight.shape, shape))
        for keys in sharing.values():
            weight, *_ = [self.planned.pop(key) for key in keys]  # each is freed once it is copied
            dtype = dtype_of(self._load_config.dtype_plan, keys[0], self._load_config.dtype)
            self._place(keys, weight.to(self._device(keys[0]), dtype, copy=True), info.missing_keys)

    def _place(self, keys: list[str], weight: Any, missing_keys: set[str]) -> None:
        """Layers that share the weight go on sharing it if they are on one device."""
        for key in keys:
            if get_device(self._load_config.device_map, key) == "disk":
                folder = self._load_config.disk_offload_folder
                for name, part in weight.parts.items():
                    offload_weight(part, f"{key.removesuffix('.weight')}.weight_{name}", folder, self._offloaded)
                self._placed[key] = weight.to("meta")
            else:
                # Whole weights that wait to be sharded might not all fit on the GPU.
                self._placed[key] = weight.to("cpu" if key in self._sharded else self._device(key))
            missing_keys.discard(key)

    def _device(self, key: str) -> Any:
        if self._load_config.device_map is None and isinstance(self._config, RepackedConfig):
            return self._config.device
        return get_device(self._load_config.device_map, key, valid_torch_device=True)

    def _warn_if_mostly_dense(self) -> None:
        """Such as GPT-2, whose layers are not nn.Linear. Embeddings, and layers that were left out, are no surprise."""
        others = {
            name: x.numel()
            for owner, module in self._model.named_modules()
            if not isinstance(module, nn.Linear | nn.Embedding) and not experts.is_experts(module)
            for name, x in module.named_parameters(owner, recurse=False)
            if x.dim() >= 2
        }
        if sum(others.values()) >= sum(weight.numel() for weight in self._placed.values()):
            such_as = f", such as {max(others, key=others.__getitem__)}" if others else ""
            message = f"cutlass_backend: most weights were skipped{such_as}. {convert.WHAT_IS_CONVERTED}"
            warnings.warn(message, CutlassBackendWarning, stacklevel=1)

    def _report_mismatches(self, info: Any) -> None:
        """With a quantiser, transformers may take a tensor of any shape."""
        for key, x in self._model.state_dict(keep_vars=True).items():
            if isinstance(x, torch.Tensor) and x.shape != self._dense[key].shape:
                info.mismatched_keys.add((key, x.shape, self._dense[key].shape))
                owner, _, name = key.rpartition(".")
                setattr(self._model.get_submodule(owner), name, self._dense[key])


def dtype_of(plan: dict[str, torch.dtype], key: str, dtype: torch.dtype) -> torch.dtype:
    """Some models keep a few layers in fp32."""
    return next((kept for glob, kept in plan.items() if re.search(glob.replace("*", ".*"), key)), dtype)


def _map_files(paths: list[str]) -> Tensors:
    if len(paths) == 1 and Path(paths[0]).name == "model.safetensors":
        return files.map_tensors(Path(paths[0]).parent)  # which prefers newer shards
    return {key: x for path in paths for key, x in files.map_file(Path(path)).items()}
