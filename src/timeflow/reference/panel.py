"""The markers of a reference, and how to bring new cells' values into line with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import AlignedBatches
from timeflow.data.checksums import Inputs
from timeflow.data.provenance import steps_done, steps_to_uns
from timeflow.data.records import Record
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import Draft
from timeflow.data.value_scale import require_one_scale, require_transformed
from timeflow.data.values import Features, Source, finite, read_features
from timeflow.numerics.arrays import Floats, Ints, Mask, inspected_rows
from timeflow.panel.channels import spelling_key
from timeflow.panel.markers import marker_key
from timeflow.panel.matching import match_panel, suggest
from timeflow.reference.replay import read_source, replayed

_MOST_CARRIED = 200


@dataclass(frozen=True)
class Query:
    """New cells under the reference's names for the markers. The first `n_features` place the cells."""

    values: Floats
    names: list[str]
    n_features: int
    columns: Ints  # in the new cells' `var`; none for an embedding
    changed: bool  # whether the values differ from those in the AnnData
    inputs: Inputs
    kept: Mask  # the cells that no step would remove
    obs: Mapping[str, Any]  # the columns that the steps would write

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
    def of(cls, adata: AnnData, record: Record) -> Self:
        """Describe the input of a stored density or pseudotime."""
        source, features = record.source, list(map(str, record["features"]))
        if source.use_rep is not None:
            return cls(features, [], source.use_rep, None)
        carried = map(str, adata.var_names) if adata.n_vars <= _MOST_CARRIED else []
        markers = list(dict.fromkeys([*features, *carried]))
        # The record of preprocessing is about X.
        if source.layer is not None or keys.PREPROCESSING not in adata.uns:
            return cls(features, markers, None, None)
        read_source(adata)  # It refuses markers that were renamed since.
        return cls(features, markers, None, adata.uns[keys.PREPROCESSING])

    @property
    def is_stained(self) -> bool:
        """Whether the features are markers, whose staining can differ, and no embedding."""
        return self.use_rep is None

    def as_measured(self, *, clean: bool = True) -> Self:
        """Leave out an alignment without anchors, and unless new cells are to be `clean`, the cleaning."""
        if self.preprocessing is None:
            return self
        steps = steps_done(self.preprocessing)
        if "align" in steps and not AlignedBatches.from_uns(steps["align"]).anchored:
            del steps["align"]
        if not clean:
            steps.pop("clean", None)
        return replace(self, preprocessing=steps_to_uns(steps))

    def prepare(
        self, adata: AnnData, layer: str | None = None, use_rep: str | None = None, *, partial: bool = False
    ) -> Query:
        """Match the markers, and give them the preprocessing that they lack. A layer is used as it is.

        A `partial` query may lack features, and have NaN for those that only some samples lack.
        """
        positions: Ints
        source, draft = Source.of(layer, use_rep, None), Draft(adata)
        if self.use_rep is not None or source.use_rep is not None:
            features, names, positions = self._embedding(adata, source), self.features, np.empty(0, np.intp)
        else:
            names, positions = self._match(draft.names, partial)
            source = Source(layer, None, tuple(own := [draft.names[i] for i in positions]))
            if self.preprocessing is not None and layer is None:
                draft = replayed(adata, steps_done(self.preprocessing), names, positions)
                values = draft.values.take(positions, axis=1)
            else:
                values = dense(stored_matrix(adata, layer)[:, positions])
            features = (
                Features(values, own) if partial and not np.isinf(values).any() else finite(values, own)
            )
            if "transform" not in draft.steps or layer is not None:
                require_transformed(adata, np.nan_to_num(values[inspected_rows(len(values))]), layer)
            require_one_scale(adata, values)
        inputs = source.inputs(features)
        return Query(
            features.values,
            names,
            len(set(names) & set(self.features)),
            positions,
            draft.is_changed,
            inputs,
            draft.kept,
            draft.obs,
        )

    def _match(self, own: list[str], partial: bool) -> tuple[list[str], Ints]:
        """Find the features, and those of the other markers that are there, among the cells' `own`."""
        found = match_panel(self.features, own, partial=partial)
        if max(found) < 0:
            raise KeyError(
                f"The new cells lack the markers {self.features[:30]}. {suggest(self.features[0], own)}"
            )
        columns = {name: column for name, column in zip(self.features, found, strict=True) if column >= 0}
        # The same spelling comes first, and then the same marker on another dye.
        for key in (spelling_key, marker_key):
            taken = set(columns.values())
            spare = {key(name): i for i, name in enumerate(own) if i not in taken}
            for name in self.markers[len(self.features) :]:
                if name not in columns and key(name) in spare:
                    columns[name] = spare.pop(key(name))
        columns = {name: columns[name] for name in self.markers if name in columns}
        return list(columns), np.array(list(columns.values()))

    def _embedding(self, adata: AnnData, source: Source) -> Features:
        if self.use_rep is None:
            raise ValueError("The reference was made from markers, so leave out use_rep=.")
        if source.use_rep is None:
            raise ValueError(
                f"The reference was made from obsm[{self.use_rep!r}]. Put the new cells in that same space, "
                "by a joint embedding or with sc.tl.ingest, and name it with use_rep=. An embedding of the "
                "new cells alone has other axes."
            )
        # The reference may have used only the first of its principal components.
        n_pcs = len(self.features) if self.use_rep == keys.PCA else None
        embedding = read_features(adata, Source(use_rep=source.use_rep, n_pcs=n_pcs))
        if len(embedding.names) != len(self.features):
            raise ValueError(
                f"obsm[{source.use_rep!r}] has {len(embedding.names)} columns, and the reference has "
                f"{len(self.features)}. Put the new cells in the reference's space."
            )
        return embedding
