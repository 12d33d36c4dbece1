"""Loads and saves converted models through transformers. Importing this package imports neither it nor torch."""

from types import ModuleType

from cutlass_backend import log


def install(modeling_utils: ModuleType) -> None:
    """Runs inside the import of transformers' models, which must succeed whatever its release."""
    try:
        from cutlass_backend.integrations.transformers import patches

        patches.apply(modeling_utils.PreTrainedModel)
    except (ImportError, AttributeError) as error:
        log.warn_once(
            f"this release of transformers cannot load or save converted models, which needs 5.17 or later: {error}"
        )
