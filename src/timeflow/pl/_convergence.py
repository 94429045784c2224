"""Plot whether DeLorean's inference has converged."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys
from timeflow.course.convergence import GOOD_RHAT
from timeflow.course.stored import axis_name, read_fit
from timeflow.data.pseudotimes import read_numbers
from timeflow.get.descriptions import described
from timeflow.pl._colors import PALETTE, distinct_colors
from timeflow.pl._figure import GUIDE, INK, AxesLike, Drawn, finish, label, panels
from timeflow.pl._scatter import Coloring, draw_cells


@described
def convergence(
    adata: AnnData,
    *,
    key: str = keys.DELOREAN,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot the diagnostics of the inference.

    After MCMC there are three panels: each chain's log posterior, each chain's draws of the cell with the
    largest R-hat, and R-hat against the effective sample size of every pseudotime, ψ and ω. Chains should
    overlap, and R-hat should be under the dashed line. After a variational fit there is one panel: the
    evidence bound, which should level off.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.delorean` has run.
    {key}
    {output}

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=40)
    >>> tf.tl.delorean(course, "hour", n_sweeps=100)
    >>> len(tf.pl.convergence(course, show=False))
    3
    """
    fit, slots = read_fit(adata, key), keys.DeLoreanKeys(key)
    if "chains" not in fit:
        axes = panels(1, ax, size=(3.4, 2.4))
        _draw_bound(axes[0], fit)
        return finish(axes, ax, show, save, "convergence")

    genes, log_posterior = fit["diagnostics"]["genes"], fit["chains"]["log_posterior"]
    rhat, ess = read_numbers(adata, slots.rhat), read_numbers(adata, slots.ess)
    worst = int(rhat.argmax())
    draws = adata.obsm[slots.draws][worst].reshape(log_posterior.shape)
    kinds = np.repeat([0, 1, 2], [adata.n_obs, len(genes), len(genes)])
    coloring = Coloring(kinds, [INK, *PALETTE[4:6]], ["pseudotime", "ψ", "ω"])

    axes = panels(3, ax, size=(3.0, 2.3))
    for panel, traces in zip(axes, (log_posterior, draws), strict=False):
        for trace, color in zip(traces, distinct_colors(len(traces)), strict=True):
            panel.plot(trace, color=color, linewidth=0.5, alpha=0.8)
    label(axes[0], x="draw", y="log posterior", title=f"{len(draws)} chains")
    label(axes[1], x="draw", y=axis_name(fit), title=f"worst cell: {adata.obs_names[worst]}")
    across = np.r_[ess, genes["ess_psi"], genes["ess_omega"]]
    up = np.r_[rhat, genes["rhat_psi"], genes["rhat_omega"]]
    draw_cells(axes[2], across, up, coloring)
    axes[2].axhline(GOOD_RHAT, color=GUIDE, linestyle="dashed", linewidth=0.8)
    label(axes[2], x="effective sample size", y="R-hat", title=f"largest R-hat: {up.max():.3f}")
    coloring.explain(axes, ax)
    return finish(axes, ax, show, save, "convergence")


def _draw_bound(panel: Axes, fit: Mapping[str, Any]) -> None:
    bounds = fit["diagnostics"]["bounds"]
    per_cell = (bounds - bounds[0]) / fit["captures"]["n_cells"].sum()
    panel.plot(np.arange(1, len(bounds) + 1), per_cell, color=PALETTE[0], marker=".", markersize=3)
    panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    label(panel, x="step", y="gain in the bound, per cell", title="variational fit")
