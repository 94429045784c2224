"""Gather each file's channels from ``X`` and ``obs``, and undo what the steps of ``tf.pp`` did to them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd
from anndata import AnnData
from flowutils.transforms import logicle_inverse

from timeflow import keys
from timeflow.cytometry.cleaning.junk import Acquisition
from timeflow.cytometry.cleaning.modes import evenly
from timeflow.cytometry.compensation import find_detector, given_matrix
from timeflow.cytometry.spillover import Spillover
from timeflow.cytometry.transforms import logicle_top
from timeflow.data.provenance import (
    FLOW,
    MASS,
    FileRecord,
    Steps,
    in_file,
    obs_channels,
    read_files,
    read_panel,
    steps_done,
    var_channels,
)
from timeflow.data.slots import dense, stored_matrix
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel import channels
from timeflow.panel.channels import Channel
from timeflow.panel.value_scale import LARGEST_TRANSFORMED, LINEAR, TRANSFORMED

# Only a cytometer has such channels. Other data may have a "time", and any names at all in ``obs``.
_CYTOMETERS_OWN = {channels.SCATTER, channels.PULSE, channels.DNA, channels.VIABILITY}
_MOST_CHANNELS = 1_000
# A part of a merged file has at least this many events on average. Labels that change faster are not samples.
_FEWEST_IN_PART = 500
# Mass cytometry is transformed with this cofactor all but everywhere, and then its maximum is in this range.
_USUAL_COFACTOR, _USUAL_MAXIMUM = 5, (2, 12)
_parsed = lru_cache(1)(Spillover.from_keyword)  # The files of a run share their matrix.


def acquisitions(
    adata: AnnData, steps: Steps | None = None, *, most_events: int | None = None
) -> Iterator[tuple[str, Ints, Acquisition]]:
    """Yield the name, the rows and the events of each file, or of each sample that was merged into one.

    A matrix that was given to the `steps` replaces the files' own. Data of no cytometer yield nothing.
    """
    if adata.n_vars > _MOST_CHANNELS or adata.X is None:
        return
    given = given_matrix((steps or steps_done(adata)).get("compensate", {}))
    in_x, in_obs, files = var_channels(adata), _obs_channels(adata), read_files(adata)
    of_cytometer = any(channel.kind in _CYTOMETERS_OWN for channel in in_x + in_obs)
    for name, file, rows in _rows_by_file(adata, files):
        raw_counts = file.instrument == MASS and file.scale == LINEAR
        if file.instrument in (FLOW, MASS) and (of_cytometer or raw_counts or file.format.startswith("FCS")):
            own_x, own_obs = in_file(in_x, file), [c for c in in_file(in_obs, file) if c.detector]
            for part in _parts(adata, rows, own_obs):
                part = part[evenly(len(part), most_events or len(part))]
                if events := _gather(adata, file, _compact(part), own_x, own_obs, given):
                    yield name, part, events


def _obs_channels(adata: AnnData) -> list[Channel]:
    numeric = [str(name) for name, dtype in adata.obs.dtypes.items() if dtype.kind in "fiu"]
    if read_panel(adata):
        return obs_channels(adata)
    # Without a record, as after pytometry or anndata.concat, the names of the columns must tell.
    guessed = var_channels(AnnData(var=pd.DataFrame(index=numeric)))
    return [
        c for c in guessed if c.kind in _CYTOMETERS_OWN | {channels.TIME, channels.BEADS, channels.UNSTAINED}
    ]


def _rows_by_file(adata: AnnData, files: list[FileRecord]) -> list[tuple[str, FileRecord, Ints]]:
    key = next((key for key in (keys.FILE, keys.SAMPLE) if key in adata.obs), None)
    by_name = {file.name: file for file in files}
    if key is None or (len(files) == 1 and keys.FILES in adata.uns and adata.obs[key].nunique() == 1):
        return [(files[0].name, files[0], np.arange(adata.n_obs))]
    groups = adata.obs.groupby(key, observed=True).indices
    return [(str(name), by_name.get(name, files[0]), rows) for name, rows in groups.items()]


def _parts(adata: AnnData, rows: Ints, in_obs: list[Channel]) -> list[Ints]:
    """Split a file where its clock starts again, or where a label changes. The largest part comes first."""
    breaks: set[int] = set()
    for channel in in_obs:
        if channel.kind in (channels.LABEL, channels.TIME):
            values = adata.obs[channel.name].iloc[_compact(rows)]
            if channel.kind == channels.LABEL or values.dtype.kind not in "fiu":
                changes = np.flatnonzero(np.diff(pd.factorize(values)[0]))
            else:
                time = values.to_numpy(float, na_value=np.nan)
                changes = np.flatnonzero(time[1:] < time[:-1] / 2)
            breaks.update(changes + 1 if len(changes) < len(rows) / _FEWEST_IN_PART else ())
    return sorted(np.split(rows, sorted(breaks)), key=len, reverse=True)


def _compact(rows: Ints) -> Ints | slice:
    """Spare a copy where the rows are next to each other, as they are in files that were just read."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows


def _gather(
    adata: AnnData,
    file: FileRecord,
    rows: Ints | slice,
    in_x: list[Channel],
    in_obs: list[Channel],
    given: Spillover | None,
) -> Acquisition | None:
    steps = steps_done(adata)
    values = _before_transform(dense(stored_matrix(adata)[rows]), list(adata.var_names), steps)
    columns = dict(zip(in_x, values.T, strict=True)) | _obs_columns(adata, rows, in_obs)
    markers = [channel for channel in columns if channel.kind == channels.MARKER]
    if not markers:
        return None

    spilled, matrix = _spillover(file, given, list(columns))
    compensated = file.compensated or file.name in steps.get("compensate", {}).get("files", ())
    remix = matrix is not None and compensated and not file.compensated
    if remix:
        measured = np.column_stack([columns[channel] for channel in spilled]) @ matrix
        columns |= zip(spilled, measured.T.astype(np.float32), strict=True)
    elif compensated:
        spilled, matrix = (), None
    signals = values if markers == in_x and not remix else np.column_stack([columns[c] for c in markers])
    events = Acquisition(
        mass=file.instrument == MASS,
        markers=markers,
        signals=signals,
        linear=file.scale == LINEAR or steps.get("transform", {}).get("method", "none") != "none",
        others={c: column for c, column in columns.items() if c.kind != channels.MARKER},
        top=logicle_top(file.top, file.reach),
        spilled=spilled,
        spillover=matrix,
        clipped="scale" in steps,
        steering=tuple(channel for channel in in_x if channel.kind == channels.SCATTER),
    )
    return events if events.linear else _as_far_as_linear(events, file.scale == TRANSFORMED)


def _obs_columns(adata: AnnData, rows: Ints | slice, in_obs: list[Channel]) -> dict[Channel, Floats]:
    """Leave out labels, and the channels that only other files have. A clock outgrows 32 bits."""
    stored = {c: adata.obs[c.name] for c in in_obs if c.kind != channels.LABEL}
    columns = {
        c: column.array[rows].to_numpy(float if c.kind == channels.TIME else np.float32, na_value=np.nan)
        for c, column in stored.items()
        if column.dtype.kind in "fiu"
    }
    return {channel: column for channel, column in columns.items() if not np.isnan(column).all()}


def _before_transform(values: Floats, names: list[str], steps: Steps) -> Floats:
    """Undo scaling and the transform. What scaling clipped stays clipped."""
    undone = [steps[name] for name in ("scale", "transform") if "markers" in steps.get(name, {})]
    values = values.astype(np.float32, copy=bool(undone))
    for step in undone:
        for i, column in enumerate(pd.Index(names).get_indexer_for(step["markers"])):
            if column < 0:
                continue
            if "low" in step:
                values[:, column] = step["low"][i] + values[:, column] * (step["high"][i] - step["low"][i])
            elif step["method"] == "arcsinh":
                values[:, column] = step["cofactor"][i] * np.sinh(values[:, column])
            else:
                own = {name: step[name][i] for name in "twma"}
                values[:, column] = logicle_inverse(values[:, column].astype(float), None, **own)
    return values


def _spillover(
    file: FileRecord, given: Spillover | None, panel: list[Channel]
) -> tuple[tuple[Channel, ...], Floats | None]:
    """Find the channels that spill into each other, and the matrix if there is a usable one."""
    with suppress(ValueError):
        if (own := given or _parsed(file.spillover)) is None:
            return (), None
        found = [find_detector(name, panel) for name in own.detectors]
        if None not in found:
            return tuple(panel[i] for i in found if i is not None), own.matrix
    return tuple(channel for channel in panel if channel.kind in channels.SIGNALS), None


def _as_far_as_linear(events: Acquisition, transformed: bool) -> Acquisition:
    """Of a file that another tool transformed, keep the channels that it left linear, and undo an arcsinh."""

    def counts(values: Floats) -> Floats | None:
        usual = _USUAL_MAXIMUM[0] < np.fmax.reduce(values, axis=None) < _USUAL_MAXIMUM[1]
        return (
            _USUAL_COFACTOR * np.sinh(values) if events.mass and usual and not (values < -1).any() else None
        )

    others, dna = dict(events.others), events[events.roles.size]
    if dna is not None and counts(dna) is not None:
        others |= {
            c: own for c in others if c.kind in channels.SIGNALS and (own := counts(others[c])) is not None
        }
    elif transformed and not events.mass:
        others = {c: column for c, column in others.items() if c.kind not in channels.SIGNALS}
    others = {
        channel: column
        for channel, column in others.items()
        if channel.kind in (channels.TIME, channels.PULSE) or np.fmax.reduce(column) > LARGEST_TRANSFORMED
    }
    signals = counts(events.signals)
    return replace(
        events,
        others=others,
        signals=events.signals if signals is None else signals,
        linear=signals is not None,
    )
