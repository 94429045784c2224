"""Estimate how crowded the marker space is around each cell."""

import copy as copying
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, runtime_checkable

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.background import signal_space
from timeflow.data.checksums import Inputs
from timeflow.data.formats.archive import read_archive
from timeflow.data.formats.schemas import CURVE, FLOW, REFERENCE, conformed
from timeflow.data.ignored_genes import Ignored, space_without
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import Record, Result, find_record, follows, is_current, require_fresh, store
from timeflow.data.space import named_source
from timeflow.data.values import Features, Source, read_cells
from timeflow.graph.neighbors import CellGraph
from timeflow.numerics.arrays import Floats, Seed
from timeflow.ordering.density.estimate import Density, default_steps, fit_density, neighbor_log_density
from timeflow.progress import logged, logger
from timeflow.reference.panel import Panel
from timeflow.selection.cells import by_names

if TYPE_CHECKING:
    import torch

FLOWS = ("realnvp", "maf", "nsf", "paper")
NEIGHBORS = "neighbors"
_AUTOMATIC = "automatic"  # Marks a density that an ordering made for itself. No later ordering takes it.


@runtime_checkable
class Estimator(Protocol):
    """A density estimator in the style of scikit-learn."""

    def fit(self, values: Floats, /) -> Self | None:
        """Fit to cells × features."""

    def score_samples(self, values: Floats, /) -> Floats:
        """Give each cell's log density."""


class HasFlow(Protocol):
    """What a density takes from a :class:`timeflow.Reference`."""

    @property
    def panel(self) -> Panel: ...
    @property
    def flow(self) -> dict[str, Any] | None: ...


def density(
    adata: AnnData,
    *,
    model: Literal["realnvp", "maf", "nsf", "paper"] | Estimator = "realnvp",
    density_key: str | None = None,
    reference: HasFlow | AnnData | str | os.PathLike[str] | None = None,
    steps: int | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    markers: str | Iterable[str] | None = None,
    ignore: Ignored = None,
    gene_symbols: str | None = None,
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    device: "str | torch.device" = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's log density with a normalizing flow.

    A flow is a smooth density that can be evaluated on other cells, so samples can be compared under one
    model. :func:`pseudotime` uses it if there is one, and otherwise takes a density from the neighbours.

    Parameters
    ----------
    adata
        Cells with transformed markers, or with genes. Counts are normalised by depth, and logged.
    model
        ``"realnvp"``, ``"maf"`` (masked autoregressive), ``"nsf"`` (neural spline), or any object with
        scikit-learn's ``fit`` and ``score_samples``, of which a copy is fitted. ``"paper"`` is the Real NVP
        with the size and optimiser of Liarou et al. (2025): ten couplings 256 wide, and Adamax until 15
        epochs bring no gain. It takes minutes where the default takes a second.
    density_key
        An ``obs`` column of ready log densities, such as Mellon's, to take instead of fitting.
    reference
        Take the flow's weights from a :class:`timeflow.Reference`, its file, or an AnnData with a density,
        instead of training on these cells. If that AnnData has only the neighbours' density of an ordering,
        the default flow is trained on its cells. Markers are matched and preprocessed as in :func:`project`.
    steps
        The most training steps. By default 300, or 600 for ``"maf"`` and ``"nsf"``, and fewer for small
        samples; for ``"paper"``, at least 1,000 epochs. Training stops sooner when the likelihood of held-out
        cells stops rising.
    layer
        A layer to use instead of ``X``.
    use_rep
        An ``obsm`` matrix to use instead of ``X``, such as ``"X_scvi"``. A panel is used as it is by default.
        Over 100 features are taken for genes, whose default is the space of scanpy's neighbour graph if
        there is one, and else ``"X_pca"``, which scanpy computes if need be.
    n_pcs
        The number of principal components, or of columns of `use_rep`. For genes, the default is as many
        components as carry signal.
    markers
        The markers to use, instead of all.
    ignore, gene_symbols
        As in :func:`pseudotime`.
    key_added
        The prefix of the slots written.
    rng
        A seed or generator.
    device
        The torch device on which the flow runs.
    copy
        Return a changed copy, instead of changing `adata`.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_log_density"]``
        The log densities, all finite. Constant markers do not count.
    ``uns["timeflow_density"]``
        The settings and input, and for a flow its training ``"curve"`` and its weights in ``"flow"``.
    ``layers["timeflow_markers"]``
        The values after a reference's preprocessing, if it has any. :func:`pseudotime` then uses them.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000)
    >>> tf.tl.density(adata)
    >>> adata.uns["timeflow_density"]["model"]
    'realnvp'
    """
    with logged("density"):
        named = named_source(layer, use_rep, by_names(adata, markers, gene_symbols), n_pcs)
        slots = keys.Keys(key_added)
        if reference is None:
            space = (
                signal_space(adata, named)
                if ignore is None
                else space_without(adata, named, ignore, gene_symbols, slots)
            )
            source, features = space.source, space.features
            if density_key is None:
                log_density, content = _fit(features, model, steps, rng, device)
            else:
                log_density, content = given_density(adata, density_key), {"model": "given"}
            inputs = source.inputs(features, [density_key])
            result = _result(slots, log_density, content, source, features, inputs)
            adata = space.store(adata, result, copy=copy)
        elif (model, density_key, steps) == (FLOWS[0], None, None) and markers is None and ignore is None:
            result = _transferred(adata, reference, named or Source(), slots, rng, device)
            adata = store(adata, result, copy=copy)
        else:
            raise ValueError(
                "The reference's density is used, so leave out model=, density_key=, steps=, markers= "
                "and ignore=."
            )
    return adata if copy else None


def chosen_density(adata: AnnData, slots: keys.Keys) -> Record | None:
    """Find the density that the user fitted for this prefix, or else for the default one."""
    found = (find_record(adata, own.density) for own in (slots, keys.Keys()))
    return next((record for record in found if record and _AUTOMATIC not in record.entry), None)


def stored_density(
    adata: AnnData, source: Source, features: Features, slots: keys.Keys
) -> tuple[Floats, str] | None:
    """Find the user's log densities of these features, which also serve a subset, and name their model."""
    for own in (slots, keys.Keys()):
        record = find_record(adata, own.density)
        if record is None or _AUTOMATIC in record.entry or own.log_density not in adata.obs:
            continue
        alike = record.source.layer == source.layer and set(record["features"]) == set(features.names)
        is_subset = adata.n_obs < (record.n_cells or 0)
        if alike and (follows(adata, record) if is_subset else is_current(adata, record)):
            return given_density(adata, own.log_density), record["model"]
        if alike or own == slots:
            if record.n_cells == adata.n_obs or record["model"] not in FLOWS:
                raise ValueError(
                    f"The density in obs[{own.log_density!r}] is stale: it belongs to other cells, "
                    "markers or values. Run tf.tl.density again on this input, or pass another key_added=."
                )
            logger.warning(
                "The flow in uns[%r] belongs to other cells, so it is not used. To order by a flow, "
                "run tf.tl.density on these cells first.",
                own.density,
            )
            break
    return None


def automatic_density(
    model: str,
    cells: CellGraph,
    source: Source,
    features: Features,
    slots: keys.Keys,
    rng: Seed,
    device: "str | torch.device",
) -> Result:
    """Estimate a density for an ordering that was given none: from the neighbours, or with a flow."""
    if model == NEIGHBORS:
        n_varying = int(np.count_nonzero(np.ptp(cells.points, axis=0)))
        of_points = neighbor_log_density(cells.spacing(), cells.distances.nnz / len(cells.points), n_varying)
        log_density, content = of_points[cells.distinct.points], dict[str, Any](model=model)
    else:
        logger.info("Training the flow %r. To choose another, run tf.tl.density first.", model)
        log_density, content = _fit(features, model, None, rng, device)
    inputs = source.inputs(features)
    return _result(slots, log_density, content | {_AUTOMATIC: True}, source, features, inputs)


def given_density(adata: AnnData, key: str) -> Floats:
    """Read log densities from ``obs``."""
    require_fresh(adata, ("obs", key))
    return _finite(read_numbers(adata, key), f"obs[{key!r}]")


def _fit(
    features: Features, model: str | Estimator, steps: int | None, rng: Seed, device: "str | torch.device"
) -> tuple[Floats, dict[str, Any]]:
    """Give the cells' log densities, and what there is to store about the model."""
    if isinstance(model, Estimator):
        estimator, values = copying.deepcopy(model), features.values.astype(np.float64)
        estimator.fit(values)
        log_density = np.asarray(estimator.score_samples(values), dtype=np.float64)
        name = type(model).__name__
        if log_density.shape != (len(values),):
            raise ValueError(f"{name}.score_samples must give one value a cell, not {log_density.shape}.")
        return _finite(log_density, f"{name}.score_samples"), {"model": name}
    if model not in FLOWS:
        raise ValueError(f"model must be one of {FLOWS} or have fit and score_samples, but it is {model!r}.")
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")

    steps = steps or default_steps(len(features.values), model)
    flow, curve = fit_density(features.values, model, steps, rng, device)
    content = {"curve": conformed(curve, CURVE, "curve"), "flow": conformed(flow, FLOW, "flow")}
    return flow.log_density(features.values, device), content | {"model": model, "steps": steps}


def _result(
    slots: keys.Keys,
    log_density: Floats,
    content: dict[str, Any],
    source: Source,
    features: Features,
    inputs: Inputs,
) -> Result:
    content = content | {"features": features.names}
    return Result(
        "density", slots.density, inputs, {"obs": {slots.log_density: log_density}}, content, source.to_uns()
    )


def _transferred(
    adata: AnnData,
    reference: HasFlow | AnnData | str | os.PathLike[str],
    source: Source,
    slots: keys.Keys,
    rng: Seed,
    device: "str | torch.device",
) -> Result:
    """Evaluate another sample's flow on these cells."""
    if isinstance(reference, AnnData):
        record = find_record(reference, slots.density) or find_record(reference, keys.Keys().density)
        panel, flow = (Panel.of(reference, record), record.flow) if record else (None, None)
        if record and record.entry.get("model") == NEIGHBORS:
            require_fresh(reference, ("uns", record.name))
            cells = read_cells(reference, record.source)
            panel = replace(Panel.of(reference, record), features=cells.names)
            flow = conformed(fit_density(cells.values, rng=rng, device=device)[0], FLOW, "flow")
    elif isinstance(reference, str | os.PathLike):
        stored = read_archive(Path(reference).expanduser(), REFERENCE)
        panel, flow = Panel(**stored["panel"]), stored["flow"]
    else:
        panel, flow = reference.panel, reference.flow
    if panel is None or flow is None:
        raise ValueError("The reference has no flow. Run tf.tl.density on its cells with one of the flows.")

    query = panel.prepare(adata, source.layer, source.use_rep)
    if names := list(adata.var_names[query.columns[: query.n_features]]):
        source = Source(slots.markers if query.changed else source.layer, None, tuple(names))
    features = Features(query.coordinates, names or query.names)
    log_density = Density(**flow).log_density(features.values, device)
    content = {"model": flow["model"], "flow": copying.deepcopy(flow), "transferred": True}
    result = _result(slots, log_density, content, source, features, query.inputs)
    layers = {slots.markers: query.as_layer(adata.n_vars)} if query.changed else {}
    return replace(result, slots={**result.slots, "layers": layers})


def _finite(log_density: Floats, origin: str) -> Floats:
    if n_bad := np.count_nonzero(~np.isfinite(log_density)):
        raise ValueError(
            f"{origin} gives NaN or infinite log densities for {n_bad:,} cells. All must be finite."
        )
    return log_density
