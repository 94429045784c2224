"""Preprocess new files exactly as others were."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.files import Steps, read_files, read_steps, same_record, steps_to_uns, var_channels
from timeflow.access.markers import find_markers, match_panel
from timeflow.access.outputs import writable
from timeflow.cytometry.channels import SIGNALS
from timeflow.cytometry.value_scale import LINEAR, TRANSFORMED
from timeflow.pp._compensate import compensate
from timeflow.pp._scale import apply_scale
from timeflow.pp._steps import own_values, shared_scale, steps_done
from timeflow.pp._transform import apply_transform
from timeflow.progress import logged

_PER_MARKER = ("cofactor", "t", "w", "m", "a", "low", "high")


def replay(
    adata: AnnData, source: AnnData | Mapping[str, Any], *, markers: Iterable[str] | None = None
) -> AnnData:
    """Preprocess new cells with the parameters that were recorded for others.

    Each step is applied exactly once. One that `adata` has had with the same parameters is not repeated,
    and one that it has had with other parameters is an error. If the source's files were compensated
    with their own matrices, so are the new ones.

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
    steps, panel = _read_source(source)
    panel = panel or list(adata.var_names)
    names = panel if markers is None else [panel[i] for i in find_markers(markers, panel)]
    steps = {step: _restricted(parameters, names) for step, parameters in steps.items()}
    columns = match_panel(names, list(adata.var_names))
    done = {step: _restricted(p, list(adata.var_names[columns])) for step, p in steps_done(adata).items()}
    pending = _pending(adata, steps, done)

    with logged("replay") as written:
        if "compensate" in pending:
            given = steps["compensate"]
            matrix = pd.DataFrame(given["matrix"], columns=given["detectors"]) if "matrix" in given else None
            adata = compensate(adata, matrix, copy=True)
            done |= steps_done(adata)
        result = writable(adata[:, columns], copy=True)
        result.var_names = names
        values = own_values(result)
        if "transform" in pending and steps["transform"]["method"] != "none":
            transformed = pd.Index(names).get_indexer(steps["transform"]["markers"])
            apply_transform(values, transformed, steps["transform"])
        if "scale" in pending:
            apply_scale(values, steps["scale"])
        result.X = values
        own = {"compensate": done["compensate"]} if "compensate" in done else {}
        result.uns[keys.PREPROCESSING] = steps_to_uns(own | steps | own)
        written.append(f"a copy after {pending or 'no further steps'}")
    return result


def _read_source(source: AnnData | Mapping[str, Any]) -> tuple[Steps, list[str]]:
    """Read the steps and the markers. A record of compensation alone names no markers."""
    if isinstance(source, AnnData) and keys.PREPROCESSING not in source.uns:
        raise ValueError("The source has no recorded preprocessing. Run the steps of tf.pp on it first.")
    steps = steps_done(source) if isinstance(source, AnnData) else read_steps(source)
    if foreign := sorted(steps.keys() - {"compensate", "transform", "scale"}):
        raise ValueError(f"The source had {foreign}, which depends on its cells and cannot be replayed.")
    recorded = next((list(p["markers"]) for p in reversed(steps.values()) if "markers" in p), [])
    if not isinstance(source, AnnData):
        return steps, recorded
    treated = [c.name for c in var_channels(source) if c.kind in SIGNALS or "scale" in steps]
    if recorded and (renamed := [name for name in treated if name not in recorded]):
        raise ValueError(
            f"The source's {renamed} got their names after preprocessing. Rename them before it."
        )
    return steps, list(source.var_names)


def _restricted(parameters: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Keep the parameters of these markers, in this order."""
    if "markers" not in parameters:
        return parameters
    rows = pd.Index(parameters["markers"]).get_indexer(names)
    rows = rows[rows >= 0]
    kept = {key: np.asarray(parameters[key])[rows] for key in _PER_MARKER if key in parameters}
    return parameters | kept | {"markers": [str(parameters["markers"][row]) for row in rows]}


def _pending(adata: AnnData, steps: Steps, done: Steps) -> list[str]:
    """List the steps still to apply, after checking that those applied so far are the source's."""
    for step, parameters in done.items():
        ours, theirs = (_effect(p) for p in (parameters, steps.get(step, {})))
        if not same_record(ours, theirs):
            raise ValueError(
                f"The new cells have had tf.pp.{step} with other parameters than the source. "
                "Read their files again, and leave all preprocessing to the replay."
            )
    changes_values = steps.get("transform", {}).get("method", "none") != "none"
    if done.keys() & {"transform", "scale"}:
        if changes_values and "transform" not in done:
            raise ValueError("The new cells were scaled without the source's transform. Read them again.")
        return [step for step in steps if step not in done and step != "compensate"]

    files = read_files(adata)
    needed = LINEAR if changes_values else TRANSFORMED
    if (steps.keys() - {"compensate"}) and shared_scale(files) != needed:
        raise ValueError(
            f"The source's files were {needed}, but {files[0].name} is {files[0].scale}: "
            f"{files[0].evidence}. Export it as they were, or read it with scale= if it is."
        )
    return [step for step in steps if step not in done]


def _effect(parameters: dict[str, Any]) -> dict[str, Any]:
    """Leave out what does not change the values."""
    if parameters.get("method") == "none":
        return {}
    return {key: value for key, value in parameters.items() if key != "markers"}
