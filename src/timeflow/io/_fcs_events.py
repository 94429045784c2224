"""Turn the values stored in an FCS file into the scale values that the standard defines."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from timeflow.access.files import FLOW, MASS, SPILLOVER_KEYWORDS, FileRecord, judged
from timeflow.core.arrays import inspected_rows
from timeflow.cytometry import channels, value_scale
from timeflow.io._events import Events, choose_markers, with_labels
from timeflow.io._fcs import DataSet, number, open_data_set
from timeflow.progress import logger

_BLOCK_VALUES = 100_000
_MOST_DECADES = 20
# Even blank samples reach about this far into a cytometer's range.
_DIMMEST = 100
# Whole words, since a CytoFLEX is a flow cytometer.
_MASS_CYTOMETER = re.compile(r"(?<![a-z])(cytof(xt)?|helios|dvssciences)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Amplifier:
    """A channel's ``$PnR``, ``$PnE`` and ``$PnG``."""

    stored_range: float
    decades: float
    offset: float
    gain: float

    def undo(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored values to linear ones."""
        if self.decades:
            return self.offset * 10 ** (stored * (self.decades / self.stored_range))
        return stored if self.gain == 1 else stored / self.gain


# Broken floats become NaN or infinite, and the steps that cannot use them name the markers.
@np.errstate(over="ignore", invalid="ignore")
def read_fcs(
    path: Path, markers: Sequence[str] | None, labels: Sequence[str], data_set: int | None
) -> Events:
    """Read one data set, by default the first."""
    data = open_data_set(path, data_set or 0)
    # An LMD file's second data set is the same events again.
    if data_set is None and data.keywords.get("$NEXTDATA", "").strip(" 0") and path.suffix.lower() != ".lmd":
        logger.warning("%s has several data sets. Reading the first; data_set= chooses another.", path.name)
    detectors = [name or f"P{n + 1}" for n, name in enumerate(data.channel_keywords("N"))]
    panel = with_labels(channels.describe_channels(detectors, data.channel_keywords("S")), labels)
    chosen = choose_markers(panel, markers)
    rest = sorted(set(range(len(panel))) - set(chosen))
    amplifiers = _amplifiers(data, panel)

    stored = data.stored_values()
    values = _columns(stored, chosen, np.dtype(np.float32))
    for position, column in enumerate(chosen):
        if amplifiers[column].decades or amplifiers[column].gain != 1:
            values[:, position] = amplifiers[column].undo(values[:, position].astype(np.float64))
    # Counters and clocks outgrow float32, so they keep the precision that they came in.
    others = _columns(stored, rest, np.result_type(stored.dtype.newbyteorder("="), np.float32))
    return Events(
        record=_record(data, panel, amplifiers, stored, chosen),
        markers=[panel[column] for column in chosen],
        values=values,
        others={panel[column]: amplifiers[column].undo(others[:, i]) for i, column in enumerate(rest)},
    )


def _columns(stored: np.ndarray, columns: list[int], dtype: np.dtype) -> np.ndarray:
    """Copy some columns, neighbours together, in blocks that stay in the processor's cache."""
    copied = np.empty((len(stored), len(columns)), dtype)
    edges = [i for i, column in enumerate(columns) if i == 0 or column != columns[i - 1] + 1]
    step = max(1, _BLOCK_VALUES // stored.shape[1])
    for start in range(0, len(stored), step):
        source, target = stored[start : start + step], copied[start : start + step]
        for first, end in itertools.pairwise([*edges, len(columns)]):
            target[:, first:end] = source[:, columns[first] : columns[first] + end - first]
    return copied


def _amplifiers(data: DataSet, panel: list[channels.Channel]) -> list[Amplifier]:
    found = []
    described = zip(panel, data.ranges(), data.channel_keywords("E"), data.channel_keywords("G"), strict=True)
    for channel, stored_range, exponent, gain in described:
        if channel.kind == channels.TIME:
            # $TIMESTEP turns ticks into seconds. Some instruments repeat it as the gain.
            step = number(data.keywords.get("$TIMESTEP", "").strip() or "1", "$TIMESTEP")
            found.append(Amplifier(stored_range, 0, 0, 1 / (step or 1)))
            continue
        # The standard has floats always linear, and reads the common offset of 0 as 1.
        decades, _, offset = exponent.partition(",") if data.integers else ("", "", "")
        amplifier = Amplifier(
            stored_range,
            number(decades or "0", "$PnE"),
            number(offset or "0", "$PnE") or 1,
            number(gain or "1", "$PnG") or 1,
        )
        if amplifier.decades and (stored_range <= 1 or amplifier.decades > _MOST_DECADES):
            raise ValueError(
                f"Its channel {channel.name!r} has {amplifier.decades:g} decades over a range of "
                f"{stored_range:g}, which no amplifier has. Export it again."
            )
        found.append(amplifier)
    return found


def _record(
    data: DataSet,
    panel: list[channels.Channel],
    amplifiers: list[Amplifier],
    stored: np.ndarray,
    chosen: list[int],
) -> FileRecord:
    # All markers count, so that the verdict does not depend on which were asked for.
    signals = [column for column, channel in enumerate(panel) if channel.kind == channels.MARKER] or chosen
    rows = stored[inspected_rows(len(stored))]
    sample = np.column_stack([amplifiers[i].undo(rows[:, i].astype(np.float64)) for i in signals])
    cytometer = data.keywords.get("$CYT", "").strip()
    is_mass = _MASS_CYTOMETER.search(cytometer)
    record = FileRecord(
        name=data.path.name,
        format=f"FCS {data.version}",
        events=data.n_events,
        instrument=MASS if is_mass else FLOW if cytometer else "",
        top=max(float(amplifiers[i].undo(np.array(amplifiers[i].stored_range))) for i in signals),
        compensated=any(channel.compensated for channel in panel),
        spillover=next((data.keywords[k] for k in SPILLOVER_KEYWORDS if k in data.keywords), ""),
    )
    record = judged(record, sample, [f"{channel.detector} {channel.name}" for channel in panel])
    if any(amplifiers[i].decades for i in signals):
        return replace(record, scale=value_scale.LINEAR, evidence="log amplification ($PnE) was undone")
    if cytometer and data.integers:
        return replace(record, scale=value_scale.LINEAR, evidence="a cytometer stored linear integers")
    # Software that transforms a file often keeps its keywords, so they count only where the values allow.
    could_be_dim = value_scale.LARGEST_TRANSFORMED < record.top < _DIMMEST * value_scale.reach(sample)
    if cytometer and could_be_dim and record.scale != value_scale.LINEAR:
        if data.keywords.get("$ORIGINALITY", "").strip().lower() == "original":
            return replace(record, scale=value_scale.LINEAR, evidence="it is the cytometer's original file")
        evidence = f"{record.evidence}, which suits the cytometer's range of {record.top:,.0f} too"
        return replace(record, scale=value_scale.AMBIGUOUS, evidence=evidence)
    return record
