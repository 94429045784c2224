"""Say how the batches were aligned, and how far each one moved."""

import pandas as pd
from anndata import AnnData

from timeflow import pl
from timeflow.batches.step import AlignedBatches, before_and_after, read_alignment
from timeflow.report._page import Section

_MOST_BATCHES_UNFOLDED = 12
_MARKERS_NAMED = 3
_VISIBLE_SHIFT = 0.01


def batch_sections(adata: AnnData) -> list[Section]:
    """Describe the alignment, if there was one."""
    aligned, cells = read_alignment(adata), before_and_after(adata)
    if aligned is None or cells is None:
        return []
    section = Section("Batches").text(_method(aligned))
    if not aligned.linked:
        section.warning(
            "Some batches share no condition with the others. Between those sets, a difference in staining "
            "cannot be told from the condition, and was left in."
        )
    section.plot(
        "The markers that moved most, before and after. The batches' peaks should now be in the same places. "
        "Their heights follow each batch's mix of populations, and may differ.",
        pl.batches,
        adata,
    )
    sizes = dict(zip(aligned.batches, map(len, aligned.rows(adata)), strict=True))
    table = pd.DataFrame(
        [(batch, sizes[batch], _largest(shifts)) for batch, shifts in cells.shifts().iterrows()],
        columns=["batch", "cells", "brighter (+) or dimmer (−), as a share of the marker's range"],
    )
    return [section.table(table, "The largest corrections", folded=len(table) > _MOST_BATCHES_UNFOLDED)]


def _method(aligned: AlignedBatches) -> str:
    opening = f"The {len(aligned.batches)} batches in “{aligned.batch_key}” were aligned"
    if aligned.anchored:
        return f"{opening} by their anchor samples, population by population."
    if aligned.protected:
        return f"{opening} by matching like cells of the same {' and '.join(aligned.protected)}."
    return (
        f"{opening} by matching like cells. Any real difference between batches that most populations share "
        "was removed with the staining."
    )


def _largest(shifts: pd.Series) -> str:
    sizes = shifts.abs().nlargest(_MARKERS_NAMED)
    named = [f"{marker} {shifts[marker]:+.0%}" for marker in sizes.index[sizes >= _VISIBLE_SHIFT]]
    return ", ".join(named) or f"none by {_VISIBLE_SHIFT:.0%}"
