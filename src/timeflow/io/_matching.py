"""Find the same channel in several files, also where its marker moved to another detector."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from timeflow.cytometry import channels
from timeflow.cytometry.channels import Channel, spelling_key
from timeflow.cytometry.markers import is_one_antigen, marker_key
from timeflow.io._events import Events

# A small sample's values can make a marker look like one of these, or fail to give one of these away.
_BY_VALUES = (channels.LABEL, channels.COUNTER, channels.DUPLICATE)
_STAINED = (channels.MARKER, channels.UNUSED, channels.DNA, channels.VIABILITY, channels.BEADS)


def with_agreed_markers(parts: Sequence[Events]) -> list[Events]:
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


def in_order_of(first: Events, other: Events) -> Events:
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


def shared_columns(parts: Sequence[Events]) -> list[list[Channel | None]]:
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
    ours, theirs = first.own_names.get(name, name), other.own_names.get(other_name, other_name)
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
