"""What a reference knows about its cells, and how new samples are placed among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import entr

from timeflow import keys
from timeflow.batches.staining import NOTABLE_SHIFT, StainedPopulations
from timeflow.data.checksums import Inputs
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import Result, find_record
from timeflow.data.values import finite
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.reference.tree import KeptTree
from timeflow.trajectory.placement import N_NEIGHBORS, Atlas, Placement, average, place

_FLAGS, _LABELS = ("bridged", "weakly_attached"), ("origin", "lineage")
MOST_LACKING = 1 / 3
"""The share of the reference's markers that a sample may lack."""
_FEWEST_DESCRIBED, _MOST_NAMED = 10, 5
_NOTABLE_DISPLACEMENT = 0.05  # of a marker's range


@dataclass(frozen=True)
class Landmarks:
    """The results of the reference's cells. Columns go by the names of their slots, without the prefix."""

    time: Floats
    sd: Floats
    length: Floats
    flags: dict[str, Mask]
    labels: dict[str, dict[str, Any]]  # "names" and "codes"
    lineages: list[str]
    fates: Floats  # cells × lineages
    masks: Mask
    tree: KeptTree | None

    @classmethod
    def of(cls, adata: AnnData, slots: keys.Keys, rows: Ints) -> Self:
        """Read what ``pseudotime`` and, if it ran, ``lineages`` wrote for some cells."""
        present = [name for name in _FLAGS + _LABELS if getattr(slots, name) in adata.obs]
        labels = {name: read_labels(adata, getattr(slots, name)) for name in present if name in _LABELS}
        none = pd.DataFrame(index=adata.obs_names)
        fates = adata.obsm.get(slots.fate_probabilities, none)
        masks = adata.obsm.get(slots.branch_masks, none)
        tree = find_record(adata, slots.lineages)
        return cls(
            time=read_numbers(adata, slots.pseudotime)[rows],
            sd=read_numbers(adata, slots.pseudotime_sd)[rows],
            length=read_numbers(adata, slots.path_length)[rows],
            flags={n: adata.obs[getattr(slots, n)].to_numpy(bool)[rows] for n in present if n in _FLAGS},
            labels={n: {"names": list(c.categories), "codes": c.codes[rows]} for n, c in labels.items()},
            lineages=list(map(str, fates.columns)),
            fates=fates.to_numpy(np.float32)[rows],
            masks=masks[fates.columns].to_numpy(bool)[rows],
            tree=KeptTree.of(tree.entry if tree else None),
        )

    def inherit(
        self, neighbors: Ints, unplaced: Mask, slots: keys.Keys, names: pd.Index
    ) -> tuple[dict[str, Any], list[Result]]:
        """Give the ordering's columns, and any lineages.

        The neighbours' numbers are averaged, and they vote on the rest. `unplaced` cells get nothing.
        """
        # The paper's single tree has no uncertainty of its own.
        square = self.time**2 + np.nan_to_num(self.sd) ** 2
        numbers = average(neighbors, np.column_stack([self.time, square, self.length]))
        numbers[unplaced] = np.nan
        time, square, length = numbers.T
        obs = {
            slots.pseudotime: time.clip(0, 1),
            slots.pseudotime_sd: np.sqrt(np.maximum(square - time**2, 0)),
            slots.path_length: length.copy(),
        }
        for name, flag in self.flags.items():
            obs[getattr(slots, name)] = (average(neighbors, flag.astype(np.float32)) >= 0.5) & ~unplaced
        for name, label in self.labels.items():
            codes = np.where(unplaced, -1, _commonest(label["codes"][neighbors.T]))
            obs[getattr(slots, name)] = pd.Categorical.from_codes(codes, label["names"])
        if not self.lineages:
            return obs, []
        fates, masks = np.hsplit(average(neighbors, np.hstack([self.fates, self.masks])), 2)
        fates[unplaced], masks[unplaced] = np.nan, 0
        tables = {slots.fate_probabilities: fates, slots.branch_masks: masks >= 0.5}
        obsm = {key: pd.DataFrame(table, names, self.lineages) for key, table in tables.items()}
        own = {key: obs.pop(key) for key in (slots.lineage, slots.weakly_attached) if key in obs}
        own[slots.fate_entropy] = entr(fates).sum(axis=1)
        tree = self.tree.record(self.lineages, own[slots.lineage]) if self.tree else {}
        inputs = Inputs(obs=[slots.pseudotime])
        return obs, [Result("lineages", slots.lineages, inputs, {"obs": own, "obsm": obsm}, tree)]


def _commonest(codes: Ints) -> Ints:
    """Take the commonest code in each column, and of equals the first."""
    winners = codes[0].copy()
    disputed = np.flatnonzero((codes != winners).any(axis=0))
    codes = codes[:, disputed]
    votes = np.stack([(codes == row).sum(axis=0, dtype=np.int8) for row in codes])
    winners[disputed] = codes[votes.argmax(axis=0), np.arange(len(disputed))]
    return winners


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
    _views: dict[bytes, tuple[Atlas, StainedPopulations]] = field(default_factory=dict)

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

    def _view(self, columns: Ints) -> tuple[Atlas, StainedPopulations]:
        """Give the reference as it looks in some of its features."""
        if (key := columns.tobytes()) not in self._views:
            points = np.ascontiguousarray(self.atlas.points[:, columns])
            atlas = self.atlas if len(columns) == len(self.features) else Atlas.of(points, points)
            self._views[key] = atlas, StainedPopulations.of(points)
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
