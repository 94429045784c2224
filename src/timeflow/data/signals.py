"""Read what is followed along a pseudotime: markers, and numeric columns of ``obs``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from anndata import AnnData
from scipy import sparse

from timeflow import keys
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import require_fresh, writer_of
from timeflow.data.values import Values
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.markers import short_names


@dataclass(frozen=True)
class Signals:
    """What is fitted: markers of ``var``, then genes that only ``raw`` has, and then ``obs`` columns."""

    names: list[str]
    labels: list[str]  # the names to show
    columns: Ints  # of the first kind, in ``var``
    source: Values | None
    features: Ints  # of the first two kinds, in `source`
    scores: list[Floats]
    asked: list[int]  # positions in `names`, in the order in which the user named them

    @cached_property
    def matrix(self) -> Any:
        """The values of the first two kinds."""
        return None if self.source is None else self.source.logs(self.features)

    def normalised_by(self, genes: Sequence[str]) -> Self:
        """Take each cell's size from these genes, if there are any."""
        return self if self.source is None else replace(self, source=self.source.normalised_by(genes))

    @property
    def obs(self) -> list[str]:
        """The names of the `scores`."""
        return self.names[len(self.features) :]

    def shown(self, positions: Iterable[int]) -> list[str]:
        """Label some signals. A panel's markers lose their dyes."""
        labels = [self.labels[position] for position in positions]
        return labels if self.source is not None and self.source.are_genes else short_names(labels)

    def values(self, position: int) -> Floats:
        """Give one signal's value in each cell."""
        if position >= len(self.features):
            return self.scores[position - len(self.features)]
        return (
            self.matrix[:, [position]].toarray()[:, 0]
            if sparse.issparse(self.matrix)
            else self.matrix[:, position]
        )


def read_signals(
    adata: AnnData,
    markers: str | Iterable[str] | None,
    layer: str | None,
    pseudotime_key: str,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    *,
    measured: bool = False,
) -> Signals:
    """Read markers and numeric ``obs`` columns by name, or else all markers.

    Along a projected pseudotime, the default is the values that were placed.
    """
    markers, layer = placed_values(adata, markers, layer, pseudotime_key)
    wanted = (
        [markers]
        if isinstance(markers, str)
        else list(dict.fromkeys(map(str, () if markers is None else markers)))
    )
    is_score = np.array([name in adata.obs and name not in adata.var_names for name in wanted], dtype=bool)
    scores = list(compress(wanted, is_score))
    require_fresh(adata, *(("obs", name) for name in scores))
    numbers, none = [read_numbers(adata, name) for name in scores], np.empty(0, np.intp)
    if not adata.n_vars if markers is None else is_score.all():
        if not scores:
            raise ValueError("There are no markers to fit. Name at least one.")
        return Signals(scores, scores, none, None, none, numbers, list(range(len(scores))))

    source = Values.read(adata, layer, use_raw, measured=measured)
    in_var = np.arange(len(source.var))
    if not source.var.index.equals(adata.var_names):
        in_var = adata.var_names.get_indexer(source.var.index)
    features: Ints
    if markers is None:
        features = np.flatnonzero((in_var >= 0) | bool(use_raw))
        is_score = np.zeros(len(features), dtype=bool)
    else:
        features = source.find(compress(wanted, ~is_score), gene_symbols)
    kind = np.full(len(is_score), 2)
    kind[~is_score] = in_var[features] < 0
    features = features[np.argsort(kind[~is_score], kind="stable")]
    return Signals(
        names=[*map(str, source.var.index[features]), *scores],
        labels=[*map(str, source.labels(gene_symbols)[features]), *scores],
        columns=in_var[features[: np.sum(kind == 0)]],
        source=source,
        features=features,
        scores=numbers,
        asked=np.argsort(np.argsort(kind, kind="stable")).tolist(),
    )


def placed_values(
    adata: AnnData, markers: str | Iterable[str] | None, layer: str | None, pseudotime_key: str
) -> tuple[str | Iterable[str] | None, str | None]:
    """Fill in the markers and the layer that were placed, if the pseudotime comes from a projection."""
    projection = read_projection(adata, pseudotime_key, layer)
    layer = layer or projection.get("layer")
    if markers is None and layer is not None and layer == projection.get("layer"):
        markers = adata.var_names[adata.var_names.isin(projection["markers"])]
    return markers, layer


def read_projection(adata: AnnData, pseudotime_key: str, layer: str | None) -> Mapping[str, Any]:
    """Get the record of the projection that gave a pseudotime, or an empty one.

    Without the record it is unknown which values were placed, unless the user names their `layer`.
    """
    record, slots = writer_of(adata, ("obs", pseudotime_key)), keys.Keys.of_pseudotime(pseudotime_key)
    if record is None and pseudotime_key == slots.pseudotime and slots.markers in adata.layers and not layer:
        raise ValueError(
            "These cells were projected, but the record of which values were placed is gone, as after "
            f'anndata.concat. Pass layer="{slots.markers}", or concatenate with uns_merge="same".'
        )
    return record.entry if record and record.tool == "project" else {}
