"""Estimate how crowded the marker space is around each cell."""

import copy as copying
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, runtime_checkable

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.columns import read_numbers
from timeflow.access.fitted import origin_record, read_cells
from timeflow.access.inputs import Features, Source
from timeflow.access.outputs import Results, store, writable
from timeflow.core.arrays import Floats, Seed
from timeflow.progress import logged

if TYPE_CHECKING:
    import torch

    from timeflow.cohort import Reference

FLOWS = ("realnvp", "maf", "nsf")


@runtime_checkable
class Estimator(Protocol):
    """A density estimator in the style of scikit-learn."""

    def fit(self, values: Floats, /) -> Self | None:
        """Fit to cells × features."""

    def score_samples(self, values: Floats, /) -> Floats:
        """Give each cell's log density."""


def density(
    adata: AnnData,
    *,
    model: Literal["realnvp", "maf", "nsf"] | Estimator = "realnvp",
    density_key: str | None = None,
    reference: "Reference | AnnData | str | os.PathLike[str] | None" = None,
    steps: int | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    markers: str | Iterable[str] | None = None,
    key_added: str = keys.TIMEFLOW,
    rng: Seed = 0,
    device: "str | torch.device" = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's log density with a normalizing flow.

    Parameters
    ----------
    adata
        Cells with transformed markers, or with principal components in `use_rep`.
    model
        ``"realnvp"``, ``"maf"`` (masked autoregressive), ``"nsf"`` (neural spline), or any object with
        scikit-learn's ``fit`` and ``score_samples``, of which a copy is fitted.
    density_key
        An ``obs`` column of ready log densities, such as Mellon's, to take instead of fitting.
    reference
        Take the flow's weights from a :class:`timeflow.Reference`, its file, or an AnnData with a density,
        instead of training. Markers are matched and preprocessed as in :func:`project`.
    steps
        The most training steps: by default 600, or fewer below 40,000 cells. Training stops sooner
        when the likelihood of held-out cells stops rising.
    layer
        A layer to use instead of ``X``.
    use_rep
        An ``obsm`` matrix to use instead of ``X``, such as ``"X_pca"``.
    markers
        The markers to use, instead of all.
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
    with logged("density") as written:
        source = Source.of(layer, use_rep, markers)
        slots = keys.Keys(key_added)
        if reference is not None:
            if (model, density_key, steps, markers) != (FLOWS[0], None, None, None):
                raise ValueError(
                    "The reference's density is used, so leave out model=, density_key=, steps= and markers=."
                )
            results = _transferred(adata, reference, source, slots, device)
        else:
            features = read_cells(adata, source)
            if density_key is None:
                log_density, record = fit(features, model, steps, np.random.default_rng(rng), device)
            else:
                log_density, record = given_density(adata, density_key), {"model": "given"}
            results = density_results(slots, log_density, record, source, features)
        adata = writable(adata, copy)
        written += store(adata, results)
    return adata if copy else None


def fit(
    features: Features,
    model: str | Estimator,
    steps: int | None,
    rng: np.random.Generator,
    device: "str | torch.device",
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
    # Imported here, so that densities from other sources do not wait for torch.
    from timeflow.core.density.estimate import default_steps, fit_density

    steps = steps or default_steps(len(features.values))
    flow, curve = fit_density(features.values, model, steps, rng, device)
    record = {"model": model, "steps": steps, "curve": asdict(curve), "flow": flow.to_arrays()}
    return flow.log_density(features.values, device), record


def given_density(adata: AnnData, key: str) -> Floats:
    """Read log densities from ``obs``."""
    return _finite(read_numbers(adata, key), f"obs[{key!r}]")


def density_results(
    slots: keys.Keys, log_density: Floats, record: dict[str, Any], source: Source, features: Features
) -> Results:
    """Lay a density out in its slots."""
    return {
        "obs": {slots.log_density: log_density},
        "uns": {slots.density: record | origin_record(source, features)},
    }


def _transferred(
    adata: AnnData,
    reference: "Reference | AnnData | str | os.PathLike[str]",
    source: Source,
    slots: keys.Keys,
    device: "str | torch.device",
) -> Results:
    """Evaluate another sample's flow on these cells."""
    from timeflow.cohort._panel import Panel
    from timeflow.cohort._reference import as_reference
    from timeflow.core.density.estimate import Density

    if isinstance(reference, AnnData):
        stored = reference.uns.get(slots.density, reference.uns.get(keys.Keys().density, {}))
        flow = stored.get("flow")
    else:
        reference = as_reference(reference)
        flow = reference.flow
    if flow is None:
        raise ValueError("The reference has no flow. Run tf.tl.density on its cells with one of the flows.")
    panel = Panel.of(reference, stored) if isinstance(reference, AnnData) else reference.panel
    query = panel.prepare(adata, source.layer, source.use_rep)
    names = list(adata.var_names[query.columns[: query.n_features]])
    if names:
        source = Source(slots.markers if query.changed else source.layer, None, tuple(names))
    features = Features(query.coordinates, names or query.names)
    log_density = Density.from_arrays(flow).log_density(features.values, device)
    record = {"model": flow["model"], "flow": copying.deepcopy(flow), "transferred": True}
    layers = {slots.markers: query.as_layer(adata.n_vars)} if query.changed else {}
    return {**density_results(slots, log_density, record, source, features), "layers": layers}


def _finite(log_density: Floats, origin: str) -> Floats:
    if n_bad := np.count_nonzero(~np.isfinite(log_density)):
        raise ValueError(
            f"{origin} gives NaN or infinite log densities for {n_bad:,} cells. All must be finite."
        )
    return log_density
