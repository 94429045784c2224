"""Place the cells in a plane: an embedding, or two markers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from timeflow import keys
from timeflow.data.slots import dense, entry
from timeflow.data.values import MAX_FEATURES, Values
from timeflow.numerics.arrays import Floats
from timeflow.pl._figure import label

_EMBEDDINGS = ("X_umap", "X_tsne", keys.Keys().map, "X_pca")
_CELLS_FOR_AXES = 10_000


@dataclass(frozen=True)
class Plane:
    """Two coordinates for each cell, and their names."""

    points: Floats
    names: Sequence[str]
    has_units: bool

    @classmethod
    def of(cls, adata: AnnData, basis: str | None, markers: Sequence[str] | None, layer: str | None) -> Self:
        """Read `markers` or `basis`. Without either, take a stored embedding or two principal components."""
        if markers is not None:
            if basis is not None or isinstance(markers, str) or len(markers) != 2:
                raise ValueError("Pass either basis= or markers=, with two markers.")
            features = Values.stored(adata, layer).features(markers)
            return cls(features.values, features.names, has_units=True)
        basis = basis or next((name for name in _EMBEDDINGS if name in adata.obsm), None)
        if basis is None:
            if not 2 <= adata.n_vars <= MAX_FEATURES:
                raise ValueError(
                    "adata has no embedding to draw on. Pass basis=, or markers= with two markers."
                )
            values = dense(Values.stored(adata, layer).logs())
            sample = values[:: max(1, len(values) // _CELLS_FOR_AXES)]
            components = np.linalg.eigh(np.cov(sample[np.isfinite(sample).all(axis=1)].T))[1][:, [-1, -2]]
            return cls(values @ components.astype(values.dtype), ["PC 1", "PC 2"], has_units=False)
        points = dense(entry(adata.obsm, f"X_{basis}" if f"X_{basis}" in adata.obsm else basis, "obsm"))
        if points.ndim != 2 or points.shape[1] < 2:
            raise ValueError(f"The embedding {basis!r} has fewer than two columns. Name another with basis=.")
        # scanpy's first diffusion component is the steady state, which it does not draw either.
        name = basis.removeprefix("X_").removeprefix(f"{keys.TIMEFLOW}_")
        first = int(name == "diffmap" and points.shape[1] > 2)
        return cls(points[:, first : first + 2], [f"{name.upper()} {i}" for i in (1, 2)], has_units=False)

    def label(self, panel: Axes) -> None:
        """Name the axes. An embedding's get no ticks."""
        label(panel, x=self.names[0], y=self.names[1])
        if not self.has_units:
            panel.set(xticks=[], yticks=[])
