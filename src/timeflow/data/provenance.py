"""The records of where cells came from: the files behind an AnnData, and the steps that they have had."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from timeflow import keys
from timeflow.data.formats.migrations import upgraded
from timeflow.data.formats.schemas import FILES, PREPROCESSING, conformed
from timeflow.numerics.arrays import Floats, Mask, inspected_rows
from timeflow.panel import channels, value_scale
from timeflow.panel.instruments import has_event_length, lacks_signs_of_cytometry, names_mass_cytometry
from timeflow.panel.roles import Column, describe_channels

Steps = dict[str, dict[str, Any]]
"""Each step's parameters, in the order of application."""
CHOICES = ("panel", "gate", "keep")
"""The steps that choose channels or cells, and change no value."""
FLOW, MASS, RNA = "flow", "mass", "RNA"
SPILLOVER_KEYWORDS = ("$SPILLOVER", "SPILL", "SPILLOVER", "$SPILL")
_SHRINKAGE = 2


def in_memory(matrix: Any) -> Any:
    """Load a matrix that may be in a file, or a Dask array. A sparse one stays sparse."""
    if isinstance(matrix, CSRDataset | CSCDataset):
        matrix = matrix.to_memory()
    elif hasattr(matrix, "compute"):
        matrix = matrix.compute()
    return matrix if sparse.issparse(matrix) else np.asarray(matrix)


def steps_done(source: AnnData | Mapping[str, Any]) -> Steps:
    """Read the steps from cells, or from their ``uns["timeflow_pp"]``."""
    stored = source.uns.get(keys.PREPROCESSING) if isinstance(source, AnnData) else source
    if stored is None:
        return {}
    where = f"uns[{keys.PREPROCESSING!r}]"
    stored = upgraded(stored, PREPROCESSING, conformed(stored.get("version"), int, f"{where}.version"), where)
    return {step: dict(stored[step]) for step in conformed(stored, PREPROCESSING.schema, where)["order"]}


def kind_of(step: str) -> str:
    """Drop the number of a step that was made again, such as ``keep_2``."""
    return step.rstrip("_0123456789")


def value_steps(steps: Steps) -> Steps:
    """Leave out the `CHOICES`."""
    return {name: step for name, step in steps.items() if kind_of(name) not in CHOICES}


def joint_steps(parts: Sequence[AnnData]) -> Steps | None:
    """Give the steps of samples that are to be joined, or None if their values cannot be compared.

    Each sample may have had gates of its own, so the choices in which they differ are left out.
    """
    first, *rest = map(steps_done, parts)
    shared = {name: step for name, step in first.items() if all(same_record(step, s.get(name)) for s in rest)}
    for name, step in shared.items():
        if not all(same_record(step.get("workspace"), other[name].get("workspace")) for other in rest):
            step["workspace"] = {"name": "several workspaces", "spillover": "", "edited": True}
    alike = all(list(value_steps(steps)) == list(value_steps(shared)) for steps in [first, *rest])
    return shared if alike else None


def steps_to_uns(steps: Steps) -> dict[str, Any]:
    """Build ``uns["timeflow_pp"]``."""
    return {"version": PREPROCESSING.version, "order": list(steps), **steps}


def same_record(one: Any, other: Any) -> bool:
    """Compare nested parameters, whether or not a round trip through h5ad has made arrays of lists.

    What a step found in particular ``"files"`` or ``"learned"`` there, their ``"workspace"``, and its
    ``"doubts"``, do not count.
    """
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        names = {*one, *other} - {"files", "learned", "workspace", "doubts"}
        return all(same_record(one.get(key), other.get(key)) for key in names)
    return np.asarray(one).tolist() == np.asarray(other).tolist()


@dataclass(frozen=True)
class FileRecord:
    """One row of ``uns["timeflow_files"]["files"]``."""

    name: str
    path: str = ""
    format: str = "AnnData"
    events: int = 0
    instrument: str = ""
    scale: str = value_scale.AMBIGUOUS
    evidence: str = ""
    reach: float = 0.0  # of the values that went to X
    top: float = 0.0  # of the markers' range, 0 if unknown
    compensated: bool = False
    spillover: str = ""  # the FCS keyword's text
    moved: str = ""  # JSON, since a cell of a table holds no mapping
    workspace: str = ""  # whose matrix has taken the place of the keyword in `spillover`
    replaced: str = ""  # that keyword
    origin: str = ""  # the `name_digest` of $FIL
    clock_rate: float = 0.0  # the seconds from $BTIM to $ETIM for each of the clock's, 0 if unknown

    @property
    def acquired(self) -> str:
        """The matrix that is written in the file."""
        return self.replaced if self.workspace else self.spillover

    def with_matrix(self, spillover: str, workspace: str) -> "FileRecord":
        """Give the file the matrix of a workspace, or with blanks its own again."""
        if not spillover:
            return replace(self, spillover=self.acquired, workspace="", replaced="")
        return replace(self, spillover=spillover, workspace=workspace, replaced=self.acquired)

    def moved_detectors(self) -> dict[str, str]:
        """Map each channel that this file has elsewhere to its detector, or to blank if it has none."""
        return json.loads(self.moved or "{}")


def name_digest(name: str) -> str:
    """Give what tells a file's first name again, without keeping it: it may be a patient's."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8] if name else ""


def judged(record: FileRecord, sample: Floats, panel: Sequence[channels.Channel]) -> FileRecord:
    """Fill in what the channels' names and some cells' markers say about the instrument and the scale."""
    named_mass = record.instrument == MASS or names_mass_cytometry(panel)
    verdict = value_scale.judge_scale(sample, named_mass)
    unknown = not (named_mass or record.instrument or record.spillover) and sample.size > 0
    could_be_mass = unknown and all(channel.kind != channels.SCATTER for channel in panel)
    instrument = MASS if named_mass or (could_be_mass and value_scale.looks_like_ion_counts(sample)) else FLOW
    is_table = not record.format.startswith("FCS")
    if unknown and is_table and value_scale.looks_like_counts(sample) and lacks_signs_of_cytometry(panel):
        instrument = RNA
    return replace(record, instrument=instrument, scale=verdict.scale, evidence=verdict.evidence)


def stated(record: FileRecord, scale: str | None) -> FileRecord:
    """Let the user's word, if given, overrule the evidence."""
    if scale is None:
        return record
    if scale not in (value_scale.LINEAR, value_scale.TRANSFORMED):
        raise ValueError(f'scale must be "linear" or "transformed", not {scale!r}.')
    return replace(record, scale=scale, evidence="stated by the user")


def files_to_uns(files: list[FileRecord], panel: list[channels.Channel]) -> dict[str, Any]:
    """Build ``uns["timeflow_files"]``."""
    return {"version": FILES.version} | {
        name: pd.DataFrame(conformed(rows, [FILES.schema[name]], name)).rename(index=str)
        for name, rows in (("files", files), ("channels", panel))
    }


def forget_folders(adata: AnnData) -> None:
    """Leave only the names of the files, in cells that will be shared. A folder's name may be a patient's."""
    if (files := adata.uns.get(keys.FILES, {}).get("files")) is not None:
        names = [PureWindowsPath(path).name for path in files["path"]]  # It splits at either slash.
        adata.uns[keys.FILES] = {**adata.uns[keys.FILES], "files": files.assign(path=names)}


def record_lost(adata: AnnData) -> bool:
    """Tell whether cells came from ``tf.read`` and lack their files' record, as after ``anndata.concat``."""
    if keys.FILES not in adata.uns:
        return keys.FILE in adata.obs and keys.UNRECORDED not in adata.uns
    # With uns_merge=, the tables that differ are dropped, or those of one part are kept.
    if "files" not in _current(adata):
        return True
    present = set(adata.obs[keys.FILE].unique()) if keys.FILE in adata.obs else set()
    return set() < present & set(adata.uns[keys.FILES]["files"]["name"]) < present


def require_record(adata: AnnData, files: list[FileRecord], needed: str, cure: str) -> None:
    """Stop a step that would have to guess what the files' keywords said."""
    if record_lost(adata) and any(f.instrument != MASS and f.scale != value_scale.TRANSFORMED for f in files):
        raise ValueError(
            f"These cells have lost uns[{keys.FILES!r}], which says {needed}. anndata.concat drops it. "
            f"Read the files together, as in tf.read([first, second]), or {cure}."
        )


def recorded_files(adata: AnnData) -> list[FileRecord]:
    """List the files as they were recorded."""
    return [FileRecord(**row) for row in _current(adata)["files"].to_dict("records")]


def read_files(adata: AnnData) -> list[FileRecord]:
    """List the files that still have cells. An AnnData that ``tf.read`` did not make counts as one file."""
    if keys.FILES not in adata.uns or record_lost(adata):
        return [_describe_foreign(adata)]
    files = recorded_files(adata)
    if keys.FILE in adata.obs:
        present = set(adata.obs[keys.FILE].unique())
        files = [file for file in files if file.name in present] or files
    if "transform" in steps_done(adata):
        return files
    # Another tool may have transformed the values since.
    bright = max(file.reach for file in files) > _SHRINKAGE * value_scale.LARGEST_TRANSFORMED
    if bright and value_scale.reach(_marker_sample(adata)) <= value_scale.LARGEST_TRANSFORMED:
        evidence = "its values are far smaller than when it was read"
        return [replace(file, scale=value_scale.AMBIGUOUS, evidence=evidence) for file in files]
    return files


def read_panel(adata: AnnData) -> list[channels.Channel]:
    """List the channels that ``tf.read`` found, whether they went to ``X`` or to ``obs``."""
    if "channels" not in adata.uns.get(keys.FILES, {}):
        return []
    return [channels.Channel(**row) for row in _current(adata)["channels"].to_dict("records")]


def var_channels(adata: AnnData) -> list[channels.Channel]:
    """Describe the columns of ``X``, under their present names."""
    names = list(map(str, adata.var_names))
    detectors = list(map(str, adata.var.get(keys.CHANNEL, names)))
    # A detector may have a channel in ``obs`` too, from files in which its marker moved. Markers come first.
    recorded = {channel.detector: channel for channel in reversed(read_panel(adata))}
    if recorded.keys() >= set(detectors):
        described = [recorded[detector] for detector in detectors]
    else:
        described = _by_names(tuple(detectors), tuple(names))
    return [replace(channel, name=name) for channel, name in zip(described, names, strict=True)]


def obs_channels(adata: AnnData) -> list[channels.Channel]:
    """Describe the channels that were set aside."""
    return [c for c in read_panel(adata) if c.name in adata.obs and c.name not in adata.var_names]


def signal_columns(adata: AnnData) -> Mask:
    """Mark the columns of ``X`` that measure a dye or a metal. If none does, all stand in as markers."""
    signals = np.array([channel.kind in channels.SIGNALS for channel in var_channels(adata)], bool)
    return signals | ~signals.any()


@lru_cache(8)  # One call of a tool asks several times, and on few cells that is a fifth of its time.
def _by_names(detectors: tuple[str, ...], names: tuple[str, ...]) -> list[channels.Channel]:
    return describe_channels(list(map(Column, detectors, names)))


def in_file(panel: Sequence[channels.Channel], file: FileRecord) -> list[channels.Channel]:
    """Give channels, under their recorded names, the detectors that they have in one file: blank for none."""
    moved = file.moved_detectors()
    return [replace(c, detector=moved[c.name]) if c.name in moved else c for c in panel]


def with_detectors(file: FileRecord, panel: Sequence[channels.Channel], own: Mapping[str, str]) -> FileRecord:
    """Note where a file's `own` detectors, by name, are not those that the `panel` records."""
    moved = {c.name: own.get(c.name, "") for c in panel if own.get(c.name) != c.detector}
    return replace(file, moved=json.dumps(moved) if moved else "")


def _current(adata: AnnData) -> Mapping[str, Any]:
    stored = adata.uns[keys.FILES]
    return upgraded(stored, FILES, stored["version"], keys.FILES)


def value_sample(adata: AnnData) -> Floats:
    """Take a few thousand rows of ``X``, to judge it by."""
    if adata.X is None:
        return np.empty((0, adata.n_vars))
    sample = in_memory(adata.X[inspected_rows(adata.n_obs)])
    return sample.toarray() if sparse.issparse(sample) else sample


def _marker_sample(adata: AnnData) -> Floats:
    return value_sample(adata)[:, signal_columns(adata)]


def _describe_foreign(adata: AnnData) -> FileRecord:
    """Use what readfcs and pytometry leave behind, if anything."""
    panel = var_channels(adata)
    meta = adata.uns.get(keys.READFCS_META)
    keywords = meta if isinstance(meta, Mapping) else {}
    # readfcs replaces the text of SPILL with a table whose names it has changed.
    texts = [keywords.get(keyword.strip("$").lower()) for keyword in SPILLOVER_KEYWORDS]
    spillover = next((text for text in texts if isinstance(text, str)), "")
    if not spillover and isinstance(table := keywords.get("spill"), pd.DataFrame):
        spillover = ",".join(map(str, [len(table), *table.columns, *table.to_numpy().ravel()]))
    sample = _marker_sample(adata)
    in_obs = [channels.Channel(name, name, channels.LABEL) for name in map(str, adata.obs)]
    record = FileRecord(
        name="adata",
        # Where keywords were lost, only names can vouch for a mass cytometer, and values cannot.
        instrument=MASS if has_event_length(in_obs) else FLOW if record_lost(adata) else "",
        reach=value_scale.reach(sample),
        events=adata.n_obs,
        # pytometry keeps the values from before its compensation in this layer.
        compensated=bool(spillover and "original" in adata.layers) or any(c.compensated for c in panel),
        spillover=spillover,
    )
    # These cells have no record of files, so the steps say what matrix a workspace gave them.
    for used in (step["workspace"] for step in steps_done(adata).values() if "workspace" in step):
        record = record.with_matrix(used["spillover"], used["name"])
    return judged(record, sample, panel)
