"""An FCS file of version 2.0 to 3.2: its keywords, and its events as they are stored."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from timeflow.cytometry.files.tables import decode
from timeflow.panel.channels import TIME
from timeflow.panel.roles import noted_kind
from timeflow.progress import logger

HEADER_BYTES = 58
SIGNATURE = re.compile(rb"FCS[23]\.\d")
_NUMBER = re.compile(r"\s*\+?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
Span = tuple[int, int]  # a segment's first and last byte
MAX_CHANNELS = 10_000
_MAX_DATA_SETS = 10_000
_FLOAT_BITS = {"F": 32, "D": 64}
# Writers that pad the DATA segment fill up a block of at most this many bytes.
_MOST_PADDING = 4096
_EVENTS_JUDGED = 1_000  # at each end of the segment
# Compensation takes floats beyond their range, but not this many times. Misread bytes give any exponent.
_FURTHEST, _NEAREST_ZERO = 100, 1e-15


@dataclass(frozen=True)
class Text:
    """A data set's keywords in upper case, and where its HEADER says that they and the events are."""

    version: str
    keywords: dict[str, str]
    span: Span
    data_span: Span


def read_text(file: BinaryIO, base: int, size: int) -> Text:
    """Read the data set that begins at byte `base` of a file of `size` bytes."""

    def segment(start: int, end: int) -> str:
        if base + end >= size:
            raise ValueError(
                f"It is truncated: its keywords end at byte {base + end + 1:,}, but it has {size:,} bytes. "
                "Copy or export it again."
            )
        file.seek(base + start)
        return decode(file.read(end - start + 1))

    file.seek(min(base, size))
    header = file.read(HEADER_BYTES)
    fields = [header[at : at + 8].strip() or b"0" for at in (10, 18, 26, 34)]
    if not SIGNATURE.match(header):
        raise ValueError("It does not begin like an FCS file of version 2.0 to 3.2. Copy or export it again.")
    if len(header) < HEADER_BYTES or not all(map(bytes.isdigit, fields)) or int(fields[0]) >= int(fields[1]):
        raise ValueError("Its header is truncated or damaged. Copy or export it again.")
    text_start, text_end, data_start, data_end = map(int, fields)
    text = segment(text_start, text_end)
    keywords = _parse(text)

    start, end = (count(keywords, keyword, "0") for keyword in ("$BEGINSTEXT", "$ENDSTEXT"))
    # Some instruments keep other things, such as a zip archive, in the supplemental segment.
    if 0 < start < end and base + end < size and segment(start, start) == text[:1]:
        keywords = _parse(segment(start, end)) | keywords
    return Text(header[3:6].decode(), keywords, (text_start, text_end), (data_start, data_end))


def number(text: str, keyword: str) -> float:
    """Read a keyword's value as a finite number that is not negative, with a decimal point or comma."""
    if not is_number(text):
        raise ValueError(f"Its keyword {keyword} is {text[:40]!r}, where a number belongs. Export it again.")
    return float(text.replace(",", "."))


def is_number(text: str) -> bool:
    """Tell whether :func:`number` can read this."""
    return bool(_NUMBER.fullmatch(text)) and math.isfinite(float(text.replace(",", ".")))


def count(keywords: dict[str, str], keyword: str, default: str | None = None) -> int:
    """Read a keyword that counts something, and that every file needs unless it has a default."""
    text = keywords.get(keyword, "").strip() or default
    if text is None:
        raise ValueError(f"It lacks the keyword {keyword}, which every FCS file needs. Export it again.")
    return int(number(text, keyword))


def with_first_data_set(keywords: dict[str, str], first: dict[str, str]) -> dict[str, str]:
    """Complete the second data set of an LMD file, which holds the first one's events before compensation.

    Only the first names the cytometer and the stains, and has ``$DFCiTOj``: the percentage of FLi in FLj.
    """
    if "@CYTOMETERID" not in keywords or keywords.get("$TOT", "").strip() != first.get("$TOT", "").strip():
        return keywords
    own, theirs = (_fluorescence_channels(text) for text in (keywords, first))
    stains = {
        detector: stain
        for n, detector in theirs.items()
        if (stain := first.get(f"$P{n}S", "").strip()) and stain != first[f"$P{n}N"].strip()
    }
    added = {f"$P{n}S": stains[detector] for n, detector in own.items() if detector in stains}
    added |= {"$CYT": first.get("$CYT", "")}
    if any(key.startswith("$DFC") for key in first) and len(set(own.values())) == len(own):
        shares = [
            1 if i == j else number(first.get(f"$DFC{i}TO{j}", "0"), "$DFCiTOj") / 100
            for i in own.values()
            for j in own.values()
        ]
        added["$SPILLOVER"] = ",".join(map(str, [len(own), *(keywords[f"$P{n}N"] for n in own), *shares]))
    return added | keywords


def _fluorescence_channels(keywords: dict[str, str]) -> dict[int, int]:
    """Map the number of each channel that is named like ``FL3 Log`` to the number of its detector."""
    return {
        int(channel[1]): int(detector[1])
        for key, name in keywords.items()
        if (channel := re.fullmatch(r"\$P([1-9]\d{0,3})N", key))
        and (detector := re.match(r"FL(\d\d?)", name))
    }


def _parse(text: str) -> dict[str, str]:
    """Split a TEXT segment. A doubled delimiter is a literal one, but after a keyword it ends a blank."""
    delimiter = text[:1] or "/"
    mark = re.escape(delimiter)
    pairs = re.findall(rf"([^{mark}]++)(?:{mark}((?:[^{mark}]++|{mark}{mark})*+))?", text[1:])
    return {key.strip().upper(): value.replace(delimiter * 2, delimiter) for key, value in pairs}


@dataclass(frozen=True)
class DataSet:
    """One data set of a file, checked to lie wholly inside it. Keywords are in upper case."""

    path: Path
    version: str
    keywords: dict[str, str]
    n_events: int
    data_start: int
    bits: list[int]  # that a value takes up, for each channel
    integers: list[bool]  # for each channel; the others are floats
    byte_order: str  # "<" or ">"

    def channel_keywords(self, letter: str) -> list[str]:
        """List ``$PnN``, ``$PnS`` or the like for all channels, blank where it is missing."""
        # Some writers leave out the dollar.
        return [
            self.keywords.get(f"$P{n}{letter}", self.keywords.get(f"P{n}{letter}", "")).strip()
            for n in range(1, len(self.bits) + 1)
        ]

    def ranges(self) -> list[float]:
        """List ``$PnR``, 0 where it is missing or is R's ``NA``."""
        return [number(text, "$PnR") if is_number(text) else 0 for text in self.channel_keywords("R")]

    @np.errstate(invalid="ignore")  # Broken floats stay NaN.
    def stored_values(self, rows: slice | np.ndarray = slice(None), *, masked: bool = True) -> np.ndarray:
        """Decode events × channels, before amplification is undone. The result may map the file."""
        data = self._event_bytes()[rows]
        widths = [math.ceil(bits / 8) for bits in self.bits]
        if not any(self.integers) and len(set(widths)) == 1:
            return data.view(f"{self.byte_order}f{widths[0]}")
        unsigned = np.dtype(np.uint32 if max(widths) <= 4 else np.uint64)
        # Bits above a channel's range are the instrument's own, and the standard says to mask them.
        used = [(math.ceil(top) - 1).bit_length() if top > 1 and masked else 64 for top in self.ranges()]
        masks = np.array([2 ** min(n, bits) - 1 for n, bits in zip(used, self.bits, strict=True)], unsigned)
        if all(self.integers) and len(set(widths)) == 1 and widths[0] in (1, 2, 4, 8):
            return data.view(f"{self.byte_order}u{widths[0]}") & masks
        values = np.empty((len(data), len(widths)), unsigned if all(self.integers) else np.float64)
        for channel, (end, width) in enumerate(zip(np.cumsum(widths), widths, strict=True)):
            stored = data[:, end - width : end]
            if self.integers[channel]:
                padded = np.zeros((len(data), unsigned.itemsize), np.uint8)
                padded[:, :width] = stored if self.byte_order == "<" else stored[:, ::-1]
                values[:, channel] = padded.view(unsigned.newbyteorder("<"))[:, 0] & masks[channel]
            else:
                values[:, channel] = stored.view(f"{self.byte_order}f{width}")[:, 0]
        return values

    @property
    def data_end(self) -> int:
        """The byte after the last event."""
        return self.data_start + math.ceil(self.n_events * sum(self.bits) / 8)

    @np.errstate(invalid="ignore")
    def misfits(self) -> int:
        """Count the values at both ends that cannot lie in their ranges, and the clock's steps back."""
        last = max(_EVENTS_JUDGED, self.n_events - _EVENTS_JUDGED)
        rows = np.r_[: min(_EVENTS_JUDGED, self.n_events), last : max(last, self.n_events)]
        values = self.stored_values(rows, masked=False).astype(np.float64)
        is_clock = np.array([noted_kind(name) == TIME for name in self.channel_keywords("N")])
        tops = np.array(self.ranges()) * np.where(self.integers, 1, _FURTHEST)
        fits = (values == 0) | ((np.abs(values) > _NEAREST_ZERO) & ((np.abs(values) <= tops) | (tops == 0)))
        return int(np.sum(~fits) + np.sum(np.diff(values[:, is_clock], axis=0) < 0))

    def _event_bytes(self) -> np.ndarray:
        """Map the DATA segment as events × bytes. Values that are packed get whole bytes first."""
        shape = (self.n_events, sum(math.ceil(bits / 8) for bits in self.bits))
        if self.n_events == 0:
            return np.empty(shape, np.uint8)
        n_bits = self.n_events * sum(self.bits)
        data = np.asarray(np.memmap(self.path, np.uint8, "r", self.data_start, math.ceil(n_bits / 8)))
        if data.size == math.prod(shape) and not any(bits % 8 for bits in self.bits):
            return data.reshape(shape)
        little = self.byte_order == "<"
        stream = np.unpackbits(data, count=n_bits, bitorder="little" if little else "big")
        values = np.split(stream.reshape(self.n_events, -1), np.cumsum(self.bits)[:-1], axis=1)
        packed = [np.packbits(bits if little else bits[:, ::-1], 1, bitorder="little") for bits in values]
        return np.hstack([value if little else value[:, ::-1] for value in packed])


def open_data_set(path: Path, index: int = 0) -> DataSet:
    """Read and check the keywords of a data set, without touching its events."""
    if not 0 <= index < _MAX_DATA_SETS:
        raise ValueError(f"data_set must be from 0 to {_MAX_DATA_SETS - 1}, not {index}.")
    size = path.stat().st_size
    with path.open("rb") as file:
        base = 0
        text = first = read_text(file, base, size)
        for found in range(1, index + 1):
            step = count(text.keywords, "$NEXTDATA", "0")
            if step == 0:
                raise ValueError(f"It has {found} data set(s), so data_set must be below {found}.")
            base += step
            text = read_text(file, base, size)
        if text.keywords.get("$MODE", "L").strip().upper() != "L":
            raise ValueError("It holds histograms, not events. Export it in list mode.")
        bits, integers = _value_types(text.keywords)
        # The standard packs values of 10 bits end to end, and Coulter gives each two bytes.
        padded = [8 * math.ceil(n / 8) for n in bits]
        try:
            starts, n_events = _locate_events(file, text, sum(padded), base, size)
            bits = padded
        except ValueError:
            if bits == padded:
                raise
            starts, n_events = _locate_events(file, text, sum(bits), base, size)
    keywords = with_first_data_set(text.keywords, first.keywords) if index == 1 else text.keywords
    data = DataSet(path, text.version, keywords, n_events, base, bits, integers, _byte_order(keywords))
    return _best_reading([replace(data, data_start=base + start) for start in starts], size)


def _best_reading(readings: list[DataSet], size: int) -> DataSet:
    """Of two starts, take that whose values fit better. One that is cut off yields only to a flawless one."""
    best = readings[0]
    if len(readings) > 1:
        misfits = [own.misfits() if own.data_end <= size else 0.5 for own in readings]
        places = f"two places for its events, bytes {[own.data_start for own in readings]}"
        if misfits[0] == misfits[1]:
            raise ValueError(f"It gives {places}, and their values fit equally well. Export it again.")
        best = readings[int(np.argmin(misfits))]
        logger.warning(
            "%s gives %s. Its values fit best from %d on.", best.path.name, places, best.data_start
        )
    if best.data_end > size:
        raise ValueError(
            f"It is truncated: it claims {best.n_events:,} events, but holds "
            f"{8 * max(0, size - best.data_start) // sum(best.bits):,}. Copy or export it again."
        )
    return best


def _value_types(keywords: dict[str, str]) -> tuple[list[int], list[bool]]:
    n_channels = count(keywords, "$PAR")
    if not 0 < n_channels <= MAX_CHANNELS:
        raise ValueError(f"It claims {n_channels:,} channels, and the limit is from 1 to {MAX_CHANNELS:,}.")
    usual = keywords.get("$DATATYPE", "")
    kinds = [keywords.get(f"$P{n + 1}DATATYPE", usual).strip().upper() for n in range(n_channels)]
    bits = [0 if kind == "A" else count(keywords, f"$P{n + 1}B") for n, kind in enumerate(kinds)]
    for kind, n_bits in zip(kinds, bits, strict=True):
        if not (0 < n_bits <= 64 if kind == "I" else n_bits == _FLOAT_BITS.get(kind)):
            raise ValueError(
                f"It has values of the type {kind!r} and {n_bits} bits. Only integers of up to 64 bits, "
                "floats and doubles can be read: export it as FCS 3.0 or later."
            )
    return bits, [kind == "I" for kind in kinds]


def _byte_order(keywords: dict[str, str]) -> str:
    order = re.sub(r"\D", "", keywords.get("$BYTEORD", ""))
    if order in ("1", "12", "123", "1234", "12345678"):
        return "<"
    if order in ("21", "321", "4321", "87654321"):
        return ">"
    raise ValueError(f"Its byte order {keywords.get('$BYTEORD')!r} cannot be read. Export it as FCS 3.1.")


def _locate_events(
    file: BinaryIO, text: Text, event_bits: int, base: int, size: int
) -> tuple[list[int], int]:
    """Find the one or two bytes at which the events can start, and their number."""
    spans = _data_spans(text, size - base)
    # Writers often miss the last byte by one, so a segment need only hold the right count.
    rooms = {(start, end): 8 * (end - start + 1) // event_bits for start, end in spans}
    room = max(rooms.values(), default=0)
    # FCS 2.0 may leave the count out.
    n_events = count(text.keywords, "$TOT", str(room))
    if n_events > room:
        raise ValueError(
            f"It claims {n_events:,} events, but its data segment holds {room:,}. Copy or export it again."
        )
    if room == 0:
        return [0], 0
    n_bytes = math.ceil(n_events * event_bits / 8)
    starts = {start for (start, _), held in rooms.items() if held == n_events} or {
        start
        for (start, end), held in rooms.items()
        if held > n_events and _is_padding(file, base + start + n_bytes, base + end)
    }
    if not starts:
        raise ValueError(f"It claims {n_events:,} events, but has room for {room:,}. Export it again.")
    return sorted(starts), n_events


def _data_spans(text: Text, size: int) -> set[tuple[int, int]]:
    """List where the HEADER and the keywords put the events, leaving out what cannot be."""
    stated = (count(text.keywords, "$BEGINDATA", "0"), count(text.keywords, "$ENDDATA", "0"))
    spans = {span for span in (text.data_span, stated) if HEADER_BYTES <= span[0] <= span[1]}
    first, last = text.span
    outside = {(start, end) for start, end in spans if not first <= start <= last}
    # The keywords' end, too, may be one byte late.
    spans = outside or {span for span in spans if span[0] == last}
    if count(text.keywords, "$TOT", "0") and all(start == end for start, end in spans):
        # The writer never came back to fill in the end.
        return {(start, size - 1) for start, _ in spans}
    return spans


def _is_padding(file: BinaryIO, start: int, end: int) -> bool:
    """Tell whether these bytes are blank, or the checksum of a file that has none."""
    if end - start >= _MOST_PADDING:
        return False
    file.seek(start)
    return not file.read(end - start + 1).strip(b"\0 0")
