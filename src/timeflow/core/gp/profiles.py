"""Fit the profile of any gene to draws of the cells' places."""

from dataclasses import dataclass

import numpy as np
import torch

from timeflow.core.arrays import Floats, Ints
from timeflow.core.gp.grid import centres
from timeflow.core.gp.moments import Expression, group_sums, row_chunks
from timeflow.core.gp.priors import Priors
from timeflow.core.gp.regression import Genes, Regression

_MOST_DRAWS = 200
_FEWEST_DRAWS = 4
_WORK = 2e7  # Draws are used until about this many values have been summed or computed.
_BLOCK_VALUES = 2_000_000


@dataclass(frozen=True)
class Profiles:
    """The posterior mean and standard deviation, genes × times × lineages, and ψ and ω, 2 × genes."""

    mean: Floats
    sd: Floats
    variances: Floats


def drawn_nodes(
    genes: Expression, draws: Floats, fates: Floats, edges: Floats, rng: np.random.Generator
) -> Ints:
    """Turn some `draws` of the times into nodes, cells × draws. The more values there are, the fewer."""
    n_lineages = fates.shape[1]
    work = genes.matrix.size + 4 * len(edges) * n_lineages * genes.matrix.shape[1]
    n_draws = min(draws.shape[1], int(np.clip(_WORK / work, _FEWEST_DRAWS, _MOST_DRAWS)))
    nodes, cdf = np.empty((len(draws), n_draws), np.int32), fates.cumsum(axis=1)[:, :-1]
    for column, draw in enumerate(np.linspace(0, draws.shape[1] - 1, n_draws).astype(int)):
        lineages = (cdf < rng.random((len(cdf), 1))).sum(axis=1) if n_lineages > 1 else 0
        nodes[:, column] = np.searchsorted(edges[1:-1], draws[:, draw]) * n_lineages + lineages
    return nodes


def fit_profiles(
    expression: Expression,
    nodes: Ints,
    edges: Floats,
    priors: Priors,
    times: Floats,
    device: str | torch.device,
) -> Profiles:
    """Average the chosen genes' profiles over :func:`drawn_nodes`, each with its likeliest ψ and ω."""
    moments, genes, n_lineages = expression.moments, expression.chosen, len(priors.kernel.tree)
    (n_cells, n_draws), n_nodes, n_batches = (
        nodes.shape,
        (len(edges) - 1) * n_lineages,
        len(expression.offsets),
    )
    by_batch = [
        np.bincount(column * n_batches + expression.batches, minlength=n_nodes * n_batches)
        for column in nodes.T
    ]
    counts = np.reshape(by_batch, (n_draws, n_nodes, n_batches)).astype(np.float64)
    all_times, inverse = np.unique(np.r_[centres(edges), times], return_inverse=True)
    basis = torch.as_tensor(priors.basis(all_times, n_cells), device=device)
    basis = basis.unflatten(0, (-1, n_lineages))[inverse].flatten(0, 1)

    means, squares = moments.mean, n_cells * moments.variance
    parts = []
    n_blocks = min(len(genes), 1 + len(genes) * n_draws * len(basis) // _BLOCK_VALUES)
    for block in np.array_split(genes, n_blocks):
        sums = -counts @ (means[block] + expression.offsets[:, block])
        for rows, chunk in row_chunks(expression.matrix, block):
            sums += group_sums(chunk, nodes[rows], n_nodes)
        regression = Regression.of_nodes(
            Genes.of(n_cells, basis.new_tensor(squares[block]), priors.variances),
            basis[:n_nodes],
            basis.new_tensor(counts.sum(axis=2)),
            basis.new_tensor(sums),
        )
        log_variances = regression.most_probable()
        mean, variance = regression.profiles(basis[n_nodes:], log_variances)
        sd = (variance.mean(dim=0) + mean.var(dim=0, correction=0)).sqrt()
        centre = mean.mean(dim=0) + mean.new_tensor(means[block])
        parts.append(torch.cat([centre, sd, log_variances.mean(dim=0).exp()]).float().cpu().numpy())
    table = np.concatenate(parts, axis=1)
    mean, sd = table[:-2].reshape(2, len(times), n_lineages, -1).transpose(0, 3, 1, 2)
    return Profiles(mean, sd, table[-2:])
