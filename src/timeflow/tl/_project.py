"""Place new cells on a reference."""

from typing import Literal

from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import as_measured
from timeflow.data.design import Design, only
from timeflow.data.provenance import forget_folders
from timeflow.data.records import Result, ordering_column, store
from timeflow.data.slots import require_cells
from timeflow.numerics.arrays import Mask
from timeflow.progress import logged
from timeflow.reference.caveats import projection_caveats
from timeflow.reference.course import CourseReference, place_on_course
from timeflow.tl.reference import AnyReference, Reference, loaded


def project(
    adata: AnnData,
    reference: AnyReference,
    *,
    capture_key: str | Literal[False] | None = None,
    sample_key: str | None = None,
    align: bool | None = None,
    max_novelty: float = 1.0,
    layer: str | None = None,
    use_rep: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Place cells on a reference's pseudotime and lineages, and score how unlike its cells they are.

    Markers are matched by name. They get those steps of the reference's preprocessing that they have not
    had, so pass files as :func:`timeflow.read` gives them. ``X`` keeps its values, but gets the names of
    the reference's panel table, and any of its markers that were set aside. A sample may lack up to a third
    of the markers. Warnings name the samples whose staining has shifted, and describe novel cells.

    On a time course, cells need all of its fitted genes, and get ``obs["delorean_pseudotime"]`` with its
    interval, their novelty and any lineages. `sample_key` and `align` do not apply.

    Parameters
    ----------
    adata
        The new cells.
    reference
        A :class:`timeflow.Reference`, or its file.
    capture_key
        For a time course, the ``obs`` column of the new cells' capture times, which may be missing for some.
        By default the course's own column, if they have it. False places all cells by expression alone.
    sample_key
        The ``obs`` column of samples, each of which has its staining checked.
        By default ``"sample"``, if there is one.
    align
        Whether to match each sample's staining to the reference before its cells are placed. By default this
        is done for markers, and not for an embedding. The values that are stored and tested stay as measured.
    max_novelty
        Cells above this novelty are flagged, and a population of them that is far from the reference in more
        than one marker gets no time and no lineage. ``np.inf`` gives every cell one.
    layer
        A layer to use instead of ``X``. It is not preprocessed.
    use_rep
        For a reference made from an embedding, the ``obsm`` matrix with these cells in that same space.
    key_added
        The prefix of the slots written: by default ``"timeflow"``, or ``"delorean"`` on a time course. An
        earlier ordering with this prefix is replaced.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_pseudotime"]``, and the other ``obs`` columns of :func:`pseudotime`
        On the reference's scale. The numbers are NaN for foreign cells, and for events that the
        reference's cleaning or gates would remove.
    ``obs["timeflow_lineage"]``, ``obsm["timeflow_fate_probabilities"]``, ``obsm["timeflow_branch_masks"]``
        If the reference has lineages. Their tree is in ``uns["timeflow_lineages"]``.
    ``obs["timeflow_novelty"]``, ``obs["timeflow_novel"]``
        The distance from the reference, of whose own cells 1% exceed 1, and whether it is over `max_novelty`.
    ``obs["timeflow_foreign"]``
        The novel cells that are kept off the trajectory, such as blasts.
    ``layers["timeflow_markers"]``
        The measured values, if they were preprocessed. Markers that the reference lacks are NaN.
    ``uns["timeflow_projection"]``
        The table ``"samples"``, with each one's shares of novel and of foreign cells, the markers that set
        those apart, and its shifted and lacking markers. The table ``"staining"``, with each marker's
        ``shift``, and the ``gain`` and ``offset`` that come nearest to its alignment.

    Examples
    --------
    >>> healthy = tf.datasets.simulated_marrow(2_000)
    >>> tf.tl.pseudotime(healthy, root={"stage": "HSC"})
    >>> patient = tf.datasets.simulated_marrow(1_000, patient=1, rng=1)
    >>> tf.tl.project(patient, tf.Reference.from_adata(healthy))
    >>> bool(patient.obs["timeflow_pseudotime"].corr(patient.obs["true_time"]) > 0.9)
    True
    """
    with logged("project"):
        check_max_novelty(max_novelty)
        if isinstance(reference := loaded(reference), CourseReference):
            prefix = key_added or keys.DELOREAN
            results = place_on_course(adata, reference, prefix, capture_key, max_novelty, layer, use_rep)
        elif capture_key:
            raise ValueError(
                "The reference is a snapshot, which has no capture times. Leave out capture_key=."
            )
        else:
            slots = keys.Keys(key_added or keys.TIMEFLOW)
            cells = adata if layer or use_rep else reference.panel.completed(adata)
            results = place(cells, reference, slots, align, max_novelty, sample_key, layer, use_rep)
            if copy:
                adata = cells
            elif cells is not adata:
                adata._init_as_actual(cells)
        adata = store(adata, *results, copy=copy)
        forget_folders(adata)
    return adata if copy else None


def place(
    adata: AnnData,
    reference: Reference,
    slots: keys.Keys,
    align: bool | None,
    max_novelty: float,
    sample_key: str | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    *,
    clean: bool = True,
    chosen: Mask | bool = True,
) -> list[Result]:
    """Give the projection, and any lineages. Only `chosen` cells are placed, and each sample by itself."""
    require_cells(adata)
    align = reference.panel.is_stained if align is None else bool(align)
    measured = adata if layer or use_rep else as_measured(adata)
    # Cells that the caller has chosen do not get the reference's gates too.
    panel = reference.panel.as_measured(clean=clean, keep=chosen is True)
    query = panel.prepare(measured, layer, use_rep, partial=True)
    features = query.names[: query.n_features]
    reference.placer.require_enough(features, "The new cells lack")
    if (left_out := ~(query.kept & chosen)).all():
        raise ValueError("Cleaning and gating leave none of these cells. Check the files and the gates.")
    samples = only(Design(adata).samples(sample_key), ~left_out)
    doubts = list(query.doubts)
    found = reference.placer.place(query.coordinates, features, samples, align, max_novelty)

    obs, lineages = reference.landmarks.inherit(
        found.neighbors, found.foreign | left_out, slots, adata.obs_names
    )
    obs |= {slots.novelty: found.novelty, slots.novel: found.novel, slots.foreign: found.foreign}
    obs[slots.ordering] = ordering_column(reference.identity, adata.n_obs)
    # The verdict of the cleaning says why a cell was left out.
    placed = {"obs": obs | {key: own for key, own in query.obs.items() if key.startswith(keys.TIMEFLOW)}}
    if query.changed and len(query.columns):
        layer = slots.markers
        placed["layers"] = {layer: query.as_layer(adata.n_vars)}
    content = {
        "reference": reference.identity,
        "aligned": align,
        "max_novelty": float(max_novelty),
        "markers": list(adata.var_names[query.columns]),
        "reference_markers": query.names[: len(query.columns)],
        "samples": found.samples,
        "staining": found.staining,
    }
    params = {"align": align, "max_novelty": float(max_novelty), "sample_key": sample_key}
    content |= {"layer": layer} if layer else {}
    if "layers" in placed:
        own_names = dict(zip(query.names, adata.var_names[query.columns], strict=True))
        content["units"] = panel.units.renamed(own_names).text
    doubts += projection_caveats(found.samples, align)
    return [Result("project", slots.projection, query.inputs, placed, content, params, doubts), *lineages]


def check_max_novelty(max_novelty: float) -> None:
    """Refuse a limit that no cell could meet."""
    if not max_novelty > 0:
        raise ValueError(f"max_novelty must be above 0, not {max_novelty}.")
