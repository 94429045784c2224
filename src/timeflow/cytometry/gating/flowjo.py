"""Read one sample of a FlowJo 10 workspace: its gates, axes, matrix and clock.

FlowJo piles the events that are off a chart on its edge, so a gate that reaches the edge holds them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from timeflow.cytometry.gating import markup
from timeflow.cytometry.gating.markup import child, names, number, optional, table
from timeflow.cytometry.gating.tree import Boolean, Dimension, GatePath, Gates, Region, Spectra
from timeflow.numerics.arrays import Floats, Mask

# FlowKit's name for each axis, and its parameters.
_AXES = {
    "log": ("WSPLog", ("offset", "decades")),
    "biex": ("WSPBiex", ("neg", "width", "pos", "maxRange")),
    "logicle": ("Logicle", "TWMA"),
    "fasinh": ("Asinh", "TMA"),
}
_BOOLEANS = ("AndNode", "OrNode", "NotNode")
_CHANNELS, _PIXELS = 4096, 256  # FlowJo's steps along an axis: for its tables, and for ellipses.
# Where events pile up on an axis from 0 to 1. A gate that is drawn to the top ends in its last channel.
_BOTTOM, _TOP = 1e-6, 1 - 1.5 / _CHANNELS

Axis = Callable[[Floats], Floats]


class _Side(NamedTuple):
    """A gate's limits in the instrument's units, and its `axis`, if the workspace has one."""

    raw: Dimension
    axis: Axis | None
    has_edges: bool

    def limits(self) -> Dimension:
        """Open the limits that reach the chart's edge. The others part the same events on any axis."""
        raw = self.raw
        if not (self.axis and self.has_edges):
            return raw
        low, high = self.axis(np.array([raw.low or 0.0, raw.high or 0.0]))
        return replace(raw, low=raw.low if low > _BOTTOM else None, high=raw.high if high < _TOP else None)

    def chart(self) -> Dimension:
        """Place the events as the chart does."""
        axis = self.axis or np.asarray
        ends = (_BOTTOM, _TOP) if self.axis and self.has_edges else (-np.inf, np.inf)
        return Dimension(self.raw.channels, self.raw.compensation, lambda values: axis(values).clip(*ends))


class Sample:
    """A workspace's ``Sample``."""

    def __init__(self, element: Element) -> None:
        self.element = element
        self.name = child(element, "SampleNode").get("name", "")
        self.uri = next((own.get("uri", "") for own in element.iterfind("DataSet")), "")
        self.matrix = element.find("spilloverMatrix")

    @cached_property
    def keywords(self) -> dict[str, str]:
        """The file's keywords, as FlowJo keeps them."""
        return {
            own.get("name", ""): own.get("value", "").strip() for own in self.element.iterfind("Keywords/*")
        }

    @cached_property
    def _axes(self) -> dict[str, Element]:
        return {
            name: axis
            for axis in self.element.iterfind("Transformations/*")
            for name in names(axis, "parameter")
        }

    @cached_property
    def _nodes(self) -> list[tuple[GatePath, Element]]:
        nodes = list(_populations(child(self.element, "SampleNode"), ()))
        markup.require_size(len(nodes), 0)
        return nodes

    @property
    def counts(self) -> dict[GatePath, int]:
        """What FlowJo counted."""
        return {
            path: int(count) for path, node in self._nodes if (count := node.get("count", "")).isdecimal()
        }

    @property
    def clock_rate(self) -> float:
        """The seconds on the time axis for each second of the file.

        FlowJo stretches the clock to run from ``$BTIM`` to ``$ETIM``, and stores its seconds per tick.
        """
        gain = next((float(axis.get("gain") or 1) for name, axis in self._axes.items() if _is_time(name)), 1)
        step = self.keywords.get("$TIMESTEP", "").replace("NA", "").replace(",", ".")
        return 1.0 if gain == 1 else gain / (float(step or 1) or 1)

    def gates(self, matrix: Element | None, *, own_clock: bool) -> Gates:
        """Read the gates for a file with this `matrix`. Only its `own_clock` ends with the time axis."""
        dyes = _dyes(matrix, self.matrix) if matrix is not None else []
        compensation = markup.or_fault(spectra, matrix, dyes) if matrix is not None else None
        spelled = {"/".join(path): path for path, _ in self._nodes}

        def side(element: Element) -> _Side:
            name = child(element, "fcs-dimension").get("name", "")
            if name in dyes and isinstance(compensation, str):
                raise NotImplementedError(compensation)
            limits = {"low": optional(element, "min"), "high": optional(element, "max")}
            raw = Dimension((name,), compensation if name in dyes else None, np.asarray, **limits)
            drawn = self._axes.get(name)
            axis = None if drawn is None else _axis(drawn.tag, tuple(drawn.items()))
            return _Side(raw, axis, own_clock or not _is_time(name))

        gates: Gates = {}
        for path, node in self._nodes:
            if path in gates:
                gates[path] = "Two gates of one parent have this name. Rename one."
            elif node.tag in _BOOLEANS:
                gates[path] = markup.or_fault(_boolean, node, spelled)
            else:
                gates[path] = markup.or_fault(_region, node, side)
        return gates

    def without_notes(self, *, with_matrix: bool) -> Element:
        """Copy what the gates need, without the keywords and folders, which may name a patient."""
        dropped = {"DataSet", "Keywords", "Graph", "Statistic", *([] if with_matrix else ["spilloverMatrix"])}
        notes = ("annotation", "owningGroup", "sampleID", "count")
        copy = markup.pruned(self.element, lambda _, part: part.tag not in dropped, notes)
        for named in (*copy.iterfind("SampleNode"), *copy.iterfind("spilloverMatrix")):
            named.attrib.pop("name", None)
        return copy


def spectra(matrix: Element, dyes: list[str] | None = None) -> Spectra:
    """Read a ``spilloverMatrix``. Its rows are named after detectors, unless their `dyes` are given."""
    if matrix.get("spectral") == "1" and matrix.get("weightOptAlgorithmType", "OLS") != "OLS":
        raise NotImplementedError(
            "Its spectral matrix has weights, which only FlowJo can apply. Export the unmixed files."
        )
    rows = names(matrix, "parameters/parameter")
    detectors = [own.get("parameter", "") for own in child(matrix, "spillover").iterfind("coefficient")]
    return Spectra(dyes or rows, detectors, table(matrix, "spillover", (len(rows), len(detectors))))


def _dyes(matrix: Element, drawn_with: Element | None) -> list[str]:
    """Name the compensated channels as the gates do."""
    marks = matrix if drawn_with is None else drawn_with
    return [
        marks.get("prefix", "") + name + marks.get("suffix", "")
        for name in names(matrix, "parameters/parameter")
    ]


def _populations(parent: Element, path: GatePath) -> Iterator[tuple[GatePath, Element]]:
    for node in parent.iterfind("Subpopulations/*"):
        if node.tag.endswith(("Population", "Node")):
            markup.require_size(0, len(own := (*path, node.get("name", ""))))
            yield own, node
            yield from _populations(node, own)


def _boolean(node: Element, spelled: dict[str, GatePath]) -> Boolean:
    child(node, "Dependents/Dependent")
    used = [spelled.get(name, (name,)) for name in names(node, "Dependents/Dependent")]
    return Boolean([(path, node.tag == "NotNode") for path in used], any_of=node.tag == "OrNode")


def _region(node: Element, side: Callable[[Element], _Side]) -> Region:
    gate = child(node, "Gate/*")
    if gate.tag not in ("RectangleGate", "PolygonGate", "EllipsoidGate"):
        raise NotImplementedError(f"It is a {gate.tag}, which only FlowJo can apply. Draw it as a polygon.")
    child(gate, "dimension")
    sides, outside = list(map(side, gate.iterfind("dimension"))), gate.get("eventsInside") == "0"
    if gate.tag == "RectangleGate":
        return Region([own.limits() for own in sides], None, outside)
    if len(sides) != 2 or (gate.tag == "EllipsoidGate" and not all(own.axis for own in sides)):
        raise ValueError("it does not have two axes")
    if gate.tag == "EllipsoidGate":
        return Region([own.chart() for own in sides], _ellipse(gate), outside)
    corners = zip(sides, table(gate, "vertex", (-1, 2)).T, strict=True)
    shape = markup.polygon(np.column_stack([(own.axis or np.asarray)(values) for own, values in corners]))
    return Region([own.chart() for own in sides], shape, outside)


def _ellipse(gate: Element) -> Callable[[Floats], Mask]:
    """Read the foci, and four points of the edge. Only the two at the ends of the long axis are exact."""
    foci, edge = table(gate, "foci/vertex", (2, 2)) / _PIXELS, table(gate, "edge/vertex", (4, 2)) / _PIXELS
    length = np.sort(np.linalg.norm(edge - foci.mean(axis=0), axis=1))[2:].sum()
    return lambda places: sum(np.linalg.norm(places - focus, axis=1) for focus in foci) <= length


@lru_cache(256)
def _axis(kind: str, attributes: tuple[tuple[str, str], ...]) -> Axis:
    """Give the places of linear values on a chart that runs from 0 to 1."""
    element = Element(kind, dict(attributes))
    if kind == "linear":
        low = number(element, "minRange")
        return partial(_stretched, np.asarray, low, 1 / (number(element, "maxRange") - low))
    if kind not in _AXES:
        raise NotImplementedError(
            f"It is drawn on a {kind} axis, which only FlowJo can apply. Choose a linear, logarithmic, "
            "biexponential, logicle or arcsinh axis there."
        )
    name, parameters = _AXES[kind]
    scale = markup.scale(name, [number(element, parameter) for parameter in parameters])
    return partial(_stretched, scale, 0, 1 / _CHANNELS) if kind == "biex" else scale


def _stretched(scale: Axis, start: float, factor: float, values: Floats) -> Floats:
    return (scale(values) - start) * factor


def _is_time(name: str) -> bool:
    return name.lower() == "time"
