"""DeLorean: Bayesian pseudotime from capture times."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from timeflow import keys
from timeflow.access.captures import Captures, read_captures
from timeflow.access.checksums import Inputs
from timeflow.access.genes import GeneChoice, choose_genes, find_genes, read_genes, summarised
from timeflow.access.inputs import MAX_FEATURES, Source, expression, read_features
from timeflow.access.results import store
from timeflow.core.arrays import Seed
from timeflow.core.gp.fit import fit
from timeflow.core.gp.inference import MAX_SAMPLED_CELLS, Inference, Method
from timeflow.core.gp.kernel import MAX_RANK, Kernel
from timeflow.core.gp.moments import Expression
from timeflow.core.gp.priors import WIDEST_TRUNCATION, TimePrior, default_sigma
from timeflow.core.torch_threads import one_thread
from timeflow.progress import logged
from timeflow.tl._delorean_results import result, warn_if_unreliable

_FEWEST_CELLS = 3
_FEWEST_SWEEPS = 20
_MOST_CELLS_ON_ONE_THREAD = 20_000
_MOST_SIGMAS_FROM_ZERO = 1e5  # Draws are stored in single precision.


def delorean(
    adata: AnnData,
    capture_key: str,
    *,
    genes: GeneChoice = None,
    n_genes: int = 100,
    layer: str | None = None,
    use_rep: str | None = None,
    sigma_tau: float | Sequence[float] | Mapping[Any, float] | None = None,
    length_scale: float | None = None,
    period: float | None = None,
    truncate: float | None = 3.0,
    n_basis: int | None = None,
    inference: Inference = "auto",
    n_chains: int = 4,
    n_sweeps: int | None = None,
    key_added: str = keys.DELOREAN,
    rng: Seed = 0,
    device: str | torch.device = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's pseudotime, with its uncertainty, from the time at which it was captured.

    This is the model of Reid and Wernisch (2016). A cell's pseudotime has a normal prior around its
    capture time. Each gene follows a smooth profile over pseudotime, a Gaussian process with variance ψ,
    and is measured with noise of variance ω. All times are in the units of the capture times.

    Parameters
    ----------
    adata
        Expression on a log scale. See :func:`timeflow.pp.cell_sizes` for data in which cells differ in size.
    capture_key
        The ``obs`` column of capture times: numbers, text such as ``"24h"``, ``"D2"`` or ``"E7.5"``, dates,
        or ordered categories, which count as 0, 1, 2 and so on.
    genes
        The genes to fit the pseudotimes to: names, a boolean mask, or a boolean ``var`` column.
        Constant genes are left out. All genes get profiles.
    n_genes
        Without `genes`, fit this many: those that differ most between captures, by one-way ANOVA.
    layer
        Use this layer instead of ``X``.
    use_rep
        Fit the pseudotimes to this ``obsm`` entry, such as ``"X_pca"``, instead of to genes.
    sigma_tau
        How far cells stray from their capture time, as a standard deviation: one number, one for each
        capture in order, or ``{capture: number}``. By default, half the mean gap to the adjacent captures.
    length_scale
        The time over which profiles change. By default it is a quarter of the range of the capture times,
        and shorter where captures are closer together. With a `period`, it is half of that.
    period
        Make the profiles repeat with this period. Pseudotimes are not wrapped.
    truncate
        Cells stay within this many `sigma_tau` of their capture time. None gives the paper's prior.
    n_basis
        The number of functions that make up a profile, at most 128. By default it grows with the cells.
    inference
        ``"mcmc"``, ``"variational"``, or ``"auto"``, which samples when there are so few cells that
        variational intervals would be too narrow.
    n_chains
        The number of MCMC chains.
    n_sweeps
        The length of each chain after warm-up. By default it grows from 500 to 8,000 until R-hat is good.
    key_added
        The prefix of the results.
    rng
        A seed or generator.
    device
        The torch device.
    copy
        Return a changed copy instead of changing `adata`.

    Returns
    -------
    None, or the copy. The slots written are:

    ``obs["delorean_pseudotime"]``, with ``_sd``, ``_lower`` and ``_upper``
        The posterior mean, standard deviation and 90% interval.
    ``obs["delorean_capture"]``
        The capture time as a number.
    ``obs["delorean_pseudotime_best"]``, ``obs["delorean_rhat"]``, ``obs["delorean_ess"]``
        With MCMC only: the most probable draw, R-hat and the effective sample size.
    ``obsm["delorean_draws"]``
        Up to 1,000 draws of the pseudotimes, and fewer from 20,000 cells on.
    ``var["delorean_fitted"]``, ``var["delorean_psi"]``, ``var["delorean_omega"]``, ``var["delorean_peak"]``
        Whether a gene informed the pseudotimes, its temporal variance, its noise, and when it peaks.
        Without a `period`, the outermost 5% of cells at each end, or 50 if that is fewer, hold no peak.
    ``varm["delorean_profile"]``, ``varm["delorean_profile_sd"]``
        Each profile's posterior mean and standard deviation, at the times ``uns["delorean"]["grid"]``.
    ``uns["delorean"]``
        The ``grid``, the table of ``captures``, the ``params`` and the ``diagnostics``.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=1_000)
    >>> tf.tl.delorean(course, capture_key="hour", inference="variational")
    >>> bool(course.obs["delorean_pseudotime"].corr(course.obs["true_time"]) > 0.98)
    True
    """
    with logged("delorean"):
        method = _method(inference, n_chains, n_sweeps, adata.n_obs)
        captures = read_captures(adata, capture_key)
        if len(captures.times) < 2:
            raise ValueError(
                f"All cells have the same capture time, {captures.labels[0]}, and DeLorean needs two. "
                "For a single snapshot, use tf.tl.pseudotime."
            )
        _require_positive(length_scale=length_scale, period=period, n_genes=n_genes)
        prior = _time_prior(captures, sigma_tau, truncate)
        kernel = Kernel.for_captures(captures.times, length_scale, period)
        if n_basis is not None and not 2 <= n_basis <= MAX_RANK:
            raise ValueError(f"n_basis must be from 2 to {MAX_RANK}, not {n_basis}.")
        evidence, profiled = _expression(adata, captures, genes, n_genes, layer, use_rep)
        with one_thread() if adata.n_obs <= _MOST_CELLS_ON_ONE_THREAD else nullcontext():
            generator = np.random.default_rng(rng)
            fitted = fit(
                evidence, profiled, captures.codes, prior, kernel, n_basis, method, generator, device
            )
        warn_if_unreliable(fitted)

        slots = keys.DeLoreanKeys(key_added)
        source = {"capture_key": capture_key, "layer": layer, "use_rep": use_rep}
        names = (
            adata.var_names[profiled.chosen]
            if use_rep is None
            else [f"{use_rep}[{i}]" for i in evidence.chosen]
        )
        embedding = [use_rep] if use_rep not in (None, "X") else []
        inputs = Inputs(layer or "", list(adata.var_names), [capture_key], embedding)
        adata = store(
            adata, result(fitted, captures, profiled.chosen, list(names), source, inputs, slots), copy=copy
        )
    return adata if copy else None


def _method(inference: Inference, n_chains: int, n_sweeps: int | None, n_cells: int) -> Method:
    if inference not in get_args(Inference):
        raise ValueError(f"inference must be one of {get_args(Inference)}, not {inference!r}.")
    if n_chains < 2 or (n_sweeps is not None and n_sweeps < _FEWEST_SWEEPS):
        raise ValueError(f"R-hat needs n_chains of at least 2, and n_sweeps of at least {_FEWEST_SWEEPS}.")
    if n_cells < _FEWEST_CELLS:
        raise ValueError(f"DeLorean needs at least {_FEWEST_CELLS} cells, and adata has {n_cells}.")
    if inference == "mcmc" and n_cells > MAX_SAMPLED_CELLS:
        raise ValueError(
            f"MCMC is limited to {MAX_SAMPLED_CELLS:,} cells, and adata has {n_cells:,}. "
            'Use inference="variational", which is accurate with this many.'
        )
    return Method(inference, n_chains, n_sweeps)


def _time_prior(captures: Captures, sigma_tau: Any, truncate: float | None) -> TimePrior:
    sigma = default_sigma(captures.times)
    if sigma_tau is not None:
        sigma = captures.per_capture(sigma_tau, sigma)
    _require_positive(sigma_tau=sigma, truncate=truncate)
    if np.any(np.abs(captures.times) > _MOST_SIGMAS_FROM_ZERO * sigma):
        raise ValueError(
            f"Capture times as large as {np.abs(captures.times).max():g} leave no precision for a sigma_tau "
            f"of {sigma.min():g}. Count time from the start of the experiment, or raise sigma_tau."
        )
    return TimePrior(captures.times, sigma, min(truncate or np.inf, WIDEST_TRUNCATION))


def _require_positive(**settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
            raise ValueError(f"{name} must be positive and finite, not {value}.")


def _expression(
    adata: AnnData,
    captures: Captures,
    genes: GeneChoice,
    n_genes: int,
    layer: str | None,
    use_rep: str | None,
) -> tuple[Expression, Expression]:
    """Read what the pseudotimes are fitted to, and the genes that get profiles."""
    if use_rep not in (None, "X"):
        if genes is not None:
            raise ValueError("use_rep= replaces the genes, so leave out genes=.")
        features = read_features(adata, Source.of(None, use_rep, None))
        columns = np.arange(len(features.names))
        evidence = choose_genes(
            features.values, pd.Index(features.names), captures.codes, columns, len(columns)
        )
        return evidence, summarised(expression(adata, layer), captures.codes)
    candidates = np.arange(adata.n_vars) if genes is None else find_genes(adata, genes)
    most = n_genes if genes is None else len(candidates)
    if min(most, len(candidates)) > MAX_FEATURES:
        raise ValueError(
            f"{most:,} genes are more than the {MAX_FEATURES:,} that pseudotimes can be fitted to. "
            "Choose fewer. The others still get profiles."
        )
    evidence = read_genes(adata, captures.codes, candidates, most, layer)
    return evidence, evidence
