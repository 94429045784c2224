"""Say what cleaning removed, and what it could not look for."""

from anndata import AnnData

from timeflow import pl
from timeflow.cytometry.cleaning.junk import PASS, REASONS
from timeflow.cytometry.cleaning.step import HEAVY_LOSS, STEP, read_counts
from timeflow.data.provenance import steps_done
from timeflow.report._page import Section

_MOST_FILES_UNFOLDED = 12
_MOST_NAMED = 5


def cleaning_sections(adata: AnnData) -> list[Section]:
    """Describe the cleaning, if there was one."""
    if STEP not in steps_done(adata):
        return []
    section, counts = Section("Cleaning"), read_counts(adata)
    if counts.empty or (counts["unchecked"] == ", ".join(REASONS)).all():
        return [section.text("These data have no channel that shows junk, so all events were kept.")]
    section.text(cleaning_summary(adata))
    for doubt in cleaning_doubts(adata):
        section.warning(doubt)
    if (counts[PASS] < counts["events"]).any():
        section.plot(
            "The share of junk in each file, and some events of the file that had most. Grey events passed. "
            "Check that no coloured cloud is a population of your cells.",
            pl.qc,
            adata,
            batches=False,
        )
    table = counts.reset_index().rename(columns={PASS: "passed", "unchecked": "could not be checked for"})
    return [section.table(table, "Events by file and reason", folded=len(table) > _MOST_FILES_UNFOLDED)]


def cleaning_doubts(adata: AnnData) -> list[str]:
    """Name the files that lost most of their events."""
    if STEP not in steps_done(adata):
        return []
    counts = read_counts(adata)
    lost = (1 - counts[PASS] / counts["events"]).astype(float)
    heavy = lost[lost > HEAVY_LOSS].sort_values(ascending=False)
    named = ", ".join(f"{file} ({share:.0%})" for file, share in heavy.head(_MOST_NAMED).items())
    more = f" and {len(heavy) - _MOST_NAMED} more files" if len(heavy) > _MOST_NAMED else ""
    return (
        [f"Most events were junk in {named}{more}. The cells that remain may not be typical."]
        if named
        else []
    )


def cleaning_summary(adata: AnnData) -> str:
    """Say in a sentence what cleaning found."""
    counts, fate = read_counts(adata), "removed" if steps_done(adata)[STEP]["remove"] else "flagged and kept"
    n_events, junk = counts["events"].sum(), counts[list(REASONS)].sum()
    if not junk.any():
        return f"All {n_events:,} events passed."
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in junk[junk > 0].sort_values()[::-1].items())
    return f"Of {n_events:,} events, {junk.sum():,} ({junk.sum() / n_events:.1%}) were {fate}: {reasons}."
