"""What cleaning removed and why, and each batch's markers before and after they were aligned."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from timeflow import get, keys
from timeflow.get.columns import Plane, Readings
from timeflow.get.descriptions import described
from timeflow.get.steps import (
    PASS,
    REASONS,
    batch_histograms,
    junk_views,
    kept_views,
    unaligned_units,
    was_removed,
)
from timeflow.numerics.arrays import Ints
from timeflow.pl import _scatter
from timeflow.pl._figure import (
    INK,
    PALETTE,
    SMALL_TEXT_SIZE,
    UNLABELLED,
    AxesLike,
    Drawn,
    finish,
    label,
    legend,
    literal,
    palette,
    panels,
)
from timeflow.pl._scatter import Coloring, draw_cells, draw_plane, graduate

_COLORS = dict(zip(REASONS, (PALETTE[i] for i in (4, 3, 1, 5, 2, 0)), strict=True))
_MOST_NAMED, _LONGEST_NAME = 16, 18
_COLUMNS, _N_MARKERS = 3, 4
_LEAST_RANGE = np.arcsinh(10)


@described
def batches(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the histograms of each batch, before :func:`~timeflow.pp.align` above and after it below.

    Aligned batches have their peaks in the same places. The heights of the peaks may still differ, since
    they follow each batch's mix of populations. Heights are on a square-root scale, so that small peaks show.
    Anchors hang below the line, also if they were set aside. After the alignment they should coincide.

    Parameters
    ----------
    adata
        Cells that were aligned.
    markers
        The markers to show. By default the four that moved most.
    {save}
    ax
        Two axes for each marker: first all those for before, then those for after.
    {show}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 500
    >>> adata.X[::2, 0] += 0.1
    >>> tf.pp.align(adata, batch_key="batch")
    >>> tf.pl.batches(adata, show=False)[0].get_title()
    'CD34'
    """
    batch_key, histograms = batch_histograms(adata, markers, _N_MARKERS)
    if not histograms:
        raise ValueError(
            f"There are no aligned batches to draw. Run tf.pp.align, and keep layers[{keys.UNALIGNED!r}]."
        )
    axes = panels(2 * len(histograms), ax, ncols=len(histograms), size=(2.2, 1.5))
    if entries := _draw_batches(adata, batch_key, histograms, axes):
        legend(axes, ax, entries, batch_key)
    return finish(axes, ax, show, save, "batches")


def _draw_batches(
    adata: AnnData, batch_key: str, histograms: dict[str, pd.DataFrame], axes: Sequence[Axes]
) -> dict[str, str]:
    """Draw on two panels for each marker. Give the legend's entries, unless they are too many."""
    for i, (marker, shares) in enumerate(histograms.items()):
        heights, colors = np.sqrt(shares), palette(adata, batch_key, shares.columns.unique(2))
        top, signs = 1.05 * heights.max(axis=None), {"samples": 1, "anchors": -1}
        for panel, stage in zip(axes[i :: len(histograms)], ("before", "after"), strict=True):
            for (kind, batch), own in heights.xs(stage, axis=1, level=1).items():
                panel.plot(signs[kind] * own, color=colors[batch], linewidth=1)
            panel.set(xlim=shares.index[[0, -1]], ylim=(-top * ("anchors" in shares), top), yticks=[])
            if "anchors" in shares and not i:
                panel.set_yticks([sign * top / 2 for sign in signs.values()], list(signs))
            graduate(panel.xaxis, unaligned_units(adata).readings(marker))
            label(panel, y=None if i else f"cells, {stage}")
        label(axes[i], title=marker)
    return colors if len(colors) <= len(PALETTE) else {}


@described
def qc(
    adata: AnnData,
    file: str | None = None,
    *,
    batches: bool = True,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot what :func:`~timeflow.pp.clean` removed and why, and batches before and after their alignment.

    The first panel has each file's share of junk. The next show a sample of one file's events, in the
    channels that each check read. Grey events passed, and dashed lines are the cuts of
    :func:`timeflow.get.cuts`.

    Parameters
    ----------
    adata
        Events that were cleaned, aligned, or both.
    file
        The file whose events are shown. By default the one that lost the greatest share.
    batches
        Whether to add the three markers that :func:`~timeflow.pp.align` moved most, as in :func:`batches`.
    {output}

    Examples
    --------
    >>> import anndata, numpy, pandas
    >>> events = numpy.random.default_rng(0).lognormal([11, 5, 8], 0.2, (1_000, 3))
    >>> events[:100, 1] *= 100
    >>> adata = anndata.AnnData(events, var=pandas.DataFrame(index=["FSC-A", "Live/Dead", "CD3"]))
    >>> tf.pp.clean(adata)
    >>> [panel.get_title() for panel in tf.pl.qc(adata, show=False)]
    ['10.0% of all events', 'Viability in adata']
    """
    batch_key, histograms = batch_histograms(adata, None, _COLUMNS) if batches else ("", {})
    counts = get.cleaning(adata)
    removed = (len(counts) or not histograms) and was_removed(adata)
    if counts.empty and not histograms:
        raise ValueError("These data have no channel that shows junk, so there is nothing to draw.")
    file = "" if counts.empty else _chosen_file(counts, file)
    views = junk_views(adata, file)
    cleaning, before, after = _rows(
        [0 if counts.empty else 1 + len(views), len(histograms), len(histograms)], ax
    )
    if cleaning:
        names = _short_names(list(counts.index))
        _draw_shares(cleaning[0], counts.rename(index=names))
        cuts = get.cuts(adata).drop_duplicates(["file", "reason"])
        for panel, (check, view) in zip(cleaning[1:], views.items(), strict=True):
            _draw_view(panel, f"{check} in {names[file]}", *view, cuts[cuts["file"] == file])
        if found := {reason: color for reason, color in _COLORS.items() if counts[reason].any()}:
            # With two legends, each stands beside its own panels.
            legend(
                cleaning[:_COLUMNS],
                cleaning if histograms else ax,
                found,
                "removed as" if removed else "flagged as",
            )
    if histograms and (entries := _draw_batches(adata, batch_key, histograms, before + after)):
        legend(before, before if cleaning else ax, entries, "batch")
    return finish(cleaning + before + after, ax, show, save, "qc")


def _rows(sizes: list[int], ax: AxesLike | None) -> list[list[Axes]]:
    """Make groups of panels. In a figure of our own, each group starts a row."""
    ncols = min(_COLUMNS, max(sizes))
    places = sizes if ax is not None else [-(-size // ncols) * ncols for size in sizes]
    axes = panels(sum(places), ax, ncols=ncols, size=(2.9, 2.4))
    groups = [
        axes[stop - n :][:size] for stop, n, size in zip(accumulate(places), places, sizes, strict=True)
    ]
    for spare in set(axes).difference(*groups):
        spare.remove()
    return groups


def _chosen_file(counts: pd.DataFrame, file: str | None) -> str:
    if file is None:
        return str((counts[PASS] / counts["events"]).idxmin())
    if file not in counts.index:
        raise KeyError(f"No file {file!r} was cleaned. Choose from {list(counts.index[:20])}.")
    return file


def _short_names(files: list[str]) -> dict[str, str]:
    """Shorten long names: first by the start that they all share, then in the middle."""
    long = len(files) > 1 and max(map(len, files)) > _LONGEST_NAME
    shared = len(commonprefix([file[:-1] for file in files])) if long else 0  # noqa: RUF071
    half = _LONGEST_NAME // 2
    names = {file: "…" * bool(shared) + file[shared:] for file in files}
    return {
        file: n if len(n) <= _LONGEST_NAME else f"{n[:half]}…{n[1 - half :]}" for file, n in names.items()
    }


def _draw_shares(panel: Axes, counts: pd.DataFrame) -> None:
    shares = counts[list(REASONS)].div(counts["events"], axis=0)
    rows, starts = np.arange(len(counts)), shares.cumsum(axis=1) - shares
    for reason, color in _COLORS.items():
        panel.barh(rows, shares[reason], 0.7, starts[reason], color=color, linewidth=0)
    named = len(counts) <= _MOST_NAMED
    names = [literal(name) for name in counts.index] if named else []
    panel.set_yticks(rows[: len(names)], names, fontsize=SMALL_TEXT_SIZE)
    margin = 0.5 + max(0, 4 - len(counts)) / 2
    # A trace of junk should look like a trace.
    panel.set(xlim=(0, max(0.1, 1.05 * shares.sum(axis=1).max())), ylim=(len(counts) - 1 + margin, -margin))
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.locator_params("x", nbins=5, steps=[1, 2, 5])
    total = 1 - counts[PASS].sum() / counts["events"].sum()
    label(panel, x="junk", y=None if named else "files", title=f"{total:.1%} of all events")


def _draw_view(panel: Axes, title: str, x: Readings, y: Readings, codes: Ints, cuts: pd.DataFrame) -> None:
    draw_cells(panel, x.values, y.values, Coloring(codes, list(_COLORS.values()), list(_COLORS)))
    # A channel without a signal should look empty.
    panel.update_datalim([(_LEAST_RANGE, _LEAST_RANGE)], x.is_intensity, y.is_intensity)
    panel.autoscale_view()
    # A cut far beyond all events must not widen the axes.
    panel.set_autoscale_on(False)
    for axis, draw in ((x, panel.axvline), (y, panel.axhline)):
        for cut in cuts[(cuts["channel"] == axis.name) & np.isfinite(cuts["cut"])].itertuples():
            draw(axis.stored([cut.cut])[0], color=_COLORS[cut.reason], linewidth=1, linestyle="--")
    graduate(panel.xaxis, x)
    graduate(panel.yaxis, y)
    label(panel, x=x.name, y=y.name, title=title)


@described
def kept(
    adata: AnnData, *, save: bool | str | None = None, ax: AxesLike | None = None, show: bool | None = None
) -> Drawn:
    """Plot where the thresholds and polygons of ``keep=`` cut, on some of the events that there were before.

    Grey events were left out, by this cut or by another.

    Parameters
    ----------
    adata
        Cells that :func:`timeflow.pp.gate` has kept.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> tf.pp.gate(adata, keep="CD71 high")
    >>> tf.pl.kept(adata, show=False).get_xlabel()
    'CD71'
    """
    if not (cuts := kept_views(adata)):
        raise ValueError("No threshold or polygon chose these cells. Give one to tf.pp.gate, as keep=.")
    axes = panels(len(cuts), ax, ncols=_COLUMNS)
    line: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 0.9}
    for panel, (channels, marks, stayed) in zip(axes, cuts, strict=True):
        x = channels[0]
        if len(channels) > 1:
            draw_plane(panel, Plane.of_channels(channels), Coloring(stayed - 1, PALETTE[:1]))
            panel.plot(*np.r_[marks, marks[:1]].T, **line)
            continue
        middles, shares = _scatter.histograms(x.values, 1 - stayed, 2)
        panel.stackplot(
            middles, shares * [[stayed.sum()], [(~stayed).sum()]], colors=[PALETTE[0], UNLABELLED]
        )
        panel.vlines(marks[:, 0], 0, 1, transform=panel.get_xaxis_transform(), **line)
        panel.set(yticks=[])
        label(panel, x=x.name, y="events")
        graduate(panel.xaxis, x)
    return finish(axes, ax, show, save, "kept")
