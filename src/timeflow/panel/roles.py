"""Decide what each channel of a file measures: by the file's keywords, then its values, then its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel import channels, dyes
from timeflow.panel.channels import MARKER, Channel, spelling_key, without_compensation_mark
from timeflow.panel.markers import is_one_antigen, names_an_antigen, short_name
from timeflow.panel.measures import lesser_measures, split_suffix
from timeflow.panel.value_scale import LARGEST_TRANSFORMED

_BARCODE = re.compile(r"barcod|mcb|bc")
# These are results even if they name an antigen, as a lineage does.
_RESULT = re.compile("^(?:timeflow|delorean)|classification$", re.IGNORECASE)
_RUNS, _RUN_LENGTH = 100, 50
# Fewer events than this fit any pattern by chance.
_FEWEST_EVENTS = 10
# Two markers that are much alike still part ways at one of this many steps up and down.
_FEWEST_STEPS = 50
# Enough for clusters, ages and the wells of a plate.
_MOST_CODES = 100
# Whole numbers that were measured repeat. If this many repeats are due, there are none once in 1,000 files.
_REPEATS_DUE = 7
# No cytometer has more, so the columns of a wider table are genes.
MOST_CHANNELS = 500
# The values of FCS 3.2's $PnTYPE, as `spelling_key` spells them.
_RAW, _UNMIXED = "rawfluorescence", "unmixedfluorescence"
_STAINED_TYPES = (_RAW, _UNMIXED, "mass")
_OTHER_TYPES = {
    "forwardscatter": channels.SCATTER,
    "sidescatter": channels.SCATTER,
    "electronicvolume": channels.SCATTER,
    "time": channels.TIME,
    "index": channels.COUNTER,
    "classification": channels.LABEL,
}
Verdict = tuple[str, str]  # a kind, and the evidence for it


def _table(patterns: dict[str, str]) -> dict[str, re.Pattern[str]]:
    """Compile patterns that are sought as whole words, in a name that `_words` has spaced."""
    return {kind: re.compile(rf"\b(?:{pattern})\b") for kind, pattern in patterns.items()}


# What a detector measures, or was stained with.
_MEASURED = _table({
    channels.SCATTER: r"\d*(?:[vbry]|uv)?[fsb]sc\d*(?:[ahw]|par|perp)?|^(?:fs|ss|ev)\d?|\d*[lms]als|scatter"
    r"|(?:forward|side|back)scatter|light ?loss|extinction|^ext$",
    channels.VIABILITY: r"viab\w*|live|dead|livedead\w*|^l d|l d$|ld|cisplatin|cispt|zombie\w*|7 ?aad"
    r"|propidium|fv[sd]\d*|sytox|draq ?7|ghost|viakrome|viadye|viobility|to ?pro ?3|^pi$|^(?:aqua|vivid)$"
    r"|fixable|helix ?np|^ld ?(?:n?ir|aqua|blue|violet|red|yellow|green)",
    channels.DNA: r"^dna ?\d?(?! ?pk)|dna ?\d?$|intercalator|iridium|hoechst\d*|dapi"
    r"|draq ?5|(?:dye|fx) ?cycle",
    channels.BEADS: r"beads?\d*|beaddist|eq\d?|\d*bckg\w*|background|barcod(?:e|ing)\d*|mcb\d*"
    r"|^(?:cd45 ?|cd298 ?|b2m ?|\d+ ?)?bc ?\d{1,3}$|^\d* ?bc$|^bc (?:separation|neg|pos)|mahalanobis",
    channels.UNSTAINED: r"^af\d?$|auto ?fluo\w*|^(?:empty|blank|unstained|unused|none|na|n a|fmo) ?\d*$"
    # A mass cytometer watches for contaminants on these.
    r"|environ\w*|contam\w*|^(?:xenon|argon|tin|iodine|cesium|caesium|barium|lead)$",
    channels.IMAGE: r"eccentricity|diffusivity|moment|cent(?:er|re) of mass|delta com|^size|centroid\w*"
    r"|(?:max|total) intensity [a-z].*|^correlation|solidity|perimeter|circularity|aspect ratio|gradient"
    r"|(?:major|minor|long|short) ?axis\w*|diameter|orientation|convex|euler|roundness|pixel"
    # IDEAS names the mask in each feature, and only one of them is an amount of dye.
    r"|^(?!intensity ).* m(?:0\d|1[0-2]|c)\b|^bkgd|similarity|bright detail",
})  # fmt: skip


# What an instrument or a program notes about an event. No stain is taken for one of these.
_NOTED = _table({
    channels.TIME: r"^time(?:\d|stamp)?(?! ?point)|^hdr t$|^t[lm]sw$",
    channels.PULSE: r"(?:event|cell) ?(?:length|width)|pulse|^hdr"
    r"|^(?:cent(?:er|re)|offset|width|residual|amplitude|tof|doublet)$",
    channels.LABEL: r"(?:label|(?:meta|sub)?cluster|population|gate|stage|batch|sample|patient|donor"
    r"|subject|mouse|animal|condition|treatment|genotype|group|replicate|capture|hour|day|week"
    r"|class(?:ification)?|phenotype|neighbou?rhood)s?(?:id|\d+)?|^(?:age|sex|dose)|^tissue$|yn$|pop|tma"
    r"|time ?point|cell ?type|leiden|louvain|phenograph|kmeans|flow ?som\w*|^som|embed ?som\d*"
    r"|umap\w*|(?:opt|fit|vi|bh)? ?t? ?sne ?[xy\d]?|phate\d*|trimap\d*|pacmap\d*"
    r"|pseudotime|wanderlust|wishbone|^(?:timeflow|delorean|omiq)",
    channels.INSTRUMENT: r"sort|sorted|sorting|drop|tray|plate|well(?:id)?|bits|roi|classifier|flags?|speed"
    r"|protocol|saturat(?:ed|ion)|waveform|trigger|^(?:row|col|column)$|^event info|ratio|checksum",
    channels.IMAGE: r"position|location|coord(?:inate)?s?|tile|fov|^(?:pos )?([xyz])(?: pos| \1)?$|size"
    r"|^area|(?:cell|nucleus|nuclear|cytoplasm|membrane) area|^extent$|homogeneity|entropy|caliper",
    channels.COUNTER: r"^(?:absolute |orig |original )?(?:event|cell|row|file|object)s? ?"
    r"(?:num(?:ber)?|no|nr|id|index|count)?$|index|id$|number ?\d?$|^unnamed \d+$",
})  # fmt: skip


@dyes.remembered
def measured_kind(name: str) -> str | None:
    """Tell scatter, and the reagents that are no markers, by a detector's name or a stain."""
    for spelling in dict.fromkeys([name, short_name(name), dyes.split_measure(name)[0]]):
        words = _words(spelling)
        found = [kind for kind, pattern in _MEASURED.items() if pattern.search(words)]
        # Beads share their metals with antibodies, and panels note that beside the antigen.
        if found == [channels.BEADS] and names_an_antigen(name) and not _BARCODE.search(words):
            return None
        # "Size (FSC)" is a feature of the scatter's image.
        if found:
            return channels.IMAGE if channels.IMAGE in found else found[0]
    return channels.DNA if dyes.isotope_mass(name) in dyes.IRIDIUM and dyes.names_a_detector(name) else None


@dyes.remembered
def noted_kind(name: str) -> str | None:
    """Tell clocks, counters, sorters' notes, positions and labels by a column's name."""
    if names_an_antigen(name) and not _RESULT.search(name):
        return None
    words = _words(name)
    return next((kind for kind, pattern in _NOTED.items() if pattern.search(words)), None)


def _words(name: str) -> str:
    """Space the words of ``PlateLocationX`` and ``Event_length`` alike."""
    return " ".join(re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()))


def runs_of_rows(n_events: int) -> Ints:
    """Choose some runs of successive events from all over a file, so that a fast clock still counts up."""
    if n_events <= _RUNS * _RUN_LENGTH:
        return np.arange(n_events)
    starts = np.linspace(0, n_events - _RUN_LENGTH, _RUNS).astype(np.intp)
    return np.add.outer(starts, np.arange(_RUN_LENGTH)).ravel()


def kinds_by_values(sample: Floats) -> list[Verdict | None]:
    """Give the kind and the evidence for each column that is no measurement, and None for the others.

    `sample` is events × columns, in the order of acquisition.
    """
    columns = [column[np.isfinite(column)] for column in np.ascontiguousarray(sample.T)]
    levels = [np.unique(column, return_counts=True) for column in columns]
    whole = np.array([(values == np.round(values)).all() for values, _ in levels])
    # An instrument that stores whole numbers gives a dim detector few values. Among fractions, few are codes.
    digitised = 2 * whole.sum() > len(whole)
    intensities = sum(len(values) > 0 and values[-1] > LARGEST_TRANSFORMED for values, _ in levels)
    found: list[Verdict | None] = []
    for column, (values, counts), is_whole in zip(columns, levels, whole, strict=True):
        if len(column) < _FEWEST_EVENTS:
            found.append(None)
        elif len(values) == 1:
            found.append((channels.LABEL, "it is constant"))
        elif _are_codes(values, counts, is_whole) and (
            _comes_in_blocks(column, len(values)) or not _is_noise(values, counts, is_whole, digitised)
        ):
            found.append((channels.LABEL, f"it holds only {len(values)} codes"))
        elif _counts_up(column):
            found.append((channels.COUNTER, "it counts up"))
        elif is_whole and len(values) == len(column) and len(column) ** 2 > 2 * _REPEATS_DUE * np.ptp(values):
            found.append((channels.COUNTER, "it gives each event a number of its own"))
        elif 2 * intensities > len(columns) and _spans_zero_to_one(column):
            found.append((channels.LABEL, "it runs from 0 to 1, among raw intensities"))
        else:
            found.append(None)
    return found


def first_copies(sample: Floats) -> list[int]:
    """Find for each column the first that rises and falls exactly as it does, as its logarithm would."""
    seen: dict[bytes, int] = {}
    firsts = []
    for position, column in enumerate(sample.T):
        steps = np.sign(np.diff(column))
        varied = min(np.sum(steps > 0), np.sum(steps < 0)) >= _FEWEST_STEPS
        firsts.append(seen.setdefault(steps.tobytes(), position) if varied else position)
    return firsts


def _counts_up(column: Floats) -> bool:
    """Allow the few steps back of a clock that overflows, or of files that were joined."""
    steps = np.diff(column)
    up, down = np.sum(steps > 0), np.sum(steps < 0)
    return bool(up >= _FEWEST_EVENTS - 1 and up >= _FEWEST_EVENTS * down)


def _are_codes(values: Floats, counts: Ints, whole: bool) -> bool:
    """Codes are few, and each is used again. A measurement's rarer values turn up once each."""
    once = np.mean(counts == 1)
    return len(values) <= min(_MOST_CODES, counts.sum() / 3) and once <= (0.5 if whole else 0)


def _comes_in_blocks(column: Floats, n_values: int) -> bool:
    return bool(np.count_nonzero(np.diff(column)) < n_values)


def _is_noise(values: Floats, counts: Ints, whole: bool, digitised: bool) -> bool:
    """Tell a dim detector by its histogram: one peak, whose next steps are taken, and a thin upper tail."""
    peak, steps = int(np.argmax(counts)), np.diff(values)
    if (whole and not digitised) or peak >= len(values) - 2:
        return False
    step = 1 if whole else steps.min()
    thins_out = 4 * counts[-1] < counts[peak] and counts[-1] <= counts[peak + 1]
    return bool(thins_out and np.allclose(steps[peak : peak + 2], step, rtol=0.01))


def _spans_zero_to_one(column: Floats) -> bool:
    """Tell a score or a probability from a dim channel, which hugs zero."""
    return bool(column.min() >= 0 and 0.9 < column.max() <= 1 and np.median(column) > 0.1)


@dataclass(frozen=True)
class Column:
    """What a file says about one of its columns. A table says no more than the first two."""

    detector: str  # $PnN
    stain: str = ""  # $PnS
    type: str = ""  # $PnTYPE
    feature: str = ""  # $PnFEATURE
    device: str = ""  # $PnDET
    analyte: str = ""  # $PnANALYTE
    in_matrix: bool = False
    has_voltage: bool = False
    coarse: bool = False  # linear, with too few steps for dim and bright cells alike

    @property
    def bare(self) -> str:
        """The detector's name, without a mark of compensation."""
        return without_compensation_mark(self.detector)

    @property
    def title(self) -> str:
        """What the channel was called, if that is more than its detector's name."""
        stain = "" if self.stain in (self.detector, str(dyes.isotope_mass(self.detector))) else self.stain
        return self.analyte if self.analyte and (not stain or dyes.names_a_detector(stain)) else stain

    @property
    def name(self) -> str:
        """The title, or else the detector."""
        return self.title or self.bare

    @property
    def is_stained(self) -> bool:
        """Whether somebody typed in a stain, and the instrument did not just repeat the detector."""
        own, detector = (spelling_key(dyes.split_measure(name)[0]) for name in (self.title, self.bare))
        is_stain = dyes.is_reporter(self.title) or not dyes.names_a_detector(self.title)
        return bool(own) and own != detector and is_stain

    @property
    def pulse(self) -> tuple[str, str, bool]:
        """The name's detector, measure and logarithm. FlowKit's tables join a stain to it: ``FL2-H CD4``."""
        first = dyes.split_measure(word := self.bare.partition(" ")[0])
        return first if first[1] and dyes.names_a_detector(word) else dyes.split_measure(self.bare)

    @property
    def measure(self) -> str:
        """Which measure of the pulse this is, if any."""
        feature = self.feature.lower()
        return feature if feature in (dyes.AREA, dyes.HEIGHT, dyes.WIDTH) else self.pulse[1]


def describe_channels(columns: Sequence[Column], sample: Floats | None = None) -> list[Channel]:
    """Name each channel by its stain, if it has one, and find its kind. Detectors and names are unique.

    `sample` holds some events' values, in their order, with NaN for text.
    """
    if len(columns) > MOST_CHANNELS:
        return _named(columns, [_gene_or_label(column.name) for column in columns])
    columns = _with_shared_stains(columns)
    if sample is None:
        sample = np.empty((0, len(columns)))
    in_matrix = [column for column in columns if column.in_matrix]
    detectors_marked = bool(in_matrix) and all(column.has_voltage for column in in_matrix)
    verdicts = [
        _own_verdict(column, by_values, detectors_marked)
        for column, by_values in zip(columns, kinds_by_values(sample), strict=True)
    ]
    for set_aside in (_second_measures, partial(_unnamed_measures, sample), _raw_detectors, _unstained):
        markers = {i: column for i, column in enumerate(columns) if verdicts[i][0] == MARKER}
        for position, verdict in set_aside(markers, columns, verdicts).items():
            verdicts[position] = verdict
    remaining = [i for i, (kind, _) in enumerate(verdicts) if kind == MARKER]
    for position, first in zip(remaining, first_copies(sample[:, remaining]), strict=True):
        if position != remaining[first] and not is_one_antigen(columns[position].name):
            verdicts[position] = (channels.DUPLICATE, f"its values repeat {columns[remaining[first]].bare}")
    return _named(columns, verdicts)


def _gene_or_label(name: str) -> Verdict:
    kind = noted_kind(name)
    if kind in (channels.LABEL, channels.COUNTER, channels.TIME):
        return kind, f"it is named {name!r}"
    return MARKER, "it is one of too many columns for a cytometer"


def _own_verdict(column: Column, by_values: Verdict | None, detectors_marked: bool) -> Verdict:
    """Judge one channel without regard to the others' names.

    A name that we know says more precisely than the values what a channel is, so it is asked before them.
    """
    declared = spelling_key(column.type)
    if declared in _OTHER_TYPES:
        return _OTHER_TYPES[declared], f"$PnTYPE is {column.type}"
    if column.feature and column.feature.lower() != column.measure:
        kind = channels.PULSE if column.measure == dyes.PEAK_TIME else channels.IMAGE
        return kind, f"$PnFEATURE is {column.feature}"
    # "CD4" on the detector "DAPI-A" is CD4.
    for name in [column.name] + [column.bare] * (not names_an_antigen(column.name)):
        if found := measured_kind(name):
            return found, f"it is named {name!r}"
    if declared in _STAINED_TYPES:
        return MARKER, f"$PnTYPE is {column.type}"
    if column.in_matrix:
        return MARKER, "it is in the spillover matrix"
    return _by_name_or_values(column, by_values, detectors_marked)


def _by_name_or_values(column: Column, by_values: Verdict | None, detectors_marked: bool) -> Verdict:
    """Judge a channel for which no keyword vouches."""
    is_detector = dyes.names_a_detector(column.bare)
    # Whatever was typed in for a detector is a stain, even "Gate" or "Class II".
    for name in [column.bare] * (not (is_detector and column.measure)) + [column.name] * (not is_detector):
        if found := noted_kind(name):
            return found, f"it is named {name!r}"
    # These come before the values, since a marker may be all but absent from a small sample.
    if is_detector and column.is_stained:
        return MARKER, "it has a stain"
    if is_one_antigen(column.name):
        return MARKER, "it names an antigen"
    if by_values:
        return by_values
    if is_detector or column.measure or column.has_voltage or column.bare != column.detector:
        return MARKER, "it is a detector"
    if detectors_marked and not names_an_antigen(column.name):
        return channels.INSTRUMENT, "it has no voltage, and is not in the spillover matrix"
    return MARKER, "its values look measured"


def _second_measures(
    markers: dict[int, Column], columns: Sequence[Column], verdicts: list[Verdict]
) -> dict[int, Verdict]:
    """Keep the best measure of each detector, and the compensated copy of each channel."""
    compensated = {column.bare for column in columns if column.bare != column.detector}
    found = {
        position: (channels.UNCOMPENSATED, "the file has it compensated too")
        for position, column in enumerate(columns)
        if column.detector in compensated
    }
    groups = defaultdict(list)
    for position, column in enumerate(columns):
        if verdicts[position][0] not in channels.SIGNALS or position in found:
            continue
        if column.measure == dyes.WIDTH:
            found[position] = (channels.PULSE, "it is a pulse's width")
        else:
            # Dyes that were unmixed may share their brightest detector.
            device = column.device if spelling_key(column.type) != _UNMIXED else ""
            groups[device or column.pulse[0].casefold()].append(position)
    # A cytometer that measures heights may add one detector's area, to find doublets with.
    with_area = sum(any(columns[i].measure == dyes.AREA for i in group) for group in groups.values())
    with_height = sum(any(columns[i].measure == dyes.HEIGHT for i in group) for group in groups.values())
    lesser = dyes.AREA if 2 * with_area < with_height else dyes.HEIGHT
    for group in groups.values():
        best = min((columns[position] for position in group), key=lambda column: _drawbacks(column, lesser))
        for position in group:
            if columns[position].bare != best.bare:
                found[position] = (channels.PULSE, f"{best.bare} measures the same pulse")
    return found


def _unnamed_measures(
    sample: Floats, markers: dict[int, Column], columns: Sequence[Column], verdicts: list[Verdict]
) -> dict[int, Verdict]:
    """Keep one of the measures that only their values give away. Channels with other stains are no copies."""
    vouched = {i for i, column in markers.items() if column.is_stained or column.in_matrix or column.measure}
    lesser = lesser_measures({i: column.bare for i, column in markers.items()}, sample, vouched)
    return {
        i: (channels.DUPLICATE, f"by its values, {columns[best].bare} measures the same pulse")
        for i, best in lesser.items()
        if not columns[i].in_matrix and (not columns[i].is_stained or _same_stain(columns[i], columns[best]))
    }


def _same_stain(one: Column, other: Column) -> bool:
    return split_suffix(one.title)[0] == split_suffix(other.title)[0]


def _drawbacks(column: Column, lesser_measure: str) -> tuple[bool, ...]:
    """Rank a detector's measures. Analogue cytometers stain, compensate and log-amplify only the height."""
    return (
        column.measure == dyes.PEAK_TIME,
        column.bare == column.detector,
        not column.is_stained,
        not column.in_matrix,
        column.coarse,
        column.pulse[2],
        column.measure == lesser_measure,
    )


def _raw_detectors(
    markers: dict[int, Column], columns: Sequence[Column], verdicts: list[Verdict]
) -> dict[int, Verdict]:
    """Set a spectral cytometer's detectors aside, if the file also has the dyes unmixed from them."""
    types = {position: spelling_key(column.type) for position, column in markers.items()}
    if _UNMIXED in types.values():
        return {i: (channels.RAW, f"$PnTYPE is {markers[i].type}") for i in markers if types[i] == _RAW}
    array = dyes.detector_arrays(column.bare for column in markers.values() if not column.is_stained)
    if not any(dyes.without_dyes(c.bare) != c.bare for c in markers.values() if c.bare not in array):
        return {}
    return {i: (channels.RAW, "the file has unmixed dyes too") for i, c in markers.items() if c.bare in array}


def _unstained(
    markers: dict[int, Column], columns: Sequence[Column], verdicts: list[Verdict]
) -> dict[int, Verdict]:
    """Set unused detectors aside, but only on proof that the panel was typed in: no unknown name is one."""
    names = {position: column.name for position, column in markers.items()}
    has_antigens = any(
        names_an_antigen(name) or (dyes.has_isotope(name) and not dyes.names_a_detector(name))
        for name in names.values()
    )
    has_stains = any(column.is_stained for column in markers.values())
    found = {}
    for position, column in markers.items():
        name = names[position]
        blank = not column.title and (dyes.names_a_detector(name) or column.measure)
        unused = (has_antigens and dyes.names_a_detector(name)) or (has_stains and blank)
        if unused and not dyes.is_reporter(name) and not names_an_antigen(name):
            found[position] = (channels.UNSTAINED, "it has no stain, and others have")
    return found


def _with_shared_stains(columns: Sequence[Column]) -> list[Column]:
    """Give a compensated copy the stain of its original, if it has none."""
    stains = {column.detector: column.stain for column in columns if column.title}
    return [
        c if c.title or c.bare == c.detector else replace(c, stain=stains.get(c.bare, "")) for c in columns
    ]


def _named(columns: Sequence[Column], verdicts: list[Verdict]) -> list[Channel]:
    kinds = [kind for kind, _ in verdicts]
    detectors = [
        f"{column.bare} uncompensated" if kind == channels.UNCOMPENSATED else column.bare
        for column, kind in zip(columns, kinds, strict=True)
    ]
    detectors = told_apart(detectors, [str(position + 1) for position in range(len(columns))])
    by_detector = (channels.TIME, channels.PULSE, channels.UNCOMPENSATED)
    names = [
        column.title if column.title and kind not in by_detector else detector
        for column, kind, detector in zip(columns, kinds, detectors, strict=True)
    ]
    return [
        Channel(detector, name, kind, column.bare != column.detector, evidence)
        for column, detector, name, (kind, evidence) in zip(
            columns, detectors, told_apart(names, detectors), verdicts, strict=True
        )
    ]


def told_apart(names: Sequence[str], details: Sequence[str]) -> list[str]:
    """Add its detail to each name that occurs more than once."""
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({detail})"
        for name, detail in zip(names, details, strict=True)
    ]
