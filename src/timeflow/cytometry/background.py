"""Find a panel's background markers, and keep them from steering."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow.cytometry.noise import BULK, CLEAR, is_background, noise_floor
from timeflow.cytometry.transforms import MASS_COFACTOR
from timeflow.cytometry.units import is_mass_cytometry, read_columns
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import var_channels
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.space import Space, read_space
from timeflow.data.values import Features, Source
from timeflow.numerics.arrays import Floats
from timeflow.numerics.rows import shuffled_rows
from timeflow.panel.instruments import names_a_panel
from timeflow.panel.matching import MAX_PANEL, listed
from timeflow.panel.value_scale import LARGEST_ARCSINH
from timeflow.progress import logger

_CELLS_JUDGED = 20_000  # A population of one cell in 2,000 still shows.
_RANDOMISED = -0.25  # Ion counts are spread by up to one below zero, which is a fifth of their cofactor.
_POSITIVE = 2  # A population is called positive from this multiple of the noise floor.


def judge_markers(adata: AnnData, layer: str | None = None) -> pd.DataFrame:
    """Give each marker's ``noise`` floor as measured, its least ``positive`` value, and ``background``.

    The numbers are NaN where the values show no floor, as for genes and values that were scaled elsewhere.
    """
    table = pd.DataFrame({"noise": np.nan, "positive": np.nan, "background": False}, adata.var_names)
    if not is_panel(adata, layer):
        return table
    values = dense(stored_matrix(adata, layer))
    values = values[shuffled_rows(values, _CELLS_JUDGED)]
    # Sorted values are taken back to the instrument's units several times faster.
    channels = read_columns(adata, np.sort(values.T.copy()).T, range(adata.n_vars), layer)
    known = np.isfinite(values).all(axis=0)
    recorded = known & np.array([own.is_intensity and own.is_transformed for own in channels])
    if not (columns := np.flatnonzero(recorded if recorded.any() else known)).size:
        return table
    channels = [channels[column] for column in columns]
    linear = np.array([own.measured(own.values) for own in channels]).T
    if recorded.any():
        ions = MASS_COFACTOR * is_mass_cytometry(adata)
        least = np.minimum([own.cofactor or ions for own in channels], MASS_COFACTOR)
    elif _are_arcsinh(adata, linear):
        linear = np.sinh(linear)  # The unit is now the cofactor.
        least = np.full(len(columns), is_mass_cytometry(adata) or linear.min() > _RANDOMISED)
    else:
        return table
    floor = np.maximum([noise_floor(own) for own in linear.T], least)
    levels = np.outer(np.where(floor > 0, floor, np.nan), [1, _POSITIVE])
    noise, positive = (levels if recorded.any() else np.arcsinh(levels)).T
    table.iloc[columns, 0] = noise
    table.iloc[columns, 1] = [own.stored([level])[0] for own, level in zip(channels, positive, strict=True)]
    table.iloc[columns, 2] = is_background(linear, floor, values[:, columns])
    return table


def is_panel(adata: AnnData, layer: str | None) -> bool:
    """Tell whether there are values of few enough features to be markers, which scanpy has not logged."""
    has_values = layer is not None or adata.X is not None
    return has_values and 0 < adata.n_vars <= MAX_PANEL and "log1p" not in adata.uns


def _are_arcsinh(adata: AnnData, values: Floats) -> bool:
    """Tell whether a panel that was transformed elsewhere still has its zero, and the units of an arcsinh."""
    is_centred = np.abs(values.mean(axis=0)) < values.std(axis=0) / CLEAR
    top = np.quantile(values, BULK, axis=0).max()
    is_arcsinh = np.arcsinh(CLEAR) < top and np.abs(values).max() < LARGEST_ARCSINH
    return bool(is_arcsinh and not is_centred.all() and names_a_panel(var_channels(adata)))


def above_noise(
    adata: AnnData, layer: str | None, levels: Floats, markers: list[str]
) -> tuple[Floats, Floats, list[str]]:
    """Drop the background from the `levels` of some `markers`. Give the others' least positive levels too."""
    table = judge_markers(adata, layer)
    table = table[~table.index.duplicated()].reindex(markers)
    kept = table["background"].ne(True).to_numpy()
    return levels[:, kept], table["positive"].fillna(-np.inf).to_numpy()[kept], list(table.index[kept])


def signal_space(adata: AnnData, source: Source | None, *, as_given: bool = False) -> Space:
    """Read the `source` without its background markers, unless it names markers or is wanted `as_given`."""
    space = read_space(adata, source)
    if space.source.use_rep is not None:
        return space
    table, names = judge_markers(adata, space.source.layer), space.features.names
    steers = ~np.isin(names, table.index[table["background"]])
    if steers.all():
        return space
    kept, noisy = list(compress(names, steers)), list(compress(names, ~steers))
    if as_given or not kept or (source is not None and source.markers is not None):
        message = (
            f"Only background is left of {listed(noisy)}, which markers= or the stored density includes. "
            "Noise can bend the order, so choose the other markers. If there is a dim signal that should "
            "count in full, scale with tf.pp.scale(adata, stretch_background=True)."
        )
        return replace(space, doubts=[Doubt("background", message)])
    logger.info("As background, these do not steer: %s.", listed(noisy))
    source = replace(space.source, markers=tuple(kept), background=tuple(noisy))
    return replace(space, source=source, features=Features(space.features.values.compress(steers, 1), kept))
