"""What the preprocessing steps share: working on a copy of the values, and keeping the record."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import MASS, FileRecord, Steps, read_steps, record_lost, steps_to_uns
from timeflow.access.inputs import dense, expression, require_cells
from timeflow.access.outputs import store, writable
from timeflow.core.arrays import Floats
from timeflow.cytometry.value_scale import AMBIGUOUS, LINEAR, TRANSFORMED
from timeflow.progress import logger


def steps_done(adata: AnnData) -> Steps:
    """Read the steps that were applied so far."""
    return read_steps(adata.uns.get(keys.PREPROCESSING))


def own_values(adata: AnnData) -> Floats:
    """Copy ``X``, so that a step that fails has changed nothing."""
    require_cells(adata)
    matrix = expression(adata)
    values = dense(matrix)
    return values.copy() if isinstance(matrix, np.ndarray) and np.shares_memory(values, matrix) else values


def shared_scale(files: list[FileRecord]) -> str:
    """Get the scale that all files are on, or ask for it."""
    by_scale = {file.scale: file for file in reversed(files)}
    if doubtful := by_scale.get(AMBIGUOUS):
        raise ValueError(
            f"It is not clear whether {doubtful.name} was transformed already: {doubtful.evidence}. "
            'Say which it is with scale="linear" or scale="transformed".'
        )
    if len(by_scale) > 1:
        linear, transformed = by_scale[LINEAR], by_scale[TRANSFORMED]
        raise ValueError(
            f"{linear.name} is linear ({linear.evidence}), but {transformed.name} is transformed "
            f"({transformed.evidence}). Export all files alike, or pass scale= if they are."
        )
    return files[0].scale


def require_record(adata: AnnData, files: list[FileRecord], needed: str, cure: str) -> None:
    """Stop a step that would have to guess what the files' keywords said."""
    if record_lost(adata) and any(file.instrument != MASS and file.scale != TRANSFORMED for file in files):
        raise ValueError(
            f"These cells have lost uns[{keys.FILES!r}], which says {needed}. anndata.concat drops it. "
            f"Read the files together, as in tf.read([first, second]), or {cure}."
        )


def skip(adata: AnnData, reason: str, copy: bool) -> AnnData | None:
    """End a step that has nothing to do."""
    logger.warning("%s Nothing was changed.", reason)
    return writable(adata, copy) if copy else None


def commit(
    adata: AnnData,
    step: str,
    parameters: Mapping[str, Any],
    values: Floats | None,
    copy: bool,
    obs: Mapping[str, Floats] | None = None,
) -> tuple[AnnData, list[str]]:
    """Store a step's values, if it changed any, and its parameters. Also name the slots written."""
    if adata.isbacked and not copy:
        raise ValueError(
            "The values of a backed file cannot be replaced. Pass copy=True, or use to_memory()."
        )
    record = steps_to_uns(steps_done(adata) | {step: dict(parameters)})
    adata = writable(adata, copy)
    written = store(adata, {"obs": obs or {}, "uns": {keys.PREPROCESSING: record}})
    if values is None:
        return adata, written
    adata.X = values
    tools = keys.Keys()
    fitted = (tools.prefix, tools.density, tools.trends, tools.compare, keys.DELOREAN)
    if stale := [key for key in fitted if key in adata.uns]:
        logger.warning(
            "The results in uns%s come from the values before this step. Compute them again.", stale
        )
    return adata, ["X", *written]
