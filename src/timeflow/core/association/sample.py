"""Test features along a time or fate that was estimated from them, by cross-fitting.

An ordering follows the noise of the features that it was fitted to, so they seem to change along it. Here the
features are dealt into folds, and each fold is also tested along a stand-in: the time or fate as the
principal components of the other folds predict it. A finding must pass both tests. The stand-in alone would
not do, since it follows the data's main axes even if the time that it stands for does not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from timeflow.core.arrays import Floats, Ints, inspected_rows
from timeflow.core.association.regression import Scores, orthonormal, regress, smooth_test, squared
from timeflow.core.counts import log_normalised

_FOLDS = 5
_PREDICTORS, _COMPONENTS, _CELLS_PER_COMPONENT = 1_000, 20, 10
_POWER_STEPS = 3
# Genes are weighted as if αμ were the nearest of these, so that whole blocks share one design.
_OVERDISPERSIONS = np.array([0.1, 1, 10])
# A panel's markers are measured in every cell, and this many show a change of 3% of their scatter.
_MOST_PANEL_CELLS = 20_000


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
        parts = [
            regress(values, self.sizes, weights, self.nuisance, tested)
            for _, _, values, weights in self._blocks()
        ]
        return Scores.gather(parts, [features for _, features in self._plan])

    def held_out_p(self, target: Floats, columns: Callable[[Floats], Floats]) -> Floats:
        """Test each feature on the `columns` of the `target` as the other folds predict it."""
        p = np.zeros(self.values.shape[1])
        if self.cross_fit and len(p) == 1:
            return p + np.nan
        if self.cross_fit:
            tested = [None if stand_in is None else columns(stand_in) for stand_in in self._stand_ins(target)]
            for fold, features, values, weights in self._blocks():
                if (these := tested[fold]) is None:
                    p[features] = 1
                else:
                    p[features] = smooth_test(regress(values, self.sizes, weights, self.nuisance, these).z)
        return p

    @cached_property
    def _spread(self) -> Floats:
        """Each feature's variance. For counts, its excess over Poisson noise as a multiple of that: αμ."""
        moments, n_cells = [], len(self.sizes)
        for features in np.array_split(np.arange(self.values.shape[1]), _FOLDS):
            values = self.values[:, features].astype(np.float64)
            moments.append(
                [values.T @ np.ones(n_cells) / n_cells, squared(values).T @ (1 / self.sizes) / n_cells]
            )
        mean, mean_square = np.hstack(moments)
        variance = mean_square - mean**2
        return variance / np.where(mean > 0, mean, 1) - 1 if self.counted else variance

    @cached_property
    def _ranked(self) -> Ints:
        """The features from the most variable on. They are dealt to the folds in this order."""
        return np.argsort(-self._spread, kind="stable")

    @cached_property
    def _plan(self) -> list[tuple[tuple[int, int], Ints]]:
        """The features of each fold and overdispersion."""
        edges = np.sqrt(_OVERDISPERSIONS[1:] * _OVERDISPERSIONS[:-1])
        level = np.searchsorted(edges, self._spread * self.counted)
        blocks = [
            ((fold, index), dealt[level[dealt] == index])
            for fold in range(_FOLDS)
            for dealt in [self._ranked[fold::_FOLDS]]
            for index in range(len(_OVERDISPERSIONS))
        ]
        return [block for block in blocks if len(block[1])]

    def _blocks(self) -> Iterator[tuple[int, Ints, Any, Floats]]:
        for (fold, level), features in self._plan:
            weights = self.sizes / (1 + _OVERDISPERSIONS[level] * self.sizes)
            yield fold, features, self.values[:, features].astype(np.float64), weights

    def _stand_ins(self, target: Floats) -> Iterator[Floats | None]:
        """Predict the target without each fold, if the others can. No cell sees its own target."""
        allowed_for = orthonormal(self.nuisance)[0]
        unexplained = target - allowed_for @ (allowed_for.T @ target)
        predictors: Any = self.values[:, self._ranked[:_PREDICTORS]].astype(np.float32)
        if self.counted:
            predictors = log_normalised(predictors, self.sizes)
        rows = inspected_rows(len(target))
        seen = predictors[rows].toarray() if sparse.issparse(predictors) else predictors[rows]
        known = orthonormal(self.nuisance[rows])[0].astype(np.float32)
        scale = 1 / np.where((spread := seen.std(axis=0)) > 0, spread, np.inf)
        seen = (seen - known @ (known.T @ seen)) * scale
        n_components = np.clip(len(target) // _CELLS_PER_COMPONENT, 1, _COMPONENTS)
        for fold in range(_FOLDS):
            others = np.arange(len(scale)) % _FOLDS != fold
            loadings = np.zeros((len(scale), min(n_components, others.sum())), np.float32)
            loadings[others] = _main_axes(seen[:, others], loadings.shape[1]) * scale[others, None]
            components = predictors @ loadings
            basis, _ = orthonormal(np.hstack([self.nuisance, components - components.mean(axis=0)]))
            leverage = np.minimum(np.sum(basis**2, axis=1), 0.99)
            stand_in = (basis @ (basis.T @ target) - leverage * target) / (1 - leverage)
            # With nothing to go by, it is the mean of the other cells, which mirrors the cell's own target.
            yield stand_in if stand_in @ unexplained > 0 else None


def _main_axes(centred: Floats, n_axes: int) -> Floats:
    """Span the leading principal axes roughly, by subspace iteration (Halko et al. 2011)."""
    axes = np.eye(centred.shape[1], n_axes, dtype=centred.dtype)
    for _ in range(_POWER_STEPS if n_axes < len(axes) else 0):
        axes = np.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes
