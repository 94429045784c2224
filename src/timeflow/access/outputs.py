"""Store results in an AnnData."""

from collections.abc import Mapping
from typing import Any, Literal

from anndata import AnnData

Slot = Literal["obs", "obsm", "obsp", "var", "varm", "layers", "uns"]
Results = Mapping[Slot, Mapping[str, Any]]


def writable(adata: AnnData, copy: bool) -> AnnData:
    """Get the object that a tool writes to. Call it after all that can fail, so a failure changes nothing."""
    if copy:
        return adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    if adata.is_view:
        if adata.isbacked:
            raise ValueError(
                "A view of a backed file cannot hold results. Pass copy=True, or use to_memory()."
            )
        # As in scanpy, a view that gets results becomes an AnnData of its own.
        adata._init_as_actual(adata.copy())
    return adata


def store(adata: AnnData, results: Results) -> list[str]:
    """Write ``{slot: {key: value}}``, and name what was written for the log."""
    for slot, values in results.items():
        for key, value in values.items():
            getattr(adata, slot)[key] = value
    return [f"{slot}[{key!r}]" for slot, values in results.items() for key in values]
