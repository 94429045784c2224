"""Test a pseudotime by how smooth it makes genes that it has not seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from timeflow import keys
from timeflow.course.genes import GeneChoice, choose_genes, find_genes
from timeflow.data.captures import read_captures
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.slots import dense
from timeflow.data.values import Values
from timeflow.numerics.arrays import Floats, Mask, Seed
from timeflow.progress import logger
from timeflow.stats.roughness import gene_roughness, mean_roughness, standardised

_DEFAULT_GENES = 100
_MOST_DRAWS = 200


@dataclass(frozen=True, repr=False)
class Roughness:
    """The outcome of :func:`timeflow.metrics.roughness`.

    Attributes
    ----------
    summary
        ``roughness``, ``null_mean``, ``null_sd``, ``effect_size`` (how many ``null_sd`` smoother than the
        null), ``p_value`` (by permutation), ``t_test_p_value`` (the paper's), ``n_cells``, ``n_genes``, and
        ``n_fitted_genes``: how many of the genes DeLorean was fitted to, which should be 0.
    genes
        The roughness of each gene.
    null
        The mean roughness of each random ordering.
    draws
        The mean roughness of each posterior draw. It is empty if the pseudotime has none.
    """

    summary: pd.Series
    genes: pd.Series
    null: Floats
    draws: Floats

    def __repr__(self) -> str:
        return self.summary.to_string()


def roughness(
    adata: AnnData,
    pseudotime_key: str = keys.DeLoreanKeys().pseudotime,
    *,
    capture_key: str | None = None,
    genes: GeneChoice = None,
    layer: str | None = None,
    n_permutations: int = 1_000,
    max_cells: int | None = 10_000,
    rng: Seed = 0,
) -> Roughness:
    """Test whether genes are smoother along a pseudotime than along the capture times alone.

    A gene's roughness is the root mean square difference between cells that are next to each other in
    pseudotime, divided by the gene's standard deviation. It is near 1.41 for a random order. The null
    orderings keep the captures in order, and shuffle the cells within each.

    Parameters
    ----------
    adata
        Cells with a pseudotime. Those for which it is NaN are left out.
    pseudotime_key
        The ``obs`` column of any tool's pseudotime.
    capture_key
        The ``obs`` column of capture times. By default, those that DeLorean used. If it has not run,
        all cells are shuffled together.
    genes
        Names, a boolean mask, or a boolean ``var`` column. The test is only fair for genes that the
        pseudotime was not fitted to. By default, the 100 most temporal of those that DeLorean left out.
        If it left none out, or the pseudotime is another tool's, they must be named.
    layer
        Use this layer instead of ``X``. By default, the one that DeLorean used.
    n_permutations
        The number of null orderings.
    max_cells
        Use a random sample of this many cells if there are more. None uses all.
    rng
        A seed or generator.

    Returns
    -------
    The test's ``summary``, the roughness of the ``genes``, and that of the ``null`` orderings and of
    DeLorean's posterior ``draws``. The paper's t-test compares those two, and its p-value shrinks as
    draws are added, so prefer ``p_value`` and ``effect_size``.

    Examples
    --------
    >>> course = tf.datasets.simulated_time_course()
    >>> tf.tl.delorean(course, "hour", genes=course.var_names[:30], inference="variational")
    >>> bool(tf.metrics.roughness(course, n_permutations=200).summary["p_value"] < 0.01)
    True
    """
    if n_permutations < 2 or (max_cells is not None and max_cells < 3):
        raise ValueError("n_permutations must be at least 2, and max_cells at least 3.")
    rng = np.random.default_rng(rng)
    time = read_pseudotime(adata, pseudotime_key)
    own = keys.DeLoreanKeys(pseudotime_key.removesuffix("_best").removesuffix("_pseudotime"))
    slots = own if own.capture in adata.obs else keys.DeLoreanKeys()
    if capture_key is None and slots.capture in adata.obs:
        capture_key = slots.capture
    layer = layer or adata.uns.get(slots.prefix, {}).get("params", {}).get("layer")
    captures = np.zeros(adata.n_obs, int) if capture_key is None else read_captures(adata, capture_key).codes

    cells = np.flatnonzero(~np.isnan(time))
    if len(cells) < 3:
        raise ValueError(f"Roughness needs at least 3 cells, and {len(cells)} have obs[{pseudotime_key!r}].")
    if max_cells is not None and len(cells) > max_cells:
        cells = np.sort(rng.choice(cells, max_cells, replace=False))
    captures = np.unique(captures[cells], return_inverse=True)[1].astype(np.int16)
    fitted = np.asarray(adata.var.get(slots.fitted, np.zeros(adata.n_vars)), dtype=bool)
    matrix = Values.stored(adata, layer).logs()[cells]
    most = _DEFAULT_GENES if genes is None else adata.n_vars
    if genes is None:
        genes = _held_out(adata, own, pseudotime_key)
    tested = choose_genes(matrix, adata.var_names, captures, find_genes(adata, genes), most)
    values = standardised(dense(tested.matrix[:, tested.chosen]))

    by_gene = gene_roughness(values, time[cells], rng).astype(np.float64)
    null = mean_roughness(values, np.broadcast_to(captures[:, None], (len(cells), n_permutations)), rng)
    draws: Floats = np.empty(0)
    if own.draws in adata.obsm:
        stored = adata.obsm[own.draws]
        draws = mean_roughness(values, stored[cells, :: 1 + (stored.shape[1] - 1) // _MOST_DRAWS], rng)
    counts = {
        "n_cells": len(cells),
        "n_genes": len(by_gene),
        "n_fitted_genes": int(fitted[tested.chosen].sum()),
    }
    if own == slots and counts["n_fitted_genes"]:
        logger.warning("Fitted genes are smooth even if they are noise, so these p-values are too small.")
    return Roughness(
        pd.Series(_test(float(by_gene.mean()), null, draws) | counts, dtype=object, name=pseudotime_key),
        pd.Series(by_gene, adata.var_names[tested.chosen], name="roughness"),
        null,
        draws,
    )


def _held_out(adata: AnnData, slots: keys.DeLoreanKeys, pseudotime_key: str) -> Mask:
    """Find the varying genes that the pseudotime is known not to have seen."""
    why = "A pseudotime makes the genes that it was fitted to smooth, even if they are noise"
    use_rep = adata.uns.get(slots.prefix, {}).get("params", {}).get("use_rep")
    if slots.fitted not in adata.var or use_rep not in (None, "X"):
        raise ValueError(
            f"{why}, and it is not known which went into obs[{pseudotime_key!r}]. "
            "Compute it without some genes, and name those with genes=."
        )
    unseen = ~adata.var[slots.fitted].to_numpy(dtype=bool) & (adata.var[slots.psi].to_numpy() > 0)
    if not unseen.any():
        raise ValueError(
            f"{why}, and all genes were fitted. Hold some out, as in "
            "tf.tl.delorean(adata, capture_key, genes=adata.var_names[::2]), and test again."
        )
    return unseen


def _test(observed: float, null: Floats, draws: Floats) -> dict[str, float]:
    mean, sd = float(null.mean()), float(null.std(ddof=1))
    # Without draws, this is the one-sample test.
    sample = draws if len(draws) > 1 else np.full(2, observed)
    # With one cell in each capture, the null has no spread, and these two have no meaning.
    effect, welch = np.nan, np.nan
    if np.ptp(null):
        effect = (mean - observed) / sd
        summaries = (sample.mean(), sample.std(ddof=1), len(sample), mean, sd, len(null))
        welch = float(stats.ttest_ind_from_stats(*summaries, equal_var=False, alternative="less").pvalue)
    return {
        "roughness": observed,
        "null_mean": mean,
        "null_sd": sd,
        "effect_size": effect,
        "p_value": float(1 + np.sum(null <= observed * (1 + 1e-6))) / (1 + len(null)),
        "t_test_p_value": welch,
    }
