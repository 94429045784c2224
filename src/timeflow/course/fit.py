"""Fit the whole model to the control, profile every gene, and place the other conditions on that course."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from timeflow.course.conditions import Alignment, align
from timeflow.course.inference import (
    FEWEST_DRAWS,
    MANY_CELLS,
    MOST_DRAWS,
    Posterior,
    Pseudotimes,
    Solver,
    refit,
    sample,
)
from timeflow.course.mcmc import Chains
from timeflow.course.model import design_of
from timeflow.course.moments import GroupedGenes
from timeflow.course.pilot import Groups, ModelSettings, Pilot, fit_pilot
from timeflow.course.placement import Course
from timeflow.course.profiles import GeneProfiles, gene_profiles, peaks, time_grid
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.threads import one_blas_thread
from timeflow.numerics.torch_threads import one_thread
from timeflow.progress import progress_bar

UNUSUAL_SHARE = 0.01  # Of the cells of a course, these count as novel.


@dataclass(frozen=True)
class CourseFit:
    """The cells' posterior, and each gene's profile on `grid`, with the time at which it peaks.

    `readings` holds the mean and standard deviation of each cell on the pilot's clock.
    """

    pseudotimes: Pseudotimes
    readings: Floats
    chains: Chains | None
    pilot: Pilot
    posterior: Posterior
    alignment: Alignment
    course: Course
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
        times, period = self.pseudotimes.summary[:, 0], self.posterior.model.priors.kernel.period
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
    rng, generator = rng.spawn(1)[0], torch.Generator(device)
    control, others = np.split(np.argsort(groups.of_cell, kind="stable"), [fitted.moments.sizes.sum()])
    n_draws = int(np.clip(MOST_DRAWS * MANY_CELLS // len(groups.of_cell), FEWEST_DRAWS, MOST_DRAWS))
    with progress_bar("DeLorean", 0) as bar, one_blas_thread():
        with one_thread():
            pilot = fit_pilot(fitted, groups, settings, rng, device, bar.update)
        with one_thread() if len(groups.of_cell) <= MANY_CELLS else nullcontext():
            generator.manual_seed(int(rng.integers(2**32)))
            features = fitted.projected(pilot.loadings)
            seen, features[pilot.rows] = features[pilot.rows], pilot.features
            design, features, own = (
                design_of(features[control], device),
                features[others],
                groups.of_cell[control],
            )
            posterior, chains = refit(design, own, pilot, settings.shared_noise, rng, bar.update), None
            model = posterior.model
            if method.samples(len(control), settings.shared_noise):
                cells, chains = sample(design, own, posterior, method, n_draws, generator, bar.update)
            else:
                cells = posterior.place(design, own, model.priors.times, n_draws, generator)
            del design
            cells, control = _in_order(cells, control), np.sort(control)
            grid = time_grid(cells.summary[:, 0], model.priors)
            profiles = of_fitted = gene_profiles(profiled.of_cells(control), cells, model, grid, rng, device)
            tops = np.where(profiled.moments.varies, peaks(profiles, cells, grid, settings.period), np.nan)
            course = _course(pilot, posterior, float(np.quantile(cells.misfits, 1 - UNUSUAL_SHARE)))

            # Held out, a cell that is like no other has small scores, and would seem to fit.
            cells.misfits[np.searchsorted(control, pilot.rows)] = posterior.misfits(
                design_of(seen, device), groups.of_cell[pilot.rows]
            )

            if len(others) and fitted is not profiled:
                of_fitted = gene_profiles(fitted.of_cells(control), cells, model, grid, rng, device)
            alignment = align(fitted, of_fitted, grid, groups, pilot, posterior, settings, rng)
            if len(others):
                design = design_of(features - alignment.offsets[own := groups.of_cell[others]], device)
                placed = posterior.place(design, own, alignment.prior, cells.draws.shape[1], generator)
                if chains:  # These draws are independent.
                    placed = placed._replace(
                        sampled=placed.summary[:, :1] * [1, 0, 0] + [0, 1, cells.draws.shape[1]]
                    )
                joined = Pseudotimes(*map(np.concatenate, zip(cells, placed, strict=True)))
                cells = _in_order(joined, np.r_[control, others])

    clock, readings = pilot.clock, cells.summary[:, :2]
    for part in (*np.array_split(cells.draws, 1 + len(cells.draws) // MANY_CELLS), cells.sampled[:, :1]):
        part[:] = clock.time(part)
    cells = cells._replace(summary=clock.summary(cells.summary))
    return CourseFit(
        cells,
        readings,
        chains,
        pilot,
        posterior,
        alignment,
        course,
        clock.time(grid),
        profiles,
        clock.time(tops),
    )


def _in_order(cells: Pseudotimes, rows: Ints) -> Pseudotimes:
    order = np.argsort(rows, kind="stable")
    return Pseudotimes(*(part.take(order, axis=0) for part in cells))


def _course(pilot: Pilot, posterior: Posterior, usual_misfit: float) -> Course:
    model, state = posterior.model, posterior.state._replace(uncertainty=posterior.state.penalty)
    return Course(
        clock_times=pilot.clock.times,
        clock_readings=pilot.clock.readings,
        **vars(model.priors.times),
        edges=model.edges,
        axis_sd=np.linalg.norm(posterior.errors, axis=1),
        shares=model.priors.shares,
        usual_misfit=usual_misfit,
        **{name: part.float().cpu().numpy() for name, part in state._asdict().items()},
    )
