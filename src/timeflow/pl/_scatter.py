"""Draw any number of cells: as dots if they are few, as a binned image if they are many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex, to_rgba_array
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy.ndimage import gaussian_filter

from timeflow import keys
from timeflow.get.columns import MAX_LABELS, Plane, Readings, decades
from timeflow.numerics.arrays import Floats, Ints
from timeflow.pl._figure import COLORMAP, INK, PALETTE, UNLABELLED, AxesLike, colorbar, label, legend, palette

MAX_DOTS = 20_000
_BINS = (180, 130)
_DENSITY_BINS = 100
_RARE_DOTS = 1_500
_SHADES = 64
_OPACITIES = 12
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_COLORMAP = colormaps[COLORMAP].with_extremes(bad=UNLABELLED)
_SCALE = [to_hex(shade) for shade in _COLORMAP(np.linspace(0, 1, _SHADES))]


@dataclass(frozen=True)
class Coloring:
    """A colour for each cell: ``colors[codes]``, or grey where the code is −1."""

    codes: Ints
    colors: Sequence[str] = ()
    names: Sequence[str] = ()
    scale: ScalarMappable | None = None
    title: str = ""
    channel: Readings | None = None  # whose units label the scale

    @classmethod
    def of(cls, adata: AnnData, key: str, values: pd.Categorical | Readings | Floats) -> Self:
        """Colour by the labels or numbers that were read for `key`."""
        if isinstance(values, Readings):
            return replace(cls.of_numbers(values.values, key), channel=values)
        if not isinstance(values, pd.Categorical):
            return cls.of_numbers(values, key)
        if len(values.categories) > MAX_LABELS:
            raise ValueError(
                f"obs[{key!r}] has {len(values.categories):,} labels, and a plot can colour {MAX_LABELS}. "
                "Name a column of stages or groups."
            )
        colors = palette(adata, key, values.categories)
        coloring = cls(values.codes.astype(np.intp), list(colors.values()), list(colors), title=key)
        return coloring.with_grey(keys.SHARED) if key.endswith("_lineage") else coloring

    @classmethod
    def plain(cls, n_cells: int) -> Self:
        """Give all cells one colour."""
        return cls(np.zeros(n_cells, np.intp), PALETTE[:1])

    @classmethod
    def of_numbers(cls, values: Floats, title: str, limits: Any = None) -> Self:
        """Colour along a scale, which by default spans the values."""
        finite = np.isfinite(values)
        codes = np.full(len(values), -1)
        codes[finite], limits = equal_bins(values[finite], _SHADES, limits)
        return cls(codes, _SCALE, scale=ScalarMappable(Normalize(*limits), _COLORMAP), title=title)

    @property
    def by_name(self) -> dict[str, str]:
        """Each label's colour."""
        return dict(zip(self.names, self.colors, strict=False))

    def with_grey(self, name: str) -> Self:
        """Draw one label as the cells without any are."""
        return replace(
            self, colors=[UNLABELLED if own == name else color for own, color in self.by_name.items()]
        )

    def explain(self, axes: Sequence[Axes], ax: AxesLike | None) -> None:
        """Add the colour bar, or the legend of the labels that some cell has."""
        if self.scale is not None:
            colorbar(axes, ax, self.scale, self.title)
            if self.channel and self.scale.colorbar:
                graduate(self.scale.colorbar.ax.yaxis, self.channel)
        elif self.names:
            present = np.flatnonzero(np.bincount(self.codes + 1)[1:]).tolist()
            legend(axes, ax, {self.names[code]: self.colors[code] for code in present}, self.title)


def draw_plane(panel: Axes, plane: Plane, coloring: Coloring) -> None:
    """Draw the cells in a plane, and name its axes. An embedding's get no ticks."""
    draw_cells(panel, plane.points[:, 0], plane.points[:, 1], coloring)
    label(panel, x=plane.names[0], y=plane.names[1])
    for axis, channel in zip((panel.xaxis, panel.yaxis), plane.channels, strict=False):
        graduate(axis, channel)
    if not plane.channels:
        panel.set(xticks=[], yticks=[])


def ticks(channel: Readings, low: float, high: float) -> tuple[dict[float, str], Floats]:
    """Place an axis's labels and marks as a cytometer would: in decades, or in thousands for scatter."""
    labelled, marked = decades(channel, low, high) if channel.is_intensity else (pd.Series(), np.empty(0))
    if len(labelled) > 1:
        return dict(zip(map(float, labelled), map(_power_of_ten, labelled.index), strict=True)), marked
    # It is no intensity, or the axis spans too little of a decade.
    first, last = channel.measured(np.array([low, high]))
    numbers = np.array(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(first, last))
    numbers = np.extract((first <= numbers) & (numbers <= last), numbers).round(9)
    spelled = EngFormatter(sep="") if last >= 10_000 else lambda n: f"{n:z,.7g}".replace("-", "−")
    return dict(zip(map(float, channel.stored(numbers)), map(spelled, numbers), strict=True)), np.empty(0)


def graduate(axis: Axis, channel: Readings) -> None:
    """Label an axis in the instrument's units. Small plain numbers keep matplotlib's ticks."""
    low, high = axis.get_view_interval()
    if channel.is_intensity or channel.maps or high >= 10_000:
        labels, marks = ticks(channel, low, high)
        axis.set_ticks(list(labels), list(labels.values()))
        axis.set_ticks(marks, minor=True)
        axis.set_tick_params(which="minor", color=INK, length=1.5, width=0.4)


def crowding(x: Floats, y: Floats) -> Floats:
    """Give the logarithm of the density in the plane, by which cytometry programs colour."""
    shown = np.isfinite(x) & np.isfinite(y)
    spots = equal_bins(x[shown], _DENSITY_BINS)[0] * _DENSITY_BINS + equal_bins(y[shown], _DENSITY_BINS)[0]
    counts = np.bincount(spots, minlength=_DENSITY_BINS**2).reshape(_DENSITY_BINS, -1)
    density = np.full(len(x), np.nan, np.float32)
    density[shown] = np.log(gaussian_filter(counts.astype(float), 1.5).ravel()[spots])
    return density


def histograms(values: Floats, codes: Ints, n_groups: int) -> tuple[Floats, Floats]:
    """Give the middles of some bins, and each group's smoothed share of its cells there. −1 is no group."""
    shown = np.isfinite(values)
    bins, ends = equal_bins(values[shown], _DENSITY_BINS)
    counts = np.bincount((codes[shown] + 1) * _DENSITY_BINS + bins, minlength=(n_groups + 1) * _DENSITY_BINS)
    counts = counts.reshape(-1, _DENSITY_BINS)[1:].astype(float)
    width = max(1, _DENSITY_BINS / 4 / np.sqrt(1 + np.median(counts.sum(axis=1))))  # Few cells need more.
    counts = gaussian_filter(counts, width, axes=[1])
    middles = np.interp(np.arange(_DENSITY_BINS) + 0.5, [0, _DENSITY_BINS], ends)
    return middles, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _power_of_ten(number: float) -> str:
    size = f"{abs(number):.0f}"
    power = f"{size[0]}×10".removeprefix("1×") + str(len(size) - 1).translate(_SUPERSCRIPTS)
    return "−" * bool(number < 0) + (size if len(size) < 3 else power)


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


def equal_bins(values: Floats, n_bins: int, limits: Any = None) -> tuple[Ints, tuple[float, float]]:
    """Give each value's bin, and the range of the bins, which by default is that of the values."""
    if limits is None:
        limits = (values.min(), values.max()) if len(values) else (0, 1)
    low, high = map(float, limits)
    if low == high:
        low, high = low - 0.5, high + 0.5
    return ((values - low) * (n_bins / (high - low))).astype(np.intp).clip(0, n_bins - 1), (low, high)


def _draw_bins(panel: Axes, x: Floats, y: Floats, codes: Ints, colors: Floats, blend: bool) -> None:
    """Give each bin its cells' mean shade, or the label with the greatest share of its own cells there."""
    width, height = _BINS
    column, across = equal_bins(np.ascontiguousarray(x), width)
    row, up = equal_bins(np.ascontiguousarray(y), height)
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
