"""Give "high" and "low" a meaning for these cells, or say why they have none."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from timeflow.cytometry.cleaning.acquisitions import acquisitions
from timeflow.cytometry.cleaning.junk import DEAD
from timeflow.cytometry.cleaning.search import find_junk
from timeflow.cytometry.units import Limit, Readings, is_mass_cytometry, read_channel
from timeflow.data.provenance import read_panel
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.values import MAX_FEATURES, finite
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.channels import VIABILITY
from timeflow.progress import logger
from timeflow.selection.conditions import HIGH, Conditions, read_level
from timeflow.selection.levels import (
    CELLS_SAMPLED,
    boundary,
    match_signature,
    population_levels,
    without_marker,
)

_CURE = "Look at the cells with tf.pl.cells, and name other markers, or thresholds such as '> 500'."
_MOST_CHANNELS_VIEWED = 100


def typical_cell(
    adata: AnnData, levels: Conditions, among: Mask, points: Floats, layer: str | None, role: str
) -> int:
    """Find a typical cell of the population, `among` the cells, that has these levels of markers."""
    channels = [_on_even_scale(adata, read_channel(adata, name, layer)) for name, _ in levels]
    markers = finite(np.column_stack([each.values for each in channels]), [each.name for each in channels])
    names = np.array(markers.names)
    if flat := names[np.ptp(markers.values, axis=0) == 0].tolist():
        raise ValueError(f"{flat} are the same in all cells, so none is high or low. Name other markers.")
    high = np.array([read_level(level) == HIGH for _, level in levels])
    zeros = np.array([each.stored([0])[0] for each in channels])
    # With no high marker to rank by, the lowest cells would win, but a signal below zero is only noise.
    floors = np.where([each.is_intensity and not high.any() for each in channels], zeros, -np.inf)
    match = match_signature(markers.values.clip(floors), high, zeros, points, among)

    wanted = ", ".join(f"{name} {read_level(level)}" for name, level in levels)
    absent = " or ".join(names[match.absent])
    # Within a gate, a faint marker may well rank the cells.
    if absent and np.array_equal(match.absent, high) and among.all():
        raise ValueError(
            f"No cells match the {role} '{wanted}': no population is positive for {absent}, and its "
            f"brightest events are the tail of the noise. {_CURE}"
        )
    if match.missed.any():
        faults = [f"not {'high' if high[i] else 'low'} in {names[i]}" for i in np.flatnonzero(match.missed)]
        raise ValueError(
            f"No cells match the {role} '{wanted}': those that come closest, such as "
            f"{adata.obs_names[match.cell]!r}, are {' and '.join(faults)}. {_CURE}"
        )
    if absent:
        logger.warning(
            "No population is clearly positive for %s, which only ranks the %s's cells.", absent, role
        )
    return match.cell


def level_threshold(adata: AnnData, name: str, level: str, layer: str | None) -> str:
    """Find the threshold between a marker's negative and positive cells, in the instrument's units."""
    mass = is_mass_cytometry(adata)
    channel = read_channel(adata, name, layer).viewed(mass)
    cells = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(channel.values)))[:CELLS_SAMPLED]
    values = channel.values[cells]

    def others() -> Floats:
        if adata.n_vars <= _MOST_CHANNELS_VIEWED:
            every = (read_channel(adata, own) for own in adata.var_names)
            points = np.column_stack([replace(c, values=c.values[cells]).viewed(mass).values for c in every])
        else:
            points = dense(stored_matrix(adata)[cells][:, :MAX_FEATURES])
        return without_marker(np.nan_to_num(points).astype(np.float32), values)

    cut, levels = None, None
    if len(values) and np.ptp(values) and (cut := _dead_level(adata, channel)) is None:
        levels = population_levels(values, 0, others)
        cut = boundary(values, levels) if levels else None
    if cut is None:
        fault = (
            "they form one peak, of stain or of background" if levels else "no population is positive for it"
        )
        raise ValueError(
            f"'{name} {read_level(level)}' parts no cells: {fault}. Leave it out, "
            f"or give a threshold such as '{name} < 500'. tf.pl.cells shows where one belongs."
        )
    # Two digits are all that the data tell, and a user can type them.
    number = float(f"{channel.measured(np.array([cut]))[0]:.2g}")
    return str(Limit(">=" if read_level(level) == HIGH else "<", number))


def _dead_level(adata: AnnData, channel: Readings) -> float | None:
    """For a viability dye, part as many cells as cleaning calls dead: live ones may have two peaks too."""
    if not any(own.name == channel.name and own.kind == VIABILITY for own in read_panel(adata)):
        return None
    verdicts = find_junk([events for _, _, events in acquisitions(adata)], [DEAD])
    if not (dead := [verdict.found[DEAD] for verdict in verdicts if DEAD in verdict.found]):
        return None
    share = np.concatenate(dead).mean()
    values = channel.values[np.isfinite(channel.values)]
    return float(np.quantile(values, 1 - share) if share else values.max() + 0.1)


def _on_even_scale(adata: AnnData, channel: Readings) -> Readings:
    still_linear = channel.is_intensity and not channel.is_transformed
    return channel.viewed(is_mass_cytometry(adata)) if still_linear else channel
