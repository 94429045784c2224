"""A fitted time course as a reference, and how new cells are placed on it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.course.placement import Course, open_fates
from timeflow.data.captures import times_on_course
from timeflow.data.checksums import Inputs
from timeflow.data.design import read_labels
from timeflow.data.formats.archive import write_archive
from timeflow.data.formats.schemas import COURSE_REFERENCE, conformed
from timeflow.data.records import Result, find_record, read_record
from timeflow.data.slots import require_cells
from timeflow.data.values import Values
from timeflow.numerics.counts import log_normalised, totals
from timeflow.ordering.tree.results import lineage_slots
from timeflow.reference.panel import Panel, Query
from timeflow.reference.tree import KeptTree
from timeflow.trajectory.topology import Topology


@dataclass(frozen=True, repr=False, eq=False)
class CourseReference:
    """A time course that :func:`timeflow.tl.delorean` has fitted, for :func:`timeflow.tl.project`.

    :meth:`timeflow.Reference.from_adata` and :meth:`timeflow.Reference.load` give one. It holds the fitted
    model, and none of the cells.
    """

    n_cells: int
    panel: Panel
    captures: dict[str, Any]
    counts: dict[str, Any] | None
    projection: dict[str, Any]
    course: dict[str, Any]
    lineages: list[str]
    tree: KeptTree | None
    flow = None  # A course has no density to pass on.

    @classmethod
    def of_fit(cls, adata: AnnData, key: str) -> Self:
        """Gather what ``tf.tl.delorean`` stored under this prefix."""
        record = read_record(adata, key, "delorean")
        if "course" not in record.entry:
            raise ValueError(f"uns[{key!r}] lacks the fitted model. Run tf.tl.delorean again.")
        params, table = record.params, record["captures"]
        content = {
            "n_cells": record.n_cells,
            "panel": Panel.of(adata, record),
            "captures": {
                "key": params["capture_key"],
                "unit": params["unit"],
                "labels": list(table.index),
                "times": table["time"].to_numpy(),
            },
            "counts": {"genes": record.inputs.var, "depth": params["depth"]} if "depth" in params else None,
            "projection": record["projection"],
            "course": record["course"],
            "lineages": [],
        }
        if found := find_record(adata, keys.Keys(key).lineages):
            content |= {"lineages": list(found["terminals"].index), "tree": KeptTree.of(found.entry)}
        return cls.of_content(conformed(content, COURSE_REFERENCE.schema, f"uns[{key!r}]"))

    @classmethod
    def of_content(cls, content: dict[str, Any]) -> Self:
        """Take what conforms to the stored format."""
        return cls(panel=Panel(**content.pop("panel")), tree=KeptTree.of(content.pop("tree")), **content)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one file, by custom named ``*.tfref``. It appears whole or not at all."""
        write_archive(Path(path).expanduser(), COURSE_REFERENCE, self, overwrite)

    @property
    def markers(self) -> list[str]:
        """The genes that place new cells."""
        return list(self.panel.features)

    def __repr__(self) -> str:
        return (
            f"Reference of a course of {self.n_cells:,} cells in {len(self.captures['labels'])} captures, "
            f"with {len(self.markers):,} features and {len(self.lineages)} lineage(s)"
        )


def place_on_course(
    adata: AnnData,
    reference: CourseReference,
    prefix: str,
    capture_key: str | Literal[False] | None,
    max_novelty: float,
    layer: str | None,
    use_rep: str | None,
) -> list[Result]:
    """Give the projection, and any lineages."""
    require_cells(adata)
    query, inputs = _query(adata, reference, layer, use_rep)
    features = query.coordinates @ reference.projection["loadings"] - reference.projection["origin"]
    codes = {}
    for kind in ("batch", "condition"):
        if (known := reference.projection[kind]) and known["key"] in adata.obs:
            codes[kind] = read_labels(adata, known["key"]).set_categories(known["labels"]).codes
            features -= np.pad(known["offsets"], ((0, 1), (0, 0)))[
                codes[kind]
            ]  # An unknown label has the code −1.
    if capture_key is None and reference.captures["key"] in adata.obs:
        capture_key = reference.captures["key"]
    times = (
        times_on_course(adata, capture_key, reference.captures)
        if capture_key
        else np.full(adata.n_obs, np.nan)
    )
    # Other conditions keep another pace than the control, whose time this is.
    times[codes.get("condition", np.zeros(adata.n_obs)) != 0] = np.nan

    course, slots = Course(**reference.course), keys.Keys(prefix)
    summary, fates, novelty = course.place(
        features, times, reference.tree.topology if reference.tree else Topology()
    )
    summary[~query.kept] = np.nan
    obs = dict(zip(keys.DeLoreanKeys(prefix).summary, summary.T, strict=True))
    obs |= {slots.novelty: novelty, slots.novel: novelty > max_novelty}
    params = {"capture_key": capture_key or None, "max_novelty": float(max_novelty)}
    results = [Result("project", slots.projection, inputs, {"obs": obs}, {}, params, query.doubts)]
    if tree := reference.tree:
        fates, masks = open_fates(fates, course.shares)
        masks, weak = masks & query.kept[:, None], np.zeros(adata.n_obs, bool)
        by_cell = lineage_slots(adata.obs_names, slots, fates, masks, weak, reference.lineages)
        content = tree.record(reference.lineages, by_cell["obs"][slots.lineage])
        results.append(Result("lineages", slots.lineages, Inputs(obs=[slots.pseudotime]), by_cell, content))
    return results


def _query(
    adata: AnnData, reference: CourseReference, layer: str | None, use_rep: str | None
) -> tuple[Query, Inputs]:
    """Bring the new cells' values onto the scale of the course."""
    if reference.counts is None:
        query = reference.panel.as_measured().prepare(adata, layer, use_rep)
        return query, query.inputs
    if (stored := Values.stored(adata, layer)).depths is None:
        raise ValueError(
            "The course was fitted to raw counts. Give the new cells' counts, in X or with layer=."
        )
    counts, known = stored.matrix, adata.var_names.isin(reference.counts["genes"])
    fitted = adata.var_names.isin(reference.markers)
    values = log_normalised(counts[:, fitted], totals(counts[:, known]), reference.counts["depth"])
    query = reference.panel.prepare(AnnData(values, var=adata.var.loc[fitted, []]), None, use_rep)
    return query, Inputs(layer or "", list(adata.var_names[known]))
