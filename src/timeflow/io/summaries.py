"""The small file that sums up one projected file, and a folder of these as an AnnData."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.access.summaries import summaries_to_adata
from timeflow.core.cohort.summary import Summary
from timeflow.formats.archive import read_archive, write_archive
from timeflow.formats.schemas import SUMMARY
from timeflow.io._sample_sheet import describe_samples
from timeflow.io.sources import AnyPath

FOLDER, SUFFIX = "summaries", ".tfsum"
OUTDATED = "outdated"  # A folder with a note for each summary whose input has changed since.


@dataclass(frozen=True)
class FileSummary:
    """A file's samples, what was noticed about each, and all that the result depends on."""

    source: str
    checksum: str
    reference: str
    settings: dict[str, Any]
    checks: dict[str, Any]  # columns, with a row for each sample
    warnings: list[str]
    summary: Summary

    def save(self, path: Path) -> None:
        """Write the file whole or not at all."""
        write_archive(path, SUMMARY, self, overwrite=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what :meth:`save` wrote."""
        content = read_archive(path, SUMMARY)
        return cls(summary=Summary(**content.pop("summary")), **content)


def list_summaries(folder: AnyPath) -> dict[str, Path]:
    """List the summaries in a folder of results, by the names of their files."""
    paths = sorted(Path(folder, FOLDER).expanduser().glob(f"*{SUFFIX}"))
    # macOS leaves such companions on other systems' disks.
    return {path.stem: path for path in paths if not path.name.startswith("._")}


def with_sample_sheet(
    obs: pd.DataFrame, sheet: AnyPath | pd.DataFrame, files: Mapping[str, str]
) -> pd.DataFrame:
    """Add a sheet's columns to rows that name their file. `files` has each one's name on the disk."""
    # Where files shared a name, theirs begins with the folder that told them apart.
    sources = {name: Path(name.removesuffix(Path(own).stem).rstrip("_"), own) for name, own in files.items()}
    rows = describe_samples(sheet, sources, None, expect_all=True)
    file_of_row = pd.Index(list(files)).get_indexer(obs[keys.FILE])
    return obs.assign(**{name: column.array[file_of_row] for name, column in rows.items()})


def read_summaries(folder: AnyPath, *, sample_sheet: AnyPath | pd.DataFrame | None = None) -> AnnData:
    """Read the summaries that :func:`timeflow.tl.project_files` wrote, for :func:`timeflow.tl.compare`.

    Parameters
    ----------
    folder
        The folder of the projection's results.
    sample_sheet
        A row for each of the projected files, as in :func:`timeflow.read`. Files to which its column
        ``sample`` gives the same name are pooled in a comparison.

    Returns
    -------
    An AnnData with a row for each sample of each file, and no cells. ``obs`` has the sample sheet's columns,
    ``timeflow_file``, the columns of the projection's table of samples, and each file's ``warnings``.

    Examples
    --------
    >>> samples = tf.io.read_summaries("projected", sample_sheet="samples.csv")  # doctest: +SKIP
    >>> tf.tl.compare(samples, condition_key="diagnosis", control="healthy")  # doctest: +SKIP
    """
    files = {name: FileSummary.load(path) for name, path in list_summaries(folder).items()}
    if not files:
        raise FileNotFoundError(f"{folder} has no summaries. Name the folder that a projection wrote.")
    if outdated := [name for name in files if Path(folder, OUTDATED, f"{name}.txt").expanduser().exists()]:
        raise ValueError(
            f"{outdated[:20]} changed after they were projected, so their summaries are outdated. "
            "Project them again with overwrite=True."
        )
    (first_name, first), *_ = files.items()
    name_of: dict[str, str] = {}
    for name, file in files.items():
        if (twin := name_of.setdefault(file.checksum, name)) != name:
            raise ValueError(
                f"{twin!r} and {name!r} come from identical files, and would count as two samples. "
                f"Delete the summary of one from {Path(folder, FOLDER)}."
            )
        if (file.reference, file.settings["projection"]) != (first.reference, first.settings["projection"]):
            raise ValueError(
                f"{first_name!r} and {name!r} were projected with different references, settings or "
                "releases. Project all files alike, into one new folder."
            )
    obs = pd.DataFrame(
        [
            dict(zip(file.checks, row, strict=True)) | {keys.FILE: name, "warnings": "\n".join(file.warnings)}
            for name, file in files.items()
            for row in zip(*file.checks.values(), strict=True)
        ]
    )
    if sample_sheet is not None:
        obs = with_sample_sheet(obs, sample_sheet, {name: file.source for name, file in files.items()})
    obs.index = pd.Index(np.arange(len(obs)).astype(str))
    summary = Summary.stack([file.summary for file in files.values()])
    return summaries_to_adata(summary, obs, first.reference, first.settings["projection"]["align"])
