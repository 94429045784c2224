"""Remove differences in staining between batches."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.batches import AlignedBatches, read_alignment, rows_of
from timeflow.access.columns import read_labels, read_stages
from timeflow.access.inputs import Features, Source, read_features
from timeflow.access.markers import suggest
from timeflow.access.scale import require_scale
from timeflow.access.selection import Cells, select_cells
from timeflow.core.arrays import Ints
from timeflow.core.batches.alignment import PER_MARKER, Alignment
from timeflow.core.batches.matching import LEAST_SUPPORT, Batch, linked_groups
from timeflow.core.cohort.staining import MIN_CELLS
from timeflow.cytometry.value_scale import TRANSFORMED
from timeflow.pp._steps import Draft, Step, skip
from timeflow.progress import logged, logger

MAX_BATCHES = 500
MAX_CONDITIONS = 100
MAX_MARKERS = 200


def align(
    adata: AnnData,
    batch_key: str = keys.BATCH,
    *,
    anchors: Cells | None = None,
    protect: str | Iterable[str] | None = None,
    target: str | int | None = None,
    markers: str | Iterable[str] | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Remove differences in staining between batches.

    Cells are compared with their like in the other batches, and each marker of each batch gets the rising
    curve that makes them agree. A batch that has another mix of populations, or lacks some, is not moved for
    that. Run it after :func:`transform` and before :func:`scale`. A second call changes nothing.

    Parameters
    ----------
    adata
        Transformed values.
    batch_key
        The ``obs`` column that says which cells were stained and measured together.
    anchors
        The cells of a control that was run in every batch, such as ``{"kind": "control"}``, or a boolean
        mask. Only these are then compared, and each population gets its own correction, as in CytoNorm.
    protect
        One or more ``obs`` columns, such as the diagnosis. Cells are compared only with those of the same
        condition, so that differences between conditions stay. Anchors protect all conditions by themselves.
    target
        A batch to leave as it is, and to bring the others to. By default, all go to their average.
    markers
        The markers to compare and to correct. By default all.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X``, keeps the values from before in ``layers["timeflow_unaligned"]``, and writes the
    corrections to ``uns["timeflow_pp"]["align"]``.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 1_000
    >>> adata.X[::2] += 0.1
    >>> tf.pp.align(adata, batch_key="batch")
    >>> bool(abs(adata.X[::2].mean() - adata.X[1::2].mean()) < 0.01)
    True
    """
    protected = [protect] if isinstance(protect, str) else list(protect or [])
    goal = "" if target is None else str(target)
    features = read_features(adata, Source.of(None, None, markers))
    batches = read_batches(adata, batch_key)
    if (done := read_alignment(adata)) is not None:
        same_markers = markers is None or set(features.names) == set(done.markers)
        settings = (done.batch_key, done.anchored, done.protected, done.goal)
        if not same_markers or settings != (batch_key, anchors is not None, protected, goal):
            raise ValueError(
                f"The cells are aligned already, by obs[{done.batch_key!r}] and with other settings. "
                "Read the files again to align them in another way."
            )
        return skip(adata, "The batches are aligned already.", copy)
    if len(batches.categories) == 1:
        return skip(adata, f"obs[{batch_key!r}] names only one batch.", copy)
    with logged("align"):
        draft = Draft(adata)
        step = Align.fit(draft, features, batches, batch_key, anchors, protected, goal)
        measured = draft.values.copy()
        result = draft.apply(step).commit(copy)
        (adata if result is None else result).layers[keys.UNALIGNED] = measured
        return result


class Align(Step):
    """Correct the cells of each known batch. Those of other batches stay as they were measured."""

    name, per_marker = "align", PER_MARKER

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
    ) -> Self:
        """Find the corrections, from the `anchors` or else from like cells."""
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
            alignment, linked = _by_like_cells(features, names, rows, conditions, protected, goal)
        else:
            chosen = np.zeros(len(batches), bool)
            chosen[select_cells(draft.adata, anchors, features.values, None, "set of anchors")] = True
            anchor_rows = [own[chosen[own]] for own in rows]
            alignment, linked = _by_anchors(features, names, anchor_rows, goal), True
        fitted = AlignedBatches(batch_key, names, features.names, alignment, protected, linked, target)
        return cls(fitted.to_uns() | {"after_scale": "scale" in draft.steps})

    @property
    def effect(self) -> dict[str, Any]:
        """An alignment belongs to its batches, so new cells may have had their own."""
        return {}

    def adapted(self, draft: Draft) -> Self | None:
        fitted = AlignedBatches.from_uns(self.parameters) if self.parameters["markers"] else None
        if fitted is None or not any(map(len, fitted.rows(draft.adata))):
            return None
        if "scale" in draft.steps and not self.parameters["after_scale"]:
            raise ValueError("The new cells were scaled without the source's alignment. Read them again.")
        if "transform" not in draft.steps and "scale" not in draft.steps:
            require_scale(draft.adata, TRANSFORMED)
        return self

    def apply(self, draft: Draft) -> None:
        fitted, values = AlignedBatches.from_uns(self.parameters), draft.values
        columns = draft.columns(fitted.markers)
        whole = np.array_equal(columns, np.arange(values.shape[1]))
        for batch, rows in enumerate(fitted.rows(draft.adata)):
            place = rows if whole else np.ix_(rows, columns)
            values[place] = fitted.alignment.apply(values[place], batch)


def read_batches(adata: AnnData, key: str) -> pd.Categorical:
    return read_labels(adata, key, "batch", "batches", MAX_BATCHES)


def _read_conditions(adata: AnnData, protected: list[str]) -> Ints:
    """Give each combination of labels a number. Having no label is a condition too."""
    conditions = np.zeros(adata.n_obs, np.intp)
    for key in protected:
        labels = read_stages(adata, key)
        conditions = pd.factorize(conditions * (len(labels.categories) + 1) + labels.codes + 1, sort=True)[0]
        if conditions.max() >= MAX_CONDITIONS:
            raise ValueError(
                f"protect={protected} makes more than {MAX_CONDITIONS} conditions. Name columns of a few "
                "labels each, such as the diagnosis, or cut a column of numbers into classes."
            )
    return conditions


def _by_anchors(features: Features, names: list[str], rows: list[Ints], goal: int | None) -> Alignment:
    _require_cells(names, rows, "anchor cells", "Leave out anchors= to match like cells, or drop that batch.")
    return Alignment.by_anchors(_draw(features, names, rows, np.zeros(len(features.values), np.intp)), goal)


def _by_like_cells(
    features: Features,
    names: list[str],
    rows: list[Ints],
    conditions: Ints,
    protected: list[str],
    goal: int | None,
) -> tuple[Alignment, bool]:
    """Fit the alignment, and tell whether shared conditions link all the batches."""
    _require_cells(names, rows, "cells", "Join it to a batch that was stained with it, or drop it.")
    batches = _draw(features, names, rows, conditions)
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
    if len(groups) > 1:
        logger.warning(
            "The batches fall into %d sets that share no condition of %s, such as %s and %s. Each set was "
            "aligned within itself, and any difference in staining between the sets stays.",
            *(len(groups), protected, names[groups[0][0]], names[groups[1][0]]),
        )
    return alignment, len(groups) == 1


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
