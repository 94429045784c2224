"""Hand DeLorean's draws to ArviZ."""

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.course.stored import read_fit
from timeflow.data.slots import entry

if TYPE_CHECKING:
    from xarray import Dataset


def delorean_to_arviz(adata: AnnData, *, key: str = keys.DELOREAN) -> "Dataset":
    """Arrange the stored draws as ArviZ's functions take them. This needs xarray, which ArviZ brings.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    key
        Its `key_added`.

    Returns
    -------
    The posterior, with ``tau``, chain × draw × cell. After MCMC it also holds ``psi`` and ``omega``,
    chain × draw × gene, and the log posterior ``lp``. Variational draws form one chain.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=40)
    >>> tf.tl.delorean(course, "hour", n_sweeps=100)
    >>> tf.tl.delorean_to_arviz(course)["tau"].shape
    (4, 100, 40)
    """
    import xarray

    fit = read_fit(adata, key)
    chains = fit.get("chains")
    draws = np.asarray(entry(adata.obsm, keys.DeLoreanKeys(key).draws, "obsm"))
    tau = draws.T.reshape(len(chains["log_posterior"]) if chains else 1, -1, adata.n_obs)
    steps = {"chain": np.arange(tau.shape[0]), "draw": np.arange(tau.shape[1])}
    posterior = xarray.Dataset({"tau": ([*steps, "cell"], tau)}, steps | {"cell": list(adata.obs_names)})
    if chains:
        posterior.coords["gene"] = list(fit["diagnostics"]["genes"].index)
        posterior["lp"] = (list(steps), chains["log_posterior"])
        for name in ("psi", "omega"):
            posterior[name] = ([*steps, "gene"], np.moveaxis(chains[name], 0, -1))
    return posterior
