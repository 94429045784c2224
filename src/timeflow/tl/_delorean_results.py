"""Lay a DeLorean fit out in the slots of an AnnData."""

from typing import Any

import numpy as np
import pandas as pd

from timeflow.access.captures import Captures
from timeflow.access.checksums import Inputs
from timeflow.access.results import Result
from timeflow.core.arrays import Ints
from timeflow.core.convergence import GOOD_RHAT
from timeflow.core.gp.fit import Fit
from timeflow.core.gp.inference import HONEST_SHORTFALL
from timeflow.core.gp.mcmc import Chains
from timeflow.keys import DeLoreanKeys
from timeflow.progress import logger


def result(
    fit: Fit,
    captures: Captures,
    genes: Ints,
    names: list[str],
    source: dict[str, Any],
    inputs: Inputs,
    slots: DeLoreanKeys,
) -> Result:
    """`genes` are the fitted columns, and `names` name what was fitted."""
    cells, priors, chains = fit.pseudotimes, fit.priors, fit.pseudotimes.chains
    columns = [slots.pseudotime, slots.pseudotime_sd, slots.pseudotime_lower, slots.pseudotime_upper]
    obs = dict(zip(columns, cells.summary.T, strict=True)) | {slots.capture: captures.times[captures.codes]}
    params = source | {
        "unit": captures.unit,
        "inference": "variational" if chains is None else "mcmc",
        "length_scale": priors.kernel.length_scale,
        "period": priors.kernel.period,
        "truncate": priors.times.truncate,
        "n_basis": cells.rank,
        "n_bins": len(cells.edges) - 1,
        "log_psi_prior": np.array([priors.variances.mean[0], priors.variances.sd[0]]),
        "log_omega_prior": np.array([priors.variances.mean[1], priors.variances.sd[1]]),
    }
    table = {"time": captures.times, "sigma_tau": priors.times.sigma, "n_cells": np.bincount(captures.codes)}
    uns: dict[str, Any] = {
        "grid": fit.grid,
        "captures": pd.DataFrame(table, index=captures.labels),
        "diagnostics": {"bounds": cells.bounds, "shortfall": cells.shortfall},
    }
    if chains is not None:
        obs |= {
            slots.pseudotime_best: chains.best,
            slots.rhat: chains.diagnostics[0],
            slots.ess: chains.diagnostics[1],
        }
        uns["diagnostics"] |= _chain_diagnostics(chains, names)
        psi, omega = np.exp(chains.log_variances)
        uns["chains"] = {"psi": psi, "omega": omega, "log_posterior": chains.log_posterior}
    laid_out = {
        "obs": obs,
        "obsm": {slots.draws: cells.draws},
        "var": {
            slots.fitted: np.isin(np.arange(len(fit.peaks)), genes),
            slots.psi: fit.profiles.variances[0],
            slots.omega: fit.profiles.variances[1],
            slots.peak: fit.peaks,
        },
        "varm": {
            slots.profile: fit.profiles.mean.astype(np.float32),
            slots.profile_sd: fit.profiles.sd.astype(np.float32),
        },
    }
    return Result("delorean", slots.prefix, inputs, laid_out, uns, params)


def _chain_diagnostics(chains: Chains, names: list[str]) -> dict[str, Any]:
    columns = ["rhat_psi", "rhat_omega", "ess_psi", "ess_omega"]
    return {
        "max_rhat": chains.max_rhat,
        "min_ess": chains.min_ess,
        "n_sweeps": chains.n_sweeps,
        "n_restarts": chains.n_restarts,
        "genes": pd.DataFrame(chains.gene_diagnostics.reshape(4, -1).T, index=names, columns=columns),
    }


def warn_if_unreliable(fit: Fit) -> None:
    """Say so if the intervals are likely to be too narrow."""
    chains, shortfall = fit.pseudotimes.chains, fit.pseudotimes.shortfall
    if chains is not None and chains.max_rhat > GOOD_RHAT:
        logger.warning(
            "The chains disagree (largest R-hat %.2f), so more than one ordering fits these cells, and the "
            "intervals may be too narrow. See tf.pl.convergence. Fitting one lineage at a time, "
            "tf.pp.cell_sizes, or a larger n_sweeps may help.",
            chains.max_rhat,
        )
    elif chains is None and shortfall > HONEST_SHORTFALL:
        logger.warning(
            'The variational intervals are about %.0f%% too narrow here. Try inference="mcmc".',
            100 * (1 - (1 + shortfall) ** -0.5),
        )
