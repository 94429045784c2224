"""The step that aligns the staining of batches, and its record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.batches.alignment import LEAST_SUPPORT, PER_MARKER, Alignment, Batch, linked_groups
from timeflow.batches.odd_stains import find_odd_stains
from timeflow.batches.staining import MIN_CELLS
from timeflow.data.design import read_labels
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import steps_done
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import Draft, Step
from timeflow.data.value_scale import require_scale
from timeflow.data.values import Features, Values, marker_roles
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel.markers import STATE, TYPE
from timeflow.panel.matching import listed, suggest
from timeflow.panel.value_scale import TRANSFORMED
from timeflow.progress import logger
from timeflow.selection.cells import Cells, select_cells

_CELLS_SHOWN = 20_000
_ANCHOR_LEVELS = (np.arange(400) + 0.5) / 400  # Their quantiles stand in for the anchors, which may be gone.
MAX_CONDITIONS = 100
MAX_MARKERS = 200


@dataclass(frozen=True)
class AlignedBatches:
    """What ``pp.align`` fitted: an `alignment` of the `markers`, for the `batches` in ``obs[batch_key]``.

    `protected` names the columns whose conditions were kept apart, and `linked` says whether all batches
    could still be matched with each other.
    """

    batch_key: str
    batches: list[str]
    markers: list[str]
    alignment: Alignment
    protected: list[str]
    linked: bool
    goal: str  # The batch that stayed as it was, or "" if all went to their average.
    failed: list[str]  # The markers whose stain has failed in a batch.

    @property
    def anchored(self) -> bool:
        """Whether the corrections come from anchor samples."""
        return self.alignment.by_population is not None

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Read the parameters of :class:`Align`."""
        batches, markers, protected, failed = (
            list(map(str, stored.get(key, []))) for key in ("batches", "markers", "protected", "failed")
        )
        alignment = Alignment.from_arrays(stored)
        batch_key, linked, goal = str(stored["batch_key"]), bool(stored["linked"]), str(stored["goal"])
        return cls(batch_key, batches, markers, alignment, protected, linked, goal, failed)

    def rows(self, adata: AnnData) -> list[Ints]:
        """Find the cells of each of these batches. Cells of other batches, or of none, are left out."""
        return batch_rows(adata, self.batch_key, self.batches)


@dataclass(frozen=True)
class BeforeAndAfter:
    """Some cells of each batch, cells × markers, as they were measured and as they were aligned."""

    markers: list[str]
    before: dict[str, Floats]
    after: dict[str, Floats]

    def shifts(self) -> pd.DataFrame:
        """Give the root mean square of each batch's move in each marker, as a share of the marker's range.

        It is positive where the batch was brighter than its goal.
        """
        span = np.ptp(np.quantile(np.concatenate(list(self.after.values())), [0.001, 0.999], axis=0), axis=0)
        excess = [self.before[batch] - self.after[batch] for batch in self.before]
        sizes = [np.copysign(np.sqrt((own**2).mean(axis=0)), own.mean(axis=0)) for own in excess]
        return pd.DataFrame(sizes / np.where(span > 0, span, np.inf), list(self.before), self.markers)


def rows_of(labels: pd.Categorical) -> list[Ints]:
    """List the cells of each category."""
    sizes = np.bincount(labels.codes + 1, minlength=len(labels.categories) + 1)
    return [*np.split(np.argsort(labels.codes, kind="stable"), np.cumsum(sizes)[:-1])[1:]]


def batch_rows(adata: AnnData, batch_key: str, batches: list[str]) -> list[Ints]:
    """List the cells of each of these batches. Without the column, there are none."""
    if batch_key not in adata.obs:
        return [np.empty(0, np.intp) for _ in batches]
    return rows_of(read_labels(adata, batch_key).set_categories(batches))


def read_alignment(adata: AnnData) -> AlignedBatches | None:
    """Read what ``pp.align`` did to these cells, if anything."""
    steps = steps_done(adata)
    return AlignedBatches.from_uns(steps["align"]) if "align" in steps else None


def before_and_after(adata: AnnData) -> BeforeAndAfter | None:
    """Read the cells that ``pp.align`` moved, in the units that they had then."""
    aligned = read_alignment(adata)
    if aligned is None or keys.UNALIGNED not in adata.layers:
        return None
    markers = [name for name in aligned.markers if name in adata.var_names]
    measured, columns = stored_matrix(adata, keys.UNALIGNED), adata.var_names.get_indexer(markers)
    present = pd.Index(aligned.markers).get_indexer(markers)
    alignment = Alignment.from_arrays(aligned.alignment.to_arrays(), present)
    before, after = {}, {}
    for batch, (name, rows) in enumerate(zip(aligned.batches, aligned.rows(adata), strict=True)):
        if len(rows) and markers:
            before[name] = dense(measured[rows[:: -(-len(rows) // _CELLS_SHOWN)]][:, columns])
            after[name] = alignment.apply(before[name], batch)
    return BeforeAndAfter(markers, before, after) if before else None


def anchors_before_and_after(adata: AnnData) -> BeforeAndAfter | None:
    """Give the quantiles of each batch's anchors, whether or not they were set aside."""
    if "anchors" not in (step := steps_done(adata).get("align", {})):
        return None
    batches, stages = list(map(str, step["batches"])), np.transpose(step["anchors"], (1, 2, 3, 0))
    before, after = (dict(zip(batches, own, strict=True)) for own in stages)
    return BeforeAndAfter(list(map(str, step["markers"])), before, after)


def as_measured(adata: AnnData) -> AnnData:
    """Give the cells with ``X`` as it was stained, unless anchors aligned it. All else is shared."""
    if (alignment := read_alignment(adata)) is None or alignment.anchored:
        return adata
    measured = Values.read(adata, use_raw=False, measured=True)
    gates = {key: adata.obsm[key] for key in {keys.GATES} & set(adata.obsm)}
    return AnnData(measured.logs(), adata.obs.copy(deep=False), adata.var, dict(adata.uns), obsm=gates)


class Align(Step):
    """Correct the cells of each known batch. Those of other batches stay as they were measured."""

    name, per_marker = "align", (*PER_MARKER, "anchors")

    @classmethod
    def fit(
        cls,
        draft: Draft,
        features: Features,
        batches: pd.Categorical,
        batch_key: str,
        anchors: Cells | None,
        protected: list[str],
        target: str,
        remove_anchors: bool,
    ) -> Self:
        """Find the corrections, from the `anchors` or else from like cells. Set those anchors aside."""
        if len(features.names) > MAX_MARKERS:
            raise ValueError(
                f"{len(features.names):,} markers are more than the limit of {MAX_MARKERS}. Choose some with "
                "markers=. For RNA, use tf.pp.align_genes."
            )
        names, rows = list(batches.categories), rows_of(batches)
        if target and target not in names:
            raise KeyError(f"obs[{batch_key!r}] has no batch {target!r}. {suggest(target, names)}")
        goal = names.index(target) if target else None
        conditions = _read_conditions(draft.adata, protected)
        if anchors is None:
            _require_cells(names, rows, "cells", "Join it to a batch that was stained with it, or drop it.")
        else:
            chosen = select_cells(draft.adata, anchors, features.values, None, "set of anchors")
            rows, conditions = (
                [np.intersect1d(own, chosen, assume_unique=True) for own in rows],
                0 * conditions,
            )
            _require_cells(
                names, rows, "anchor cells", "Leave out anchors= to match like cells, or drop that batch."
            )
        drawn = _draw(features, names, rows, conditions)
        failed = find_odd_stains(features.values, rows, conditions, shifts=False).failed
        sound = [batch.only(failed.sum(axis=0) == 0) for batch in drawn]
        if anchors is None:
            alignment, doubts = _by_like_cells(sound, names, protected, goal)
        else:
            alignment, doubts = Alignment.by_anchors(sound, goal), []
        alignment = alignment.with_failed(drawn, failed, goal)
        draft.doubts += doubts
        parameters = alignment.to_arrays() | {
            "batch_key": batch_key,
            "batches": names,
            "protected": protected,
            "linked": not doubts,
            "goal": target,
            "markers": features.names,
            "after_scale": "scale" in draft.steps,
            "failed": _stop_steering(draft, pd.DataFrame(failed, names, features.names)),
        }
        if anchors is not None:
            parameters["anchors"] = _anchor_quantiles(drawn, alignment)
            parameters["set_aside"] = _set_aside(draft, chosen, remove_anchors)
        return cls(parameters)

    @override
    def adapted(self, draft: Draft) -> Self | None:
        fitted = AlignedBatches.from_uns(self.parameters) if self.parameters["markers"] else None
        if fitted is None or not any(map(len, fitted.rows(draft.adata))):
            return None
        if "scale" in draft.steps and not self.parameters["after_scale"]:
            raise ValueError("The new cells were scaled without the source's alignment. Read them again.")
        if "transform" not in draft.steps and "scale" not in draft.steps:
            require_scale(draft.adata, TRANSFORMED)
        return self

    @override
    def apply(self, draft: Draft) -> None:
        fitted, values = AlignedBatches.from_uns(self.parameters), draft.values
        columns = draft.columns(fitted.markers)
        whole = np.array_equal(columns, np.arange(values.shape[1]))
        for batch, rows in enumerate(fitted.rows(draft.adata)):
            place = rows if whole else np.ix_(rows, columns)
            values[place] = fitted.alignment.apply(values[place], batch)


def _read_conditions(adata: AnnData, protected: list[str]) -> Ints:
    """Give each combination of labels a number. Having no label is a condition too."""
    conditions = np.zeros(adata.n_obs, np.intp)
    for key in protected:
        labels = read_labels(adata, key)
        conditions = pd.factorize(conditions * (len(labels.categories) + 1) + labels.codes + 1, sort=True)[0]
        if conditions.max() >= MAX_CONDITIONS:
            raise ValueError(
                f"protect={protected} makes more than {MAX_CONDITIONS} conditions. Name columns of a few "
                "labels each, such as the diagnosis, or cut a column of numbers into classes."
            )
    return conditions


def _stop_steering(draft: Draft, failed: pd.DataFrame) -> list[str]:
    """Name the stains that `failed`, as batches × markers. They would make a lineage of their batch."""
    markers = list(failed.columns[failed.any()])
    for marker in markers:
        where = listed(list(map(repr, failed.index[failed[marker]])))
        message = (
            f"The stain of {marker!r} seems to have failed in batch {where}: cells that are bright in the "
            "other batches are dim there. It was left out of that batch's "
            "alignment, and does not steer the ordering unless markers= names it. Do not trust a test of it, "
            "or drop the batch. If the difference is biology, name the condition in protect=."
        )
        draft.doubts.append(Doubt("failed stain", message))
    if markers:
        roles = np.array(draft.var.get(keys.ROLE, marker_roles(draft.adata)), object)
        draft.var[keys.ROLE] = np.where(draft.adata.var_names.isin(markers) & (roles == TYPE), STATE, roles)
    return markers


def _anchor_quantiles(anchors: list[Batch], alignment: Alignment) -> Floats:
    """Give markers × (before, after) × batches × levels."""
    before = [batch.cells for batch in anchors]
    after = [alignment.apply(cells, batch) for batch, cells in enumerate(before)]
    found = [[np.quantile(cells, _ANCHOR_LEVELS, axis=0) for cells in stage] for stage in (before, after)]
    return np.transpose(found, (3, 0, 1, 2)).astype(np.float32)


def _set_aside(draft: Draft, anchors: Ints, remove: bool) -> int:
    """Flag or remove the anchors and count them, unless there are no other cells."""
    if len(anchors) == draft.adata.n_obs:
        return 0
    if remove:
        draft.kept[anchors] = False
    else:
        draft.obs[keys.ANCHOR] = np.isin(np.arange(draft.adata.n_obs), anchors)
    logger.info(
        "The %s anchor cells are set aside: they give no root and are not tested.", f"{len(anchors):,}"
    )
    return len(anchors)


def _by_like_cells(
    batches: list[Batch], names: list[str], protected: list[str], goal: int | None
) -> tuple[Alignment, list[Doubt]]:
    """Fit the alignment, and doubt it unless shared conditions link all the batches."""
    groups = linked_groups(batches)
    if len(groups) == len(batches):
        raise ValueError(
            f"No two batches share a condition of {protected}, so their staining cannot be told from the "
            "condition. Pass anchors= if a control was run in each. To order the cells together at the cost "
            "of that difference, leave out protect=."
        )
    alignment, support = Alignment.by_like_cells(batches, groups, goal)
    if unlike := [name for name, own in zip(names, support, strict=True) if own < LEAST_SUPPORT]:
        raise ValueError(
            f"The cells of {unlike[:5]} have too few like cells in the other batches to compare their "
            "staining. If batches hold different populations or times, name that column in protect=, "
            "or pass anchors=."
        )
    if len(groups) == 1:
        return alignment, []
    message = (
        f"The batches fall into {len(groups)} sets that share no condition of {protected}, such as "
        f"{names[groups[0][0]]} and {names[groups[1][0]]}. Each set was aligned within itself, and any "
        "difference in staining between the sets stays."
    )
    return alignment, [Doubt("unlinked batches", message)]


def _draw(features: Features, names: list[str], rows: list[Ints], conditions: Ints) -> list[Batch]:
    """Sample the batches. A marker that one of them lacks would pull the others to its constant."""
    batches = Batch.draw(features.values, rows, conditions)
    constant = np.array([np.ptp(batch.cells, axis=0) == 0 for batch in batches])
    common = np.array(
        [np.ptp(np.quantile(b.cells[:MIN_CELLS], [0.1, 0.9], axis=0), axis=0) > 0 for b in batches]
    )
    if len(lacking := np.argwhere(constant & common.any(axis=0))):
        batch, marker = lacking[0]
        raise ValueError(
            f"{features.names[marker]!r} is the same in all cells of batch {names[batch]!r}, as if it was "
            "not measured there. Drop it, or name the other markers in markers=."
        )
    return batches


def _require_cells(names: list[str], rows: list[Ints], what: str, cure: str) -> None:
    for name, own in zip(names, rows, strict=True):
        if len(own) < MIN_CELLS:
            raise ValueError(f"Batch {name!r} has {len(own)} {what}, and aligning takes {MIN_CELLS}. {cure}")
