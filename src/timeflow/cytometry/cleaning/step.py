"""The step that flags and removes junk, what it found, and the refusal of cells that need it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.cleaning.acquisitions import acquisitions
from timeflow.cytometry.cleaning.cuts import Threshold
from timeflow.cytometry.cleaning.junk import BEAD, DEAD, DEBRIS, PASS, REASONS, Acquisition
from timeflow.cytometry.cleaning.lost import lost_likes
from timeflow.cytometry.cleaning.modes import sampled_events
from timeflow.cytometry.cleaning.oddities import CUT_COLUMNS, GIVEN, OWN, SCATTER, SHARED, file_doubts
from timeflow.cytometry.cleaning.search import Learned, Verdict, cut_channels, find_junk
from timeflow.cytometry.cleaning.views import Biplot, junk_views
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import steps_done
from timeflow.data.steps import Draft, Step
from timeflow.panel.channels import only_match, spelling_key
from timeflow.panel.matching import suggest
from timeflow.progress import logger

STEP = "clean"
_NUMBERS = ["events", PASS, *REASONS]
_EVENTS_INSPECTED, _FEWEST_INSPECTED = 20_000, 1_000
# Beads are all alike, so a few make a cluster of their own. Gated files keep a thin tail of dying cells.
_UNMISTAKABLE = {BEAD: ("beads", 0.001), DEAD: ("dead cells", 0.01)}
_FEWEST_UNMISTAKABLE = 10
# The events that are kept for the plot, of one file and of all.
_MOST_SHOWN, _FEWEST_SHOWN, _SHOWN_IN_ALL = 5_000, 500, 50_000


def views_to_uns(views: list[tuple[str, Biplot]]) -> dict[str, Any]:
    """Build ``uns["timeflow_qc"]`` from each file's views: a table of them, and their points end to end."""
    if not views:
        return {}
    table = pd.DataFrame([vars(view) | {"file": file, "size": len(view.codes)} for file, view in views])
    return {
        "views": table.drop(columns=["points", "codes"]).rename(index=str),
        "points": np.vstack(table["points"]),
        "codes": np.concatenate(table["codes"]),
    }


def read_views(adata: AnnData, file: str) -> list[Biplot]:
    """Read the views of one file. Of a merged file, those of its largest part."""
    if not (stored := adata.uns.get(keys.QC)):
        return []
    table = stored["views"].assign(stop=stored["views"]["size"].cumsum())
    views = []
    for row in table[table["file"] == file].drop_duplicates("title").itertuples():
        own = slice(row.stop - row.size, row.stop)
        labels = row.title, row.x, row.y, row.x_cofactor, row.y_cofactor
        views.append(Biplot(*labels, stored["points"][own], stored["codes"][own]))
    return views


def require_clean(adata: AnnData) -> None:
    """Refuse cells whose own channels show beads or dead cells, unless they have been through cleaning."""
    # Joining AnnDatas keeps the flags, and loses the records.
    if STEP in steps_done(adata) or (keys.QC in adata.obs and keys.FILES not in adata.uns):
        return
    n_files = adata.obs[keys.FILE].nunique() if keys.FILE in adata.obs else 1
    most = max(_FEWEST_INSPECTED, _EVENTS_INSPECTED // max(n_files, 1))
    parts = list(acquisitions(adata, most_events=most))
    verdicts = find_junk([events for _, _, events in parts], (BEAD, DEBRIS, DEAD))
    for (name, rows, _), verdict in zip(parts, verdicts, strict=True):
        found = verdict.found
        seen = [
            f"{found[reason].mean():.1%} {words}"
            for reason, (words, least) in _UNMISTAKABLE.items()
            if reason in found and found[reason].sum() >= max(_FEWEST_UNMISTAKABLE, least * len(rows))
        ]
        if seen:
            raise ValueError(
                f"The events of {name} are {' and '.join(seen)}, which would be ordered as live cells. "
                "Run tf.pp.clean right after tf.read, or tf.pp.clean(adata, remove=False) to keep them."
            )


def choices(checks: Iterable[str] | None, cuts: Mapping[str, float] | None) -> dict[str, Any]:
    """Check what the user gave, and put it as it is recorded. What was not given is left out."""
    given: dict[str, Any] = {}
    if checks is not None:
        given["checks"] = [checks] if isinstance(checks, str) else list(checks)
        if unknown := [name for name in given["checks"] if name not in REASONS]:
            raise ValueError(f"There is no check {unknown[0]!r}. {suggest(str(unknown[0]), REASONS)}")
    if cuts is not None and not isinstance(cuts, Mapping):
        raise TypeError(f"cuts must give a number for each channel, as in {{'FSC-A': 30000}}, not {cuts!r}.")
    for channel, level in (cuts or {}).items():
        if isinstance(level, bool) or not isinstance(level, Real) or not np.isfinite(float(level)):
            raise ValueError(
                f"The cut in {channel!r} must be a number in the instrument's units, not {level!r}."
            )
        given.setdefault("cuts", {})[keys.storable(str(channel))] = float(level)
    return given


@dataclass(frozen=True)
class Clean(Step):
    """Flag the junk in some ``files``, and say whether to ``remove`` it.

    New files get the ``checks`` and ``cuts`` that the user gave, and what was ``learned`` from these.
    """

    name = STEP
    reasons: Any = None
    """Each event's reason."""
    views: Any = None
    """What goes to ``uns["timeflow_qc"]``."""

    @classmethod
    def fit(cls, draft: Draft, source: Mapping[str, Any]) -> Self:
        """Judge the files together. `source` has the user's choices, and may be the record of other files."""
        # A panel table that was replayed may have changed the kinds of the channels.
        adata = draft.current() if keys.FILES in draft.uns else draft.adata
        chosen = choices(source.get("checks"), source.get("cuts"))
        checks, cuts = chosen.get("checks", REASONS), chosen.get("cuts", {})
        parts, learned = list(acquisitions(adata, draft.steps)), Learned.from_uns(source.get("learned", {}))
        if cuts and not parts:
            raise ValueError("These data have no channel that shows junk, so leave out cuts=.")
        given = [_levels(name, events, checks, cuts) for name, _, events in parts]
        verdicts = find_junk([events for _, _, events in parts], checks, given, learned)

        codes, rows, applied, views = np.zeros(adata.n_obs, np.int8), [], [], []
        for (name, cells, events), verdict, levels in zip(parts, verdicts, given, strict=True):
            codes[cells] = own = verdict.codes
            rows.append(_counts(name, verdict, own))
            applied += [(name, *cut) for cut in _applied(verdict, levels)]
            shown = np.clip(_SHOWN_IN_ALL * len(cells) // adata.n_obs, _FEWEST_SHOWN, _MOST_SHOWN)
            views += [(name, view) for view in junk_views(events, own, shown)]
            if DEAD in checks and events.roles.viability and events.viability is None:
                message = (
                    f"Dead cells stay in {name}, since its viability dye cannot be compensated. "
                    "Read it again, and run tf.pp.compensate with a matrix= before tf.pp.clean."
                )
                draft.doubts.append(Doubt("dead cells stay", message))
        files, table = _by_file(rows), pd.DataFrame(applied, columns=CUT_COLUMNS).astype({"cut": float})
        draft.doubts += file_doubts(files, table, pd.DataFrame(source.get("files")))
        found = {"files": _columns(files), "learned": learned.to_uns() | {"files": _columns(table)}}
        reasons = pd.Categorical.from_codes(codes, [PASS, *REASONS], validate=False)
        return cls({"remove": bool(source["remove"])} | chosen | found, reasons, views_to_uns(views))

    @override
    def adapted(self, draft: Draft) -> Self:
        return self.fit(draft, self.parameters)

    @override
    def apply(self, draft: Draft) -> None:
        draft.obs[keys.QC], draft.uns[keys.QC] = self.reasons, self.views
        if self.parameters["remove"]:
            passed = np.asarray(self.reasons == PASS)
            if not passed.all():
                draft.obs[keys.LOST] = lost_likes(draft.adata, passed)
            draft.kept &= passed


def _levels(file: str, events: Acquisition, checks: list[str], cuts: Mapping[str, float]) -> dict[str, float]:
    """Find the check that each of the user's cuts belongs to, by its channel's name or detector."""
    channels, levels = cut_channels(events) if cuts else {}, {}
    names = [keys.storable(channel.name) for channel in channels.values()]
    detectors = [keys.storable(channel.detector) for channel in channels.values()]
    for name, level in cuts.items():
        if (position := only_match(name, (str, spelling_key), names, detectors)) is None:
            known = ", ".join(f"{channel.name!r} for {reason!r}" for reason, channel in channels.items())
            raise ValueError(
                f"No check reads a channel {name!r} in {file}. Cuts can be set in: {known or 'none'}. "
                "For a threshold in another channel, use tf.pp.gate."
            )
        if (reason := list(channels)[position]) not in checks:
            raise ValueError(
                f"The cut in {name!r} belongs to the check {reason!r}, so add that to the checks."
            )
        levels[reason] = level
    return levels


def _applied(verdict: Verdict, levels: Mapping[str, float]) -> list[tuple[str, str, float, str]]:
    """List the reason, the channel, the level and the source of each cut. Only some are one number."""
    channels = cut_channels(verdict.events)
    rows = [(reason, channels[reason].name, level, GIVEN) for reason, level in levels.items()]
    for reason, cut in verdict.cuts.items():
        source = OWN if reason in verdict.own else SHARED
        if isinstance(cut, Threshold):
            rows.append((reason, channels[reason].name, cut.level, source))
        elif source == OWN:
            rows.append((reason, "", np.nan, source))
    return rows


def _counts(name: str, verdict: Verdict, codes: Any) -> tuple[Any, ...]:
    """Count the events by their reasons, and measure the scatter of those that pass."""
    events, unchecked = verdict.events, ", ".join(reason for reason in REASONS if reason not in verdict.found)
    rows = sampled_events(verdict.left, size=2_000)
    scatter = [
        np.nan if values is None or events.mass or len(rows) == 0 else float(np.median(values[rows]))
        for values in (events[events.roles.size], events[events.roles.granularity])
    ]
    return name, len(codes), *np.bincount(codes, minlength=1 + len(REASONS)), unchecked, *scatter


def _by_file(counts: list[tuple[Any, ...]]) -> pd.DataFrame:
    """Sum up the parts of each file."""
    table = pd.DataFrame(counts, columns=["file", *_NUMBERS, "unchecked", *SCATTER])
    table = table.astype(dict.fromkeys(_NUMBERS, int) | dict.fromkeys(SCATTER, float))
    sums = dict.fromkeys(_NUMBERS, "sum") | dict.fromkeys(["unchecked", *SCATTER], "first")
    table = table.groupby("file", sort=False, as_index=False).agg(sums)
    for row in table.to_dict("records"):
        logger.info("%s: %s", row["file"], ", ".join(f"{row[r]:,} {r}" for r in (PASS, *REASONS) if row[r]))
    return table


def _columns(table: pd.DataFrame) -> dict[str, Any]:
    return {str(name): column.to_numpy() for name, column in table.items()}
