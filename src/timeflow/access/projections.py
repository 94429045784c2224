"""Tell whether a pseudotime was projected, and from which values."""

from collections.abc import Mapping
from typing import Any

from anndata import AnnData

from timeflow import keys


def read_projection(adata: AnnData, pseudotime_key: str, layer: str | None) -> Mapping[str, Any]:
    """Get the record of the projection that gave a pseudotime, or an empty one.

    Without the record it is unknown which values were placed, unless the user names their `layer`.
    """
    slots = keys.Keys.of_pseudotime(pseudotime_key)
    # A projection drops the record of an ordering, so one that is there came later.
    is_projected = pseudotime_key == slots.pseudotime and slots.prefix not in adata.uns
    projection = adata.uns.get(slots.projection, {}) if is_projected else {}
    if is_projected and slots.markers in adata.layers and not projection and layer is None:
        raise ValueError(
            "These cells were projected, but the record of which values were placed is gone, as after "
            f'anndata.concat. Pass layer="{slots.markers}", or concatenate with uns_merge="same".'
        )
    return projection
