"""The steps that transform intensities, and that give all markers the same range."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from anndata import AnnData
from typing_extensions import override

from timeflow.cytometry import transforms
from timeflow.cytometry.compensation import own_spillover
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import (
    FLOW,
    MASS,
    RNA,
    FileRecord,
    read_files,
    require_record,
    signal_columns,
    stated,
    var_channels,
)
from timeflow.data.steps import Draft, Step
from timeflow.data.value_scale import require_scale, require_transformed, shared_scale, transformed_markers
from timeflow.numerics.arrays import Floats, Ints
from timeflow.numerics.outliers import FENCE, robust_range
from timeflow.panel.matching import find_markers, listed
from timeflow.panel.roles import MOST_CHANNELS
from timeflow.panel.value_scale import LINEAR, MIXED, TRANSFORMED
from timeflow.progress import logger

PerMarker = float | Mapping[str, float] | None
_COFACTORS = {MASS: transforms.MASS_COFACTOR, FLOW: transforms.FLOW_COFACTOR}
_BLOCK_CELLS = 1_000
_CELLS_FOR_WIDTH = 100_000


class Transform(Step):
    """The ``method`` is ``"logicle"``, ``"arcsinh"``, or ``"none"`` for values that are transformed."""

    name, per_marker = "transform", ("cofactor", "t", "w", "m", "a")
    shared = ("method", *per_marker)

    @classmethod
    def fit(cls, draft: Draft, method: str | None, given: Mapping[str, PerMarker], scale: str | None) -> Self:
        """Choose the method, and the parameters that were not `given`."""
        adata = draft.adata
        files = [stated(file, scale) for file in read_files(adata)]
        if (done := transformed_markers(adata, shared_scale(files))).all():
            if method is not None:
                raise ValueError(
                    f"{files[0].name} is transformed already: {files[0].evidence}. "
                    'If it is not, pass scale="linear".'
                )
            logger.info("The values are transformed already: %s.", files[0].evidence)
            return cls({"method": "none"})
        if "compensate" not in draft.steps and any(map(_may_spill, files)):
            message = "The files have a spillover matrix, but tf.pp.compensate was not run."
            draft.doubts.append(Doubt("not compensated", message))
        _require_cytometry(adata, files, method)
        columns = np.flatnonzero(signal_columns(adata) & ~done)
        if method is None and any(channel.cofactor for channel in var_channels(adata)):
            method = "arcsinh"
        if method is None:
            cure = 'pass method="logicle" for flow cytometry or cofactor=5 for mass cytometry'
            require_record(adata, files, "what instrument measured them", cure)
        parameters = _choose_parameters(adata, draft.values, columns, files, method, given)
        if done.any():
            parameters["unchanged"] = list(adata.var_names[done])
            logger.info("These are transformed already: %s.", listed(parameters["unchanged"]))
        return cls(parameters)

    @property
    @override
    def effect(self) -> dict[str, Any]:
        return {} if self.parameters["method"] == "none" else super().effect

    @override
    def adapted(self, draft: Draft) -> Self:
        if "scale" in draft.steps:
            if self.effect:
                raise ValueError("The new cells were scaled without the source's transform. Read them again.")
            return self
        scale = shared_scale(read_files(draft.adata))
        if not self.effect or (scale != MIXED and "unchanged" not in self.parameters):
            require_scale(draft.adata, LINEAR if self.effect else TRANSFORMED)
            return self
        done = dict(zip(draft.names, transformed_markers(draft.adata, scale), strict=True))
        differing = [name for name in self.parameters["markers"] if done[name]]
        differing += [name for name in self.parameters.get("unchanged", []) if not done.get(name, True)]
        if differing:
            raise ValueError(
                f"Of the new files and the source's, only one had {listed(differing)} transformed already. "
                "Export them alike."
            )
        return self

    @override
    def apply(self, draft: Draft) -> None:
        if not self.effect:
            return
        values, columns = draft.values, draft.columns(self.parameters["markers"])
        if self.parameters["method"] == "arcsinh":
            chosen = np.isin(np.arange(values.shape[1]), columns)
            cofactors = np.ones(values.shape[1], values.dtype)
            cofactors[columns] = self.parameters["cofactor"]
            values /= cofactors
            np.arcsinh(values, out=values, where=True if chosen.all() else chosen)
            return
        logicle = transforms.Logicle(*(np.asarray(self.parameters[name]) for name in "twma"))
        for start in range(0, len(values), _BLOCK_CELLS):
            block = values[start : start + _BLOCK_CELLS]
            block[:, columns] = logicle(block[:, columns])


def _may_spill(file: FileRecord) -> bool:
    """Tell whether a file has spillover to remove. Who leaves that out need not hear of a broken matrix."""
    try:
        return file.scale == LINEAR and own_spillover(file) is not None
    except ValueError:
        return False


def _require_cytometry(adata: AnnData, files: list[FileRecord], method: str | None) -> None:
    if adata.n_vars > MOST_CHANNELS:
        raise ValueError(
            f"No cytometer has {adata.n_vars:,} channels. For RNA counts, run sc.pp.normalize_total and "
            "sc.pp.log1p instead."
        )
    if method is None and all(file.instrument == RNA for file in files):
        raise ValueError(
            "These look like RNA counts: whole numbers, mostly 0 or 1, in columns that name no antibodies. "
            "Run sc.pp.normalize_total and sc.pp.log1p instead. If they are ion counts, pass cofactor=5."
        )


def _choose_parameters(
    adata: AnnData,
    values: Floats,
    columns: Ints,
    files: list[FileRecord],
    method: str | None,
    given: Mapping[str, PerMarker],
) -> dict[str, Any]:
    names = list(adata.var_names[columns])
    # Without keywords the instrument is judged from the values, and larger files tell more.
    flow_events = sum(file.events for file in files if file.instrument == FLOW)
    instrument = FLOW if 2 * flow_events >= sum(file.events for file in files) else MASS

    def choose(name: str, default: Any) -> Floats:
        chosen = np.full(len(names), default, dtype=np.float64)
        if isinstance(setting := given.get(name), Mapping):
            chosen[find_markers(setting, names)] = list(setting.values())
        elif setting is not None:
            chosen[:] = setting
        if not np.isfinite(chosen).all() or (name in ("cofactor", "t", "m") and (chosen <= 0).any()):
            raise ValueError(f"{name} must be a finite number above zero, not {setting}.")
        return chosen

    if method == "arcsinh" or (method is None and instrument == MASS):
        panel = var_channels(adata)
        cofactors = [panel[column].cofactor or _COFACTORS[instrument] for column in columns]
        return {"method": "arcsinh", "markers": names, "cofactor": choose("cofactor", cofactors)}
    t = choose("t", transforms.logicle_top(max(f.top for f in files), max(f.reach for f in files)))
    m = choose("m", [transforms.logicle_decades(top) for top in t])
    sample = values[:: max(1, len(values) // _CELLS_FOR_WIDTH), columns].T
    w = choose("w", list(map(transforms.logicle_width, sample, t, m)))
    a = choose("a", 0)
    if ((w < 0) | (2 * w > m) | (a < -w) | (a > m - 2 * w)).any():
        raise ValueError("Logicle needs w from 0 to m / 2, and a from -w to m - 2 w.")
    return {"method": "logicle", "markers": names, "t": t, "w": w, "m": m, "a": a}


class Scale(Step):
    """Map each marker's range, from ``low`` to ``high``, to [0, 1].

    Only the strays among the fitted cells are clipped, and the extremes say how far they reached. New cells
    outside the range may be what the user is looking for, and must not be made to look normal.
    """

    name, per_marker = "scale", ("low", "high", "low_extreme", "high_extreme")
    shared = ("clip", *per_marker)

    @classmethod
    def fit(cls, draft: Draft, clip: bool, stretch_background: bool) -> Self:
        """Find the ranges. That of a background marker is made as wide as the widest."""
        from timeflow.cytometry.background import judge_markers  # This waits for numba.

        values, adata = draft.values, draft.adata
        if broken := list(adata.var_names[~np.isfinite(values).all(axis=0)]):
            raise ValueError(f"{broken[:10]} have NaN or infinite values. Drop those cells or markers.")
        signals = signal_columns(adata)
        require_transformed(adata, values if signals.all() else values[:, signals], None)
        columns = map(np.ascontiguousarray, values.T)
        ends = np.array([(*robust_range(column), column.min(), column.max()) for column in columns])
        low, high = ends.T[:2]
        parameters = {"markers": draft.names, "clip": clip}
        if not stretch_background and (background := judge_markers(adata)["background"].to_numpy()).any():
            high[background] = low[background] + (high - low)[signals].max()
            parameters["background"] = names = list(adata.var_names[background])
            logger.info("As background, these are not stretched: %s.", listed(names))
        return cls(parameters | dict(zip(cls.per_marker, ends.T, strict=True)))

    @override
    def adapted(self, draft: Draft) -> Self:
        if "transform" not in draft.steps:
            require_scale(draft.adata, TRANSFORMED)
        return self

    @override
    def apply(self, draft: Draft) -> None:
        values, columns = draft.values, draft.columns(self.parameters["markers"])
        low, high = np.repeat([[0], [1]], values.shape[1], axis=1).astype(values.dtype)
        low[columns], high[columns] = self.parameters["low"], self.parameters["high"]
        values -= low
        values /= np.where(high > low, high - low, 1)
        if self.parameters["clip"] and "high_extreme" not in self.parameters:
            # Version 0.1 clipped new cells too. Its ranges still do, for those that lie just outside them.
            np.clip(values, 0, 1, out=values, where=(values > -FENCE) & (values < 1 + FENCE))
