"""Score a pseudotime against known stages and markers."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from timeflow import keys
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.values import Values
from timeflow.numerics.arrays import Floats
from timeflow.stats import scores


def ordering(
    adata: AnnData,
    stage_key: str,
    *,
    stages: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    pseudotime_key: str = keys.PSEUDOTIME,
) -> pd.Series:
    """Score how well a pseudotime follows known stages.

    Parameters
    ----------
    adata
        Cells with a pseudotime and stage labels.
    stage_key
        The ``obs`` column with the labels.
    stages
        The stages from earliest to latest; other cells are left out. For branching data, a mapping
        from each lineage to its stages: scores are then averaged over lineages. It can be left out
        if the column is numeric or an ordered categorical.
    pseudotime_key
        The ``obs`` column to score. Infinite values count as last, and cells with NaN are left out.

    Returns
    -------
    These scores, for all of which higher is better:

    ``concordance``
        The chance that a cell of a later stage has the greater pseudotime, ties counting half,
        averaged over the pairs of stages with at least 10 cells each. Rare stages count fully.
    ``kendall``, ``spearman``
        Rank correlations with the stage.
    ``cell_accuracy``
        Sorted cells are cut into bins as large as the stages. This is the share in their own stage's bin.
    ``cell_stage_consistency``
        Kendall's τ between the order of those bins and the stage that prevails in each.
    ``entropy``
        The :func:`entropy` of the cells in these stages.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> scores = tf.metrics.ordering(adata, "stage", stages=adata.uns["lineages"], pseudotime_key="true_time")
    >>> float(scores["concordance"])
    1.0
    """
    time = read_pseudotime(adata, pseudotime_key)
    lineages = list(stages.values()) if isinstance(stages, Mapping) else [stages]
    rows = []
    for lineage in lineages:
        labels = read_labels(adata, stage_key, lineage)
        if not (labels.ordered or pd.api.types.is_numeric_dtype(adata.obs[stage_key])):
            raise ValueError(
                f"The order of the stages in obs[{stage_key!r}] is not known. "
                f"Pass stages=, with some or all of {list(labels.categories)} from earliest to latest."
            )
        rows.append(_score_lineage(time, labels))
    return pd.DataFrame(rows).mean().rename(pseudotime_key)


def _score_lineage(time: Floats, labels: pd.Categorical) -> dict[str, float]:
    scored = (labels.codes >= 0) & ~np.isnan(time)
    time, codes = time[scored], labels.codes[scored].astype(np.intp)
    if len(np.unique(codes)) < 2:
        raise ValueError(f"Fewer than two of the stages {list(labels.categories)} have cells. Name more.")
    composition = scores.stage_composition(time, codes, len(labels.categories))
    varies = time.min() < time.max()
    return {
        "concordance": scores.stage_concordance(time, codes),
        "kendall": stats.kendalltau(time, codes).statistic if varies else 0.0,
        "spearman": stats.spearmanr(time, codes).statistic if varies else 0.0,
        "cell_accuracy": scores.cell_accuracy(composition),
        "cell_stage_consistency": scores.cell_stage_consistency(composition),
        "entropy": scores.entropy(time),
    }


def entropy(adata: AnnData, *, pseudotime_key: str = keys.PSEUDOTIME) -> float:
    """Measure how finely a pseudotime spreads the cells. It says nothing about their order.

    Parameters
    ----------
    adata
        Cells with a pseudotime.
    pseudotime_key
        The ``obs`` column to score. Only finite values count.

    Returns
    -------
    The Shannon entropy of a histogram with 100 equal bins, in nats: from 0 to log 100 = 4.6.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> tf.metrics.entropy(adata, pseudotime_key="true_time") > 4
    True
    """
    return scores.entropy(read_pseudotime(adata, pseudotime_key))


def marker_correlation(
    adata: AnnData,
    markers: str | Iterable[str],
    *,
    pseudotime_key: str = keys.PSEUDOTIME,
    layer: str | None = None,
) -> pd.Series:
    """Correlate a pseudotime with markers that are known to rise or fall along a lineage.

    Parameters
    ----------
    adata
        The cells of one lineage.
    markers
        The markers.
    pseudotime_key
        The ``obs`` column to score. Only finite values count.
    layer
        The layer with the markers' values, instead of ``X``.

    Returns
    -------
    Pearson's correlation for each marker. It is NaN for a constant marker.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> bool(tf.metrics.marker_correlation(adata, "CD34", pseudotime_key="true_time")["CD34"] < 0)
    True
    """
    time = read_pseudotime(adata, pseudotime_key)
    features = Values.stored(adata, layer).features(markers)
    timed = np.isfinite(time)
    table = pd.DataFrame(features.values[timed], columns=features.names)
    with np.errstate(invalid="ignore", divide="ignore"):
        return table.corrwith(pd.Series(time[timed])).rename(pseudotime_key)
