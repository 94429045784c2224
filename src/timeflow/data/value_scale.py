"""Refuse values that still need a transform, or that were put on different scales."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.provenance import (
    FileRecord,
    read_files,
    record_lost,
    steps_done,
    value_sample,
    var_channels,
)
from timeflow.numerics.arrays import Floats, Mask, inspected_rows
from timeflow.panel import value_scale


def require_transformed(adata: AnnData, values: Floats, layer: str | None) -> None:
    """Raise if `values`, some columns of ``X`` or a layer, are recorded as linear or unmistakably raw."""
    if layer is None and "transform" in steps_done(adata):
        return
    if layer is None and keys.FILES in adata.uns:
        files = read_files(adata)
        if all(file.scale == value_scale.TRANSFORMED for file in files):
            return
        if linear := next(
            (file for file in files if file.scale in (value_scale.LINEAR, value_scale.MIXED)), None
        ):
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


def shared_scale(files: list[FileRecord]) -> str:
    """Get the scale that all files are on, or ask for it."""
    by_scale = {file.scale: file for file in reversed(files)}
    if doubtful := by_scale.get(value_scale.AMBIGUOUS):
        raise ValueError(
            f"It is not clear whether {doubtful.name} was transformed already: {doubtful.evidence}. "
            'Say which it is with scale="linear" or scale="transformed".'
        )
    if len(by_scale) > 1:
        one, other, *_ = (by_scale[scale] for scale in sorted(by_scale))
        raise ValueError(
            f"{one.name} is {one.scale} ({one.evidence}), but {other.name} is {other.scale} "
            f"({other.evidence}). Export all files alike, or pass scale= if they are."
        )
    return files[0].scale


def transformed_markers(adata: AnnData, scale: str) -> Mask:
    """Mark the columns of ``X`` that came transformed, in files that share this `scale`."""
    if scale != value_scale.MIXED:
        return np.full(adata.n_vars, scale == value_scale.TRANSFORMED)
    panel = var_channels(adata)
    if not any(channel.scale for channel in panel):  # Other tools' cells have no record.
        panel = value_scale.with_scales(panel, value_sample(adata), scale)
    return np.array([channel.scale == value_scale.TRANSFORMED for channel in panel])


def require_scale(adata: AnnData, needed: str) -> None:
    """Refuse new files that are not on the scale of those whose preprocessing they are to get."""
    if shared_scale(files := read_files(adata)) != needed:
        raise ValueError(
            f"The source's files were {needed}, but {files[0].name} is {files[0].scale}: "
            f"{files[0].evidence}. Export it as they were, or read it with scale= if it is."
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
