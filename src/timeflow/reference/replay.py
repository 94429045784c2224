"""Preprocess new cells exactly as others were."""

from collections.abc import Mapping
from typing import Any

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
from timeflow.data.provenance import Steps, kind_of, same_record, steps_done, value_steps, var_channels
from timeflow.data.steps import Draft, Step
from timeflow.numerics.arrays import Ints
from timeflow.panel.channels import SIGNALS
from timeflow.progress import logger
from timeflow.selection.keep import Keep

STEPS: dict[str, type[Step]] = {
    kind.name: kind
    for kind in (PanelTable, Gate, Keep, Clean, Compensate, Transform, Align, AlignGenes, Scale, CellSizes)
}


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
