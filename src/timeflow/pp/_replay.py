"""Preprocess new files exactly as others were."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from timeflow.data.slots import dense
from timeflow.data.steps import Draft
from timeflow.panel.matching import find_markers, match_panel
from timeflow.progress import logged
from timeflow.reference.replay import read_source, replay_panel, replay_steps, with_panel


def replay(
    adata: AnnData, source: AnnData | Mapping[str, Any], *, markers: Iterable[str] | None = None
) -> AnnData:
    """Preprocess new cells with the parameters that were recorded for others.

    Each step is applied exactly once. One that `adata` has had with the same parameters is not repeated,
    and one that it has had with other parameters is an error. If the source's files were compensated
    with their own matrices, so are the new ones. Cell sizes are estimated anew.

    A panel table, gates, and the gates and thresholds of ``keep=`` are replayed too, unless `adata` has had
    its own. Cells that were kept by name, mask or label choose no new cells.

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
    with logged("replay"):
        replay_panel(draft := Draft(with_panel(adata, steps, panel)), steps)
        panel = panel or list(draft.names)
        names = panel if markers is None else [panel[i] for i in find_markers(markers, panel)]
        columns = np.array(match_panel(names, draft.names))
        replay_steps(draft, steps, names, columns)
        if not draft.kept.any():
            raise ValueError("Cleaning and gating leave none of these cells. Check the files and the gates.")
        result = draft.commit(copy=True)
        assert result is not None
        result._inplace_subset_var(columns)
        result.X, result.var_names = dense(result.X), names
        return result
