"""Apply the gates of a workspace, and keep the cells that a user chooses."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.gating.signals import GATE_FIRST, GateEvents, GateSignals
from timeflow.cytometry.gating.tree import GatePath, GateTree, deepest_gates, gate_titles
from timeflow.cytometry.gating.workspace import SampleGates, read_gates
from timeflow.cytometry.units import awaits_compensation, without_results
from timeflow.data.checksums import Inputs
from timeflow.data.provenance import FileRecord, read_files
from timeflow.data.records import Result, store, write
from timeflow.data.slots import require_cells
from timeflow.numerics.arrays import Ints, Mask
from timeflow.pp._compensate import compensate
from timeflow.progress import logged, logger, progress_bar
from timeflow.selection.cells import Cells, needs_values, select_subset

UNGATED = "ungated"
# FlowJo bins events on a grid, so a few at the edge of each gate fall on the other side.
_TOLERATED_SHARE, _TOLERATED_EVENTS = 0.02, 10
# By chance, so many may lie within the rounding error of an edge.
_UNSURE_SHARE, _UNSURE_EVENTS = 1e-4, 2


def gate(
    adata: AnnData,
    gates: str | os.PathLike[str] | None = None,
    *,
    keep: Cells | None = None,
    template: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Apply the gates of a FlowJo workspace or a Gating-ML file, and keep some cells.

    Gates use their own compensation and axes, so they give the same cells before and after
    :func:`compensate`, :func:`transform` and :func:`scale`. Reading them needs the extra ``gates``.

    Parameters
    ----------
    adata
        Cells from :func:`timeflow.read`.
    gates
        A FlowJo 10 workspace, which gives each file the gates of its own sample, or a Gating-ML 2.0 file.
    keep
        The cells to keep: a gate, a list of gates, or conditions such as ``"Singlets, CD45 > 1000, CD3
        low"``, as text or in any form that ``root=`` takes. Thresholds are compensated intensities, as on
        FlowJo's axes. ``high`` and ``low`` part the cells at the valley between negative and positive ones.
    template
        The sample of the workspace whose gates all files get.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    ``None``, or the copy, without the cells that were not to be kept, and with:

    ``obsm["timeflow_gates"]``
        Cells × gates: whether the cell is in the gate. Gates that share a name have their parent's before it.
    ``obs["timeflow_gate"]``
        Each cell's deepest gate, or ``"ungated"``.
    ``uns["timeflow_gating"]``
        The table ``"counts"``: each file's events in each gate, beside FlowJo's own count.
    ``uns["timeflow_kept"]``
        The table ``"steps"``: the conditions of each `keep`, and the cells before and after it.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> tf.pp.gate(adata, keep="CD71 high, CD235a > 0.5")
    >>> list(adata.obs["stage"].unique())
    ['Erythroid mature']
    """
    require_cells(adata)
    if gates is None and (keep is None or template is not None):
        raise ValueError('Give a file of gates, or conditions such as keep="CD45 > 1000, CD3 low".')
    if keep is not None and adata.isbacked and not copy:
        raise ValueError("Cells cannot be removed from a backed file. Pass copy=True, or use to_memory().")
    with logged("gate"):
        results = [] if gates is None else [_gated(adata, Path(gates).expanduser(), template)]
        if keep is not None:
            kept, record = _kept(adata, results, keep)
            results.append(record)
        adata = store(adata, *results, copy=copy)
        if keep is not None and not kept.all():
            adata._inplace_subset_obs(kept)
    return adata if copy else None


def _gated(adata: AnnData, path: Path, template: str | None) -> Result:
    members: dict[GatePath, Mask] = {}
    counts = []
    for file, rows, own, found in _members_by_file(adata, path, template):
        # FlowJo's counts are of whole files.
        theirs = own.counts if len(rows) == file.events else {}
        for gate, inside in found.items():
            titled = tuple(own.titles.get(name, name) for name in gate)
            if titled not in members:
                members[titled] = np.zeros(adata.n_obs, bool)
            members[titled][rows] = inside
            counts.append((file.name, titled, np.count_nonzero(inside), theirs.get(gate, np.nan)))
    titles = gate_titles(members, keys.storable)
    table = pd.DataFrame(
        [(file, titles[gate], titles.get(gate[:-1], ""), *numbers) for file, gate, *numbers in counts],
        columns=["file", "gate", "parent", "events", "flowjo_events"],
    ).rename(index=str)
    _check_counts(table, path)
    labels = list(dict.fromkeys([*titles.values(), UNGATED]))
    codes = deepest_gates(members, adata.n_obs)
    deepest = pd.Categorical.from_codes(np.where(codes < 0, labels.index(UNGATED), codes), labels)
    slots = {
        "obsm": {keys.GATES: pd.DataFrame({titles[g]: own for g, own in members.items()}, adata.obs_names)},
        "obs": {keys.GATE: deepest.remove_unused_categories()},
    }
    return Result(
        "gate", keys.GATING, Inputs(), slots, {"counts": table}, {"gates": path.name, "template": template}
    )


def _members_by_file(
    adata: AnnData, path: Path, template: str | None
) -> Iterator[tuple[FileRecord, Ints, SampleGates, dict[GatePath, Mask]]]:
    files = read_files(adata)
    if keys.FILE in adata.obs:
        rows_of = adata.obs.groupby(keys.FILE, observed=True).indices
    else:
        rows_of = {files[0].name: np.arange(adata.n_obs)}
    if rows_of.keys() != {file.name for file in files}:
        raise ValueError(
            "It is no longer known which file each cell is from, as after anndata.concat. Read the files "
            "together, as in tf.read([first, second]), or gate them before joining them."
        )
    measurements = GateEvents(adata, files)
    with progress_bar("Gating", len(files)) as bar:
        for file, own in zip(files, read_gates(path, files, template), strict=True):
            rows = rows_of[file.name]
            signals = GateSignals(measurements, file, rows, own.clock_rate)
            found = GateTree(own.strategy, signals, len(rows)).members()
            if not found:
                raise ValueError(f"{path.name} has no gates for {file.name}. Draw some, or pass template=.")
            if not signals.is_exact:
                _require_decided(own, signals, found, file)
            yield file, rows, own, found
            bar.update()


def _require_decided(
    gates: SampleGates, signals: GateSignals, found: dict[GatePath, Mask], file: FileRecord
) -> None:
    """Refuse a gate whose edge runs through events that the steps have rounded or clipped."""
    n_events = len(next(iter(found.values())))
    for error in (-1, 1):
        for gate, inside in (
            GateTree(gates.strategy, partial(signals, error=error), n_events).members().items()
        ):
            if (unsure := np.count_nonzero(inside != found[gate])) > max(
                _UNSURE_EVENTS, _UNSURE_SHARE * n_events
            ):
                raise ValueError(
                    f"The gate {gate[-1]!r} cannot be decided for {unsure:,} events of {file.name}, "
                    f"which tf.pp.transform or tf.pp.scale has rounded or clipped. {GATE_FIRST}"
                )


def _check_counts(table: pd.DataFrame, path: Path) -> None:
    """Say where the result is not what the user saw in FlowJo."""
    tolerated = np.maximum(_TOLERATED_SHARE * table["flowjo_events"], _TOLERATED_EVENTS)
    if len(off := table[(table["events"] - table["flowjo_events"]).abs() > tolerated]):
        logger.warning(
            "%d counts differ from those in %s. Check that these are the files that were gated.\n%s",
            len(off),
            path.name,
            off.head().to_string(index=False),
        )
    files = table.groupby("gate", sort=False)["file"].nunique()
    if len(partial_gates := files[files < table["file"].nunique()]):
        logger.warning(
            "Some files lack the gates %s, so none of their cells is in them.", list(partial_gates.index)
        )


def _kept(adata: AnnData, results: list[Result], keep: Cells) -> tuple[Mask, Result]:
    """Choose the cells, as if the `results` were stored and the values compensated."""
    gated = without_results(adata)
    write(gated, {"obsm": {key: adata.obsm[key] for key in {keys.GATES} & set(adata.obsm)}})
    for result in results:
        write(gated, result.slots)
    if needs_values(gated, keep) and awaits_compensation(adata):
        compensate(gated)
    kept, conditions = select_subset(gated, keep, "subset to keep")
    text = ", ".join(conditions) or "listed cells"
    logger.info("%s of %s cells meet %s.", f"{kept.sum():,}", f"{adata.n_obs:,}", text)
    step = pd.DataFrame({"conditions": [text], "cells_before": adata.n_obs, "cells_after": kept.sum()})
    steps = pd.concat([adata.uns.get(keys.KEPT, {}).get("steps"), step], ignore_index=True).rename(index=str)
    return kept, Result("gate", keys.KEPT, Inputs(), content={"steps": steps})
