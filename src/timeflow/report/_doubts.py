"""Say in words what an ordering found, and which parts of it to doubt."""

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.ordering.tree.consensus import SUPPORTED
from timeflow.report._cleaning import cleaning_doubts

_ONE_SOURCE = 0.9


def finding(adata: AnnData) -> str:
    """Sum up the lineages in a sentence."""
    if not adata.uns[keys.TIMEFLOW].get("has_trajectory", True):
        return "These cells show no trajectory. Their pseudotime is only a distance from the root."
    if keys.Keys().lineages not in adata.uns:
        return "The cells were ordered, and not split into lineages."
    lineages = tf.get.lineages(adata).sort_values("n_cells", ascending=False)
    if len(lineages) == 1:
        return f"The cells form one lineage, {lineages['lineage'].iloc[0]}."
    shares = [f"{row.lineage} ({row.n_cells / adata.n_obs:.1%})" for row in lineages.itertuples()]
    return f"The cells form {len(lineages)} lineages: {_listed(shares)}."


def doubts(adata: AnnData) -> list[str]:
    """List what speaks against taking the result as it is drawn."""
    found = cleaning_doubts(adata)
    if keys.Keys().lineages not in adata.uns:
        return found
    lineages, tree = tf.get.lineages(adata).set_index("lineage"), tf.get.tree(adata)
    support = lineages.get("support", pd.Series(dtype=float))
    if unsure := [f"{name} ({value:.2f})" for name, value in support[support < SUPPORTED].items()]:
        found.append(
            f"These lineages have low support, so another sample may not show them: {_listed(unsure)}."
        )
    for names in tree["lineages"][~tree["resolved"]] if "resolved" in tree else []:
        found.append(f"The data do not settle in which order these lineages part: {_listed(list(names))}.")
    if apart := list(lineages.index[lineages["weakly_attached"]]):
        found.append(
            f"Hardly any cells lie between the root and {_listed(apart)}. Their precursors were not sampled, "
            "so their pseudotime is no sign of maturity."
        )
    return found + _of_one_source(adata)


def _of_one_source(adata: AnnData) -> list[str]:
    """Name lineages that lie in one sample of several, which together hold far more cells."""
    if keys.SAMPLE not in adata.obs:
        return []
    counts = adata.obs.groupby([keys.Keys().lineage, keys.SAMPLE], observed=True).size().unstack(fill_value=0)
    counts, sizes = counts.drop(index=keys.SHARED, errors="ignore"), counts.sum()
    own = counts.idxmax(axis=1)[counts.max(axis=1) >= _ONE_SOURCE * counts.sum(axis=1)]
    named = [f"{name} in {sample}" for name, sample in own.items() if sizes[sample] <= sizes.sum() * 2 / 3]
    if not named:
        return []
    return [
        f"These lineages come almost wholly from one sample each: {_listed(named)}. Unless that was "
        "sorted or treated to hold them, check its staining."
    ]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
