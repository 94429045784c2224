"""Join the events of several files into one AnnData, also where a marker moved to another detector."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.files.events import Events
from timeflow.data.provenance import RNA, FileRecord, files_to_uns, with_detectors
from timeflow.numerics.arrays import inspected_rows
from timeflow.panel import channels, value_scale
from timeflow.panel.channels import MARKER, Channel, spelling_key
from timeflow.panel.instruments import lacks_unmixing
from timeflow.panel.markers import TYPE, default_roles, is_one_antigen, marker_key, short_names
from timeflow.panel.matching import listed
from timeflow.progress import logger

# A small sample's values can make a marker look like one of these, or fail to give one of these away.
_BY_VALUES = (channels.LABEL, channels.COUNTER, channels.DUPLICATE)
_STAINED = (channels.MARKER, channels.UNUSED, channels.DNA, channels.VIABILITY, channels.BEADS)


def combine(files: Mapping[str, Events], *, all_steer: bool) -> AnnData:
    """Stack files that have the same markers. The first one's order, spelling and detectors hold."""
    parts = _with_agreed_markers(list(files.values()))
    parts = [_in_order_of(parts[0], events) for events in parts]
    values = parts[0].values if len(parts) == 1 else np.concatenate([events.values for events in parts])
    in_x = list(zip(*(events.markers for events in parts), strict=True))
    in_obs = _shared_columns(parts)
    markers, roles = _with_roles(list(map(_merged, in_x)), values, parts[0].selection.roles, all_steer)
    columns = _obs_names(list(map(_merged, in_obs)))

    obs = {
        column.name: _stacked(
            [events.others[own] if own else None for events, own in zip(parts, row, strict=True)], parts
        )
        for row, column in zip(in_obs, columns, strict=True)
    }
    file_of_cell = np.repeat(np.arange(len(parts), dtype=np.int32), [len(events.values) for events in parts])
    by_file = pd.Categorical.from_codes(file_of_cell, list(files))
    own_samples = obs.get(keys.SAMPLE)
    if own_samples is not None:
        labels = pd.Series(own_samples).astype(object)
        own_samples = pd.Categorical(labels.where(labels.notna(), by_file.astype(object)).astype(str))
    obs |= {keys.SAMPLE: by_file.copy() if own_samples is None else own_samples, keys.FILE: by_file}

    names = [channel.name for channel in markers]
    var = {keys.CHANNEL: [c.detector for c in markers], keys.MARKER: names}
    var |= {keys.SHORT_NAME: short_names(names), keys.ROLE: roles}
    # Cells get their names afterwards. They are unique as they are made, and AnnData's check of a million
    # would take longer than reading the file.
    unnamed = pd.Index(pd.array([None], dtype="string").repeat(len(file_of_cell)))
    adata = AnnData(values, pd.DataFrame(obs, index=unnamed, copy=False), pd.DataFrame(var, index=names))
    adata.obs_names = _cell_names(files)
    records = []
    for position, (sample, events) in enumerate(zip(files, parts, strict=True)):
        own = [row[position] for row in [*in_x, *in_obs]]
        detectors = {c.name: o.detector for c, o in zip(markers + columns, own, strict=True) if o}
        reach = value_scale.reach(events.values[inspected_rows(len(events.values))])
        record = replace(events.record, name=sample, reach=reach)
        records.append(with_detectors(record, markers + columns, detectors))
    if moved := [own[0].name for own in in_x if len({channel.detector for channel in own}) > 1]:
        logger.warning("%s are on other detectors in some files, and may differ in brightness there.", moved)
    adata.uns[keys.FILES] = files_to_uns(_settled(records, parts), markers + columns)
    _log_decisions(records, markers, columns)
    return adata


def _with_agreed_markers(parts: Sequence[Events]) -> list[Events]:
    """Where only some files take a column for a marker, let those with more events decide for all."""
    votes: Counter[str] = Counter()
    for events in parts:
        votes.update({channel.name: len(events.values) for channel in events.markers})
    disputed = set()
    for events in parts:
        for channel, values in events.others.items():
            if channel.name in votes and channel.kind in _BY_VALUES and isinstance(values, np.ndarray):
                disputed.add(channel.name)
                votes[channel.name] -= len(events.values)
    if not disputed:
        return list(parts)
    return [_regrouped(events, {name: votes[name] > 0 for name in disputed}) for events in parts]


def _in_order_of(first: Events, other: Events) -> Events:
    """Put a file's markers in the first one's order, or raise an error that shows how the two differ."""
    ours, theirs = (_identities(events.markers) for events in (first, other))
    if ours.keys() != theirs.keys():
        differences = [
            f"Only {events.record.name} has {', '.join(_shown(events.markers[own[key]]) for key in only)}."
            for events, own, rest in ((first, ours, theirs), (other, theirs, ours))
            if (only := [key for key in own if key not in rest])
        ]
        raise ValueError(
            f"The panels differ. {' '.join(differences)} "
            "Read these files apart, name the markers that they share with markers=, or name each channel's "
            "marker with panel=."
        )
    order = [theirs[key] for key in ours]
    for channel, position in zip(first.markers, order, strict=True):
        _require_one_antigen(channel.name, first, other.markers[position].name, other)
    if order == sorted(order):
        return other
    return replace(other, markers=[other.markers[i] for i in order], values=other.values[:, order])


def _shared_columns(parts: Sequence[Events]) -> list[list[Channel | None]]:
    """Line up the channels that were set aside: for each column of ``obs``, each file's channel."""
    rows: list[list[Channel | None]] = []
    row_of: dict[tuple[str, ...], list[Channel | None]] = {}
    for position, events in enumerate(parts):
        for channel in events.others:
            # A detector says nothing about which marker it measured, and a stain nothing about scatter.
            by_stain = [("stain", marker_key(channel.name))] * (channel.kind in _STAINED)
            family = channel.kind if channel.kind in channels.SIGNALS else ""
            by_detector = [(family, spelling_key(channel.detector))] * (channel.kind not in _STAINED[:2])
            keys = [
                ("both", spelling_key(channel.name), spelling_key(channel.detector)),
                *by_stain,
                *by_detector,
            ]
            row = next((row_of[key] for key in keys if key in row_of and row_of[key][position] is None), None)
            if row is None:
                row = [None for _ in parts]
                rows.append(row)
            row[position] = channel
            row_of |= {key: row for key in keys if key not in row_of}
    return rows


def _identities(markers: list[Channel]) -> dict[tuple[str, str], int]:
    """Know a marker by its name without the dye, and the copies of one antibody by their detectors too."""
    keys = [marker_key(channel.name) for channel in markers]
    counts = Counter(keys)
    return {
        (key, channel.detector if counts[key] > 1 else ""): position
        for position, (key, channel) in enumerate(zip(keys, markers, strict=True))
    }


def _require_one_antigen(name: str, first: Events, other_name: str, other: Events) -> None:
    """Keep a panel table from giving one name to what the files themselves call different antigens."""
    ours, theirs = (
        first.selection.own_names.get(name, name),
        other.selection.own_names.get(other_name, other_name),
    )
    if ours != theirs and marker_key(ours) != marker_key(theirs) and all(map(is_one_antigen, (ours, theirs))):
        raise ValueError(
            f"The panel table's {name!r} is {ours!r} in {first.record.name}, but {theirs!r} in "
            f"{other.record.name}. If the marker moved, leave its channel blank in the table. If a file is "
            "mislabelled, read it apart."
        )


def _regrouped(events: Events, is_marker: dict[str, bool]) -> Events:
    evidence = "it is one in the other files"
    columns = dict(zip(events.markers, events.values.T, strict=True))
    others = {}
    for channel, values in events.others.items():
        if is_marker.get(channel.name) and isinstance(values, np.ndarray):
            columns[replace(channel, kind=channels.MARKER, evidence=evidence)] = values
        else:
            others[channel] = values
    for channel in [channel for channel in columns if not is_marker.get(channel.name, True)]:
        others[replace(channel, kind=channels.LABEL, evidence=evidence)] = columns.pop(channel)
    values = np.array(list(columns.values()), np.float32).reshape(len(columns), len(events.values))
    return replace(events, markers=list(columns), values=np.ascontiguousarray(values.T), others=others)


def _shown(channel: Channel) -> str:
    return channel.name if channel.name == channel.detector else f"{channel.name} on {channel.detector}"


def _log_decisions(records: list[FileRecord], markers: list[Channel], aside: list[Channel]) -> None:
    """Say in one line what was set aside, and warn of markers that are not what the tools expect."""
    by_kind = defaultdict(list)
    for channel in aside:
        by_kind["not asked for" if channel.kind == MARKER else channel.kind].append(channel.name)
    if by_kind:
        groups = (f"{listed(names)} ({kind})" for kind, names in by_kind.items())
        logger.info("Set aside in obs: %s.", "; ".join(groups))
    if lacks_unmixing(markers):
        logger.warning(
            "These spectral data are not unmixed: each marker is a raw detector, which sees many dyes. "
            "Unmix them in the cytometer's software, and read the files that it writes."
        )
    if any(record.instrument == RNA for record in records):
        logger.warning("These look like RNA counts, not cytometry. Prepare them with scanpy's sc.pp.")


def _merged(in_each_file: Sequence[Channel | None]) -> Channel:
    """Describe a channel as the first file that has it does, with the widest range of any."""
    present = [channel for channel in in_each_file if channel is not None]
    return replace(present[0], top=max(channel.top for channel in present))


def _with_roles(
    markers: list[Channel], values: np.ndarray, given: Mapping[str, str], all_steer: bool
) -> tuple[list[Channel], list[str]]:
    """Say which markers steer the ordering, where a panel table has not, and why the others do not."""
    defaults = [(TYPE, "")] * len(markers)
    if not all_steer and len(values):
        brightness = np.nan_to_num(values[inspected_rows(len(values))]).mean(axis=0, dtype=np.float64)
        defaults = default_roles([channel.name for channel in markers], brightness)
    explained = [
        replace(channel, evidence=reason) if reason and channel.name not in given else channel
        for channel, (_, reason) in zip(markers, defaults, strict=True)
    ]
    return explained, [given.get(c.name, role) for c, (role, _) in zip(markers, defaults, strict=True)]


def _obs_names(others: list[Channel]) -> list[Channel]:
    """Give each channel a column name of its own that h5ad can hold."""
    named: dict[str, Channel] = {}
    for channel in others:
        name = keys.storable(channel.name)
        while name in named or name in ("_index", keys.FILE):
            name += "_"
        named[name] = replace(channel, name=name)
    return list(named.values())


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


def _settled(records: list[FileRecord], parts: list[Events]) -> list[FileRecord]:
    """Let files too small or too dim to judge follow the others, if those agree."""
    mixed = [events for events in parts if events.record.scale == value_scale.MIXED]
    if len({tuple(channel.scale for channel in events.markers) for events in mixed}) > 1:
        raise ValueError(
            f"{[events.record.name for events in mixed][:5]} are partly transformed, but not all in the same "
            "markers. Export them alike, or pass scale= if they are."
        )
    scales = {record.scale for record in records} - {value_scale.AMBIGUOUS}
    if len(scales) != 1 or mixed:
        return records
    scale, evidence = scales.pop(), "like the other files of this panel"
    return [replace(r, scale=scale, evidence=evidence) if r.scale != scale else r for r in records]
