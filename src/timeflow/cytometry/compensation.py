"""The step that removes the spillover between fluorescence channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from anndata import AnnData
from typing_extensions import override

from timeflow import keys
from timeflow.cytometry.spillover import Spillover, same_spillover
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import (
    FileRecord,
    files_to_uns,
    in_file,
    obs_channels,
    read_files,
    read_panel,
    record_lost,
    recorded_files,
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


@dataclass(frozen=True)
class Compensate(Step):
    """Compensate some ``files``: with one ``matrix`` over ``detectors``, or else each with its own.

    A ``workspace`` may have given them theirs, as :func:`workspace_record` describes.
    """

    name, shared = "compensate", ("detectors", "matrix")
    records: Sequence[FileRecord] = ()

    @classmethod
    def fit(cls, draft: Draft, given: Spillover | None) -> Self:
        """Find the files that need it."""
        files = current_files(draft)
        if given is None:
            cure = "give a matrix=, or leave out this step if they need none"
            require_record(draft.adata, files, "what spillover each file has", cure)
            return cls._each_own(draft, files)
        _require_uncompensated(files, draft.steps)
        names = np.array([file.name for file in files], dtype=object)
        return cls({"files": names, "detectors": list(given.detectors), "matrix": given.matrix}, files)

    @classmethod
    def by_workspace(cls, draft: Draft, workspace: str, matrices: list[str]) -> Self:
        """Give each of the :func:`current_files` a matrix."""
        _require_uncompensated(files := current_files(draft), draft.steps)
        return cls._each_own(
            draft, [f.with_matrix(m, workspace) for f, m in zip(files, matrices, strict=True)]
        )

    @classmethod
    def _each_own(cls, draft: Draft, files: list[FileRecord]) -> Self:
        names = np.array(_spilled(draft.adata, files, draft.steps), dtype=object)
        return cls({"files": names, **workspace_record(files)}, files)

    @override
    def adapted(self, draft: Draft) -> Self:
        if (given := given_matrix(self.parameters)) is not None:
            return self.fit(draft, given)
        files, used = current_files(draft), self.parameters.get("workspace", {})
        if used.get("spillover"):
            files = [f if f.workspace else f.with_matrix(used["spillover"], used["name"]) for f in files]
            return self._each_own(draft, files)
        step = self.fit(draft, None)
        without = [f.name for f in files if f.scale == LINEAR and not (f.spillover or f.compensated)]
        if without and len(self.parameters["files"]):
            raise ValueError(
                f"{without[:5]} have no spillover matrix, while the source's files were compensated with "
                "theirs. Export them with their matrix, or run tf.pp.compensate on them first."
            )
        if used.get("edited") and any(own_spillover(file) and not file.workspace for file in files):
            message = (
                f"The source's files had different matrices in {used['name']}, so the new files were "
                "compensated with their cytometer's. To use others, gate them with a workspace of their own."
            )
            draft.doubts.append(Doubt("not replayed", message))
        return step

    @override
    def apply(self, draft: Draft) -> None:
        if "workspace" in self.parameters:
            record_matrices(draft, self.records)
            logger.info("Compensating as %s does.", self.parameters["workspace"]["name"])
        if plan := {file: own for file in self.records if (own := removed_spillover(self.parameters, file))}:
            _compensate(draft, plan, len(self.records))
        else:
            logger.info("There is no spillover to remove.")


def current_files(draft: Draft) -> list[FileRecord]:
    """List the files, with the matrices that a workspace may have given them in this very draft."""
    has_workspace = any("workspace" in step for step in draft.steps.values())
    return read_files(draft.current() if has_workspace else draft.adata)


def workspace_record(files: Sequence[FileRecord]) -> dict[str, Any]:
    """Give a step's ``workspace``, if the files have their matrices from one.

    It has a ``name``, and tells whether it has ``edited`` the cytometer's matrices. If it has replaced them
    all by one, that is its ``spillover``, which new files get too.
    """
    if not (name := next((file.workspace for file in files if file.workspace), "")):
        return {}
    edited = any(file.workspace and not same_spillover(file.spillover, file.acquired) for file in files)
    is_shared = edited and all(same_spillover(file.spillover, files[0].spillover) for file in files[1:])
    return {"workspace": {"name": name, "edited": edited, "spillover": files[0].spillover * is_shared}}


def record_matrices(draft: Draft, files: Sequence[FileRecord]) -> None:
    """Note the files' matrices, for all that reads them from now on."""
    adata, new = draft.adata, {file.name: file for file in files}
    if keys.FILES in adata.uns and not record_lost(adata):
        # Whatever else was judged of the files just now is not for the record.
        records = [
            replace(new.get(own.name, own), scale=own.scale, evidence=own.evidence)
            for own in recorded_files(adata)
        ]
        stored = files_to_uns(records, read_panel(adata))
        draft.uns[keys.FILES] = stored | {"channels": draft.uns.get(keys.FILES, stored)["channels"]}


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
