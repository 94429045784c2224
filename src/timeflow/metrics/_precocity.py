"""Find the cells that are ahead of or behind the others of their capture."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.stats import median_abs_deviation

from timeflow import keys
from timeflow.course.stored import fitted_captures, read_fit
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.slots import entry

_FEWEST_PEERS = 5


def precocity(
    adata: AnnData, *, n_sd: float = 2.0, min_probability: float = 0.5, key: str = keys.DELOREAN
) -> pd.DataFrame:
    """List the cells that are precocious or lagging for their capture time.

    In each posterior draw, a cell is precocious if it is more than `n_sd` standard deviations later than
    the median of its capture, and lagging if it is that much earlier. The standard deviation is the robust
    one, from the median absolute deviation. Captures of fewer than 5 cells use the capture time and σ_τ.
    If the course has conditions, a cell is compared with those of its own.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    n_sd
        How far from its peers a cell must be.
    min_probability
        List the cells for which either probability is at least this. 0 lists all.
    key
        DeLorean's `key_added`.

    Returns
    -------
    A row for each cell, the most certain first: its ``capture``, its ``pseudotime``, its ``offset`` from
    the median of its capture, ``p_precocious``, ``p_lagging``, and the likelier of the two as ``status``.
    The probabilities are shares of the stored draws, so they are coarse for a million cells.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", inference="variational")
    >>> list(tf.metrics.precocity(course).columns)
    ['capture', 'pseudotime', 'offset', 'p_precocious', 'p_lagging', 'status']
    """
    if not n_sd > 0 or not 0 <= min_probability <= 1:
        raise ValueError("n_sd must be positive, and min_probability from 0 to 1.")
    slots = keys.DeLoreanKeys(key)
    table, captures = fitted_captures(adata, key)
    draws = np.asarray(entry(adata.obsm, slots.draws, "obsm"))
    time = read_numbers(adata, slots.pseudotime)
    offset, late, early = np.empty((3, adata.n_obs))
    column = read_fit(adata, key)["params"].get("condition_key")
    labels = [captures.codes, np.zeros(adata.n_obs) if column is None else read_labels(adata, column).codes]
    for (code, _), cells in pd.Series(captures.codes).groupby(labels).indices.items():
        peers = draws[cells]
        centre, sd = table["time"].iloc[code], table["sigma_tau"].iloc[code]
        if len(cells) >= _FEWEST_PEERS:
            centre, sd = np.median(peers, axis=0), median_abs_deviation(peers, scale="normal")
        offset[cells] = time[cells] - np.mean(centre)
        late[cells] = np.mean(peers > centre + n_sd * sd, axis=1)
        early[cells] = np.mean(peers < centre - n_sd * sd, axis=1)
    ahead = np.where(late == early, offset > 0, late > early)
    columns = {
        "capture": captures,
        "pseudotime": time,
        "offset": offset,
        "p_precocious": late,
        "p_lagging": early,
        "status": pd.Categorical.from_codes(ahead.astype(np.int8), ["lagging", "precocious"]),
    }
    certainty = np.maximum(late, early)
    listed = np.flatnonzero(certainty >= min_probability)
    order = listed[np.lexsort([-np.abs(offset[listed]), -certainty[listed]])]
    return pd.DataFrame(columns, index=adata.obs_names).iloc[order]
