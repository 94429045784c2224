"""Write a sample's FCS file again with its results, for gating in other software."""

from pathlib import Path

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.columns import read_stages
from timeflow.io._fcs_writer import extend_fcs

# FCS readers stumble over NaN, so cells without a time sit past the end of the scale.
NO_TIME_IN_FCS = 1.2


def lineage_channels(adata: AnnData) -> pd.DataFrame:
    """Give each cell its lineage's number from 1, or 0 for none, and its probability of each fate."""
    slots = keys.Keys()
    if slots.lineage not in adata.obs or slots.fate_probabilities not in adata.obsm:
        return adata.obs[[]]
    fates = adata.obsm[slots.fate_probabilities]
    lineages = read_stages(adata, slots.lineage).map(keys.storable, na_action="ignore")
    numbers = fates.columns.get_indexer(lineages) + 1
    # The channels' names are the key to the numbers.
    columns = {f"{slots.prefix}_fate_{n} {name}": fates[name].to_numpy() for n, name in enumerate(fates, 1)}
    return pd.DataFrame({slots.lineage: numbers} | columns, index=adata.obs_names)


def write_results(
    source: Path, target: Path, times: pd.DataFrame, lineages: pd.DataFrame, data_set: int | None
) -> None:
    """Add the rows of a file's own cells, out of some `times` and out of :func:`lineage_channels`."""
    channels = {name: column for table in (times, lineages) for name, column in table.items()}
    missing = dict.fromkeys(times, NO_TIME_IN_FCS) | dict.fromkeys(lineages, 0.0)
    # A file may have no cell of the last lineage, and its range must be that of the other files.
    tops = {keys.Keys().lineage: max(1, lineages.shape[1] - 1)}
    extend_fcs(source, target, channels, missing=missing, tops=tops, data_set=data_set or 0, overwrite=True)
