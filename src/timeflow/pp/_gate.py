"""Apply the gates of a workspace, and keep the cells that a user chooses."""

import os
from pathlib import Path

from anndata import AnnData

from timeflow.cytometry.gating.step import Gate
from timeflow.data.steps import Draft
from timeflow.progress import logged
from timeflow.selection.cells import Cells
from timeflow.selection.keep import Keep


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
    A workspace's matrices become those that :func:`compensate` uses. A gate that cannot be applied is
    skipped with a warning, and asking for it is an error.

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
        ``not`` and ``!=`` leave cells out, as in ``"not CD3 high, timeflow_lineage != NK"``, and
        ``"lineage = NK"`` keeps one lineage from the root to its end.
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
        The table ``"counts"``: each file's events in each gate, beside FlowJo's own count. The table
        ``"skipped"``, if there is one, names the other gates and gives the reasons.
    ``uns["timeflow_kept"]``
        The table ``"steps"``: the conditions of each `keep`, and the cells before and after it.
    ``uns["timeflow_pp"]``
        The steps ``"gate"`` and ``"keep"``, which :func:`replay` and references repeat on new files.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> tf.pp.gate(adata, keep="CD71 high, CD235a > 0.5")
    >>> list(adata.obs["stage"].unique())
    ['Erythroid mature']
    """
    draft = Draft(adata)
    if gates is None and (keep is None or template is not None):
        raise ValueError('Give a file of gates, or conditions such as keep="CD45 > 1000, CD3 low".')
    with logged("gate"):
        if gates is not None:
            draft.apply(Gate.fit(draft, Path(gates).expanduser(), template))
        if keep is not None:
            draft.apply(Keep.fit(draft, keep))
        return draft.commit(copy)
