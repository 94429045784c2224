"""Write what a run found: ``result.h5ad``, ``cells.csv``, the FCS files again and ``report.html``."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli._journal import Journal
from timeflow.cli._output import OutputFolder
from timeflow.progress import logger

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

RESULT, CELLS, REPORT = "result.h5ad", "cells.csv", "report.html"


@dataclass(frozen=True)
class Results:
    """The files that a run is going to write."""

    folder: OutputFolder
    fcs_inputs: Mapping[str, Path]
    options: argparse.Namespace

    @classmethod
    def plan(cls, options: argparse.Namespace, files: Mapping[str, Path]) -> Results:
        """Check, before any work, that the results of these input files can be written."""
        from timeflow.cytometry.files.sources import (
            FCS,
            file_format,  # Here, to keep --help quick.
        )

        fcs = {sample: path for sample, path in files.items() if file_format(path) == FCS}
        names = [RESULT, CELLS, *map(fcs_name, fcs), REPORT]
        folder = OutputFolder(options, names, files.values())
        if earlier := sorted({path.stem for path in folder.path.glob(fcs_name("*"))} - fcs.keys()):
            logger.warning(
                "%d file(s) in %s are not from this run, so their times are on another scale: %s",
                len(earlier),
                folder.path / "fcs",
                ", ".join(earlier[:20]),
            )
        return cls(folder, fcs, options)

    def write(self, adata: AnnData, page: report.Page, times: pd.DataFrame, journal: Journal) -> None:
        """Write all files or none. `times` has a row for each cell, and is added to the FCS files."""
        # Here, to keep --help quick.
        from timeflow.cytometry.files.fcs_writer import lineage_channels, write_results
        from timeflow.data.outputs import write_h5ad
        from timeflow.data.provenance import forget_folders

        with journal.step("Writing"), self.folder.draft() as draft:
            blocks = [block for section in page.sections for block in section.blocks]
            adata.uns[keys.WARNINGS] = [block["text"] for block in blocks if block["kind"] == "warning"]
            forget_folders(adata)
            write_h5ad(adata, draft / RESULT)
            tf.io.write_table(cell_table(adata), draft / CELLS)
            rows = adata.obs.groupby(keys.FILE, observed=False).indices if self.fcs_inputs else {}
            lineages = lineage_channels(adata)
            for sample, path in self.fcs_inputs.items():
                own = rows.get(sample, [])
                target = draft / fcs_name(sample)
                write_results(path, target, times.iloc[own], lineages.iloc[own], self.options.data_set)
            (draft / REPORT).write_text(page.html(), encoding="utf-8")
        journal.say(f"Done. Open {self.folder.path / REPORT}")


def fcs_name(sample: str) -> str:
    """Name a sample's FCS file within the results."""
    return f"fcs/{sample}.fcs"


def cell_table(adata: AnnData) -> pd.DataFrame:
    """Get each cell's labels and results, without the channels that were set aside."""
    table = adata.obs.rename_axis("cell")
    if keys.FILES in adata.uns:
        panel = adata.uns[keys.FILES]["channels"]
        measured = panel.loc[panel["kind"] != "label", "name"].astype(str)
        table = table.drop(columns=table.select_dtypes("number").columns.intersection(measured))
    if keys.FILE in table and table[keys.FILE].astype(str).equals(table[keys.SAMPLE].astype(str)):
        table = table.drop(columns=keys.FILE)
    for prefix in (keys.TIMEFLOW, keys.DELOREAN):
        fates = adata.obsm.get(keys.Keys(prefix).fate_probabilities, {})
        table = table.assign(**{f"fate {name}": column.to_numpy() for name, column in fates.items()})
    return table


def finished_page(
    page: report.Page, options: argparse.Namespace, settings: Mapping[str, object], journal: Journal
) -> report.Page:
    """Put the run's warnings near the top of a page, and its steps, settings and versions at the end."""
    for warning in journal.warnings:
        page.doubt(journal.without_folders(warning))
    chosen: dict[str, object] = {
        f"--{name.replace('_', '-')}": journal.without_folders(str(value))
        if isinstance(value, str | Path)
        else value
        for name, value in vars(options).items()
        if name not in ("command", "inputs") and value
    }
    page.sections.append(report.record_section(journal.command, journal.seconds, chosen | dict(settings)))
    return page
