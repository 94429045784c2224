"""Lay a DeLorean fit out in the slots of an AnnData, with its conditions and lineages."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.stats import chi2

from timeflow import keys
from timeflow.course.branches import open_fates
from timeflow.course.conditions import interval_and_p, pace
from timeflow.course.convergence import GOOD_RHAT
from timeflow.course.fit import CourseFit
from timeflow.course.inference import HONEST_SHORTFALL
from timeflow.course.mcmc import Chains
from timeflow.course.moments import GroupedGenes
from timeflow.course.pilot import ModelSettings, temporal_components
from timeflow.course.study import Study
from timeflow.data.checksums import Inputs
from timeflow.data.doubts import Doubt
from timeflow.data.records import Result
from timeflow.keys import DeLoreanKeys
from timeflow.numerics.arrays import Floats, inspected_rows
from timeflow.ordering.tree.fates import Fates
from timeflow.ordering.tree.forest import Guide
from timeflow.ordering.tree.results import check_count, lineage_result, read_guides, require_count
from timeflow.panel.markers import marker_names
from timeflow.trajectory.topology import Topology

_LEVEL = 0.95
_CHANCE = 1e-6  # Genes are neither normal nor independent, so chance reaches far into the tail.
_LAST_SHARE = 0.2  # A lineage ends in this share of its own cells.


def condition_tables(fit: CourseFit, study: Study) -> dict[str, pd.DataFrame]:
    """Give the ``stages`` of the samples and the pace of the ``conditions``, if there are any."""
    if study.conditions is None:
        return {}
    groups, prior, clock = study.groups, fit.model.priors.times, fit.pilot.clock
    replicates = study.replicates
    if replicates is None:
        replicates = pd.Categorical.from_codes(np.zeros_like(groups.of_cell), [""])
    n_replicates = len(replicates.categories)
    pairs, sample = np.unique(groups.of_cell * n_replicates + replicates.codes, return_inverse=True)
    (group, replicate), (offsets, informed) = np.divmod(pairs, n_replicates), fit.evidence
    usual = (np.bincount(groups.of_cell, informed) / np.bincount(groups.of_cell))[group]
    counts = usual * np.bincount(sample)
    readings = prior.centres[group] + np.bincount(sample, offsets) / counts
    stages, errors = clock.time(readings), clock.spread(readings, prior.sigma[group] / counts**0.5)
    condition, captures = groups.conditions[group], groups.captures[group]

    rows = []
    for code, name in enumerate(study.conditions.categories[1:], start=1):
        own = np.isin(condition, [0, code])
        found = pace(stages[own], errors[own], captures[own], replicate[own], condition[own] == code)
        row = {"condition": name, "control": study.conditions.categories[0]}
        for measure, value, half, p in zip(
            ["speed", "lag"], found.estimate, *interval_and_p(found, _LEVEL), strict=True
        ):
            row |= {measure: value, f"{measure}_lower": value - half, f"{measure}_upper": value + half}
            row[f"{measure}_p_value"] = p
        rows.append(row | {"errors_from": found.unit})
    table = {
        "condition": study.conditions.categories[condition],
        "sample": replicates.categories[replicate],
        "capture": captures,
        "stage": stages,
        "n_cells": np.bincount(sample),
    }
    return {"conditions": pd.DataFrame(rows), "stages": pd.DataFrame(table)}


def course_result(
    fit: CourseFit,
    study: Study,
    fitted: GroupedGenes,
    profiled: GroupedGenes,
    names: list[str],
    depths: Floats | None,
    given: dict[str, Any],
    inputs: Inputs,
    prefix: str,
) -> Result:
    """`names` are those of the columns of `fitted`, and `depths` the totals of raw counts."""
    cells, priors, chains, slots = (
        fit.pseudotimes,
        fit.model.priors,
        fit.pseudotimes.chains,
        DeLoreanKeys(prefix),
    )
    obs = dict(zip(slots.summary, cells.summary.T, strict=True))
    obs[slots.capture] = study.captures.times[study.captures.codes]
    if len(profiled.chosen):
        obs[slots.cell_size] = (
            fit.cell_sizes(profiled) if depths is None else np.log(depths / np.median(depths))
        )
    params = given | {
        "unit": study.captures.unit,
        "inference": "variational" if chains is None else "mcmc",
        "length_scale": priors.kernel.length_scale,
        "period": priors.kernel.period,
        "truncate": priors.times.truncate,
        "n_basis": fit.model.basis.shape[1],
        "n_bins": len(fit.model.edges) - 1,
        "log_psi_prior": np.array([priors.variances.mean[0], priors.variances.sd[0]]),
        "log_omega_prior": np.array([priors.variances.mean[1], priors.variances.sd[1]]),
        "depth": None if depths is None else float(np.median(depths)),
    }
    features = [names[column] for column in fitted.chosen]
    uns: dict[str, Any] = condition_tables(fit, study) | {
        "grid": fit.grid,
        "captures": _capture_table(fit, study),
        "diagnostics": {"bounds": cells.bounds, "shortfall": cells.shortfall},
        "features": names if given["use_rep"] else features,
        "course": vars(fit.course),
        "projection": _projection(fit, study, fitted, given),
    }
    if chains is not None:
        obs |= {
            slots.pseudotime_best: chains.best,
            slots.rhat: chains.diagnostics[0],
            slots.ess: chains.diagnostics[1],
        }
        components = [f"component {i + 1}" for i in range(fit.pilot.loadings.shape[1])]
        uns["diagnostics"] |= _chain_diagnostics(
            chains, components if given["noise"] == "shared" else features
        )
        psi, omega = np.exp(chains.log_variances)
        uns["chains"] = {"psi": psi, "omega": omega, "log_posterior": chains.log_posterior}
    profiles, shares = fit.profiles, fit.course.shares.astype(np.float32)
    varm: dict[str, Floats] = {slots.profile: profiles.mean @ shares, slots.profile_sd: profiles.sd @ shares}
    if fit.pilot.tree:
        varm |= {slots.lineage_profiles: profiles.mean, slots.lineage_profiles_sd: profiles.sd}
    var = {
        slots.fitted: np.isin(np.arange(len(fit.peaks)), profiled.chosen),
        slots.psi: profiles.variances[0],
        slots.omega: profiles.variances[1],
        slots.peak: fit.peaks,
    }
    laid_out = {"obs": obs, "obsm": {slots.draws: cells.draws}, "var": var, "varm": varm}
    doubts = [*_capture_doubts(fitted), *_inference_doubts(fit, study)]
    return Result("delorean", prefix, inputs, laid_out, uns, params, doubts)


def _capture_table(fit: CourseFit, study: Study) -> pd.DataFrame:
    """Describe each capture by its first group, which is the control's if it has one."""
    prior, first = fit.model.priors.times, np.unique(study.capture_of_group, return_index=True)[1]
    columns = {
        "time": study.captures.times,
        "sigma_tau": fit.pilot.clock.spread(prior.centres, prior.sigma)[first],
        "n_cells": np.bincount(study.captures.codes),
        "direction_doubt": fit.pilot.doubts[first],
    }
    return pd.DataFrame(columns, index=study.captures.labels)


def _projection(fit: CourseFit, study: Study, fitted: GroupedGenes, given: dict[str, Any]) -> dict[str, Any]:
    """Give what turns new cells into features: from the chosen genes, or from a whole embedding."""
    chosen, loadings, whole = fitted.chosen, fit.pilot.loadings, bool(given["use_rep"])
    widened = np.zeros((fitted.matrix.shape[1] if whole else len(chosen), loadings.shape[1]), np.float32)
    widened[chosen if whole else slice(None)] = loadings
    stored: dict[str, Any] = {"loadings": widened, "origin": fitted.moments.mean[chosen] @ loadings}
    for kind, labels, offsets in (
        ("batch", study.batches, fitted.offsets[:, chosen] @ loadings),
        ("condition", study.conditions, fit.pilot.shifts),
    ):
        if labels is not None:
            stored[kind] = {
                "key": given[f"{kind}_key"],
                "labels": list(labels.categories),
                "offsets": offsets,
            }
    return stored


def _chain_diagnostics(chains: Chains, names: list[str]) -> dict[str, Any]:
    columns = ["rhat_psi", "rhat_omega", "ess_psi", "ess_omega"]
    return {
        "max_rhat": chains.max_rhat,
        "min_ess": chains.min_ess,
        "n_sweeps": chains.n_sweeps,
        "n_restarts": chains.n_restarts,
        "genes": pd.DataFrame(chains.gene_diagnostics.reshape(4, -1).T, index=names, columns=columns),
    }


def _inference_doubts(fit: CourseFit, study: Study) -> Iterator[Doubt]:
    """Tell if a direction is in doubt, or the intervals are likely to be too narrow."""
    chains, shortfall = fit.pseudotimes.chains, fit.pseudotimes.shortfall
    doubted = np.unique(study.capture_of_group[fit.pilot.doubts > 0])
    labels = [study.captures.labels[capture] for capture in doubted[:20]]
    for capture in doubted:
        times = fit.pseudotimes.summary[study.captures.codes == capture, 0]
        message = (
            f"The cells of the captures {labels} could run either way, and their intervals allow for that."
        )
        yield Doubt("direction", message, "", times.min(), times.max())
    if chains is not None and not len(doubted) and chains.max_rhat > GOOD_RHAT:
        yield Doubt(
            "convergence",
            f"The chains disagree (largest R-hat {chains.max_rhat:.2f}), so more than one ordering fits "
            "these cells, and the intervals may be too narrow. See tf.pl.convergence. A larger n_sweeps may "
            "help.",
        )
    elif chains is None and shortfall > HONEST_SHORTFALL:
        yield Doubt(
            "narrow intervals",
            f"The variational intervals are about {1 - (1 + shortfall) ** -0.5:.0%} too narrow here. "
            'Try inference="mcmc".',
        )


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


def course_guides(
    adata: AnnData,
    terminals: Any,
    n_lineages: int | None,
    period: float | None,
    genes: GroupedGenes,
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
    adata: AnnData, fit: CourseFit, settings: ModelSettings, names: list[str] | None, prefix: str
) -> list[Result]:
    """Give the result of :func:`lineages`, if the course has any."""
    tree, clock, time = fit.pilot.tree, fit.pilot.clock, fit.pseudotimes.summary[:, 0]
    require_count(settings.n_lineages or len(settings.guides), tree.n_lineages if tree else 1)
    if tree is None:
        return []
    probabilities, masks = open_fates(fit.pseudotimes.fates, fit.course.shares)
    tips = []
    for lineage, probability in enumerate(fit.pseudotimes.fates.T):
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
        segment._replace(
            start=time.min() if segment.parent < 0 else float(clock.time(np.array(segment.start))),
            end=time[tips[segment.lineages[0]]].max()
            if len(segment.lineages) == 1
            else float(clock.time(np.array(segment.end))),
        )
        for segment in tree
    ]
    fates = Fates(
        probabilities, masks, np.zeros(adata.n_obs, bool), np.zeros((0, len(tips))), Topology(tuple(segments))
    )
    params = {"n_lineages": settings.n_lineages}
    return [lineage_result(adata, time, keys.Keys(prefix), fates, tips, names, params)]
