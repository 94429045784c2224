"""Turn the values stored in an FCS file into the scale values that the standard defines."""

import itertools
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from timeflow.cytometry.files.events import (
    Choices,
    Events,
    Selection,
    judged_by_markers,
    marker_columns,
    select,
)
from timeflow.cytometry.files.fcs import DataSet, is_number, number, open_data_set
from timeflow.cytometry.spillover import split_keyword, with_detector_names
from timeflow.data.provenance import FLOW, MASS, SPILLOVER_KEYWORDS, FileRecord, name_digest
from timeflow.panel import channels, value_scale
from timeflow.panel.roles import Column, describe_channels, runs_of_rows
from timeflow.panel.value_scale import AMBIGUOUS, LINEAR, MIXED, Verdict
from timeflow.progress import logger

# Our copies of integer files are floats. This keyword says what the integers proved about the scale.
LINEAR_KEYWORD = "TIMEFLOW_LINEAR"

_BLOCK_VALUES = 100_000
_MOST_DECADES = 20
# Even blank samples reach about this far into a cytometer's range.
_DIMMEST = 100
# Whole words, since a CytoFLEX is a flow cytometer.
_MASS_CYTOMETER = re.compile(r"(?<![a-z])(cytof(xt)?|helios|dvssciences)(?![a-z])", re.IGNORECASE)
_UNCHANGED = ("original", "nondatamodified", "appended")  # of $ORIGINALITY


@dataclass(frozen=True)
class Amplifier:
    """A channel's ``$PnR``, ``$PnE`` and ``$PnG``."""

    stored_range: float
    decades: float
    offset: float
    gain: float

    @property
    def top(self) -> float:
        """The top of the range, in linear units."""
        return float(self.undo(np.array(self.stored_range)))

    def undo(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored values to linear ones."""
        if self.decades:
            return self.offset * 10 ** (stored * (self.decades / self.stored_range))
        return stored if self.gain == 1 else stored / self.gain


# Broken floats become NaN or infinite, and the steps that cannot use them name the markers.
@np.errstate(over="ignore", invalid="ignore")
def read_fcs(path: Path, choices: Choices, data_set: int | None) -> Events:
    """Read one data set, by default the first."""
    data = open_data_set(path, data_set or 0)
    # Coulter's second data set is the same events again.
    if data_set is None and data.keywords.get("$NEXTDATA", "").strip(" 0") and path.suffix.lower() != ".lmd":
        logger.warning("%s has several data sets. Reading the first; data_set= chooses another.", path.name)
    stored = data.stored_values()
    sample = stored[runs_of_rows(len(stored))].astype(np.float64)
    amplifiers = read_amplifiers(data)
    selection = select(describe_channels(_columns(data, amplifiers, sample), sample), choices)
    amplifiers = _with_clock(data, amplifiers, selection.panel)
    # The scale is judged before gains are undone, since software transforms the values as they are stored.
    sample = np.column_stack(
        [a.undo(sample[:, i]) if a.decades else sample[:, i] for i, a in enumerate(amplifiers)]
    )
    record = _record(data, selection, amplifiers, sample)
    record = replace(record, clock_rate=_clock_rate(data, stored, amplifiers))
    panel = value_scale.with_scales(selection.panel, sample, record.scale)
    panel = [
        replace(channel, top=amplifier.top) for channel, amplifier in zip(panel, amplifiers, strict=True)
    ]

    chosen, rest = selection.chosen, selection.rest
    values = _copied(stored, chosen, np.dtype(np.float32))
    for position, column in enumerate(chosen):
        if amplifiers[column].decades or amplifiers[column].gain != 1:
            values[:, position] = amplifiers[column].undo(stored[:, column].astype(np.float64))
    # Counters and clocks outgrow float32, so they keep the precision that they came in.
    others = _copied(stored, rest, np.result_type(stored.dtype.newbyteorder("="), np.float32))
    return Events(
        record=record,
        markers=[panel[column] for column in chosen],
        values=values,
        others={panel[column]: amplifiers[column].undo(others[:, i]) for i, column in enumerate(rest)},
        selection=selection,
    )


def read_amplifiers(data: DataSet) -> list[Amplifier]:
    """Read how each channel was amplified."""
    found = []
    keywords = [data.channel_keywords(letter) for letter in "NEG"]
    for integers, stored_range, name, exponent, gain in zip(
        data.integers, data.ranges(), *keywords, strict=True
    ):
        # The standard has floats always linear, and reads the common offset of 0 as 1.
        exponent = re.sub(r"^(\d+),(\d+),(\d+),(\d+)$", r"\1.\2,\3.\4", exponent)
        decades, _, offset = exponent.partition(",") if integers else ("", "", "")
        amplifier = Amplifier(
            stored_range,
            number(decades or "0", "$PnE"),
            number(offset or "0", "$PnE") or 1,
            number(gain.replace("NA", "") or "1", "$PnG") or 1,
        )
        if amplifier.decades and (stored_range <= 1 or amplifier.decades > _MOST_DECADES):
            raise ValueError(
                f"Its channel {name!r} has {amplifier.decades:g} decades over a range of "
                f"{stored_range:g}, which no amplifier has. Export it again."
            )
        found.append(amplifier)
    return found


def proof_of_linearity(data: DataSet, amplifiers: list[Amplifier]) -> str:
    """Say how the way in which these channels are stored shows that their values are linear, if it does."""
    if any(amplifier.decades for amplifier in amplifiers):
        return "log amplification ($PnE) was undone"
    if data.keywords.get("$CYT", "").strip() and all(data.integers):
        return "a cytometer stored linear integers"
    return ""


def _columns(data: DataSet, amplifiers: list[Amplifier], sample: np.ndarray) -> list[Column]:
    """Gather what the keywords say about each channel."""
    in_matrix: list[str] = []
    with suppress(ValueError):  # Only compensation needs a sound matrix, and it will say what is wrong.
        in_matrix = split_keyword(_spillover(data))[0]
    detectors = [name or f"P{n + 1}" for n, name in enumerate(data.channel_keywords("N"))]
    letters = ("S", "TYPE", "FEATURE", "DET", "ANALYTE", "V")
    stains, types, features, devices, analytes, voltages = map(data.channel_keywords, letters)
    few_steps = [not a.decades and a.stored_range <= value_scale.LARGEST_CHANNEL_NUMBER for a in amplifiers]
    return [
        Column(
            detector,
            stains[n],
            types[n],
            features[n],
            devices[n],
            analytes[n],
            in_matrix=detector in in_matrix,
            has_voltage=is_number(voltages[n]) and number(voltages[n], "$PnV") > 0,
            coarse=few_steps[n] and np.array_equal(sample[:, n], np.round(sample[:, n])),
        )
        for n, detector in enumerate(detectors)
    ]


def _spillover(data: DataSet) -> str:
    text = next((data.keywords[keyword] for keyword in SPILLOVER_KEYWORDS if keyword in data.keywords), "")
    return with_detector_names(text, data.channel_keywords("N"))


def _with_clock(data: DataSet, amplifiers: list[Amplifier], panel: list[channels.Channel]) -> list[Amplifier]:
    """Turn the clock's ticks into seconds by ``$TIMESTEP``, which some instruments repeat as its gain."""
    clocks = [n for n, channel in enumerate(panel) if channel.kind == channels.TIME]
    # Sorters also store a finer clock, split over several channels.
    clocks = [n for n in clocks if panel[n].detector.lower() == "time"] or clocks
    step = data.keywords.get("$TIMESTEP", "").replace("NA", "").strip() or "1"
    return [
        Amplifier(amplifier.stored_range, 0, 0, 1 / (number(step, "$TIMESTEP") or 1))
        if n in clocks
        else amplifier
        for n, amplifier in enumerate(amplifiers)
    ]


def _clock_rate(data: DataSet, stored: np.ndarray, amplifiers: list[Amplifier]) -> float:
    """Give the factor by which FlowJo stretches the clock, so that it runs from ``$BTIM`` to ``$ETIM``."""
    detectors = [name.lower() for name in data.channel_keywords("N")]
    with suppress(ValueError, IndexError):
        clock = detectors.index("time")
        first, last = amplifiers[clock].undo(stored[[0, -1], clock].astype(np.float64))
        begin, end = (
            datetime.strptime(data.keywords.get(key, "").strip()[:8], "%H:%M:%S")
            for key in ("$BTIM", "$ETIM")
        )
        return float((end - begin).seconds / (last - first)) if last > first else 0.0
    return 0.0


def _copied(stored: np.ndarray, columns: list[int], dtype: np.dtype) -> np.ndarray:
    """Copy some columns, neighbours together, in blocks that stay in the processor's cache."""
    copied = np.empty((len(stored), len(columns)), dtype)
    edges = [i for i, column in enumerate(columns) if i == 0 or column != columns[i - 1] + 1]
    step = max(1, _BLOCK_VALUES // stored.shape[1])
    for start in range(0, len(stored), step):
        source, target = stored[start : start + step], copied[start : start + step]
        for first, end in itertools.pairwise([*edges, len(columns)]):
            target[:, first:end] = source[:, columns[first] : columns[first] + end - first]
    return copied


def _record(
    data: DataSet, selection: Selection, amplifiers: list[Amplifier], sample: np.ndarray
) -> FileRecord:
    markers = marker_columns(selection)
    cytometer = data.keywords.get("$CYT", "").strip()
    is_mass = _MASS_CYTOMETER.search(cytometer) or "Mass" in data.channel_keywords("TYPE")
    spillover = _spillover(data)
    # FCS 2.0 states with $DFCiTOj the compensation that the cytometer has applied.
    subtracted = any(value.strip("0., ") for key, value in data.keywords.items() if key.startswith("$DFC"))
    record = FileRecord(
        name=data.path.name,
        format=f"FCS {data.version}",
        events=data.n_events,
        instrument=MASS if is_mass else FLOW if cytometer else "",
        top=max(amplifiers[i].top for i in markers),
        compensated=any(channel.compensated for channel in selection.panel) or (subtracted and not spillover),
        spillover=spillover,
        origin=name_digest(data.keywords.get("$FIL", "").strip()),
    )
    record = judged_by_markers(record, selection, sample)
    verdict = _by_keywords(data, [amplifiers[i] for i in markers], sample[:, markers], record)
    return replace(record, scale=verdict.scale, evidence=verdict.evidence)


def _by_keywords(
    data: DataSet, amplifiers: list[Amplifier], sample: np.ndarray, record: FileRecord
) -> Verdict:
    """Weigh what the keywords say about the markers' scale against what `record` made of their values."""
    if proof := proof_of_linearity(data, amplifiers):
        return Verdict(LINEAR, proof)
    by_values = Verdict(record.scale, record.evidence)
    if record.scale in (LINEAR, MIXED):
        return by_values
    if value_scale.has_noise_below_zero(sample):
        return Verdict(LINEAR, "the values are dim, with noise on both sides of zero")
    # Software that transforms a file often keeps its keywords, so they count only where the values allow.
    top = max(amplifier.stored_range for amplifier in amplifiers)
    brightest = value_scale.reach(sample)
    could_be_dim = value_scale.LARGEST_TRANSFORMED < top < _DIMMEST * brightest
    if LINEAR_KEYWORD in data.keywords and (could_be_dim or brightest > value_scale.LARGEST_TRANSFORMED):
        return Verdict(LINEAR, data.keywords[LINEAR_KEYWORD])
    if not (could_be_dim and data.keywords.get("$CYT", "").strip()):
        return by_values
    if data.keywords.get("$ORIGINALITY", "").strip().lower() in _UNCHANGED:
        return Verdict(LINEAR, "it has the cytometer's original values")
    return Verdict(AMBIGUOUS, f"{record.evidence}, which suits the cytometer's range of {top:,.0f} too")
