"""The record of the preprocessing steps that cells have had."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.formats.migrations import upgraded
from timeflow.formats.schema import conformed
from timeflow.formats.schemas import PREPROCESSING

Steps = dict[str, dict[str, Any]]
"""Each step's parameters, in the order of application."""


def steps_done(source: AnnData | Mapping[str, Any]) -> Steps:
    """Read the steps from cells, or from their ``uns["timeflow_pp"]``."""
    stored = source.uns.get(keys.PREPROCESSING) if isinstance(source, AnnData) else source
    if stored is None:
        return {}
    where = f"uns[{keys.PREPROCESSING!r}]"
    stored = upgraded(stored, PREPROCESSING, conformed(stored.get("version"), int, f"{where}.version"), where)
    return {step: dict(stored[step]) for step in conformed(stored, PREPROCESSING.schema, where)["order"]}


def steps_to_uns(steps: Steps) -> dict[str, Any]:
    """Build ``uns["timeflow_pp"]``."""
    return {"version": PREPROCESSING.version, "order": list(steps), **steps}


def same_record(one: Any, other: Any) -> bool:
    """Compare nested parameters, whether or not a round trip through h5ad has made arrays of lists.

    What a step found in particular ``"files"`` does not count.
    """
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return all(same_record(one.get(key), other.get(key)) for key in {*one, *other} - {"files"})
    return np.asarray(one).tolist() == np.asarray(other).tolist()
