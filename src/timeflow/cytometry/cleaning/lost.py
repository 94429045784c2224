"""What cleaning took from each sample, and from each end of a trajectory."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.cleaning.junk import PASS
from timeflow.cytometry.cleaning.modes import OUTLIER_SDS, evenly
from timeflow.cytometry.transforms import viewing_cofactor
from timeflow.cytometry.units import is_mass_cytometry
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import Steps, steps_done
from timeflow.data.slots import dense, stored_matrix
from timeflow.graph.index import Index
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.matching import listed
from timeflow.panel.value_scale import LARGEST_TRANSFORMED

JUNK_SHARE = "junk_share"
_SAMPLED = 2_000
_END = 0.1  # of a lineage's cells
# An end is thinned if, of every four cells that would stay elsewhere, it keeps fewer than three.
_THINNED = 0.75


def lost_likes(adata: AnnData, passed: Mask) -> Floats:
    """Credit a sample of the removed events, which get no time, to the nearest of a sample of the cells.

    Only sums over many cells mean something. An event that is further from all cells than these are from each
    other, such as a bead, counts for none.
    """
    lost, every = np.zeros(adata.n_obs, np.float32), np.flatnonzero(~passed)
    kept, removed = (rows[evenly(len(rows), _SAMPLED)] for rows in (np.flatnonzero(passed), every))
    if len(kept) < 2 or len(removed) == 0:
        return lost
    cells, events = (np.nan_to_num(dense(stored_matrix(adata)[rows])) for rows in (kept, removed))
    if cells.max() > LARGEST_TRANSFORMED:
        cofactor = viewing_cofactor(cells, is_mass_cytometry(adata))
        cells, events = np.arcsinh(cells / cofactor), np.arcsinh(events / cofactor)
    index = Index(cells)
    nearest = index.search(events, 1)
    alike = nearest.distances <= np.quantile(index.link(1).distances, 0.95)
    np.add.at(lost, kept[nearest.indices[alike]], len(every) / len(removed))
    return lost


def lost_ends(adata: AnnData, time: Floats, lineages: Mapping[str, Floats]) -> list[Doubt]:
    """Name the ends that lost far more of their like than the rest of their lineage did."""
    if keys.LOST not in adata.obs:
        return []
    lost, ends = np.nan_to_num(adata.obs[keys.LOST].to_numpy(float)), []
    for name, weights in (lineages or {"": np.ones(len(time))}).items():
        if len(rows := np.flatnonzero((weights > 0) & np.isfinite(time))) == 0:
            continue
        times, cells, gone = time[rows], weights[rows], weights[rows] * lost[rows]
        early, late = np.quantile(times, [_END, 1 - _END])
        for side, end in (("first", times < early), ("last", times > late)):
            if end.any():
                here, there = (gone[part].sum() / cells[part].sum() for part in (end, ~end))
                error = np.linalg.norm(gone[end]) / cells[end].sum()
                if 1 + there < _THINNED * (1 + here) and here - there > OUTLIER_SDS * error:
                    shares = f"{here / (1 + here):.0%}, against {there / (1 + there):.0%} elsewhere"
                    ends.append(f"the {side} tenth of {repr(name) if name else 'the cells'} ({shares})")
    message = (
        f"Cleaning removed many events that look like {listed(ends)}. If they were cells, too few are left "
        "there, and not typical ones. Look at tf.pl.qc, and set checks= or cuts= in tf.pp.clean."
    )
    return [Doubt("lost end", message)] if ends else []


def junk_shares(adata: AnnData, samples: pd.Categorical) -> Floats:
    """Give the share of each sample's events that cleaning left out, or NaN if that is not known."""
    obs, shares = adata.obs, np.full(adata.n_obs, np.nan)
    if keys.SUMMARY in adata.uns:
        shares = obs.get(JUNK_SHARE, shares)
    elif len(files := file_shares(steps_done(adata))):
        key = next((key for key in (keys.FILE, keys.SAMPLE) if key in obs), None)
        shares = obs[key].map(files) if key and len(files) > 1 else shares
    elif {keys.QC, keys.Keys().novelty} <= set(obs):
        shares = obs[keys.QC] != PASS  # A projection leaves the junk in its place, without a time.
    return pd.Series(np.asarray(shares, float)).groupby(samples, observed=False).mean().to_numpy()


def file_shares(steps: Steps) -> pd.Series:
    """Give the share of the events that was removed from each file, by its name."""
    if not (step := steps.get("clean", {})).get("remove"):
        return pd.Series(dtype=float)
    files = pd.DataFrame(step["files"], columns=["file", "events", PASS]).set_index("file")
    return 1 - files[PASS] / files["events"]
