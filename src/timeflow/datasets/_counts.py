"""Simulated UMI counts of branching lineages, with known genes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.datasets._simulation import Branch, numbered, parting_time, place_cells, sequence
from timeflow.numerics.arrays import Floats, Ints, Mask, Seed

_BRANCHES = {
    "A": Branch(parent=None, start=0, share=0.4),
    "B": Branch(parent=0, start=0.3, share=0.3),
    "C": Branch(parent=1, start=0.5, share=0.3),
    "D": Branch(parent=0, start=0.55, share=0.2),
}
_FIRST_BRANCH = _BRANCHES["B"].start
_KINDS = {"shared": 0.4, "driver": 0.55, "primed": 0.05}  # Their shares of the genes that change.
_ABUNDANT_GENES, _ABUNDANT_SHARE = 3, 0.5  # Like haemoglobin, these end as half as much as all others.


def simulated_counts(
    n_cells: int = 3_000,
    n_genes: int = 2_000,
    *,
    n_lineages: int = 3,
    changing: float = 0.3,
    depth: float = 3_000,
    depth_spread: float = 0.3,
    n_batches: int = 1,
    rng: Seed = 0,
) -> AnnData:
    """Simulate the UMI counts of cells on a branching tree, with known genes.

    Counts are negative binomial. Genes change by 1.4 to 16 times, at random times. Three genes grow to a
    third of the first lineage's counts, so that all others seem to fall when cells are normalised.

    Parameters
    ----------
    n_cells
        The number of cells.
    n_genes
        The number of genes.
    n_lineages
        The number of lineages, from 1 to 4. B leaves A at time 0.3, C leaves B at 0.5, and D
        leaves A at 0.55.
    changing
        The share of genes that change. With 0 there is no trajectory.
    depth
        The median number of counts in a cell.
    depth_spread
        The standard deviation of the logarithm of that number.
    n_batches
        The number of batches. Each has its own depth and its own level of every gene, and later batches
        hold more of the late cells.
    rng
        A seed or generator. It draws the genes and the cells.

    Returns
    -------
    Sparse counts, with ``obs["true_time"]`` in [0, 1], ``obs["fate"]``, ``obs["lineage"]`` (missing before a
    cell's last branch point) and ``obs["batch"]``. ``obsm["true_branch_masks"]`` tells which lineages each
    cell lies on, and ``uns["root"]`` names the earliest cell. ``var["kind"]`` is ``"flat"``, ``"shared"``
    (the same course in all lineages), ``"driver"`` or ``"primed"`` (a driver that starts before the first
    branch point), and ``var["lineage"]`` names a lineage that it drives. ``var["onset"]`` is when a gene
    starts to change, ``var["log2_fold_change"]`` by how much, and ``varm["true_changes"]`` in which lineages.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(300, 500)
    >>> list(adata.varm["true_changes"])
    ['A', 'B', 'C']
    """
    if min(n_cells, n_genes, n_batches) < 1:
        raise ValueError("Ask for at least 1 cell, 1 gene and 1 batch.")
    if not 1 <= n_lineages <= len(_BRANCHES):
        raise ValueError(f"n_lineages must be from 1 to {len(_BRANCHES)}, not {n_lineages}.")
    if not 0 <= changing <= 1 or depth <= 0 or depth_spread < 0:
        raise ValueError("changing must be from 0 to 1, depth positive, and depth_spread not negative.")
    rng = np.random.default_rng(rng)
    names, branches = list(_BRANCHES)[:n_lineages], list(_BRANCHES.values())[:n_lineages]
    partings = np.array(
        [[parting_time(branches, i, j) for j in range(n_lineages)] for i in range(n_lineages)]
    )
    fate, time = place_cells(branches, n_cells, 0, rng)
    batch = (np.clip(0.4 * time + 0.6 * rng.random(n_cells), 0, 0.999) * n_batches).astype(np.intp)
    genes, changes = _draw_genes(n_genes, changing, partings, rng)
    batch_depth = rng.normal(0, 0.3, n_batches)
    depths = depth * np.exp(rng.normal((batch_depth - batch_depth.mean())[batch], depth_spread))
    gene = {name: column.to_numpy() for name, column in genes.items()}
    baselines = gene["level"] * rng.lognormal(0, 0.25, (batch.max() + 1, n_genes))

    def levels(rows: Ints) -> Floats:
        progress = np.clip((time[rows, None] - np.nan_to_num(gene["onset"])) / gene["duration"], 0, 1)
        course = np.sin(progress * np.where(gene["transient"], np.pi, np.pi / 2)) ** 2
        return baselines[batch[rows]] * np.exp2(gene["log2_fold_change"] * course * changes.T[fate[rows]])

    counts = sequence(levels, depths, gene["dispersion"], rng)

    on_branch = time[:, None] < partings[fate]
    obs = pd.DataFrame(
        {
            "true_time": time,
            "fate": pd.Categorical.from_codes(fate, names),
            "lineage": pd.Categorical.from_codes(np.where(on_branch.sum(axis=1) == 1, fate, -1), names),
            "batch": pd.Categorical.from_codes(batch, numbered("batch", n_batches, first=1)),
        },
        index=numbered("cell", n_cells),
    )
    adata = AnnData(counts, obs, genes[["kind", "lineage", "onset", "log2_fold_change"]].copy())
    adata.obsm[keys.Keys("true").branch_masks] = pd.DataFrame(on_branch, obs.index, names)
    # The trunk holds cells of all fates, so along the other lineages a primed gene rises and falls again.
    primed = (genes["kind"] == "primed").to_numpy()[:, None]
    adata.varm["true_changes"] = pd.DataFrame(changes | primed, genes.index, names)
    adata.uns["root"] = obs["true_time"].idxmin()
    return adata


def _draw_genes(
    n_genes: int, changing: float, partings: Floats, rng: np.random.Generator
) -> tuple[pd.DataFrame, Mask]:
    """Draw each gene's course, and the lineages in which it takes it."""
    n_lineages = len(partings)
    kind = rng.choice(list(_KINDS), n_genes, p=list(_KINDS.values()))
    kind[rng.random(n_genes) >= changing] = "flat"
    owner = rng.integers(n_lineages, size=n_genes)
    earliest = np.select([kind == "driver", kind == "primed"], [_FIRST_BRANCH, 0.05], -0.1)
    onset = rng.uniform(earliest, np.where(kind == "primed", 0.15, 0.75))
    rises = (kind == "primed") | (rng.random(n_genes) < np.where(kind == "shared", 0.5, 0.8))
    fold = rng.uniform(0.5, 4, n_genes) * np.where(rises, 1, -1) * (kind != "flat")
    transient = (kind != "primed") & (rng.random(n_genes) < 0.2)
    level = rng.lognormal(0, 1.3, n_genes) * 2 ** (-fold / 2)

    abundant = np.flatnonzero((kind == "driver") & ~transient)[:_ABUNDANT_GENES]
    owner[abundant], fold[abundant], onset[abundant] = 0, 6, 0.55
    level[abundant] = _ABUNDANT_SHARE * level.sum() / _ABUNDANT_GENES / 2.0**6

    # Lineages that have not yet parted at the onset share a driver. A primed gene knows the cell's fate.
    changes = partings[owner] > np.where(kind == "primed", 1, onset)[:, None]
    changes = (changes | (kind == "shared")[:, None]) & (kind != "flat")[:, None]
    kind[changes.all(axis=1)] = "shared"
    genes = {
        "kind": pd.Categorical(kind, ["flat", *_KINDS]),
        "lineage": pd.Categorical.from_codes(
            np.where(np.isin(kind, ["flat", "shared"]), -1, owner), list(_BRANCHES)[:n_lineages]
        ),
        "onset": np.where(kind == "flat", np.nan, onset),
        "log2_fold_change": fold,
        "duration": rng.uniform(0.2, 0.5, n_genes),
        "transient": transient,
        "level": level,
        "dispersion": rng.lognormal(np.log(0.15), 0.6, n_genes),
    }
    return pd.DataFrame(genes, index=numbered("gene", n_genes)), changes
