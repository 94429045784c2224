"""Write an FCS file again, with more channels."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from timeflow.atomic import replacing
from timeflow.io._fcs import HEADER_BYTES, DataSet, open_data_set
from timeflow.io.sources import blaming

_LARGEST_HEADER_OFFSET = 99_999_999
_OFFSET_DIGITS = 20
_NO_CHECKSUM = b"0" * 8
# Tried in turn, since many readers stumble over a delimiter that also occurs in the text.
_DELIMITERS = "|/\\\f\x1e"


def extend_fcs(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    channels: Mapping[str, ArrayLike],
    *,
    missing: float | None = None,
    data_set: int = 0,
    overwrite: bool = False,
) -> None:
    """Copy an FCS file and add channels to it, so that results can be gated in other software.

    The copy is FCS 3.1. It has the source's keywords, and its stored values bit for bit. If those are
    integers, a new channel is too: it spans up to 16 bits, and its gain brings it back to its own units.

    Parameters
    ----------
    source
        An FCS or LMD file.
    target
        The file to write. It appears whole or not at all.
    channels
        The name and values of each new channel, none below zero. A column of ``obs`` is matched to the events
        by the cells' names from :func:`timeflow.read`, so it may be sorted, filtered or span several files.
        Other values must be in the file's order. A channel of the source with the same name is replaced.
    missing
        The value for events that have none, as after filtering. By default they are an error.
    data_set
        Which of the source's data sets to copy.
    overwrite
        Whether to replace a `target` that exists.

    Examples
    --------
    >>> pseudotime = {"pseudotime": adata.obs["timeflow_pseudotime"]}  # doctest: +SKIP
    >>> tf.io.extend_fcs("marrow.fcs", "marrow_ordered.fcs", pseudotime)  # doctest: +SKIP
    """
    with blaming(Path(source)):
        data = open_data_set(Path(source), data_set)
    keywords = _standard_keywords(data)
    names = data.channel_keywords("N")
    columns = np.split(data.event_bytes(), np.cumsum(data.widths)[:-1], axis=1)
    for name, values in channels.items():
        if name not in names:
            names.append(name)
            columns.append(np.empty(0))
        position = names.index(name)
        columns[position], described = _encode(data, name, _by_event(data, name, values, missing))
        keywords |= {f"$P{position + 1}{letter}": value for letter, value in described.items()}
    keywords["$PAR"] = str(len(names))
    events = np.concatenate(columns, axis=1)
    del columns  # They map the source, which may be the target, and Windows replaces no file that is mapped.
    with replacing(Path(target), overwrite) as draft, draft.open("wb") as file:
        file.write(_header_and_text(keywords, events.size))
        events.tofile(file)
        file.write(_NO_CHECKSUM)


def added_channels(path: Path) -> list[str]:
    """List the channels of a file that :func:`extend_fcs` wrote, and none for any other file."""
    data = open_data_set(path)
    # Other software keeps the channels and keywords when it exports a gate, but writes its own offsets.
    offset = data.keywords.get("$BEGINDATA", "")
    ours = data.keywords.get("$ORIGINALITY") == "Appended" and len(offset) == _OFFSET_DIGITS
    return data.channel_keywords("N") if ours else []


def _standard_keywords(data: DataSet) -> dict[str, str]:
    keywords = {key: value for key, value in data.keywords.items() if key.isprintable() and key and value}
    for position, exponent in enumerate(data.channel_keywords("E")):
        keywords[f"$P{position + 1}E"] = exponent if data.integers and exponent else "0,0"
    absent = ("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT", "$NEXTDATA")
    return keywords | dict.fromkeys(absent, "0") | {
        "$BYTEORD": "1,2,3,4" if data.byte_order == "<" else "4,3,2,1",
        "$MODE": "L",
        "$TOT": str(data.n_events),
        "$ORIGINALITY": "Appended",
    }  # fmt: skip


def _by_event(data: DataSet, name: str, values: ArrayLike, missing: float | None) -> np.ndarray:
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except ValueError:
        raise ValueError(f"Channel {name!r} holds text. For labels, pass column.cat.codes + 1.") from None
    if isinstance(values, pd.Series) and (rows := _rows_named(values.index, data)) is not None:
        ours = rows.notna().to_numpy()
        if rows[ours].duplicated().any() or rows.max() >= data.n_events:
            raise ValueError(f"The cells of channel {name!r} are not the events of {data.path.name}.")
        numbers, given = np.full(data.n_events, np.nan), numbers
        numbers[rows[ours].astype(np.intp)] = given[ours]
    if missing is not None:
        numbers = np.where(np.isnan(numbers), missing, numbers)
    if numbers.shape != (data.n_events,) or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise ValueError(
            f"Channel {name!r} needs {data.n_events:,} finite values of 0 or more, one for each event of "
            f"{data.path.name}. Pass a column of obs, and missing= for the events that have no value."
        )
    return numbers


def _rows_named(cells: pd.Index, data: DataSet) -> pd.Series | None:
    """Read the rows from names such as ``marrow:17``. Those of other files are NaN."""
    parts = cells.astype(str).str.extract(r"^(.*?):(\d+)")
    files, name = parts[0].dropna().unique(), data.path.stem
    # The file may have been renamed, or have got its folder's name too.
    if len(files) == 1 and (len(cells) == data.n_events or files[0].endswith(f"_{name}")):
        name = files[0]
    return parts[1].astype(float).where(parts[0] == name) if name in files else None


def _encode(data: DataSet, name: str, values: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """Store a channel as the file stores its own: as events × bytes, with its ``$Pn`` keywords."""
    width = max(data.widths)
    top = max(1, int(np.ceil(values.max(initial=0))))
    described = {"N": name, "S": name, "B": str(8 * width), "E": "0,0", "R": str(top), "G": "1"}
    if not data.integers:
        return values.astype(f"{data.byte_order}f{width}")[:, None].view(np.uint8), described
    levels = 2 ** min(16, 8 * width)
    gain = (levels - 1) // top or (levels - 1) / top
    stored = np.round(values * gain).astype("<u8")[:, None].view(np.uint8)[:, :width]
    described |= {"R": str(levels), "G": str(gain)}
    return stored if data.byte_order == "<" else stored[:, ::-1], described


def _header_and_text(keywords: dict[str, str], data_bytes: int) -> bytes:
    used = set("".join([*keywords, *keywords.values()]))
    delimiter = next((mark for mark in _DELIMITERS if mark not in used), _DELIMITERS[-1])

    def text(start: int, end: int) -> bytes:
        # Offsets of a fixed width make the text's length independent of them.
        pairs = keywords | {
            "$BEGINDATA": f"{start:0{_OFFSET_DIGITS}}",
            "$ENDDATA": f"{end:0{_OFFSET_DIGITS}}",
        }
        words = [word.replace(delimiter, delimiter * 2) for pair in pairs.items() for word in pair]
        return delimiter.join(["", *words, ""]).encode()

    start = HEADER_BYTES + len(text(0, 0))
    end = start + data_bytes - 1
    span = (start, end) if end <= _LARGEST_HEADER_OFFSET else (0, 0)
    offsets = "".join(f"{offset:>8}" for offset in (HEADER_BYTES, start - 1, *span, 0, 0))
    return f"FCS3.1    {offsets}".encode() + text(start, end)
