"""Place cells sample by sample, and note what is unusual about each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from timeflow.access.inputs import finite
from timeflow.core.arrays import Floats, Ints, Mask
from timeflow.core.cohort.atlas import N_NEIGHBORS, Atlas
from timeflow.core.cohort.placement import Placement, place
from timeflow.core.cohort.staining import NOTABLE_SHIFT, Populations

MOST_LACKING = 1 / 3
"""The share of the reference's markers that a sample may lack."""
_FEWEST_DESCRIBED, _MOST_NAMED = 10, 5
_NOTABLE_DISPLACEMENT = 0.05  # of a marker's range


@dataclass(frozen=True)
class Placed:
    """Each cell's nearest reference cells and its flags, and the tables of :func:`timeflow.tl.project`."""

    neighbors: Ints
    novelty: Floats
    novel: Mask
    foreign: Mask
    samples: pd.DataFrame
    staining: pd.DataFrame


@dataclass(frozen=True)
class Placer:
    """Places samples on an `atlas` of these `features`, by those that each sample has."""

    atlas: Atlas
    features: list[str]
    _views: dict[bytes, tuple[Atlas, Populations]] = field(default_factory=dict)

    def place(
        self, values: Floats, names: Sequence[str], samples: pd.Categorical, align: bool, max_novelty: float
    ) -> Placed:
        """Place each sample by itself. Cells without a sample are not placed, and have NaN as novelty."""
        n_cells, columns = len(values), pd.Index(self.features).get_indexer(names)
        neighbors = np.zeros((n_cells, min(N_NEIGHBORS, len(self.atlas.points) - 1)), np.int32)
        novelty, (novel, foreign) = np.full(n_cells, np.nan, np.float32), np.zeros((2, n_cells), bool)
        checks, stainings = [], []
        for name, rows in pd.Series(samples).groupby(samples, observed=True).indices.items():
            cells = values[rows]
            measured = ~np.isnan(cells).all(axis=0)
            own = [self.features[column] for column in columns[measured]]
            lacking = self.require_enough(own, f"The sample {name!r} lacks")
            cells = finite(cells if measured.all() else np.ascontiguousarray(cells[:, measured]), own).values
            atlas, populations = self._view(columns[measured])
            staining = populations.match(cells)
            found = place(atlas, staining.apply(cells) if align else cells, max_novelty)
            neighbors[rows], novelty[rows] = found.neighbors, found.novelty
            novel[rows], foreign[rows] = found.novel, found.foreign

            line = {"gain": staining.gain, "offset": staining.offset, "shift": staining.shift}
            stainings.append(pd.DataFrame({"sample": name, "marker": own, **line}))
            described = _described(found, pd.Series(np.abs(staining.shift), own), atlas)
            checks.append({"sample": name, "cells": len(rows), **described, "lacking_markers": lacking})
        tables = pd.DataFrame(checks), pd.concat(stainings, ignore_index=True)
        return Placed(neighbors, novelty, novel, foreign, *(table.rename(index=str) for table in tables))

    def require_enough(self, present: Sequence[str], subject: str) -> str:
        """List the features that are lacking, unless they are too many."""
        lacking = list(pd.Index(self.features).difference(present, sort=False))
        if len(lacking) > (most := int(MOST_LACKING * len(self.features))):
            raise KeyError(
                f"{subject} the markers {lacking[:30]}, and at most {most} of the reference's "
                f"{len(self.features)} may be missing. Rename them if they are there, or make a reference of "
                "the shared ones with markers=."
            )
        return ", ".join(lacking)

    def _view(self, columns: Ints) -> tuple[Atlas, Populations]:
        """Give the reference as it looks in some of its features."""
        if (key := columns.tobytes()) not in self._views:
            points = np.ascontiguousarray(self.atlas.points[:, columns])
            atlas = self.atlas if len(columns) == len(self.features) else Atlas.of(points, points)
            self._views[key] = atlas, Populations.of(points)
        return self._views[key]


def _described(found: Placement, shifts: pd.Series, atlas: Atlas) -> dict[str, Any]:
    described: dict[str, Any] = {}
    ranges = np.where(atlas.ceiling > atlas.floor, atlas.ceiling - atlas.floor, np.inf)
    for kind, cells, displacement in [
        ("novel", found.novel & ~found.foreign, found.kept_displacement),
        ("foreign", found.foreign, found.foreign_displacement),
    ]:
        sizes = pd.Series(displacement / ranges, shifts.index).sort_values(key=abs, ascending=False)
        notable = sizes[sizes.abs() >= max(_NOTABLE_DISPLACEMENT, sizes.abs().max() / 3)].head(_MOST_NAMED)
        words = [f"{marker} {'high' if size > 0 else 'low'}" for marker, size in notable.items()]
        described[f"{kind}_share"] = getattr(found, kind).mean()
        described[f"{kind}_markers"] = ", ".join(words) if cells.sum() >= _FEWEST_DESCRIBED else ""
    return described | {
        "shift": shifts.max(),
        "shifted_markers": ", ".join(shifts.index[shifts > NOTABLE_SHIFT]),
    }
