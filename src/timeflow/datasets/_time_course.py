"""A simulated time course with known pseudotimes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import ndtr, ndtri

from timeflow.course.axis import MAX_RANK, Clock, Kernel
from timeflow.course.times import TimePrior
from timeflow.datasets._simulation import numbered
from timeflow.numerics.arrays import Floats, Seed

_GRID_POINTS = 4_096
_CHUNK_VALUES = 4_000_000
_TRUNCATE = 3.0
_NOISE_STEP = 8


def simulated_time_course(
    n_cells: int = 300,
    n_genes: int = 40,
    *,
    hours: Sequence[float] = (0, 12, 24, 36, 48),
    sigma_tau: float | None = None,
    length_scale: float | None = None,
    period: float | None = None,
    noise: float = 0.7,
    n_flat: int = 0,
    cell_size: float = 0.0,
    rng: Seed = 0,
) -> AnnData:
    """Simulate log expression in a time course, from the model that :func:`timeflow.tl.delorean` fits.

    Each cell runs ahead of or behind its capture time, and each gene follows a random smooth profile.

    Parameters
    ----------
    n_cells
        The number of cells, shared evenly among the captures.
    n_genes
        The number of genes.
    hours
        The capture times.
    sigma_tau
        The standard deviation of the true times around the capture times, which they never leave by more
        than three of these. By default, half the mean gap to the adjacent captures.
    length_scale
        The time over which profiles change. By default it is half the period, or else a quarter of the
        range of the captures, and shorter where they are closer together.
    period
        Make the profiles repeat with this period.
    noise
        The standard deviation of a typical gene's noise. That of a typical profile is 1.
    n_flat
        How many of the genes, the last ones, do not change with time.
    cell_size
        The standard deviation of an offset that each cell adds to all of its genes.
    rng
        A seed or generator.

    Returns
    -------
    The cells, with ``obs["hour"]``, ``obs["true_time"]`` and ``obs["true_size"]``, and each gene's
    ``var["true_psi"]``, ``var["true_omega"]`` and ``var["true_peak"]``.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course(n_cells=60, hours=[0, 6, 24])
    >>> course.obs["hour"].value_counts().sort_index().to_dict()
    {0.0: 20, 6.0: 20, 24.0: 20}
    """
    captures = np.unique(np.asarray(hours, dtype=np.float64))
    if len(captures) < 2 or n_cells < len(captures):
        raise ValueError("Ask for at least two distinct hours, and at least one cell for each.")
    if n_genes < 1 or not 0 <= n_flat <= n_genes:
        raise ValueError(
            f"Ask for at least one gene, and at most as many flat ones, not {n_genes} and {n_flat}."
        )
    if min(noise, cell_size) < 0 or any(x is not None and x <= 0 for x in (sigma_tau, length_scale, period)):
        raise ValueError(
            "noise and cell_size cannot be negative. sigma_tau, length_scale and period must be positive."
        )
    rng = np.random.default_rng(rng)
    sigma = np.gradient(captures) / 2 if sigma_tau is None else np.full(len(captures), sigma_tau)
    prior = TimePrior(captures, sigma, _TRUNCATE)
    codes = np.arange(n_cells) * len(captures) // n_cells
    time = captures[codes] + sigma[codes] * ndtri(rng.uniform(ndtr(-_TRUNCATE), ndtr(_TRUNCATE), n_cells))

    grid = np.linspace(prior.lower.min(), prior.upper.max(), _GRID_POINTS)
    clock = Clock() if length_scale or period else Clock.with_power(captures, 0.5)
    kernel = Kernel(length_scale or (period / 2 if period else np.ptp(captures) / 4), period)
    basis = kernel.basis(clock.read(grid), 0, MAX_RANK)
    psi = rng.lognormal(0, 0.7, n_genes) * (np.arange(n_genes) < n_genes - n_flat)
    omega = noise**2 * rng.lognormal(0, 0.5, n_genes)
    profiles = rng.uniform(3, 8, n_genes) + _random_curves(basis, n_genes, rng) * np.sqrt(psi)
    values = profiles.astype(np.float32)[np.rint(np.interp(time, grid, np.arange(_GRID_POINTS))).astype(int)]
    for chunk in np.array_split(values, 1 + values.size // _CHUNK_VALUES):
        chunk += rng.standard_normal(chunk.shape, dtype=np.float32) * np.sqrt(omega, dtype=np.float32)
    size = cell_size * rng.standard_normal(n_cells, dtype=np.float32)
    values += size[:, None]

    seen = slice(np.searchsorted(grid, time.min()) - 1, np.searchsorted(grid, time.max()) + 1)
    peak = np.where(psi > 0, grid[seen][profiles[seen].argmax(axis=0)], np.nan)
    obs = {"hour": captures[codes], "true_time": time, "true_size": size}
    var = {"true_psi": psi, "true_omega": omega, "true_peak": peak}
    return AnnData(
        values,
        obs=pd.DataFrame(obs, index=numbered("cell", n_cells)),
        var=pd.DataFrame(var, index=numbered("gene", n_genes)),
    )


def _random_curves(basis: Floats, n_curves: int, rng: np.random.Generator) -> Floats:
    """Mix the basis with standard normal weights, to the same curves however LAPACK has turned it.

    The signs of eigenvectors, and the phases of a cycle's, are arbitrary. Weights that are projections
    of white noise turn with them.
    """
    left, _, right = np.linalg.svd(basis[::_NOISE_STEP], full_matrices=False)
    return basis @ ((left @ right).T @ rng.standard_normal((len(left), n_curves)))
