"""The genes or markers that set each lineage apart."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TypeAlias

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
from timeflow.numerics.arrays import TINY, Floats
from timeflow.progress import logged
from timeflow.stats.genes.drivers import MIN_CELLS, Fork, divergence, lean
from timeflow.stats.genes.forks import Sides, find_forks
from timeflow.stats.genes.measurements import Tested, read_measurements
from timeflow.stats.genes.score_tests import false_discovery_rates
from timeflow.trajectory.lineages import Lineage, lineage_tables, read_lineages
from timeflow.trajectory.trends import FALSE_DISCOVERY_RATE

Groups: TypeAlias = Sequence[str | Sequence[str]]


def drivers(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    pseudotime_key: str | None = None,
    lineages: Groups | None = None,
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
    """Find the genes or markers that set the branches of each fork apart, and those that foretell them.

    Each branch is compared with its sisters, at matching stages after the fork. A gene that takes the same
    course on both sides, only sooner on one, is no driver.

    Parameters
    ----------
    adata
        Cells with a pseudotime and at least two lineages.
    markers
        The genes or markers to test. By default all, including those that only ``raw`` has.
    pseudotime_key, fate_key, covariates, counts, cross_fit, layer, use_raw, gene_symbols
        As in :func:`trends`.
    lineages
        The lineages whose forks are tested. By default all. With lists among them, as in
        ``[["Alpha", "Beta"], "Delta"]``, these groups are set against each other instead.
    key_added
        The prefix of the slot that is written.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    A copy if ``copy=True``, else ``None``, with:

    ``uns["timeflow_drivers"]["ranking"]``
        A row for each ``lineage``, ``fork`` and ``marker``. A lineage's own last fork comes first, and then
        the earlier ones, such as ``"A, B vs C"``. Each is sorted by ``score``. That is a z-score, and
        positive if the marker is higher on the lineage's side.
        ``p_value`` and ``p_adjusted`` (the false discovery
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
        time = read_pseudotime(adata, pseudotime_key)
        branches, forks = _read_forks(adata, time, pseudotime_key, lineages, fate_key)
        markers, values_layer = placed_values(adata, markers, layer, pseudotime_key)
        source = Values.read(adata, values_layer, use_raw)
        features = (
            np.arange(len(source.var)) if markers is None else np.unique(source.find(markers, gene_symbols))
        )
        if not len(features):
            raise ValueError("There are no markers to test. Name at least one.")
        settings = {"counts": counts, "covariates": column_names(covariates) or None, "cross_fit": cross_fit}
        tested = read_measurements(
            source, features, time, branches, counts=counts, covariates=covariates, cross_fit=cross_fit
        )
        names = source.var.index[features].astype(str)
        ranking, doubts = _rank(tested, time, branches, forks, names)

        tables = lineage_tables(adata, pseudotime_key, None, fate_key)
        inputs = source.inputs(list(names), [pseudotime_key, *column_names(covariates)], tables)
        params = settings | {
            "pseudotime_key": pseudotime_key,
            "lineages": None if lineages is None else [branch.name for branch in branches],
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


def _read_forks(
    adata: AnnData, time: Floats, pseudotime_key: str, chosen: Groups | None, fate_key: str | None
) -> tuple[list[Lineage], list[Sides]]:
    """Read the `chosen` lineages, and their forks. Groups among them are the sides of a single one."""
    groups = [
        [own] if np.isscalar(own) else list(own)
        for own in ([chosen] if isinstance(chosen, str) else [] if chosen is None else chosen)
    ]
    names = [str(name) for group in groups for name in group]
    branches = read_lineages(adata, pseudotime_key, None if chosen is None else names, fate_key)
    is_grouped = any(len(group) != 1 for group in groups)
    if is_grouped and (len(groups) < 2 or not all(groups) or len(branches) < len(names)):
        raise ValueError('Give at least two groups, and each lineage once, as in lineages=[["A", "B"], "C"].')
    if len(branches) < 2:
        raise ValueError(
            "Drivers need two lineages to compare. Run tf.tl.lineages, or name fates with fate_key=. "
            "For the genes that change along a single lineage, use tf.tl.trends."
        )
    if is_grouped:
        return branches, [[tuple(names.index(str(name)) for name in group) for group in groups]]
    return branches, find_forks(branches, time)


def _rank(
    tested: Tested, time: Floats, branches: list[Lineage], forks: list[Sides], markers: pd.Index
) -> tuple[pd.DataFrame, list[Doubt]]:
    """Test each side of each fork that has enough cells of its own, and doubt the others."""
    names, tables, skipped = [branch.name for branch in branches], {}, []
    for sides in forks:
        masks = np.column_stack([np.any([branches[i].cells for i in side], axis=0) for side in sides])
        fates = np.column_stack([np.sum([branches[i].probability for i in side], axis=0) for side in sides])
        fates /= fates.sum(axis=1, keepdims=True) + TINY
        for index, side in enumerate(sides):
            others = sorted({i for other in sides for i in other} - set(side))
            title = " vs ".join(", ".join(names[i] for i in own) for own in (side, others))
            if (fork := Fork.of(tested.data, time, masks, index)) is None:
                skipped += [(names[i], title) for i in side]
                continue
            table = pd.DataFrame(asdict(divergence(tested.data, fork)))
            table["lean_p_value"], table["lean"] = lean(tested.data, time, masks, index, fates[:, index])
            table = table.iloc[tested.wanted].assign(fork=title, marker=markers)
            tables[side] = table.sort_values(["score", "effect"], ascending=False, kind="stable")
    if not tables:
        raise ValueError(
            f"The lineages {names} lack {MIN_CELLS} cells on each side of their branch point. "
            "Check them with tf.pl.lineages."
        )
    problem = f"lacks {MIN_CELLS} cells on each side, so it has no drivers. Check it with tf.pl.lineages."
    doubts = [Doubt("no drivers", f"The fork {title!r} {problem}", name) for name, title in skipped]

    # A fork's tests count once, however many lineages list them.
    tests = pd.concat(tables.values(), keys=range(len(tables))).astype(
        {"fork": "category", "marker": "category"}
    )
    for test in ("p", "lean_p"):
        tests[f"{test}_adjusted"] = false_discovery_rates(tests[f"{test}_value"].to_numpy())
    tests["onset"] = tests["onset"].where(tests["p_adjusted"] <= FALSE_DISCOVERY_RATE)
    parts = [
        tests.loc[number].assign(lineage=name)
        for lineage, name in enumerate(names)
        for number, side in enumerate(tables)
        if lineage in side
    ]
    ranking = pd.concat(parts, ignore_index=True).astype({"lineage": "category"})
    columns = ["score", "effect", "onset", "p_value", "p_adjusted", "lean", "lean_p_value", "lean_p_adjusted"]
    return ranking[["lineage", "marker", *columns, "fork"]], doubts
