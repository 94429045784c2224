"""The markers of a reference, and how to bring new cells' values into line with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import AlignedBatches
from timeflow.cytometry.cleaning.lost import file_shares
from timeflow.cytometry.units import Units
from timeflow.data.checksums import Inputs
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import kind_of, steps_done, steps_to_uns, value_steps
from timeflow.data.records import Record
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import Draft
from timeflow.data.value_scale import require_one_scale, require_transformed
from timeflow.data.values import Features, Source, finite, read_features
from timeflow.numerics.arrays import Floats, Ints, Mask, inspected_rows
from timeflow.panel.channels import spelling_key
from timeflow.panel.markers import marker_key
from timeflow.panel.matching import match_panel, suggest
from timeflow.reference.replay import read_source, replay_panel, replay_steps, with_panel
from timeflow.selection.keep import Keep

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
    doubts: Sequence[Doubt] = ()  # of those steps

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
    def of(cls, adata: AnnData, record: Record, watched: Sequence[str] = ()) -> Self:
        """Describe the input of a stored density or pseudotime. `watched` markers count as features too."""
        source, features = record.source, [*map(str, record["features"]), *watched]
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

    @property
    def units(self) -> Units:
        """What took the markers from the instrument's units to the reference's values."""
        steps = steps_done(self.preprocessing) if self.preprocessing else {}
        return Units.of_steps(steps, {name: [name] for name in self.markers})

    def completed(self, adata: AnnData) -> AnnData:
        """Give new cells as if they had been read as the reference's were."""
        return with_panel(adata, steps_done(self.preprocessing) if self.preprocessing else {}, self.markers)

    def junk_shares(self, samples: Sequence[str]) -> Floats:
        """Give the share that cleaning removed from each sample. It is NaN unless a file has that name."""
        steps = {} if self.preprocessing is None else steps_done(self.preprocessing)
        return file_shares(steps).reindex(samples).to_numpy()

    def as_measured(self, *, clean: bool = True, keep: bool = True) -> Self:
        """Leave out an alignment without anchors, and the cleaning and the gates unless they are wanted."""
        if self.preprocessing is None:
            return self
        steps = steps_done(self.preprocessing)
        wanted = {
            "align": "align" in steps and AlignedBatches.from_uns(steps["align"]).anchored,
            "clean": clean,
            "keep": keep,
            "gate": keep
            and any(Keep(own).needs_gates for name, own in steps.items() if kind_of(name) == "keep"),
        }
        steps = {name: own for name, own in steps.items() if wanted.get(kind_of(name), True)}
        return replace(self, preprocessing=steps_to_uns(steps))

    def prepare(
        self, adata: AnnData, layer: str | None = None, use_rep: str | None = None, *, partial: bool = False
    ) -> Query:
        """Match the markers, and give them the preprocessing that they lack. A layer is used as it is.

        A `partial` query may lack features, and have NaN for those that only some samples lack.
        """
        columns: Ints
        source, changed = Source.of(layer, use_rep, None), False
        draft = Draft(adata, reads_x=not (source.layer or source.use_rep or self.use_rep))
        if self.use_rep is not None or source.use_rep is not None:
            features, names, columns = self._embedding(adata, source), self.features, np.empty(0, np.intp)
        else:
            steps = steps_done(self.preprocessing) if self.preprocessing and layer is None else {}
            replay_panel(draft, steps)
            names, columns = self._match(draft.names, partial)
            if steps:
                replay_steps(draft, steps, names, columns)
            if changed := bool(value_steps(steps)):
                values = draft.values.take(columns, axis=1)
            else:
                values = dense(stored_matrix(adata, layer)[:, columns])
            own = list(map(str, adata.var_names[columns]))
            features = (
                Features(values, own) if partial and not np.isinf(values).any() else finite(values, own)
            )
            if "transform" not in draft.steps or layer is not None:
                require_transformed(adata, np.nan_to_num(values[inspected_rows(len(values))]), layer)
            require_one_scale(adata, values)
        # The cells get no gates, since gating them later would outdate their projection.
        draft.obs.pop(keys.GATE, None)
        n_features, inputs = len(set(names) & set(self.features)), source.inputs(features)
        return Query(
            features.values, names, n_features, columns, changed, inputs, draft.kept, draft.obs, draft.doubts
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
