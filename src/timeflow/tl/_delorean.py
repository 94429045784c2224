"""DeLorean: Bayesian pseudotime from capture times."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from timeflow import keys
from timeflow.course.axis import MAX_RANK
from timeflow.course.fit import fit
from timeflow.course.genes import GeneChoice, choose_genes, find_genes
from timeflow.course.inference import MAX_SAMPLED_CELLS, Inference, Solver
from timeflow.course.moments import GroupedGenes
from timeflow.course.pilot import ModelSettings
from timeflow.course.priors import WIDEST_TRUNCATION
from timeflow.course.results import course_guides, course_lineages, course_result
from timeflow.course.study import Study, read_study
from timeflow.course.times import FIRST_SIGMA, TRUNCATE
from timeflow.data.checksums import Inputs
from timeflow.data.records import store
from timeflow.data.values import MAX_FEATURES, Source, Values, read_features
from timeflow.numerics.arrays import Floats, Seed
from timeflow.progress import logged
from timeflow.selection.cells import Cells

Noise: TypeAlias = Literal["auto", "shared", "independent"]
Truncate: TypeAlias = float | Literal["auto"] | None

_FEWEST_CELLS = 3
_FEWEST_SWEEPS = 20
_FEWEST_GENES, _MOST_GENES = 100, 1_000
_MOST_SIGMAS_FROM_ZERO = 1e5  # Draws are stored in single precision.


def delorean(
    adata: AnnData,
    capture_key: str,
    *,
    batch_key: str | None = None,
    condition_key: str | None = None,
    control: str | None = None,
    sample_key: str | None = None,
    terminals: Mapping[str, Cells] | Sequence[Cells] | Cells | None = None,
    n_lineages: int | None = None,
    genes: GeneChoice = None,
    n_genes: int | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    sigma_tau: float | Sequence[float] | Mapping[Any, float] | None = None,
    length_scale: float | None = None,
    period: float | None = None,
    noise: Noise = "auto",
    truncate: Truncate = "auto",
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

    This extends the model of Reid and Wernisch (2016). Most cells lie around their capture time, and
    the share that stalled or ran ahead is learned. Genes follow smooth profiles, which may branch.
    Variation that genes share but that does not follow the captures, such as cell size, counts as noise.
    All times are in the units of the capture times.

    Parameters
    ----------
    adata
        Expression on a log scale, or the raw counts of genes, which are normalised by depth and logged.
    capture_key
        The ``obs`` column of capture times: numbers, text such as ``"24h"``, ``"D2"`` or ``"E7.5"``, dates,
        or ordered categories, which count as 0, 1, 2 and so on.
    batch_key
        The ``obs`` column of batches. Differences between the batches of a capture are not taken for time.
    condition_key
        The ``obs`` column of conditions. The course is then fitted to the control alone, and each other
        condition gets a speed, a lag and a test of each gene: see :func:`timeflow.get.conditions`.
    control
        The control condition. By default one with a name such as ``WT`` or ``mock``, or else the first.
    sample_key
        The ``obs`` column of the conditions' replicates. By default ``"sample"``, if there is one.
    terminals
        The terminal states, as in :func:`lineages`. By default it is found whether the course branches.
    n_lineages
        Find this many lineages. 1 keeps all cells on one axis.
    genes
        The genes to fit the pseudotimes to: names, a boolean mask, or a boolean ``var`` column.
        Constant genes are left out. All genes get profiles.
    n_genes
        Without `genes`, fit this many: those that differ most between captures, by one-way ANOVA.
        By default half of the genes, but from 100 to 1,000.
    layer
        Use this layer instead of ``X``.
    use_rep
        Fit the pseudotimes to this ``obsm`` entry, such as ``"X_pca"``, instead of to genes.
    sigma_tau
        How far cells stray from their capture time, as a standard deviation: one number, one for each
        capture in order, or ``{capture: number}``. What you leave out is learned.
    length_scale
        The time over which profiles change. By default it is learned.
    period
        Make the profiles repeat with this period. Pseudotimes are not wrapped, and a cycle has no branches.
    noise
        ``"shared"`` learns what noise the genes share. ``"independent"`` gives each gene its own, as in the
        paper. ``"auto"`` takes the paper's if you give both `sigma_tau` and `length_scale`, unless the values
        are raw counts.
    truncate
        Keep all cells within this many `sigma_tau` of their capture time. With ``"auto"``, cells may stray
        anywhere from a capture whose `sigma_tau` is learned, and up to three times one that you gave. None
        lifts that limit too, which gives the paper's prior.
    n_basis
        The number of functions that make up a profile, at most 128. By default it grows with the cells.
    inference
        ``"mcmc"``, ``"variational"``, or ``"auto"``, which samples up to 500 cells if their noise is
        independent, as in the paper, or if you give `n_sweeps`.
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
    ``obs["delorean_capture"]``, ``obs["delorean_cell_size"]``
        The capture time as a number, and how far the cell's genes lie above their profiles, on the log scale.
    ``obs["delorean_misfit"]``, ``obs["delorean_doubted"]``
        Whether the cell fits nowhere on the course, and whether that or its capture is in doubt.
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
        The ``grid``, the tables of ``captures`` and ``conditions``, the ``params`` and the ``diagnostics``.

    A course that branches also gets the slots of :func:`lineages`, such as ``obs["delorean_lineage"]``, and
    each lineage's profiles, which :func:`timeflow.get.profiles` reads.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=1_000)
    >>> tf.tl.delorean(course, capture_key="hour", inference="variational")
    >>> bool(course.obs["delorean_pseudotime"].corr(course.obs["true_time"]) > 0.98)
    True
    """
    with logged("delorean"):
        method = _method(inference, n_chains, n_sweeps, adata.n_obs)
        _check_model(length_scale, period, noise, truncate, n_basis, n_genes, device)
        study = read_study(adata, capture_key, batch_key, condition_key, control, sample_key)
        sigma = _sigma(study, sigma_tau)
        use_rep = None if use_rep == "X" else use_rep
        values = Values.stored(adata, layer)
        depths = None if use_rep else values.depths
        fitted, profiled, names = _expression(values, study, genes, n_genes, use_rep)
        lineage_names, guides = course_guides(adata, terminals, n_lineages, period, fitted, layer)
        if noise == "auto":
            noise = (
                "independent" if length_scale and np.isfinite(sigma).all() and depths is None else "shared"
            )
        # A capture whose σ_τ is learned has strays beyond its normal, unless the user has set a limit.
        strays = truncate in ("auto", None)
        limit = TRUNCATE if isinstance(truncate, str) or (strays and np.isnan(sigma).all()) else truncate
        settings = ModelSettings(
            sigma,
            strays,
            min(limit or np.inf, WIDEST_TRUNCATION),
            length_scale,
            period,
            n_basis,
            noise == "shared",
            n_lineages,
            guides,
        )
        found = fit(fitted, profiled, study.groups, settings, method, np.random.default_rng(rng), device)

        params = {"capture_key": capture_key, "batch_key": batch_key, "condition_key": condition_key}
        params |= {"layer": layer, "use_rep": use_rep, "noise": noise}
        inputs = Inputs(layer or "", list(adata.var_names), study.columns, [*filter(None, [use_rep])])
        results = [
            course_result(found, study, fitted, profiled, names, depths, params, inputs, key_added),
            *course_lineages(adata, found, settings, lineage_names, key_added),
        ]
        adata = store(adata, *results, copy=copy)
    return adata if copy else None


def _method(inference: Inference, n_chains: int, n_sweeps: int | None, n_cells: int) -> Solver:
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
    return Solver(inference, n_chains, n_sweeps)


def _check_model(
    length_scale: float | None,
    period: float | None,
    noise: Noise,
    truncate: Truncate,
    n_basis: int | None,
    n_genes: int | None,
    device: str | torch.device,
) -> None:
    _require_positive(length_scale=length_scale, period=period, n_genes=n_genes)
    if isinstance(truncate, str) and truncate != "auto":
        raise ValueError(f'truncate must be a number, None or "auto", not {truncate!r}.')
    _require_positive(truncate=None if truncate == "auto" else truncate)
    if noise not in get_args(Noise):
        raise ValueError(f"noise must be one of {get_args(Noise)}, not {noise!r}.")
    if n_basis is not None and not 2 <= n_basis <= MAX_RANK:
        raise ValueError(f"n_basis must be from 2 to {MAX_RANK}, not {n_basis}.")
    if torch.device(device).type == "mps":
        raise ValueError('DeLorean needs double precision, which Apple\'s GPUs lack. Use device="cpu".')


def _sigma(study: Study, sigma_tau: Any) -> Floats:
    """Give each group's σ_τ, or NaN where it is to be learned."""
    times = study.captures.times
    sigma = np.full(len(times), np.nan)
    if sigma_tau is not None:
        _require_positive(sigma_tau=study.captures.per_capture(sigma_tau, np.ones(len(times))))
        sigma = study.captures.per_capture(sigma_tau, sigma)
    usual = np.where(np.isnan(sigma), FIRST_SIGMA * np.gradient(times), sigma)
    if np.any(np.abs(times) > _MOST_SIGMAS_FROM_ZERO * usual):
        raise ValueError(
            f"Capture times as large as {np.abs(times).max():g} leave no precision for a sigma_tau "
            f"of {usual.min():g}. Count time from the start of the experiment, or raise sigma_tau."
        )
    return sigma[study.capture_of_group]


def _require_positive(**settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
            raise ValueError(f"{name} must be positive and finite, not {value}.")


def _expression(
    values: Values, study: Study, genes: GeneChoice, n_genes: int | None, use_rep: str | None
) -> tuple[GroupedGenes, GroupedGenes, list[str]]:
    """Read what the pseudotimes are fitted to, the genes that get profiles, and the names of the former."""
    adata, n_control = values.adata, study.groups.n_control
    groups, batches = study.groups.of_cell, None if study.batches is None else study.batches.codes
    if use_rep is not None:
        if genes is not None:
            raise ValueError("use_rep= replaces the genes, so leave out genes=.")
        features = read_features(adata, Source(use_rep=use_rep))
        columns = np.arange(len(features.names))
        fitted = choose_genes(
            features.values, pd.Index(features.names), groups, columns, len(columns), batches, n_control
        )
        return fitted, GroupedGenes.of(values.logs(), groups, batches, n_control), features.names
    candidates = np.arange(adata.n_vars) if genes is None else find_genes(adata, genes)
    # The other half can test the ordering.
    usual = int(np.clip(adata.n_vars // 2, _FEWEST_GENES, _MOST_GENES))
    most = (n_genes or usual) if genes is None else len(candidates)
    if min(most, len(candidates)) > MAX_FEATURES:
        raise ValueError(
            f"{most:,} genes are more than the {MAX_FEATURES:,} that pseudotimes can be fitted to. "
            "Choose fewer. The others still get profiles."
        )
    fitted = choose_genes(values.logs(), adata.var_names, groups, candidates, most, batches, n_control)
    values.require_log_scale(fitted.chosen)
    return fitted, fitted, list(adata.var_names)
