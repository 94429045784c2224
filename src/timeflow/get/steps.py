"""Tables of the steps of preprocessing."""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d

from timeflow import keys
from timeflow.batches.step import anchors_before_and_after, before_and_after, read_alignment
from timeflow.cytometry.cleaning.junk import PASS, REASONS
from timeflow.cytometry.cleaning.oddities import CUT_COLUMNS
from timeflow.cytometry.cleaning.step import read_views
from timeflow.cytometry.units import Readings, Units, is_mass_cytometry
from timeflow.data.provenance import steps_done
from timeflow.get.columns import without_strays
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.panel.matching import find_markers

_BINS, _SMOOTHING = 120, 2.0
_ROOM = 1.2  # beyond most cells, as a share of their reach: enough for their doublets


def cleaning(adata: AnnData) -> pd.DataFrame:
    """Get how many events of each file were junk, and why.

    Parameters
    ----------
    adata
        Events on which :func:`timeflow.pp.clean` has run.

    Returns
    -------
    A row for each ``file``, with its number of ``events``, how many of them ``pass``, and how many were
    flagged for each reason. ``unchecked`` lists the checks that were not chosen, or for which it has no
    channel. There are no rows if the events were not cleaned.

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


def cuts(adata: AnnData) -> pd.DataFrame:
    """Get where cleaning cut each file, in the instrument's units.

    Parameters
    ----------
    adata
        Events on which :func:`timeflow.pp.clean` has run.

    Returns
    -------
    A row for each ``file`` and ``reason``, with the ``channel`` and the ``cut``. Debris lies below its cut,
    and other junk above. The ``source`` is ``"shared"`` for the cut of the study or of its reference,
    ``"own"`` where a file needed another, and ``"given"`` for the user's. A learned cut for doublets is no
    single number, so it has a row only where it was a file's own.

    Examples
    --------
    >>> import anndata, numpy, pandas
    >>> events = numpy.random.default_rng(0).lognormal([11, 8], 0.2, (1_000, 2))
    >>> adata = anndata.AnnData(events, var=pandas.DataFrame(index=["FSC-A", "CD3"]))
    >>> tf.pp.clean(adata, cuts={"FSC-A": 40_000})
    >>> tf.get.cuts(adata)
        file  reason channel      cut source
    0  adata  debris   FSC-A  40000.0  given
    """
    learned = steps_done(adata).get("clean", {}).get("learned", {})
    return pd.DataFrame(learned.get("files"), columns=CUT_COLUMNS)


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


def was_removed(adata: AnnData) -> bool:
    """Tell whether cleaning removed the junk, or only flagged it."""
    if "clean" not in (steps := steps_done(adata)):
        raise KeyError("These cells have no record of cleaning. Run tf.pp.clean first.")
    return bool(steps["clean"]["remove"])


def batch_histograms(
    adata: AnnData, markers: str | Iterable[str] | None, n_top: int
) -> tuple[str, dict[str, pd.DataFrame]]:
    """Name the column of batches, and give each marker's shares of cells, as bins × (cells, stage, batch).

    The cells are ``"samples"`` or ``"anchors"``. By default the markers are the `n_top` that moved most.
    Without an alignment there are none.
    """
    cells, aligned = before_and_after(adata), read_alignment(adata)
    if cells is None or aligned is None:
        return "", {}
    if markers is None:
        markers = (cells.shifts() ** 2).mean().nlargest(n_top).index
    sets, tables = {"samples": cells, "anchors": anchors_before_and_after(adata)}, {}
    for marker in (cells.markers[column] for column in find_markers(markers, cells.markers)):
        samples = {
            (kind, stage, batch): values[:, own.markers.index(marker)]
            for kind, own in sets.items()
            if own is not None
            for stage in ("before", "after")
            for batch, values in getattr(own, stage).items()
        }
        low, high = np.quantile(np.concatenate(list(samples.values())), [0.0005, 0.9995])
        margin = 0.05 * (high - low or 1)
        edges = np.linspace(low - margin, high + margin, _BINS + 1)
        shares = {name: np.histogram(own, edges)[0] / len(own) for name, own in samples.items()}
        table = pd.DataFrame(shares, (edges[1:] + edges[:-1]) / 2)
        tables[marker] = table.apply(gaussian_filter1d, sigma=_SMOOTHING)
    return aligned.batch_key, tables


def unaligned_units(adata: AnnData) -> Units:
    """Describe the markers as they were when they were aligned."""
    steps = dict(takewhile(lambda step: step[0] != "align", steps_done(adata).items()))
    return Units.of_steps(steps, {name: [name] for name in adata.var_names})


def junk_views(adata: AnnData, file: str) -> dict[str, tuple[Readings, Readings, Ints]]:
    """Give some of a file's events in the two channels of each check, and their reasons' codes, or −1."""
    return {
        view.title: (
            _viewed(view.x, view.points[:, 0], view.x_cofactor, view.codes == 0),
            _viewed(view.y, view.points[:, 1], view.y_cofactor, view.codes == 0),
            view.codes.astype(int) - 1,
        )
        for view in read_views(adata, file)
    }


def _viewed(name: str, values: Floats, cofactor: float, passed: Mask) -> Readings:
    def arcsinh(values: Floats) -> Floats:
        return np.arcsinh(values / cofactor)

    if not np.isfinite(values).any():
        return Readings(name, values)
    if cofactor:
        return without_strays(Readings(name, arcsinh(values), (arcsinh,), is_intensity=True))
    # The cells must fill a linear axis, so far larger events pile up at its edge, as on an instrument.
    cells = values[passed & np.isfinite(values)]
    if len(cells):
        low, high = np.quantile(cells, [0.05, 0.95])
        values = values.clip(None, high + _ROOM * (max(high, 0) - min(low, 0)))
    return without_strays(Readings(name, values))


def kept_views(adata: AnnData) -> list[tuple[list[Readings], Floats, Mask]]:
    """For each cut of ``keep=``, give some events on its channels, its marks, and which events stayed."""
    views, mass = [], is_mass_cytometry(adata)
    for _, cut in sorted(adata.uns.get(keys.KEPT, {}).get("cuts", {}).items()):
        described = zip(cut["channels"], cut["events"].T, cut["is_intensity"], strict=True)
        channels = [Readings(name, own, is_intensity=flag).viewed(mass) for name, own, flag in described]
        marks = np.column_stack([own.stored(at) for own, at in zip(channels, cut["marks"].T, strict=True)])
        views.append((list(map(without_strays, channels)), marks, cut["kept"]))
    return views
