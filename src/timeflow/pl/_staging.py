"""Find the stages along each lineage, and mark them on a pseudotime axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.patches import StepPatch
from matplotlib.transforms import Affine2D

from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_pseudotime
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.matching import suggest
from timeflow.pl._figure import GUIDE, AxesLike
from timeflow.pl._scatter import Coloring, require_one_color
from timeflow.stats.scores import stage_cutoffs
from timeflow.trajectory.lineages import Lineage, LineageChoice, read_lineages
from timeflow.trajectory.trends import TrendSettings

StageChoice: TypeAlias = Sequence[str] | Mapping[str, Sequence[str]] | None

# A stage counts as on a branch if the branch has this share of it, or if it is this share of the branch.
_SHARE_OF_STAGE, _SHARE_OF_BRANCH = 0.25, 0.05


@dataclass(frozen=True)
class Staging:
    """The lineages to draw, and the colours of their cells' stages."""

    lineages: list[Lineage]
    coloring: Coloring
    orders: Mapping[str, Ints]  # each lineage's stages from first to last, as codes of `coloring`
    order_known: bool = True  # If not, it was taken from the pseudotime, and cannot judge that.

    @classmethod
    def of(
        cls,
        adata: AnnData,
        key: str,
        stages: StageChoice,
        pseudotime_key: str,
        lineages: LineageChoice = None,
        fate_key: str | None = None,
    ) -> Self:
        """Take the lineages from `stages`, or else from the fates.

        Without `stages`, labels keep their own order if they have one, and else go by median pseudotime.
        """
        require_one_color(key)
        if stages is not None:
            return cls._of_named(adata, key, stages, pseudotime_key, lineages, fate_key)
        labels = labels_in_time_order(adata, key, pseudotime_key)
        if not len(labels.categories):
            raise ValueError(f"obs[{key!r}] has no labels. Name a column of stages.")
        coloring = Coloring.of_labels(adata, key, labels)
        branches = read_lineages(adata, pseudotime_key, lineages, fate_key)
        sizes = coloring.sizes()
        orders = {}
        for branch in branches:
            on_branch = coloring.sizes(branch.cells)
            belongs = on_branch >= np.minimum(_SHARE_OF_STAGE * sizes, _SHARE_OF_BRANCH * on_branch.sum())
            orders[branch.name] = np.flatnonzero(belongs & (on_branch > 0))
        return cls(branches, coloring, orders, labels.ordered)

    @classmethod
    def of_curves(cls, adata: AnnData, key: str | None, stages: StageChoice, settings: TrendSettings) -> Self:
        """Do as :meth:`of` for a plot of curves, whose cells need no labels."""
        choice = (settings.pseudotime_key, settings.lineages, settings.fate_key)
        if key is not None:
            return cls.of(adata, key, stages, *choice)
        if stages is not None:
            raise ValueError('stages= needs the column that holds them, such as color="stage".')
        return cls(read_lineages(adata, *choice), Coloring.of(adata, None), {})

    @classmethod
    def _of_named(
        cls,
        adata: AnnData,
        key: str,
        stages: Sequence[str] | Mapping[str, Sequence[str]],
        pseudotime_key: str,
        lineages: LineageChoice,
        fate_key: str | None,
    ) -> Self:
        if isinstance(stages, Mapping):
            names = (
                list(stages) if lineages is None or lineages is False else np.atleast_1d(lineages).tolist()
            )
            for name in set(names) - set(stages):
                raise KeyError(f"stages= has no lineage {name!r}. {suggest(name, stages)}")
            everyone = read_lineages(adata, pseudotime_key, False)[0]
            paths = [(str(name), everyone, stages[name]) for name in names]
        else:
            branches = read_lineages(adata, pseudotime_key, False if lineages is None else lineages, fate_key)
            paths = [(branch.name, branch, stages) for branch in branches]
        labels = read_labels(
            adata, key, list(dict.fromkeys(str(stage) for *_, path in paths for stage in path))
        )
        orders = {
            name: labels.categories.get_indexer(list(dict.fromkeys(map(str, path))))
            for name, _, path in paths
        }
        chosen = [
            Lineage(name, branch.cells & np.isin(labels.codes, orders[name]), branch.probability)
            for name, branch, _ in paths
        ]
        for lineage in chosen:
            if not lineage.cells.any():
                raise ValueError(
                    f"No cell of {lineage.name or 'adata'} has a pseudotime and one of the stages."
                )
        return cls(chosen, Coloring.of_labels(adata, key, labels), orders)

    def explain(self, axes: Sequence[Axes], ax: AxesLike | None) -> None:
        """Add the legend of the stages that occur in the lineages."""
        self.coloring.explain(axes, ax, np.any([lineage.cells for lineage in self.lineages], axis=0))

    def ranks(self, lineage: str, rows: Ints) -> tuple[Ints, Ints]:
        """Give those of `rows` that are in a stage of the lineage, and the place of that stage in it."""
        order = self.orders[lineage]
        place = np.full(len(self.coloring.names) + 1, -1)
        place[order] = np.arange(len(order))
        ranks = place[self.coloring.codes[rows]]
        return rows[ranks >= 0], ranks[ranks >= 0]

    def edges(self, lineage: str, rows: Ints, time: Floats) -> Floats:
        """Give the first finite time among `rows`, and then the paper's cut-off for each stage."""
        rows, ranks = self.ranks(lineage, rows[np.isfinite(time[rows])])
        if not len(rows):
            return np.empty(0)
        return np.r_[time[rows].min(), stage_cutoffs(time[rows], ranks, len(self.orders[lineage]))]

    def shade(self, panel: Axes, lineage: str, edges: Floats) -> None:
        """Tint each stage's stretch of the x axis, and draw the boundaries between them."""
        across = panel.get_xaxis_transform()
        regions = [[(start, 0), (start, 1), (end, 1), (end, 0)] for start, end in pairwise(edges)]
        colors = [self.coloring.colors[code] for code in self.orders[lineage]]
        tints = PolyCollection(
            regions, facecolors=colors, alpha=0.1, linewidths=0, transform=across, zorder=0
        )
        lines = [[(edge, 0), (edge, 1)] for edge in edges[1:-1]]
        boundaries = LineCollection(lines, colors=GUIDE, linewidths=0.6, linestyles="--", transform=across)
        panel.add_collection(tints, autolim=False)
        panel.add_collection(boundaries, autolim=False)


def labels_in_time_order(adata: AnnData, key: str, pseudotime_key: str) -> pd.Categorical:
    """Read labels that have an order of their own as ordered, and sort others by their median pseudotime."""
    time, labels = read_pseudotime(adata, pseudotime_key), read_labels(adata, key)
    if labels.ordered or adata.obs[key].dtype.kind in "iuf":
        return labels.as_ordered()
    medians = pd.Series(time).groupby(labels.codes).median().drop(-1, errors="ignore")
    return labels.reorder_categories(labels.categories[medians.sort_values(kind="stable").index])


def count_in_bins(time: Floats, codes: Ints, n_labels: int, edges: Floats) -> Ints:
    """Count cells by label (rows; the last is for cells without one) and bin (columns)."""
    n_bins = len(edges) - 1
    cell = codes % (n_labels + 1) * n_bins + np.searchsorted(edges[1:-1], time, side="right")
    return np.bincount(cell, minlength=(n_labels + 1) * n_bins).reshape(-1, n_bins)


def draw_stack(
    panel: Axes, heights: Floats | Ints, edges: Floats, colors: Sequence[str], **placement: Any
) -> None:
    """Stack the rows of `heights` as filled steps. The panel's limits stay as they are."""
    for height, top, color in zip(heights, np.cumsum(heights, axis=0), colors, strict=True):
        panel.add_artist(StepPatch(top, edges, baseline=top - height, color=color, linewidth=0, **placement))


def draw_strip(panel: Axes, counts: Ints, edges: Floats, colors: Sequence[str], height: float) -> None:
    """Show each bin's mix of labels in the top `height` of the panel, where rare stages stand out."""
    at_top = Affine2D().scale(1, height).translate(0, 1 - height) + panel.get_xaxis_transform()
    draw_stack(panel, counts / np.maximum(counts.sum(axis=0), 1), edges, colors, transform=at_top)
