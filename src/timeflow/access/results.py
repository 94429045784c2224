"""Store results with their records, and remove those that a change outdates."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.checksums import Inputs, Slot, has_slot
from timeflow.access.records import Record, all_records, fingerprint, per_cell
from timeflow.formats.schema import conformed
from timeflow.formats.schemas import RECORD
from timeflow.progress import logger

Slots = Mapping[str, Mapping[str, Any]]
"""Values by place and key, such as ``{"obs": {"timeflow_pseudotime": times}}``."""


@dataclass(frozen=True)
class Result:
    """What a `tool` computed from its `inputs`: some `slots`, and the `content` of ``uns[name]``."""

    tool: str
    name: str
    inputs: Inputs
    slots: Slots = field(default_factory=dict)
    content: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)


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
    earlier += _orphans(adata, earlier, [key for place, key in values if key.endswith("_pseudotime")])
    outdate(adata, earlier, (values.keys() - same) | {("uns", result.name) for result in results}, same)
    for result in results:
        slots = {place: dict(own) for place, own in result.slots.items() if own}
        write(adata, slots)
        write(adata, _record(adata, result, slots))
        logger.info(
            "%s wrote uns[%r] and %s", result.tool, result.name, {p: list(o) for p, o in slots.items()}
        )
    return adata


def outdate(
    adata: AnnData, records: list[Record], changed: set[Slot], rewritten: Collection[Slot] = ()
) -> None:
    """Remove the results that wrote or read a `changed` slot, and then those that read theirs.

    Slots that are about to be `rewritten` as they are stay, and so does all that was computed from them.
    """
    cause = set(changed)
    while gone := [record for record in records if changed & (record.outputs | record.inputs.slots)]:
        records = [record for record in records if not changed & (record.outputs | record.inputs.slots)]
        kept = set(rewritten).union(*(record.outputs for record in records))
        for record in gone:
            if not cause & record.outputs:
                logger.warning(
                    "uns[%r] and its slots were outdated, and are removed. Run tf.tl.%s again.",
                    record.name,
                    record.tool,
                )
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
    }
    return {"obsm": obsm, "uns": {result.name: {**result.content, **record}}}


def _holds(adata: AnnData, slot: Slot, value: Any) -> bool:
    """Tell whether a slot that other results may read has this value already."""
    if slot[0] not in ("obs", "obsm", "layers") or not has_slot(adata, slot):
        return False
    present = getattr(adata, slot[0])[slot[1]]
    if isinstance(present, pd.Series):
        return present.equals(pd.Series(value, present.index))
    if isinstance(present, pd.DataFrame):
        return present.equals(value)
    return isinstance(present, np.ndarray) and np.array_equal(present, value, equal_nan=True)
