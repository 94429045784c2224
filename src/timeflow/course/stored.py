"""Read back what ``tf.tl.delorean`` stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import read_record


def read_fit(adata: AnnData, key: str) -> Mapping[str, Any]:
    """Get ``uns[key]``."""
    return read_record(adata, key, "delorean").entry


def fitted_captures(adata: AnnData, key: str) -> tuple[pd.DataFrame, pd.Categorical]:
    """Get the table of the captures, and each cell's label in it."""
    table = read_fit(adata, key)["captures"]
    codes = np.searchsorted(table["time"], read_numbers(adata, keys.DeLoreanKeys(key).capture))
    return table, pd.Categorical.from_codes(codes, table.index, ordered=True)
