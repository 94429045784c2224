"""The record that each result keeps in ``uns``, and whether the result still follows from the cells."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.checksums import ALL_ROWS, Inputs, Slot
from timeflow.access.inputs import Source, read_features
from timeflow.access.orderings import one_ordering
from timeflow.core.arrays import inspected_rows
from timeflow.core.checksums import Hashes
from timeflow.formats.migrations import ROW_HASHES, record_version, upgraded
from timeflow.formats.schema import conformed
from timeflow.formats.schemas import FLOW, RECORD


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
        from timeflow.core import rows as row_hashes  # This waits for numba.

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
