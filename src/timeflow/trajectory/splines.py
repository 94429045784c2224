"""Fit pyGAM's penalised cubic spline to many features at once, from sums in narrow bins of time.

With pyGAM's basis B and second-difference penalty P, a feature's coefficients minimise
``Σ w (y − Bβ)² + λ β'Pβ`` (Eilers and Marx 1996). One change of basis makes both B'WB and P diagonal. After
it, a coefficient at any λ is its score over ``data_share + λ (1 − data_share)`` (Wood 2017, Generalized
Additive Models, sections 5.3 and 6.10).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pygam.penalties import derivative
from pygam.utils import b_spline_basis
from scipy import linalg, sparse

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import group_sums, renumbered

N_SPLINES = 20
BAND_Z = 1.96  # standard errors on each side of a 95% band

_BINS, _SLICES_PER_BIN = 256, 512
_GAP = 0.1
_CHUNK_VALUES = 2_000_000
# The values of λ that are tried, as multiples of the one at which penalty and data weigh the same.
_RELATIVE_SMOOTHNESS = np.logspace(-6, 6, 73)
_UNPENALISED = 2  # a straight line
_SCATTER_FREEDOM = 50
_OVERSHOOT = 0.05  # of the range of the bins' means
# Smoothing ripples away may move a curve by this much of the cells' scatter on average, and nowhere by
# more than this much of its own range, which is too little to flatten its main peak.
_RIPPLE_IN_SCATTER, _RIPPLE_IN_RANGE = 0.6, 0.3
_CLEAR_Z, _CLEAR_SHARE = 2, 0.02  # A turn counts if it leaves a band of these standard errors and this range.
_STIFFER = np.arange(37)  # Steps of λ, up to a million times the first.


@dataclass(frozen=True)
class Bins:
    """All that a weighted fit needs to know. Rows are times in order, and columns are features."""

    span: tuple[float, float]  # the times of the first and the last cell
    time: Floats
    weight: Floats  # Σw
    squared_weight: Floats  # Σw²
    mean: Floats
    variance: Floats  # the weighted mean squared distance from `mean`

    @property
    def effective_cells(self) -> float:
        """The number of equally weighted cells that would give as precise a mean."""
        return float(self.weight.sum() ** 2 / self.squared_weight.sum())

    def in_gap(self, time: Floats) -> Mask:
        """Find the times in a stretch without cells that is over a tenth of the span."""
        after = np.searchsorted(self.time[1:-1], time) + 1
        start, end = self.time[after - 1], self.time[after]
        return (end - start > _GAP * (self.span[1] - self.span[0])) & (time > start) & (time < end)


def bin_cells(time: Floats, values: Any, weights: Floats | None = None, rows: Ints | None = None) -> Bins:
    """Summarise `values`, a dense or sparse matrix of cells × features. A sparse one stays sparse.

    `time` must be finite and vary, and `weights` must be positive. If they describe only some
    rows of `values`, `rows` says which.
    """
    weights = np.ones(len(time)) if weights is None else weights
    rows = np.arange(len(time)) if rows is None else rows
    first, last = float(time.min()), float(time.max())
    position = _bin_of((time - first) / (last - first))
    weight, squared_weight = (np.bincount(position, terms).astype(float) for terms in (weights, weights**2))
    shares = weights / weight[position]
    centre = np.bincount(position, shares * time)
    offset = time - centre[position]
    spread = np.sqrt(np.bincount(position, shares * offset**2))
    wide = spread > 1e-9 * (last - first)
    offset /= np.where(wide, spread, np.inf)[position]
    mean, slope, variance = _moments(values, rows, position, shares, offset)

    # Two-point Gaussian quadrature: these two times and shares have the first three moments of a bin's
    # times. With the values that its regression line has there, a spline cannot tell them from its cells.
    half_skew = np.bincount(position, shares * offset**2 * offset)[:, None] / 2
    nodes = half_skew + np.sqrt(1 + half_skew**2) * [-1, 1]
    portions = np.where(wide[:, None], 1 / (1 + nodes**2), [1, 0])
    source, side = np.nonzero(portions)
    node, portion = (nodes * wide[:, None])[source, side], portions[source, side]
    with np.errstate(invalid="ignore"):
        mean = mean[source] + node[:, None] * slope[source]
    return Bins(
        span=(first, last),
        time=np.clip(centre[source] + node * spread[source], first, last),
        weight=weight[source] * portion,
        squared_weight=squared_weight[source] * portion,
        mean=mean,
        variance=variance[source],
    )


def _moments(
    values: Any, rows: Ints, position: Ints, shares: Floats, offset: Floats
) -> tuple[Floats, Floats, Floats]:
    """Regress values on the standardised `offset` in each bin: give the mean, slope and residual variance."""
    n_bins = position.max() + 1
    mean, slope, mean_square = np.zeros((3, n_bins, values.shape[1]))
    per_row = values.nnz / values.shape[0] if sparse.issparse(values) else values.shape[1]
    # Each chunk also costs a pass over the result, so it should not be far smaller.
    step = max(1, int(max(_CHUNK_VALUES, mean.size / 2) / max(per_row, 1)))
    with np.errstate(invalid="ignore"):
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            chunk = values[rows[part]].astype(np.float64, copy=False)
            mean += group_sums(chunk, position[part], n_bins, shares[part])
            slope += group_sums(chunk, position[part], n_bins, shares[part] * offset[part])
            squares = chunk.power(2) if sparse.issparse(chunk) else np.square(chunk, out=chunk)
            mean_square += group_sums(squares, position[part], n_bins, shares[part])
        return mean, slope, np.maximum(mean_square - mean**2 - slope**2, 0)


def _bin_of(progress: Floats) -> Ints:
    """Cut [0, 1] both into equal widths and into equal numbers of cells, and number the bins in use."""
    n_slices = _BINS * _SLICES_PER_BIN
    thin = np.minimum((progress * n_slices).astype(np.intp), n_slices - 1)
    counts = np.bincount(thin)
    by_number = (np.cumsum(counts) - counts) * _BINS // len(progress)
    return renumbered((np.arange(len(counts)) // _SLICES_PER_BIN + by_number)[thin])


@dataclass(frozen=True)
class Splines:
    """A fitted curve for each feature."""

    span: tuple[float, float]
    coefficients: Floats  # features × splines
    covariance: Floats  # features × splines × splines
    smoothness: Floats  # pyGAM's `lam`
    explained: Floats  # the share of each feature's variance

    def predict(self, time: Floats) -> tuple[Floats, Floats]:
        """Give the curves and their standard errors, features × times."""
        basis = _basis(time, self.span, self.coefficients.shape[1])
        variance = self.covariance.reshape(len(self.covariance), -1) @ _outer_rows(basis).T
        return self.coefficients @ basis.T, np.sqrt(np.maximum(variance, 0))


def fit_splines(
    bins: Bins, n_splines: int = N_SPLINES, smoothness: float | None = None, *, straight: bool = False
) -> Splines:
    """Fit each feature. Without `smoothness`, each gets a λ of its own, or is `straight`."""
    basis = _basis(bins.time, bins.span, n_splines)
    gram = basis.T @ (bins.weight[:, None] * basis)
    penalty = derivative(n_splines, None).toarray()
    unit = np.trace(gram) / np.trace(penalty)
    data_share, rotation = linalg.eigh(gram, gram + unit * penalty)
    data_share = np.clip(data_share, 0, 1)
    data_share[-_UNPENALISED:] = 1
    basis = basis @ rotation

    total_weight = bins.weight.sum()
    level = bins.weight @ bins.mean / total_weight
    centred = bins.mean - level
    total = bins.weight @ (bins.variance + centred**2)
    scores = centred.T @ (bins.weight[:, None] * basis)
    if smoothness is None:
        times = np.linspace(*bins.span, 4 * n_splines)
        checked = _basis(times[~bins.in_gap(times)], bins.span, n_splines) @ rotation
        relative, closest = _choose_smoothness(bins, centred, scores, data_share, checked)
        relative = np.full_like(relative, _RELATIVE_SMOOTHNESS[-1]) if straight else relative
    else:
        relative = np.full(len(scores), smoothness / unit)
    prior = relative[:, None] * (1 - data_share)
    gain = 1 / (data_share + prior)
    coefficients = scores * gain

    misfit = bins.variance.T + (centred.T - coefficients @ basis.T) ** 2
    residual = misfit @ bins.weight
    freedom = np.maximum(bins.effective_cells - gain @ data_share, 1)
    noise = (residual / total_weight * bins.effective_cells / freedom)[:, None]
    # A sandwich estimate, so that the band follows the scatter at each time. A curve is drawn towards
    # lone cells, and their leverage gives back the scatter that this hides.
    leverage = gain @ (basis**2).T * (bins.squared_weight / bins.weight)
    covariance = ((misfit + leverage * noise) * bins.squared_weight) @ _outer_rows(basis)
    # The penalty's term allows for the bias of smoothing (Nychka 1988).
    covariance[:, :: n_splines + 1] += prior * noise * (total_weight / bins.effective_cells)
    if smoothness is None:
        # The band still holds the curve with its ripples, in case they are real: (a + b)² ≤ 2a² + 2b².
        covariance += 2 * _outer_rows((closest - coefficients) / gain / BAND_Z)
    scaled = rotation * gain[:, None, :]
    return Splines(
        span=bins.span,
        coefficients=coefficients @ rotation.T + level[:, None],
        covariance=scaled @ covariance.reshape(scaled.shape) @ scaled.transpose(0, 2, 1),
        smoothness=relative * unit,
        explained=np.clip(
            (total - residual) / np.where(total > 1e-12 * level**2 * total_weight, total, np.inf), 0, 1
        ),
    )


def _basis(time: Floats, span: tuple[float, float], n_splines: int) -> Floats:
    return b_spline_basis(time, np.array(span), n_splines, 3, sparse=False, periodic=False, verbose=False)


def _outer_rows(basis: Floats) -> Floats:
    return (basis[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)


def _choose_smoothness(
    bins: Bins, centred: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> tuple[Floats, Floats]:
    """Give λ, and the coefficients before any ripples were smoothed away. Curves are checked on `basis`."""
    choice = _most_likely(bins, centred, scores, data_share)
    choice = _without_overshoot(choice, centred, scores, data_share, basis)
    closest, weight = _shrunk(scores, data_share, choice), bins.weight.sum()
    residual = bins.weight @ (bins.variance + centred**2) - (closest * scores).sum(axis=1)
    scatter = np.sqrt(np.maximum(residual, 0) / weight)
    errors = scatter[:, None] * np.sqrt(
        _shrunk(weight / bins.effective_cells, data_share, choice) @ basis.T**2
    )
    return _RELATIVE_SMOOTHNESS[_without_ripples(choice, scatter, errors, scores, data_share, basis)], closest


def _most_likely(bins: Bins, centred: Floats, scores: Floats, data_share: Floats) -> Ints:
    """Choose λ by restricted maximum likelihood (REML), with the bins as the observations.

    A crowd of cells often holds detail too fine for the splines. With cells as the observations,
    a curve would chase it and ring elsewhere. So the scatter within bins counts as a few
    observations only, which is enough when there are few distinct times.
    """
    within = max(np.sum(bins.weight**2 / bins.squared_weight - 1), 1e-9)
    counted = min(within, _SCATTER_FREEDOM)
    total = bins.weight @ (centred**2 + bins.variance * (counted / within))
    precision = data_share + _RELATIVE_SMOOTHNESS[:, None] * (1 - data_share)
    unexplained = total[:, None] - scores**2 @ (1 / precision).T
    floor = 1e-12 * total[:, None] + np.finfo(float).tiny
    cost = (
        (len(bins.time) + counted - _UNPENALISED) * np.log(np.maximum(unexplained, floor))
        + np.log(precision).sum(axis=1)
        - (len(data_share) - _UNPENALISED) * np.log(_RELATIVE_SMOOTHNESS)
    )
    return cost.argmin(axis=1)


def _without_overshoot(
    choice: Ints, centred: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> Ints:
    """Raise λ until a curve keeps to the range of its data, which it can leave beside a crowd of cells.

    If no λ achieves that, the one that comes closest is taken.
    """
    low, high = centred.min(axis=0), centred.max(axis=0)
    best, least = choice.copy(), np.full(len(choice), np.inf)
    trial, left = choice, np.arange(len(choice))
    while len(left):
        curves = _shrunk(scores[left], data_share, trial) @ basis.T
        excess = np.maximum(curves.max(axis=1) - high[left], low[left] - curves.min(axis=1))
        better = excess < least[left]
        best[left[better]], least[left[better]] = trial[better], excess[better]
        again = (excess > _OVERSHOOT * (high - low)[left]) & (trial + 1 < len(_RELATIVE_SMOOTHNESS))
        trial, left = trial[again] + 1, left[again]
    return best


def _without_ripples(
    choice: Ints, scatter: Floats, errors: Floats, scores: Floats, data_share: Floats, basis: Floats
) -> Ints:
    """Raise λ of a curve with several turns to the least that leaves the fewest, while it stays nearby.

    With many cells, each cluster's slight offset is significant, though the cells' scatter dwarfs it.
    """
    first = _shrunk(scores, data_share, choice) @ basis.T
    span = np.ptp(first, axis=1)
    rippled = np.flatnonzero(_turns(first, _CLEAR_Z * errors + _CLEAR_SHARE * span[:, None]) > 1)
    trials = np.minimum(choice[rippled, None] + _STIFFER, len(_RELATIVE_SMOOTHNESS) - 1)
    curves = _shrunk(scores[rippled, None], data_share, trials) @ basis.T
    moved = np.abs(curves - first[rippled, None])
    nearby = moved.mean(axis=2) <= _RIPPLE_IN_SCATTER * scatter[rippled, None] + 1e-9
    nearby &= moved.max(axis=2) <= _RIPPLE_IN_RANGE * span[rippled, None]
    turns = np.where(nearby, _turns(curves, _CLEAR_SHARE / 2 * span[rippled, None, None]), np.inf)
    choice = choice.copy()
    choice[rippled] = trials[np.arange(len(rippled)), turns.argmin(axis=1)]
    return choice


def _turns(curves: Floats, margin: Floats) -> Ints:
    """Count how often curves go from rising to falling, or back, by more than a band of this `margin`."""
    lows, highs = np.moveaxis(curves - margin, -1, 0), np.moveaxis(curves + margin, -1, 0)
    direction, turns = np.zeros((2, *curves.shape[:-1]), np.intp)
    # A level that stays within the band since it last had to move lies between these.
    floor, ceiling = lows[0], highs[0]
    for low, high in zip(lows, highs, strict=True):
        move = (low > ceiling).astype(np.intp) - (high < floor)
        turns += move * direction < 0
        direction = np.where(move, move, direction)
        floor, ceiling = floor.clip(low, high), ceiling.clip(low, high)
    return turns


def _shrunk(scores: Floats | float, data_share: Floats, choice: Ints) -> Floats:
    return scores / (data_share + _RELATIVE_SMOOTHNESS[choice, None] * (1 - data_share))
