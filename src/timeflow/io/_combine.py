"""Join the events of several files into one AnnData."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import FileRecord, files_to_uns
from timeflow.cytometry.channels import Channel, spelling_key
from timeflow.cytometry.value_scale import AMBIGUOUS
from timeflow.io._events import Events


def require_same_panel(first: Events, other: Events) -> None:
    """Raise an error that shows how the markers of two files differ, if they do."""
    ours, theirs = ({_identity(c): c for c in events.markers} for events in (first, other))
    if ours.keys() == theirs.keys():
        return
    differences = [
        f"Only {events.record.name} has {', '.join(_shown(own[key]) for key in own if key not in rest)}."
        for events, own, rest in ((first, ours, theirs), (other, theirs, ours))
        if own.keys() - rest.keys()
    ]
    raise ValueError(
        f"The panels differ. {' '.join(differences)} "
        "Read these files apart, or name the markers that they share with markers=."
    )


def combine(files: Mapping[str, Events]) -> AnnData:
    """Stack files that have the same markers. The first one's order and spelling hold."""
    parts = list(files.values())
    markers = parts[0].markers
    # A column that only some files have is missing in the others.
    others: dict[str, Channel] = {}
    for events in parts:
        for channel in events.others:
            others.setdefault(spelling_key(channel.detector), channel)
    columns = _obs_names(list(others.values()))

    obs = {
        column.name: _stacked([_column_of(events, key) for events in parts], parts)
        for key, column in zip(others, columns, strict=True)
    }
    file_of_cell = np.repeat(np.arange(len(parts), dtype=np.int32), [len(events.values) for events in parts])
    by_file = pd.Categorical.from_codes(file_of_cell, list(files))
    own_samples = obs.get(keys.SAMPLE)
    if own_samples is not None:
        labels = pd.Series(own_samples).astype(object)
        own_samples = pd.Categorical(labels.where(labels.notna(), by_file.astype(object)).astype(str))
    obs |= {keys.SAMPLE: by_file.copy() if own_samples is None else own_samples, keys.FILE: by_file}

    names = [channel.name for channel in markers]
    # Cells get their names afterwards. They are unique as they are made, and AnnData's check of a million
    # would take longer than reading the file.
    unnamed = pd.Index(pd.array([None], dtype="string").repeat(len(file_of_cell)))
    adata = AnnData(
        parts[0].values if len(parts) == 1 else np.concatenate([_in_order(e, markers) for e in parts]),
        obs=pd.DataFrame(obs, index=unnamed, copy=False),
        var=pd.DataFrame({keys.CHANNEL: [c.detector for c in markers], keys.MARKER: names}, index=names),
    )
    adata.obs_names = _cell_names(files)
    records = _settled([replace(events.record, name=sample) for sample, events in files.items()])
    adata.uns[keys.FILES] = files_to_uns(records, markers + columns)
    return adata


def _identity(channel: Channel) -> tuple[str, str]:
    return spelling_key(channel.detector), spelling_key(channel.name)


def _shown(channel: Channel) -> str:
    return channel.name if channel.name == channel.detector else f"{channel.name} on {channel.detector}"


def _in_order(events: Events, markers: list[Channel]) -> np.ndarray:
    if events.markers == markers:
        return events.values
    positions = {_identity(channel): i for i, channel in enumerate(events.markers)}
    return events.values[:, [positions[_identity(channel)] for channel in markers]]


def _obs_names(others: list[Channel]) -> list[Channel]:
    """Give each channel a column name of its own that h5ad can hold."""
    named: dict[str, Channel] = {}
    for channel in others:
        name = keys.storable(channel.name)
        while name in named or name in ("_index", keys.FILE):
            name += "_"
        named[name] = replace(channel, name=name)
    return list(named.values())


def _column_of(events: Events, key: str) -> np.ndarray | pd.Categorical | None:
    return next((v for channel, v in events.others.items() if spelling_key(channel.detector) == key), None)


def _stacked(
    pieces: list[np.ndarray | pd.Categorical | None], parts: list[Events]
) -> np.ndarray | pd.Categorical:
    filled = [
        np.full(len(events.values), np.nan, np.float32) if piece is None else piece
        for piece, events in zip(pieces, parts, strict=True)
    ]
    if len(filled) == 1:
        return filled[0]
    if all(isinstance(piece, np.ndarray) for piece in filled):
        return np.concatenate(filled)
    text = [pd.Categorical(piece).rename_categories(str).astype(object) for piece in filled]
    return pd.Categorical(np.concatenate(text))


def _cell_names(files: Mapping[str, Events]) -> pd.Index:
    """Name cells ``sample:row``. A table that is read alone keeps its own row names."""
    first, *rest = files.values()
    if first.row_names and not rest:
        return pd.Index(first.row_names)
    names = [
        f"{sample}:" + np.array(events.row_names, dtype=object)
        if events.row_names
        else _numbered(f"{sample}:", len(events.values))
        for sample, events in files.items()
    ]
    return pd.Index(np.concatenate(names) if rest else names[0])


def _numbered(prefix: str, count: int) -> np.ndarray:
    """Make prefix0, prefix1 and so on. Joining thousands to units is faster than formatting each."""
    thousands = np.array([f"{prefix}{n}" for n in range(count // 1000 + 1)], dtype=object)
    units = np.array([f"{n:03}" for n in range(1000)], dtype=object)
    names = np.add.outer(thousands, units).ravel()
    names[:1000] = [f"{prefix}{n}" for n in range(1000)]
    return names[:count]


def _settled(records: list[FileRecord]) -> list[FileRecord]:
    """Let files too small or too dim to judge follow the others, if those agree."""
    scales = {record.scale for record in records} - {AMBIGUOUS}
    if len(scales) != 1:
        return records
    agreed = {"scale": scales.pop(), "evidence": "like the other files of this panel"}
    return [replace(r, **agreed) if r.scale == AMBIGUOUS else r for r in records]  # type: ignore[arg-type]
