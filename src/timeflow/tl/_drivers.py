"""The genes or markers that set each lineage apart."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.doubts import Doubt
from timeflow.data.pseudotimes import own_pseudotime, read_pseudotime
from timeflow.data.records import Result, store
from timeflow.data.signals import placed_values
from timeflow.data.slots import column_names
from timeflow.data.values import CountsChoice, Values
from timeflow.numerics.arrays import Floats, Ints
from timeflow.progress import logged
from timeflow.stats.genes.drivers import MIN_CELLS, Fork, divergence, lean
from timeflow.stats.genes.measurements import read_measurements
from timeflow.stats.genes.score_tests import Measurements, false_discovery_rates
from timeflow.trajectory.lineages import Lineage, lineage_tables, read_lineages
from timeflow.trajectory.trends import FALSE_DISCOVERY_RATE


def drivers(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    pseudotime_key: str | None = None,
    lineages: Sequence[str] | None = None,
    fate_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    counts: CountsChoice = None,
    cross_fit: bool = True,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes or markers that set each lineage apart, and those that foretell it.

    Each lineage is compared with the cells that have left it, at matching stages after the branch point.
    A gene that takes the same course on both sides, only sooner on one, is no driver.

    Parameters
    ----------
    adata
        Cells with a pseudotime and at least two lineages.
    markers
        The genes or markers to test. By default all, including those that only ``raw`` has.
    pseudotime_key, fate_key, covariates, counts, cross_fit, layer, use_raw, gene_symbols
        As in :func:`trends`.
    lineages
        The lineages to compare with each other. By default all.
    key_added
        The prefix of the slot that is written.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    A copy if ``copy=True``, else ``None``, with:

    ``uns["timeflow_drivers"]["ranking"]``
        A row for each ``lineage`` and ``marker``, from the highest ``score`` down. That is a z-score, and
        positive if the marker is higher in the lineage. ``p_value`` and ``p_adjusted`` (the false discovery
        rate over the whole table) test the difference. ``effect`` is its size where it is clearest: a log₂
        fold change for counts, and else a difference. ``onset`` is the pseudotime at which it reached a
        quarter of that, and NaN unless ``p_adjusted`` is at most 0.05. ``lean`` is the marker's correlation
        with the lineage's probability among undecided cells of the same pseudotime, with its ``lean_p_value``
        and ``lean_p_adjusted``. These are NaN if all such cells have the same probability.

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.drivers(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> top = tf.get.drivers(adata, "A")["marker"].iloc[0]
    >>> adata.var.loc[top, "lineage"]
    'A'
    """
    slots = keys.Keys(key_added)
    with logged("drivers"):
        pseudotime_key = pseudotime_key or own_pseudotime(adata, key_added)
        branches = read_lineages(adata, pseudotime_key, lineages, fate_key)
        if len(branches) < 2:
            raise ValueError(
                "Drivers need two lineages to compare. Run tf.tl.lineages, or name fates with fate_key=. "
                "For the genes that change along a single lineage, use tf.tl.trends."
            )
        markers, values_layer = placed_values(adata, markers, layer, pseudotime_key)
        source = Values.read(adata, values_layer, use_raw)
        features = (
            np.arange(len(source.var)) if markers is None else np.unique(source.find(markers, gene_symbols))
        )
        if not len(features):
            raise ValueError("There are no markers to test. Name at least one.")
        settings = {"counts": counts, "covariates": column_names(covariates) or None, "cross_fit": cross_fit}
        time = read_pseudotime(adata, pseudotime_key)
        tested = read_measurements(
            source, features, time, branches, counts=counts, covariates=covariates, cross_fit=cross_fit
        )
        names = source.var.index[features].astype(str)
        ranking, doubts = _rank(tested.data, time, branches, tested.wanted, names)

        tables = lineage_tables(adata, pseudotime_key, lineages, fate_key)
        inputs = source.inputs(list(names), [pseudotime_key, *column_names(covariates)], tables)
        params = settings | {
            "pseudotime_key": pseudotime_key,
            "lineages": column_names(lineages) or None,
            "fate_key": fate_key,
            "layer": layer,
            "use_raw": use_raw,
        }
        adata = store(
            adata,
            Result("drivers", slots.drivers, inputs, {}, {"ranking": ranking}, params, doubts),
            copy=copy,
        )
    return adata if copy else None


def _rank(
    data: Measurements, time: Floats, branches: list[Lineage], wanted: Ints, names: pd.Index
) -> tuple[pd.DataFrame, list[Doubt]]:
    """Test the `wanted` features in each lineage that has enough cells of its own, and doubt the others."""
    masks = np.column_stack([branch.cells for branch in branches])
    forks = [Fork.of(data, time, masks, index) for index in range(len(branches))]
    skipped = [branch.name for branch, fork in zip(branches, forks, strict=True) if fork is None]
    problem = f"{MIN_CELLS} cells on each side of"
    if len(skipped) == len(branches):
        raise ValueError(
            f"The lineages {skipped} lack {problem} their branch point. Check them with tf.pl.lineages."
        )
    cure = "so it has no drivers. Check it with tf.pl.lineages."
    doubts = [
        Doubt("no drivers", f"{name!r} lacks {problem} its branch point, {cure}", name) for name in skipped
    ]
    tables = []
    for index, (branch, fork) in enumerate(zip(branches, forks, strict=True)):
        if fork is not None:
            table = pd.DataFrame(asdict(divergence(data, fork)))
            table["lean_p_value"], table["lean"] = lean(data, time, masks, index, branch.probability)
            table = table.iloc[wanted].assign(lineage=branch.name, marker=names)
            tables.append(table.sort_values(["score", "effect"], ascending=False, kind="stable"))
    ranking = pd.concat(tables, ignore_index=True).astype({"lineage": "category", "marker": "category"})
    for test in ("p", "lean_p"):
        ranking[f"{test}_adjusted"] = false_discovery_rates(ranking[f"{test}_value"].to_numpy())
    ranking["onset"] = ranking["onset"].where(ranking["p_adjusted"] <= FALSE_DISCOVERY_RATE)
    columns = ["score", "effect", "onset", "p_value", "p_adjusted", "lean", "lean_p_value", "lean_p_adjusted"]
    return ranking[["lineage", "marker", *columns]], doubts
