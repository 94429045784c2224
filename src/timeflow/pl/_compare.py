"""Draw a comparison of conditions, or of a patient with the healthy range."""

from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch, StepPatch
from scipy import stats

from timeflow import keys
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats
from timeflow.pl._compare_view import View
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
)
from timeflow.trajectory.summary import ALL_CELLS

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
        sample within the range that holds 95% of controls. ``"summary"``: the same for the `n_top` clearest
        effects, each once. ``"effects"``: the differences, with their 95% bands. ``"map"``: the t statistic
        of every marker and time. ``"shares"``: the change in each lineage's size.
    contrast
        The condition or sample to draw, if there are several.
    lineages
        The lineages to draw, of which ``"all cells"``, or ``False``, is one. By default the 12 that
        differ most clearly.
    n_top
        How many markers to draw, if none are named, or how many effects in a summary.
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
    view = View(adata, key, contrast)
    if kind == "shares":
        return finish(_draw_shares(view, ax), ax, show, save, "compare")
    if kind == "summary":
        return finish(_draw_curves(view, view.clearest(n_top), 4, kind, ax), ax, show, save, "compare")
    rows = {
        lineage: ["", *view.markers(lineage, markers, _MOST_MAP_ROWS if kind == "map" else n_top)]
        for lineage in view.lineages(ALL_CELLS if lineages is False else lineages)
    }
    if kind == "map":
        return finish(_draw_maps(view, rows, ax), ax, show, save, "compare")
    width = max(map(len, rows.values()), default=0)
    cells = [(name, own[i]) if i < len(own) else None for name, own in rows.items() for i in range(width)]
    return finish(
        _draw_curves(view, cells, width if len(rows) > 1 < width else 4, kind, ax), ax, show, save, "compare"
    )


def _draw_curves(
    view: View, cells: Sequence[tuple[str, str] | None], ncols: int, kind: str, ax: AxesLike | None
) -> list[Axes]:
    axes = panels(len(cells), ax, ncols=ncols, size=(2.5, 1.9))
    for number, (panel, cell) in enumerate(zip(axes, cells, strict=True)):
        if cell is None:
            panel.set_axis_off()
        else:
            _draw_curve(panel, view, *cell, differences=kind == "effects")
            label(panel, x=view.time_label if number >= len(cells) - ncols else None, title=fill(cell[0], 26))
    single = view.sizes["cases"] == 1
    entries: dict[str, Any] = {f"{view.name} − {view.params['control']}": view.colors[1]}
    if kind != "effects":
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


def _draw_curve(panel: Axes, view: View, lineage: str, marker: str, differences: bool) -> None:
    curve = view.curve(lineage, marker)
    edges = np.interp(np.linspace(0, 1, len(curve) + 1), [0, 1], view.params["span"])
    shaded: dict[str, Any] = {"fill": True, "color": _SHADE, "linewidth": 0, "zorder": 0}
    panel.add_artist(StepPatch(view.differs(curve), edges, transform=panel.get_xaxis_transform(), **shaded))
    if differences:
        panel.axhline(0, color=GUIDE, linewidth=0.6)
        _line(panel, curve["effect"], curve["lower"], curve["upper"], view.colors[1])
        label(panel, y=f"{marker}, difference" if marker else "abundance, log₂ ratio")
    else:
        _both_sides(
            panel, curve, view.samples(lineage, "marker" if marker else "abundance", marker), view, not marker
        )
        label(panel, y=marker or "abundance")
    if curve["effect"].isna().all():
        panel.set_yticks([])
        centre: dict[str, Any] = {"ha": "center", "color": GUIDE, "fontsize": SMALL_TEXT_SIZE}
        panel.text(0.5, 0.5, "too few cells", transform=panel.transAxes, **centre)
    panel.set_xlim(view.params["span"])


def _both_sides(
    panel: Axes, curve: pd.DataFrame, samples: list[Floats], view: View, logarithmic: bool
) -> None:
    def shown(values: Any) -> Any:
        return 2**values if logarithmic else values

    tested, highest = curve["effect"].notna().to_numpy(), 0.0
    for side, own, color in zip(("control", "case"), samples, view.colors, strict=True):
        n, mean = view.sizes[f"{side}s"], curve[side]
        margin = stats.t.ppf(0.975, n - 1) * curve[f"{side}_sd"] / np.sqrt(n)
        if view.sizes["cases"] == 1 and side == "control":
            # The band is where one more control would fall, had it as many cells as this sample.
            margin = curve["upper"] - curve["effect"]
        _line(panel, shown(mean), shown(mean - margin), shown(mean + margin), color)
        heights = shown(np.where(tested, own, np.nan))
        if len(heights) > 1:
            lines, opacity = (
                [np.column_stack([curve.index, row]) for row in heights],
                min(0.6, 2 / np.sqrt(n)),
            )
            panel.add_collection(
                LineCollection(lines, colors=color, linewidths=0.45, alpha=opacity, zorder=1.5)
            )
        highest = np.fmax.reduce([highest, 1.3 * shown(mean).max(), *heights.ravel()])
    panel.autoscale_view()
    if logarithmic and tested.any():
        # Where cells are scarce, the band of a logarithm can reach far above the curves.
        panel.set_ylim(0, min(panel.get_ylim()[1], 1.1 * highest))


def _line(panel: Axes, middle: pd.Series, lower: pd.Series, upper: pd.Series, color: str) -> None:
    panel.fill_between(middle.index, lower, upper, color=color, alpha=0.16, linewidth=0)
    panel.plot(middle.index, middle, color=color, linewidth=1.3)


def _draw_maps(view: View, rows: dict[str, list[str]], ax: AxesLike | None) -> list[Axes]:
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


def _draw_shares(view: View, ax: AxesLike | None) -> list[Axes]:
    shares = view.tests[view.tests["measure"] == "share"].sort_values("effect")
    if shares.empty:
        raise ValueError("There are no lineages whose sizes could be drawn. Run tf.tl.lineages first.")
    (panel,) = axes = panels(1, ax, size=(5, 0.9 + 0.32 * len(shares)))
    places, colors = np.arange(len(shares)), np.where(view.differs(shares), INK, GUIDE)
    panel.axvline(0, color=GUIDE, linewidth=0.6)
    panel.hlines(places, shares["lower"], shares["upper"], colors=list(colors), linewidth=1.2)
    panel.scatter(shares["effect"], places, c=colors, s=16, zorder=3)
    for place, row in zip(places, shares.itertuples(), strict=True):
        control = view.shares.loc[row.lineage, "control"]
        for own, color, step in zip(
            view.samples(row.lineage, "share", ""), view.colors, (-0.25, 0.25), strict=True
        ):
            panel.scatter(
                own[:, 0] - control, np.full(len(own), place + step), color=color, s=4, linewidths=0
            )
    panel.set_yticks(places, list(map(literal, shares["lineage"])))
    panel.set_ylim(-0.6, len(shares) - 0.4)
    label(panel, x="share of cells, log₂ ratio", title=f"{view.name} against {view.params['control']}")
    sides = dict(zip([str(view.params["control"]), view.name], view.colors, strict=True))
    legend(axes, ax, sides | {f"adjusted p ≤ {view.params['alpha']:g}": INK})
    return axes
