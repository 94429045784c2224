"""Test which genes of a condition differ from the control's profiles at the same stage.

The permutations of :mod:`timeflow.stats.cohorts` need several samples a side, and most courses have one for
each capture. So a capture is tested against the errors of its cells and of the profiles, and these are scaled
up to the scatter of any replicates.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from timeflow.course.conditions import common_shift, depth_response
from timeflow.course.fit import CourseFit
from timeflow.course.inference import FEWEST_DRAWS
from timeflow.course.moments import CaptureMoments, GroupedGenes
from timeflow.course.priors import centres
from timeflow.numerics.arrays import TINY, Floats, Ints
from timeflow.numerics.groups import group_means, group_sums, within_groups


class Differences(NamedTuple):
    """How far each group lies above the control at its stage, and the p-value of that, groups × genes."""

    size: Floats
    p_values: Floats


def differences(fit: CourseFit, genes: GroupedGenes, sample: Ints, group: Ints) -> Differences:
    """Test all genes, given each cell's `sample` and each sample's `group`."""
    seen, (expected, profile_sd) = CaptureMoments.of(genes.matrix, sample), _expected(fit, sample)
    batches = group_means(np.eye(len(genes.offsets), dtype=np.float32)[genes.batches], sample)
    apart, noise = seen.means - batches @ genes.offsets - expected, fit.profiles.variances[1]
    finite = np.isfinite(apart).all(axis=0)
    apart[:, finite] -= common_shift(apart[:, finite], depth_response(seen.means[:, finite]))
    # A gene is noisier than usual where it is high, and so is its profile there.
    scatter = np.maximum(seen.variances, noise)
    of_cells, of_profile = scatter / seen.sizes[:, None], profile_sd**2 * scatter / (noise + TINY)

    n_samples, size = np.bincount(group)[:, None], group_means(apart, group)
    variance = group_means(of_cells, group) / n_samples + group_means(of_profile, group)
    if freedom := len(group) - len(n_samples):
        variance *= np.maximum(
            np.sum(within_groups(apart, group) ** 2 / (of_cells + TINY), axis=0) / freedom, 1
        )
    error = np.sqrt(np.where(genes.moments.varies | (seen.variance > 0), variance, np.nan))
    return Differences(size, 2 * stats.t.sf(np.abs(size) / (error + TINY), freedom or np.inf))


def _expected(fit: CourseFit, sample: Ints) -> tuple[Floats, Floats]:
    """Average the control's profiles, and their standard deviations, over each sample's cells."""
    cells, n_samples, n_times = fit.pseudotimes, sample.max() + 1, len(fit.grid)
    draws, grid = cells.draws[:, :: max(1, cells.draws.shape[1] // FEWEST_DRAWS)], fit.grid
    if period := fit.posterior.model.priors.kernel.period:
        draws = grid[0] + (draws - grid[0]) % period
    pairs = sample[:, None] * n_times + np.searchsorted(centres(grid), draws)
    weights = group_sums(cells.fates, pairs, n_samples * n_times).reshape(n_samples, -1)
    weights /= weights.sum(axis=1, keepdims=True)
    mean, sd = (weights @ part.reshape(len(part), -1).T for part in (fit.profiles.mean, fit.profiles.sd))
    return mean, sd
