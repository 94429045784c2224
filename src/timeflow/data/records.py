"""The record that each result keeps in ``uns``: how it is stored, read, checked and outdated."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.checksums import ALL_ROWS, Hashes, Inputs, Slot, has_slot
from timeflow.data.doubts import Doubt, doubt_table, log_doubts
from timeflow.data.formats.migrations import ROW_HASHES, record_version, upgraded
from timeflow.data.formats.schemas import FLOW, RECORD, conformed
from timeflow.data.provenance import same_record
from timeflow.data.values import Source, read_features
from timeflow.numerics.arrays import inspected_rows
from timeflow.progress import logger

OUTDATED = "uns[%r] and its slots were outdated, and are removed. Run tf.tl.%s again."
Slots = Mapping[str, Mapping[str, Any]]
"""Values by place and key, such as ``{"obs": {"timeflow_pseudotime": times}}``."""
ORDERED_APART = (
    "Samples that were ordered apart have scales of their own, which would pass for a difference. "
    "Order them all together, or project them all on one reference with tf.tl.project."
)


@dataclass(frozen=True)
class Record:
    """What is known of the result in ``uns[name]``. Index it for the rest of that entry."""

    name: str
    tool: str
    params: Mapping[str, Any]
    inputs: Inputs
    outputs: set[Slot]
    n_cells: int | None
    fingerprint: str | None  # the sum of the cells' checksums
    entry: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self.entry:  # anndata.concat drops what its parts do not share.
            raise stale(self)
        return self.entry[name]

    def spelling(self, key: str) -> str:
        """Give a key as this result stored it. Earlier releases left the backslashes of users' names in."""
        stored = [*(own for _, own in self.outputs), *self.entry.get("obs", {})]
        return next((own for own in stored if keys.storable(own) == key), key)

    @property
    def prefix(self) -> str:
        """The ``key_added`` that it was given."""
        return self.name if self.tool in ("pseudotime", "delorean") else self.name.rpartition("_")[0]

    @property
    def doubts(self) -> list[Doubt]:
        """What speaks against it."""
        return [Doubt(**row) for row in pd.DataFrame(self.entry.get("doubts")).to_dict("records")]

    @property
    def flow(self) -> dict[str, Any] | None:
        """The weights of a density, if it is a flow and a join has left them whole."""
        with suppress(ValueError):
            return conformed(self.entry.get("flow"), FLOW, "flow")
        return None

    @property
    def source(self) -> Source:
        """Where the coordinates of a density or an ordering are."""
        return Source.from_uns(self.params)


def find_record(adata: AnnData, name: str) -> Record | None:
    """Read ``uns[name]``, if it is a result."""
    if (version := record_version(name, adata.uns.get(name))) is None:
        return None
    entry = upgraded(adata.uns[name], RECORD, version, name)
    fields = conformed({"inputs": {}, **entry}, RECORD.schema, f"uns[{name!r}]")
    inputs = Inputs(**{part: names for part, names in fields["inputs"].items() if names is not None})
    outputs = {("uns", name), *((place, key) for place, own in fields["outputs"].items() for key in own)}
    params, n_cells, fingerprint = fields["params"] or {}, fields["n_cells"], fields["fingerprint"]
    return Record(name, fields["tool"], params, inputs, outputs, n_cells, fingerprint, entry)


def all_records(adata: AnnData) -> list[Record]:
    """Read all results, whatever their ``key_added``."""
    return [record for name in adata.uns if (record := find_record(adata, str(name)))]


def read_record(adata: AnnData, name: str, tool: str) -> Record:
    """Read a tool's result, and refuse it if it is missing or stale."""
    record = find_record(adata, name)
    if record is None or record.tool != tool:
        raise KeyError(
            f"adata.uns has no {name!r}. Run tf.tl.{tool} first, or name the key_added that it had."
        )
    require_fresh(adata, ("uns", name))
    # anndata.concat(uns_merge="first") keeps one part's result for the cells of all.
    for key in record.inputs.obs if record.n_cells != adata.n_obs else ():
        one_ordering(adata, key)
    return record


def writer_of(adata: AnnData, slot: Slot) -> Record | None:
    """Find the result that a slot belongs to."""
    writers = [record for record in all_records(adata) if slot in record.outputs]
    # Version 1 kept the record of a projection after the cells were ordered anew.
    return min(writers, key=lambda record: record.tool == "project", default=None)


def require_fresh(adata: AnnData, *slots: Slot) -> None:
    """Refuse slots whose result, or one that it builds on, came from other values. A subset is fine.

    Plots ask often, so of many cells a few thousand are checked.
    """
    records, wanted = all_records(adata), set(slots)
    while found := [record for record in records if record.outputs & wanted]:
        records = [record for record in records if not record.outputs & wanted]
        for record in found:
            if follows(adata, record, inspected_rows(adata.n_obs)) is False:
                raise stale(record)
            wanted |= record.inputs.slots


def follows(adata: AnnData, record: Record, rows: slice = ALL_ROWS) -> bool | None:
    """Tell whether these cells have the values that they had. None if that can no longer be told."""
    if (stored := adata.obsm.get(keys.checksums(record.name))) is not None:
        present = record.inputs.checksums(adata, rows)
        return None if present is None else np.array_equal(stored[rows], per_cell(present))
    if record.n_cells != adata.n_obs or not record.fingerprint:
        return None
    if (present := record.inputs.checksums(adata)) is None:
        return None
    if record.fingerprint.startswith(ROW_HASHES):
        from timeflow.numerics import rows as row_hashes  # This waits for numba.

        values = read_features(adata, record.source).values
        return record.fingerprint == ROW_HASHES + row_hashes.fingerprint(values)
    return record.fingerprint == fingerprint(present)


def is_current(adata: AnnData, record: Record) -> bool:
    """Tell whether a result came from just these cells, in any order, with their present values."""
    if record.n_cells != adata.n_obs:
        return False
    if not record.fingerprint or record.fingerprint.startswith(ROW_HASHES):
        return not record.fingerprint or bool(follows(adata, record))
    present = record.inputs.checksums(adata)
    return present is not None and record.fingerprint == fingerprint(present)


def read_current(adata: AnnData, name: str, tool: str) -> Record:
    """Read a result that holds for all its cells together, such as a graph, and for no subset."""
    record = read_record(adata, name, tool)
    if not is_current(adata, record):
        raise stale(record)
    return record


def stale(record: Record) -> ValueError:
    """Make the error for a result that no longer holds."""
    return ValueError(
        f"The result in uns[{record.name!r}] is stale: the cells or their values have changed since. "
        f"Run tf.tl.{record.tool} again."
    )


def per_cell(checksums: Hashes) -> np.ndarray:
    """Shorten checksums for ``obsm``, so that they survive an outer join's conversion to floats."""
    return checksums.astype(np.uint32)[:, None]


def fingerprint(checksums: Hashes) -> str:
    """Sum up a set of cells."""
    return f"{checksums.sum():016x}"


@dataclass(frozen=True)
class Result:
    """What a `tool` computed from its `inputs`: some `slots`, and the `content` of ``uns[name]``."""

    tool: str
    name: str
    inputs: Inputs
    slots: Slots = field(default_factory=dict)
    content: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    doubts: Sequence[Doubt] = ()


def store(adata: AnnData, *results: Result, copy: bool) -> AnnData:
    """Write results, each after those that it was computed from. Give `adata`, or the copy.

    Call it after all that can fail, so that a failure changes nothing.
    """
    earlier = all_records(adata)
    tools = {result.name: result.tool for result in results}
    if taken := next(
        (record for record in earlier if tools.get(record.name, record.tool) != record.tool), None
    ):
        raise ValueError(f"uns[{taken.name!r}] holds a result of {taken.tool}. Choose another key_added.")
    adata = writable(adata, copy)
    values = {(p, key): v for result in results for p, own in result.slots.items() for key, v in own.items()}
    same = {slot for slot, value in values.items() if _holds(adata, slot, value)}
    same |= {("uns", result.name) for result in results if _is_repeated(adata, result, same)}
    earlier += _orphans(adata, earlier, [key for place, key in values if key.endswith("_pseudotime")])
    outdate(adata, earlier, (values.keys() - same) | {("uns", result.name) for result in results}, same)
    for result in results:
        slots = {place: dict(own) for place, own in result.slots.items() if own}
        for key in adata.obs.columns.intersection(list(slots.get("obs", {}))):
            del adata.obs[key]  # The order of a table's columns must not depend on earlier calls.
        write(adata, slots)
        write(adata, _record(adata, result, slots))
        log_doubts(result.doubts)
        written = [f"{place}[{key!r}]" for place, own in slots.items() for key in own]
        logger.info("%s wrote %s.", result.tool, ", ".join([f"uns[{result.name!r}]", *written]))
    return adata


def outdate(
    adata: AnnData, records: list[Record], changed: set[Slot], rewritten: Collection[Slot] = ()
) -> None:
    """Remove the results that wrote or read a `changed` slot, and then those that read theirs.

    Slots that are about to be `rewritten` as they are stay, and so does all that was computed from them.
    """
    cause = set(changed)
    while gone := [r for r in records if changed & (r.outputs | r.inputs.slots.difference(rewritten))]:
        records = [record for record in records if not any(record is other for other in gone)]
        kept = set(rewritten).union(*(record.outputs for record in records))
        for record in gone:
            if not cause & record.outputs:
                logger.warning(OUTDATED, record.name, record.tool)
            changed = changed | (own := record.outputs - kept)
            for place, key in [*own, *(("uns", keys.colors(key)) for place, key in own if place == "obs")]:
                if has_slot(adata, (place, key)):
                    del getattr(adata, place)[key]


def writable(adata: AnnData, copy: bool) -> AnnData:
    """Get the object to write to."""
    if copy:
        return adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    if adata.is_view:
        if adata.isbacked:
            raise ValueError(
                "A view of a backed file cannot hold results. Pass copy=True, or use to_memory()."
            )
        # As in scanpy, a view that gets results becomes an AnnData of its own.
        adata._init_as_actual(adata.copy())
    return adata


def merged(*parts: Slots) -> Slots:
    """Join slots. Of two values for one, the later counts."""
    places = dict.fromkeys(place for part in parts for place in part)
    return {place: {key: v for part in parts for key, v in part.get(place, {}).items()} for place in places}


def write(adata: AnnData, slots: Slots) -> None:
    """Put values in their places."""
    for place, values in slots.items():
        for key, value in values.items():
            getattr(adata, place)[key] = value


def _orphans(adata: AnnData, records: list[Record], times: list[str]) -> list[Record]:
    """Stand in for the records of what lies along these pseudotimes, since ``anndata.concat`` drops them."""
    orphans, known = [], {slot for record in records for slot in record.outputs}
    for time in times:
        slots = keys.Keys.of_pseudotime(time)
        # An FCS copy brings its fates back as columns.
        fates = [
            ("obs", key) for key in adata.obs if re.match(rf"{re.escape(slots.prefix)}_fate_\d+ ", str(key))
        ]
        if own := {slot for slot in [*slots.along_pseudotime, *fates] if has_slot(adata, slot)} - known:
            orphans.append(Record(slots.lineages, "lineages", {}, Inputs(obs=[time]), own, None, None, {}))
    return orphans


def _record(adata: AnnData, result: Result, slots: Slots) -> Slots:
    checksums = result.inputs.checksums(adata)
    # With a checksum for each cell, a result for each cell can be checked in any subset.
    obsm = (
        {keys.checksums(result.name): per_cell(checksums)} if "obs" in slots and checksums is not None else {}
    )
    inputs = conformed(result.inputs, RECORD.schema["inputs"], "inputs")
    outputs = {place: list(own) for place, own in slots.items()}
    record = {
        "version": RECORD.version,
        "tool": result.tool,
        "params": {name: value for name, value in result.params.items() if value is not None},
        "inputs": {part: names for part, names in inputs.items() if names not in (None, [])},
        "outputs": outputs | ({"obsm": [*outputs.get("obsm", []), *obsm]} if obsm else {}),
        "n_cells": adata.n_obs,
        "fingerprint": "" if checksums is None else fingerprint(checksums),
    } | ({"doubts": doubt_table(result.doubts)} if result.doubts else {})
    return {"obsm": obsm, "uns": {result.name: {**result.content, **record}}}


def _is_repeated(adata: AnnData, result: Result, same: set[Slot]) -> bool:
    """Tell whether a stored result has these settings, inputs and slots already."""
    earlier = find_record(adata, result.name)
    params = {name: value for name, value in result.params.items() if value is not None}
    slots = {(place, key) for place, own in result.slots.items() for key in own}
    if earlier is None or not slots or not slots <= same:
        return False
    return earlier.inputs.slots == result.inputs.slots and same_record(earlier.params, params)


def _holds(adata: AnnData, slot: Slot, value: Any) -> bool:
    """Tell whether a slot that other results may read has this value already."""
    if slot[0] not in ("obs", "obsm", "varm", "layers") or not has_slot(adata, slot):
        return False
    present = getattr(adata, slot[0])[slot[1]]
    if isinstance(present, pd.Series):
        return present.equals(pd.Series(value, present.index))
    if isinstance(present, pd.DataFrame):
        return present.equals(value)
    return isinstance(present, np.ndarray) and np.array_equal(present, value, equal_nan=True)


def ordering_column(identity: str, n_cells: int) -> pd.Categorical:
    """Label cells with the `identity` of their scale. Unlike ``uns``, a column survives any join."""
    return pd.Categorical.from_codes(np.zeros(n_cells, np.int8), [identity])


def one_ordering(adata: AnnData, pseudotime_key: str) -> str | None:
    """Give the identity that all cells share, or None if they carry none. Refuse a mixture."""
    # A pseudotime that was copied under another name is known by its values.
    names = [pseudotime_key, *(name for name in adata.obs if _same_times(adata, str(name), pseudotime_key))]
    columns = [key for name in names if (key := keys.Keys.of_pseudotime(name).ordering) in adata.obs]
    if not columns:
        return None
    found = adata.obs[columns[0]].unique()
    if len(found) > 1:
        raise ValueError(
            f"The times come from {len(found)} different orderings or references, as obs[{columns[0]!r}] "
            f"shows. {ORDERED_APART}"
        )
    return None if pd.isna(found[0]) else str(found[0])


def _same_times(adata: AnnData, name: str, key: str) -> bool:
    return (
        name.endswith("_pseudotime")
        and name != key
        and key in adata.obs
        and adata.obs[name].equals(adata.obs[key])
    )
