"""Score tests of many features on one design, cross-fitted if the design was estimated from them.

A count y with size factor s, mean μs and negative binomial dispersion α gives a rate y/s with variance
μ (1 + αμs) / s. So regressing rates with the weights s / (1 + αμs) is the quasi-likelihood score test of
that model, and needs only products of the sparse counts with the design. Other values have s = 1.

An ordering follows the noise of the features that it was fitted to, so they seem to change along it. Here the
features are dealt into folds, and each fold is also tested along a proxy: the time or fate as the principal
components of the other folds predict it. A finding must pass both tests. The proxy alone would not do, since
it follows the data's main axes even if the time that it stands for does not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special, stats

from timeflow.numerics.arrays import Floats, Ints, inspected_rows
from timeflow.numerics.counts import log_normalised
from timeflow.numerics.pca import principal_axes

_NEGLIGIBLE = 1e-9  # A share of variance that is only rounding.
_FOLDS = 5
_PREDICTORS, _COMPONENTS, _CELLS_PER_COMPONENT = 1_000, 20, 10
_POWER_STEPS = 3
# Genes are weighted as if αμ were the nearest of these, so that whole blocks share one design.
_OVERDISPERSIONS = np.array([0.1, 1, 10])
# A panel's markers are measured in every cell, and this many show a change of 3% of their scatter.
_MOST_PANEL_CELLS = 20_000


class Scores(NamedTuple):
    """Each feature's fit. Rows are features."""

    z: Floats  # A z-score for each tested column, given the earlier ones. NaN if it adds nothing.
    coefficients: Floats  # of the tested columns
    precision_root: Floats  # features × columns × columns: takes `coefficients` to `z`
    null: Floats  # the coefficients of the nuisance columns alone
    error: Floats  # the standard error of the feature's mean


def regress(values: Any, sizes: Floats, weights: Floats, nuisance: Floats, tested: Floats) -> Scores:
    """Regress ``values / sizes``, cells × features, on the `tested` columns, given the `nuisance` columns."""
    root = np.sqrt(weights)[:, None]
    known, to_null = _orthonormal(root * nuisance)
    tested = root * tested
    new, to_coefficients = _orthonormal(tested - known @ (known.T @ tested), np.sum(tested**2, axis=0))
    leverage = np.sum(new**2, axis=1, keepdims=True)
    leverage /= max(leverage.sum(), _NEGLIGIBLE)

    scale = root / sizes[:, None]
    products = values.T @ (scale * np.hstack([new, known, leverage * known]))
    scores, fitted, leveraged = np.split(products, np.cumsum([new.shape[1], known.shape[1]]), axis=1)
    total, local = (_squared(values).T @ (scale**2 * np.hstack([np.ones_like(leverage), leverage]))).T
    pooled = (total - np.sum(fitted**2, axis=1)) / max(len(weights) - to_null.any(axis=0).sum(), 1)
    # A few counts in a few influential cells are no evidence, so the scatter there counts if it is greater.
    local = local + np.sum(fitted * (fitted @ (known.T @ (leverage * known)) - 2 * leveraged), axis=1)
    varies = pooled > _NEGLIGIBLE * total / len(weights)
    scatter = np.sqrt(np.where(varies, np.maximum(pooled, local), np.inf))[:, None]
    return Scores(
        z=np.where(new.any(axis=0), scores / scatter, np.nan),
        coefficients=scores @ to_coefficients.T * varies[:, None],
        precision_root=(new.T @ tested) / scatter[:, :, None],
        null=fitted @ to_null.T,
        error=np.sqrt(np.maximum(pooled, 0) / weights.sum()),
    )


def smooth_test(z: Floats) -> Floats:
    """Test the first 1, 3 and 6 or more scores together, and combine the tests by Simes's rule.

    With columns from coarse to fine this is Neyman's smooth test, at an order that suits each feature.
    """
    z = z[:, ~np.isnan(z).all(axis=0)]
    if not z.shape[1]:
        return np.full(len(z), np.nan)
    orders = np.unique(np.minimum([1, 3, z.shape[1]], z.shape[1]))
    p = np.sort(special.chdtrc(orders, np.cumsum(z**2, axis=1)[:, orders - 1]), axis=1)
    return (p * len(orders) / np.arange(1, len(orders) + 1)).min(axis=1)


def false_discovery_rates(p: Floats) -> Floats:
    """Adjust all p-values together, by Benjamini and Hochberg's rule. NaN is no test."""
    adjusted, tested = np.full(p.shape, np.nan), ~np.isnan(p)
    adjusted[tested] = stats.false_discovery_control(p[tested])
    return adjusted


def _squared(values: Any) -> Any:
    """Square a dense or sparse matrix."""
    return values.power(2) if sparse.issparse(values) else values**2


def _orthonormal(columns: Floats, whole: Floats | None = None) -> tuple[Floats, Floats]:
    """Give an orthonormal basis by Gram–Schmidt, and the matrix that takes the columns there.

    A column becomes zero if it adds only rounding to those before it, against its `whole` sum of squares.
    """
    gram = columns.T @ columns
    whole, change = gram.diagonal() if whole is None else whole, np.zeros_like(gram)
    for column, unit in enumerate(np.eye(len(whole))):
        rest = unit - change @ (change.T @ gram[column])
        if (variance := rest @ gram @ rest) > _NEGLIGIBLE * whole[column]:
            change[:, column] = rest / np.sqrt(variance)
    return columns @ change, change


@dataclass(frozen=True)
class Measurements:
    """Cells × features, dense or CSR, and cells × `covariates`. Counts come with their size factors."""

    values: Any
    covariates: Floats
    sizes: Floats | None = None
    cross_fit: bool = True

    def thinned(self, rows: Ints, time: Floats) -> Ints:
        """Sort cells by time, so that their order in the file does not count, and keep as many as needed."""
        rows = rows[:: 1 if self.sizes is not None else -(-len(rows) // _MOST_PANEL_CELLS) or 1]
        return rows[np.argsort(time[rows], kind="stable")]


class Sample:
    """Some `rows` of the measurements, and the `design` that is not in question, which spans the constant."""

    def __init__(self, data: Measurements, rows: Ints, design: Floats) -> None:
        values = data.values[rows]
        self.values = values.tocsc() if sparse.issparse(values) else np.asfortranarray(values)
        self.counted, self.cross_fit = data.sizes is not None, data.cross_fit
        self.sizes = np.ones(len(rows)) if data.sizes is None else data.sizes[rows] / data.sizes[rows].mean()
        covariates = data.covariates[rows]
        covariates = covariates[:, np.ptp(covariates, axis=0) > 0]
        self.nuisance = np.hstack([design, covariates - covariates.mean(axis=0)])

    def fit(self, tested: Floats) -> Scores:
        """Regress all features on some columns."""
        blocks = [block for fold in range(_FOLDS) for block in self._blocks_of(fold)]
        parts, order = [self._regress(block, tested) for block in blocks], np.argsort(np.concatenate(blocks))
        return Scores(*(np.concatenate(field)[order] for field in zip(*parts, strict=True)))

    def held_out_p(self, target: Floats, columns: Callable[[Floats], Floats]) -> Floats:
        """Test each feature on the `columns` of the `target` as the other folds predict it."""
        n_features = self.values.shape[1]
        if not self.cross_fit or n_features == 1:
            return np.full(n_features, np.nan if self.cross_fit else 0.0)
        p = np.ones(n_features)
        for fold, proxy in enumerate(self._proxies(target)):
            if proxy is not None:
                tested = columns(proxy)
                for features in self._blocks_of(fold):
                    p[features] = smooth_test(self._regress(features, tested).z)
        return p

    @cached_property
    def _spread(self) -> Floats:
        """Each feature's variance. For counts, its excess over Poisson noise as a multiple of that: αμ."""
        moments, n_cells = [], len(self.sizes)
        for features in np.array_split(np.arange(self.values.shape[1]), _FOLDS):
            values = self.values[:, features].astype(np.float64)
            moments.append(
                [values.T @ np.ones(n_cells) / n_cells, _squared(values).T @ (1 / self.sizes) / n_cells]
            )
        mean, mean_square = np.hstack(moments)
        variance = mean_square - mean**2
        return variance / np.where(mean > 0, mean, 1) - 1 if self.counted else variance

    @cached_property
    def _ranked(self) -> Ints:
        """The features from the most variable on. They are dealt to the folds in this order."""
        return np.argsort(-self._spread, kind="stable")

    @cached_property
    def _overdispersion(self) -> Floats:
        """The αμ by which each feature is weighted."""
        edges = np.sqrt(_OVERDISPERSIONS[1:] * _OVERDISPERSIONS[:-1])
        return _OVERDISPERSIONS[np.searchsorted(edges, self._spread * self.counted)]

    def _blocks_of(self, fold: int) -> list[Ints]:
        """Split a fold's features into blocks that share their weights."""
        features = self._ranked[fold::_FOLDS]
        levels = self._overdispersion[features]
        return [features[levels == level] for level in np.unique(levels)]

    def _regress(self, block: Ints, tested: Floats) -> Scores:
        weights = self.sizes / (1 + self._overdispersion[block[0]] * self.sizes)
        return regress(self.values[:, block].astype(np.float64), self.sizes, weights, self.nuisance, tested)

    def _proxies(self, target: Floats) -> Iterator[Floats | None]:
        """Predict the target without each fold, if the others can. No cell sees its own target."""
        allowed_for = _orthonormal(self.nuisance)[0]
        unexplained = target - allowed_for @ (allowed_for.T @ target)
        predictors: Any = self.values[:, self._ranked[:_PREDICTORS]].astype(np.float32)
        if self.counted:
            predictors = log_normalised(predictors, self.sizes)
        rows = inspected_rows(len(target))
        seen = predictors[rows].toarray() if sparse.issparse(predictors) else predictors[rows]
        known = _orthonormal(self.nuisance[rows])[0].astype(np.float32)
        scale = 1 / np.where((spread := seen.std(axis=0)) > 0, spread, np.inf)
        seen = (seen - known @ (known.T @ seen)) * scale
        n_components = np.clip(len(target) // _CELLS_PER_COMPONENT, 1, _COMPONENTS)
        for fold in range(_FOLDS):
            others = np.arange(len(scale)) % _FOLDS != fold
            loadings = np.zeros((len(scale), min(n_components, others.sum())), np.float32)
            axes = principal_axes(seen[:, others], loadings.shape[1], power_steps=_POWER_STEPS)
            loadings[others] = axes * scale[others, None]
            components = predictors @ loadings
            basis, _ = _orthonormal(np.hstack([self.nuisance, components - components.mean(axis=0)]))
            leverage = np.minimum(np.sum(basis**2, axis=1), 0.99)
            proxy = (basis @ (basis.T @ target) - leverage * target) / (1 - leverage)
            # With nothing to go by, it is the mean of the other cells, which mirrors the cell's own target.
            yield proxy if proxy @ unexplained > 0 else None
