"""The bytes of an FCS 2.0, 3.0 or 3.1 file: its keywords, and its events as they are stored."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

HEADER_BYTES = 58
MAX_CHANNELS = 10_000
_MAX_DATA_SETS = 10_000
_FLOAT_BYTES = {"F": 4, "D": 8}


@dataclass(frozen=True)
class DataSet:
    """One data set of a file, checked to lie wholly inside it. Keywords are in upper case."""

    path: Path
    version: str
    keywords: dict[str, str]
    n_events: int
    data_start: int
    widths: list[int]  # bytes per value, for each channel
    integers: bool
    byte_order: str  # "<" or ">"

    def channel_keywords(self, letter: str) -> list[str]:
        """List ``$PnN``, ``$PnS`` or the like for all channels, blank where it is missing."""
        return [self.keywords.get(f"$P{n + 1}{letter}", "").strip() for n in range(len(self.widths))]

    def event_bytes(self) -> np.ndarray:
        """Map the DATA segment as events × bytes."""
        shape = (self.n_events, sum(self.widths))
        if self.n_events == 0:
            return np.empty(shape, np.uint8)
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.data_start, shape))

    def stored_values(self) -> np.ndarray:
        """Decode events × channels, before amplification is undone."""
        data = self.event_bytes()
        if not self.integers:
            return data.view(f"{self.byte_order}f{self.widths[0]}")
        size = 4 if max(self.widths) <= 4 else 8
        padded = np.zeros((self.n_events, len(self.widths), size), np.uint8)
        for channel, (end, width) in enumerate(zip(np.cumsum(self.widths), self.widths, strict=True)):
            value = data[:, end - width : end]
            padded[:, channel, :width] = value if self.byte_order == "<" else value[:, ::-1]
        values = padded.view(f"<u{size}")[:, :, 0]
        # Bits above a channel's range are the instrument's own, and the standard says to mask them.
        bits = [(math.ceil(top) - 1).bit_length() if top > 1 else 64 for top in self.ranges()]
        values &= np.array([2 ** min(n, 8 * size) - 1 for n in bits], values.dtype)
        return values

    def ranges(self) -> list[float]:
        """List ``$PnR``, 0 where it is missing."""
        return [number(text or "0", "$PnR") for text in self.channel_keywords("R")]


def open_data_set(path: Path, index: int = 0) -> DataSet:
    """Read and check the keywords of a data set, without touching its events."""
    if not 0 <= index < _MAX_DATA_SETS:
        raise ValueError(f"data_set must be from 0 to {_MAX_DATA_SETS - 1}, not {index}.")
    size = path.stat().st_size
    with path.open("rb") as file:
        base = 0
        version, keywords, header_span = _read_keywords(file, base, size)
        for found in range(1, index + 1):
            step = _count(keywords, "$NEXTDATA", "0")
            if step == 0:
                raise ValueError(f"It has {found} data set(s), so data_set must be below {found}.")
            base += step
            version, keywords, header_span = _read_keywords(file, base, size)

    if keywords.get("$MODE", "L").strip().upper() != "L":
        raise ValueError("It holds histograms, not events. Export it in list mode.")
    widths, integers = _value_widths(keywords)
    start, n_events = _locate_events(keywords, header_span, sum(widths), size - base)
    return DataSet(path, version, keywords, n_events, base + start, widths, integers, _byte_order(keywords))


def number(text: str, keyword: str) -> float:
    """Read a keyword's value as a finite number that is not negative."""
    if not re.fullmatch(r"\s*\+?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*", text) or math.isinf(float(text)):
        raise ValueError(f"Its keyword {keyword} is {text[:40]!r}, where a number belongs. Export it again.")
    return float(text)


def _count(keywords: dict[str, str], keyword: str, default: str | None = None) -> int:
    text = keywords.get(keyword, "").strip() or default
    if text is None:
        raise ValueError(f"It lacks the keyword {keyword}, which every FCS file needs. Export it again.")
    return int(number(text, keyword))


def _read_keywords(file: BinaryIO, base: int, size: int) -> tuple[str, dict[str, str], tuple[int, int]]:
    """Read the version, the keywords, and where the HEADER says that the events are."""

    def segment(start: int, end: int) -> str:
        if base + end >= size:
            raise ValueError(
                f"It is truncated: its keywords end at byte {base + end + 1:,}, but it has {size:,} bytes. "
                "Copy or export it again."
            )
        file.seek(base + start)
        return file.read(end - start + 1).decode("utf-8", errors="replace")

    file.seek(min(base, size))
    header = file.read(HEADER_BYTES)
    fields = [header[at : at + 8].strip() or b"0" for at in (10, 18, 26, 34)]
    if not re.match(rb"FCS[23]\.\d", header):
        raise ValueError("It does not begin like an FCS 2.0, 3.0 or 3.1 file. Copy or export it again.")
    if len(header) < HEADER_BYTES or not all(map(bytes.isdigit, fields)) or int(fields[0]) >= int(fields[1]):
        raise ValueError("Its header is truncated or damaged. Copy or export it again.")
    text_start, text_end, data_start, data_end = map(int, fields)
    text = segment(text_start, text_end)
    keywords = _parse_text(text)

    start, end = (_count(keywords, keyword, "0") for keyword in ("$BEGINSTEXT", "$ENDSTEXT"))
    # Some instruments keep other things, such as a zip archive, in the supplemental segment.
    if 0 < start < end and base + end < size and segment(start, start) == text[0]:
        keywords = _parse_text(segment(start, end)) | keywords
    return header[3:6].decode(), keywords, (data_start, data_end)


def _parse_text(text: str) -> dict[str, str]:
    """Split a TEXT segment. A doubled delimiter is a literal one, but after a keyword it ends a blank."""
    delimiter = text[0]
    mark = re.escape(delimiter)
    pairs = re.findall(rf"([^{mark}]++)(?:{mark}((?:[^{mark}]++|{mark}{mark})*+))?", text[1:])
    return {key.strip().upper(): value.replace(delimiter * 2, delimiter) for key, value in pairs}


def _value_widths(keywords: dict[str, str]) -> tuple[list[int], bool]:
    n_channels = _count(keywords, "$PAR")
    if not 0 < n_channels <= MAX_CHANNELS:
        raise ValueError(f"It claims {n_channels:,} channels, and the limit is from 1 to {MAX_CHANNELS:,}.")
    kind = keywords.get("$DATATYPE", "").strip().upper()
    kinds = {kind} | {keywords.get(f"$P{n + 1}DATATYPE", kind).strip().upper() for n in range(n_channels)}
    bits = [_count(keywords, f"$P{n + 1}B") for n in range(n_channels)] if kind != "A" else []
    if kinds == {"I"} and all(n in range(8, 65, 8) for n in bits):
        return [n // 8 for n in bits], True
    if kinds in ({"F"}, {"D"}) and set(bits) == {8 * _FLOAT_BYTES[kind]}:
        return [_FLOAT_BYTES[kind]] * n_channels, False
    raise ValueError(
        f"Its values have the type {sorted(kinds)} and {sorted(set(bits))} bits. Only whole bytes of "
        "integers, floats or doubles can be read: export it as FCS 3.0 or 3.1."
    )


def _byte_order(keywords: dict[str, str]) -> str:
    order = re.sub(r"\D", "", keywords.get("$BYTEORD", ""))
    if order in ("1", "12", "123", "1234", "12345678"):
        return "<"
    if order in ("21", "321", "4321", "87654321"):
        return ">"
    raise ValueError(f"Its byte order {keywords.get('$BYTEORD')!r} cannot be read. Export it as FCS 3.1.")


def _locate_events(
    keywords: dict[str, str], header_span: tuple[int, int], event_bytes: int, size: int
) -> tuple[int, int]:
    """Find the first byte and the number of the events, given the bytes left in the file."""
    text_span = (_count(keywords, "$BEGINDATA", "0"), _count(keywords, "$ENDDATA", "0"))
    spans = {span for span in (header_span, text_span) if HEADER_BYTES <= span[0] <= span[1]}
    # FCS 2.0 may leave the count out.
    room = max(((end - start + 1) // event_bytes for start, end in spans), default=0)
    n_events = _count(keywords, "$TOT", str(room))
    if n_events > room:
        raise ValueError(
            f"It claims {n_events:,} events, but its data segment holds {room:,}. Copy or export it again."
        )
    # Writers often miss the last byte by one, so the segment need only hold the right count.
    starts = {start for start, end in spans if (end - start + 1) // event_bytes == n_events}
    if n_events == room == 0:
        return 0, 0
    if not starts:
        raise ValueError(f"It claims {n_events:,} events, but has room for {room:,}. Export it again.")
    if len(starts) > 1:
        raise ValueError(f"It gives two places for its events, bytes {sorted(starts)}. Export it again.")
    start = starts.pop()
    if start + n_events * event_bytes > size:
        raise ValueError(
            f"It is truncated: it claims {n_events:,} events, but holds "
            f"{max(0, size - start) // event_bytes:,}. Copy or export it again."
        )
    return start, n_events
