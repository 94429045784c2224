"""Gather what the tests of genes and markers are run on, and test their trends."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.signals import Signals
from timeflow.data.slots import column_names, entry
from timeflow.data.values import CountsChoice, Values, read_counts
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.counts import totals
from timeflow.stats.genes.score_tests import Measurements, false_discovery_rates
from timeflow.stats.genes.trends import trend_test, with_stable_sizes
from timeflow.trajectory.trends import TEST_COLUMNS, Trend, TrendSettings

MAX_COVARIATE_COLUMNS = 200


def read_measurements(
    adata: AnnData,
    source: Values,
    wanted: Ints,
    *,
    counts: CountsChoice,
    covariates: str | Sequence[str] | None,
    cross_fit: bool,
) -> tuple[Measurements, Ints]:
    """Read all features, since each is tested with the others' help. Tell where the `wanted` ones are."""
    design, names = _read_covariates(adata, column_names(covariates)), source.var.index[wanted]
    if counted := read_counts(adata, source, counts, names):
        if not counted.var.index.equals(source.var.index):
            wanted = counted.find(names)
        matrix = counted.matrix.tocsr() if sparse.issparse(counted.matrix) else counted.matrix
        return Measurements(matrix, design, totals(matrix), cross_fit), wanted
    values = source.values()
    if source.is_wide:
        # On a log scale, a gene's mean depends on how many genes the cell shows (Finak et al. 2015).
        design = np.c_[design, np.log(totals(values != 0))]
    known = np.flatnonzero(np.isfinite(np.ones(adata.n_obs, np.float32) @ values))
    if len(missing := np.setdiff1d(wanted, known)):
        raise ValueError(
            f"There are NaN or infinite values in {list(source.var.index[missing[:10]])}. "
            "Drop those cells or markers, or fill the values in."
        )
    if len(known) < values.shape[1]:
        values, wanted = values[:, known], np.searchsorted(known, wanted)
    return Measurements(values, design, None, cross_fit), wanted


def _read_covariates(adata: AnnData, names: Sequence[str]) -> Floats:
    """Give a column for each number, and one for each label."""
    columns = [np.empty((adata.n_obs, 0))]
    for name in names:
        column = entry(adata.obs, name, "obs")
        is_number = pd.api.types.is_numeric_dtype(column)
        if not (np.isfinite(column.astype(float)) if is_number else column.notna()).all():
            raise ValueError(
                f"The covariate obs[{name!r}] has missing values. Fill them in, or drop those cells."
            )
        if not is_number and column.nunique() > MAX_COVARIATE_COLUMNS:
            raise ValueError(
                f"The covariate obs[{name!r}] has {column.nunique():,} labels, and the limit is "
                f"{MAX_COVARIATE_COLUMNS}. Name a column of batches."
            )
        columns.append((column.to_frame() if is_number else pd.get_dummies(column)).to_numpy(np.float32))
    return np.hstack(columns)


def with_tests(adata: AnnData, signals: Signals, trends: list[Trend], settings: TrendSettings) -> list[Trend]:
    """Test whether each marker changes in each trend. ``obs`` columns are not tested."""
    p, effect = np.full((2, len(trends), len(signals.names)), np.nan)
    if signals.source is not None:
        time = read_pseudotime(adata, settings.pseudotime_key)
        data, wanted = read_measurements(
            adata,
            signals.source,
            signals.features,
            counts=settings.counts,
            covariates=settings.covariates,
            cross_fit=settings.cross_fit,
        )
        data = with_stable_sizes(data, [trend.rows for trend in trends], time)
        for index, trend in enumerate(trends):
            p[index, : len(wanted)], effect[index, : len(wanted)] = np.take(
                trend_test(data, trend.rows, time), wanted, axis=1
            )
    return [
        replace(trend, tests=dict(zip(TEST_COLUMNS, columns, strict=True)))
        for trend, *columns in zip(trends, effect, p, false_discovery_rates(p), strict=True)
    ]
