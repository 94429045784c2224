"""Keep a programme of genes, such as the cell cycle, from steering.

Regressing its score out of all cells would also remove the development that goes with it, since progenitors
divide and mature cells do not. So the genes that follow it are left out, and what remains of it in the others
is measured among like cells only.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.data.doubts import Doubt
from timeflow.data.records import Slots, merged
from timeflow.data.slots import column_names, dense
from timeflow.data.space import Space, default_source, n_with_signal, with_components
from timeflow.data.values import Source, Values, read_cells
from timeflow.graph.kmeans import cluster_labels, kmeans
from timeflow.numerics.arrays import TINY, Floats, Ints, Mask, inspected_rows
from timeflow.numerics.groups import group_means, within_groups
from timeflow.numerics.rows import shuffled_rows
from timeflow.panel.cell_cycle import CELL_CYCLE, FEWEST_GENES, led_by_cycle, phase_genes
from timeflow.progress import logger

Ignored: TypeAlias = str | Iterable[str] | None
_FOLLOWS = 0.3  # a correlation
_STAGES, _ROUNDS, _SAMPLE = 10, 3, 20_000


def space_without(
    adata: AnnData, source: Source | None, ignore: str | Iterable[str], symbols: str | None, slots: keys.Keys
) -> Space:
    """Read the `source` as it is without the genes to `ignore`, and those that follow them."""
    source = (source or default_source(adata) or Source(use_rep=keys.PCA)).steering(adata)
    scores, is_named = _programme(adata, source.layer, ignore, symbols)
    values = Values.stored(adata, source.layer)
    ignored = is_named | _following(values, scores)
    if ignored.all():
        raise ValueError("Every gene follows those of ignore=, so none is left to steer. Name fewer.")
    logger.info("%d genes do not steer, and are flagged in var[%r].", ignored.sum(), slots.ignored)
    written: Slots = {"var": {slots.ignored: ignored}}
    if source.use_rep is None:
        chosen = np.arange(adata.n_vars) if source.markers is None else values.find(source.markers)
        source = replace(source, markers=tuple(adata.var_names[chosen[~ignored[chosen]]]))
        return Space(source, read_cells(adata, source), written)

    holder = with_components(adata, source.n_pcs, among=~ignored)
    points = holder.obsm[keys.PCA][:, : source.n_pcs or n_with_signal(holder)]
    # An integrated embedding cannot be made again.
    given = points if source.use_rep == keys.PCA else read_cells(adata, source).values
    states = points
    for _ in range(_ROUNDS):  # The programme itself parts the first clusters, which hides some of its effect.
        states = points - scores @ _effects(points, scores, states)
    points = given - scores @ _effects(given, scores, states)
    holder.obsm[slots.space] = points = np.ascontiguousarray(points, np.float32)
    source = Source(use_rep=slots.space)
    return Space(source, read_cells(holder, source), merged(written, {"obsm": {slots.space: points}}))


def _programme(
    adata: AnnData, layer: str | None, ignore: str | Iterable[str], symbols: str | None
) -> tuple[Floats, Mask]:
    """Give each cell's mean of each set of genes, and flag those genes in ``var``."""
    values = Values.read(adata, layer)
    names = column_names(ignore)
    if not names:
        raise ValueError(f"ignore= is empty. Pass {CELL_CYCLE!r} or some genes, or leave it out.")
    genes = [name for name in names if name.lower().replace("_", " ") != CELL_CYCLE]
    sets: list[Ints] = []
    if len(genes) < len(names):
        sets = [np.flatnonzero(own) for own in phase_genes(values.labels(symbols)) if own.any()]
        if (n_known := sum(map(len, sets))) < FEWEST_GENES:
            raise ValueError(
                f"Only {n_known} of these genes are human or mouse markers of the cell cycle. Name the "
                "column of symbols with gene_symbols=, or list your species' markers in ignore=."
            )
    if genes:
        sets.append(values.find(genes, symbols))
    scores = np.nan_to_num(np.column_stack([dense(values.logs(own)).mean(axis=1) for own in sets]))
    return scores, adata.var_names.isin(values.var.index[np.concatenate(sets)])


def _following(values: Values, scores: Floats) -> Mask:
    """Flag the genes that rise with any of the scores."""
    rows = inspected_rows(len(scores))
    genes, scores = dense(values.of_cells(rows).logs()), scores[rows] - scores[rows].mean(axis=0)
    spreads = np.outer(scores.std(axis=0), genes.std(axis=0)) + TINY
    return (scores.T.astype(genes.dtype) @ genes / len(genes) > _FOLLOWS * spreads).any(axis=0)


def _effects(points: Floats, scores: Floats, states: Floats) -> Floats:
    """Regress the `points` on the `scores` within clusters of cells whose `states` are alike."""
    rows = shuffled_rows(states, _SAMPLE)
    sample = states[rows]
    clusters = cluster_labels(kmeans(sample, _STAGES, np.random.default_rng(0)), sample)
    return np.linalg.lstsq(within_groups(scores[rows], clusters), within_groups(points[rows], clusters))[0]


def cycle_doubts(adata: AnnData, time: Floats, layer: str | None, symbols: str | None) -> list[Doubt]:
    """Doubt an order that follows the cell cycle."""
    names = [var.get(symbols, var.index) for var in (adata.var, (adata.raw or adata).var)]
    if adata.X is None or max(phase_genes(own).sum() for own in names) < FEWEST_GENES:
        return []
    values, rows = Values.read(adata, layer), inspected_rows(adata.n_obs)
    stages = np.argsort(np.argsort(time[rows])) * _STAGES // len(time[rows])
    change = group_means(values.of_cells(rows).logs(), stages).var(axis=0)
    evidence = led_by_cycle(change, values.labels(symbols))
    return [Doubt(CELL_CYCLE, f"The order follows the cell cycle: {evidence}", "", 0, 1)] * bool(evidence)
