"""Draw a comparison of conditions, or of a patient with the healthy range."""

from collections.abc import Iterable
from textwrap import fill
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch, StepPatch
from scipy import stats

from timeflow import keys
from timeflow.access.markers import find_markers, suggest
from timeflow.access.records import read_current
from timeflow.core.arrays import Floats
from timeflow.core.cohort.profiles import GRID
from timeflow.core.cohort.summary import ALL_CELLS
from timeflow.pl._colors import PALETTE, palette
from timeflow.pl._figure import (
    GUIDE,
    INK,
    SMALL_TEXT_SIZE,
    AxesLike,
    Drawn,
    colorbar,
    finish,
    label,
    legend,
    literal,
    panels,
    time_label,
)

_SHADE = "#f4e9c1"
_MOST_LINEAGES, _MOST_MAP_ROWS = 12, 40


def compare(
    adata: AnnData,
    markers: str | Iterable[str] | None = None,
    *,
    kind: Literal["curves", "effects", "map", "shares"] = "curves",
    contrast: str | None = None,
    lineages: str | Iterable[str] | Literal[False] | None = None,
    n_top: int = 3,
    key: str = keys.TIMEFLOW,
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
        ``"curves"``: both sides' abundance and markers, with 95% bands of their means, or a single sample
        within the range that holds 95% of controls. ``"effects"``: the differences, with their 95% bands.
        ``"map"``: the t statistic of every marker and time. ``"shares"``: the change in each lineage's size.
    contrast
        The condition or sample to draw, if there are several.
    lineages
        The lineages to draw, of which ``"all cells"``, or ``False``, is one. By default the 12 that
        differ most clearly.
    n_top
        How many markers to draw, if none are named.
    key
        The ``key_added`` of the comparison.
    ax
        Axes to draw in, one for each panel.
    show
        Whether to show the figure. By default it is shown, unless `ax` is given.

    Returns
    -------
    If the figure is not shown, its axes.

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
    if kind not in ("curves", "effects", "map", "shares"):
        raise ValueError(f'kind must be "curves", "effects", "map" or "shares", not {kind!r}.')
    view = _View(adata, key, contrast)
    if kind == "shares":
        return finish(_draw_shares(view, ax), ax, show)
    rows = {
        lineage: ["", *view.markers(lineage, markers, _MOST_MAP_ROWS if kind == "map" else n_top)]
        for lineage in view.lineages(ALL_CELLS if lineages is False else lineages)
    }
    return finish(
        _draw_maps(view, rows, ax) if kind == "map" else _draw_curves(view, rows, kind, ax), ax, show
    )


class _View:
    """One contrast of a stored comparison. Abundance goes by the marker name ``""``."""

    def __init__(self, adata: AnnData, key: str, contrast: str | None) -> None:
        stored = read_current(adata, keys.Keys(key).compare, "compare")
        sizes = stored["contrasts"].set_index("contrast")
        self.name = str(sizes.index[0] if contrast is None and len(sizes) == 1 else contrast)
        if self.name not in sizes.index:
            raise KeyError(f"Name one of the comparisons with contrast=. {suggest(self.name, sizes.index)}")
        self.params, self.sizes = stored["params"], sizes.loc[self.name]
        self.tests, self.curves = (stored[t][stored[t]["contrast"] == self.name] for t in ("tests", "curves"))
        self.curves = self.curves[self.curves["measure"] != "share"]
        self.grid = np.interp(GRID, [0, 1], self.params["span"])
        self.time_label = time_label(self.params["pseudotime_key"])
        sides = [str(self.params["control"]), self.name]
        chosen = keys.colors(self.params.get("condition_key", "")) in adata.uns and sides[0] != sides[1]
        self.colors = (
            list(palette(adata, self.params["condition_key"], sides).values())
            if chosen
            else [PALETTE[0], PALETTE[5]]
        )

    def lineages(self, wanted: str | Iterable[str] | None) -> list[str]:
        tested = list(self.curves["lineage"].unique())
        if not tested:
            raise ValueError(f"{self.name} has too few cells with a pseudotime for any curve.")
        if wanted is None:
            clearest = list(self.tests.loc[self.tests["measure"] != "share", "lineage"].unique())
            return [name for name in tested if name in clearest[:_MOST_LINEAGES]]
        names = [keys.storable(name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
        if missing := [name for name in names if name not in tested]:
            raise KeyError(f"The lineage {missing[0]!r} has no tested curves. {suggest(missing[0], tested)}")
        return names

    def markers(self, lineage: str, wanted: str | Iterable[str] | None, n_top: int) -> list[str]:
        tests = self.tests[self.tests["measure"] == "marker"]
        if wanted is None:
            return list(tests.loc[tests["lineage"] == lineage, "marker"].head(n_top))
        tested = list(tests["marker"].unique())
        return [tested[i] for i in find_markers(wanted, tested)]

    def curve(self, lineage: str, marker: str) -> pd.DataFrame:
        """Give a row for each time of the grid, empty where there were too few cells."""
        rows = self.curves[(self.curves["lineage"] == lineage) & (self.curves["marker"] == marker)]
        return rows.set_index("time").reindex(self.grid)

    def differs(self, table: pd.DataFrame) -> np.ndarray:
        return (table["p_adjusted"] <= self.params["alpha"]).to_numpy()


def _draw_curves(view: _View, rows: dict[str, list[str]], kind: str, ax: AxesLike | None) -> list[Axes]:
    width = max(map(len, rows.values()), default=0)
    axes = panels(len(rows) * width, ax, ncols=width if len(rows) > 1 else 4, size=(2.5, 1.9))
    edges = np.interp(np.linspace(0, 1, len(GRID) + 1), [0, 1], view.params["span"])
    for row, (lineage, markers) in enumerate(rows.items()):
        for panel in axes[row * width + len(markers) : (row + 1) * width]:
            panel.set_axis_off()
        for panel, marker in zip(axes[row * width :], markers, strict=False):
            curve = view.curve(lineage, marker)
            shaded: dict[str, Any] = {"fill": True, "color": _SHADE, "linewidth": 0, "zorder": 0}
            panel.add_artist(
                StepPatch(view.differs(curve), edges, transform=panel.get_xaxis_transform(), **shaded)
            )
            if kind == "effects":
                panel.axhline(0, color=GUIDE, linewidth=0.6)
                _line(panel, curve["effect"], curve["lower"], curve["upper"], view.colors[1])
                unit = f"{marker}, difference" if marker else "abundance, log₂ ratio"
            else:
                _both_sides(panel, curve, view, logarithmic=not marker)
                unit = marker or "abundance"
            if curve["effect"].isna().all():
                panel.set_yticks([])
                centre: dict[str, Any] = {"ha": "center", "color": GUIDE, "fontsize": SMALL_TEXT_SIZE}
                panel.text(0.5, 0.5, "too few cells", transform=panel.transAxes, **centre)
            panel.set_xlim(view.params["span"])
            label(panel, x=view.time_label if row == len(rows) - 1 else None, y=unit, title=fill(lineage, 26))
    single = view.sizes["cases"] == 1
    entries: dict[str, Any] = {f"{view.name} − {view.params['control']}": view.colors[1]}
    if kind == "curves":
        control = f"{view.params['control']} ({'range of' if single else 'n ='} {view.sizes['controls']})"
        entries = {
            control: view.colors[0],
            view.name + ("" if single else f" (n = {view.sizes['cases']})"): view.colors[1],
        }
    verdict = (
        "too few samples to test"
        if view.sizes["test"] == "none"
        else f"adjusted p ≤ {view.params['alpha']:g}"
    )
    legend(axes, ax, entries | {verdict: Patch(color="none" if view.sizes["test"] == "none" else _SHADE)})
    return axes


def _both_sides(panel: Axes, curve: pd.DataFrame, view: _View, logarithmic: bool) -> None:
    for side, color in zip(("control", "case"), view.colors, strict=True):
        n, mean = view.sizes[f"{side}s"], curve[side]
        # Beside a single sample, the band is where one more control would fall.
        margin = stats.t.ppf(0.975, n - 1) * curve[f"{side}_sd"] * np.sqrt(1 / n + (view.sizes["cases"] == 1))
        lines = [mean, mean - margin, mean + margin]
        _line(panel, *(2**line if logarithmic else line for line in lines), color=color)  # type: ignore[misc]
    if logarithmic and curve["case"].notna().any():
        # Where cells are scarce, the band of a logarithm can reach far above the curves.
        panel.set_ylim(0, min(panel.get_ylim()[1], 1.6 * 2 ** curve[["control", "case"]].max(axis=None)))


def _line(panel: Axes, middle: pd.Series, lower: pd.Series, upper: pd.Series, color: str) -> None:
    panel.fill_between(middle.index, lower, upper, color=color, alpha=0.22, linewidth=0)
    panel.plot(middle.index, middle, color=color, linewidth=1.3)


def _draw_maps(view: _View, rows: dict[str, list[str]], ax: AxesLike | None) -> list[Axes]:
    if view.sizes["test"] == "none":
        raise ValueError(f'There were too few samples to test {view.name}. Draw kind="effects" instead.')
    axes = panels(len(rows), ax, ncols=3, size=(3.5, 0.8 + 0.13 * max(map(len, rows.values()), default=0)))
    for panel, (lineage, markers) in zip(axes, rows.items(), strict=True):
        curves = [view.curve(lineage, marker) for marker in markers]
        statistics: Floats = np.array([curve["statistic"] for curve in curves])
        extent = (view.params["span"][0], view.params["span"][1], len(markers) - 0.5, -0.5)
        image = panel.imshow(
            statistics,
            cmap="RdBu_r",
            vmin=-10,
            vmax=10,
            aspect="auto",
            extent=extent,
            interpolation="nearest",
        )
        row, step = np.nonzero([view.differs(curve) for curve in curves])
        panel.scatter(view.grid[step], row, s=4, color="white", edgecolors=INK, linewidths=0.3)
        panel.set_facecolor("#dddddd")
        names = [literal(marker or "abundance") for marker in markers]
        panel.set_yticks(range(len(markers)), names, fontsize=SMALL_TEXT_SIZE - 1)
        label(panel, x=view.time_label, title=lineage)
    colorbar(axes, ax, image, f"t, {view.name} − {view.params['control']}\ndots: findings; grey: few cells")
    return axes


def _draw_shares(view: _View, ax: AxesLike | None) -> list[Axes]:
    shares = view.tests[view.tests["measure"] == "share"].sort_values("effect")
    if shares.empty:
        raise ValueError("There are no lineages whose sizes could be drawn. Run tf.tl.lineages first.")
    (panel,) = axes = panels(1, ax, size=(4.2, 0.9 + 0.22 * len(shares)))
    places, colors = np.arange(len(shares)), np.where(view.differs(shares), view.colors[1], GUIDE)
    panel.axvline(0, color=GUIDE, linewidth=0.6)
    panel.hlines(places, shares["lower"], shares["upper"], colors=list(colors), linewidth=1.2)
    panel.scatter(shares["effect"], places, c=colors, s=16, zorder=3)
    panel.set_yticks(places, list(map(literal, shares["lineage"])))
    panel.set_ylim(-0.6, len(shares) - 0.4)
    label(panel, x="share of cells, log₂ ratio", title=f"{view.name} against {view.params['control']}")
    legend(axes, ax, {f"adjusted p ≤ {view.params['alpha']:g}": view.colors[1]})
    return axes
