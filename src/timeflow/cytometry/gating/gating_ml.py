"""Read the gates of a Gating-ML 2.0 file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from timeflow.cytometry.gating import markup
from timeflow.cytometry.gating.markup import child, names, number, optional, table
from timeflow.cytometry.gating.tree import (
    OWN_MATRIX,
    Boolean,
    Compensation,
    Dimension,
    GatePath,
    Gates,
    Region,
    Spectra,
)
from timeflow.numerics.arrays import Floats, Mask

# FlowKit's name for each scale, and its parameters.
_SCALES = {
    "flin": ("Linear", "TA"),
    "flog": ("Log", "TM"),
    "fasinh": ("Asinh", "TMA"),
    "logicle": ("Logicle", "TWMA"),
    "hyperlog": ("Hyperlog", "TWMA"),
}
_TRUE = ("true", "1")


def read_gating_ml(root: Element) -> Gates:
    """Read all gates, parents first. Quadrants count as children of their dividers' parent."""
    reader = _Reader(root)
    paths = sorted(reader.paths.items(), key=lambda gate: len(gate[1]))
    return {path: markup.or_fault(reader.gate, code) for code, path in paths}


def without_notes(root: Element) -> Element:
    """Copy the file without its free text, which may name a patient, but with Cytobank's names of gates."""
    allowed = {"custom_info": "cytobank", "cytobank": "name"}
    copy = markup.pruned(root, lambda parent, part: allowed.get(parent.tag, part.tag) == part.tag)
    for info in copy.iter("custom_info"):
        info.text = None
    return copy


class _Reader:
    def __init__(self, root: Element) -> None:
        self._defined = {part.get("id"): part for part in root if not part.tag.endswith("Gate")}
        self._matrices: dict[str, Spectra] = {}
        gates = [
            (own.get("id", ""), (gate, own))
            for gate in root
            if gate.tag.endswith("Gate")
            for own in gate.findall("Quadrant") or [gate]
        ]
        markup.require_size(len(gates), 0)
        self._gates = dict(gates)
        if len(self._gates) < len(gates):
            raise ValueError(f"Several gates have the same id. {markup.SAVE_AGAIN}")
        # Cytobank writes each shape, and then each population, under a code. A population keeps the name.
        codes = {
            gate.findtext("custom_info/cytobank/name"): code for code, (gate, own) in gates if own is gate
        }
        self._titles = {code: name for name, code in codes.items() if name}
        self.paths = {code: self._path(code) for code in self._gates}

    def _path(self, code: str | None) -> GatePath:
        path: list[str] = []
        while code is not None:
            path.append(self._titles.get(code, code))
            markup.require_size(0, len(path))
            code = self._gates[code][0].get("parent_id") if code in self._gates else None
        return tuple(reversed(path))

    def gate(self, code: str) -> Region | Boolean:
        gate, quadrant = self._gates[code]
        if gate.tag == "BooleanGate":
            return self._boolean(gate)
        if gate.tag == "QuadrantGate":
            child(quadrant, "position")
            return Region([self._side(gate, position) for position in quadrant.iterfind("position")])
        child(gate, "dimension")
        dimensions = [self._dimension(own) for own in gate.iterfind("dimension")]
        if gate.tag == "RectangleGate":
            return Region(dimensions)
        if gate.tag == "PolygonGate" and len(dimensions) == 2:
            return Region(dimensions, markup.polygon(table(gate, "vertex", (-1, 2))))
        if gate.tag == "EllipsoidGate":
            size = len(dimensions)
            precision = np.linalg.inv(table(gate, "covarianceMatrix/row", (size, size)))
            limit = number(child(gate, "distanceSquare"), "value")
            return Region(
                dimensions, partial(_in_ellipsoid, table(gate, "mean", (1, size)), precision, limit)
            )
        raise NotImplementedError(f"A {gate.tag} in {len(dimensions)} dimensions is not in Gating-ML 2.0.")

    def _boolean(self, gate: Element) -> Boolean:
        operator = child(gate, "*[gateReference]")
        used = [
            (
                self._path(own.get("ref", "")),
                (own.get("use-as-complement") in _TRUE) != (operator.tag == "not"),
            )
            for own in operator.iterfind("gateReference")
        ]
        return Boolean(used, any_of=operator.tag == "or")

    def _side(self, gate: Element, position: Element) -> Dimension:
        divider = {own.get("id"): own for own in gate.iterfind("divider")}[position.get("divider_ref")]
        cuts, place = (
            [float(own.text or "") for own in divider.iterfind("value")],
            number(position, "location"),
        )
        low = max((cut for cut in cuts if cut <= place), default=None)
        return replace(
            self._dimension(divider), low=low, high=min((cut for cut in cuts if cut > place), default=None)
        )

    def _dimension(self, element: Element) -> Dimension:
        scale: Callable[..., Floats] = np.asarray
        if code := element.get("transformation-ref"):
            scale = _transformation(self._defined[code])
        channels = names(element, "fcs-dimension")
        if (new := element.find("new-dimension")) is not None:
            ratio = self._defined[new.get("transformation-ref")]
            channels, scale = names(ratio, "fratio/fcs-dimension"), _of_ratio(ratio, scale)
        if len(channels) != (1 if new is None else 2):
            raise ValueError("one of its dimensions does not name its channels")
        compensation = self._compensation(element.get("compensation-ref", "uncompensated"))
        return Dimension(
            tuple(channels), compensation, scale, optional(element, "min"), optional(element, "max")
        )

    def _compensation(self, code: str) -> Compensation:
        if code in (OWN_MATRIX, "uncompensated"):
            return OWN_MATRIX if code == OWN_MATRIX else None
        if code not in self._matrices:
            self._matrices[code] = spectra(self._defined[code])
        return self._matrices[code]


def spectra(matrix: Element) -> Spectra:
    """Read a ``spectrumMatrix``."""
    if matrix.get("matrix-inverted-already") in _TRUE:
        raise NotImplementedError("Its spillover matrix is stored inverted.")
    dyes, detectors = (names(matrix, f"{side}/fcs-dimension") for side in ("fluorochromes", "detectors"))
    return Spectra(dyes, detectors, table(matrix, "spectrum", (len(dyes), len(detectors))))


def _transformation(element: Element) -> Callable[[Floats], Floats]:
    """Read a scale, with the bounds to which it moves the events beyond them."""
    formula = next((part for part in element if part.tag in _SCALES), None)
    if formula is None:
        raise NotImplementedError(f"Its scale {element.get('id')!r} is not one of Gating-ML 2.0.")
    kind, parameters = _SCALES[formula.tag]
    scale, (low, high) = markup.scale(kind, [number(formula, name) for name in parameters]), _bounds(element)
    if formula.tag == "flog" and np.isfinite(low):  # What has no logarithm lies below any bound.
        return lambda values: np.where(values <= 0, low, scale(values).clip(low, high))
    return lambda values: scale(values).clip(low, high)


def _of_ratio(element: Element, scale: Callable[[Floats], Floats]) -> Callable[[Floats, Floats], Floats]:
    (a, b, c), bounds = (number(child(element, "fratio"), name) for name in "ABC"), _bounds(element)
    return lambda above, below: scale((a * (above - b) / (below - c)).clip(*bounds))


def _bounds(element: Element) -> tuple[float, float]:
    return float(element.get("boundMin", "-inf")), float(element.get("boundMax", "inf"))


def _in_ellipsoid(mean: Floats, precision: Floats, limit: float, places: Floats) -> Mask:
    return ((places - mean) @ precision * (places - mean)).sum(axis=1) <= limit
