"""Tables of the steps of preprocessing."""

import pandas as pd
from anndata import AnnData

from timeflow.batches.step import before_and_after
from timeflow.cytometry.cleaning.junk import PASS, REASONS
from timeflow.data.provenance import steps_done


def cleaning(adata: AnnData) -> pd.DataFrame:
    """Get how many events of each file were junk, and why.

    Parameters
    ----------
    adata
        Events on which :func:`timeflow.pp.clean` has run.

    Returns
    -------
    A row for each ``file``, with its number of ``events``, how many of them ``pass``, and how many were
    flagged for each reason. ``unchecked`` lists the reasons for which it has no channel. There are no rows if
    the events were not cleaned.

    Examples
    --------
    >>> import anndata, numpy, pandas
    >>> events = numpy.random.default_rng(0).lognormal([11, 5, 8], 0.2, (1_000, 3))
    >>> events[:100, 1] *= 100
    >>> adata = anndata.AnnData(events, var=pandas.DataFrame(index=["FSC-A", "Live/Dead", "CD3"]))
    >>> tf.pp.clean(adata)
    >>> tf.get.cleaning(adata)["pass"].tolist()
    [900]
    """
    files = steps_done(adata).get("clean", {}).get("files")
    return pd.DataFrame(files, columns=["file", "events", PASS, *REASONS, "unchecked"]).set_index("file")


def batches(adata: AnnData) -> pd.DataFrame:
    """Get how far the alignment moved each batch in each marker.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.pp.align` has run.

    Returns
    -------
    A row for each batch and a column for each marker, with the root mean square of the move as a share of the
    marker's range. It is positive where the batch was brighter than its goal. The table is empty if the cells
    were not aligned, or have lost their measured values.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 500
    >>> adata.X[::2, 0] += 0.1
    >>> tf.pp.align(adata, batch_key="batch")
    >>> tf.get.batches(adata).loc["Monday"].idxmax()
    'CD34'
    """
    cells = before_and_after(adata)
    return pd.DataFrame() if cells is None else cells.shifts()
