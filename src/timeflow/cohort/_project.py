"""Place new cells on a reference."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.inputs import require_cells
from timeflow.access.results import Result, store
from timeflow.access.summaries import read_samples
from timeflow.cohort._reference import Reference, as_reference
from timeflow.core.cohort.atlas import USUAL_SHARE
from timeflow.core.cohort.staining import NOTABLE_SHIFT
from timeflow.progress import logged, logger

_NOTABLY_NOVEL = 5 * (1 - USUAL_SHARE)


def project(
    adata: AnnData,
    reference: Reference | str | os.PathLike[str],
    *,
    sample_key: str | None = None,
    align: bool = False,
    max_novelty: float = 1.0,
    layer: str | None = None,
    use_rep: str | None = None,
    key_added: str = keys.TIMEFLOW,
    copy: bool = False,
) -> AnnData | None:
    """Place cells on a reference's pseudotime and lineages, and score how unlike its cells they are.

    Markers are matched by name. They get those steps of the reference's preprocessing that they have not
    had, so pass files as :func:`timeflow.read` gives them. ``X`` stays as it is. A warning names the samples
    whose staining has shifted, and those with many novel cells.

    Parameters
    ----------
    adata
        The new cells.
    reference
        A :class:`timeflow.Reference`, or its file.
    sample_key
        The ``obs`` column of samples, each of which has its staining checked.
        By default ``"sample"``, if there is one.
    align
        Shift and stretch each sample's markers to match the reference. This also erases a real change
        that most cells share.
    max_novelty
        Cells above this novelty get no time and no lineage. ``np.inf`` gives every cell one.
    layer
        A layer to use instead of ``X``. It is not preprocessed.
    use_rep
        For a reference made from an embedding, the ``obsm`` matrix with these cells in that same space.
    key_added
        The prefix of the slots written. An earlier ordering with this prefix is replaced.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_pseudotime"]``, and the other ``obs`` columns of :func:`pseudotime`
        On the reference's scale. The numbers are NaN for novel cells.
    ``obs["timeflow_lineage"]``, ``obsm["timeflow_fate_probabilities"]``, ``obsm["timeflow_branch_masks"]``
        If the reference has lineages. Their tree is in ``uns["timeflow_lineages"]``.
    ``obs["timeflow_novelty"]``, ``obs["timeflow_novel"]``
        The distance from the reference, of whose own cells 1% exceed 1, and whether it is over `max_novelty`.
    ``layers["timeflow_markers"]``
        The values that were placed, if they were preprocessed or aligned. Other markers are NaN.
    ``uns["timeflow_projection"]``
        The table ``"samples"``, with each one's share of novel cells and its shifted markers, and the
        table ``"staining"``, with each marker's ``shift``, and the ``gain`` and ``offset`` that align it.

    Examples
    --------
    >>> healthy = tf.datasets.simulated_marrow(2_000)
    >>> tf.tl.pseudotime(healthy, root={"stage": "HSC"})
    >>> patient = tf.datasets.simulated_marrow(1_000, patient=1, rng=1)
    >>> tf.tl.project(patient, tf.Reference.from_adata(healthy))
    >>> bool(patient.obs["timeflow_pseudotime"].corr(patient.obs["true_time"]) > 0.9)
    True
    """
    slots = keys.Keys(key_added)
    with logged("project"):
        results = place(adata, as_reference(reference), sample_key, align, max_novelty, layer, use_rep, slots)
        warn_about(results[0].content["samples"], align)
        adata = store(adata, *results, copy=copy)
    return adata if copy else None


def place(
    adata: AnnData,
    reference: Reference,
    sample_key: str | None,
    align: bool,
    max_novelty: float,
    layer: str | None,
    use_rep: str | None,
    slots: keys.Keys,
) -> list[Result]:
    """Give the projection, and any lineages. Each sample is placed by itself, whatever the others are."""
    check_max_novelty(max_novelty)
    require_cells(adata)
    query = reference.panel.prepare(adata, layer, use_rep)
    samples = read_samples(adata, sample_key)
    if align:
        query = replace(query, values=query.values.copy(), changed=True)
    order, sizes = np.argsort(samples.codes, kind="stable"), np.bincount(samples.codes)
    found, stainings, coordinates = [], [], query.coordinates
    for name, rows in zip(samples.categories, np.split(order, np.cumsum(sizes)[:-1]), strict=True):
        cells = coordinates[rows]
        staining = reference.staining_matcher.match(cells)
        if align:
            cells = staining.apply(cells)
            query.values[rows, : query.n_features] = cells
        found.append(reference.atlas.locate(cells))
        line = {"gain": staining.gain, "offset": staining.offset, "shift": staining.shift}
        stainings.append(pd.DataFrame({"sample": name, "marker": reference.markers, **line}))
    back = np.argsort(order, kind="stable")
    neighbors, novelty = (np.concatenate(parts)[back] for parts in zip(*found, strict=True))

    del found, cells, coordinates
    novel = novelty > max_novelty
    obs, lineages = reference.landmarks.inherit(neighbors, novel, slots, adata.obs_names)
    placed = {"obs": obs | {slots.novelty: novelty, slots.novel: novel}}
    if query.changed and len(query.columns):
        layer = slots.markers
        placed["layers"] = {layer: query.as_layer(adata.n_vars)}
    shifts = [table.set_index("marker")["shift"].abs() for table in stainings]
    checks = {
        "sample": np.asarray(samples.categories),
        "cells": sizes,
        "novel_share": np.bincount(samples.codes, novel) / sizes,
        "shift": [shift.max() for shift in shifts],
        "shifted_markers": [", ".join(shift.index[shift > NOTABLE_SHIFT]) for shift in shifts],
    }
    content = {
        "reference": reference.identity,
        "aligned": align,
        "max_novelty": float(max_novelty),
        "markers": list(adata.var_names[query.columns]),
        "reference_markers": query.names[: len(query.columns)],
        "samples": pd.DataFrame(checks).rename(index=str),
        "staining": pd.concat(stainings, ignore_index=True).rename(index=str),
    }
    params = {"align": align, "max_novelty": float(max_novelty), "sample_key": sample_key}
    content |= {"layer": layer} if layer else {}
    return [Result("project", slots.projection, query.inputs, placed, content, params), *lineages]


def check_max_novelty(max_novelty: float) -> None:
    """Refuse a limit that no cell could meet."""
    if not max_novelty > 0:
        raise ValueError(f"max_novelty must be above 0, not {max_novelty}.")


def warn_about(samples: pd.DataFrame, aligned: bool) -> None:
    """Name the samples whose staining has shifted, and those with many novel cells."""
    if len(shifted := samples[samples["shifted_markers"] != ""]):
        listed = [f"{row.sample} ({row.shifted_markers})" for row in shifted.head(5).itertuples()]
        advice = (
            "They were aligned."
            if aligned
            else "If the staining is the cause, and not the biology, align them."
        )
        logger.warning(
            "Markers have shifted in %d sample(s): %s. %s", len(shifted), "; ".join(listed), advice
        )
    if len(strange := samples[samples["novel_share"] > _NOTABLY_NOVEL]):
        listed = [
            f"{row.sample} ({row.novel_share:.0%})" for row in strange.nlargest(5, "novel_share").itertuples()
        ]
        logger.warning(
            "Many cells of %d sample(s) are unlike the reference's, and have no pseudotime: %s.",
            len(strange),
            "; ".join(listed),
        )
