"""Groups of genes with like curves."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.records import Record, Result, read_current, store
from timeflow.panel.matching import find_markers
from timeflow.progress import logged
from timeflow.stats.genes.modules import FOLLOWS, find_modules, standardised
from timeflow.trajectory.trends import FALSE_DISCOVERY_RATE

MAX_MODULES = 100
_EVERY = 4  # Smooth curves need only every fourth time of their grid.


def modules(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    n_modules: int | None = None,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Group the genes or markers whose curves have the same shape in all lineages.

    Parameters
    ----------
    adata
        Cells with the curves of :func:`trends`.
    markers
        Those to group. By default, all that change in some lineage at a false discovery rate of 5%.
    n_modules
        The number of modules. By default, modules are split while a split explains 1.5% of the variance,
        and a strongly changing gene that follows none of them founds another.
    key_added
        The prefix of the slots written, and of the curves that are grouped.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    A copy if ``copy=True``, else ``None``, with:

    ``var["timeflow_module"]``
        The module, from ``"1"`` on in the order of the peaks. It is missing for genes that were not grouped.
    ``uns["timeflow_modules"]``
        ``"members"``: each gene's ``module``, and the ``correlation`` of its curves with the module's.
        ``"curves"``: the ``mean`` and the ``lower`` and ``upper`` quartiles of each module's standardised
        curves, by ``lineage``, ``group`` and ``pseudotime``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.trends(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.tl.modules(adata, n_modules=4)
    >>> list(adata.var["timeflow_module"].cat.categories)
    ['1', '2', '3', '4']
    """
    slots = keys.Keys(key_added)
    with logged("modules"):
        record = read_current(adata, slots.trends, "trends")
        curves = _curves(adata, record, slots, _chosen(record["ranking"], markers))
        if len(curves) < 2:
            raise ValueError(
                f"Modules need two markers that change, but {len(curves)} do. Name some with markers=."
            )
        if n_modules is not None and n_modules not in range(1, (most := min(len(curves), MAX_MODULES)) + 1):
            raise ValueError(f"n_modules must be a whole number from 1 to {most}, not {n_modules!r}.")
        shapes = pd.DataFrame(standardised(curves.to_numpy(np.float64)), curves.index, curves.columns)
        codes, correlation = find_modules(shapes.to_numpy(), n_modules)

        peaks = [peak[-1] for peak in shapes.groupby(codes).mean().idxmax(axis=1)]
        names = [str(number + 1) for number in range(len(peaks))]
        module = pd.Categorical.from_codes(np.argsort(np.argsort(peaks, kind="stable"))[codes], names)
        members = pd.DataFrame({"module": module, "marker": shapes.index, "correlation": correlation})
        content = {
            "members": members.iloc[np.lexsort([correlation < FOLLOWS, module.codes])].reset_index(drop=True),
            "curves": _summary(shapes, module),
        }
        of_genes = {"var": {slots.module: pd.Series(module, shapes.index).reindex(adata.var_names).array}}
        params = {"n_modules": len(names), "pseudotime_key": record.params["pseudotime_key"]}
        inputs = replace(record.inputs, uns=[record.name])
        adata = store(adata, Result("modules", slots.modules, inputs, of_genes, content, params), copy=copy)
    return adata if copy else None


def _chosen(ranking: pd.DataFrame, markers: str | Iterable[str] | None) -> pd.Index:
    """Name the markers to group, from the one that changes most."""
    if markers is None:
        ranking = ranking[(ranking["p_adjusted"] <= FALSE_DISCOVERY_RATE) & (ranking["change"] > 0)]
    names = pd.Index(
        ranking.sort_values("change", ascending=False, kind="stable")["marker"].astype(str)
    ).unique()
    return names if markers is None else names[np.unique(find_markers(markers, names))]


def _curves(adata: AnnData, record: Record, slots: keys.Keys, names: pd.Index) -> pd.DataFrame:
    """Lay each marker's curves end to end, at the times that have cells. Level ones are left out."""
    if not adata.var_names.is_unique:
        raise ValueError(
            "Some genes share a name. Call adata.var_names_make_unique(), and fit the trends again."
        )
    parts = {}
    for lineage, group, supported in zip(
        record["lineages"], record["groups"], record["supported"], strict=True
    ):
        slot = record.spelling(slots.curves(lineage, group))
        table = pd.concat([tables[slot] for tables in (adata.varm, record["obs"]) if slot in tables])
        table = table.loc[names.intersection(table.index, sort=False), supported].iloc[:, ::_EVERY]
        parts[lineage, group] = table.set_axis(table.columns.astype(float), axis=1)
    curves = pd.concat(parts, axis=1, names=["lineage", "group", "pseudotime"]).dropna(axis=1)
    return curves[curves.max(axis=1) > curves.min(axis=1)]


def _summary(shapes: pd.DataFrame, module: pd.Categorical) -> pd.DataFrame:
    tables = []
    for name, own in shapes.groupby(module, observed=True):
        lower, upper = np.quantile(own, [0.25, 0.75], axis=0)
        places = shapes.columns.to_frame(index=False)
        tables.append(places.assign(module=name, mean=own.mean().to_numpy(), lower=lower, upper=upper))
    labels = {"module": module.dtype, "lineage": "category", "group": "category"}
    return pd.concat(tables, ignore_index=True).astype(labels)
