"""Read a channel from ``X`` or ``obs``, and relate its values to the units of the instrument."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.compensation import Compensate, own_spillover
from timeflow.cytometry.transforms import Logicle, viewing_cofactor
from timeflow.data.provenance import MASS, FileRecord, Steps, read_files, read_panel, steps_done, var_channels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.records import writer_of
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import Draft
from timeflow.data.values import MAX_FEATURES, Values, is_scaled
from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.channels import SIGNALS, Channel
from timeflow.panel.matching import find_markers, matching_markers
from timeflow.panel.value_scale import LARGEST_TRANSFORMED, LINEAR, MIXED

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
Map = Callable[[Floats], Floats]
# Wider than any cytometer's range, and fine enough to invert a transform by interpolation.
_INTENSITIES = np.sinh(np.linspace(-22, 22, 8_001))


@dataclass(frozen=True)
class Limit:
    """One side of a threshold: a key of `COMPARISONS`, and a number in the instrument's units."""

    comparison: str
    number: float

    def __str__(self) -> str:
        return f"{self.comparison} {self.number:.10g}"


@dataclass(frozen=True)
class Readings:
    """One channel's `values`, and the `maps` that took them there from the instrument's units."""

    name: str
    values: Floats
    maps: tuple[Map, ...] = ()
    is_intensity: bool = False
    """Whether those units are the linear signal of a dye or metal, which is viewed on a log-like axis."""
    is_transformed: bool = False
    extremes: tuple[float, float] = (0, 1)
    """How far the strays reached that scaling has moved to 0 and 1."""
    cofactor: float = 0
    """That of the arcsinh among the `maps`, if there is one."""

    def unclipped(self) -> Floats:
        """Give the values as they were, if each stray was as extreme as the most extreme."""
        if self.extremes == (0, 1):
            return self.values
        return np.select(
            [self.values == 0, self.values == 1], np.array(self.extremes, np.float32), self.values
        )

    def stored(self, measured: Floats | list[float]) -> Floats:
        """Treat numbers as the values were treated, to the last bit, so that ties stay ties."""
        numbers = np.array(measured, self.values.dtype)
        for each in self.maps:
            numbers = each(numbers)
        return numbers

    def measured(self, stored: Floats) -> Floats:
        """Take values back to the instrument's units."""
        if not self.maps:
            return stored
        return np.interp(stored, replace(self, values=_INTENSITIES).stored(_INTENSITIES), _INTENSITIES)

    def within(self, limit: Limit) -> Mask:
        """Flag the cells that meet a threshold in the instrument's units."""
        (number,) = self.stored([limit.number])
        top = np.nanmax(np.abs(self.measured(np.array([np.nanmin(self.values), np.nanmax(self.values)]))))
        if self.is_transformed and not self.is_intensity and top <= LARGEST_TRANSFORMED < abs(limit.number):
            raise ValueError(
                f"'{self.name} {limit}' is on another scale than the values, which were transformed "
                f"elsewhere and reach {top:.3g}. Give the threshold on their scale, or read the raw files."
            )
        meets = COMPARISONS[limit.comparison](self.values, number)
        if not np.array_equal(meets, COMPARISONS[limit.comparison](self.unclipped(), number)):
            low, high = self.measured(np.array([0.0, 1.0]))
            raise ValueError(
                f"'{self.name} {limit}' cannot be decided, because tf.pp.scale has clipped that marker to "
                f"{low:.4g} and {high:.4g}. Give a threshold between them, or gate before scaling."
            )
        return meets

    def viewed(self, mass_cytometry: bool) -> "Readings":
        """Put an intensity on the scale on which it is viewed, whatever steps it has had."""
        if not self.is_intensity:
            return replace(self, values=self.measured(self.values), maps=(), extremes=(0, 1))
        linear = self.measured(self.values)
        cofactor = viewing_cofactor(linear, mass_cytometry)
        arcsinh = partial(_arcsinh, cofactor)
        return Readings(self.name, arcsinh(linear), (arcsinh,), True, is_transformed=True, cofactor=cofactor)


@dataclass(frozen=True)
class Units:
    """The `parameters` that took each marker from the instrument's units to its stored values.

    A marker that came transformed goes back to the values of its file. Genes have none, and stay as they are.
    """

    parameters: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Values | None) -> Self:
        """Describe ``X``, or a layer that a projection wrote. Of other values nothing is known."""
        if values is None or values.are_genes or values.from_raw:
            return cls()
        adata = values.adata
        if values.layer is not None:
            writer = writer_of(adata, ("layers", values.layer))
            return cls.from_text(writer and writer.entry.get("units"))
        # scanpy's scaling leaves no record of when it was done.
        return cls() if is_scaled(adata.var) else cls.of_steps(steps_done(adata), _spellings(adata))

    @classmethod
    def of_steps(cls, steps: Steps, markers: Mapping[str, Iterable[str]]) -> Self:
        """Describe `markers`, each of which the `steps` know by one of some names."""
        if steps.get("cell_sizes", {}).get("adjust"):
            return cls()
        return cls({marker: own for marker, names in markers.items() if (own := _parameters(steps, names))})

    @classmethod
    def from_text(cls, text: object) -> Self:
        """Read what :attr:`text` gave. A result that lacks it has no units."""
        return cls(json.loads(str(text or "{}")))

    @property
    def text(self) -> str:
        """JSON, which every stored format can hold, and which survives a join of like samples."""
        return json.dumps(self.parameters)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Give some markers other names."""
        return type(self)({str(names.get(name, name)): own for name, own in self.parameters.items()})

    def readings(self, marker: str, values: Floats | None = None) -> Readings:
        """Describe a marker's stored `values`, or just its axis."""
        bare = Readings(marker, np.empty(0) if values is None else values)
        return _mapped(bare, self.parameters.get(marker, {}))

    def least_bright(self, marker: str) -> float:
        """Give the end of the transform's linear region, where noise makes a ratio meaningless."""
        own = self.parameters.get(marker, {})
        return own["t"] * 10 ** (2 * own["w"] - own["m"]) if "t" in own else own.get("cofactor", np.inf)


def read_channel(adata: AnnData, name: str, layer: str | None = None) -> Readings:
    """Read a marker, a channel that was set aside or any numeric ``obs`` column, by stain or detector."""
    name = str(name)
    if name not in adata.var_names and name in adata.obs:
        return _from_obs(adata, name)
    if (
        name not in adata.var_names
        and layer is None
        and adata.raw is not None
        and name in adata.raw.var_names
    ):
        genes = Values.read(adata, use_raw=True)
        return Readings(name, dense(genes.logs(genes.find(name)))[:, 0])
    panel = {channel.name: channel.detector for channel in read_panel(adata) if channel.name in adata.obs}
    names = [*map(str, adata.var_names), *panel]
    detectors = [*map(str, adata.var.get(keys.CHANNEL, adata.var_names)), *panel.values()]
    if name in detectors and name not in names:
        position = detectors.index(name)
    else:
        in_x = matching_markers(name, names[: adata.n_vars])
        position = int(find_markers(name, names[: adata.n_vars] if in_x else names)[0])
    return _from_x(adata, position, layer) if position < adata.n_vars else _from_obs(adata, names[position])


def is_mass_cytometry(adata: AnnData) -> bool:
    """Tell whether a mass cytometer measured the cells."""
    return adata.n_vars <= MAX_FEATURES and read_files(adata)[0].instrument == MASS


def _from_obs(adata: AnnData, name: str) -> Readings:
    values = read_numbers(adata, name)
    if pd.api.types.is_float_dtype(own := adata.obs[name].to_numpy()):
        values = own
    signal = next((c for c in read_panel(adata) if c.name == name and c.kind in SIGNALS), None)
    if signal is None:
        return Readings(name, values)
    is_linear = _was_linear(read_files(adata), steps_done(adata), signal)
    return Readings(name, values, is_intensity=is_linear, is_transformed=not is_linear)


def _from_x(adata: AnnData, column: int, layer: str | None) -> Readings:
    return read_columns(adata, dense(stored_matrix(adata, layer)[:, [column]]), [column], layer)[0]


def read_columns(adata: AnnData, values: Floats, columns: Iterable[int], layer: str | None) -> list[Readings]:
    """Describe `values`, which are these `columns` of ``X`` or a layer, for any of the cells."""
    if layer is not None or adata.n_vars > MAX_FEATURES:
        return [Readings(str(adata.var_names[c]), own) for c, own in zip(columns, values.T, strict=True)]
    steps, channels, files = steps_done(adata), var_channels(adata), cache(partial(read_files, adata))
    spellings, found = _spellings(adata), []
    for channel, own in zip([channels[column] for column in columns], values.T, strict=True):
        names, is_signal = spellings[channel.name], channel.kind in SIGNALS
        still_linear = is_signal and "transform" not in steps and _was_linear(files(), steps, channel)
        readings = Readings(channel.name, own, (), still_linear, is_signal and not still_linear)
        readings = _mapped(readings, _parameters(steps, names))
        found.append(_with_extremes(readings, steps.get("scale", {}), names))
    return found


def _spellings(adata: AnnData) -> dict[str, tuple[str, ...]]:
    """Give the names by which the steps may know each marker. It may have been renamed since."""
    recorded = {channel.detector: channel.name for channel in reversed(read_panel(adata))}
    return {c.name: (c.name, recorded.get(c.detector, c.name)) for c in var_channels(adata)}


def _parameters(steps: Steps, names: Iterable[str]) -> dict[str, float]:
    """Gather those of one marker's transform and scaling."""
    return {
        key: float(steps[step][key][row])
        for step, wanted in (("transform", ("cofactor", *"twma")), ("scale", ("low", "high")))
        if (row := _row(steps.get(step, {}), *names)) is not None
        for key in wanted
        if key in steps[step]
    }


def _mapped(readings: Readings, parameters: Mapping[str, float]) -> Readings:
    maps: list[Map] = []
    if cofactor := parameters.get("cofactor", 0):
        maps.append(partial(_arcsinh, cofactor))
    if "t" in parameters:
        maps.append(partial(_logicle, Logicle(*(np.array([parameters[key]]) for key in "twma"))))
    if maps:
        readings = replace(readings, is_intensity=True, is_transformed=True, cofactor=cofactor)
    if "low" in parameters:
        maps.append(partial(_scaled, parameters["low"], parameters["high"]))
    return replace(readings, maps=tuple(maps))


def _with_extremes(readings: Readings, scale: dict, names: Iterable[str]) -> Readings:
    if (row := _row(scale, *names)) is None:
        return readings
    clipped = scale["clip"] and "high_extreme" in scale
    ends = [scale[end][row] for end in (("low_extreme", "high_extreme") if clipped else ("low", "high"))]
    least, greatest = readings.maps[-1](np.array(ends, np.float32))
    return replace(readings, extremes=(min(least, 0), max(greatest, 1)))


def _row(parameters: dict, *names: str) -> int | None:
    markers = list(parameters.get("markers", []))
    return next((markers.index(name) for name in names if name in markers), None)


def _was_linear(files: list[FileRecord], steps: Steps, channel: Channel) -> bool:
    if any(file.scale == MIXED for file in files):
        return channel.scale == LINEAR
    transform = steps.get("transform")
    if transform is not None:
        return transform["method"] != "none"
    return all(file.scale == LINEAR for file in files)


def _arcsinh(cofactor: float, values: Floats) -> Floats:
    return np.arcsinh(values / values.dtype.type(cofactor))


def _logicle(logicle: Logicle, values: Floats) -> Floats:
    return logicle(values[:, None])[:, 0].astype(values.dtype)


def _scaled(low: float, high: float, values: Floats) -> Floats:
    ends = np.array([low, high], values.dtype)
    return (values - ends[0]) / (ends[1] - ends[0] or 1)


def as_compensated(adata: AnnData) -> AnnData:
    """Give the cells as a cytometry program shows them, and leave `adata` as it is."""
    treated = steps_done(adata).keys() & {"compensate", "transform", "scale"}
    if treated or not any(map(own_spillover, read_files(adata))):
        return adata
    draft = Draft(adata)
    return draft.apply(Compensate.fit(draft, None)).current()
