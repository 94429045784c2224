"""Known stages along a pseudotime: their order in each lineage, their cut-offs and their mix."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import metrics
from timeflow.cytometry.units import Readings, Units
from timeflow.data.design import only, read_labels
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.data.signals import read_signals
from timeflow.data.slots import column_names
from timeflow.get.columns import require_one_color
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.numerics.groups import cross_counts
from timeflow.panel.matching import suggest
from timeflow.stats.scores import cell_accuracy, histogram, stage_composition, stage_cutoffs
from timeflow.trajectory.lineages import Lineage, LineageChoice, read_lineages

StageChoice: TypeAlias = Sequence[str] | Mapping[str, Sequence[str]] | None

MAX_SCORED_CELLS = 120_000
# A stage counts as on a branch if the branch has this share of it, or if it is this share of the branch.
_SHARE_OF_STAGE, _SHARE_OF_BRANCH = 0.25, 0.05
_SCORES = {
    "concordance": "concordance",
    "kendall": "Kendall",
    "spearman": "Spearman",
    "cell_accuracy": "cell accuracy",
    "cell_stage_consistency": "stage consistency",
}


class Staging:
    """Some `lineages`, each one's stages in `orders`, and the `labels` of their cells.

    The lineages are those of `stages`, or else of the fates. Without `stages`, labels keep their own order if
    they have one. Otherwise they go by median pseudotime, and are not ``ordered``: they cannot judge it.
    """

    def __init__(
        self,
        adata: AnnData,
        key: str,
        stages: StageChoice,
        pseudotime_key: str,
        lineages: LineageChoice = False,
        fate_key: str | None = None,
    ) -> None:
        require_one_color(key)
        self.time = read_pseudotime(adata, pseudotime_key)
        if stages is None:
            self.labels = labels_in_time_order(adata, key, pseudotime_key)
            if not len(self.labels.categories):
                raise ValueError(f"obs[{key!r}] has no labels. Name a column of stages.")
            self.lineages = read_lineages(adata, pseudotime_key, lineages, fate_key)
            self.orders = {lineage.name: self._stages_on(lineage) for lineage in self.lineages}
        else:
            paths = _named_paths(
                adata, stages, pseudotime_key, False if lineages is None else lineages, fate_key
            )
            self.orders = {lineage.name: pd.Index(map(str, path)).unique() for lineage, path in paths}
            self.labels = read_labels(adata, key, list(dict.fromkeys(chain(*self.orders.values()))))
            self.lineages = [
                replace(lineage, cells=lineage.cells & self.labels.isin(self.orders[lineage.name]), tree=None)
                for lineage, _ in paths
            ]
        for lineage in self.lineages:
            if not lineage.cells.any():
                raise ValueError(
                    f"No cell of {lineage.name or 'adata'} has a pseudotime and one of the stages."
                )
        self.labels = only(self.labels, np.any([lineage.cells for lineage in self.lineages], axis=0))

    def cutoffs(self, lineage: str, rows: Ints | Mask) -> pd.DataFrame:
        """Give each stage's ``start`` and ``end`` among `rows`, had they a perfect order as in the paper."""
        time, stages = self._staged(lineage, rows)
        ends = stage_cutoffs(time, stages.codes, len(stages.categories))
        return pd.DataFrame(
            {"start": np.r_[time.min(initial=np.inf), ends][:-1], "end": ends}, stages.categories
        )

    def composition(self, lineage: Lineage) -> tuple[Floats, float]:
        """Give the percentage of each stage (columns) in each stage's bin (rows), and the cell accuracy."""
        time, stages = self._staged(lineage.name, lineage.cells)
        counts = stage_composition(time, stages.codes, len(stages.categories))
        return 100 * counts / counts.sum(axis=1, keepdims=True), cell_accuracy(counts)

    def _staged(self, lineage: str, rows: Ints | Mask) -> tuple[Floats, pd.Categorical]:
        stages = self.labels[rows].set_categories(self.orders[lineage]).remove_unused_categories()
        return self.time[rows][stages.notna()], stages.dropna()

    def _stages_on(self, lineage: Lineage) -> pd.Index:
        sizes, own = self.labels.value_counts(), self.labels[lineage.cells].value_counts()
        least = np.minimum(_SHARE_OF_STAGE * sizes, _SHARE_OF_BRANCH * own.sum())
        return self.labels.categories[(own >= least) & (own > 0)]


def _named_paths(
    adata: AnnData,
    stages: Sequence[str] | Mapping[str, Sequence[str]],
    pseudotime_key: str,
    lineages: LineageChoice,
    fate_key: str | None,
) -> list[tuple[Lineage, Sequence[str]]]:
    if not isinstance(stages, Mapping):
        return [(branch, stages) for branch in read_lineages(adata, pseudotime_key, lineages, fate_key)]
    stages = {str(name): path for name, path in stages.items()}
    names = stages if lineages is False else column_names(lineages)
    for name in set(names) - set(stages):
        raise KeyError(f"stages= has no lineage {name!r}. {suggest(name, stages)}")
    (everyone,) = read_lineages(adata, pseudotime_key, False)
    return [(replace(everyone, name=name), stages[name]) for name in names]


def labels_in_time_order(adata: AnnData, key: str, pseudotime_key: str) -> pd.Categorical:
    """Read labels that have an order of their own as ordered, and sort others by their median pseudotime."""
    time, labels = read_pseudotime(adata, pseudotime_key), read_labels(adata, key)
    if labels.ordered or adata.obs[key].dtype.kind in "iuf":
        return labels.as_ordered()
    medians = pd.Series(time).groupby(labels.codes).median().drop(-1, errors="ignore")
    return labels.reorder_categories(labels.categories[medians.sort_values(kind="stable").index])


def count_in_bins(
    values: Floats, labels: pd.Categorical | None, edges: Floats | None = None
) -> tuple[Ints, Floats]:
    """Count finite values by label (rows; the last is for none) and bin, by default the entropy's."""
    edges = histogram(values)[1] if edges is None else edges
    known, n_bins = np.isfinite(values), len(edges) - 1
    n_rows, codes = (
        (1, 0) if labels is None else (len(labels.categories) + 1, labels.codes[known].astype(np.intp))
    )
    bins = np.searchsorted(edges[1:-1], values[known], side="right")
    return cross_counts(np.asarray(codes % n_rows), bins, (n_rows, n_bins)), edges


def pseudotimes(adata: AnnData, names: str | Sequence[str] | None) -> pd.DataFrame:
    """Give a column for each pseudotime, by default for all whose names say that they are one."""
    if names is None:
        names = [key for key in adata.obs if str(key).endswith("pseudotime")]
    return pd.DataFrame({key: read_pseudotime(adata, key) for key in column_names(names)})


def marker_columns(
    adata: AnnData, markers: str | Iterable[str] | None, layer: str | None, pseudotime_key: str
) -> list[Readings]:
    """Read some markers or numeric ``obs`` columns, or none."""
    if markers is None:
        return []
    signals = read_signals(adata, markers, layer, pseudotime_key)
    units = Units.of(signals.source)
    return [units.readings(signals.names[position], signals.values(position)) for position in signals.asked]


def score_tables(
    adata: AnnData, times: pd.DataFrame, stage_key: str | None, stages: StageChoice
) -> dict[str, pd.DataFrame]:
    """Score some pseudotimes against any known stages, and against each other. Each table has its title."""
    scored = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:MAX_SCORED_CELLS])
    sample, tables = times.iloc[scored], {}
    sampled = f", {len(scored):,} cells" if len(scored) < adata.n_obs else ""
    if stage_key is not None:
        cells = AnnData(
            obs=sample.assign(**{stage_key: adata.obs[stage_key].array[scored]}).rename(index=str)
        )
        scores = {key: metrics.ordering(cells, stage_key, stages=stages, pseudotime_key=key) for key in times}
        tables[f"scores{sampled}"] = pd.DataFrame(scores).loc[list(_SCORES)].rename(index=_SCORES)
    # Ranking first puts infinite times last.
    return tables | {f"agreement (Spearman){sampled}": sample.rank().corr(method="spearman")}
