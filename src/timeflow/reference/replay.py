"""Preprocess new cells exactly as others were."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.batches.genes import AlignGenes
from timeflow.batches.step import Align
from timeflow.course.cell_sizes import CellSizes
from timeflow.cytometry.cleaning.step import Clean
from timeflow.cytometry.compensation import Compensate
from timeflow.cytometry.files.events import PanelTable
from timeflow.cytometry.gating.step import Gate
from timeflow.cytometry.scaling import Scale, Transform
from timeflow.data.provenance import (
    Steps,
    kind_of,
    obs_channels,
    same_record,
    steps_done,
    value_steps,
    var_channels,
)
from timeflow.data.slots import dense
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Ints
from timeflow.panel.channels import SIGNALS
from timeflow.panel.markers import TYPE, short_names
from timeflow.progress import logger
from timeflow.selection.keep import Keep

STEPS: dict[str, type[Step]] = {
    kind.name: kind
    for kind in (PanelTable, Gate, Keep, Clean, Compensate, Transform, Align, AlignGenes, Scale, CellSizes)
}


def with_panel(adata: AnnData, steps: Steps, markers: Collection[str]) -> AnnData:
    """Give new cells as if they had been read with the source's panel table and `markers`, or else `adata`.

    Reading sets scatter aside, and a marker on a detector that is named after a viability dye. Cells that
    have gone past compensation stay as they are, since what was set aside has not.
    """
    done = steps_done(adata)
    if value_steps(done).keys() - {Compensate.name} or adata.X is None or adata.isbacked:
        return adata
    if adata.raw is not None or adata.layers or adata.varm or adata.varp:
        return adata
    table = PanelTable(steps[PanelTable.name]) if PanelTable.name in steps.keys() - done.keys() else None
    aside = [c for c in obs_channels(adata) if (table.row(c)[0] if table else c.name) in markers]
    if not (aside or table):
        return adata
    names = [channel.name for channel in aside]
    added = pd.DataFrame({keys.CHANNEL: [channel.detector for channel in aside], keys.ROLE: TYPE}, names)
    cells = AnnData(
        np.hstack([dense(adata.X), adata.obs[names].to_numpy(np.float32)]),
        adata.obs.drop(columns=names),
        pd.concat([adata.var, added.filter(adata.var.columns)]) if aside else adata.var.copy(),
        deepcopy(dict(adata.uns)),
        obsm=dict(adata.obsm),
        obsp=dict(adata.obsp),
    )
    replay_panel(draft := Draft(cells), steps)
    if table:
        draft.commit(copy=False)
    cells.var_names = cells.var[keys.MARKER] = draft.names
    cells.var[keys.SHORT_NAME] = short_names(draft.names)
    return cells


def replay_panel(draft: Draft, steps: Steps) -> None:
    """Start a replay with the source's panel table, by whose names its markers are then found."""
    if PanelTable.name in steps and PanelTable.name not in draft.steps:
        draft.apply(PanelTable(steps[PanelTable.name]))


def replay_steps(draft: Draft, steps: Steps, names: list[str], columns: Ints) -> None:
    """Apply those of the `steps` that the cells lack to their `columns`, which the steps know by `names`."""
    wanted = _for_markers(steps, names)
    renamed = dict(zip(draft.adata.var_names[columns], names, strict=True))
    for name, done in _for_markers(draft.steps, list(renamed)).items():
        if value_steps(steps) and not same_record(done.effect, wanted[name].effect if name in wanted else {}):
            raise ValueError(
                f"The new cells have had tf.pp.{name} with other parameters than the source. "
                "Read their files again, and leave all preprocessing to the replay."
            )
        # From here on, the markers go by the source's names.
        if "markers" in done.parameters:
            draft.steps[name] = done.parameters | {
                "markers": [renamed[own] for own in done.parameters["markers"]]
            }
    for column, name in zip(columns, names, strict=True):
        draft.names[column] = name
    # Each choice of cells decides for itself whether the new cells have made their own.
    lacking = [
        step for name, step in wanted.items() if isinstance(step, Gate | Keep) or name not in draft.steps
    ]
    for step in lacking:
        if own := step.adapted(draft):
            draft.apply(own)
    if replayed := [name for name in draft.steps if name not in steps_done(draft.adata)]:
        logger.info("Replayed on the new cells: %s.", ", ".join(replayed))


def _for_markers(steps: Steps, names: list[str]) -> dict[str, Step]:
    if unknown := sorted(set(map(kind_of, steps)) - STEPS.keys()):
        raise ValueError(f"This timeflow does not know the steps {unknown}. Upgrade timeflow.")
    return {name: STEPS[kind_of(name)](parameters).for_markers(names) for name, parameters in steps.items()}


def read_source(source: AnnData | Mapping[str, Any]) -> tuple[Steps, list[str]]:
    """Read the steps and the markers. A record of compensation alone names no markers."""
    if isinstance(source, AnnData) and keys.PREPROCESSING not in source.uns:
        raise ValueError("The source has no recorded preprocessing. Run the steps of tf.pp on it first.")
    steps = steps_done(source)
    recorded = next(
        ([*p["markers"], *p.get("unchanged", [])] for p in reversed(steps.values()) if "markers" in p), []
    )
    if not isinstance(source, AnnData):
        return steps, recorded
    treated = [c.name for c in var_channels(source) if c.kind in SIGNALS or "scale" in steps]
    known = set(recorded)
    if known and (renamed := [name for name in treated if name not in known]):
        raise ValueError(
            f"The source's {renamed[:10]} got their names after preprocessing. Rename them before it."
        )
    return steps, list(source.var_names)
