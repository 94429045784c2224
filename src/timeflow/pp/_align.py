"""Remove differences in staining between batches."""

from collections.abc import Iterable

from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import Align, read_alignment
from timeflow.data.design import Design
from timeflow.data.slots import column_names
from timeflow.data.steps import Draft, require_one_alignment, skip
from timeflow.data.values import Source, read_features
from timeflow.progress import logged
from timeflow.selection.cells import Cells


def align(
    adata: AnnData,
    batch_key: str = keys.BATCH,
    *,
    anchors: Cells | None = None,
    remove_anchors: bool = False,
    protect: str | Iterable[str] | None = None,
    target: str | int | None = None,
    markers: str | Iterable[str] | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Remove differences in staining between batches.

    Cells are compared with their like in the other batches, and each marker of each batch gets the rising
    curve that makes them agree. A batch that has another mix of populations, or lacks some, is not moved for
    that. Run it after :func:`transform` and before :func:`scale`. A second call changes nothing.

    A stain that has failed in a batch is named in a doubt, and left out of that batch's alignment. The marker
    gets the role ``"state"``, so that it does not steer the ordering.

    Parameters
    ----------
    adata
        Transformed values.
    batch_key
        The ``obs`` column that says which cells were stained and measured together.
    anchors
        The cells of a control that was run in every batch, such as ``{"kind": "control"}``, or a boolean
        mask. Only these are then compared, and each population gets its own correction, as in CytoNorm.
        They are then set aside: they supply no root and no healthy range, and are not tested as samples.
    remove_anchors
        Remove the anchors, instead of flagging them.
    protect
        One or more ``obs`` columns, such as the diagnosis. Cells are compared only with those of the same
        condition, so that differences between conditions stay. Anchors protect all conditions by themselves.
    target
        A batch to leave as it is, and to bring the others to. By default, all go to their average.
    markers
        The markers to compare and to correct. By default all.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X``, keeps the values from before in ``layers["timeflow_unaligned"]``, and writes the
    corrections to ``uns["timeflow_pp"]["align"]``. ``obs["timeflow_anchor"]`` flags the anchors. Set it to
    ``False`` for those that are samples of the study too.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(2_000)
    >>> adata.obs["batch"] = ["Monday", "Friday"] * 1_000
    >>> adata.X[::2] += 0.1
    >>> tf.pp.align(adata, batch_key="batch")
    >>> bool(abs(adata.X[::2].mean() - adata.X[1::2].mean()) < 0.01)
    True
    """
    protected = column_names(protect)
    goal = "" if target is None else str(target)
    features = read_features(adata, Source.of(None, None, markers))
    batches = Design(adata).batches(batch_key)
    require_one_alignment(adata, "align_genes")
    if (done := read_alignment(adata)) is not None:
        same_markers = markers is None or set(features.names) == set(done.markers)
        settings = (done.batch_key, done.anchored, done.protected, done.goal)
        if not same_markers or settings != (batch_key, anchors is not None, protected, goal):
            raise ValueError(
                f"The cells are aligned already, by obs[{done.batch_key!r}] and with other settings. "
                "Read the files again to align them in another way."
            )
        return skip(adata, "The batches are aligned already.", copy)
    if len(batches.categories) == 1:
        return skip(adata, f"obs[{batch_key!r}] names only one batch.", copy)
    with logged("align"):
        draft = Draft(adata)
        step = Align.fit(draft, features, batches, batch_key, anchors, protected, goal, remove_anchors)
        draft.layers[keys.UNALIGNED] = draft.values.copy()
        return draft.apply(step).commit(copy)
