"""The markers of a reference, and how to bring new cells' values into line with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys, pp
from timeflow.access.fitted import recorded_source
from timeflow.access.inputs import Features, Source, read_features
from timeflow.access.markers import match_panel
from timeflow.core.arrays import Floats, Ints
from timeflow.cytometry.channels import spelling_key

_MOST_CARRIED = 200


@dataclass(frozen=True)
class Query:
    """New cells under the reference's names for the markers. The first `n_features` place the cells."""

    values: Floats
    names: list[str]
    n_features: int
    columns: Ints  # in the new cells' `var`; none for an embedding
    changed: bool  # whether the values differ from those in the AnnData

    @property
    def coordinates(self) -> Floats:
        """The values that place the cells."""
        return np.ascontiguousarray(self.values[:, : self.n_features])

    def as_layer(self, n_vars: int) -> Floats:
        """Lay the values out as the new cells' markers are. Those that the reference lacks are NaN."""
        sources = np.full(n_vars, -1)
        sources[self.columns] = np.arange(len(self.columns))
        layer = self.values.take(sources, axis=1)
        layer[:, sources < 0] = np.nan
        return layer


@dataclass(frozen=True)
class Panel:
    """`features` place the cells. Other `markers` are followed along pseudotime, if new cells have them."""

    features: list[str]
    markers: list[str]
    use_rep: str | None
    preprocessing: dict[str, Any] | None

    @classmethod
    def of(cls, adata: AnnData, record: Mapping[str, Any]) -> Self:
        """Describe the input of a stored density or pseudotime."""
        source, features = recorded_source(record), list(map(str, record["features"]))
        if source.use_rep is not None:
            return cls(features, [], source.use_rep, None)
        carried = map(str, adata.var_names) if adata.n_vars <= _MOST_CARRIED else []
        markers = list(dict.fromkeys([*features, *carried]))
        # The record of preprocessing is about X.
        return cls(
            features, markers, None, adata.uns.get(keys.PREPROCESSING) if source.layer is None else None
        )

    def prepare(self, adata: AnnData, layer: str | None = None, use_rep: str | None = None) -> Query:
        """Match the markers, and give them the preprocessing that they lack. A layer is used as it is."""
        source = Source.of(layer, use_rep, None)
        if self.use_rep is not None or source.use_rep is not None:
            embedding = self._embedding(adata, source)
            return Query(embedding.values, self.features, len(self.features), np.empty(0, np.intp), False)
        own = list(map(str, adata.var_names))
        columns = dict(zip(self.features, match_panel(self.features, own), strict=True))
        spare = {spelling_key(name): i for i, name in enumerate(own) if i not in columns.values()}
        for name in self.markers[len(self.features) :]:
            if spelling_key(name) in spare:
                columns[name] = spare.pop(spelling_key(name))
        names, positions = list(columns), np.array(list(columns.values()))
        replayed = self.preprocessing is not None and layer is None
        if replayed:
            treated = AnnData(var=pd.DataFrame(index=names), uns={keys.PREPROCESSING: self.preprocessing})
            values = read_features(pp.replay(_bare(adata), treated), Source()).values
        else:
            values = read_features(adata, Source(layer, None, tuple(own[i] for i in positions))).values
        return Query(values, names, len(self.features), positions, replayed)

    def _embedding(self, adata: AnnData, source: Source) -> Features:
        if self.use_rep is None:
            raise ValueError("The reference was made from markers, so leave out use_rep=.")
        if source.use_rep is None:
            raise ValueError(
                f"The reference was made from obsm[{self.use_rep!r}]. Put the new cells in that same space, "
                "by a joint embedding or with sc.tl.ingest, and name it with use_rep=. An embedding of the "
                "new cells alone has other axes."
            )
        embedding = read_features(adata, source)
        if len(embedding.names) != len(self.features):
            raise ValueError(
                f"obsm[{source.use_rep!r}] has {len(embedding.names)} columns, and the reference has "
                f"{len(self.features)}. Put the new cells in the reference's space."
            )
        return embedding


def _bare(adata: AnnData) -> AnnData:
    """Share what preprocessing reads, so that the replay's copy leaves out graphs and embeddings."""
    if adata.isbacked or adata.is_view or not (adata.obsp or adata.obsm):
        return adata
    return AnnData(adata.X, obs=adata.obs, var=adata.var, uns=adata.uns, layers=dict(adata.layers))
