"""What speaks against a fit of a time course, and the cells that it concerns."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import chi2, median_abs_deviation

from timeflow.course.convergence import GOOD_RHAT
from timeflow.course.fit import UNUSUAL_SHARE, CourseFit
from timeflow.course.moments import GroupedGenes
from timeflow.course.study import Study
from timeflow.data.doubts import Doubt
from timeflow.numerics.arrays import TINY, Ints, Mask
from timeflow.panel.matching import listed

_CHANCE = 1e-6  # Genes are neither normal nor independent, so chance reaches far into the tail.
_MISFIT = 4.0  # In robust standard deviations of the log misfit.


def misfits(fit: CourseFit, study: Study) -> Mask:
    """Flag the cells that are far from the profiles at any time."""
    logs = np.log(fit.pseudotimes.misfits + TINY)
    usual = logs[study.groups.of_cell < study.groups.n_control]
    return logs > np.median(usual) + _MISFIT * median_abs_deviation(usual, scale="normal")


def course_doubts(
    fit: CourseFit, study: Study, genes: GroupedGenes, misfit: Mask, column: str
) -> tuple[list[Doubt], Mask]:
    """List the doubts, and flag the cells whose times are not to be taken as they are."""
    groups, times, doubts = study.groups, fit.pseudotimes.summary[:, 0], list(_capture_doubts(genes))
    doubted = misfit.copy()
    if misfit.mean() > UNUSUAL_SHARE:
        message = (
            f"{misfit.sum():,} cells fit nowhere on the course, so their times say little more than their "
            f"captures do. They may be of another kind, or damaged. obs[{column!r}] flags them for removal."
        )
        doubts.append(Doubt("misfit", message))

    def add(kind: str, own: Ints, message: str) -> None:
        labels = listed([study.captures.labels[capture] for capture in study.capture_of_group[own]])
        for group in own:
            doubted[cells := groups.of_cell == group] = True
            stretch = times[cells].min(), times[cells].max()
            doubts.append(Doubt(kind, f"The cells captured at {labels} {message}", "", *stretch))

    turned = np.flatnonzero(fit.posterior.doubts)
    add("direction", turned, "could run either way, and their intervals allow for that.")
    for code, name in enumerate([] if study.conditions is None else study.conditions.categories):
        message = (
            f"in {name!r} lie before, beyond or off the control's course, so speed and lag leave them out. "
            "If they are further on, make this condition the control. See tf.get.conditions(genes=True)."
        )
        add("off course", np.flatnonzero((groups.conditions == code) & ~fit.alignment.overlaps), message)
    if rival := fit.pilot.rival:
        message = (
            f"The cells fit {rival.tree.n_lineages} and {fit.pilot.estimate.tree.n_lineages} lineages about "
            "as well, and their intervals allow for both. If you know which is right, give n_lineages=."
        )
        doubts.append(Doubt("number of lineages", message))
    if fit.posterior.model.priors.times.is_loose:
        message = (
            "Each capture holds cells of most stages, as when progenitors persist. Their order holds, but "
            "the captures hardly tie it to the clock. So intervals are wide, and pseudotimes are not ages."
        )
        doubts.append(Doubt("overlap", message))
    if fit.chains is not None and not len(turned) and fit.chains.max_rhat > GOOD_RHAT:
        message = (
            f"The chains disagree (largest R-hat {fit.chains.max_rhat:.2f}), so more than one ordering fits "
            "these cells. See tf.pl.convergence. A larger n_sweeps may help."
        )
        doubts.append(Doubt("convergence", message))
    return doubts, doubted


def _capture_doubts(genes: GroupedGenes) -> Iterator[Doubt]:
    """Tell if neither the genes as a whole nor any one of them differs between captures."""
    moments = genes.moments[genes.moments.varies]
    surprise = moments.between / moments.variance * moments.sizes.sum()  # χ² by chance.
    freedom = len(moments.sizes) - 1
    p_values = (
        chi2.sf(surprise.sum(), freedom * len(surprise)),
        chi2.sf(surprise.max(), freedom) * len(surprise),
    )
    if moments.sizes.max() > 1 and min(p_values) > _CHANCE:
        yield Doubt(
            "no trajectory",
            "The captures differ no more than by chance, so the order within them means little. Check that "
            "the capture times belong to these cells.",
        )
