"""Draw a comparison of conditions, or of a patient with the healthy range."""

from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.patches import Patch, StepPatch

from timeflow import keys
from timeflow.get.cohort import Contrast, UnitChoice, is_broad
from timeflow.get.columns import stored_palette
from timeflow.get.descriptions import described
from timeflow.pl._figure import (
    COLORMAP,
    GUIDE,
    INK,
    PALETTE,
    SMALL_TEXT_SIZE,
    AxesLike,
    Drawn,
    colorbar,
    draw_curve,
    draw_matrix,
    finish,
    label,
    legend,
    literal,
    mark_doubts,
    palette,
    panels,
    time_label,
)
from timeflow.pl._scatter import graduate

_SHADE = "#f4e9c1"
_MOST_MAP_ROWS = 40


@described
def compare(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    kind: Literal["curves", "summary", "effects", "map", "shares"] = "curves",
    contrast: str | None = None,
    lineages: str | Iterable[str] | Literal[False] | None = None,
    n_top: int = 3,
    units: UnitChoice = "instrument",
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Draw the result of :func:`timeflow.tl.compare`. The stretches of time that differ are marked.

    Parameters
    ----------
    adata
        Cells or summaries that were compared.
    markers
        The markers to draw. By default each lineage's `n_top` clearest, or up to 40 in a map.
    kind
        ``"curves"``: each sample's abundance and markers, and each side's mean with its 95% band, or a single
        sample within the range that holds 95% of controls. A trend or an interaction has a mean for each dose
        or visit. ``"summary"``: the same for the `n_top` clearest effects, each once.
        ``"effects"``: the differences, with their 95% bands. ``"map"``: the t statistic
        of every marker and time. ``"shares"``: the change in each lineage's size.
    contrast
        The condition or sample to draw, if there are several.
    lineages
        The lineages to draw, of which ``"all cells"``, or ``False``, is one. By default the 12 that
        differ most clearly.
    n_top
        How many markers to draw, if none are named, or how many effects in a summary.
    {axis_units}
    key
        The ``key_added`` of the comparison.
    {output}

    Examples
    --------
    >>> import numpy
    >>> adata = tf.datasets.simulated_marrow(6_000)
    >>> adata.obs["sample"] = numpy.arange(6_000) % 6
    >>> adata.obs["treated"] = adata.obs["sample"] < 3
    >>> tf.tl.compare(adata, "sample", "treated", pseudotime_key="true_time")
    >>> len(tf.pl.compare(adata, ["CD34", "CD38"], show=False))
    3
    """
    if kind not in ("curves", "summary", "effects", "map", "shares"):
        raise ValueError(f'kind must be "curves", "summary", "effects", "map" or "shares", not {kind!r}.')
    view = _View(adata, key, contrast, units)
    if kind == "shares":
        axes = view.draw_shares(ax)
    elif kind == "summary":
        axes = view.draw_curves(view.clearest(n_top), 4, False, ax)
    else:
        rows = {
            lineage: ["", *view.markers(lineage, markers, _MOST_MAP_ROWS if kind == "map" else n_top)]
            for lineage in view.lineages(lineages)
        }
        width = max(map(len, rows.values()), default=0)
        if kind == "map":
            axes = view.draw_maps(rows, width, ax)
        else:
            cells = [
                (name, own[i]) if i < len(own) else None for name, own in rows.items() for i in range(width)
            ]
            axes = view.draw_curves(cells, width if len(rows) > 1 < width else 4, kind == "effects", ax)
    return finish(axes, ax, show, save, "compare", view.doubts[view.doubts["lineage"].isin(view.drawn)])


class _View(Contrast):
    """A contrast, and the ways to draw it."""

    def __init__(self, adata: AnnData, key: str, contrast: str | None, units: UnitChoice) -> None:
        super().__init__(adata, key, contrast, units)
        bounded = "FDR" if self.params.get("correction") == "fdr" else "adjusted p"
        self.drawn, self.verdict = {""}, f"{bounded} ≤ {self.params['alpha']:g}"
        self.x = time_label(self.params["pseudotime_key"])
        self.colors: Sequence[str] = PALETTE[0], PALETTE[5]
        groups = [self.control, self.name]
        if self.has_two_sides and self.conditions and len(stored_palette(adata, self.conditions[0])[1]):
            self.colors = (
                self.colors
                if len(set(groups)) == 1
                else list(palette(adata, self.conditions[0], groups).values())
            )
        self.arm_colors = self._side_colors() if self.has_two_sides else self._level_colors()

    def _side_colors(self) -> dict[str, str]:
        controls, cases = self.sizes[["controls", "cases"]]
        notes = (f" (range of {controls})", "") if cases == 1 else (f" (n = {controls})", f" (n = {cases})")
        return self._entries(*notes)

    def _level_colors(self) -> dict[str, str]:
        """Shade the doses. In an interaction each group's hue deepens with the second condition."""
        return {
            name: to_hex(
                colormaps[COLORMAP](0.85 * (1 - level))
                if len(self.conditions) == 1
                else 1 - (0.4 + 0.6 * level) * (1 - np.array(to_rgb(self.colors[side])))
            )
            for name, side, level in self.arms().drop_duplicates().itertuples(index=False)
        }

    def draw_curves(
        self, cells: Sequence[tuple[str, str] | None], ncols: int, effects: bool, ax: AxesLike | None
    ) -> list[Axes]:
        axes = panels(len(cells), ax, ncols=ncols, size=(2.5, 1.9))
        for panel, cell in zip(axes, cells, strict=True):
            if cell is None:
                panel.set_axis_off()
            else:
                self._draw_curve(panel, *cell, effects)
        for panel in axes[-ncols:]:
            label(panel, x=self.x)
        entries: dict[str, Any] = {fill(self.meaning, 26): self.colors[1]} if effects else self.arm_colors
        verdict, shade = (
            ("too few samples to test", "none") if self.sizes["test"] == "none" else (self.verdict, _SHADE)
        )
        legend(axes, ax, entries | {verdict: Patch(color=shade)})
        return axes

    def draw_maps(self, rows: dict[str, list[str]], height: int, ax: AxesLike | None) -> list[Axes]:
        if self.sizes["test"] == "none":
            raise ValueError(f'There were too few samples to test {self.name}. Draw kind="effects" instead.')
        axes = panels(len(rows), ax, ncols=3, size=(3.5, max(2.6, 0.8 + 0.13 * height)))
        for panel, (lineage, markers) in zip(axes, rows.items(), strict=True):
            curves = [self.curve(lineage, marker) for marker in markers]
            table = pd.DataFrame(
                [curve["statistic"] for curve in curves], [name or "abundance" for name in markers]
            )
            image = draw_matrix(panel, table, self.params["span"], cmap="RdBu_r", vmin=-10, vmax=10)
            row, step = np.nonzero([curve["differs"] for curve in curves])
            panel.scatter(self.grid[step], row, s=4, color="white", edgecolors=INK, linewidths=0.3)
            panel.set_facecolor("#dddddd")
            panel.tick_params("y", labelsize=SMALL_TEXT_SIZE - 1)
            label(panel, x=self.x, title=lineage)
        colorbar(axes, ax, image, f"{fill(f't, {self.meaning}', 36)}\ndots: findings; grey: few cells")
        self.drawn.update(rows)
        return axes

    def draw_shares(self, ax: AxesLike | None) -> list[Axes]:
        shares = self.shares()
        (panel,) = axes = panels(1, ax, size=(5, 0.9 + 0.32 * len(shares)))
        places, colors = np.arange(len(shares)), np.where(shares["differs"], INK, GUIDE)
        panel.axvline(0, color=GUIDE, linewidth=0.6)
        panel.hlines(places, shares["lower"], shares["upper"], colors=list(colors), linewidth=1.2)
        panel.scatter(shares["effect"], places, c=colors, s=16, zorder=3)
        for place, sides in enumerate(shares["samples"]):
            for own, color, step in zip(sides, self.colors, (-0.25, 0.25), strict=False):
                panel.scatter(own, np.full(len(own), place + step), color=color, s=4, linewidths=0)
        panel.set_yticks(places, map(literal, shares["lineage"]))
        panel.set_ylim(-0.6, len(shares) - 0.4)
        title = f"{self.name} against {self.control}" if self.has_two_sides else fill(self.meaning, 60)
        label(panel, x="share of cells, log₂ ratio", title=title)
        legend(axes, ax, (self._entries("", "") if self.has_two_sides else {}) | {self.verdict: INK})
        self.drawn.update(shares["lineage"])
        return axes

    def _entries(self, controls: str, cases: str) -> dict[str, Any]:
        return {self.control + controls: self.colors[0], self.name + cases: self.colors[1]}

    def _draw_curve(self, panel: Axes, lineage: str, marker: str, effects: bool) -> None:
        curve, (first, last) = self.curve(lineage, marker), self.params["span"]
        findings = StepPatch(
            curve["differs"], np.linspace(first, last, len(curve) + 1), color=_SHADE, linewidth=0
        )
        findings.set(transform=panel.get_xaxis_transform(), zorder=0)
        panel.add_artist(findings)
        if effects:
            panel.axhline(0, color=GUIDE, linewidth=0.6)
            draw_curve(panel, self.grid, *self.effect(lineage, marker), color=self.colors[1])
            label(panel, y=f"{marker}, difference" if marker else "abundance, log₂ ratio")
        else:
            self._draw_sides(panel, lineage, marker)
            graduate(panel.yaxis, self.units.readings(marker))
            label(panel, y=marker or "abundance")
        if curve["effect"].isna().all():
            panel.set_yticks([])
            panel.text(
                0.5,
                0.5,
                "too few cells",
                transform=panel.transAxes,
                ha="center",
                color=GUIDE,
                fontsize=SMALL_TEXT_SIZE,
            )
        panel.set_xlim(first, last)
        label(panel, title=fill(lineage + ", a broad shift" * bool(is_broad(curve, self.params).any()), 26))
        mark_doubts(panel, self.doubts, [lineage])
        self.drawn.add(lineage)

    def _draw_sides(self, panel: Axes, lineage: str, marker: str) -> None:
        highest = 0.0
        for (mean, samples), color in zip(self.sides(lineage, marker), self.arm_colors.values(), strict=True):
            draw_curve(panel, self.grid, *mean, color=color)
            if len(samples) > 1:
                lines, opacity = (
                    [np.c_[self.grid, own] for own in samples],
                    min(0.6, 2 / np.sqrt(len(samples))),
                )
                panel.add_collection(
                    LineCollection(lines, colors=color, linewidths=0.45, alpha=opacity, zorder=3.5)
                )
            highest = np.fmax.reduce(np.r_[highest, 1.3 * mean[0], samples.ravel()])
        panel.autoscale_view()
        if highest and not marker:
            # Where cells are scarce, the band of a logarithm can reach far above the curves.
            panel.set_ylim(0, min(panel.get_ylim()[1], 1.1 * highest))
