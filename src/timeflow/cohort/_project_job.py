"""Project one file of a cohort, and write its results."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import io, keys
from timeflow.access.results import store
from timeflow.access.summaries import read_samples, summarise_cells
from timeflow.atomic import replacing
from timeflow.cohort._project import place
from timeflow.cohort._reference import Reference
from timeflow.core.cohort.summary import Summary
from timeflow.io.fcs_results import lineage_channels, write_results
from timeflow.io.sources import FCS, TABLE, file_format, sample_name
from timeflow.io.summaries import FOLDER, OUTDATED, SUFFIX, FileSummary

DONE_BEFORE = "done before"


@dataclass(frozen=True)
class Job:
    """One file to project. It holds paths and plain values only, so it is cheap to send to a worker."""

    name: str
    source: Path
    out: Path
    settings: dict[str, Any]
    overwrite: bool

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
        reference = reference or Reference.load(job.out / keys.REFERENCE_FILE)
        with job.source.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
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
    if (earlier.checksum, earlier.reference, earlier.settings) != (
        checksum,
        reference.identity,
        job.settings,
    ):
        raise ValueError(
            "There is a result under its name from another file, reference or setting. "
            "Choose another folder, or overwrite."
        )
    return earlier if all(target.exists() for target in job.targets.values()) else None


def _project_and_write(job: Job, checksum: str, reference: Reference) -> FileSummary:
    slots, targets, projection = keys.Keys(), job.targets, job.settings["projection"]
    adata = _read(job, reference)
    results = place(
        adata, reference, None, projection["align"], float(projection["max_novelty"]), None, None, slots
    )
    store(adata, *results, copy=False)
    sums, *_ = summarise_cells(adata, read_samples(adata, None).codes, slots.pseudotime)
    checks = {name: c.to_numpy() for name, c in adata.uns[slots.projection]["samples"].items()}
    sums = _with_markers(sums, reference.panel.markers)
    summary = FileSummary(job.source.name, checksum, reference.identity, job.settings, checks, sums)

    targets["summary"].unlink(missing_ok=True)
    with replacing(targets["h5ad"], overwrite=True) as draft:
        adata.write_h5ad(draft)
    if "fcs" in targets:
        times, data_set = adata.obs[[slots.pseudotime, slots.novelty]], job.settings["reading"]["data_set"]
        write_results(job.source, targets["fcs"], times, lineage_channels(adata), data_set)
    if "csv" in targets:
        io.write_table(
            adata.obs[[key for result in results for key in result.slots["obs"]]].rename_axis("cell"),
            targets["csv"],
            overwrite=True,
        )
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


def _with_markers(summary: Summary, markers: list[str]) -> Summary:
    """Give all files the reference's markers. Those that this one lacks are NaN."""
    columns = pd.Index(summary.markers).get_indexer(markers)
    totals, scatter = (
        np.where(columns >= 0, a[..., columns], np.nan) for a in (summary.totals, summary.scatter)
    )
    return replace(summary, markers=markers, totals=totals, scatter=scatter)
