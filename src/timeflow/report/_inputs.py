"""Say what was read, and what was done to it."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import read_panel
from timeflow.cytometry import channels
from timeflow.report._page import Section

_MOST_FILES_UNFOLDED = 12


def input_sections(adata: AnnData, markers: Collection[str] | None = None) -> list[Section]:
    """Describe the files, the channels and the preprocessing. `markers` are those used, if not all."""
    section = Section("Input and preprocessing").facts(preprocessing_steps(adata))
    if keys.FILES in adata.uns:
        files = file_table(adata)
        section.table(files, "Files", folded=len(files) > _MOST_FILES_UNFOLDED)
    return [section.table(channel_table(adata, markers), "Channels", folded=True)]


def file_table(adata: AnnData) -> pd.DataFrame:
    """List each file that :func:`timeflow.read` recorded, with its scale and the evidence for that."""
    files = adata.uns[keys.FILES]["files"]
    panel = read_panel(adata)
    # A table's instrument is a guess, which takes for granted that it is a cytometer.
    of_cytometer = channels.names_mass_cytometry([c.name for c in panel]) or any(
        c.kind in (channels.SCATTER, channels.PULSE) or c.detector != c.name for c in panel
    )
    known = files["format"].astype(str).str.startswith("FCS") | of_cytometer
    files = files.assign(instrument=files["instrument"].astype(str).where(known, "unknown"))
    return files[["name", "events", "format", "instrument", "scale", "evidence"]].rename(
        columns={"name": "file"}
    )


def channel_table(adata: AnnData, markers: Collection[str] | None = None) -> pd.DataFrame:
    """List each channel with its kind, its use and the parameters of its preprocessing."""
    names = list(adata.var_names)
    detectors = list(adata.var.get(keys.CHANNEL, names))
    table = pd.DataFrame({"name": names, "detector": detectors, "kind": "marker"})
    table["use"] = ["used" if markers is None or name in markers else "plotted only" for name in names]
    if keys.FILES in adata.uns:
        recorded = adata.uns[keys.FILES]["channels"][["name", "detector", "kind"]].astype(str)
        kinds = dict(zip(recorded["detector"], recorded["kind"], strict=True))
        table["kind"] = [kinds.get(detector, "marker") for detector in detectors]
        aside = recorded[~recorded["detector"].isin(detectors)].assign(use="set aside")
        table = pd.concat([table, aside]) if len(aside) else table

    steps = adata.uns.get(keys.PREPROCESSING, {})
    for step, describe in (("transform", _transform_of), ("scale", _range_of)):
        treated = {
            name: describe(steps[step], i) for i, name in enumerate(steps.get(step, {}).get("markers", []))
        }
        if treated:
            table[step] = [treated.get(name, "") for name in table["name"]]
    return table.reset_index(drop=True)


def preprocessing_steps(adata: AnnData) -> dict[str, str]:
    """Put each recorded step into words."""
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
    return {
        "Compensation": compensated,
        "Transform": "none (transformed already)" if method == "none" else method or "none",
        "Scaling": "each marker to [0, 1]" if "scale" in steps else "none",
    } | ({"Cell sizes": "adjusted for"} if steps.get("cell_sizes", {}).get("adjust") else {})


def _transform_of(parameters: Mapping[str, Any], i: int) -> str:
    names = ["cofactor"] if parameters["method"] == "arcsinh" else "twma"
    return ", ".join(
        [parameters["method"], *(f"{name} {round(parameters[name][i], 2):.10g}" for name in names)]
    )


def _range_of(parameters: Mapping[str, Any], i: int) -> str:
    return f"from {parameters['low'][i]:.4g} to {parameters['high'][i]:.4g}"
