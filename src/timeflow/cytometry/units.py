"""Read a channel from ``X`` or ``obs``, and relate its values to the units of the instrument."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.compensation import Compensate, own_spillover
from timeflow.cytometry.transforms import Logicle, viewing_cofactor
from timeflow.data.provenance import MASS, FileRecord, Steps, read_files, read_panel, steps_done, var_channels
from timeflow.data.pseudotimes import read_numbers
from timeflow.data.slots import dense, stored_matrix
from timeflow.data.steps import Draft
from timeflow.data.values import MAX_FEATURES, Values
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
        arcsinh = partial(_arcsinh, viewing_cofactor(linear, mass_cytometry))
        return Readings(self.name, arcsinh(linear), (arcsinh,), is_intensity=True, is_transformed=True)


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
    # A marker may have been renamed since the steps.
    recorded = {channel.detector: channel.name for channel in reversed(read_panel(adata))}
    found = []
    for channel, own in zip([channels[column] for column in columns], values.T, strict=True):
        names, is_signal = (
            (channel.name, recorded.get(channel.detector, channel.name)),
            channel.kind in SIGNALS,
        )
        still_linear = is_signal and "transform" not in steps and _was_linear(files(), steps, channel)
        readings = Readings(channel.name, own, (), still_linear, is_signal and not still_linear)
        readings = _through_transform(readings, steps.get("transform", {}), names)
        found.append(_through_scale(readings, steps.get("scale", {}), names))
    return found


def _through_transform(readings: Readings, transform: dict, names: Iterable[str]) -> Readings:
    if (row := _row(transform, *names)) is None:
        return readings
    readings = replace(readings, is_intensity=True, is_transformed=True)
    if transform["method"] == "arcsinh":
        cofactor = transform["cofactor"][row]
        return replace(readings, maps=(partial(_arcsinh, cofactor),), cofactor=cofactor)
    logicle = Logicle(*(np.asarray(transform[key])[[row]] for key in "twma"))
    return replace(readings, maps=(partial(_logicle, logicle),))


def _through_scale(readings: Readings, scale: dict, names: Iterable[str]) -> Readings:
    if (row := _row(scale, *names)) is None:
        return readings
    scaled = partial(_scaled, scale["low"][row], scale["high"][row])
    clipped = scale["clip"] and "high_extreme" in scale
    ends = [scale[end][row] for end in (("low_extreme", "high_extreme") if clipped else ("low", "high"))]
    least, greatest = scaled(np.array(ends, np.float32))
    return replace(readings, maps=(*readings.maps, scaled), extremes=(min(least, 0), max(greatest, 1)))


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
