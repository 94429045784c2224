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
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import steps_done
from timeflow.data.steps import Draft, Step
from timeflow.panel.matching import listed
from timeflow.progress import logger

STEP = "clean"
HEAVY_LOSS = 0.5
"""A file that loses this much was badly prepared or badly run, and what is left of it may be biased."""
_NUMBERS = ["events", PASS, *REASONS]
_EVENTS_INSPECTED, _FEWEST_INSPECTED = 20_000, 1_000
# Beads are all alike, so a few make a cluster of their own. Gated files keep a thin tail of dying cells.
_UNMISTAKABLE = {BEAD: ("beads", 0.001), DEAD: ("dead cells", 0.01)}
_FEWEST_UNMISTAKABLE = 10
# The events that are kept for the plot, of one file and of all.
_MOST_SHOWN, _FEWEST_SHOWN, _SHOWN_IN_ALL = 5_000, 500, 50_000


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
    for name, rows, events in acquisitions(adata, most_events=most):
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
        # A panel table that was replayed may have changed the kinds of the channels.
        adata = draft.current() if keys.FILES in draft.uns else draft.adata
        codes, counts, views = np.zeros(adata.n_obs, np.int8), [], []
        for name, rows, events in acquisitions(adata, draft.steps):
            found = find_junk(events)
            codes[rows] = own = reason_codes(found, len(rows))
            unchecked = ", ".join(reason for reason in REASONS if reason not in found)
            counts.append(
                (
                    name,
                    len(own),
                    *(np.count_nonzero(own == code) for code in range(len(_NUMBERS) - 1)),
                    unchecked,
                )
            )
            shown = np.clip(_SHOWN_IN_ALL * len(rows) // adata.n_obs, _FEWEST_SHOWN, _MOST_SHOWN)
            views += [(name, view) for view in junk_views(events, own, shown)]
            if events.roles.viability and events.viability is None:
                message = (
                    f"Dead cells stay in {name}, since its viability dye cannot be compensated. "
                    "Read it again, and run tf.pp.compensate with a matrix= before tf.pp.clean."
                )
                draft.doubts.append(Doubt("dead cells stay", message))
        files = _by_file(counts)
        draft.doubts += _doubts(files)
        reasons = pd.Categorical.from_codes(codes, [PASS, *REASONS], validate=False)
        columns = {str(name): column.to_numpy() for name, column in files.reset_index().items()}
        return cls({"remove": remove, "files": columns}, reasons, views_to_uns(views))

    @override
    def adapted(self, draft: Draft) -> Self:
        return self.fit(draft, bool(self.parameters["remove"]))

    @override
    def apply(self, draft: Draft) -> None:
        draft.obs[keys.QC], draft.uns[keys.QC] = self.reasons, self.views
        if self.parameters["remove"]:
            draft.kept &= np.asarray(self.reasons == PASS)


def _by_file(counts: list[tuple[Any, ...]]) -> pd.DataFrame:
    """Sum up the parts of each file."""
    table = pd.DataFrame(counts, columns=["file", *_NUMBERS, "unchecked"]).astype(
        dict.fromkeys(_NUMBERS, int)
    )
    table = table.groupby("file", sort=False).agg(dict.fromkeys(_NUMBERS, "sum") | {"unchecked": "first"})
    for file, row in table.iterrows():
        logger.info("%s: %s", file, ", ".join(f"{row[r]:,} {r}" for r in (PASS, *REASONS) if row[r]))
    return table


def _doubts(files: pd.DataFrame) -> list[Doubt]:
    """Name the files that lost most of their events, and those that missed a check which others had."""
    doubts, lost = [], (1 - files[PASS] / files["events"]).sort_values(ascending=False)
    if heavy := [f"{file} ({share:.0%})" for file, share in lost[lost > HEAVY_LOSS].items()]:
        message = f"Most events were junk in {listed(heavy)}. The cells that remain may not be typical."
        doubts.append(Doubt("heavy loss", message))
    for reason in REASONS:
        unchecked = [str(file) for file, own in files["unchecked"].items() if reason in own]
        if 0 < len(unchecked) < len(files):
            message = (
                f"The check for {reason!r} was made in the other files, but not in {listed(unchecked)}, "
                "for lack of a channel or of events. Look for such junk there, and gate it out."
            )
            doubts.append(Doubt("unchecked", message))
    return doubts
