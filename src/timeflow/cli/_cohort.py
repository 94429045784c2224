"""The commands for a cohort: ``project`` and ``compare``."""

from __future__ import annotations

import ctypes
import platform
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import timeflow as tf
from timeflow import keys, report
from timeflow.cli._journal import Journal, stop_if_interrupted
from timeflow.cli._options import given
from timeflow.cli._output import COUNTS, REPORT, RESULT, OutputFolder, finished_page, side_files

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_OVERVIEW, _OVERVIEW_PAGE = "projection.csv", "projection.html"
_TABLES = ("effects", "contrasts", "findings", "tests", "curves", "samples")


def project(options: Namespace, journal: Journal) -> None:
    """Place files on a reference, one by one. Run it again to go on after an interruption."""
    files = tf.io.list_files(options.inputs, exclude=side_files(options))
    if options.reference.is_dir():
        options.reference /= keys.REFERENCE_FILE
    reference = cast("tf.Reference", tf.Reference.load(options.reference))  # project_files refuses a course.
    # The overview covers the whole folder, and is made anew by every run.
    renewing = Namespace(**vars(options) | {"overwrite": True})
    folder = OutputFolder(renewing, [_OVERVIEW, _OVERVIEW_PAGE, COUNTS], files.values())

    def tell(rows: pd.DataFrame) -> None:
        journal.say("  {file}: {status}".format_map(rows.iloc[0]))
        stop_if_interrupted()
        if platform.libc_ver()[0] == "glibc":  # The holes in its heap would add up from file to file.
            ctypes.CDLL(None).malloc_trim(0)

    with _client(options.scheduler) as client, journal.step("Projecting"):
        table = tf.tl.project_files(
            files.values(),
            reference,
            folder.path,
            clean=options.cleaning is not False,
            template=options.gate_template,
            list_earlier=True,
            client=client,
            on_file=tell,
            **given(options, "align", "max_novelty", "gates", "keep", "overwrite"),
            **given(options, "panel", "scale", "decimal", "data_set"),
        )
    table["error"] = table["error"].map(journal.without_folders)
    n_failed, n_files = (table["status"] == "failed").sum(), table["file"].nunique()
    summary = f"{table['cells'].sum():,} cells, from {n_files - n_failed:,} of {n_files:,} file(s)."
    sections = [
        report.doubt_section([]),
        *report.projection_sections(table),
        report.reference_section(reference),
    ]
    with folder.draft() as draft:
        tf.io.write_table(table.set_index("file"), draft / _OVERVIEW)
        tf.io.write_table(_lineage_counts(folder.path), draft / COUNTS)
        folder.add_page(
            finished_page("Projection", summary, sections, options, journal), draft, _OVERVIEW_PAGE
        )
    if n_failed:
        raise ValueError(f"{n_failed:,} of {len(files):,} files failed. See {folder.path / _OVERVIEW_PAGE}")
    journal.say(f"Done. Open {folder.path / _OVERVIEW_PAGE}")


def _lineage_counts(folder: Path) -> pd.DataFrame:
    """Count the cells of each projected file, without reading their values."""
    import anndata
    import pandas as pd

    files = sorted(folder.glob("cells/*.h5ad"))
    counts = [tf.get.lineage_counts(anndata.read_h5ad(path, backed="r"), keys.FILE) for path in files]
    return pd.concat(counts) if counts else pd.DataFrame()


def _client(scheduler: str | None) -> AbstractContextManager[Any]:
    if scheduler is None:
        return nullcontext()
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise ValueError('--scheduler needs Dask. Install it with: pip install "sc-timeflow[dask]"') from None
    return Client(scheduler, set_as_default=False)


def compare(options: Namespace, journal: Journal) -> None:
    """Compare samples between conditions, or each with the healthy range.

    Without --condition-key, each sample is scored against the reference. With --control reference, its
    samples are the controls.
    """
    for name, values in given(options, "condition_key", "control").items():
        setattr(options, name, values if len(values) > 1 else values[0])
    cells, reference = options.results / RESULT, options.results / keys.REFERENCE_FILE
    of_run = cells.is_file() and not (options.results / "summaries").is_dir()
    inputs = [cells] if of_run else [reference, *options.results.glob("summaries/*")]
    folder = OutputFolder(options, [*(f"{name}.csv" for name in _TABLES), RESULT, REPORT], inputs)
    with journal.step("Reading the results"):
        if of_run:
            samples = tf.read(cells)
            for warning in samples.uns.get(keys.WARNINGS, []):
                journal.warn(str(warning))
            if options.sample_sheet:
                tf.io.add_sample_sheet(samples, options.sample_sheet)
        else:
            samples = tf.io.read_summaries(options.results, sample_sheet=options.sample_sheet)
    control = {"reference": reference} if _against_reference(samples, options) else given(options, "control")
    if of_run and "reference" in control:
        raise ValueError(
            "A run has no reference to compare with. Name --condition-key, and a --control among its values."
        )
    design = given(options, "sample_key", "condition_key", "subject_key", "pair_key", "covariates", "trend")
    tests = given(options, "exclude", "each_sample", "markers", "lineages", "alpha", "correction")
    with journal.step("Comparing"):
        tf.tl.compare(samples, rng=options.seed or 0, **design | control | tests)
    with journal.step("Drawing the report"):
        sizes, sections = tf.get.compare(samples, "samples")["cells"], report.comparison_sections(samples)
        sections.append(report.methods_section(samples))
    summary = f"{len(sizes):,} samples, with {sizes.sum():,} cells."
    with folder.draft() as draft:
        for name in _TABLES:
            table = tf.get.compare(samples, cast(Any, name), units=options.units)
            tf.io.write_table(table.set_index(table.columns[0]), draft / f"{name}.csv")
        tf.io.write_h5ad(samples, draft / RESULT)
        folder.add_page(finished_page("Comparison", summary, sections, options, journal), draft)
    journal.say(f"Done. Open {folder.path / REPORT}")


def _against_reference(samples: AnnData, options: Namespace) -> bool:
    """Tell whether the reference's samples are the controls. A condition of that name goes first."""
    if options.condition_key is None:
        return options.control in (None, keys.REFERENCE)
    if isinstance(options.condition_key, list):
        return False
    if options.condition_key not in samples.obs:
        raise ValueError(
            f"The samples have no {options.condition_key!r}. Give it in a --sample-sheet, or choose from "
            f"{list(samples.obs)}."
        )
    return bool(
        options.control == keys.REFERENCE and keys.REFERENCE not in list(samples.obs[options.condition_key])
    )
