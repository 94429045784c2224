"""The page's plots. Each takes what a scene has read, and tells its page what was drawn on it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from bokeh import events, models
from bokeh.plotting import figure

from timeflow.cytometry.units import Readings
from timeflow.explorer._scene import CHANNELS, MAP, TREE, Scene, Selection, View
from timeflow.numerics.arrays import Floats, Ints
from timeflow.pl import views

RECTANGLE, FREEHAND, POLYGON, ZOOM = MODES = ["Rectangle", "Freehand", "Polygon", "Zoom"]
_SELECTED = "#e4003a"
_MARGIN = 0.06  # Room around the cells, in which a shape can start.
_NAME_ROOM = 0.35  # To the right of a tree, for its names.


class _Plot:
    """A figure whose ranges and ticks the server sets."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.figure = figure(
            name=name,
            tools=[],
            toolbar_location=None,
            sizing_mode="stretch_both",
            x_range=(0, 1),
            y_range=(0, 1),
        )
        self.figure.grid.visible = False
        self.figure.axis.axis_label_text_font_style = "normal"
        self._shown: dict[str, tuple[Any, ...]] = {}

    def _is_new(self, part: str, *inputs: Any) -> bool:
        """Tell whether a `part` has to be drawn again, and note from what."""
        # Old cells must not stay in memory for this.
        keys = tuple(weakref.ref(own) if isinstance(own, Scene | Selection) else own for own in inputs)
        is_new, self._shown[part] = self._shown.get(part) != keys, keys
        return is_new

    def _layer(self, draw: Callable[..., Any], columns: str, **style: Any) -> models.ColumnDataSource:
        source = models.ColumnDataSource({name: [] for name in columns.split()})
        draw(*columns.split()[:2], source=source, **style)
        return source

    def _frame(self, side: str, channel: Readings, ends: tuple[float, float], *, ticked: bool = True) -> None:
        getattr(self.figure, f"{side}_range").update(start=ends[0], end=ends[1])
        labels, marks = views.ticks(channel, *ends) if ticked else ({}, np.empty(0))
        getattr(self.figure, f"{side}axis")[0].update(
            axis_label=models.PlainText(channel.name),
            ticker=models.FixedTicker(ticks=list(labels), minor_ticks=list(marks)),
            major_label_overrides=labels,
        )


def _extent(values: Floats, beyond: float = 0) -> tuple[float, float]:
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    width = high - low or 1
    return low - _MARGIN * width, high + (_MARGIN + beyond) * width


class Plane(_Plot):
    """The cells on two channels, on the map or along the tree."""

    def __init__(self, name: str, on_shape: Callable[[str, dict[str, Any]], None]) -> None:
        super().__init__(name)
        plot, self._colors = self.figure, models.LinearColorMapper(["black"])
        self._cells = self._layer(
            plot.scatter,
            "x y shade",
            fill_color={"field": "shade", "transform": self._colors},
            line_color=None,
        )
        self._dots = plot.renderers[-1].glyph
        self._chosen = self._layer(plot.scatter, "x y", fill_color=_SELECTED, line_color=None, size=3.5)
        self._tree = self._layer(plot.multi_line, "xs ys", line_color=views.INK, line_width=1.5)
        marks = {"fill_color": "fill", "line_color": views.INK, "marker": "marker", "size": "size"}
        self._marks = self._layer(plot.scatter, "x y marker size fill", **marks)
        letters = {"text_font_size": "11px", "text_color": views.INK, "text_baseline": "middle"}
        ground = {"background_fill_color": "white", "background_fill_alpha": 0.75}
        self._names = self._layer(
            plot.text,
            "x y text side gap",
            text="text",
            text_align="side",
            x_offset="gap",
            **letters,
            **ground,
        )
        # The page's script turns on the tool that is tagged with the mode.
        box = models.BoxSelectTool(renderers=[], tags=[RECTANGLE, ZOOM])
        lasso = models.LassoSelectTool(renderers=[], continuous=False, tags=[FREEHAND])
        plot.add_tools(box, lasso, models.PolySelectTool(renderers=[], tags=[POLYGON]))
        plot.on_event(
            events.SelectionGeometry, lambda event: on_shape(name, event.geometry) if event.final else None
        )
        plot.toolbar.update(active_drag=box, active_tap=None)

    def show(self, scene: Scene, view: View, selection: Selection | None) -> None:
        """Draw what has changed."""
        axes, coloring = scene.axes(self.name, view), scene.coloring(view)
        self.figure.visible = axes is not None
        if axes is None:
            return
        (x, y), is_tree = axes, self.name == TREE and scene.branches is not None
        limits = view.zoom.get(self.name) or (_extent(x.values, _NAME_ROOM * is_tree), _extent(y.values))
        place = scene, x.name, y.name, limits

        def dots(rows: Ints) -> dict[str, Any]:
            return {"x": x.values[rows].astype(np.float32), "y": y.values[rows].astype(np.float32)}

        if self._is_new("frame", *place):
            self._frame("x", x, limits[0], ticked=self.name != MAP)
            self._frame("y", y, limits[1], ticked=self.name != MAP and not is_tree)
            self._annotate(scene, x.values, y.values, limits[0])
        if self._is_new("cells", *place, coloring and coloring.title):
            rows = views.thinned(x.values, y.values, limits, np.arange(len(x.values)))
            coloring = coloring or views.Coloring.of_numbers(views.crowding(x.values, y.values), "")
            self._colors.update(
                palette=[views.UNLABELLED, *coloring.colors], low=-1.5, high=len(coloring.colors) - 0.5
            )
            self._cells.data = dots(rows) | {"shade": coloring.codes[rows].astype(np.int16)}
            self._dots.size = float(
                np.clip(200 / np.sqrt(len(x.values) if self.name not in view.zoom else len(rows) + 1), 2.5, 6)
            )
        if self._is_new("selection", *place, selection):
            chosen = np.flatnonzero(
                False if selection is None or selection.cells is None else selection.cells
            )
            self._chosen.data = dots(views.thinned(x.values, y.values, limits, chosen))
            self._dots.fill_alpha = 0.25 if len(chosen) else 0.9

    def _annotate(self, scene: Scene, x: Floats, y: Floats, span: tuple[float, float]) -> None:
        """Draw the tree, a star for the root, and each lineage's end with its name."""
        lines, (roots, ends) = scene.lines.get(self.name, []), scene.landmarks
        self._tree.data = {"xs": [line[:, 0] for line in lines], "ys": [line[:, 1] for line in lines]}
        places = np.c_[x[list(ends.values())], y[list(ends.values())]]
        if lines and scene.branches:
            places = np.array([lines[segment][-1] for segment in scene.branches.tips])
            ends = dict.fromkeys(scene.lineages, 0)
        stars = [(np.nanmedian(x[roots]), np.nanmedian(y[roots]))] if len(roots) else []
        marked = np.array([*places, *stars]).reshape(-1, 2)
        self._marks.data = {
            "x": marked[:, 0],
            "y": marked[:, 1],
            "marker": ["circle"] * len(places) + ["star"] * len(stars),
            "size": [7] * len(places) + [20] * len(stars),
            "fill": ["white"] * len(places) + ["gold"] * len(stars),
        }
        named = places[: len(places) * (self.name != CHANNELS)]
        leftwards = (named[:, 0] > np.mean(span)) & (self.name != TREE)
        self._names.data = {
            "x": named[:, 0],
            "y": named[:, 1],
            "text": list(ends)[: len(named)],
            "side": np.where(leftwards, "right", "left").tolist(),
            "gap": np.where(leftwards, -7, 7),
        }


class Histogram(_Plot):
    """One marker in each sample, and in the selection."""

    def __init__(self, on_shape: Callable[[str, dict[str, Any]], None]) -> None:
        super().__init__("histogram")
        plot = self.figure
        self._chosen = self._layer(plot.varea, "x y1", y2=0, fill_color=_SELECTED, fill_alpha=0.45)
        self._samples = self._layer(plot.multi_line, "xs ys color name", line_color="color", line_width=1.3)
        tool = models.BoxSelectTool(renderers=[], dimensions="width")
        plot.add_tools(tool, models.HoverTool(renderers=plot.renderers[-1:], tooltips=[("", "@name")]))
        plot.toolbar.active_drag = tool
        plot.on_event(
            events.SelectionGeometry,
            lambda event: on_shape(self.name, event.geometry) if event.final else None,
        )

    def show(self, scene: Scene, view: View, selection: Selection | None) -> None:
        """Draw what has changed."""
        self.figure.visible = bool(view.marker)
        if not view.marker:
            return
        channel, samples = scene.channel(view.marker), scene.samples
        if self._is_new("samples", scene, view.marker):
            middles, shares = views.histograms(channel.values, samples.codes, len(samples.colors))
            self._frame("x", channel, _extent(channel.values))
            title = f"share of each {samples.title}" if samples.title else "share of the cells"
            self._frame("y", Readings(title, shares), (0, 1.05 * shares.max()), ticked=False)
            self._samples.data = {
                "xs": [middles] * len(shares),
                "ys": list(shares),
                "color": list(samples.colors),
                "name": list(samples.names) or ["all cells"],
            }
        if self._is_new("selection", scene, view.marker, selection):
            self._chosen.data = {"x": [], "y1": []}
            if selection and selection.cells is not None:
                middles, (shares,) = views.histograms(channel.values, selection.cells - 1, 1)
                self._chosen.data = {
                    "x": middles,
                    "y1": shares * self.figure.y_range.end / (1.05 * shares.max() or 1),
                }


class Curves(_Plot):
    """One marker along the pseudotime of each lineage."""

    def __init__(self) -> None:
        super().__init__("curves")
        self._curves = self._layer(
            self.figure.multi_line, "xs ys color name", line_color="color", line_width=2
        )
        self.figure.add_tools(models.HoverTool(tooltips=[("", "@name")]))

    def show(self, scene: Scene, view: View, _: Selection | None) -> None:
        """Draw what has changed."""
        if not self._is_new("curves", scene, view.marker):
            return
        table = scene.curves(view.marker).dropna(subset="mean")
        self.figure.visible = not table.empty
        if table.empty:
            return
        curves = dict(list(table.groupby("lineage", observed=True)))
        colors = views.palette(scene.adata, scene.slots.lineage, curves)
        self._frame("x", Readings("pseudotime", table["pseudotime"].to_numpy()), _extent(table["pseudotime"]))
        self._frame("y", scene.channel(view.marker), _extent(table["mean"]))
        self._curves.data = {
            "xs": [own["pseudotime"].to_numpy() for own in curves.values()],
            "ys": [own["mean"].to_numpy() for own in curves.values()],
            "color": list(colors.values()),
            "name": list(colors),
        }
