"""Fit the whole model: choose the priors, infer the pseudotimes, and profile every gene."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from timeflow.core.arrays import Floats
from timeflow.core.gp.course import Course
from timeflow.core.gp.inference import Method, Pseudotimes, infer
from timeflow.core.gp.learning import evidence
from timeflow.core.gp.likelihood import design_of
from timeflow.core.gp.model import Model
from timeflow.core.gp.moments import Expression
from timeflow.core.gp.pilot import Groups, Pilot, Settings, fit_pilot
from timeflow.core.gp.priors import Priors, VariancePrior, rough_log_variances
from timeflow.core.gp.profiles import Profiles, drawn_nodes, fit_profiles
from timeflow.core.gp.support import supported
from timeflow.core.torch_threads import one_thread
from timeflow.progress import progress_bar

_GRID_POINTS = 200
_MOST_CELLS_ON_ONE_THREAD = 20_000


@dataclass(frozen=True)
class Fit:
    """The cells' posterior, and each gene's profile on `grid`, with the time at which it peaks.

    `evidence` is what :func:`timeflow.core.gp.learning.evidence` gives, in readings of the pilot's clock.
    """

    pseudotimes: Pseudotimes
    pilot: Pilot
    model: Model
    course: Course
    evidence: tuple[Floats, Floats]
    grid: Floats
    profiles: Profiles
    peaks: Floats

    def cell_sizes(self, genes: Expression) -> Floats:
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
    fitted: Expression,
    profiled: Expression,
    groups: Groups,
    settings: Settings,
    method: Method,
    rng: np.random.Generator,
    device: str | torch.device,
) -> Fit:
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
        shares=model.priors.kernel.tree.shares,
        usual_misfit=cells.usual_misfit,
        **{name: part.float().cpu().numpy() for name, part in state._asdict().items()},
    )
    peaks = np.where(profiled.moments.varies, _peaks(profiles, cells, grid, settings.period), np.nan)
    informed = evidence(prior, cells.summary, groups.of_cell)
    return Fit(
        cells.in_time(clock), pilot, model, course, informed, clock.time(grid), profiles, clock.time(peaks)
    )


def _profiles(
    genes: Expression,
    cells: Pseudotimes,
    model: Model,
    grid: Floats,
    rng: np.random.Generator,
    device: str | torch.device,
) -> Profiles:
    """Constant genes get a flat profile."""
    priors, moments = model.priors, genes.moments
    mean = np.tile(moments.mean.astype(np.float32)[:, None, None], (1, len(grid), cells.fates.shape[1]))
    profiles = Profiles(mean, 0 * mean, 0 * moments.means[:2])
    nodes = drawn_nodes(genes, cells.draws, cells.fates, model.edges, rng)
    # Priors made for the chosen genes would see a trend in every other gene.
    others = np.setdiff1d(np.flatnonzero(moments.varies), genes.chosen)
    for columns in filter(len, [genes.chosen, others]):
        variances = VariancePrior.of(
            rough_log_variances(moments[columns], priors.times.centres, priors.kernel)
        )
        own = replace(priors, variances=variances, rank=model.basis.shape[1])
        part = fit_profiles(replace(genes, chosen=columns), nodes, model.edges, own, grid, device)
        profiles.mean[columns], profiles.sd[columns] = part.mean, part.sd
        profiles.variances[:, columns] = part.variances
    return profiles


def _peaks(profiles: Profiles, cells: Pseudotimes, grid: Floats, period: float | None) -> Floats:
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
