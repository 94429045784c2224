"""Let the cells that stay stand in for the removed events that look like them, which will get no time."""

import numpy as np
from anndata import AnnData
from scipy.spatial.distance import cdist

from timeflow.cytometry.cleaning.modes import evenly
from timeflow.cytometry.transforms import viewing_cofactor
from timeflow.cytometry.units import is_mass_cytometry
from timeflow.data.slots import dense, stored_matrix
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.value_scale import LARGEST_TRANSFORMED

_SAMPLED = 2_000


def lost_likes(adata: AnnData, passed: Mask) -> Floats:
    """Credit a sample of the removed events to the nearest of a sample of the cells.

    Only sums over many cells mean something. An event that is further from all cells than these are from each
    other, such as a bead, counts for none.
    """
    lost, every = np.zeros(adata.n_obs, np.float32), np.flatnonzero(~passed)
    kept, removed = (rows[evenly(len(rows), _SAMPLED)] for rows in (np.flatnonzero(passed), every))
    if len(kept) < 2:
        return lost
    cells, events = (np.nan_to_num(dense(stored_matrix(adata)[rows])) for rows in (kept, removed))
    if cells.max() > LARGEST_TRANSFORMED:
        cofactor = viewing_cofactor(cells, is_mass_cytometry(adata))
        cells, events = np.arcsinh(cells / cofactor), np.arcsinh(events / cofactor)
    spacing = np.partition(cdist(cells[evenly(len(cells), 200)], cells), 1)[:, 1]
    distances = cdist(events, cells)
    alike = distances.min(axis=1) <= np.quantile(spacing, 0.95)
    np.add.at(lost, kept[distances.argmin(axis=1)[alike]], len(every) / len(removed))
    return lost
