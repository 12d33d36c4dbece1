"""What AMD Quark adds to the config when it exports a model as `awq` or `fp8`."""

from cutlass_backend.weights.importers.fields import Fields

FIELDS = ("pack_method", "export")
_EXPORT_FIELDS = ("pack_method", "weight_format", "weight_merge_groups", "kv_cache_group", "min_kv_scale")


def pack_method(config: Fields) -> str | None:
    """Checks those fields. The result is None if they name no order for the codes within a word."""
    export = config.child("export")
    export.refuse_unknown(_EXPORT_FIELDS)
    export.choice("weight_format", "real_quantized", default="real_quantized")
    both = Fields.merge([*(config.sources or [config]), export])
    return both.choice("pack_method", "reorder", "order") if "pack_method" in both else None
