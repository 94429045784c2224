"""What there is to see of one state of the cells. Each part is read once, when it is first wanted."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.cytometry.background import is_panel, judge_markers
from timeflow.cytometry.cleaning.junk import PASS
from timeflow.cytometry.gating.stored import gate_names
from timeflow.cytometry.units import COMPARISONS, Readings, is_mass_cytometry, read_channel
from timeflow.data.design import read_labels
from timeflow.data.values import Values
from timeflow.get.branches import Branches
from timeflow.get.columns import MAX_LABELS, Channels, Plane, holds_labels
from timeflow.get.ordering import landmarks
from timeflow.numerics.arrays import Floats, Mask
from timeflow.pl import views
from timeflow.recipe import Analysis
from timeflow.selection.cells import select_subset
from timeflow.selection.conditions import POLYGON
from timeflow.selection.shapes import Side, enclosed, rounded

AUTOMATIC, CROWDING = "automatic", "crowding"
CHANNELS, MAP, TREE = "channels", "map", "tree"
_KEPT = 4  # Channels, and colourings.
_MOST_CORNERS = 30  # A freehand line has hundreds, which nobody could read in a recipe.
_numbers = itertools.count(1)
Axes = tuple[Readings, Readings]


@dataclass(frozen=True, eq=False)
class Selection:
    """Some `cells` of a `scene`, and the `text` that chooses them. Either may be missing."""

    scene: "Scene"
    text: str
    cells: Mask | None
    problem: str = ""


@dataclass
class View:
    """What the user has chosen to look at."""

    x: str = ""
    y: str = ""
    marker: str = ""
    color: str = AUTOMATIC
    shows_junk: bool = False
    lineage: str = ""
    """The one to choose when it appears."""
    zoom: dict[str, Any] = field(default_factory=dict)
    selection: Selection | None = None


class Scene:
    """The cells of an `analysis`, the same ones as they were `prepared` for it, and its `warnings`."""

    def __init__(self, analysis: Analysis, prepared: AnnData, warnings: Sequence[str] = ()) -> None:
        self.analysis, self.adata, self.prepared, self.warnings = analysis, analysis.adata, prepared, warnings
        came_fitted = keys.DELOREAN in self.adata.uns and not analysis.recipe.root
        self.key = keys.DELOREAN if analysis.recipe.capture_key or came_fitted else keys.TIMEFLOW
        self.slots, channels = keys.Keys(self.key), Channels(self.adata, None, None, None)
        self.is_panel = is_panel(self.adata, None)
        self.channel = lru_cache(_KEPT)(partial(_channel, channels))
        """Read a channel on the axis on which it is drawn."""
        self._coloring = lru_cache(_KEPT)(partial(_coloring, channels, self.key))
        self.number = next(_numbers)
        self._curves: dict[str, pd.DataFrame] = {}

    @cached_property
    def markers(self) -> list[str]:
        """The markers, or the genes from those that vary most."""
        if self.adata.X is None:
            return []
        values = Values.read(self.adata)
        return list(map(str, (values.var.index if self.is_panel else values.by_spread()).unique()))

    @cached_property
    def channels(self) -> list[str]:
        """All that an axis can show."""
        numbers = self.adata.obs.select_dtypes("number")
        return list(dict.fromkeys([*self.markers, *(str(key) for key in numbers if numbers[key].count())]))

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """The columns that hold few enough labels to tell apart, with those labels."""
        columns = (str(key) for key in self.adata.obs if holds_labels(self.adata, key))
        found = {key: self.adata.obs[key].dropna().unique() for key in columns}
        return {key: sorted(map(str, own)) for key, own in found.items() if 1 < len(own) <= MAX_LABELS}

    @cached_property
    def groups(self) -> list[str]:
        """The gates and the labels, each as the text that chooses its cells."""
        labelled = (f"{key} = {label}" for key, own in self.labels.items() for label in own)
        return [*gate_names(self.adata), *labelled]

    @cached_property
    def colors(self) -> list[str]:
        """All that can colour the cells. A lineage stands for the probability of its fate."""
        results = [key for key in (self.slots.pseudotime, self.slots.lineage) if key in self.adata.obs]
        names = [*results, *self.lineages, *self.labels, *gate_names(self.adata), *self.channels]
        return list(dict.fromkeys([AUTOMATIC, CROWDING, *names]))

    @cached_property
    def branches(self) -> Branches | None:
        """The tree, if there is one."""
        return Branches(self.adata, self.key) if self.slots.lineages in self.adata.uns else None

    @property
    def lineages(self) -> list[str]:
        """The names of the lineages."""
        return list(self.branches.terminals.index) if self.branches else []

    @cached_property
    def steering(self) -> pd.DataFrame:
        """Whether each marker of a panel is ``background``, and whether it ``steers``."""
        if not self.is_panel or self.key == keys.DELOREAN or self.analysis.recipe.use_rep:
            return pd.DataFrame(columns=["background", "steers"])
        chosen, table = self.analysis.recipe.markers, judge_markers(self.adata)
        used = tf.get.channels(self.adata, chosen)["use"].to_numpy()[: len(table)] == "used"
        return table.assign(steers=used & ~(table["background"] & (not chosen)))

    @cached_property
    def doubts(self) -> pd.DataFrame:
        """The doubts about the steps and the results."""
        return tf.get.doubts(self.adata)

    @cached_property
    def landmarks(self) -> tuple[Sequence[int], dict[str, int]]:
        """The cells of the root, and each lineage's last cell."""
        return landmarks(self.adata, self.key if self.key in self.adata.uns else None)

    @cached_property
    def _planes(self) -> dict[str, Axes]:
        planes = {}
        with suppress(ValueError):  # The session has said why there is no map.
            plane = Plane.of(self.adata, None, None, None)
            x, y = map(Readings, plane.names, np.ascontiguousarray(plane.points.T))
            planes[MAP] = x, y
        if self.branches:
            planes[TREE] = Readings("pseudotime", self.branches.time), Readings("", self.branches.heights())
        return planes

    def axes(self, plane: str, view: View) -> Axes | None:
        """Give the cells' places in a plane, if they have any."""
        if plane == CHANNELS and view.x:
            return self.channel(view.x), self.channel(view.y)
        if plane == TREE and not self.branches and self.slots.pseudotime in self.adata.obs:
            # A course without branches is set against its captures.
            other = keys.DeLoreanKeys().capture
            return self.channel(self.slots.pseudotime), self.channel(
                other if other in self.adata.obs else view.x
            )
        return self._planes.get(plane)

    @cached_property
    def lines(self) -> dict[str, list[Floats]]:
        """The tree's segments, on the map and along pseudotime."""
        if not self.branches:
            return {}
        lines = {TREE: self.branches.skeleton()}
        if MAP in self._planes:
            lines[MAP] = self.branches.lines(np.column_stack([own.values for own in self._planes[MAP]]))
        return lines

    def coloring(self, view: View) -> views.Coloring | None:
        """Colour the cells, unless each plane is to show how crowded they are in it."""
        name, obs = view.color, self.adata.obs
        if name == AUTOMATIC:
            fitting = [self.slots.lineage] * (len(self.lineages) > 1) + [self.slots.pseudotime]
            fitting += [] if self.is_panel else self.labels  # Cells of RNA are known by their clusters.
            name = next((key for key in [keys.QC] * view.shows_junk + fitting if key in obs), CROWDING)
        return None if name == CROWDING else self._coloring(name)

    @cached_property
    def samples(self) -> views.Coloring:
        """The groups that each get a histogram."""
        columns = (self.analysis.recipe.capture_key, keys.SAMPLE)
        known = (key for key in columns if key and key in self.adata.obs)
        key = next((key for key in known if 1 < self.adata.obs[key].nunique() <= MAX_LABELS), None)
        if key is None:
            return views.Coloring.plain(self.adata.n_obs)
        return views.Coloring.of(self.adata, key, read_labels(self.adata, key))

    def curves(self, marker: str) -> pd.DataFrame:
        """Give a marker's ``mean`` along the ``pseudotime`` of each ``lineage``, on the marker's axis."""
        if self.slots.pseudotime not in self.adata.obs or marker not in self.markers:
            return pd.DataFrame(columns=["lineage", "pseudotime", "mean"])
        if marker not in self._curves:
            read = tf.get.profiles if self.key == keys.DELOREAN else tf.get.trends
            table = read(self.adata, [marker])
            means = table["mean"].to_numpy()
            if self.is_panel:
                means = self.channel(marker).stored(read_channel(self.adata, marker).measured(means))
            self._curves[marker] = table.assign(mean=means, lineage=table.get("lineage", ""))
        return self._curves[marker]

    def settle(self, view: View) -> None:
        """Replace what the `view` names and these cells lack."""
        rooted = tf.io.read_conditions(self.analysis.recipe.root or "", self.adata)
        known = set(self.channels)
        usual = [name for name in [*(name for _, name, _ in rooted), *self.channels] if name in known]
        first, second = [*dict.fromkeys(usual), "", ""][:2]
        for part, default in {"x": first, "y": second or first, "marker": first}.items():
            if getattr(view, part) not in known:
                setattr(view, part, default)
        if view.color not in self.colors:
            view.color = AUTOMATIC

    def warm(self, view: View) -> None:
        """Read what a page will want, so that it need not wait for it."""
        self.settle(view := replace(view))
        for plane in (CHANNELS, MAP, TREE):
            self.axes(plane, view)
        self.coloring(view)
        self.curves(view.marker)
        for part in ("groups", "steering", "doubts", "landmarks", "lines", "samples"):
            getattr(self, part)

    def select(self, text: str) -> Selection:
        """Find the cells of a text. One that finds none may yet name a root."""
        try:
            return Selection(self, text, select_subset(self.adata, text, "selection")[0])
        except (KeyError, ValueError) as error:
            return Selection(self, text, None, error.args[0])

    def carried(self, selection: Selection) -> Selection | None:
        """Find a selection of another scene in this one."""
        if selection.text:
            return self.select(selection.text)
        is_alike = self.adata.obs_names.equals(selection.scene.adata.obs_names)
        return replace(selection, scene=self) if is_alike else None

    def doubted(self, message: str) -> Selection:
        """Find the cells that a doubt is about."""
        cells, time = np.zeros(self.adata.n_obs, bool), self.adata.obs[self.slots.pseudotime]
        for row in (
            self.doubts[self.doubts["message"] == message]
            .fillna({"start": -np.inf, "end": np.inf})
            .itertuples()
        ):
            on_lineage = not row.lineage or self.adata.obsm[self.slots.branch_masks][row.lineage].to_numpy()
            cells |= time.between(row.start, row.end).to_numpy() & on_lineage
        return Selection(self, "", cells)

    def in_box(self, axes: Sequence[Readings], ranges: Sequence[Sequence[float]], worded: bool) -> Selection:
        """Select within a range of each axis. One that reaches past all cells is open on that side."""
        limits = [
            (axis, sign, end)
            for axis, (low, high) in zip(axes, map(sorted, ranges), strict=True)
            for sign, end, is_open in (
                (">", low, low <= np.nanmin(axis.values)),
                ("<", high, high >= np.nanmax(axis.values)),
            )
            if not is_open
        ]
        cells = np.ones(self.adata.n_obs, bool)
        for axis, sign, end in limits:
            cells &= COMPARISONS[sign](axis.values, end)
        words = (
            f"{axis.name} {sign} {rounded(axis.measured(np.array([end]))[0])}" for axis, sign, end in limits
        )
        return self._drawn(", ".join(words) * worded, cells)

    def in_polygon(self, axes: Sequence[Readings], corners: Sequence[Floats], worded: bool) -> Selection:
        """Select within the `corners`, which are given along each axis."""
        corners = [np.asarray(own, float)[:: -(-len(own) // _MOST_CORNERS)] for own in corners]
        sides = (
            Side(axis.name, axis.measured(own), axis.cofactor)
            for axis, own in zip(axes, corners, strict=True)
        )
        text = f"{POLYGON}({'; '.join(map(str, sides))})"
        return self._drawn(text * worded, enclosed([axis.values for axis in axes], corners))

    def _drawn(self, text: str, cells: Mask) -> Selection:
        """Prefer words, which apply to new files too. Genes have no units that would."""
        if text and self.is_panel and (selection := self.select(text)).cells is not None:
            return selection
        return Selection(self, "", cells) if cells.any() else Selection(self, "", None, "No cell lies there.")


def _channel(channels: Channels, name: str) -> Readings:
    # A polygon's text can name an arcsinh axis, but no logicle.
    channel = channels.read(name)
    is_logicle = channel.is_intensity and not channel.cofactor
    return channel.viewed(is_mass_cytometry(channels.adata)) if is_logicle else channel


def _coloring(channels: Channels, key: str, name: str) -> views.Coloring:
    coloring = views.Coloring.of(channels.adata, *channels.color(name, key))
    return coloring.with_grey(PASS) if name == keys.QC else coloring
