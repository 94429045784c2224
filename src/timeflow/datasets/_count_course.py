"""A simulated time course of UMI counts, which does not follow DeLorean's model."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import expit

from timeflow.datasets._simulation import numbered, sequence
from timeflow.numerics.arrays import Floats, Ints, Seed

_CHANGING, _BRANCHING, _CYCLING = 0.15, 0.1, 0.05  # Shares of the genes.
_DISPERSION = 0.2


def simulated_count_course(
    n_cells: int = 1_500,
    n_genes: int = 2_000,
    *,
    hours: Sequence[float] = (0, 12, 24, 36, 48),
    spread: float = 5.0,
    depth: float = 4_000,
    n_lineages: int = 1,
    n_batches: int = 1,
    cell_cycle: float = 0.0,
    speeds: Mapping[str, float] | None = None,
    rng: Seed = 0,
) -> AnnData:
    """Simulate the UMI counts of a time course, with branches, batches and conditions.

    Genes switch on or off, or pulse, at random times. Counts are negative binomial, and depth varies.

    Parameters
    ----------
    n_cells
        The number of cells, shared evenly among the captures and conditions.
    n_genes
        The number of genes, of which 15% change with time.
    hours
        The capture times.
    spread
        The standard deviation of the true times of one capture.
    depth
        The median number of counts in a cell.
    n_lineages
        The number of lineages. They begin to part a third of the way through the course.
    n_batches
        The number of batches. Each has its own level of every gene, and holds cells of every capture.
    cell_cycle
        The amplitude, on the log scale, with which 5% of the genes follow a cycle that is unrelated to time.
    speeds
        Each condition's name, and how fast its cells progress.
    rng
        A seed or generator. It draws the genes and the cells.

    Returns
    -------
    Sparse counts, with ``obs["hour"]``, ``"true_time"``, ``"fate"``, ``"batch"`` and ``"condition"``.

    Examples
    --------
    >>> course = tf.datasets.simulated_count_course(100, 200, speeds={"WT": 1, "KO": 0.5})
    >>> course.obs["condition"].value_counts().to_dict()
    {'WT': 50, 'KO': 50}
    """
    captures, speeds = np.unique(np.asarray(hours, dtype=np.float64)), speeds or {"control": 1.0}
    if len(captures) < 2 or n_cells < len(captures) * len(speeds):
        raise ValueError("Ask for at least two distinct hours, and a cell for each hour and condition.")
    if min(n_genes, n_lineages, n_batches) < 1 or depth <= 0 or spread < 0:
        raise ValueError(
            "Ask for at least 1 gene, lineage and batch, a positive depth and no negative spread."
        )
    rng, first, span = np.random.default_rng(rng), captures[0], np.ptp(captures)
    condition, capture = np.divmod(np.arange(n_cells) * len(captures) * len(speeds) // n_cells, len(captures))
    time = (
        first
        + (captures[capture] - first) * np.array([*speeds.values()])[condition]
        + rng.normal(0, spread, n_cells)
    )
    fate, batch = rng.integers(n_lineages, size=n_cells), rng.integers(n_batches, size=n_cells)
    phase, depths = rng.uniform(0, 2 * np.pi, n_cells), depth * rng.lognormal(0, 0.35, n_cells)

    def some(share: float) -> np.ndarray:
        return rng.random(n_genes) < share

    baselines = rng.normal(0, 1.3, n_genes) + rng.normal(0, 0.25, (n_batches, n_genes))
    middle, width = rng.uniform(-0.1, 1.1, n_genes), rng.uniform(0.06, 0.25, n_genes)
    change, pulses = rng.normal(0, 1, n_genes) * some(_CHANGING), some(0.3)
    owner, onset = rng.integers(n_lineages, size=n_genes), rng.uniform(0.35, 0.6, n_genes)
    own_change = rng.normal(0.5, 1, n_genes) * some(_BRANCHING) * (n_lineages > 1)
    amplitude, peak = cell_cycle * some(_CYCLING), rng.uniform(0, 2 * np.pi, n_genes)

    def levels(rows: Ints) -> Floats:
        progress = (time[rows, None] - first) / span
        late = (progress - middle) / width
        logs = baselines[batch[rows]] + change * np.where(pulses, np.exp(-(late**2) / 2), expit(1.5 * late))
        logs += own_change * (fate[rows, None] == owner) * np.clip((progress - onset) / 0.4, 0, 1)
        return np.exp(logs + amplitude * np.cos(phase[rows, None] - peak))

    obs = {
        "hour": captures[capture],
        "true_time": time,
        "fate": pd.Categorical.from_codes(fate, numbered("fate", n_lineages, first=1)),
        "batch": pd.Categorical.from_codes(batch, numbered("batch", n_batches, first=1)),
        "condition": pd.Categorical.from_codes(condition, list(speeds)),
    }
    return AnnData(
        sequence(levels, depths, np.full(n_genes, _DISPERSION), rng),
        obs=pd.DataFrame(obs, index=numbered("cell", n_cells)),
        var=pd.DataFrame(index=numbered("gene", n_genes)),
    )
