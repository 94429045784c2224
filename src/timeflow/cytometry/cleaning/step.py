"""The step that flags and removes junk, what it found, and the refusal of cells that need it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.cleaning.acquisitions import acquisitions
from timeflow.cytometry.cleaning.junk import BEAD, DEAD, DEBRIS, PASS, REASONS, find_junk, reason_codes
from timeflow.cytometry.cleaning.views import Biplot, junk_views
from timeflow.cytometry.spillover import Spillover
from timeflow.data.provenance import Steps, steps_done
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Ints
from timeflow.progress import logger

STEP = "clean"
HEAVY_LOSS = 0.5
"""A file that loses this much was badly prepared or badly run, and what is left of it may be biased."""
_EVENTS_INSPECTED, _FEWEST_INSPECTED = 20_000, 1_000
# Beads are all alike, so a few make a cluster of their own. Gated files keep a thin tail of dying cells.
_UNMISTAKABLE = {BEAD: ("beads", 0.001), DEAD: ("dead cells", 0.01)}
_FEWEST_UNMISTAKABLE = 10
# The events that are kept for the plot, of one file and of all.
_MOST_SHOWN, _FEWEST_SHOWN, _SHOWN_IN_ALL = 5_000, 500, 50_000


def read_counts(adata: AnnData) -> pd.DataFrame:
    """Read how many events of each file passed, and how many failed for each reason."""
    if (step := steps_done(adata).get(STEP)) is None or "files" not in step:
        raise KeyError("These cells have no record of cleaning. Run tf.pp.clean first.")
    return pd.DataFrame(step["files"], columns=["file", "events", PASS, *REASONS, "unchecked"]).set_index(
        "file"
    )


def views_to_uns(views: list[tuple[str, Biplot]]) -> dict[str, Any]:
    """Build ``uns["timeflow_qc"]`` from each file's views: a table of them, and their points end to end."""
    if not views:
        return {}
    table = pd.DataFrame([vars(view) | {"file": file, "size": len(view.codes)} for file, view in views])
    return {
        "views": table.drop(columns=["points", "codes"]).rename(index=str),
        "points": np.vstack(table["points"]),
        "codes": np.concatenate(table["codes"]),
    }


def read_views(adata: AnnData, file: str) -> list[Biplot]:
    """Read the views of one file. Of a merged file, those of its largest part."""
    if not (stored := adata.uns.get(keys.QC)):
        return []
    table = stored["views"].assign(stop=stored["views"]["size"].cumsum())
    views = []
    for row in table[table["file"] == file].drop_duplicates("title").itertuples():
        own = slice(row.stop - row.size, row.stop)
        labels = row.title, row.x, row.y, row.x_cofactor, row.y_cofactor
        views.append(Biplot(*labels, stored["points"][own], stored["codes"][own]))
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


@dataclass(frozen=True)
class Clean(Step):
    """Flag the junk in some ``files``, and say whether to ``remove`` it. New files are judged anew."""

    name = STEP
    reasons: Any = None
    """Each event's reason."""
    views: Any = None
    """What goes to ``uns["timeflow_qc"]``."""

    @classmethod
    def fit(cls, draft: Draft, remove: bool) -> Self:
        """Judge each file."""
        adata = draft.adata
        codes, counts, views = np.zeros(adata.n_obs, np.int8), [], []
        for name, rows, events in acquisitions(adata, given_matrix(draft.steps)):
            found = find_junk(events)
            codes[rows] = own = reason_codes(found, len(rows))
            counts.append(_counts(name, own) | {"unchecked": ", ".join(r for r in REASONS if r not in found)})
            shown = np.clip(_SHOWN_IN_ALL * len(rows) // adata.n_obs, _FEWEST_SHOWN, _MOST_SHOWN)
            views += [(name, view) for view in junk_views(events, own, shown)]
            if events.roles.viability and events.viability is None:
                logger.warning(
                    "Dead cells stay in %s, since its viability dye cannot be compensated. "
                    "Read it again, and run tf.pp.compensate with a matrix= before tf.pp.clean.",
                    name,
                )
        reasons = pd.Categorical.from_codes(codes, [PASS, *REASONS], validate=False)
        return cls({"remove": remove, "files": _by_file(counts)}, reasons, views_to_uns(views))

    @override
    def adapted(self, draft: Draft) -> Self:
        return self.fit(draft, bool(self.parameters["remove"]))

    @property
    @override
    def effect(self) -> dict[str, Any]:
        return {}

    @override
    def apply(self, draft: Draft) -> None:
        draft.obs[keys.QC] = self.reasons
        if self.parameters["remove"]:
            draft.kept &= np.asarray(self.reasons == PASS)


def _counts(file: str, codes: Ints) -> dict[str, Any]:
    counts = [np.count_nonzero(codes == code) for code in range(1 + len(REASONS))]
    return {"file": file, "events": len(codes), **dict(zip((PASS, *REASONS), counts, strict=True))}


def _by_file(counts: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Sum up the parts of each file, as plain columns that every format can hold."""
    numbers = ["events", PASS, *REASONS]
    table = pd.DataFrame(counts, columns=["file", *numbers, "unchecked"]).astype(dict.fromkeys(numbers, int))
    table = table.groupby("file", sort=False).agg(dict.fromkeys(numbers, "sum") | {"unchecked": "first"})
    for file, row in table.iterrows():
        logger.info("%s: %s", file, ", ".join(f"{row[r]:,} {r}" for r in (PASS, *REASONS) if row[r]))
    return {str(name): column.to_numpy() for name, column in table.reset_index().items()}
