"""Find the density that an ordering uses, or fit one."""

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.access.fitted import is_current, recorded_source
from timeflow.access.inputs import Features, Source
from timeflow.access.outputs import Results
from timeflow.core.arrays import Floats, Seed
from timeflow.tl._density import FLOWS, density_results, fit, given_density

if TYPE_CHECKING:
    import torch


def slots_for_density(adata: AnnData, slots: keys.Keys, source: Source) -> keys.Keys:
    """Choose this run's own density, unless it has none and the default one is for the same input."""
    default = keys.Keys()
    if slots.density in adata.uns or default.density not in adata.uns:
        return slots
    return default if source in (Source(), recorded_source(adata.uns[default.density])) else slots


def current_density(
    adata: AnnData,
    stored: keys.Keys,
    slots: keys.Keys,
    source: Source,
    features: Features,
    rng: Seed,
    device: "str | torch.device",
) -> tuple[Floats, Results]:
    """Read the density in `stored` if it is current, or fit one and lay it out in `slots`."""
    # A density that the user did not ask for is only a cache. One that they chose is never swapped unasked.
    cached: dict[str, int] = {"cached_for_seed": rng if isinstance(rng, int) else -1}
    model = FLOWS[0]
    if stored.density in adata.uns and stored.log_density in adata.obs:
        record = adata.uns[stored.density]
        chosen = "cached_for_seed" not in record
        if is_current(record, features) and (chosen or record["cached_for_seed"] == rng):
            return given_density(adata, stored.log_density), {}
        if chosen:
            model, cached = record["model"], {}
            if record["n_cells"] == adata.n_obs or model not in FLOWS:
                raise ValueError(
                    f"The density in obs[{stored.log_density!r}] is stale: it belongs to other cells, "
                    "markers or values. Run tf.tl.density again on this input, or pass another key_added=."
                )
    log_density, record = fit(features, model, None, np.random.default_rng(rng), device)
    return log_density, density_results(slots, log_density, record | cached, source, features)
