"""What steered an ordering."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.background import is_panel, judge_markers
from timeflow.cytometry.units import Readings, read_channel, read_columns
from timeflow.data.provenance import obs_channels
from timeflow.data.records import read_record
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.values import Source, marker_roles, read_features
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.numerics.groups import group_means
from timeflow.numerics.threads import in_threads
from timeflow.panel.channels import SIGNALS
from timeflow.panel.markers import COPY, STATE

_STAGES = 20
_BLANK = {
    "marker": "", "steers": False, "reason": "", "weight": 0.0, "change": 0.0,
    "low": np.nan, "median": np.nan, "high": np.nan, "noise": np.nan, "background": False,
}  # fmt: skip
_REASONS = {STATE: "state marker", COPY: "copy of a marker"}


@described
def markers(adata: AnnData, *, key: str = keys.TIMEFLOW) -> pd.DataFrame:
    """Get what steered an ordering, and why the other markers did not.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.pseudotime` has run.
    {key}

    Returns
    -------
    A row for each ``marker``, or component of an embedding. Genes have one only if they steered. Those that
    change most come first.

    ``steers``, ``reason``
        Whether the cells were compared in it, and if not, why.
    ``weight``, ``change``
        Its share of the squared distances between cells, and of the change along the lineages. A marker
        with weight but hardly any change adds only noise.
    ``low``, ``median``, ``high``
        Its least, middle and greatest value before ``tf.pp.transform`` and ``tf.pp.scale``.
    ``noise``, ``background``
        How far the instrument's noise reaches in those units, and whether the marker holds nothing else.
        Without a ``noise``, as for values that were scaled elsewhere, no marker is found to be background.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(1_000, 6)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"], markers=["CD34", "CD38", "CD15"])
    >>> tf.get.markers(adata)["reason"].tolist()
    ['', '', '', 'not chosen', 'not chosen', 'not chosen']
    """
    if key not in adata.uns and keys.Keys(key).projection in adata.uns:
        raise KeyError(
            "These cells were projected, so Reference.markers placed them. For what steered the reference, "
            "pass the cells that it was made from."
        )
    source = read_record(adata, key, "pseudotime").source
    features = read_features(adata, source)
    rows = _panel(adata, source) if is_panel(adata, source.layer) else {}
    shares = _shares(features.values, adata.obs, keys.Keys(key))
    for name, values, weight, change in zip(features.names, features.values.T, *shares, strict=True):
        own = rows.get(name) or _range(Readings(name, values))
        rows[name] = own | {"steers": True, "reason": "", "weight": weight, "change": change}
    table = pd.DataFrame([_BLANK | {"marker": name} | row for name, row in rows.items()])
    return table.sort_values(["steers", "change"], ascending=False, ignore_index=True)


def _range(readings: Readings) -> dict[str, Any]:
    known = readings.unclipped()[np.isfinite(readings.values)]
    ends = readings.measured(np.quantile(known, [0, 0.5, 1])) if len(known) else known
    return dict(zip(("low", "median", "high"), ends, strict=False))


def _shares(values: Floats, obs: pd.DataFrame, slots: keys.Keys) -> tuple[Floats, Floats]:
    """Give each feature's share of all the variance, and of that between the stages of the lineages."""
    stages = obs.filter([slots.lineage]).assign(stage=np.ceil(_STAGES * obs[slots.pseudotime]))
    codes = stages.groupby(list(stages), observed=True, dropna=False).ngroup().to_numpy()
    weight, centre = np.var(values, axis=0, dtype=np.float64), values.mean(axis=0, dtype=np.float64)
    change = np.average((group_means(values, codes) - centre) ** 2, axis=0, weights=np.bincount(codes))
    return weight / (weight.sum() or 1), change / (change.sum() or 1)


def _panel(adata: AnnData, source: Source) -> dict[str, dict[str, Any]]:
    """Describe the markers in ``X`` as if none had steered, and the stains that were set aside."""
    values, judged = dense(stored_matrix(adata, source.layer)), judge_markers(adata, source.layer)
    channels, rows = list(read_columns(adata, values, range(adata.n_vars), source.layer)), {}
    ranges = in_threads(_range, channels)
    for channel, own, role, verdict in zip(
        channels, ranges, marker_roles(adata), judged.itertuples(), strict=True
    ):
        left_out = channel.name in source.background
        rows[channel.name] = own | {
            "reason": "background" if left_out else _REASONS.get(role, "not chosen"),
            "noise": verdict.noise,
            "background": left_out or verdict.background,
        }
    aside = [channel.name for channel in obs_channels(adata) if channel.kind in SIGNALS]
    return rows | {name: _range(read_channel(adata, name)) | {"reason": "set aside"} for name in aside}
