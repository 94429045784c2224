"""Project a cohort file by file, here or on a Dask cluster."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import io, keys, pp
from timeflow.atomic import checksum_of, recording, require_results, spare_inputs
from timeflow.cytometry.cleaning.lost import JUNK_SHARE, junk_shares
from timeflow.cytometry.files.fcs_writer import lineage_channels, write_results
from timeflow.cytometry.files.panel_table import plain_panel
from timeflow.cytometry.files.sources import FCS, TABLE, AnyPath, file_format, sample_name
from timeflow.data.design import Design
from timeflow.data.doubts import log_doubts
from timeflow.data.formats.schemas import CHECKS
from timeflow.data.records import store
from timeflow.numerics.arrays import Mask
from timeflow.progress import logger, progress_bar
from timeflow.reference.caveats import projection_caveats
from timeflow.reference.summaries import (
    FOLDER,
    OUTDATED,
    SUFFIX,
    FileSummary,
    list_summaries,
    summarise_cells,
)
from timeflow.tl._project import check_max_novelty, place
from timeflow.tl.reference import Reference, as_reference

if TYPE_CHECKING:
    from distributed import Client

COMMAND = "project"
DONE_BEFORE = "done before"
# Raise it when projection changes so much that earlier results must not be compared with new ones.
METHOD = 3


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
    return _rows(job.name, status, summary)


def _rows(name: str, status: str, summary: FileSummary) -> pd.DataFrame:
    return pd.DataFrame({"file": name, "status": status, **summary.checks})


def _status_table(rows: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(rows, ignore_index=True).reindex(columns=["file", "status", *CHECKS, "error"])
    texts = dict.fromkeys(["sample", *table.filter(like="_markers"), "error"], "string")
    return table.astype(texts | {"cells": "Int64"}).fillna(dict.fromkeys(texts, ""))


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
    of_cohort: set[str] = set()  # These doubts are logged once for all files.
    with _warnings_about(job.source, of_cohort) as warnings:
        adata = _read(job, reference)
        chosen = _gated(adata, job)
        align, max_novelty = projection["align"], float(projection["max_novelty"])
        results = place(adata, reference, slots, align, max_novelty, clean=projection["clean"], chosen=chosen)
        of_cohort.update(doubt.message for doubt in projection_caveats(results[0].content["samples"], align))
        store(adata, *results, copy=False)
        checks = {name: c.to_numpy() for name, c in adata.uns[slots.projection]["samples"].items()}
        samples = Design(adata).samples(None).set_categories(checks["sample"])
        read = summarise_cells(adata, samples, slots.pseudotime)
        log_doubts(read.doubts)
    checks[JUNK_SHARE] = junk_shares(adata, samples)
    sums = read.summary.narrowed(read.summary.lineages, reference.panel.markers)
    summary = FileSummary(
        job.source.name,
        checksum,
        reference.identity,
        job.settings,
        checks,
        warnings,
        sums,
        reference.panel.units.text,
    )

    targets["summary"].unlink(missing_ok=True)
    with recording(job.out, targets["h5ad"], COMMAND) as draft:
        io.write_h5ad(adata, draft)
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
    adata = reference.panel.completed(io.read(job.source, **job.settings["reading"]))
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
def _warnings_about(source: Path, muted: set[str]) -> Iterator[list[str]]:
    """Collect this thread's warnings, without the file's folder. A worker may run several files at once.

    The `muted` messages are neither collected nor logged.
    """
    warnings: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            if record.getMessage() in muted:
                return False
            warnings.append(" ".join(record.getMessage().replace(f"{source.parent}{os.sep}", "").split()))
        return True

    logger.addFilter(note)
    try:
        yield warnings
    finally:
        # A new list, since other threads may be going through the old one.
        logger.filters = [other for other in logger.filters if other is not note]


def project_files(
    paths: AnyPath | Iterable[AnyPath],
    reference: Reference | AnyPath,
    out: AnyPath,
    *,
    align: bool = True,
    max_novelty: float = 1.0,
    clean: bool = True,
    gates: AnyPath | None = None,
    keep: str | list[str] | None = None,
    template: str | None = None,
    panel: AnyPath | pd.DataFrame | None = None,
    scale: Literal["linear", "transformed"] | None = None,
    decimal: Literal[".", ","] | None = None,
    data_set: int | None = None,
    overwrite: bool = False,
    list_earlier: bool = False,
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
    clean
        Whether to clean the files, if the reference's were cleaned.
    gates, keep, template
        As in :func:`timeflow.pp.gate`. Events that are not kept, like those that cleaning removes, stay in
        the written files, without a time, and count in no summary.
    panel, scale, decimal, data_set
        As in :func:`timeflow.read`.
    overwrite
        Project all files again, even if `out` has results from another reference, file or setting.
    list_earlier
        Begin the table with the other files that earlier calls projected into `out`.
    client
        A Dask client, whose workers must see the files and `out` under the same paths.
    on_file
        Called with each file's rows of the result, when that file is done.

    Returns
    -------
    A row for each sample of each file, with its ``status`` (``"projected"``, ``"done before"`` or
    ``"failed"``), the columns of ``uns["timeflow_projection"]["samples"]``, the ``junk_share`` that cleaning
    left out, and the ``error``.

    Examples
    --------
    >>> tf.tl.project_files("patients/", "healthy.tfref", "projected")  # doctest: +SKIP
    """
    check_max_novelty(max_novelty)
    named = [Path(path) for path in (reference, gates, panel) if isinstance(path, str | PathLike)]
    reference, folder = as_reference(reference), Path(out).expanduser().absolute()
    if reference.panel.use_rep is not None:
        raise ValueError("The reference was made from an embedding, which files lack. Use tf.tl.project.")
    if template is not None and gates is None:
        raise ValueError("template= names a sample of a workspace, so give that workspace as gates=.")
    gates = None if gates is None else Path(gates).expanduser().absolute()
    # The limit is text because JSON has no infinity.
    placing = {"align": bool(align), "max_novelty": str(float(max_novelty)), "method": METHOD}
    settings = {
        "projection": placing | {"clean": bool(clean), "keep": keep},
        "gating": {"gates": gates and checksum_of(gates), "template": template},
        "reading": {"scale": scale, "decimal": decimal, "data_set": data_set}
        | ({} if panel is None else {"panel": plain_panel(panel)}),
    }
    jobs = [
        Job(n, path.absolute(), folder, settings, overwrite, gates)
        for n, path in io.list_files(paths).items()
    ]
    _claim(folder, reference, jobs, named, overwrite)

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
    own = [rows[job.name] for job in jobs]
    table = _status_table(own)
    log_doubts(projection_caveats(table[table["status"] != "failed"], align))
    if not list_earlier:
        return table
    earlier = {name: path for name, path in list_summaries(folder).items() if name not in rows}
    return _status_table([_rows(n, DONE_BEFORE, FileSummary.load(path)) for n, path in earlier.items()] + own)


def _on_cluster(jobs: list[Job], client: "Client") -> Iterator[pd.DataFrame]:
    """Submit a task for each file. No data lives on the workers, so Dask can rerun a lost one's tasks."""
    from distributed import KilledWorker, as_completed

    futures = {client.submit(project_file, job, pure=False): job for job in jobs}
    suspects = []
    try:
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except Exception as error:
                if isinstance(error, KilledWorker) and len(jobs) > 1:
                    suspects.append(futures[future])
                else:
                    yield futures[future].failure(error)
            future.release()
    finally:
        client.cancel(list(futures))
    # Dask blames all tasks of a worker that keeps dying, so each of those gets a turn alone.
    for job in suspects:
        yield from _on_cluster([job], client)


def _claim(folder: Path, reference: Reference, jobs: list[Job], named: list[Path], overwrite: bool) -> None:
    """Check that no input and no other run's result is in the way, and put the reference in the folder."""
    targets = [target for job in jobs for target in job.targets.values()]
    copy = folder / keys.REFERENCE_FILE
    # A copy that is there already stays as it is, since it may be the very file that was named.
    copies = [] if _holds(copy, reference) else [copy]
    spare_inputs([*named, *(job.source for job in jobs)], [*targets, *copies, *(job.note for job in jobs)])
    # Files that are done are skipped, so their results need not be read.
    pending = [job for job in jobs if overwrite or not job.targets["summary"].exists()]
    require_results(
        folder, [*(target for job in pending for target in job.targets.values()), *copies], COMMAND
    )
    if copies and not overwrite:
        if copy.exists():
            raise FileExistsError(
                f"{folder} belongs to another reference. Choose another folder, or overwrite."
            )
        if taken := [target for target in targets if target.exists()]:
            raise FileExistsError(f"{taken[0]} exists. Choose another folder, or overwrite.")
    for parent in {target.parent for target in targets}:
        parent.mkdir(parents=True, exist_ok=True)
    if copies:
        with recording(folder, copy, COMMAND) as draft:
            reference.save(draft)


def _holds(path: Path, reference: Reference) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return as_reference(path).identity == reference.identity
    return False
