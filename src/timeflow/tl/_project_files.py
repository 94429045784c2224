"""Project a cohort file by file, here or on a Dask cluster."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import io, keys
from timeflow.access.summaries import read_samples, summarise_cells
from timeflow.core.cohort.summary import Summary
from timeflow.io._atomic import replacing
from timeflow.io._sources import FCS_SUFFIXES, TABLE_SUFFIXES, AnyPath
from timeflow.io._summaries import FOLDER, SUFFIX, FileSummary
from timeflow.progress import logger, progress_bar
from timeflow.reference._reference import Reference, as_reference
from timeflow.tl._project import check_max_novelty, place, replace_ordering, warn_about

if TYPE_CHECKING:
    from distributed import Client

REFERENCE_COPY = "reference.tfref"
NO_TIME_IN_FCS = 1.2  # FCS readers stumble over NaN, so novel cells sit past the end of the scale.
_COLUMNS = ["file", "status", "sample", "cells", "novel_share", "shift", "shifted_markers", "error"]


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
        for kind, suffixes in {"fcs": FCS_SUFFIXES, "csv": TABLE_SUFFIXES}.items():
            if self.source.suffix.lower() in suffixes:
                names[kind] = f"{kind}/{self.name}.{kind}"
        return {kind: self.out / name for kind, name in names.items()}

    def failure(self, error: BaseException) -> pd.DataFrame:
        """Make the row that reports an error."""
        message = error.args[0] if isinstance(error, KeyError) and error.args else str(error)
        return pd.DataFrame(
            {"file": [self.name], "status": "failed", "error": message or type(error).__name__}
        )


def project_files(
    paths: AnyPath | Iterable[AnyPath],
    reference: Reference | AnyPath,
    out: AnyPath,
    *,
    align: bool = False,
    max_novelty: float = 1.0,
    scale: Literal["linear", "transformed"] | None = None,
    decimal: Literal[".", ","] | None = None,
    data_set: int | None = None,
    overwrite: bool = False,
    client: "Client | None" = None,
    on_file: Callable[[pd.DataFrame], object] | None = None,
) -> pd.DataFrame:
    """Run :func:`project` on each file, and write its results as soon as it is done.

    One file is in memory at a time, on each worker. A second call goes on where the first stopped.
    A file that cannot be projected is reported, and the others go on.

    Parameters
    ----------
    paths
        A file, a folder, or a list of either.
    reference
        A :class:`timeflow.Reference`, or its file.
    out
        The folder of the results. It gets a copy of the reference, and for each file ``cells/NAME.h5ad``,
        ``summaries/NAME.tfsum`` for :func:`timeflow.io.read_summaries`, and ``fcs/NAME.fcs`` or
        ``csv/NAME.csv`` if the file is one of those.
    align, max_novelty
        As in :func:`project`.
    scale, decimal, data_set
        As in :func:`timeflow.read`.
    overwrite
        Project all files again, even if `out` has results from another reference, file or setting.
    client
        A Dask client, whose workers must see the files and `out` under the same paths.
    on_file
        Called with each file's rows of the result, when that file is done.

    Returns
    -------
    A row for each sample of each file, with its ``status`` (``"projected"``, ``"done before"`` or
    ``"failed"``), the columns of ``uns["timeflow_projection"]["samples"]``, and the ``error``.

    Examples
    --------
    >>> tf.tl.project_files("patients/", "healthy.tfref", "projected")  # doctest: +SKIP
    """
    check_max_novelty(max_novelty)
    reference, folder = as_reference(reference), Path(out).expanduser().absolute()
    if reference.panel.use_rep is not None:
        raise ValueError("The reference was made from an embedding, which files lack. Use tf.tl.project.")
    settings = {
        # The limit is text because JSON has no infinity.
        "projection": {"align": bool(align), "max_novelty": str(float(max_novelty))},
        "reading": {"scale": scale, "decimal": decimal, "data_set": data_set},
    }
    jobs = [Job(n, path.absolute(), folder, settings, overwrite) for n, path in io.list_files(paths).items()]
    _claim(folder, reference, jobs, overwrite)

    rows: dict[str, pd.DataFrame] = {}
    finished = (project_file(job, reference) for job in jobs) if client is None else _on_cluster(jobs, client)
    with progress_bar("Projecting", len(jobs)) as bar:
        for result in finished:
            first = result.iloc[0]
            rows[first["file"]] = result
            if first["status"] == "failed":
                logger.warning("%s was not projected. %s", first["file"], first["error"])
            if on_file is not None:
                on_file(result)
            bar.update()
    table = pd.concat([rows[job.name] for job in jobs], ignore_index=True).reindex(columns=_COLUMNS)
    texts = dict.fromkeys(["sample", "shifted_markers", "error"], "string")
    table = table.astype(texts | {"cells": "Int64"}).fillna(dict.fromkeys(texts, ""))
    warn_about(table, align)
    return table


def project_file(job: Job, reference: Reference | None = None) -> pd.DataFrame:
    """Project one file unless that has been done, and give its rows. This runs here and on workers alike."""
    try:
        if job.overwrite:
            # Should this file now fail, its earlier result must not enter a comparison.
            job.targets["summary"].unlink(missing_ok=True)
        reference = reference or Reference.load(job.out / REFERENCE_COPY)
        with job.source.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        summary, status = _earlier(job, checksum, reference), "done before"
        if summary is None:
            summary, status = _project_and_write(job, checksum, reference), "projected"
    except Exception as error:  # Whatever is wrong with one file, the others must go on.
        return job.failure(error)
    return pd.DataFrame({"file": job.name, "status": status, **summary.checks})


def _on_cluster(jobs: list[Job], client: "Client") -> Iterator[pd.DataFrame]:
    """Submit a task for each file. No data lives on the workers, so Dask can rerun a lost one's tasks."""
    from distributed import as_completed

    futures = {client.submit(project_file, job, pure=False): job for job in jobs}
    try:
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except Exception as error:  # Such as a file that kills worker after worker.
                yield futures[future].failure(error)
            future.release()
    finally:
        client.cancel(list(futures))


def _claim(folder: Path, reference: Reference, jobs: list[Job], overwrite: bool) -> None:
    """Check that no input and no other run's result is in the way, and put the reference in the folder."""
    targets = [target for job in jobs for target in job.targets.values()]
    if clash := {job.source.resolve() for job in jobs} & {target.resolve() for target in targets}:
        raise FileExistsError(f"The results would replace the input {clash.pop()}. Choose another folder.")
    copy = folder / REFERENCE_COPY
    if not overwrite:
        if copy.exists() and Reference.load(copy).identity != reference.identity:
            raise FileExistsError(
                f"{folder} belongs to another reference. Choose another folder, or overwrite."
            )
        if not copy.exists() and (taken := [target for target in targets if target.exists()]):
            raise FileExistsError(f"{taken[0]} exists. Choose another folder, or overwrite.")
    for parent in {target.parent for target in targets}:
        parent.mkdir(parents=True, exist_ok=True)
    if overwrite or not copy.exists():
        reference.save(copy, overwrite=overwrite)


def _earlier(job: Job, checksum: str, reference: Reference) -> FileSummary | None:
    """Find a finished result of this job. The summary is written last, so it vouches for the other files."""
    if job.overwrite or not job.targets["summary"].exists():
        return None
    earlier = FileSummary.load(job.targets["summary"])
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
    replace_ordering(adata, results, slots)
    sums, _ = summarise_cells(adata, read_samples(adata, None).codes, slots.pseudotime)
    checks = {name: c.to_numpy() for name, c in adata.uns[slots.projection]["samples"].items()}
    sums = _with_markers(sums, reference.panel.markers)
    summary = FileSummary(str(job.source), checksum, reference.identity, job.settings, checks, sums)

    targets["summary"].unlink(missing_ok=True)
    with replacing(targets["h5ad"], overwrite=True) as draft:
        adata.write_h5ad(draft)
    if "fcs" in targets:
        channels = adata.obs[[slots.pseudotime, slots.novelty]].fillna(NO_TIME_IN_FCS)
        data_set = job.settings["reading"]["data_set"] or 0
        io.extend_fcs(job.source, targets["fcs"], dict(channels.items()), data_set=data_set, overwrite=True)
    if "csv" in targets:
        io.write_table(adata.obs[list(results["obs"])].rename_axis("cell"), targets["csv"], overwrite=True)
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
    if list(adata.obs[keys.SAMPLE].unique()) == [job.source.stem]:
        adata.obs[keys.SAMPLE] = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [job.name])
    return adata


def _with_markers(summary: Summary, markers: list[str]) -> Summary:
    """Give all files the reference's markers. Those that this one lacks are NaN."""
    columns = pd.Index(summary.markers).get_indexer(markers)
    totals, scatter = (
        np.where(columns >= 0, a[..., columns], np.nan) for a in (summary.totals, summary.scatter)
    )
    return replace(summary, markers=markers, totals=totals, scatter=scatter)
