"""Draw any number of cells: as dots if they are few, as a binned image if they are many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex, to_rgba_array

from timeflow.data.design import read_labels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.slots import dense, entry
from timeflow.data.values import Values, finite
from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.pl._colors import COLORMAP, PALETTE, UNLABELLED, palette
from timeflow.pl._figure import AxesLike, colorbar, legend

MAX_DOTS = 20_000
MAX_LABELS = 200
_BINS = (180, 130)
_RARE_DOTS = 1_500
_SHADES = 64
_OPACITIES = 12


@dataclass(frozen=True)
class Coloring:
    """A colour for each cell: ``colors[codes]``, or grey where the code is −1."""

    codes: Ints
    colors: Sequence[str] = ()
    names: Sequence[str] = ()
    scale: ScalarMappable | None = None
    title: str = ""

    @classmethod
    def of(
        cls,
        adata: AnnData,
        key: str | None,
        layer: str | None = None,
        use_raw: bool | None = None,
        gene_symbols: str | None = None,
    ) -> Self:
        """Colour by an ``obs`` column or a marker, or not at all."""
        if key is None:
            return cls(np.full(adata.n_obs, -1))
        require_one_color(key)
        if key not in adata.obs:
            try:
                source = Values.read(adata, layer, use_raw)
                values = dense(source.logs(source.find(key, gene_symbols)))
                return cls.of_numbers(finite(values, [key]).values[:, 0], key)
            except KeyError:
                entry(adata.obs, key, "obs")
        if holds_labels(adata, key):
            return cls.of_labels(adata, key, read_labels(adata, key))
        return cls.of_numbers(read_numbers(adata, key), key)

    @classmethod
    def of_labels(cls, adata: AnnData, key: str, labels: pd.Categorical) -> Self:
        """Colour by `labels`, which were read from ``obs[key]``."""
        if len(labels.categories) > MAX_LABELS:
            raise ValueError(
                f"obs[{key!r}] has {len(labels.categories):,} labels, and a plot can colour {MAX_LABELS}. "
                "Name a column of stages or groups."
            )
        colors = palette(adata, key, labels.categories)
        return cls(labels.codes.astype(np.intp), list(colors.values()), list(colors), title=key)

    @classmethod
    def of_numbers(cls, values: Floats, title: str) -> Self:
        """Colour along a scale."""
        finite = np.isfinite(values)
        limits = (values[finite].min(), values[finite].max()) if finite.any() else (0, 1)
        scale = ScalarMappable(Normalize(*limits), COLORMAP)
        codes = np.where(finite, _bin(np.where(finite, values, limits[0]), _SHADES)[0], -1)
        shades = [to_hex(shade) for shade in scale.cmap(np.linspace(0, 1, _SHADES))]
        return cls(codes, shades, scale=scale, title=title)

    def sizes(self, cells: Mask | None = None) -> Ints:
        """Count the cells of each colour but grey, among all cells or among `cells`."""
        codes = self.codes if cells is None else self.codes[cells]
        return np.bincount(codes + 1, minlength=len(self.colors) + 1)[1:]

    def with_grey(self, name: str) -> Self:
        """Draw one label as the cells without any are."""
        shades = zip(self.names, self.colors, strict=True)
        return replace(self, colors=[UNLABELLED if own == name else color for own, color in shades])

    def explain(self, axes: Sequence[Axes], ax: AxesLike | None, cells: Mask | None = None) -> None:
        """Add the colour bar, or the legend of the labels that `cells` have."""
        if self.scale is not None:
            colorbar(axes, ax, self.scale, self.title)
        elif self.names:
            entries = zip(self.names, self.colors, self.sizes(cells), strict=True)
            legend(axes, ax, {name: color for name, color, size in entries if size}, self.title)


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
    return kind != "f" and (kind not in "iu" or adata.obs[key].nunique() <= len(PALETTE))


def draw_cells(
    panel: Axes, x: Floats, y: Floats, coloring: Coloring | None = None, rows: Ints | None = None
) -> None:
    """Draw all cells that have finite coordinates, or those of them that are in `rows`."""
    coloring = coloring or Coloring(np.full(len(x), -1))
    part = slice(None) if rows is None else rows
    # Grey takes code 0 from here on.
    x, y, codes = x[part], y[part], coloring.codes[part] + 1
    shown = np.isfinite(x) & np.isfinite(y)
    colors = np.vstack([to_rgba_array(UNLABELLED), to_rgba_array(coloring.colors)])
    if not shown.all():
        x, y, codes = x[shown], y[shown], codes[shown]
    sizes = np.bincount(codes, minlength=len(colors))
    if len(x) <= MAX_DOTS:
        # Grey lies lowest. Other cells are shuffled, and the rarer their label the nearer the top.
        depth = np.random.default_rng(0).random(len(x)) * (sizes[codes] if coloring.names else 1)
        order = np.argsort(np.where(codes, -depth, -np.inf))
        area = float(np.clip(180 / np.sqrt(max(len(x), 1)), 1.5, 16))
        panel.scatter(
            x[order],
            y[order],
            area,
            colors[codes[order]],
            alpha=0.75,
            linewidths=0,
            rasterized=len(x) > 1_000,
        )
        return
    _draw_bins(panel, x, y, codes, colors, blend=coloring.scale is not None)
    if coloring.names:
        # A bin is smaller than a dot, so the rarest labels get dots too.
        by_size = 1 + np.argsort(sizes[1:])
        for code in by_size[(np.cumsum(sizes[by_size]) <= _RARE_DOTS) & (sizes[by_size] > 0)][::-1]:
            rare = codes == code
            panel.scatter(x[rare], y[rare], 1.5, color=colors[code], alpha=0.75, linewidths=0)


def _bin(values: Floats, n_bins: int) -> tuple[Ints, tuple[float, float]]:
    low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = low - 0.5, high + 0.5
    return np.minimum(((values - low) * (n_bins / (high - low))).astype(np.intp), n_bins - 1), (low, high)


def _draw_bins(panel: Axes, x: Floats, y: Floats, codes: Ints, colors: Floats, blend: bool) -> None:
    """Give each bin its cells' mean shade, or the label with the greatest share of its own cells there."""
    width, height = _BINS
    column, across = _bin(np.ascontiguousarray(x), width)
    row, up = _bin(np.ascontiguousarray(y), height)
    pixel = row * width + column
    counts = np.bincount(pixel * len(colors) + codes, minlength=width * height * len(colors))
    counts = counts.reshape(height, width, len(colors))
    if blend:
        color = np.rint(counts @ np.arange(len(colors)) / np.maximum(counts[..., 1:].sum(axis=2), 1))
        crowding = counts.sum(axis=2)
        fullest = crowding.max()
    else:
        shares = counts / np.maximum(counts.sum(axis=(0, 1)), 1)
        shares[..., 0] *= 1e-9
        color = shares.argmax(axis=2)
        crowding = np.take_along_axis(counts, color[..., None], axis=2)[..., 0]
        fullest = np.maximum(counts.max(axis=(0, 1)), 1)[color]
    image = colors[color.astype(np.intp)]
    # Few distinct opacities keep a PDF small.
    opacity = np.ceil(np.log1p(crowding) / np.log1p(fullest) * _OPACITIES) / _OPACITIES
    image[..., 3] = np.where(crowding > 0, 0.35 + 0.65 * opacity, 0)
    pixels = np.rint(image * 255).astype(np.uint8)
    drawn = panel.imshow(pixels, extent=(*across, *up), origin="lower", aspect="auto", interpolation="none")
    drawn.set_zorder(1)
    drawn.sticky_edges.x.clear()
    drawn.sticky_edges.y.clear()
    panel.autoscale()
