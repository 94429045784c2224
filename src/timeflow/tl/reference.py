"""The reference itself, and its file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys, tl
from timeflow.data.design import Design
from timeflow.data.formats.archive import read_archive, write_archive
from timeflow.data.formats.schemas import COURSE_REFERENCE, REFERENCE
from timeflow.data.provenance import joint_steps, steps_to_uns
from timeflow.data.records import find_record, read_record
from timeflow.reference.course import CourseReference
from timeflow.reference.landmarks import Landmarks, Placer
from timeflow.reference.panel import Panel
from timeflow.reference.tree import KeptTree
from timeflow.stats.cohorts.least_squares import MIN_SAMPLES
from timeflow.trajectory.placement import Atlas
from timeflow.trajectory.summary import Summary

CELL_RANGE = range(1_000, 1_000_001)


@dataclass(frozen=True, repr=False, eq=False)
class Reference:
    """A trajectory, such as that of healthy marrow, on which new samples are placed.

    Make one with :meth:`from_adata` or :meth:`load`. Use it in :func:`timeflow.tl.project`,
    :func:`timeflow.tl.density` and :func:`timeflow.tl.compare`.

    Examples
    --------
    >>> healthy = tf.datasets.simulated_marrow(2_000)
    >>> tf.tl.pseudotime(healthy, root={"stage": "HSC"})
    >>> tf.Reference.from_adata(healthy)
    Reference of 2,000 cells in 1 sample(s), with 20 features and 0 lineage(s)
    """

    identity: str
    """A hash that tells references apart. Projections record it."""
    n_cells: int
    """The number of cells that it was made from."""
    samples: list[str]
    """The samples that make up the healthy range."""
    panel: Panel
    atlas: Atlas
    landmarks: Landmarks
    healthy: Summary
    curves: list[dict[str, Any]]
    flow: dict[str, Any] | None

    @classmethod
    def from_adata(
        cls,
        adata: AnnData | Iterable[AnnData],
        *,
        sample_key: str | None = None,
        key: str = keys.TIMEFLOW,
        max_cells: int = 50_000,
    ) -> "Reference | CourseReference":
        """Make a reference of cells that :func:`timeflow.tl.pseudotime` or DeLorean has ordered.

        A snapshot's reference keeps the flow of :func:`timeflow.tl.density`. If there is none, the default
        flow is trained for it. `adata` is not changed.

        Parameters
        ----------
        adata
            One or several samples that were ordered together. Their lineages are kept, if they have any.
            A list of samples that were ordered apart is ordered again as one, from all their roots.
        sample_key
            The ``obs`` column that tells the donors apart, for the healthy range.
            By default ``"sample"``, if there is one.
        key
            The ``key_added`` of the ordering. ``"delorean"`` gives a reference of a time course, which serves
            :func:`timeflow.tl.project` only.
        max_cells
            The most cells to keep, from 1,000 to 1,000,000. Rare stages keep a larger share of theirs.
        """
        # Imported here, so that loading a reference does not wait for the spline fitter.
        from timeflow.reference.build import gather

        if isinstance(adata, AnnData) and (record := find_record(adata, key)) and record.tool == "delorean":
            return CourseReference.of_fit(adata, key)
        if max_cells not in CELL_RANGE:
            raise ValueError(f"max_cells must be a whole number from 1,000 to 1,000,000, not {max_cells!r}.")
        slots = keys.Keys(key)
        if not isinstance(adata, AnnData):
            parts = list(adata)
            adata = parts[0] if len(parts) == 1 else ordered_together(parts, sample_key, slots)
        return cls(**gather(adata, sample_key, slots, int(max_cells)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Reference | CourseReference":
        """Read a file that :meth:`save` wrote. It holds data only, and no code."""
        parts = {"panel": Panel, "atlas": Atlas, "landmarks": Landmarks, "healthy": Summary}
        content = read_archive(Path(path).expanduser(), REFERENCE, COURSE_REFERENCE)
        if "course" in content:
            return CourseReference.of_content(content)
        content["landmarks"]["tree"] = KeptTree.of(content["landmarks"]["tree"])
        return cls(**content | {name: part(**content[name]) for name, part in parts.items()})

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one file, by custom named ``*.tfref``. It appears whole or not at all."""
        write_archive(Path(path).expanduser(), REFERENCE, self, overwrite)

    @property
    def markers(self) -> list[str]:
        """The markers that place new cells, of which a sample may lack up to a third."""
        return list(self.panel.features)

    @property
    def lineages(self) -> list[str]:
        """The names of the lineages, if there are any."""
        return list(self.landmarks.lineages)

    @property
    def trends(self) -> dict[str, pd.DataFrame]:
        """Each lineage's curves, or those of ``"all cells"``, as markers × times."""
        return {c["lineage"]: pd.DataFrame(c["mean"], self.panel.markers, c["time"]) for c in self.curves}

    @property
    def measured_trends(self) -> dict[str, pd.DataFrame]:
        """The same curves in the instrument's units."""
        return {
            lineage: curves.apply(
                lambda own: self.panel.units.readings(own.name).measured(own), axis=1, result_type="broadcast"
            )
            for lineage, curves in self.trends.items()
        }

    @property
    def doubts(self) -> list[str]:
        """What speaks against using it."""
        few = len(self.samples) < MIN_SAMPLES
        return [f"A healthy range to score patients against needs {MIN_SAMPLES} samples."] if few else []

    @cached_property
    def placer(self) -> Placer:
        """What places new samples. It keeps its search indices from one call to the next."""
        return Placer(self.atlas, self.panel.features)

    def __repr__(self) -> str:
        return (
            f"Reference of {self.n_cells:,} cells in {len(self.samples):,} sample(s), "
            f"with {len(self.markers):,} features and {len(self.lineages)} lineage(s)"
        )


AnyReference: TypeAlias = Reference | CourseReference | str | os.PathLike[str]


def loaded(reference: AnyReference) -> Reference | CourseReference:
    """Take a reference, or load one."""
    if isinstance(reference, AnnData):
        raise TypeError("reference is an AnnData. Make a reference of it with tf.Reference.from_adata.")
    return reference if isinstance(reference, Reference | CourseReference) else Reference.load(reference)


def as_reference(reference: AnyReference) -> Reference:
    """Take or load the reference of a snapshot."""
    if isinstance(reference := loaded(reference), CourseReference):
        raise ValueError(
            "This is a reference of a time course. Place cells on it with tf.tl.project, or with "
            "timeflow delorean --reference."
        )
    return reference


def ordered_together(parts: Sequence[AnnData], sample_key: str | None, slots: keys.Keys) -> AnnData:
    """Order samples that were fitted apart again, from all their roots and guides, to give them one scale."""
    from timeflow.ordering.guides import pooled_guides  # A projection needs none of the ordering.

    if not parts:
        raise ValueError("There are no samples to make a reference of. Give at least one.")
    records = [read_record(part, slots.prefix, "pseudotime") for part in parts]
    first, source = records[0], records[0].source
    offered = [{*record["features"], *record.source.background} for record in records]
    for part, markers in zip(parts, offered, strict=True):
        if markers != offered[0] or source.use_rep is not None:
            raise ValueError("The samples were not ordered by the same markers. Order them in one AnnData.")
        if joint_steps([parts[0], part]) is None:
            raise ValueError(
                "The samples were preprocessed apart, so their values cannot be compared. "
                "Read their files together, or use tf.pp.replay."
            )
    bare = [AnnData(part.layers[source.layer] if source.layer else part.X, var=part.var) for part in parts]
    joint = anndata.concat(bare, merge="same", index_unique=":")
    if (steps := joint_steps(parts)) and source.layer is None:
        joint.uns[keys.PREPROCESSING] = steps_to_uns(steps)
    names = [Design(part).samples(sample_key, f"sample {i + 1}") for i, part in enumerate(parts)]
    joint.obs[sample_key or keys.SAMPLE] = pd.api.types.union_categoricals(names)
    roots = np.concatenate([p.obs_names.isin(r["roots"]) for p, r in zip(parts, records, strict=True)])
    settings = {"method": first["method"], "weights": first["weights"], "markers": list(first["features"])}
    if any(record.source.background for record in records):  # Then no markers were named.
        del settings["markers"]
    milestones = {own.name: own.stages for own in pooled_guides(parts, slots.prefix, slots.milestones)}
    settings |= {"milestones": milestones or None, "loop": bool(first.entry.get("loop"))}
    tl.pseudotime(joint, roots, key_added=slots.prefix, **settings)
    if split := [part for part in parts if slots.fate_probabilities in part.obsm]:
        known = pooled_guides(parts, slots.lineages, slots.guides)
        names = [own.name or f"Lineage {number}" for number, own in enumerate(known, 1)]
        guides: dict[str, Any] = {
            option: {
                name: cells for name, own in zip(names, known, strict=True) if len(cells := own.guide[i])
            }
            or None
            for i, option in enumerate(["terminals", "via", "avoid"])
        }
        tl.lineages(joint, key_added=slots.prefix, **guides)
        # Guided lineages come first, and keep the names that they were given since.
        found, given = (cells.obsm[slots.fate_probabilities].columns for cells in (joint, split[0]))
        n_guided = len({*milestones, *names})
        if renamed := {
            old: new for old, new in zip(found[:n_guided], given, strict=False) if new not in found
        }:
            tl.rename_lineages(joint, renamed, key=slots.prefix)
    return joint
