"""The step that removes the spillover between fluorescence channels."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.spillover import Spillover
from timeflow.data.provenance import (
    FileRecord,
    in_file,
    obs_channels,
    read_files,
    read_panel,
    require_record,
    var_channels,
)
from timeflow.data.steps import Draft, Step
from timeflow.data.value_scale import shared_scale
from timeflow.numerics.arrays import Ints
from timeflow.panel.channels import Channel, only_match, spelling_key
from timeflow.panel.matching import listed
from timeflow.panel.value_scale import LINEAR, MIXED, TRANSFORMED
from timeflow.progress import logger

_BLOCK_CELLS = 100_000


class Compensate(Step):
    """Compensate some ``files``: with one ``matrix`` over ``detectors``, or else each with its own."""

    name, shared = "compensate", ("detectors", "matrix")

    @classmethod
    def fit(cls, draft: Draft, given: Spillover | None) -> Self:
        """Find the files that need it."""
        files = read_files(draft.adata)
        if given is not None:
            _require_uncompensated(files, draft.steps)
            names = np.array([file.name for file in files], dtype=object)
            return cls({"files": names, "detectors": list(given.detectors), "matrix": given.matrix})
        cure = "give a matrix=, or leave out this step if they need none"
        require_record(draft.adata, files, "what spillover each file has", cure)
        return cls({"files": np.array(_spilled(draft.adata, files, draft.steps), dtype=object)})

    @override
    def adapted(self, draft: Draft) -> Self:
        step = self.fit(draft, given := given_matrix(self.parameters))
        if given is None and len(self.parameters["files"]):
            files = read_files(draft.adata)
            if without := [f.name for f in files if f.scale == LINEAR and not (f.spillover or f.compensated)]:
                raise ValueError(
                    f"{without[:5]} have no spillover matrix, while the source's files were compensated with "
                    "theirs. Export them with their matrix, or run tf.pp.compensate on them first."
                )
        return step

    @override
    def apply(self, draft: Draft) -> None:
        files = read_files(draft.adata)
        if plan := {file: own for file in files if (own := removed_spillover(self.parameters, file))}:
            _compensate(draft, plan, len(files))
        else:
            logger.info("There is no spillover to remove.")


def given_matrix(step: Mapping[str, Any]) -> Spillover | None:
    """Get the matrix that the user gave this step for all files, if any."""
    return Spillover.of(list(step["detectors"]), step["matrix"]) if "matrix" in step else None


def removed_spillover(step: Mapping[str, Any], file: FileRecord) -> Spillover | None:
    """Get the matrix with which this step compensates a file, if it does."""
    return (given_matrix(step) or own_spillover(file)) if file.name in list(step.get("files", [])) else None


def own_spillover(file: FileRecord) -> Spillover | None:
    """Get the matrix that a file still needs, if any."""
    if file.compensated or not file.spillover:
        return None
    try:
        return Spillover.from_keyword(file.spillover)
    except ValueError as error:
        raise ValueError(
            f"The spillover matrix of {file.name} is unusable: {error}. Give another with matrix=."
        ) from None


def _spilled(adata: AnnData, files: list[FileRecord], done: dict[str, Any]) -> list[str]:
    if not any(file.spillover and not file.compensated for file in files):
        return []
    scale = shared_scale(files)
    if scale == MIXED and _spills_among_transformed(adata, files[0]):
        return []
    if scale == TRANSFORMED and done.get("transform", {}).get("method", "none") == "none":
        return []
    if spilled := [file.name for file in files if own_spillover(file)]:
        _require_untransformed(done)
        if without := [file.name for file in files if not (file.spillover or file.compensated)]:
            raise ValueError(
                f"{without[:5]} have no spillover matrix, while {spilled[0]} has one. "
                "Give one for all files with matrix=, or export them all compensated."
            )
    return spilled


def _spills_among_transformed(adata: AnnData, file: FileRecord) -> bool:
    """Tell whether a partly transformed file's matrix is about its transformed channels."""
    detectors = own.detectors if (own := own_spillover(file)) else ()
    in_matrix = {
        channel.detector: channel.scale for channel in read_panel(adata) if channel.detector in detectors
    }
    linear = [detector for detector, scale in in_matrix.items() if scale == LINEAR]
    if 0 < len(linear) < len(in_matrix):
        raise ValueError(
            f"Of the channels in the spillover matrix of {file.name}, only {listed(linear)} look linear, "
            "so it may be compensated already. If so, leave out this step. If it is raw, read it with "
            'scale="linear".'
        )
    return not linear


def _require_uncompensated(files: list[FileRecord], done: dict[str, Any]) -> None:
    _require_untransformed(done)
    if names := [*done.get("compensate", {}).get("files", []), *(f.name for f in files if f.compensated)]:
        raise ValueError(f"{names[0]} is compensated already. Read uncompensated files to use matrix=.")
    if shared_scale(files) != LINEAR:
        raise ValueError(
            f"{files[0].name} is transformed already ({files[0].evidence}), and only linear values can be "
            'compensated. If they are linear, read them with scale="linear".'
        )


def _require_untransformed(done: dict[str, Any]) -> None:
    if done.keys() & {"transform", "scale", "cell_sizes"}:
        raise ValueError(
            "Compensation comes before the other steps. Read the files again, and start with it."
        )


def _compensate(draft: Draft, plan: dict[FileRecord, Spillover], n_files: int) -> None:
    adata, values, obs = draft.adata, draft.values, draft.obs
    in_x = var_channels(adata)
    in_obs = obs_channels(adata)
    cells_of = _cells_by_file(adata, [file.name for file in plan], n_files)
    for file, spillover in plan.items():
        cells, panel = cells_of[file.name], in_file(in_x + in_obs, file)
        found = np.array([find_detector(name, panel) for name in spillover.detectors])
        if None in found:
            lacking = spillover.detectors[list(found).index(None)]
            raise ValueError(
                f"The spillover matrix of {file.name} names {lacking!r}, which is not one of the channels "
                f"{[c.detector for c in panel if c.detector]}. Compensate before dropping channels, or give "
                "a matrix=."
            )
        if len(set(found)) < len(found):
            raise ValueError(
                f"The spillover matrix of {file.name} names a channel twice. Give another with matrix=."
            )
        is_marker = found < len(in_x)
        names = {
            position: in_obs[found[position] - len(in_x)].name for position in np.flatnonzero(~is_marker)
        }
        obs |= {n: adata.obs[n].to_numpy(np.float32, copy=True) for n in names.values() if n not in obs}
        for rows in np.array_split(cells, len(cells) // _BLOCK_CELLS + 1):
            block = values[rows]
            measured = np.empty((len(rows), len(found)))
            measured[:, is_marker] = block[:, found[is_marker]]
            for position, name in names.items():
                measured[:, position] = obs[name][rows]
            true = spillover.remove_from(measured)
            block[:, found[is_marker]] = true[:, is_marker]
            values[rows] = block
            for position, name in names.items():
                obs[name][rows] = true[:, position]


def _cells_by_file(adata: AnnData, names: list[str], n_files: int) -> dict[str, Ints]:
    if n_files == 1:
        return {names[0]: np.arange(adata.n_obs)}
    cells = adata.obs.groupby(keys.FILE, observed=True).indices if keys.FILE in adata.obs else {}
    if not cells.keys() >= set(names):
        raise ValueError(f"obs[{keys.FILE!r}] no longer says which file each cell is from. Read them again.")
    return {name: cells[name] for name in names}


def find_detector(wanted: str, panel: list[Channel]) -> int | None:
    """Match by detector first, and exactly first: readfcs names the matrix by stain, and changes slashes."""
    stains = [c.name if c.detector else "" for c in panel]
    return only_match(wanted, (str, spelling_key), [c.detector for c in panel], stains)
