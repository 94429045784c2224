"""Project one file of a cohort, and write its results."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import io, keys, pp
from timeflow.access.files import forget_folders
from timeflow.access.results import store
from timeflow.access.summaries import read_samples, summarise_cells
from timeflow.cohort._project import place
from timeflow.cohort._reference import Reference, as_reference
from timeflow.core.arrays import Mask
from timeflow.io.fcs_results import lineage_channels, write_results
from timeflow.io.results import checksum_of, recording, require_results, write_h5ad
from timeflow.io.sources import FCS, TABLE, file_format, sample_name
from timeflow.io.summaries import FOLDER, OUTDATED, SUFFIX, FileSummary
from timeflow.progress import logger

COMMAND, DONE_BEFORE = "project", "done before"
# Raise it when projection changes so much that earlier results must not be compared with new ones.
METHOD = 2


@dataclass(frozen=True)
class Job:
    """One file to project. It holds paths and plain values only, so it is cheap to send to a worker."""

    name: str
    source: Path
    out: Path
    settings: dict[str, Any]
    overwrite: bool
    gates: Path | None

    @property
    def targets(self) -> dict[str, Path]:
        """The files to write, by their format."""
        names = {"summary": f"{FOLDER}/{self.name}{SUFFIX}", "h5ad": f"cells/{self.name}.h5ad"}
        if (kind := file_format(self.source)) in (FCS, TABLE):
            names[kind] = f"{kind}/{self.name}.{kind}"
        return {kind: self.out / name for kind, name in names.items()}

    @property
    def note(self) -> Path:
        """The file that says that the summary is of an earlier input."""
        return self.out / OUTDATED / f"{self.name}.txt"

    def failure(self, error: BaseException) -> pd.DataFrame:
        """Make the row that reports an error."""
        message = error.args[0] if isinstance(error, KeyError) and error.args else str(error)
        return pd.DataFrame(
            {"file": [self.name], "status": "failed", "error": message or type(error).__name__}
        )


def project_file(job: Job, reference: Reference | None = None) -> pd.DataFrame:
    """Project one file unless that has been done, and give its rows. This runs here and on workers alike."""
    try:
        if job.overwrite:
            # Should this file now fail, its earlier result must not enter a comparison.
            job.targets["summary"].unlink(missing_ok=True)
        reference = reference or as_reference(job.out / keys.REFERENCE_FILE)
        checksum = checksum_of(job.source)
        summary, status = _earlier(job, checksum, reference), DONE_BEFORE
        if summary is None:
            summary, status = _project_and_write(job, checksum, reference), "projected"
        job.note.unlink(missing_ok=True)
    except Exception as error:  # Whatever is wrong with one file, the others must go on.
        return job.failure(error)
    return status_rows(job.name, status, summary)


def status_rows(name: str, status: str, summary: FileSummary) -> pd.DataFrame:
    return pd.DataFrame({"file": name, "status": status, **summary.checks})


def _earlier(job: Job, checksum: str, reference: Reference) -> FileSummary | None:
    """Find a finished result of this job. The summary is written last, so it vouches for the other files."""
    if job.overwrite or not job.targets["summary"].exists():
        return None
    earlier = FileSummary.load(job.targets["summary"])
    if earlier.checksum != checksum:
        job.note.parent.mkdir(exist_ok=True)
        job.note.write_text("The input changed after it was projected. Project it again with --overwrite.\n")
    same_inputs = (earlier.checksum, earlier.reference) == (checksum, reference.identity)
    if same_inputs and earlier.settings["projection"]["method"] < METHOD:
        return None
    if not same_inputs or earlier.settings != job.settings:
        raise ValueError(
            "There is a result under its name from another file, reference or setting. "
            "Choose another folder, or overwrite."
        )
    return earlier if all(target.exists() for target in job.targets.values()) else None


def _project_and_write(job: Job, checksum: str, reference: Reference) -> FileSummary:
    slots, targets, projection = keys.Keys(), job.targets, job.settings["projection"]
    if targets["summary"].exists():
        # Files without a summary were checked before the work began. This one was expected to be skipped.
        require_results(job.out, targets.values(), COMMAND)
    with _warnings_about(job.source) as warnings:
        adata = _read(job, reference)
        chosen = _gated(adata, job)
        align, max_novelty = projection["align"], float(projection["max_novelty"])
        results = place(adata, reference, slots, align, max_novelty, clean=projection["clean"], chosen=chosen)
    forget_folders(store(adata, *results, copy=False))
    checks = {name: c.to_numpy() for name, c in adata.uns[slots.projection]["samples"].items()}
    sums = summarise_cells(
        adata, read_samples(adata, None).set_categories(checks["sample"]), slots.pseudotime
    ).summary
    sums = sums.narrowed(sums.lineages, reference.panel.markers)
    summary = FileSummary(job.source.name, checksum, reference.identity, job.settings, checks, warnings, sums)

    targets["summary"].unlink(missing_ok=True)
    with recording(job.out, targets["h5ad"], COMMAND) as draft:
        write_h5ad(adata, draft)
    if "fcs" in targets:
        times, data_set = adata.obs[[slots.pseudotime, slots.novelty]], job.settings["reading"]["data_set"]
        with recording(job.out, targets["fcs"], COMMAND) as draft:
            write_results(job.source, draft, times, lineage_channels(adata), data_set)
    if "csv" in targets:
        columns = [key for result in results for key in result.slots["obs"]]
        with recording(job.out, targets["csv"], COMMAND) as draft:
            io.write_table(adata.obs[columns].rename_axis("cell"), draft)
    summary.save(targets["summary"])
    return summary


def _read(job: Job, reference: Reference) -> AnnData:
    adata = io.read(job.source, **job.settings["reading"])
    # The reference may use channels that are set aside by default, such as scatter.
    if aside := [
        name for name in reference.panel.markers if name in adata.obs and name not in adata.var_names
    ]:
        adata = io.read(job.source, markers=[*adata.var_names, *aside], **job.settings["reading"])
    # Among all files, this one may need its folder's name to be told apart.
    if list(adata.obs[keys.SAMPLE].unique()) == [sample_name(job.source)]:
        adata.obs[keys.SAMPLE] = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [job.name])
    return adata


def _gated(adata: AnnData, job: Job) -> Mask | bool:
    """Label the cells with their gates, and tell which to keep. The others keep their rows in the results."""
    if job.gates is not None:
        pp.gate(adata, job.gates, template=job.settings["gating"]["template"])
    if (keep := job.settings["projection"]["keep"]) is None:
        return True
    kept = pp.gate(adata, keep=keep, copy=True)
    assert kept is not None
    return adata.obs_names.isin(kept.obs_names)


@contextmanager
def _warnings_about(source: Path) -> Iterator[list[str]]:
    """Collect this thread's warnings, without the file's folder. A worker may run several files at once."""
    warnings: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            warnings.append(" ".join(record.getMessage().replace(f"{source.parent}{os.sep}", "").split()))
        return True

    logger.addFilter(note)
    try:
        yield warnings
    finally:
        # A new list, since other threads may be going through the old one.
        logger.filters = [other for other in logger.filters if other is not note]
