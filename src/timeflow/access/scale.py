"""Refuse values that still need a transform, or that were put on different scales."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import read_files, read_steps, record_lost
from timeflow.core.arrays import Floats, inspected_rows
from timeflow.cytometry import value_scale


def require_transformed(adata: AnnData, values: Floats, layer: str | None) -> None:
    """Raise if `values`, some columns of ``X`` or a layer, are recorded as linear or unmistakably raw."""
    if layer is None and "transform" in read_steps(adata.uns.get(keys.PREPROCESSING)):
        return
    if layer is None and keys.FILES in adata.uns:
        files = read_files(adata)
        if all(file.scale == value_scale.TRANSFORMED for file in files):
            return
        if linear := next((file for file in files if file.scale == value_scale.LINEAR), None):
            raise ValueError(
                f"{linear.name} holds linear values: {linear.evidence}. Run tf.pp.compensate and "
                "tf.pp.transform on cytometry data, or sc.pp.normalize_total and sc.pp.log1p on RNA counts. "
                'If the file was transformed already, read it with scale="transformed".'
            )
    sample = values[inspected_rows(len(values))]
    if value_scale.looks_like_counts(sample):
        raise ValueError(
            "The values are raw counts. Run sc.pp.normalize_total and sc.pp.log1p on RNA counts, "
            "or tf.pp.transform on cytometry data."
        )
    if value_scale.looks_linear(sample):
        raise ValueError(
            "The values are raw, linear intensities or counts. Run tf.pp.transform first on cytometry data, "
            "or sc.pp.normalize_total and sc.pp.log1p on RNA counts."
        )


def require_one_scale(adata: AnnData, values: Floats) -> None:
    """Raise if files were each scaled to [0, 1] and then joined. In each, one cell then is a marker's top."""
    if keys.FILE not in adata.obs or not record_lost(adata) or values.max() != 1:
        return
    tops = pd.DataFrame(values == 1).groupby(adata.obs[keys.FILE].to_numpy()).sum().to_numpy()
    if len(tops) > 1 and np.mean(tops > 0) > 0.9 and np.mean(tops == 1) > 0.5:
        raise ValueError(
            "The files were scaled one by one, so their values cannot be compared. Read them together "
            f"and scale them once. If you meant it, delete obs[{keys.FILE!r}]."
        )
