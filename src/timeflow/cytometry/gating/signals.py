"""Give gates the values that they were drawn on, whatever steps the cells have had since."""

from functools import cache, partial

import numpy as np
from anndata import AnnData
from scipy.linalg.blas import daxpy

from timeflow.cytometry.compensation import find_detector, own_spillover, removed_spillover
from timeflow.cytometry.gating.tree import OWN_MATRIX, Compensation
from timeflow.cytometry.units import read_channel
from timeflow.data.provenance import (
    FileRecord,
    in_file,
    obs_channels,
    require_record,
    steps_done,
    value_steps,
    var_channels,
)
from timeflow.numerics.arrays import Floats, Ints
from timeflow.panel import channels
from timeflow.panel.value_scale import AMBIGUOUS

GATE_FIRST = "Read the files again, and run tf.pp.gate first."

_REVERSIBLE = {"clean", "compensate", "transform", "scale"}
_NEGLIGIBLE = 1e-7  # A weight below the precision of the values.
# What undoing the steps loses of a value, in proportion and outright.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-5, 1e-3

Weights = dict[str, float]
"""A weighted sum of channels, by their present names."""


class GateEvents:
    """The channels in ``X`` and ``obs``, with the transform and the scaling undone."""

    def __init__(self, adata: AnnData, files: list[FileRecord]) -> None:
        self.adata, self.steps = adata, value_steps(steps_done(adata))
        if others := sorted(self.steps.keys() - _REVERSIBLE):
            raise ValueError(
                f"The gates were drawn before tf.pp.{others[0]}, which cannot be undone. {GATE_FIRST}"
            )
        if len(self.steps.get("compensate", {}).get("files", [])) or "transform" in self.steps:
            require_record(adata, files, "how each file was compensated", "gate them before joining them")
        elif doubtful := next((file for file in files if file.scale == AMBIGUOUS), None):
            raise ValueError(
                f"It is not clear whether {doubtful.name} still has the values that were gated: "
                f'{doubtful.evidence}. If it has, read it with scale="linear" or scale="transformed".'
            )
        in_obs = obs_channels(adata)
        in_x = var_channels(adata)
        # Cells from elsewhere may have their scatter in obs without any record of it.
        unlisted = adata.obs.select_dtypes("number").columns.difference([c.name for c in in_x + in_obs])
        self.panel = [*in_x, *in_obs, *(channels.Channel(n, n, channels.LABEL) for n in map(str, unlisted))]
        self.readings = cache(lambda name: read_channel(adata, name))


class GateSignals:
    """One file's channels as its gates see them. Compensation is linear, so each is a weighted sum."""

    def __init__(self, measurements: GateEvents, file: FileRecord, rows: Ints, clock_rate: float) -> None:
        self._measurements, self._file, self._rows, self._clock_rate = measurements, file, rows, clock_rate
        self._panel = in_file(measurements.panel, file)
        self._by_name = {channel.name: channel for channel in self._panel}
        self._find = cache(partial(_find, self._panel))
        self._columns: dict[tuple[str, bool], Floats] = {}
        self._sums: dict[tuple[str, int, int], Floats] = {}
        self._removed = removed_spillover(measurements.steps.get("compensate", {}), file)
        self.is_exact = True
        """Whether all that was asked for so far needed no step undone."""

    def __call__(self, name: str, matrix: Compensation, *, error: int = 0) -> Floats:
        """Give a channel after a compensation. An `error` of −1 or 1 errs as far as undoing the steps may."""
        key = (name, id(matrix), error)
        if key not in self._sums:
            self._sums[key] = self._sum(self._weights(name, matrix), error)
        return self._sums[key]

    def is_clock(self, name: str) -> bool:
        """Tell whether a gate's axis is the time of acquisition."""
        return (channel := self._find(name)) is not None and channel.kind == channels.TIME

    def _sum(self, weights: Weights, error: int) -> Floats:
        terms = [(weight, self._column(own, unclipped=error != 0)) for own, weight in weights.items()]
        values = np.zeros(len(self._rows))
        for weight, column in terms:
            values = daxpy(column, values, a=weight)
        sources = [self._measurements.readings(own) for own in weights]
        if any(own.maps for own in sources) or (self._removed and len(weights) > 1):
            self.is_exact = False
            if error:
                floor = _ABSOLUTE_ERROR * any(own.is_intensity for own in sources) * (values != 0)
                values += error * (
                    _RELATIVE_ERROR * sum(np.abs(weight * own) for weight, own in terms) + floor
                )
        is_time = any(self._by_name[own].kind == channels.TIME for own in weights)
        return values * self._clock_rate if is_time else values

    def _column(self, name: str, unclipped: bool) -> Floats:
        if name not in self._by_name:
            raise self._missing(name)
        readings = self._measurements.readings(name)
        key = (name, unclipped and readings.extremes != (0, 1))
        if key not in self._columns:
            stored = (readings.unclipped() if key[1] else readings.values)[self._rows]
            if np.isnan(stored).all():
                raise self._missing(name)
            self._columns[key] = readings.measured(stored).astype(np.float64, copy=False)
        return self._columns[key]

    def _weights(self, name: str, matrix: Compensation) -> Weights:
        bare = channels.without_compensation_mark(name)
        if isinstance(matrix, str) or (matrix is None and bare != name):
            matrix = OWN_MATRIX
        wanted = self._unmixing(name, bare, matrix)
        weights: Weights = {}
        for detector, weight in wanted.items():
            for source, share in self._mixing(detector).items():
                weights[source] = weights.get(source, 0) + weight * share
        return {source: weight for source, weight in weights.items() if abs(weight) > _NEGLIGIBLE}

    def _unmixing(self, name: str, bare: str, matrix: Compensation) -> Weights:
        """Write what a gate looks at in terms of the file's detectors."""
        channel = self._find(bare)
        if matrix is None:
            # An export may hold a channel both with and without compensation.
            return {copy.name if (copy := self._find(f"{bare} uncompensated")) else bare: 1}
        by_pytometry = self._file.compensated and "original" in self._measurements.adata.layers
        if by_pytometry or (channel and channel.compensated):
            return {bare: 1}
        if isinstance(matrix, str):
            if own := own_spillover(self._file.with_matrix("", "")):
                dyes, detectors, spectra = list(own.detectors), own.detectors, own.matrix
            elif bare == name or self._file.compensated:
                return {bare: 1}
            else:
                raise ValueError(f"A gate needs {name!r}, but neither {self._file.name} nor it has a matrix.")
        else:
            dyes, detectors, spectra = matrix.dyes, tuple(matrix.detectors), matrix.matrix
        sources = [self._identity(detector) for detector in detectors]
        if name not in dyes and self._identity(bare) not in sources:
            return {bare: 1}
        dye = dyes.index(name) if name in dyes else sources.index(self._identity(bare))
        return dict(zip(detectors, np.linalg.pinv(spectra)[:, dye], strict=True))

    def _mixing(self, detector: str) -> Weights:
        """Write what a detector measured in terms of the channels as they are now."""
        identity = self._identity(detector)
        sources = [self._identity(own) for own in self._removed.detectors] if self._removed else []
        if self._removed is None or identity not in sources:
            return {identity: 1}
        return dict(zip(sources, self._removed.matrix[:, sources.index(identity)], strict=True))

    def _identity(self, wanted: str) -> str:
        return channel.name if (channel := self._find(wanted)) else wanted

    def _missing(self, name: str) -> ValueError:
        return ValueError(
            f"The gates need the channel {name!r}, which {self._file.name} lacks. If it was derived in "
            "FlowJo, export the files with it. Otherwise gate before dropping channels, and check that the "
            f"gates are of this panel: {[c.detector for c in self._panel]}."
        )


def _find(panel: list[channels.Channel], wanted: str) -> channels.Channel | None:
    return None if (position := find_detector(wanted, panel)) is None else panel[position]
