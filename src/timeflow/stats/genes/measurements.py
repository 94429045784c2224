"""Gather what the tests of genes and markers are run on, and test their trends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from timeflow.data.design import Design
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.signals import Signals
from timeflow.data.slots import column_names
from timeflow.data.values import CountsChoice, Values, aligned_batches
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.counts import totals
from timeflow.stats.genes.score_tests import Measurements, false_discovery_rates
from timeflow.stats.genes.trends import drifts, stable_genes, trend_test
from timeflow.trajectory.curves import has_curve
from timeflow.trajectory.lineages import Lineage, Tree
from timeflow.trajectory.trends import TEST_COLUMNS, Trend, TrendSettings, fit_trends

MAX_COVARIATE_COLUMNS = 200


@dataclass(frozen=True)
class Tested:
    """All features, since each is tested with the others' help, and where the `wanted` ones are."""

    data: Measurements
    wanted: Ints
    stable: list[str]  # the genes that gave the size factors


def read_measurements(
    source: Values,
    wanted: Ints,
    time: Floats,
    lineages: list[Lineage],
    *,
    counts: CountsChoice,
    covariates: str | Sequence[str] | None,
    cross_fit: bool,
) -> Tested:
    """Read the counts behind the values if there are any, and else the values."""
    source.require_log_scale(wanted)
    counted = source.counts(counts, source.var.index[wanted])
    design = _covariate_columns(counted or source, column_names(covariates))
    rows = [np.flatnonzero(lineage.cells) for lineage in lineages if has_curve(time[lineage.cells])]
    if counted:
        if not counted.var.index.equals(source.var.index):
            wanted = counted.find(source.var.index[wanted])
        matrix = counted.matrix.tocsr() if sparse.issparse(counted.matrix) else counted.matrix
        data = Measurements(matrix, design, totals(matrix), cross_fit)
        stable = _stable(data, rows, time)
        sizes = np.maximum(matrix @ stable.astype(np.float32), 1).astype(np.float64)
        return Tested(replace(data, sizes=sizes), wanted, list(map(str, counted.var.index[stable])))
    names: list[str] = []
    if counts is None and (amounts := source.amounts()) is not None:
        # The values are tested, but a few strong genes must not set their size factors either.
        stable = _stable(Measurements(amounts, design, totals(amounts), cross_fit), rows, time)
        if drifts(amounts @ stable.astype(np.float32), rows, time):
            source = source.normalised_by(names := list(map(str, source.var.index[stable])))
    values = source.logs()
    if source.are_genes:
        # On a log scale, a gene's mean depends on how many genes the cell shows (Finak et al. 2015).
        design = np.c_[design, np.log(totals(values != 0))]
    known = np.flatnonzero(np.isfinite(np.ones(len(time), np.float32) @ values))
    if len(missing := np.setdiff1d(wanted, known)):
        raise ValueError(
            f"There are NaN or infinite values in {list(source.var.index[missing[:10]])}. "
            "Drop those cells or markers, or fill the values in."
        )
    if len(known) < values.shape[1]:
        values, wanted = values[:, known], np.searchsorted(known, wanted)
    return Tested(Measurements(values, design, None, cross_fit), wanted, names)


def _stable(data: Measurements, rows: Sequence[Ints], time: Floats) -> Mask:
    return stable_genes(data, rows, time) if rows else np.ones(data.values.shape[1], bool)


def _covariate_columns(values: Values, names: list[str]) -> Floats:
    """Give a column for each number and each label. Batches that were aligned elsewhere count unasked."""
    batch_key = aligned_batches(adata := values.adata)
    if batch_key is not None and batch_key in adata.obs and not values.is_aligned:
        names = list(dict.fromkeys([*names, batch_key]))
    table = Design(adata).covariates(names, [batch_key])
    for name, column in table.items():
        if column.isin([np.nan, np.inf, -np.inf]).any():
            raise ValueError(
                f"The covariate obs[{name!r}] has missing values. Fill them in, or drop those cells."
            )
        if column.dtype == "category" and column.nunique() > MAX_COVARIATE_COLUMNS:
            raise ValueError(
                f"The covariate obs[{name!r}] has {column.nunique():,} labels, and the limit is "
                f"{MAX_COVARIATE_COLUMNS}. Name a column of batches, or make it floats if it holds amounts."
            )
    return (pd.get_dummies(table) if names else table).to_numpy(np.float32)


def tested_trends(
    adata: AnnData, signals: Signals, lineages: list[Lineage], settings: TrendSettings
) -> tuple[list[Trend], list[str]]:
    """Fit the curves, and test each marker's. Both take a cell's size from the genes that are also given."""
    time, stable = read_pseudotime(adata, settings.pseudotime_key), []
    if signals.source is not None:
        options = {name: getattr(settings, name) for name in ("counts", "covariates", "cross_fit")}
        tested = read_measurements(
            signals.source, signals.features, time, Tree.of(lineages).lineages, **options
        )
        signals = signals.normalised_by(stable := tested.stable)
    trends = fit_trends(adata, signals, lineages, settings)
    p, effect = np.full((2, len(trends), len(signals.names)), np.nan)  # Columns of obs are not tested.
    for index, trend in enumerate(trends if signals.source is not None else []):
        found = np.take(trend_test(tested.data, trend.rows, time), tested.wanted, axis=1)
        p[index, : len(tested.wanted)], effect[index, : len(tested.wanted)] = found
    return [
        replace(trend, tests=dict(zip(TEST_COLUMNS, columns, strict=True)))
        for trend, *columns in zip(trends, effect, p, false_discovery_rates(p), strict=True)
    ], stable
