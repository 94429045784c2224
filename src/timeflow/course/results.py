"""Lay a DeLorean fit out in the slots of an AnnData, with its conditions and lineages."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.stats import false_discovery_control

from timeflow import keys
from timeflow.course.branches import LAST_SHARE
from timeflow.course.conditions import Pace, interval_and_p, pace
from timeflow.course.differences import Differences, differences
from timeflow.course.doubts import course_doubts, misfits
from timeflow.course.features import temporal_components
from timeflow.course.fit import CourseFit
from timeflow.course.mcmc import Chains
from timeflow.course.moments import GroupedGenes
from timeflow.course.pilot import ModelSettings
from timeflow.course.placement import informed_share, open_fates
from timeflow.course.study import Study
from timeflow.data.checksums import Inputs
from timeflow.data.records import Result
from timeflow.keys import DeLoreanKeys
from timeflow.numerics.arrays import Floats, inspected_rows
from timeflow.numerics.groups import group_means
from timeflow.ordering.tree.fates import Fates
from timeflow.ordering.tree.forest import Guide
from timeflow.ordering.tree.results import check_count, lineage_result, read_guides, require_count
from timeflow.panel.markers import marker_names
from timeflow.trajectory.topology import Topology

_LEVEL = 0.95
_GENE_COLUMNS = ["difference", "capture", "p_value", "p_adjusted"]


def condition_tables(
    fit: CourseFit, study: Study, genes: GroupedGenes, names: list[str]
) -> dict[str, pd.DataFrame]:
    """Give the samples' ``stages``, and the pace and the ``differences`` of any ``conditions``."""
    if study.conditions is None:
        return {}
    groups, prior, clock = study.groups, fit.alignment.prior, fit.pilot.clock
    replicates = study.replicates
    if replicates is None:
        replicates = pd.Categorical.from_codes(np.zeros_like(groups.of_cell), [""])
    n_replicates = len(replicates.categories)
    pairs, sample = np.unique(groups.of_cell * n_replicates + replicates.codes, return_inverse=True)
    group, replicate = np.divmod(pairs, n_replicates)
    # Posterior means are shrunk towards their group's, by the share that the cells leave to the prior.
    (mean, sd), sizes = fit.readings.T, np.bincount(sample)
    informed = group_means(informed_share(sd, prior.sigma[groups.of_cell]), groups.of_cell)[group] + 1 / sizes
    usual = group_means(mean, groups.of_cell)[group]
    readings = usual + (group_means(mean, sample) - usual) / np.minimum(informed, 1)
    errors = clock.spread(readings, prior.sigma[group] / (informed * sizes) ** 0.5)
    stages, overlaps = clock.time(readings), fit.alignment.overlaps[group]
    condition, captures = groups.conditions[group], groups.captures[group]

    rows, tests, apart = [], [], differences(fit, genes, sample, group)
    unit = "replicates" if len(group) > len(groups.captures) else "cells"
    for code, name in enumerate(study.conditions.categories[1:], start=1):
        own = np.isin(condition, [0, code]) & overlaps
        first, found = (
            captures[condition == code].min(),
            Pace(np.full(2, np.nan), np.full(2, np.nan), np.inf, ""),
        )
        if len(np.unique(captures[own & (condition == code)])) > 1:
            found = pace(
                stages[own] - first,
                errors[own],
                captures[own] - first,
                replicate[own],
                condition[own] == code,
            )
        row = {"condition": name, "control": study.conditions.categories[0]}
        for measure, value, half, p in zip(
            ["speed", "lag"], found.estimate, *interval_and_p(found, _LEVEL), strict=True
        ):
            row |= {measure: value, f"{measure}_lower": value - half, f"{measure}_upper": value + half}
            row[f"{measure}_p_value"] = p
        rows.append(row | {"errors_from": found.unit})
        tested = (groups.conditions == code) & fit.alignment.in_range
        test = _gene_table(Differences(*(part[tested] for part in apart)), groups.captures[tested])
        tests.append(pd.DataFrame({"condition": name, "gene": names, **test, "errors_from": unit}))
        tests[-1] = tests[-1].sort_values("p_value", kind="stable")
    table = {
        "condition": study.conditions.categories[condition],
        "sample": replicates.categories[replicate],
        "capture": captures,
        "stage": stages,
        "n_cells": sizes,
        "overlaps": overlaps,
    }
    tables = pd.DataFrame(rows), pd.DataFrame(table), pd.concat(tests, ignore_index=True)
    return dict(zip(["conditions", "stages", "differences"], tables, strict=True))


def _gene_table(apart: Differences, captures: Floats) -> dict[str, Floats]:
    """Combine the captures of each gene by Simes's rule, and adjust over the genes."""
    columns = np.full((len(_GENE_COLUMNS), apart.size.shape[1]), np.nan)
    size, capture, p_values, adjusted = columns
    if len(captures) and len(genes := np.flatnonzero(np.isfinite(apart.p_values).all(axis=0))):
        clearest = apart.p_values[:, genes].argmin(axis=0)
        size[genes], capture[genes] = apart.size[clearest, genes], captures[clearest]
        ranks = np.arange(len(captures))[:, None] + 1
        p_values[genes] = np.min(np.sort(apart.p_values[:, genes], axis=0) * len(captures) / ranks, axis=0)
        adjusted[genes] = false_discovery_control(p_values[genes])
    return dict(zip(_GENE_COLUMNS, columns, strict=True))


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
        fit.posterior.model.priors,
        fit.chains,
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
        "n_basis": fit.posterior.model.basis.shape[1],
        "n_bins": len(fit.posterior.model.edges) - 1,
        "log_psi_prior": np.array([priors.variances.mean[0], priors.variances.sd[0]]),
        "log_omega_prior": np.array([priors.variances.mean[1], priors.variances.sd[1]]),
        "depth": None if depths is None else float(np.median(depths)),
    }
    features = [names[column] for column in fitted.chosen]
    uns: dict[str, Any] = condition_tables(fit, study, profiled, list(inputs.var)) | {
        "grid": fit.grid,
        "captures": _capture_table(fit, study),
        "diagnostics": {"bounds": fit.posterior.bounds},
        "features": names if given["use_rep"] else features,
        "course": vars(fit.course),
        "projection": _projection(fit, study, fitted, given),
    }
    if chains is not None:
        obs |= dict(zip((slots.pseudotime_best, slots.rhat, slots.ess), cells.sampled.T, strict=True))
        components = [f"component {i + 1}" for i in range(fit.pilot.loadings.shape[1])]
        uns["diagnostics"] |= _chain_diagnostics(
            chains, components if given["noise"] == "shared" else features
        )
        psi, omega = np.exp(chains.log_variances)
        uns["chains"] = {"psi": psi, "omega": omega, "log_posterior": chains.log_posterior}
    profiles, shares = fit.profiles, fit.course.shares.astype(np.float32)
    varm: dict[str, Floats] = {slots.profile: profiles.mean @ shares, slots.profile_sd: profiles.sd @ shares}
    if len(shares) > 1:
        varm |= {slots.lineage_profiles: profiles.mean, slots.lineage_profiles_sd: profiles.sd}
    var = {
        slots.fitted: np.isin(np.arange(len(fit.peaks)), profiled.chosen),
        slots.psi: profiles.variances[0],
        slots.omega: profiles.variances[1],
        slots.peak: fit.peaks,
    }
    misfit = obs[slots.misfit] = misfits(fit, study)
    doubts, obs[keys.Keys(prefix).doubted] = course_doubts(fit, study, fitted, misfit, slots.misfit)
    laid_out = {"obs": obs, "obsm": {slots.draws: cells.draws}, "var": var, "varm": varm}
    return Result("delorean", prefix, inputs, laid_out, uns, params, doubts)


def _capture_table(fit: CourseFit, study: Study) -> pd.DataFrame:
    """Describe each capture by its first group, which is the control's if it has one."""
    prior, first = fit.alignment.prior, np.unique(study.capture_of_group, return_index=True)[1]
    columns = {
        "time": study.captures.times,
        "sigma_tau": fit.pilot.clock.spread(prior.centres, prior.sigma)[first],
        "n_cells": np.bincount(study.captures.codes),
        "direction_doubt": np.pad(fit.posterior.doubts, (0, len(prior.sigma)))[first],
        "strays": prior.strays.sum(axis=1)[first],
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
        ("condition", study.conditions, group_means(fit.alignment.offsets, study.groups.conditions)),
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
        "genes": pd.DataFrame(
            chains.gene_diagnostics.reshape(len(columns), -1).T, index=names, columns=columns
        ),
    }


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
    tree, clock, time = fit.posterior.model.priors.kernel.tree, fit.pilot.clock, fit.pseudotimes.summary[:, 0]
    require_count(settings.n_lineages or len(settings.guides), tree.n_lineages)
    if tree.n_lineages == 1 and not settings.guides:
        return []
    probabilities, masks = open_fates(fit.pseudotimes.fates, fit.course.shares)
    tips = []
    for lineage, probability in enumerate(fit.pseudotimes.fates.T):
        own = np.flatnonzero(probability >= probability.max() / 2)
        tips.append(own[time[own] >= np.quantile(time[own], 1 - LAST_SHARE)])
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
