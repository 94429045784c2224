"""Give every gene its profiles, from draws of the cells' places."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.course.inference import FEWEST_DRAWS, Pseudotimes
from timeflow.course.model import Genes, Model, Regression
from timeflow.course.moments import CHUNK_VALUES, GroupedGenes, row_chunks, supported
from timeflow.course.priors import Priors, VariancePrior, centres
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import cross_counts, group_sums

_MOST_DRAWS = 200
_WORK = 2e7  # Draws are used until about this many values have been summed or computed.
_GRID_POINTS = 200


@dataclass(frozen=True)
class GeneProfiles:
    """The posterior mean and standard deviation, genes × times × lineages, and ψ and ω, 2 × genes."""

    mean: Floats
    sd: Floats
    variances: Floats


def gene_profiles(
    genes: GroupedGenes,
    cells: Pseudotimes,
    model: Model,
    grid: Floats,
    rng: np.random.Generator,
    device: str | torch.device,
) -> GeneProfiles:
    """Constant genes get a flat profile."""
    priors, moments = model.priors, genes.moments
    mean = np.tile(moments.mean.astype(np.float32)[:, None, None], (1, len(grid), cells.fates.shape[1]))
    profiles = GeneProfiles(mean, 0 * mean, 0 * moments.means[:2])
    nodes = _drawn_nodes(genes, cells.draws, cells.fates, model.edges, rng)
    # Priors made for the chosen genes would see a trend in every other gene.
    others = np.setdiff1d(np.flatnonzero(moments.varies), genes.chosen)
    for columns in filter(len, [genes.chosen, others]):
        variances = VariancePrior.of(moments[columns], priors.times.centres, priors.kernel)
        own = replace(priors, variances=variances, rank=model.basis.shape[1])
        part = _average_profiles(replace(genes, chosen=columns), nodes, model.edges, own, grid, device)
        profiles.mean[columns], profiles.sd[columns] = part.mean, part.sd
        profiles.variances[:, columns] = part.variances
    return profiles


def _drawn_nodes(
    genes: GroupedGenes, draws: Floats, fates: Floats, edges: Floats, rng: np.random.Generator
) -> Ints:
    """Turn some `draws` of the times into nodes, cells × draws. The more values there are, the fewer."""
    n_lineages = fates.shape[1]
    work = genes.matrix.size + 4 * len(edges) * n_lineages * genes.matrix.shape[1]
    n_draws = min(draws.shape[1], int(np.clip(_WORK / work, FEWEST_DRAWS, _MOST_DRAWS)))
    nodes, cdf = np.empty((len(draws), n_draws), np.int32), fates.cumsum(axis=1)[:, :-1]
    for column, draw in enumerate(np.linspace(0, draws.shape[1] - 1, n_draws).astype(int)):
        lineages = (cdf < rng.random((len(cdf), 1))).sum(axis=1) if n_lineages > 1 else 0
        nodes[:, column] = np.searchsorted(edges[1:-1], draws[:, draw]) * n_lineages + lineages
    return nodes


def _average_profiles(
    expression: GroupedGenes,
    nodes: Ints,
    edges: Floats,
    priors: Priors,
    times: Floats,
    device: str | torch.device,
) -> GeneProfiles:
    """Average the chosen genes' profiles over :func:`_drawn_nodes`, each with its likeliest ψ and ω."""
    moments, genes, n_lineages = expression.moments, expression.chosen, len(priors.shares)
    (n_cells, n_draws), n_nodes = nodes.shape, (len(edges) - 1) * n_lineages
    # Each draw has nodes of its own, so that one pass over the cells sums them for all draws.
    nodes, n_all = nodes + n_nodes * np.arange(n_draws), n_draws * n_nodes
    counts = cross_counts(nodes, expression.batches[:, None], (n_all, len(expression.offsets))).astype(float)
    all_times, inverse = np.unique(np.r_[centres(edges), times], return_inverse=True)
    basis = torch.as_tensor(priors.basis(all_times, n_cells), device=device)
    basis = basis.unflatten(0, (-1, n_lineages))[inverse].flatten(0, 1)

    means, squares = moments.mean, n_cells * moments.variance
    parts = []
    n_blocks = min(len(genes), 1 + len(genes) * n_draws * len(basis) // CHUNK_VALUES)
    for block in np.array_split(genes, n_blocks):
        sums = -counts @ (means[block] + expression.offsets[:, block])
        for rows, chunk in row_chunks(expression.matrix, block):
            sums += group_sums(chunk, nodes[rows], n_all)
        regression = Regression.of_nodes(
            Genes.of(n_cells, basis.new_tensor(squares[block]), priors.variances),
            basis[:n_nodes],
            basis.new_tensor(np.column_stack([sums, counts.sum(axis=1)])).view(n_draws, n_nodes, -1),
        )
        log_variances = regression.most_probable()
        mean, variance = regression.profiles(basis[n_nodes:], log_variances)
        sd = (variance.mean(dim=0) + mean.var(dim=0, correction=0)).sqrt()
        centre = mean.mean(dim=0) + mean.new_tensor(means[block])
        parts.append(torch.cat([centre, sd, log_variances.mean(dim=0).exp()]).float().cpu().numpy())
    table = np.concatenate(parts, axis=1)
    mean, sd = np.moveaxis(table[:-2].reshape(2, len(times), n_lineages, -1), -1, 1)
    return GeneProfiles(mean, sd, table[-2:])


def peaks(profiles: GeneProfiles, cells: Pseudotimes, grid: Floats, period: float | None) -> Floats:
    """Find when each gene is highest, on any lineage that has cells then."""
    times = cells.summary[:, 0]
    on_lineage = cells.fates >= cells.fates.mean(axis=0) / 2
    inner = np.column_stack([supported(grid, times[own], period) for own in on_lineage.T])
    return grid[np.where(inner, profiles.mean, -np.inf).max(axis=2).argmax(axis=1)]


def time_grid(times: Floats, priors: Priors) -> Floats:
    """Span the cells and the captures, or one cycle from before the first capture."""
    centres, period = priors.times.centres, priors.kernel.period
    if period is not None:
        start = centres[0] - min(period, centres[1] - centres[0]) / 2
        return np.linspace(start, start + period, _GRID_POINTS)
    return np.linspace(min(times.min(), centres.min()), max(times.max(), centres.max()), _GRID_POINTS)
