"""Preprocess new files exactly as others were."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import var_channels
from timeflow.access.inputs import dense
from timeflow.access.markers import find_markers, match_panel
from timeflow.access.steps import Steps, same_record, steps_done
from timeflow.core.arrays import Ints
from timeflow.cytometry.channels import SIGNALS
from timeflow.pp._align import Align
from timeflow.pp._align_genes import AlignGenes
from timeflow.pp._cell_sizes import CellSizes
from timeflow.pp._clean import Clean
from timeflow.pp._compensate import Compensate
from timeflow.pp._scale import Scale
from timeflow.pp._steps import Draft, Step
from timeflow.pp._transform import Transform
from timeflow.progress import logged

STEPS: dict[str, type[Step]] = {
    kind.name: kind for kind in (Clean, Compensate, Transform, Align, AlignGenes, Scale, CellSizes)
}


def replay(
    adata: AnnData, source: AnnData | Mapping[str, Any], *, markers: Iterable[str] | None = None
) -> AnnData:
    """Preprocess new cells with the parameters that were recorded for others.

    Each step is applied exactly once. One that `adata` has had with the same parameters is not repeated,
    and one that it has had with other parameters is an error. If the source's files were compensated
    with their own matrices, so are the new ones. Cell sizes are estimated anew.

    Parameters
    ----------
    adata
        The new cells. They are not changed.
    source
        A preprocessed AnnData, or its ``uns["timeflow_pp"]``.
    markers
        The source's markers to keep. By default all of them, and `adata` must have each.

    Returns
    -------
    A new AnnData with those markers, in that order and under the source's names, and with the
    steps in ``uns["timeflow_pp"]``.

    Examples
    --------
    >>> healthy = tf.pp.scale(tf.datasets.simulated_marrow(1_000), copy=True)
    >>> patient = tf.pp.replay(tf.datasets.simulated_marrow(500, patient=1), healthy)
    >>> bool((tf.pp.replay(patient, healthy).X == patient.X).all())
    True
    """
    steps, panel = read_source(source)
    panel = panel or list(adata.var_names)
    names = panel if markers is None else [panel[i] for i in find_markers(markers, panel)]
    with logged("replay"):
        columns = np.array(match_panel(names, list(adata.var_names)))
        result = replayed(adata, steps, names, columns).commit(copy=True)
        assert result is not None
        result._inplace_subset_var(columns)
        result.X, result.var_names = dense(result.X), names
        return result


def replayed(adata: AnnData, steps: Steps, names: list[str], columns: Ints) -> Draft:
    """Apply those of the `steps` that the cells lack to their `columns`, which the steps know by `names`."""
    draft = Draft(adata)
    wanted = _for_markers(steps, names)
    renamed = {draft.names[column]: name for column, name in zip(columns, names, strict=True)}
    for name, done in _for_markers(draft.steps, list(renamed)).items():
        if not same_record(done.effect, wanted[name].effect if name in wanted else {}):
            raise ValueError(
                f"The new cells have had tf.pp.{name} with other parameters than the source. "
                "Read their files again, and leave all preprocessing to the replay."
            )
        # From here on, the markers go by the source's names.
        draft.steps[name] = done.parameters | (
            {"markers": [renamed[own] for own in done.parameters["markers"]]}
            if "markers" in done.parameters
            else {}
        )
    for column, name in zip(columns, names, strict=True):
        draft.names[column] = name
    for name, step in wanted.items():
        if name not in draft.steps and (own := step.adapted(draft)):
            draft.apply(own)
    return draft


def _for_markers(steps: Steps, names: list[str]) -> dict[str, Step]:
    if unknown := sorted(steps.keys() - STEPS.keys()):
        raise ValueError(f"This timeflow does not know the steps {unknown}. Upgrade timeflow.")
    return {name: STEPS[name](parameters).for_markers(names) for name, parameters in steps.items()}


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
