"""Refuse values that still need a transform."""

from anndata import AnnData

from timeflow import keys
from timeflow.access.provenance import read_files, read_steps
from timeflow.core import value_scale
from timeflow.core.arrays import Floats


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
    sample = values[value_scale.inspected_rows(len(values))]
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
