"""Flag and remove the events that are not single, live cells."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.acquisitions import acquisitions
from timeflow.access.cleaning import STEP, given_matrix, views_to_uns
from timeflow.access.steps import steps_done
from timeflow.core.arrays import Ints
from timeflow.cytometry.junk import PASS, REASONS, find_junk, reason_codes
from timeflow.cytometry.junk_views import junk_views
from timeflow.pp._steps import Draft, Step, skip
from timeflow.progress import logged, logger

# The events that are kept for the plot, of one file and of all.
_MOST_SHOWN, _FEWEST_SHOWN, _SHOWN_IN_ALL = 5_000, 500, 50_000


def clean(adata: AnnData, *, remove: bool = True, copy: bool = False) -> AnnData | None:
    """Remove unstable flow, beads, margin events, dead cells, debris and doublets.

    Each file is judged by itself, from the channels that it has: time, scatter, DNA, event length, a
    viability dye and the beads' metals. Only what is clearly junk goes, so a clean file stays whole, and so
    do data without such channels. Viability is judged on compensated values, with the file's own matrix.
    To use another, run :func:`compensate` first.

    Parameters
    ----------
    adata
        Events from :func:`timeflow.read`, best before gating and :func:`scale`.
    remove
        Whether to drop the junk, or only to flag it. A later call can still drop what was flagged.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_qc"]``
        ``"pass"``, or the first of these reasons that holds: ``"unstable flow"``, ``"bead"``, ``"margin"``,
        ``"dead"``, ``"debris"`` and ``"doublet"``.
    ``uns["timeflow_pp"]["clean"]["files"]``
        Columns with each file's number of events for each reason, and the checks that could not be made.
    ``uns["timeflow_qc"]``
        A sample of each file's events, junk included, for :func:`timeflow.pl.qc`.

    Examples
    --------
    >>> import anndata, numpy, pandas
    >>> events = numpy.random.default_rng(0).lognormal([11, 5, 8], 0.2, (1_000, 3))
    >>> events[:100, 1] *= 100
    >>> adata = anndata.AnnData(events, var=pandas.DataFrame(index=["FSC-A", "Live/Dead", "CD3"]))
    >>> tf.pp.clean(adata)
    >>> adata.n_obs
    900
    """
    done = steps_done(adata).get(STEP) if keys.QC in adata.obs else None
    if done and (done["remove"] or not remove):
        return skip(adata, "The events are cleaned already.", copy)
    with logged("clean"):
        draft = Draft(adata)
        if done:
            step = Clean(done | {"remove": True}, adata.obs[keys.QC].array, adata.uns.get(keys.QC, {}))
        else:
            step = Clean.fit(draft, remove)
        if not draft.apply(step).kept.any():
            raise ValueError("Every event is junk. To see why, pass remove=False and look at tf.pl.qc.")
        copied = draft.commit(copy)
        (adata if copied is None else copied).uns[keys.QC] = step.views
    return copied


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

    def adapted(self, draft: Draft) -> Self:
        return self.fit(draft, bool(self.parameters["remove"]))

    @property
    def effect(self) -> dict[str, Any]:
        return {}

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
