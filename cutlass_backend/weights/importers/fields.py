"""Reads the fields of a checkpoint's quantisation config, and refuses by name any that we do not know."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cutlass_backend.errors import FormatError, UnsupportedError

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
# The tensors show which layers are quantised.
_LAYER_SELECTION = """
    block_name_to_quantize exclude exclude_modules ignore ignore_layers ignored_layers ignored_modules
    inside_layer_modules lm_head module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list quant_lm_head to_quant_block_names
"""
_CALIBRATION = """
    act_group_aware amp batch_size cache_block_outputs calibration damp damp_auto_increment damp_percent dataset
    duo_scaling enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fallback foem gptaq
    gradient_accumulate_steps hessian hyb_act iters low_gpu_mem_usage lr minmax_lr mock_quantization model_seqlen mse
    n_samples nsamples offload_to_disk offload_to_disk_path pad_token_id percdamp scale_dtype seed seqlen static_groups
    tokenizer train_bs true_sequential use_quant_input
"""
_PROVENANCE = """
    autoround_version meta model_file_base_name model_name_or_path producer provider quant_library quant_method
    transformers_version
"""
# How the library that wrote the checkpoint would run it.
_RUNTIME = """
    backend dequantize device disable_exllama disable_exllamav2 do_fuse exllama_config fuse_max_seq_len
    max_input_length modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_exllama_v2 use_optimized_inference
"""
# The KV cache and attention keep the model's dtype.
_ATTENTION = """
    kv_cache_dtype kv_cache_quant_algo kv_cache_scheme static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity
"""
HARMLESS = frozenset((_LAYER_SELECTION + _CALIBRATION + _PROVENANCE + _RUNTIME + _ATTENTION).split())
# AutoRound adds these to every format that it exports.
AUTO_ROUND_ACTIVATIONS = frozenset({"act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"})
QUARK_FIELDS = ("pack_method", "export")
_QUARK_EXPORT_FIELDS = ("pack_method", "weight_format", "weight_merge_groups", "kv_cache_group", "min_kv_scale")


@dataclass(frozen=True)
class Fields:
    """One JSON object. A null counts as absent, since that is how the libraries write an unused option."""

    values: dict[str, Any]
    place: str
    sources: Sequence[Fields] = ()  # the objects that were merged into this one

    @classmethod
    def read(cls, path: Path) -> Fields:
        try:
            values = json.loads(path.read_text(encoding="utf-8"))
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON in UTF-8: {error}") from error
        if not isinstance(values, dict):
            raise FormatError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    @classmethod
    def merge(cls, sources: Sequence[Fields]) -> Fields:
        """The fields of several files. Reading one on which they disagree is an error; unread ones may differ."""
        values = {name: source.values[name] for source in reversed(sources) for name in source.values if name in source}
        return cls(values, sources[0].place, sources)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def spelling(self, *names: str) -> str:
        """Which of the names that a field has had is used here. All that are present must agree."""
        self._check_agreement(names)
        return next((name for name in names if name in self), names[0])

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        self._check_agreement([name])
        value = self.values[name] if name in self else default
        if value is None:
            raise FormatError(f"{self.place}: {name} is missing")
        if type(value) is not kind:
            raise FormatError(f"{self._locate(name)} must be {_KINDS[kind]}, not {value!r}")
        return value

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        items: list[T] = self.get(name, list)
        if not items or any(type(item) is not kind for item in items):
            raise FormatError(f"{self._locate(name)} must be a list of items, each {_KINDS[kind]}, not {items!r}")
        return items

    def child(self, name: str) -> Fields:
        """The object under `name`, which is empty if absent."""
        return Fields(self.get(name, dict, {}), self._locate(name))

    def choice(self, name: str, *supported: T, default: T | None = None) -> T:
        value = self.get(name, type(supported[0]), default)
        for option in supported:
            if str(option).lower() == str(value).lower():
                return option
        options = ", ".join(map(repr, supported))
        raise UnsupportedError(f"{self._locate(name)} {value!r} is not supported (supported: {options})")

    def refuse(self, *names: str) -> None:
        for source in self.sources or [self]:
            for name in names:
                if source.values.get(name):
                    raise UnsupportedError(f"{source.place}: checkpoints with {name} are not supported")

    def refuse_unknown(self, known: Collection[str]) -> None:
        """Refuses any other field that is not empty, since it could change how the weights are stored."""
        for name, value in self.values.items():
            if name not in known and value not in (None, {}, []):
                raise UnsupportedError(
                    f"{self._locate(name)} is an unknown field, which could change how the weights are stored; "
                    "if you know that it does not, remove it from the file"
                )

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise FormatError(f"{self.place}: {text!r} is not a regular expression: {error}") from error

    def group_size(self, name: str) -> int | None:
        """None for one group per channel, which is written as -1."""
        size = self.get(name, int)
        if size < 1 and size != -1:
            raise FormatError(f"{self._locate(name)} must be positive or -1, not {size}")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        sizes = self.list_of(name, int)
        if len(sizes) != 2 or min(sizes) < 1:
            raise FormatError(f"{self._locate(name)} must be two positive integers, not {sizes}")
        return sizes[0], sizes[1]

    def _locate(self, name: str) -> str:
        return f"{next((source for source in self.sources if name in source), self).place}: {name}"

    def _check_agreement(self, names: Sequence[str]) -> None:
        found = [(source, name) for source in self.sources or [self] for name in names if name in source]
        values = [source.values[name] for source, name in found]
        values = [value.lower() if isinstance(value, str) else value for value in values]
        if any(value != values[0] for value in values):
            claims = (f"{source.place}: {name} is {source.values[name]!r}" for source, name in found)
            raise FormatError(f"the checkpoint's settings conflict: {'; '.join(claims)}")


def quark_pack_method(config: Fields) -> str | None:
    """Checks the fields that AMD Quark adds, and returns the order of the codes within a word if they name one."""
    export = config.child("export")
    export.refuse_unknown(_QUARK_EXPORT_FIELDS)
    export.choice("weight_format", "real_quantized", default="real_quantized")
    both = Fields.merge([*(config.sources or [config]), export])
    return both.choice("pack_method", "reorder", "order") if "pack_method" in both else None
