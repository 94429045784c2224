"""Read h5ad files, keeping all that they hold, and the counts of 10x Genomics."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.files.events import Choices, PanelTable, select
from timeflow.cytometry.files.sources import blaming, matrix_prefix
from timeflow.data.provenance import (
    files_to_uns,
    in_file,
    joint_steps,
    read_files,
    read_panel,
    record_lost,
    recorded_files,
    stated,
    steps_done,
    steps_to_uns,
    value_steps,
    var_channels,
    with_detectors,
)
from timeflow.data.slots import dense, stored_matrix
from timeflow.panel.markers import TYPE, short_names
from timeflow.panel.roles import Column, describe_channels
from timeflow.progress import logger

_STAINS = "pns"  # The column of ``var`` in which CytoNormPy keeps $PnS.


def read_h5ads(
    files: Mapping[str, Path], choices: Choices, scale: str | None, layer: str | None
) -> tuple[AnnData, list[int]]:
    """Read one file as it is, or stack several that are alike. Also count each file's cells."""
    parts = {}
    for sample, path in files.items():
        with blaming(path):
            parts[sample] = _read_one(sample, path, choices, scale, layer)
    (first_sample, first), *rest = parts.items()
    if not rest:
        return first, [first.n_obs]
    for sample, part in rest:
        pair = f"{files[first_sample].name} and {files[sample].name}"
        if different := list(first.var_names.symmetric_difference(part.var_names)):
            raise ValueError(
                f"The panels differ: only one of {pair} has {different[:20]}. "
                "Read these files apart, or name the markers that they share with markers=."
            )
        if joint_steps([first, part]) is None:
            raise ValueError(
                f"{pair} were preprocessed apart, so their values cannot be compared. "
                "Read the original files together, or use tf.pp.replay."
            )
    named = [part.obs_names for part in parts.values()]
    if not named[0].append(named[1:]).is_unique:
        for sample, part in parts.items():
            part.obs_names = f"{sample}:" + part.obs_names
    adata = anndata.concat(list(parts.values()), join="outer", merge="same")[:, first.var_names].copy()
    if steps := joint_steps(list(parts.values())):
        adata.uns[keys.PREPROCESSING] = steps_to_uns(steps)
    if all(keys.FILES in part.uns for part in parts.values()):
        # The first file's detectors and roles hold, as they do for FCS files.
        adata.var = adata.var.assign(**first.var.filter([keys.CHANNEL, keys.ROLE]))
        panel = list({c.name: c for part in reversed(parts.values()) for c in read_panel(part)}.values())
        panel.sort(key=lambda channel: channel.name not in first.var_names)
        records = {
            file.name: with_detectors(
                file, panel, {c.name: c.detector for c in in_file(read_panel(part), file)}
            )
            for part in parts.values()
            for file in read_files(part)
        }
        adata.uns[keys.FILES] = files_to_uns(list(records.values()), panel)
    elif all(keys.UNRECORDED in part.uns for part in parts.values()):
        adata.uns[keys.UNRECORDED] = True
    return adata, [part.n_obs for part in parts.values()]


def _load(path: Path) -> AnnData:
    is_h5ad, prefix = path.suffix.lower() == ".h5ad", matrix_prefix(path)
    try:
        if is_h5ad:
            return anndata.read_h5ad(path)
        import scanpy

        reader = getattr(scanpy, "io", scanpy)  # scanpy 1.13 has moved its readers.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Variable names are not unique")
            adata = (
                reader.read_10x_h5(path)
                if prefix is None
                else reader.read_10x_mtx(path.parent, prefix=prefix)
            )
    except Exception as error:  # scanpy raises this very class.
        if isinstance(error, MemoryError):
            raise
        kind = "h5ad" if is_h5ad else "10x"
        raise ValueError(f"It is truncated, or no {kind} file ({error}). Copy or save it again.") from None
    if not adata.n_vars:
        raise ValueError("It has no genes. Read its other features with scanpy, and save them as h5ad.")
    adata.var_names_make_unique()
    return adata


def _read_one(sample: str, path: Path, choices: Choices, scale: str | None, layer: str | None) -> AnnData:
    adata = _load(path)
    if layer is None and adata.X is None and len(adata.layers) == 1:
        (layer,) = adata.layers
    elif layer is not None and value_steps(steps_done(adata)) and adata.X is not None:
        raise ValueError("Its X has been through tf.pp. Leave out layer= here, and give it to the tools.")
    if layer is not None:
        adata.X = stored_matrix(adata, layer).copy()
        logger.info("%s: X is layers[%r].", path.name, layer)
    has_stains = layer is not None and _STAINS in adata.var and keys.CHANNEL not in adata.var
    if has_stains:
        stains = adata.var[_STAINS].astype("string").fillna("").str.strip()
        panel = describe_channels(list(map(Column, adata.var_names, stains)))
        adata.var[keys.CHANNEL], adata.var_names = adata.var_names, [channel.name for channel in panel]
    by_file = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [sample])
    lost = record_lost(adata)
    if keys.FILES not in adata.uns and not lost:
        adata.uns[keys.UNRECORDED] = True
    for key in (keys.SAMPLE, keys.FILE):
        if key not in adata.obs:
            adata.obs[key] = by_file
    from_readfcs = (
        keys.FILES not in adata.uns and keys.READFCS_META in adata.uns and keys.CHANNEL in adata.var
    )
    choosing = from_readfcs or has_stains or choices.markers is not None or choices.panel is not None
    if scale is None and not choosing:
        if keys.FILES in adata.uns and not lost:
            # Earlier releases recorded each file's folder, which may name a patient.
            adata.uns[keys.FILES] = files_to_uns(recorded_files(adata), read_panel(adata))
        return adata

    records = [stated(record, scale) for record in read_files(adata)]
    if keys.FILES not in adata.uns or lost:
        records = [replace(records[0], name=sample, path=str(path), format="h5ad")]
        adata.obs[keys.FILE] = by_file
    panel = var_channels(adata)
    in_obs = [channel for channel in read_panel(adata) if channel.name in adata.obs]
    if choosing:
        selection = select(panel, choices)
        panel, chosen = selection.panel, selection.chosen
        # Compensation needs the other detectors. Other genes, which have none, are left out.
        for column in selection.rest if keys.CHANNEL in adata.var else []:
            in_obs.append(replace(panel[column], name=keys.storable(panel[column].name)))
            adata.obs[in_obs[-1].name] = dense(stored_matrix(adata)[:, [column]])[:, 0]
        adata, panel = adata[:, chosen].copy(), [panel[column] for column in chosen]
        if choices.panel is not None:
            adata.var_names = [channel.name for channel in panel]
            adata.var[keys.SHORT_NAME] = short_names(adata.var_names)
        if choices.panel is not None or TYPE in list(adata.var.get(keys.ROLE, [])):
            adata.var[keys.ROLE] = [selection.roles.get(channel.name, TYPE) for channel in panel]
    adata.uns.pop(keys.UNRECORDED, None)
    adata.uns[keys.FILES] = files_to_uns(records, panel + in_obs)
    if choices.panel is not None:
        PanelTable.of([selection]).note(adata)
    return adata
