"""The cells' values by name: labels, markers, the channels of an instrument, and planes to draw on."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.batches.step import rows_of
from timeflow.cytometry.gating.stored import find_gate, gate_names, in_gates
from timeflow.cytometry.transforms import decade_ticks
from timeflow.cytometry.units import Readings, Units, as_compensated, is_mass_cytometry, read_channel
from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import require_fresh
from timeflow.data.signals import read_signals
from timeflow.data.slots import dense, entry, require_cells
from timeflow.data.values import MAX_FEATURES, Values
from timeflow.numerics.arrays import Floats, Ints, inspected_rows
from timeflow.numerics.outliers import robust_range
from timeflow.numerics.pca import principal_axes
from timeflow.panel.markers import short_names

MAX_LABELS = 200
_FEW_NUMBERS = 24
_EMBEDDINGS = ("X_umap", "X_tsne", keys.Keys().map, "X_pca")
_CELLS_FOR_MEAN, _MOST_VALUES = 1_000, 20_000_000


def require_one_color(key: object) -> None:
    """Refuse a list of columns, which scanpy's plots would take."""
    if pd.api.types.is_list_like(key):
        raise TypeError(f"Cells are coloured by one name, not by {key!r}. Call the plot once for each.")


def holds_labels(adata: AnnData, key: str) -> bool:
    """Tell whether `key` is an ``obs`` column of anything but numbers, or of a few whole ones."""
    require_one_color(key)
    if key not in adata.obs:
        return False
    kind = adata.obs[key].dtype.kind
    return kind != "f" and (kind not in "iu" or adata.obs[key].nunique() <= _FEW_NUMBERS)


def read_column(
    adata: AnnData,
    key: str,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
) -> pd.Categorical | Readings:
    """Read the labels or numbers of an ``obs`` column, or else a marker."""
    if holds_labels(adata, key):
        return read_labels(adata, key)
    if key not in adata.obs:
        with suppress(KeyError):  # The error below lists the columns of obs.
            return in_units(Values.read(adata, layer, use_raw), key, gene_symbols)[0]
    return Readings(key, read_numbers(adata, key))


def in_units(values: Values, markers: str | Iterable[str], gene_symbols: str | None = None) -> list[Readings]:
    """Read some markers, with the way back to the instrument's units."""
    features = values.features(markers, gene_symbols)
    return list(map(Units.of(values).readings, features.names, features.values.T))


def stored_palette(adata: AnnData, key: str) -> tuple[list[str], Sequence[str]]:
    """Give all labels of an ``obs`` column, and any colours that scanpy stored for them."""
    labels = pd.Categorical(adata.obs.get(key, [])).categories
    return list(map(str, labels)), adata.uns.get(keys.colors(key), ())


@dataclass(frozen=True)
class Plane:
    """Two coordinates for each cell, and their names. Unless they are an embedding, they are `channels`."""

    points: Floats
    names: Sequence[str]
    channels: Sequence[Readings] = ()

    @classmethod
    def of_channels(cls, channels: Sequence[Readings]) -> Self:
        """Set one channel against another."""
        names = short_names(own.name for own in channels)
        return cls(np.column_stack([own.values for own in channels]), names, channels)

    @classmethod
    def of(cls, adata: AnnData, basis: str | None, markers: Sequence[str] | None, layer: str | None) -> Self:
        """Read `markers` or `basis`. Without either, take a stored embedding or two principal components."""
        if markers is not None:
            if basis is not None or isinstance(markers, str) or len(markers) != 2:
                raise ValueError("Pass either basis= or markers=, with two markers.")
            return cls.of_channels(in_units(Values.stored(adata, layer), markers))
        basis = basis or next((name for name in _EMBEDDINGS if name in adata.obsm), None)
        if basis is None:
            if not 2 <= adata.n_vars <= MAX_FEATURES:
                raise ValueError(
                    "adata has no embedding to draw on. Pass basis=, or markers= with two markers."
                )
            values = dense(Values.stored(adata, layer).logs())
            sample = values[inspected_rows(adata.n_obs)]
            sample = sample[np.isfinite(sample).all(axis=1)]
            axes = principal_axes(sample - sample.mean(axis=0), 2)
            return cls(values @ axes[:, np.argsort(-(sample @ axes).var(axis=0))], ["PC 1", "PC 2"])
        points = dense(entry(adata.obsm, f"X_{basis}" if f"X_{basis}" in adata.obsm else basis, "obsm"))
        if points.ndim != 2 or points.shape[1] < 2:
            raise ValueError(f"The embedding {basis!r} has fewer than two columns. Name another with basis=.")
        # scanpy's first diffusion component is the steady state, which it does not draw either.
        name = basis.removeprefix("X_").removeprefix(f"{keys.TIMEFLOW}_")
        first = int(name == "diffmap" and points.shape[1] > 2)
        return cls(points[:, first : first + 2], [f"{name.upper()} {i}" for i in (1, 2)])


@dataclass(frozen=True)
class Channels:
    """Reads channels as a cytometry program shows them: compensated, and on a log-like scale."""

    adata: AnnData
    layer: str | None
    use_raw: bool | None
    gene_symbols: str | None

    def __post_init__(self) -> None:
        require_cells(self.adata)

    def read(self, name: str) -> Readings:
        """Read a channel, a gene or a numeric ``obs`` column."""
        values = None if name in self.adata.obs else Values.read(self.adata, self.layer, self.use_raw)
        if values and (values.are_genes or self.use_raw or self.gene_symbols):
            channel = Readings(name, dense(values.logs(values.find(name, self.gene_symbols)))[:, 0])
        else:
            channel = read_channel(self._compensated, name, self.layer)
        if not np.isfinite(channel.values).any():
            raise ValueError(f"{channel.name!r} has no finite values. Name another channel.")
        if not (channel.is_intensity and channel.is_transformed):
            channel = channel.viewed(channel.is_intensity and is_mass_cytometry(self.adata))
        return without_strays(channel)

    def color(self, name: str, key: str | None) -> tuple[str, pd.Categorical | Readings]:
        """Read labels, a gate, a fate of the ordering `key` or a channel, and give it a title."""
        adata = self.adata
        if holds_labels(adata, name):
            return name, read_labels(adata, name)
        if name not in adata.obs and name not in adata.var_names:
            if find_gate(name, gate_names(adata)):
                return "gate", pd.Categorical.from_codes(in_gates(adata, [name]) - 1, [name])
            fates = adata.obsm.get(keys.Keys(key or keys.TIMEFLOW).fate_probabilities, ())
            if (column := keys.storable(name)) in fates:
                return f"probability of {name}", Readings(name, fates[column].to_numpy())
        try:
            channel = self.read(name)
        except KeyError:
            entry(adata.obs, name, "obs")  # Its error lists the columns of obs.
            raise
        return channel.name, channel

    @cached_property
    def _compensated(self) -> AnnData:
        return self.adata if self.layer else as_compensated(self.adata)


def without_strays(channel: Readings) -> Readings:
    """Move wild events to the edges, since they would leave all the others in one corner."""
    ends = robust_range(channel.values[np.isfinite(channel.values)])
    return replace(channel, values=np.clip(channel.values, *ends))


def decades(channel: Readings, low: float, high: float) -> tuple[pd.Series, Floats]:
    """Place an intensity's round numbers between two of its values, and the steps between them."""
    labelled, marked = decade_ticks(channel.stored, low, high)
    return pd.Series(channel.stored(labelled), labelled), channel.stored(marked)


def populations(
    adata: AnnData,
    groupby: str = keys.Keys().lineage,
    markers: str | Iterable[str] | None = None,
    *,
    n_top: int | None = None,
    layer: str | None = None,
) -> pd.DataFrame:
    """Get each population's mean of each marker, to tell what the populations are.

    Parameters
    ----------
    adata
        Any cells.
    groupby
        The ``obs`` column of populations. By default the lineages.
    markers
        Markers or genes. By default all.
    n_top
        Keep this many, grouped by the population in which they are highest. The populations take turns, each
        with the marker in which it stands furthest above the others.
    layer
        The layer with their values. By default ``X``, or the values that :func:`timeflow.tl.project` placed.

    Returns
    -------
    A row for each ``population``, whose ``n_cells`` are in the index too, and a column for each marker. The
    means are of up to 1,000 cells each. They are scaled so that 0 is the dimmest 1% of those cells, and 1 the
    brightest 1%.

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> list(tf.get.populations(adata, "stage", ["CD34", "CD16"]))
    ['CD34', 'CD16']
    """
    require_fresh(adata, ("obs", groupby))
    labels = read_labels(adata, groupby)
    if not 0 < len(labels.categories) <= MAX_LABELS:
        raise ValueError(
            f"obs[{groupby!r}] needs from 1 to {MAX_LABELS} labels. Name a column of populations."
        )
    signals = read_signals(adata, markers, layer, keys.PSEUDOTIME)
    if signals.scores:
        raise ValueError(f"{signals.obs} are columns of obs. Name markers.")
    # As many cells of each, so that a rare population weighs as much as a common one.
    most = np.clip(_MOST_VALUES // (len(labels.categories) * len(signals.names)), 1, _CELLS_FOR_MEAN)
    rows = np.concatenate([own[:: -(-len(own) // most)] for own in rows_of(labels)])
    values = pd.DataFrame(dense(signals.matrix[rows]))
    means = values.groupby(labels.codes[rows]).mean()
    low, high = np.fmin(values.quantile(0.01), means.min()), np.fmax(values.quantile(0.99), means.max())
    # A gene that hardly any cell has would stretch a trace over the whole scale.
    high = high.where(values.quantile(0.99) > low, values.max())
    shown = np.array(signals.asked)
    shown = shown if n_top is None else shown[_telling(means.to_numpy()[:, shown], n_top)]
    levels = ((means - low) / (high - low)).fillna(0).to_numpy()[:, shown]
    index = pd.MultiIndex.from_tuples(labels.value_counts().items(), names=["population", "n_cells"])
    return pd.DataFrame(levels, index, signals.shown(shown.tolist()))


def _telling(means: Floats, n_top: int) -> Ints:
    """Choose columns of the populations' `means`. These are not scaled, so a gene must be well expressed."""
    if n_top < 1:
        raise ValueError(f"n_top must be at least 1, not {n_top}.")
    ranked, highest = np.sort(means, axis=0), means.argmax(axis=0)
    others = ranked[:-1] if len(ranked) > 1 else np.zeros_like(ranked)
    lead = 2 * ranked[-1] - others[-1] - np.median(others, axis=0)
    turn = pd.Series(-lead).groupby(highest).rank(method="first").to_numpy()
    chosen = np.lexsort([-lead, turn])[:n_top]
    return chosen[np.argsort(highest[chosen], kind="stable")]
