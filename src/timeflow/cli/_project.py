"""Place files on a reference, one by one. Run it again to go on after an interruption."""

from __future__ import annotations

import argparse
import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs
from timeflow.cli._journal import Journal
from timeflow.cli._output import OutputFolder, add_output
from timeflow.cli._preprocessing import add_selection
from timeflow.cli._results import finished_page
from timeflow.cli._signals import stop_if_interrupted

if TYPE_CHECKING:
    import pandas as pd

TABLE, REPORT = "projection.csv", "projection.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument(
        "--reference",
        required=True,
        type=Path,
        metavar="FILE",
        help="a .tfref file, or the results of timeflow reference",
    )
    add_output(parser)
    parser.add_argument(
        "--align",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="match each sample's staining to the reference to place its cells, but test what was measured",
    )
    parser.add_argument(
        "--max-novelty",
        type=float,
        default=1.0,
        metavar="X",
        help="cells above it are flagged, and foreign ones get no time (default: 1)",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://node1:8786")
    _inputs.add_reading(parser, labelled=False)
    add_selection(parser)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Project, and report on all files, even if some failed."""
    files = _inputs.input_files(options)
    if options.reference.is_dir():
        options.reference /= keys.REFERENCE_FILE
    from timeflow.tl.reference import as_reference

    reference = as_reference(options.reference)
    # The overview covers the whole folder, and is made anew by every run.
    folder = OutputFolder(
        argparse.Namespace(**vars(options) | {"overwrite": True}), [TABLE, REPORT], files.values()
    )
    shared = ("align", "max_novelty", "gates", "keep", "panel", "scale", "decimal", "data_set", "overwrite")
    settings = {name: vars(options)[name] for name in shared}
    settings.update(clean=not options.no_cleaning, template=options.gate_template)

    def tell(rows: pd.DataFrame) -> None:
        journal.say(f"  {rows['file'].iloc[0]}: {rows['status'].iloc[0]}")
        stop_if_interrupted()
        _return_free_memory()

    with _client(options.scheduler) as client, journal.step("Projecting"):
        table = tf.tl.project_files(
            files.values(), reference, folder.path, client=client, on_file=tell, **settings
        )
    n_failed = int((table["status"] == "failed").sum())
    from timeflow.reference.status import with_earlier_files

    table = with_earlier_files(table, folder.path)
    table["error"] = table["error"].map(journal.without_folders)
    n_files = table["file"].nunique()
    summary = f"{table['cells'].sum():,} cells, from {n_files - n_failed:,} of {n_files:,} file(s)."
    page = report.Page(
        "Projection", summary, [*report.projection_sections(table), report.reference_section(reference)]
    )
    with folder.draft() as draft:
        tf.io.write_table(table.set_index("file"), draft / TABLE)
        (draft / REPORT).write_text(finished_page(page, options, {}, journal).html(), encoding="utf-8")
    if n_failed:
        raise ValueError(f"{n_failed:,} of {len(files):,} files failed. See {folder.path / REPORT}")
    journal.say(f"Done. Open {folder.path / REPORT}")


def _return_free_memory() -> None:
    """Make glibc give back the holes in its heap, which would add up from file to file."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _client(scheduler: str | None) -> AbstractContextManager[Any]:
    if scheduler is None:
        return nullcontext()
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise ValueError('--scheduler needs Dask. Install it with: pip install "sc-timeflow[dask]"') from None
    return Client(scheduler, set_as_default=False)
