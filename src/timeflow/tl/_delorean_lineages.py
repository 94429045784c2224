"""Read the terminal states of a time course, and name and store its lineages."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.lineage_results import lineage_result
from timeflow.access.results import Result
from timeflow.core.arrays import inspected_rows
from timeflow.core.gp.branches import branch_masks
from timeflow.core.gp.components import temporal_components
from timeflow.core.gp.fit import Fit
from timeflow.core.gp.moments import Expression
from timeflow.core.gp.pilot import Settings
from timeflow.core.lineages.fates import Fates, Guide
from timeflow.cytometry.naming import marker_names
from timeflow.tl._lineage_guides import check_count, read_guides, require_count

_LAST_SHARE = 0.2  # A lineage ends in this share of its own cells.


def course_guides(
    adata: AnnData,
    terminals: Any,
    n_lineages: int | None,
    period: float | None,
    genes: Expression,
    layer: str | None,
) -> tuple[list[str] | None, list[Guide]]:
    """Give the lineages' names, if they have any, and a guide for each terminal state."""
    check_count(n_lineages, terminals)
    if period is not None and (terminals is not None or (n_lineages or 1) > 1):
        raise ValueError("A cycle has no branches. Leave out period=, or terminals= and n_lineages=.")
    if terminals is None:
        return None, []
    sample = genes.centred(np.arange(adata.n_obs)[inspected_rows(adata.n_obs)])
    points = genes.projected(temporal_components(sample, genes.moments[genes.chosen]))
    return read_guides(adata, terminals, None, None, points, layer, None)


def course_lineages(
    adata: AnnData, fit: Fit, settings: Settings, names: list[str] | None, prefix: str
) -> list[Result]:
    """Give the result of :func:`lineages`, if the course has any."""
    branches, clock, time = fit.pilot.branches, fit.pilot.clock, fit.pseudotimes.summary[:, 0]
    require_count(settings.n_lineages or len(settings.guides), len(branches.support) if branches else 1)
    if branches is None:
        return []
    probabilities = fit.pseudotimes.fates.astype(np.float64)
    masks = branch_masks(probabilities, fit.course.shares)
    tips = []
    for lineage, probability in enumerate(probabilities.T):
        own = np.flatnonzero(probability >= probability.max() / 2)
        tips.append(own[time[own] >= np.quantile(time[own], 1 - _LAST_SHARE)])
        if settings.guides:
            masks[settings.guides[lineage].end, lineage] = True
    if not names:
        ends = np.searchsorted(fit.grid, [np.median(time[tip]) for tip in tips]).clip(max=len(fit.grid) - 1)
        levels, start = (
            np.nan_to_num(fit.profiles.mean),
            np.searchsorted(fit.grid, clock.time(fit.course.centres[0])),
        )
        names = marker_names(
            levels[:, ends, np.arange(len(tips))].T, levels[:, start, 0], list(adata.var_names)
        )
    # The trees saw rough times, so their outer ends are moved to those of the fit.
    segments = [
        replace(
            segment,
            start=time.min() if segment.parent is None else float(clock.time(np.array(segment.start))),
            end=time[tips[segment.lineages[0]]].max()
            if len(segment.lineages) == 1
            else float(clock.time(np.array(segment.end))),
        )
        for segment in branches.segments
    ]
    fates = Fates(
        probabilities,
        masks,
        np.zeros(adata.n_obs, bool),
        np.zeros((0, len(tips))),
        branches.support,
        segments,
    )
    params = {"n_lineages": settings.n_lineages}
    return [lineage_result(adata.obs_names, time, keys.Keys(prefix), fates, tips, names, params)]
