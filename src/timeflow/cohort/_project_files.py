"""Project a cohort file by file, here or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd

from timeflow import io, keys
from timeflow.access.caveats import projection_caveats
from timeflow.cohort._project import check_max_novelty
from timeflow.cohort._project_job import COMMAND, DONE_BEFORE, METHOD, Job, project_file, status_rows
from timeflow.cohort._reference import Reference, as_reference
from timeflow.formats.schemas import CHECKS
from timeflow.io.panel import plain_panel
from timeflow.io.results import checksum_of, recording, require_results, spare_inputs
from timeflow.io.sources import AnyPath
from timeflow.io.summaries import FileSummary, list_summaries
from timeflow.progress import logger, progress_bar

if TYPE_CHECKING:
    from distributed import Client

_COLUMNS = ["file", "status", *CHECKS, "error"]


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
    table = _table([rows[job.name] for job in jobs])
    for caveat in projection_caveats(table[table["status"] != "failed"], align):
        logger.warning("%s", caveat)
    return table


def with_earlier_files(table: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Add to a result of :func:`project_files` the files that other calls projected into its folder."""
    earlier = [
        status_rows(name, DONE_BEFORE, FileSummary.load(path))
        for name, path in list_summaries(folder).items()
        if not (table["file"] == name).any()
    ]
    return pd.concat([_table(earlier), table], ignore_index=True) if earlier else table


def _table(rows: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(rows, ignore_index=True).reindex(columns=_COLUMNS)
    texts = dict.fromkeys(["sample", *table.filter(like="_markers"), "error"], "string")
    return table.astype(texts | {"cells": "Int64"}).fillna(dict.fromkeys(texts, ""))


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
