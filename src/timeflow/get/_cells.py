"""Tabulate what a result holds for each cell."""

import pandas as pd
from anndata import AnnData

from timeflow.data.records import Record


def cell_table(adata: AnnData, record: Record, prefix: str) -> pd.DataFrame:
    """Take the result's columns of ``obs``, without their prefix."""
    columns = [key for key in adata.obs if ("obs", key) in record.outputs]
    return adata.obs[columns].rename(columns=lambda key: key.removeprefix(f"{prefix}_")).rename_axis("cell")
