"""Marker dynamics along any pseudotime."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.checksums import Inputs
from timeflow.data.pseudotimes import own_pseudotime
from timeflow.data.records import Result, store
from timeflow.data.signals import Signals
from timeflow.data.slots import column_names
from timeflow.data.values import CountsChoice
from timeflow.numerics.arrays import Floats
from timeflow.progress import logged
from timeflow.stats.genes.measurements import tested_trends
from timeflow.trajectory.lineages import LineageChoice, lineage_tables, read_lineages
from timeflow.trajectory.splines import N_SPLINES
from timeflow.trajectory.trends import Trend, TrendSettings, rank, require_room


def trends(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    pseudotime_key: str | None = None,
    groupby: str | None = None,
    lineages: LineageChoice = None,
    fate_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    counts: CountsChoice = None,
    cross_fit: bool = True,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    smoothness: float | None = None,
    n_splines: int = N_SPLINES,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Fit a smooth curve to each marker along pseudotime, test whether it changes, and rank the markers.

    Each curve is pyGAM's cubic-spline GAM. If `adata` has lineages, each gets curves from the cells on
    its branch, weighted by their fate probabilities. The lineages of a tree share one curve until they part.
    Cells without a finite pseudotime are left out.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    markers
        Markers, genes or numeric ``obs`` columns, such as a module score. By default, all of ``var``.
    pseudotime_key
        The ``obs`` column with the pseudotime, from any tool. By default that of the ordering
        with the same `key_added`, or else ``"timeflow_pseudotime"``.
    groupby
        An ``obs`` column, such as the sample. Each group gets its own curves, on a common grid. These
        show the values as they were measured, before any alignment without anchors.
    lineages
        The lineages to fit: by default all that have enough cells. ``False`` fits all cells together.
    fate_key
        The ``obsm`` entry with fate probabilities or branch masks, cells × lineages. By default,
        the fate probabilities of the tool that wrote the pseudotime, or else TimeFlow's.
    covariates
        ``obs`` columns that the test allows for, such as the batch, which are read as in :func:`compare`.
        Batches that were aligned count unasked. The curves are not adjusted.
    counts
        The layer with raw counts, on which genes are tested. By default ``layers["counts"]``, or else the
        counts behind the log-normalised values, if these give them back. ``False`` tests the values.
    cross_fit
        Allow for the pseudotime having been fitted to these same markers. Turn it off only for a time that
        was not, such as the hour of collection.
    layer
        The layer with the markers' values. By default ``X``, or the values that :func:`project` placed.
        Genes are fitted as log-normalised values, also if they are stored as counts or z-scores, with
        the size factors of the test.
    use_raw
        Take the values from ``raw``. As in scanpy, that is the default for genes if there is one.
        ``True`` also fits the genes that only ``raw`` has.
    gene_symbols
        The ``var`` column in which to look up `markers`.
    smoothness
        pyGAM's ``lam``. By default, it is chosen for each curve by restricted maximum likelihood.
    n_splines
        The number of basis functions, from 4 to 100. More can follow sharper turns.
    key_added
        The prefix of the slots that are written.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    A copy if ``copy=True``, else ``None``. These slots replace those of an earlier call:

    ``varm["timeflow_trends"]``, or ``varm["timeflow_trends_<lineage>_<group>"]`` with the parts that apply
        The curves, markers × 200 times, with the times as column names. This is Palantir's layout.
        Markers that were not fitted, and times that a group does not reach, are NaN.
    The same names with ``_se``
        Their standard errors. The 95% band is the curve ± 1.96 of these.
    ``uns["timeflow_trends"]["ranking"]``
        For each curve: ``change`` (its range, less what the band leaves in doubt), ``explained``
        (its share of the variance), ``peak_time``, ``switch_time`` (its steepest crossing of half
        its height), the ``direction`` of that crossing, and ``smoothness``. Where ``change`` is 0,
        there is no switch time, and the direction is ``"flat"`` unless the test finds a change. From the
        test: ``p_value``, ``p_adjusted`` (the false discovery rate over the whole table) and ``effect``,
        which is the log₂ fold change from the lowest to the highest level for counts, and else the
        difference. ``obs`` columns are not tested.
    ``uns["timeflow_trends"]["obs"]``
        The curves and standard errors of ``obs`` columns and of genes that only ``raw`` has, under the
        same names as in ``varm``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000, n_lineages=1)
    >>> tf.tl.trends(adata, pseudotime_key="true_time")
    >>> adata.varm["timeflow_trends"].shape
    (20, 200)
    >>> adata.uns["timeflow_trends"]["ranking"].set_index("marker").loc["CD34", "direction"]
    'down'
    """
    slots = keys.Keys(key_added)
    with logged("trends"):
        pseudotime_key = pseudotime_key or own_pseudotime(adata, key_added)
        settings = TrendSettings(
            pseudotime_key,
            groupby,
            lineages,
            fate_key,
            layer,
            smoothness,
            n_splines,
            use_raw,
            covariates,
            counts,
            cross_fit,
        )
        branches = read_lineages(adata, pseudotime_key, settings.lineages, fate_key)
        signals = settings.signals(adata, markers, gene_symbols)
        fitted, stable = tested_trends(adata, signals, branches, settings)
        of_markers, of_scores = _tables(adata, signals, fitted, slots)
        content = {
            "ranking": rank(signals, fitted),
            "obs": of_scores,
            "lineages": [trend.lineage for trend in fitted],
            "groups": [trend.group for trend in fitted],
            "supported": np.array([trend.curves.supported.any(axis=0) for trend in fitted]),
        } | ({"stable": stable} if stable else {})
        tables = lineage_tables(adata, pseudotime_key, settings.lineages, fate_key)
        columns = [pseudotime_key, *filter(None, [groupby]), *signals.obs, *column_names(covariates)]
        inputs = Inputs(obs=columns, obsm=tables)
        if signals.source is not None:
            inputs = signals.source.inputs(signals.names[: len(signals.features)], columns, tables)
        # Curves of all cells stay what they are if lineages are found later.
        params = asdict(settings if tables else replace(settings, lineages=False))
        adata = store(
            adata, Result("trends", slots.trends, inputs, {"varm": of_markers}, content, params), copy=copy
        )
    return adata if copy else None


def _tables(
    adata: AnnData, signals: Signals, fitted: list[Trend], slots: keys.Keys
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Lay out the curves and errors of the markers, and those of the ``obs`` columns."""
    n_markers = len(signals.columns)
    require_room(adata.n_vars if n_markers else 0, len(fitted))

    def all_markers(values: Floats) -> Floats:
        table = np.full((adata.n_vars, values.shape[1]), np.nan, dtype=np.float32)
        table[signals.columns] = values[:n_markers]
        return table

    of_markers: dict[str, Any] = {}
    of_scores: dict[str, Any] = {}
    used: Counter[str] = Counter()
    for trend in fitted:
        key = slots.curves(trend.lineage, trend.group)
        error_key = keys.errors(key)
        used.update([key, error_key])
        if max(used[key], used[error_key]) > 1:
            raise ValueError(f"{trend.name!r} and another lineage or group would share {key!r}. Rename one.")
        mean, error, times = trend.curves.mean, trend.curves.error, trend.grid.astype(str)
        if n_markers:
            of_markers[key] = pd.DataFrame(all_markers(mean), adata.var_names, times)
            of_markers[error_key] = all_markers(error)
        if len(signals.names) > n_markers:
            of_scores[key] = pd.DataFrame(mean[n_markers:], signals.names[n_markers:], times)
            of_scores[error_key] = error[n_markers:]
    return of_markers, of_scores
