"""One browser's view of a session: the plots, and the controls that change the view or the recipe."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from typing import Any

from bokeh import models
from bokeh.document import Document
from bokeh.layouts import column, row

from timeflow import keys
from timeflow.explorer import _edits as edits
from timeflow.explorer._lists import choice_rows, doubt_rows, legend
from timeflow.explorer._plots import MODES, ZOOM, Curves, Histogram, Plane
from timeflow.explorer._scene import CHANNELS, MAP, TREE, Scene, Selection
from timeflow.explorer._session import Session
from timeflow.explorer._widgets import WIDE, Chooser, button, text

_NEW = "a new lineage"
_SIDE, _TICK_MS = 320, 1_000
_HINTS = {
    "root": "Draw around the earliest cells, and press Root. Drop what does not belong first.",
    "Polygon": "Click each corner. Then press Enter, or hold the button down on the last one.",
    ZOOM: "Drag over the part to enlarge.",
}


class Page:
    """Fills a `document`. All that must outlive it is in the `session`."""

    def __init__(self, session: Session, document: Document) -> None:
        self._session, self._view, self._document = session, session.view, document
        self._is_showing, self._listed = False, 0
        self._planes = {name: Plane(name, self._on_shape) for name in (CHANNELS, MAP, TREE)}
        self._plots: list[Plane | Histogram | Curves] = [
            *self._planes.values(),
            Histogram(self._on_shape),
            Curves(),
        ]
        self._choosers = {
            part: Chooser(part, partial(self._look_at, part)) for part in ("x", "y", "marker", "color")
        }
        document.title = "TimeFlow explorer"
        document.template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        document.add_root(row(self._controls(), self._views(), sizing_mode="stretch_both"))
        listener = partial(document.add_next_tick_callback, self._show)
        session.listeners.add(listener)
        document.on_session_destroyed(lambda _: session.listeners.discard(listener))
        document.add_periodic_callback(self._show_status, _TICK_MS)
        self._show()

    def _controls(self) -> models.Column:
        session = self._session
        self._typed = models.TextInput(
            name="selection", placeholder="Draw on a plot, or type: CD34 > 500", **WIDE
        )
        self._typed.on_change(
            "value", self._on(lambda new: self._select(self._scene.select(new) if new else None))
        )
        self._group = Chooser("group", self._on_group)
        self._count = text("count")
        self._lineage = models.Select(name="lineage", **WIDE)
        self._name = models.TextInput(name="name", placeholder="Its name", **WIDE)
        self._ticks = models.CheckboxGroup(name="markers", **WIDE)
        self._choices = column(text(""), name="choices", **WIDE)
        self._overwrite = models.Checkbox(label="Replace earlier results", name="overwrite", align="center")
        actions: dict[str, Callable[[], None]] = {
            "Keep": self._with_selection(edits.keep),
            "Drop": self._with_selection(partial(edits.keep, drop=True)),
            "Root": self._with_selection(edits.root),
            "Clear": lambda: self._select(None),
            "Milestone": self._with_selection(lambda cells: edits.guide(cells, self._guided(), is_end=False)),
            "End": self._with_selection(lambda cells: edits.guide(cells, self._guided(), is_end=True)),
            "Rename": self._rename,
            "Remove": lambda: session.change(edits.drop_lineage(self._lineage.value)),
            "Use these markers": self._steer,
            "Undo": partial(session.go, -1),
            "Redo": partial(session.go, 1),
            "Save": lambda: session.save(overwrite=self._overwrite.active),
        }
        self._buttons = {label: button(label, action) for label, action in actions.items()}
        self._buttons["Save"].button_type = "primary"
        self._lineage.on_change("value", self._on(lambda _: self._enable()))

        def buttons(*labels: str) -> models.Row:
            return row([self._buttons[label] for label in labels], **WIDE)

        lists = {
            "Choices": [self._choices],
            "Markers that steer": [buttons("Use these markers"), self._ticks],
        }
        tabs = [models.TabPanel(title=title, child=_scrolling(*parts)) for title, parts in lists.items()]
        return column(
            _heading("Selected cells"),
            self._typed,
            self._group.widgets,
            self._count,
            buttons("Keep", "Drop", "Root", "Clear"),
            _heading("Lineage"),
            row(self._lineage, self._name, **WIDE),
            buttons("Milestone", "End", "Rename", "Remove"),
            models.Tabs(tabs=tabs, sizing_mode="stretch_both"),
            buttons("Undo", "Redo", "Save"),
            self._overwrite,
            width=_SIDE,
            sizing_mode="stretch_height",
            styles={"background": "#f4f5f7", "padding": "4px"},
        )

    def _views(self) -> models.Column:
        self._mode = models.RadioButtonGroup(labels=MODES, active=0, name="mode", tags=list(self._planes))
        self._mode.on_change("active", self._on(lambda _: self._show_status()))
        self._junk = models.Checkbox(label="Show what cleaning removed", name="junk", align="center")
        self._junk.on_change("active", self._on(partial(self._look_at, "shows_junk")))
        self._whole = button("Zoom out", lambda: self._look_at("zoom", {}), grows=False)
        self._status, self._legend = text("status", height=38), text("legend", is_html=True)
        self._doubts = _scrolling(text(""), name="doubts")
        plots, choose = {plot.name: plot.figure for plot in self._plots}, self._choosers

        def panel(name: str, *above: Any) -> models.Column:
            return column(*([row(*above, **WIDE)] if above else []), plots[name], sizing_mode="stretch_both")

        panels = [
            panel(CHANNELS, choose["x"].widgets, choose["y"].widgets),
            panel(MAP, _label("Colour"), choose["color"].widgets),
            panel("histogram", _label("Marker"), choose["marker"].widgets),
            panel(TREE),
            self._doubts,
            panel("curves"),
        ]
        grid = models.GridBox(
            children=[(part, *divmod(place, 3)) for place, part in enumerate(panels)],
            rows=["minmax(0, 1.1fr)", "minmax(0, 1fr)"],
            cols=["minmax(0, 1fr)"] * 3,
            sizing_mode="stretch_both",
        )
        top = row(self._mode, self._whole, self._junk, self._status, **WIDE)
        return column(top, self._legend, grid, sizing_mode="stretch_both", styles={"min-width": "0"})

    @property
    def _scene(self) -> Scene:
        session = self._session
        scene = session.events if self._view.shows_junk and session.events else session.scene
        assert scene is not None
        return scene

    def _on(self, handle: Callable[[Any], None]) -> Callable[[str, Any, Any], None]:
        """Make a callback for the user's changes of a widget, and not for our own."""
        return lambda attr, old, new: None if self._is_showing or not self._session.scene else handle(new)

    def _look_at(self, part: str, value: Any) -> None:
        if self._is_showing:
            return
        setattr(self._view, part, value)
        if part in ("x", "y"):
            self._view.zoom.pop(CHANNELS, None)
        if part == "shows_junk" and value:
            self._session.gather_events()
        self._session.tell()

    def _on_group(self, group: str) -> None:
        if not self._is_showing and group:
            self._select(self._scene.select(group))

    def _on_shape(self, plot: str, shape: dict[str, Any]) -> None:
        scene, view = self._scene, self._view
        axes = scene.axes(plot, view) or (scene.channel(view.marker),)
        if shape["type"] == "rect":
            ranges = (tuple(sorted([shape["x0"], shape["x1"]])), tuple(sorted([shape["y0"], shape["y1"]])))
            if MODES[self._mode.active] == ZOOM and plot in self._planes:
                self._look_at("zoom", view.zoom | {plot: ranges})
            else:
                self._select(scene.in_box(axes, ranges[: len(axes)], worded=plot not in (MAP, TREE)))
        elif shape["type"] == "poly" and len(shape["x"]) > 2:
            self._select(scene.in_polygon(axes, [shape["x"], shape["y"]], worded=plot == CHANNELS))

    def _select(self, selection: Selection | None) -> None:
        self._session.refusal = self._session.news = ""
        self._look_at("selection", selection)

    def _with_selection(self, edit: Callable[[Selection], edits.Edit]) -> Callable[[], None]:
        def act() -> None:
            if selection := self._view.selection:
                self._session.change(edit(selection), using=selection)
                self._name.value = ""

        return act

    def _guided(self) -> str:
        """Name the lineage that is to get a guide, and go on with that one."""
        if (name := self._lineage.value) == _NEW:
            unnamed = (f"Lineage {number}" for number in range(1, len(self._lineage.options) + 1))
            name = self._name.value_input.strip() or next(n for n in unnamed if n not in self._scene.lineages)
        self._view.lineage = name
        return name

    def _rename(self) -> None:
        if name := self._name.value_input.strip():
            self._session.change(edits.rename(self._lineage.value, name))
            self._view.lineage, self._name.value = name, ""
        else:
            self._session.refusal = "Type the new name beside the lineage first."
            self._session.tell()

    def _steer(self) -> None:
        markers = self._session.scene.steering.index if self._session.scene else []
        self._session.change(edits.choosing(markers=[markers[i] for i in sorted(self._ticks.active)] or None))

    def _show(self) -> None:
        """Bring the page up to date with the session."""
        self._is_showing = True
        self._document.hold("combine")
        try:
            if self._session.scene:
                self._show_cells(self._scene)
                self._show_lists(self._session.scene)
        except (KeyError, ValueError) as error:
            self._session.refusal = error.args[0]
        finally:
            self._enable()
            self._show_status()
            self._document.unhold()
            self._is_showing = False

    def _show_cells(self, scene: Scene) -> None:
        view = self._view
        scene.settle(view)
        if (selection := view.selection) and selection.scene is not scene:
            view.selection = selection = scene.carried(selection)
        for part, chooser in self._choosers.items():
            chooser.show(scene.colors if part == "color" else scene.channels, getattr(view, part))
        typed = selection.text if selection else ""
        self._typed.value, self._junk.active = typed, view.shows_junk
        self._group.show(scene.groups, typed, blank="or pick a gate, a cluster or a label")
        self._count.text = "".join(_about(selection, scene))
        for plot in self._plots:
            plot.show(scene, view, selection)
        self._legend.text = legend(scene.coloring(view))

    def _show_lists(self, scene: Scene) -> None:
        if self._listed == scene.number:
            return
        self._listed, session = scene.number, self._session
        self._junk.visible = (
            "clean" in scene.adata.uns.get(keys.PREPROCESSING, {}) and not scene.analysis.earlier_run
        )
        wanted = next(
            (own for own in (self._view.lineage, self._lineage.value) if own in scene.lineages), _NEW
        )
        self._lineage.update(options=[_NEW, *scene.lineages], value=wanted)
        if wanted == self._view.lineage:
            self._view.lineage = ""
        steering = scene.steering
        self._ticks.update(
            labels=[f"{name}{' (background)' * own}" for name, own in steering["background"].items()],
            active=[place for place, steers in enumerate(steering["steers"]) if steers],
        )
        self._choices.children = choice_rows(scene.analysis.recipe, session.change)
        self._doubts.children = doubt_rows(scene, self._select, session.change)

    def _enable(self) -> None:
        session, selection = self._session, self._view.selection
        is_snapshot = bool(session.scene and session.scene.key == keys.TIMEFLOW)
        has_cells = bool(selection and (selection.text or selection.cells is not None))
        has_lineage = self._lineage.value not in ("", None, _NEW)
        enabled = dict.fromkeys(["Keep", "Drop", "Clear", "End"], has_cells)
        enabled |= dict.fromkeys(["Root", "Milestone"], has_cells and is_snapshot)
        enabled |= dict.fromkeys(["Rename", "Remove"], has_lineage)
        enabled |= {"Undo": session.can_go(-1), "Redo": session.can_go(1), "Save": bool(session.scene)}
        for label, own in self._buttons.items():
            own.disabled = not enabled.get(label, bool(self._ticks.labels))
        self._whole.visible = bool(self._view.zoom)
        self._buttons["Save"].tags = ["unsaved"] * session.has_unsaved_changes  # The page's script asks.

    def _show_status(self) -> None:
        session, scene = self._session, self._session.scene
        if session.work:
            seconds = time.perf_counter() - session.since
            words = f"{session.work} …{f' {seconds:.0f} s' * (seconds >= 1)}"
        else:
            is_ordered = bool(scene and scene.slots.pseudotime in scene.adata.obs)
            usual = f"{scene.adata.n_obs:,} cells. {'' if is_ordered else _HINTS['root']}" if scene else ""
            if scene and self._scene is not scene:
                usual = f"All {self._scene.adata.n_obs:,} events, of which {scene.adata.n_obs:,} are kept."
            words = session.refusal or session.news or _HINTS.get(MODES[self._mode.active], usual)
        self._status.text = words
        is_refusal = session.refusal and not session.work
        self._status.styles = {"color": "#b00020" if is_refusal else "#333", "overflow-y": "auto"}


def _about(selection: Selection | None, scene: Scene) -> Iterator[str]:
    if selection is None:
        yield "No cells are selected."
    elif selection.cells is None:
        yield selection.problem
    else:
        yield f"{selection.cells.sum():,} of {scene.adata.n_obs:,} cells ({selection.cells.mean():.1%})."
        if not selection.text:
            yield " They will be kept as a list of cells, and not as a gate."


def _heading(words: str) -> models.Div:
    return text("", words, styles={"font-weight": "600"}, margin=(6, 5, 0, 5))


def _label(words: str) -> models.Div:
    return models.Div(text=words, align="center")


def _scrolling(*parts: Any, name: str | None = None) -> models.Column:
    return column(
        *parts, name=name, sizing_mode="stretch_both", styles={"overflow-y": "auto", "min-height": "0"}
    )
