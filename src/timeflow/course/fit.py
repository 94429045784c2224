"""Fit the whole model: choose the priors, infer the pseudotimes, and profile every gene."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.course.inference import Pseudotimes, Solver, infer
from timeflow.course.model import Genes, Model, Regression, design_of
from timeflow.course.moments import GroupedGenes, row_chunks, supported
from timeflow.course.pilot import Groups, ModelSettings, Pilot, fit_pilot
from timeflow.course.placement import Course
from timeflow.course.priors import Priors, VariancePrior, centres, rough_log_variances
from timeflow.course.variational import evidence
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.groups import cross_counts, group_sums
from timeflow.numerics.torch_threads import one_thread
from timeflow.progress import progress_bar

_MOST_DRAWS = 200
_FEWEST_DRAWS = 4
_WORK = 2e7  # Draws are used until about this many values have been summed or computed.
_BLOCK_VALUES = 2_000_000
_GRID_POINTS = 200
_MOST_CELLS_ON_ONE_THREAD = 20_000


@dataclass(frozen=True)
class GeneProfiles:
    """The posterior mean and standard deviation, genes × times × lineages, and ψ and ω, 2 × genes."""

    mean: Floats
    sd: Floats
    variances: Floats


@dataclass(frozen=True)
class CourseFit:
    """The cells' posterior, and each gene's profile on `grid`, with the time at which it peaks.

    `evidence` is what :func:`timeflow.course.variational.evidence` gives, in readings of the pilot's clock.
    """

    pseudotimes: Pseudotimes
    pilot: Pilot
    model: Model
    course: Course
    evidence: tuple[Floats, Floats]
    grid: Floats
    profiles: GeneProfiles
    peaks: Floats

    def cell_sizes(self, genes: GroupedGenes) -> Floats:
        """Average each cell's distance above the profiles of the chosen genes, by their precision."""
        weights = 1 / self.profiles.variances[1, genes.chosen]
        weights /= weights.sum()
        levels = (
            np.tensordot(weights, self.profiles.mean[genes.chosen], axes=1)
            - weights @ genes.moments.mean[genes.chosen]
        )
        times, period = self.pseudotimes.summary[:, 0], self.model.priors.kernel.period
        expected = [np.interp(times, self.grid, level, period=period) for level in levels.T]
        return genes.projected(weights[:, None])[:, 0] - np.einsum(
            "lc,cl->c", expected, self.pseudotimes.fates
        )


def fit(
    fitted: GroupedGenes,
    profiled: GroupedGenes,
    groups: Groups,
    settings: ModelSettings,
    method: Solver,
    rng: np.random.Generator,
    device: str | torch.device,
) -> CourseFit:
    """Fit the pseudotimes to the chosen genes of `fitted`, and profile all the genes of `profiled`."""
    # Simulated cells may come from the same seed, whose draws would then pick all the early ones.
    rng = np.random.default_rng(rng.integers(2**63))
    order = np.argsort(groups.of_cell, kind="stable")
    with progress_bar("DeLorean", 0) as bar:
        with one_thread():
            pilot = fit_pilot(fitted, groups, settings, rng, device, bar.update)
        with one_thread() if len(order) <= _MOST_CELLS_ON_ONE_THREAD else nullcontext():
            features = fitted.projected(pilot.loadings)
            if len(pilot.shifts) > 1:
                features -= pilot.shifts.astype(np.float32)[groups.conditions[groups.of_cell]]
            design = design_of(features.take(order, axis=0), device)
            del features
            cells, model, state = infer(
                design,
                groups.of_cell[order],
                pilot.model,
                pilot.state,
                method,
                settings.shared_noise,
                rng,
                bar.update,
            )
            del design
            cells = cells.of_cells(np.argsort(order, kind="stable"))
            grid = _grid(cells.summary[:, 0], model.priors)
            profiles = _profiles(profiled, cells, model, grid, rng, device)

    prior, clock, is_control = model.priors.times, pilot.clock, groups.conditions == 0
    course = Course(
        clock_times=clock.times,
        clock_readings=clock.readings,
        centres=prior.centres[is_control],
        sigma=prior.sigma[is_control],
        truncate=prior.truncate,
        edges=model.edges,
        shares=model.priors.shares,
        usual_misfit=cells.usual_misfit,
        **{name: part.float().cpu().numpy() for name, part in state._asdict().items()},
    )
    peaks = np.where(profiled.moments.varies, _peaks(profiles, cells, grid, settings.period), np.nan)
    informed = evidence(prior, cells.summary, groups.of_cell)
    return CourseFit(
        cells.in_time(clock), pilot, model, course, informed, clock.time(grid), profiles, clock.time(peaks)
    )


def _profiles(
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
        variances = VariancePrior.of(
            rough_log_variances(moments[columns], priors.times.centres, priors.kernel)
        )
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
    n_draws = min(draws.shape[1], int(np.clip(_WORK / work, _FEWEST_DRAWS, _MOST_DRAWS)))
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
    n_blocks = min(len(genes), 1 + len(genes) * n_draws * len(basis) // _BLOCK_VALUES)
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
    mean, sd = table[:-2].reshape(2, len(times), n_lineages, -1).transpose(0, 3, 1, 2)
    return GeneProfiles(mean, sd, table[-2:])


def _peaks(profiles: GeneProfiles, cells: Pseudotimes, grid: Floats, period: float | None) -> Floats:
    """Find when each gene is highest, on any lineage that has cells then."""
    times = cells.summary[:, 0]
    on_lineage = cells.fates >= cells.fates.mean(axis=0) * (1 - 1e-6)
    inner = np.column_stack([supported(grid, times[own], period) for own in on_lineage.T])
    return grid[np.where(inner, profiles.mean, -np.inf).max(axis=2).argmax(axis=1)]


def _grid(times: Floats, priors: Priors) -> Floats:
    """Span the cells and the captures, or one cycle from before the first capture."""
    centres, period = priors.times.centres, priors.kernel.period
    if period is not None:
        start = centres[0] - min(period, centres[1] - centres[0]) / 2
        return np.linspace(start, start + period, _GRID_POINTS)
    return np.linspace(min(times.min(), centres.min()), max(times.max(), centres.max()), _GRID_POINTS)
