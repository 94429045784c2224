"""Say what was read, and what was done to it."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.provenance import RNA, read_panel, var_channels
from timeflow.data.values import marker_roles
from timeflow.panel import channels
from timeflow.panel.channels import Channel
from timeflow.panel.instruments import lacks_unmixing, names_mass_cytometry
from timeflow.panel.markers import COPY, STATE, TYPE
from timeflow.panel.matching import MAX_PANEL, matching_markers
from timeflow.report._cleaning import cleaning_summary
from timeflow.report._page import Section

_MOST_FILES_UNFOLDED = 12
_MARKER_KINDS = {STATE: "state marker", COPY: "copy of a marker"}


def input_sections(adata: AnnData, markers: Collection[str] | None = None) -> list[Section]:
    """Describe the files, the channels and the preprocessing. `markers` are those used, if not all."""
    section = Section("Input and preprocessing").facts(preprocessing_steps(adata))
    if keys.FILES in adata.uns:
        files = file_table(adata)
        section.table(files, "Files", folded=len(files) > _MOST_FILES_UNFOLDED)
    if adata.n_vars > MAX_PANEL:
        return [section]
    return [section.table(channel_table(adata, markers), "Channels", folded=True)]


def file_table(adata: AnnData) -> pd.DataFrame:
    """List each file that :func:`timeflow.read` recorded, with its scale and the evidence for that."""
    files = adata.uns[keys.FILES]["files"]
    panel = read_panel(adata)
    # A table's instrument is a guess, which takes for granted that it is a cytometer.
    of_cytometer = names_mass_cytometry(panel) or any(
        c.kind in (channels.SCATTER, channels.PULSE) or c.detector != c.name for c in panel
    )
    known = files["format"].astype(str).str.startswith("FCS") | of_cytometer | (files["instrument"] == RNA)
    files = files.assign(instrument=files["instrument"].astype(str).where(known, "unknown"))
    return files[["name", "events", "format", "instrument", "scale", "evidence"]].rename(
        columns={"name": "file"}
    )


def channel_table(adata: AnnData, markers: Collection[str] | None = None) -> pd.DataFrame:
    """List each channel with its kind, the evidence for that, its use and its preprocessing."""
    names, roles = list(map(str, adata.var_names)), marker_roles(adata)
    recorded = keys.FILES in adata.uns
    in_x = var_channels(adata) if recorded else [Channel(name, name, channels.MARKER) for name in names]
    steering = (
        _named(markers, in_x)
        if markers is not None
        else {n for n, r in zip(names, roles, strict=True) if r == TYPE}
    )
    uses = ["used" if name in steering else "plotted only" for name in names]
    kinds = {TYPE: "raw detector, not unmixed"} if lacks_unmixing(in_x) else _MARKER_KINDS
    rows = [
        (c.name, c.detector, kinds.get(role, c.kind), use, c.evidence)
        for c, role, use in zip(in_x, roles, uses, strict=True)
    ]
    shown = {(c.name, c.detector) for c in in_x}
    aside = [c for c in read_panel(adata) if c.name in adata.obs and (c.name, c.detector) not in shown]
    rows += [(c.name, c.detector, c.kind, "set aside", c.evidence) for c in aside]
    table = pd.DataFrame(rows, columns=["name", "detector", "kind", "use", "evidence"])

    steps = adata.uns.get(keys.PREPROCESSING, {})
    for step, describe in (("transform", _transform_of), ("scale", _range_of)):
        treated = {
            name: describe(steps[step], i) for i, name in enumerate(steps.get(step, {}).get("markers", []))
        }
        treated |= dict.fromkeys(steps.get(step, {}).get("unchanged", []), "none (done already)")
        if treated:
            table[step] = [treated.get(name, "") for name in table["name"]]
    return table[[*table.columns.drop("evidence"), *["evidence"] * recorded]]


def _named(markers: Collection[str], panel: list[Channel]) -> set[str]:
    """Find the channels that these names, as a user types them, or detectors stand for."""
    names = [channel.name for channel in panel]
    inexact = set(markers) - set(names)
    found = {names[position] for marker in inexact for position in matching_markers(marker, names)}
    return {*markers, *found, *(channel.name for channel in panel if channel.detector in inexact)}


def preprocessing_steps(adata: AnnData) -> dict[str, str]:
    """Put each recorded step into words."""
    if keys.SCANPY_STEPS in adata.uns:
        return dict(step.split(": ", 1) for step in adata.uns[keys.SCANPY_STEPS])
    steps = adata.uns.get(keys.PREPROCESSING, {})
    compensation = steps.get("compensate", {})
    n_compensated = len(compensation.get("files", []))
    if n_compensated:
        matrix = (
            "the given spillover matrix" if "matrix" in compensation else "each file's own spillover matrix"
        )
        compensated = f"{matrix}, in {n_compensated} file{'s' * (n_compensated > 1)}"
    elif keys.FILES in adata.uns and adata.uns[keys.FILES]["files"]["compensated"].all():
        compensated = "none (compensated already)"
    else:
        compensated = "none (no spillover to remove)" if compensation else "none"
    method = steps.get("transform", {}).get("method", "")
    cleaned = {"Cleaning": cleaning_summary(adata)} if "clean" in steps else {}
    alignment = steps.get("align") or steps.get("align_genes")
    aligned = {"Batches": f"aligned by {alignment['batch_key']}"} if alignment else {}
    return (
        cleaned
        | aligned
        | {
            "Compensation": compensated,
            "Transform": "none (transformed already)" if method == "none" else method or "none",
            "Scaling": "each marker to [0, 1]" if "scale" in steps else "none",
        }
        | ({"Cell sizes": "adjusted for"} if steps.get("cell_sizes", {}).get("adjust") else {})
    )


def _transform_of(parameters: Mapping[str, Any], i: int) -> str:
    names = ["cofactor"] if parameters["method"] == "arcsinh" else "twma"
    return ", ".join(
        [parameters["method"], *(f"{name} {round(parameters[name][i], 2):.10g}" for name in names)]
    )


def _range_of(parameters: Mapping[str, Any], i: int) -> str:
    return f"from {parameters['low'][i]:.4g} to {parameters['high'][i]:.4g}"
