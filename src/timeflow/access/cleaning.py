"""What cleaning found, and the refusal of cells that need it."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.acquisitions import acquisitions
from timeflow.access.steps import Steps, steps_done
from timeflow.cytometry.junk import BEAD, DEAD, DEBRIS, PASS, REASONS, find_junk
from timeflow.cytometry.junk_views import View
from timeflow.cytometry.spillover import Spillover

STEP = "clean"
HEAVY_LOSS = 0.5
"""A file that loses this much was badly prepared or badly run, and what is left of it may be biased."""

_EVENTS_INSPECTED, _FEWEST_INSPECTED = 20_000, 1_000
# Beads are all alike, so a few make a cluster of their own. Gated files keep a thin tail of dying cells.
_UNMISTAKABLE = {BEAD: ("beads", 0.001), DEAD: ("dead cells", 0.01)}
_FEWEST_UNMISTAKABLE = 10


def read_counts(adata: AnnData) -> pd.DataFrame:
    """Read how many events of each file passed, and how many failed for each reason."""
    if (step := steps_done(adata).get(STEP)) is None or "files" not in step:
        raise KeyError("These cells have no record of cleaning. Run tf.pp.clean first.")
    return pd.DataFrame(step["files"], columns=["file", "events", PASS, *REASONS, "unchecked"]).set_index(
        "file"
    )


def views_to_uns(views: list[tuple[str, View]]) -> dict[str, Any]:
    """Build ``uns["timeflow_qc"]`` from each file's views: a table of them, and their points end to end."""
    if not views:
        return {}
    table = pd.DataFrame([vars(view) | {"file": file, "size": len(view.codes)} for file, view in views])
    return {
        "views": table.drop(columns=["points", "codes"]).rename(index=str),
        "points": np.vstack(table["points"]),
        "codes": np.concatenate(table["codes"]),
    }


def read_views(adata: AnnData, file: str) -> list[View]:
    """Read the views of one file. Of a merged file, those of its largest part."""
    if not (stored := adata.uns.get(keys.QC)):
        return []
    table = stored["views"].assign(stop=stored["views"]["size"].cumsum())
    views = []
    for row in table[table["file"] == file].drop_duplicates("title").itertuples():
        own = slice(row.stop - row.size, row.stop)
        labels = row.title, row.x, row.y, row.x_cofactor, row.y_cofactor
        views.append(View(*labels, stored["points"][own], stored["codes"][own]))
    return views


def require_clean(adata: AnnData) -> None:
    """Refuse cells whose own channels show beads or dead cells, unless they have been through cleaning."""
    # Joining AnnDatas keeps the flags, and loses the records.
    if STEP in steps_done(adata) or (keys.QC in adata.obs and keys.FILES not in adata.uns):
        return
    n_files = adata.obs[keys.FILE].nunique() if keys.FILE in adata.obs else 1
    most = max(_FEWEST_INSPECTED, _EVENTS_INSPECTED // max(n_files, 1))
    for name, rows, events in acquisitions(adata, given_matrix(steps_done(adata)), most_events=most):
        found = find_junk(events, (BEAD, DEBRIS, DEAD))
        seen = [
            f"{found[reason].mean():.1%} {words}"
            for reason, (words, least) in _UNMISTAKABLE.items()
            if reason in found and found[reason].sum() >= max(_FEWEST_UNMISTAKABLE, least * len(rows))
        ]
        if seen:
            raise ValueError(
                f"The events of {name} are {' and '.join(seen)}, which would be ordered as live cells. "
                "Run tf.pp.clean right after tf.read, or tf.pp.clean(adata, remove=False) to keep them."
            )


def given_matrix(steps: Steps) -> Spillover | None:
    """Get the spillover matrix that the user gave for all files, if any."""
    step = steps.get("compensate", {})
    return Spillover.of(list(step["detectors"]), step["matrix"]) if "matrix" in step else None
