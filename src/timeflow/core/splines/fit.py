"""Fit pyGAM's penalised cubic spline to many features at once.

With pyGAM's basis B and second-difference penalty P, a feature's coefficients minimise
``Σ w (y − Bβ)² + λ β'Pβ``. One change of basis makes both B'WB and P diagonal. After it, the fit of
any feature at any λ is a division (Wood 2017, Generalized Additive Models, sections 5.3 and 6.10).
"""

from dataclasses import dataclass

import numpy as np
from pygam.penalties import derivative
from pygam.utils import b_spline_basis
from scipy import linalg

from timeflow.core.arrays import Floats
from timeflow.core.splines.bins import Bins
from timeflow.core.splines.smoothness import STIFFEST, UNPENALISED, choose_smoothness

N_SPLINES = 20
BAND_Z = 1.96  # standard errors on each side of a 95% band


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
    data_share[-UNPENALISED:] = 1
    basis = basis @ rotation

    total_weight = bins.weight.sum()
    level = bins.weight @ bins.mean / total_weight
    centred = bins.mean - level
    total = bins.weight @ (bins.variance + centred**2)
    scores = centred.T @ (bins.weight[:, None] * basis)
    if smoothness is None:
        times = np.linspace(*bins.span, 4 * n_splines)
        checked = _basis(times[~bins.in_gap(times)], bins.span, n_splines) @ rotation
        relative, closest = choose_smoothness(bins, centred, scores, data_share, checked)
        relative = np.full_like(relative, STIFFEST) if straight else relative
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
