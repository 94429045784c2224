"""List the channels of files, and what a run would do to them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from timeflow import keys, report
from timeflow.cli import _inputs
from timeflow.cli._journal import Journal

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_MOST_ROWS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    _inputs.add_reading(parser)
    _inputs.add_names(parser, "--markers", "the channels that a run would order the cells by")
    _inputs.add_preprocessing(parser)


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read and preprocess in memory. Whatever would stop a run is reported after all that can be shown."""
    files = _inputs.input_files(options)
    try:
        adata = _inputs.read(files.values(), options, options.markers)
    except (ValueError, KeyError):
        for path in files.values() if len(files) > 1 else []:
            try:
                markers = _inputs.read([path], options).var_names
                print(f"{path.name}: {', '.join(markers[:_MOST_ROWS])}")
            except ValueError as error:
                print(error)
        raise
    try:
        if not _inputs.is_prepared(adata, options):
            _inputs.preprocess(adata, options)
    finally:
        _print_contents(adata)
    print()
    for step, words in report.preprocessing_steps(adata).items():
        print(f"{step}: {words}")


def _print_contents(adata: AnnData) -> None:
    print(f"{adata.n_obs:,} cells and {adata.n_vars:,} markers")
    if keys.FILES in adata.uns:
        _print_table(report.file_table(adata))
    _print_table(report.channel_table(adata))
    print(f"\nLabels: {', '.join(adata.obs.select_dtypes(exclude='number'))}")


def _print_table(table: pd.DataFrame) -> None:
    rows = [list(table.columns), *table.head(_MOST_ROWS).astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if len(table) > _MOST_ROWS:
        print(f"and {len(table) - _MOST_ROWS:,} more")
