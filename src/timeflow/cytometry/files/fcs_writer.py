"""Write an FCS file again with more channels, such as a sample's results, for gating in other software."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from timeflow import keys
from timeflow.atomic import replacing
from timeflow.cytometry.files.fcs import HEADER_BYTES, DataSet, open_data_set
from timeflow.cytometry.files.fcs_events import LINEAR_KEYWORD, proof_of_linearity, read_amplifiers
from timeflow.cytometry.files.sources import blaming, composed, sample_name
from timeflow.data.design import read_labels
from timeflow.numerics.arrays import Ints
from timeflow.progress import logger

_CELL_NAME = re.compile(r"(.*):(\d+)")
_MARK = "TIMEFLOW_EXTENDED"
_LARGEST_WHOLE_FLOAT32 = 2**24
_LARGEST_HEADER_OFFSET = 99_999_999
_OFFSET_DIGITS = 20
_NO_CHECKSUM = b"0" * 8
# Tried in turn, since many readers stumble over a delimiter that also occurs in the text.
_DELIMITERS = "|/\\\f\x1e"
# FCS readers stumble over NaN, so cells without a time sit past the end of the scale.
NO_TIME_IN_FCS = 1.2


def extend_fcs(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    channels: Mapping[str, ArrayLike],
    *,
    missing: float | Mapping[str, float] | None = None,
    tops: Mapping[str, float] | None = None,
    data_set: int = 0,
    overwrite: bool = False,
) -> None:
    """Copy an FCS file and add channels to it, so that results can be gated in other software.

    The copy is FCS 3.1, with the source's keywords and values. It stores floats, so a new channel needs no
    gain and means the same in every file and every reader. Integers from a log amplifier become linear.

    Parameters
    ----------
    source
        An FCS or LMD file.
    target
        The file to write. It appears whole or not at all.
    channels
        The name and values of each new channel. A column of ``obs`` is matched to the events by the cells'
        names from :func:`timeflow.read`, so it may be sorted, filtered or span several files. Other values
        must be in the file's order. A channel of the source with the same name is replaced. ``time`` is
        the name of the clock, and becomes ``timeflow_time``.
    missing
        The value for events that have none, as after filtering, or one for each channel.
        By default they are an error.
    tops
        The top of some channels' ranges, for files that are to share a gate. By default it is the first
        whole number, from 1, that holds the values.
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
        stored, keywords = _as_floats(data)
    names = data.channel_keywords("N")
    if keys.PSEUDOTIME in channels:
        # The lineages and fates of an earlier run would stand beside times that they do not belong to.
        while len(names) > 1 and names[-1].startswith(f"{keys.TIMEFLOW}_"):
            keywords = {k: v for k, v in keywords.items() if not re.match(rf"\$?P{len(names)}[A-Z]", k)}
            names, stored = names[:-1], stored[:, :-1]
    added, cells, rows = {}, None, None
    for name, values in channels.items():
        if not isinstance(values, pd.Series):
            cells = rows = None
        elif cells is None or not values.index.equals(cells):  # Reading the names takes longer than the rest.
            cells, rows = values.index, _rows_named(values.index, data)
        filler = missing.get(name) if isinstance(missing, Mapping) else missing
        numbers, top = _by_event(data, name, values, rows, filler)
        added[_safe_name(name)] = numbers, math.ceil(max(top, (tops or {}).get(name, 0)))
    names += [name for name in added if name not in names]
    events = np.empty((data.n_events, len(names)), stored.dtype.newbyteorder("<"))
    events[:, : stored.shape[1]] = stored
    del stored  # It maps the source, which may be the target, and Windows replaces no file that is mapped.
    for name, (values, top) in added.items():
        events[:, names.index(name)] = values
        keywords |= _describe_channel(names.index(name) + 1, name, top)
    keywords |= {f"$P{n + 1}B": str(8 * events.itemsize) for n in range(len(names))}
    keywords |= {"$PAR": str(len(names)), "$DATATYPE": "F" if events.itemsize == 4 else "D"}
    with replacing(Path(target), overwrite) as draft, draft.open("wb") as file:
        file.write(_header_and_text(keywords, events.nbytes))
        events.tofile(file)
        file.write(_NO_CHECKSUM)


def _as_floats(data: DataSet) -> tuple[np.ndarray, dict[str, str]]:
    """Get the events as floats, or as doubles if floats cannot hold them, and the keywords to match."""
    stored, keywords = data.stored_values(), _standard_keywords(data)
    if not any(data.integers):
        return stored, keywords
    amplifiers = read_amplifiers(data)
    if proof := proof_of_linearity(data, amplifiers):
        keywords[LINEAR_KEYWORD] = proof
    linear = [n for n, amplifier in enumerate(amplifiers) if data.integers[n] and not amplifier.decades]
    doubles = any(bits == 64 and not whole for bits, whole in zip(data.bits, data.integers, strict=True))
    wide = doubles or stored[:, linear].max(initial=0) > _LARGEST_WHOLE_FLOAT32
    events = stored.astype(np.float64 if wide else np.float32)
    for n, amplifier in enumerate(amplifiers):
        if amplifier.decades:
            events[:, n] = amplifier.undo(stored[:, n].astype(np.float64))
            display = f"Logarithmic,{amplifier.decades:g},{amplifier.offset:g}"
            described = {"R": str(math.ceil(amplifier.top)), "G": "1", "D": display}
            keywords |= {f"$P{n + 1}{letter}": value for letter, value in described.items()}
    return events, keywords


def _standard_keywords(data: DataSet) -> dict[str, str]:
    keywords = {
        key: value
        for key, value in data.keywords.items()
        if key and value and key.isprintable() and not re.fullmatch(r"\$P\d+DATATYPE", key)
    }
    keywords |= {f"$P{n + 1}E": "0,0" for n in range(len(data.bits))}
    # "Appended" vouches for the source's values, so only a file that vouched for them itself may say it.
    if keywords.get("$ORIGINALITY", "").strip().lower() in ("original", "nondatamodified"):
        keywords["$ORIGINALITY"] = "Appended"
    absent = ("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT", "$NEXTDATA")
    stated = {"$BYTEORD": "1,2,3,4", "$MODE": "L", "$TOT": str(data.n_events), _MARK: "1"}
    return keywords | dict.fromkeys(absent, "0") | stated


def _safe_name(name: str) -> str:
    """Avoid the clock's name, for which readers apply ``$TIMESTEP``, and commas, which FCS forbids."""
    safe = "timeflow_time" if name.strip().lower() == "time" else name.replace(",", ";")
    if safe != name:
        logger.warning("An FCS file cannot have a new channel named %r, so it is %r.", name, safe)
    return safe


def _describe_channel(number: int, name: str, top: int) -> dict[str, str]:
    """Give a new channel's keywords. Readers end its range at ``$PnR`` minus one."""
    described = {"N": name, "S": name, "E": "0,0", "G": "1", "R": str(top + 1), "D": f"Linear,0,{top}"}
    # Only FCS 3.2 has $PnTYPE, so it goes without its dollar, and tells that this channel is no marker.
    return {f"$P{number}{letter}": value for letter, value in described.items()} | {
        f"P{number}TYPE": "Classification"
    }


def _by_event(
    data: DataSet, name: str, values: ArrayLike, rows: Ints | None, missing: float | None
) -> tuple[np.ndarray, int]:
    """Put a channel's values in the file's order, and find a top for its range that other files can share."""
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except ValueError:
        raise ValueError(f"Channel {name!r} holds text. For labels, pass column.cat.codes + 1.") from None
    top = math.ceil(np.max(numbers, where=np.isfinite(numbers), initial=max(1, missing or 0)))
    if rows is not None:
        ours = rows >= 0
        if rows.max(initial=-1) >= data.n_events or np.bincount(rows[ours]).max(initial=0) > 1:
            raise ValueError(f"The cells of channel {name!r} are not the events of {data.path.name}.")
        numbers, given = np.full(data.n_events, np.nan), numbers
        numbers[rows[ours]] = given[ours]
    if missing is not None:
        numbers = np.where(np.isnan(numbers), missing, numbers)
    if numbers.shape != (data.n_events,) or not np.isfinite(numbers).all():
        raise ValueError(
            f"Channel {name!r} needs {data.n_events:,} finite values, one for each event of "
            f"{data.path.name}. Pass a column of obs, and missing= for the events that have no value."
        )
    return numbers, top


def _rows_named(cells: pd.Index, data: DataSet) -> Ints | None:
    """Read the rows from names such as ``marrow:17``. Those of other files are -1."""
    parts = [found and found.groups() for found in map(_CELL_NAME.match, cells.astype(str).tolist())]
    files, own = list(dict.fromkeys(part[0] for part in parts if part)), sample_name(data.path)
    if not files:
        return None if len(cells) else np.zeros(0, np.intp)
    # Files that share a name were told apart by their folders, or by their suffixes.
    *folders, whole = data.path.absolute().parts[1:]
    depths = range(len(folders) + 1)
    spellings = ["_".join([*folders[depth:], end]) for end in (own, whole) for depth in depths]
    name = next((spelling for spelling in map(composed, spellings) if spelling in files), None)
    if name is None:
        raise ValueError(
            f"These cells are from {files[:5]}, and not from {data.path.name}. If that is the same file "
            "under a new name, pass the values of all its events with .to_numpy()."
        )
    return np.array([min(int(p[1]), data.n_events) if p and p[0] == name else -1 for p in parts])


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


def lineage_channels(adata: AnnData) -> pd.DataFrame:
    """Give each cell its lineage's number from 1, or 0 for none, and its probability of each fate."""
    slots = keys.Keys()
    if slots.lineage not in adata.obs or slots.fate_probabilities not in adata.obsm:
        return adata.obs[[]]
    fates = adata.obsm[slots.fate_probabilities]
    lineages = read_labels(adata, slots.lineage).map(keys.storable, na_action="ignore")
    numbers = fates.columns.get_indexer(lineages) + 1
    # The channels' names are the key to the numbers.
    columns = {f"{slots.prefix}_fate_{n} {name}": fates[name].to_numpy() for n, name in enumerate(fates, 1)}
    return pd.DataFrame({slots.lineage: numbers} | columns, index=adata.obs_names)


def write_results(
    source: Path, target: Path, times: pd.DataFrame, lineages: pd.DataFrame, data_set: int | None
) -> None:
    """Add the rows of a file's own cells, out of some `times` and out of :func:`lineage_channels`."""
    channels = {name: column for table in (times, lineages) for name, column in table.items()}
    missing = dict.fromkeys(times, NO_TIME_IN_FCS) | dict.fromkeys(lineages, 0.0)
    # A file may have no cell of the last lineage, and its range must be that of the other files.
    tops = {keys.Keys().lineage: max(1, lineages.shape[1] - 1)}
    extend_fcs(source, target, channels, missing=missing, tops=tops, data_set=data_set or 0, overwrite=True)
