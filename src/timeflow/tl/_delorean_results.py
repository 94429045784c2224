"""Lay a DeLorean fit out in the slots of an AnnData."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2

from timeflow.access.checksums import Inputs
from timeflow.access.results import Result
from timeflow.access.study import Study
from timeflow.core.arrays import Floats
from timeflow.core.convergence import GOOD_RHAT
from timeflow.core.gp.fit import Fit
from timeflow.core.gp.inference import HONEST_SHORTFALL
from timeflow.core.gp.mcmc import Chains
from timeflow.core.gp.moments import Expression
from timeflow.keys import DeLoreanKeys
from timeflow.progress import logger
from timeflow.tl._delorean_conditions import condition_tables

_CHANCE = 1e-6  # Genes are neither normal nor independent, so chance reaches far into the tail.


def course_result(
    fit: Fit,
    study: Study,
    fitted: Expression,
    profiled: Expression,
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
    if fit.pilot.branches:
        varm |= {slots.lineage_profiles: profiles.mean, slots.lineage_profiles_sd: profiles.sd}
    var = {
        slots.fitted: np.isin(np.arange(len(fit.peaks)), profiled.chosen),
        slots.psi: profiles.variances[0],
        slots.omega: profiles.variances[1],
        slots.peak: fit.peaks,
    }
    laid_out = {"obs": obs, "obsm": {slots.draws: cells.draws}, "var": var, "varm": varm}
    return Result("delorean", prefix, inputs, laid_out, uns, params)


def _capture_table(fit: Fit, study: Study) -> pd.DataFrame:
    """Describe each capture by its first group, which is the control's if it has one."""
    prior, first = fit.model.priors.times, np.unique(study.capture_of_group, return_index=True)[1]
    columns = {
        "time": study.captures.times,
        "sigma_tau": fit.pilot.clock.spread(prior.centres, prior.sigma)[first],
        "n_cells": np.bincount(study.captures.codes),
        "direction_doubt": fit.pilot.doubts[first],
    }
    return pd.DataFrame(columns, index=study.captures.labels)


def _projection(fit: Fit, study: Study, fitted: Expression, given: dict[str, Any]) -> dict[str, Any]:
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


def warn_if_unreliable(fit: Fit, study: Study) -> None:
    """Say so if a direction is in doubt, or the intervals are likely to be too narrow."""
    chains, shortfall = fit.pseudotimes.chains, fit.pseudotimes.shortfall
    if len(doubted := np.unique(study.capture_of_group[fit.pilot.doubts > 0])):
        logger.warning(
            "The cells of the captures %s could run either way, and their intervals allow for that.",
            [study.captures.labels[capture] for capture in doubted[:20]],
        )
    if chains is not None and not len(doubted) and chains.max_rhat > GOOD_RHAT:
        logger.warning(
            "The chains disagree (largest R-hat %.2f), so more than one ordering fits these cells, and the "
            "intervals may be too narrow. See tf.pl.convergence. A larger n_sweeps may help.",
            chains.max_rhat,
        )
    elif chains is None and shortfall > HONEST_SHORTFALL:
        logger.warning(
            'The variational intervals are about %.0f%% too narrow here. Try inference="mcmc".',
            100 * (1 - (1 + shortfall) ** -0.5),
        )


def warn_if_timeless(genes: Expression) -> None:
    """Say so if neither the genes as a whole nor any one of them differs between captures."""
    moments = genes.moments[genes.moments.varies]
    surprise = moments.between / moments.variance * moments.sizes.sum()  # χ² by chance.
    freedom = len(moments.sizes) - 1
    p_values = (
        chi2.sf(surprise.sum(), freedom * len(surprise)),
        chi2.sf(surprise.max(), freedom) * len(surprise),
    )
    if moments.sizes.max() > 1 and min(p_values) > _CHANCE:
        logger.warning(
            "The captures differ no more than by chance, so the order within them means little. Check that "
            "the capture times belong to these cells."
        )
