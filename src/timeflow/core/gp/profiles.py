"""Fit the profile of any gene to draws of the pseudotimes."""

from dataclasses import dataclass

import numpy as np
import torch

from timeflow.core.arrays import Floats
from timeflow.core.gp.grid import centres
from timeflow.core.gp.moments import Expression, group_sums, row_chunks
from timeflow.core.gp.priors import Priors
from timeflow.core.gp.regression import Genes, Regression

_MOST_DRAWS = 200
_FEWEST_DRAWS = 4
_WORK = 3e7  # Draws are used until about this many values have been summed or computed.
_BLOCK_VALUES = 4_000_000
_MOST_STEPS = 40
_SETTLED = 0.01


@dataclass(frozen=True)
class Profiles:
    """The posterior mean and standard deviation, genes × times, and ψ and ω, 2 × genes."""

    mean: Floats
    sd: Floats
    variances: Floats


def fit_profiles(
    expression: Expression,
    draws: Floats,
    edges: Floats,
    priors: Priors,
    times: Floats,
    device: str | torch.device,
) -> Profiles:
    """Average the profiles of the chosen genes over `draws`, cells × draws.

    Each draw gets its own most probable ψ and ω. The more values there are, the fewer draws are used.
    """
    matrix, moments, genes = expression.matrix, expression.moments, expression.chosen
    n_cells, n_bins = len(draws), len(edges) - 1
    work = matrix.size * len(genes) / matrix.shape[1] + 4 * n_bins * len(genes)
    n_draws = min(draws.shape[1], int(np.clip(_WORK / work, _FEWEST_DRAWS, _MOST_DRAWS)))
    chosen = np.linspace(0, draws.shape[1] - 1, n_draws).astype(int)
    bins = np.stack([np.searchsorted(edges[1:-1], draws[:, i]).astype(np.int32) for i in chosen], axis=1)
    counts = np.stack([np.bincount(column, minlength=n_bins) for column in bins.T]).astype(np.float64)
    all_times, inverse = np.unique(np.r_[centres(edges), times], return_inverse=True)
    basis = torch.as_tensor(priors.basis(all_times, n_cells)[inverse], device=device)

    means, squares = moments.mean, n_cells * moments.variance
    parts = []
    n_blocks = min(len(genes), 1 + len(genes) * n_draws * max(n_bins, len(times)) // _BLOCK_VALUES)
    for block in np.array_split(genes, n_blocks):
        sums = -counts[:, :, None] * means[block]
        for rows, chunk in row_chunks(matrix, block):
            sums += group_sums(chunk, bins[rows], n_bins)
        regression = Regression.of_bins(
            Genes.of(n_cells, basis.new_tensor(squares[block]), priors.variances),
            basis[:n_bins],
            basis.new_tensor(counts),
            basis.new_tensor(sums),
        )
        log_variances = _most_probable(regression, n_draws)
        mean, variance = regression.profiles(basis[n_bins:], log_variances)
        sd = (variance.mean(dim=0) + mean.var(dim=0, correction=0)).sqrt()
        parts.append(torch.cat([mean.mean(dim=0), sd, log_variances.mean(dim=0).exp()]).cpu().numpy())
    centred, spread, variances = np.split(np.concatenate(parts, axis=1), [len(times), 2 * len(times)])
    return Profiles((centred + means[genes]).T, spread.T, variances)


def _most_probable(regression: Regression, n_draws: int) -> torch.Tensor:
    genes = regression.genes
    log_variances = (genes.squares / genes.n_cells).log().expand(n_draws, 2, -1)
    for _ in range(_MOST_STEPS):
        step = regression.score(log_variances).step
        log_variances = log_variances + step
        if step.abs().max() < _SETTLED:
            break
    return log_variances
