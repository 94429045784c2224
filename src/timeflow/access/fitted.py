"""Record which cells and values a result was computed from, and notice when they have changed."""

from collections.abc import Mapping
from typing import Any

from anndata import AnnData

from timeflow.access.inputs import Features, Source, read_features, require_cells
from timeflow.core.rows import distinct_rows, fingerprint

FORMAT_VERSION = 1
MIN_CELLS = 10
MAX_CELLS = 50_000_000


def read_cells(adata: AnnData, source: Source) -> Features:
    """Read coordinates that a density or a graph can be built on."""
    require_cells(adata)
    if adata.n_obs > MAX_CELLS:
        raise ValueError(
            f"{adata.n_obs:,} cells are more than the limit of {MAX_CELLS:,}. "
            "Order a sample of them, make it a tf.Reference, and project the rest onto it."
        )
    if adata.n_obs < MIN_CELLS:
        raise ValueError(f"{adata.n_obs} cells are too few. Give at least {MIN_CELLS}.")
    features = read_features(adata, source)
    # The first rows nearly always settle this.
    if all(len(distinct_rows(rows).cells) < MIN_CELLS for rows in (features.values[:1_000], features.values)):
        raise ValueError(
            f"The values hardly vary: fewer than {MIN_CELLS} cells differ. Choose markers that vary."
        )
    return features


def origin_record(source: Source, features: Features) -> dict[str, Any]:
    """Describe a result's input, for ``uns``."""
    return {
        "format_version": FORMAT_VERSION,
        "input": source.to_uns(),
        "features": features.names,
        "n_cells": len(features.values),
        "fingerprint": fingerprint(features.values),
    }


def recorded_source(record: Mapping[str, Any]) -> Source:
    """Tell where a stored result's input is."""
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError("This result was stored by a newer version of timeflow. Upgrade to read it.")
    return Source.from_uns(record["input"])


def is_current(record: Mapping[str, Any], features: Features) -> bool:
    """Tell whether a result was computed from these values, in any order of the cells."""
    return record["n_cells"] == len(features.values) and record["fingerprint"] == fingerprint(features.values)
