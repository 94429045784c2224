"""The keywords of an FCS file: its HEADER and TEXT segments."""

import math
import re
from dataclasses import dataclass
from typing import BinaryIO

from timeflow.io._text import decode

HEADER_BYTES = 58
SIGNATURE = re.compile(rb"FCS[23]\.\d")
_NUMBER = re.compile(r"\s*\+?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")

Span = tuple[int, int]  # a segment's first and last byte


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
