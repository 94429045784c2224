"""List the channels of files, and what a run would do to them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import timeflow as tf
from timeflow import keys, report
from timeflow.cli import _inputs, _preprocessing
from timeflow.cli._journal import Journal

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_MOST_ROWS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    _inputs.add_reading(parser)
    _inputs.add_names(parser, "--markers", "the channels that a run would order the cells by")
    _preprocessing.add_preprocessing(parser)
    parser.add_argument(
        "--write-panel", metavar="CSV", help="write the channels' roles to a new file, to edit for --panel"
    )


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Read and preprocess in memory. Whatever would stop a run is reported after all that can be shown."""
    files = _inputs.input_files(options)
    try:
        adata = _inputs.read(files.values(), options, options.markers, _preprocessing.label_columns(options))
    except (ValueError, KeyError):
        for path in files.values() if len(files) > 1 else []:
            try:
                markers = _inputs.read([path], options).var_names
                print(f"{path.name}: {', '.join(markers[:_MOST_ROWS])}")
            except ValueError as error:
                print(error)
        raise
    if options.write_panel:
        tf.io.write_table(tf.io.panel_table(adata).set_index("channel"), options.write_panel)
    try:
        _preprocessing.preprocess(adata, options, prepared=_preprocessing.is_prepared(adata, options))
    finally:
        _print_contents(adata, options.markers)
    print()
    for step, words in report.preprocessing_steps(adata).items():
        print(f"{step}: {words}")


def _print_contents(adata: AnnData, markers: list[str] | None) -> None:
    print(f"{adata.n_obs:,} cells and {adata.n_vars:,} markers")
    if keys.FILES in adata.uns:
        _print_table(report.file_table(adata))
    _print_table(report.channel_table(adata, markers))
    print(f"\nLabels: {', '.join(adata.obs.select_dtypes(exclude='number'))}")


def _print_table(table: pd.DataFrame) -> None:
    rows = [list(table.columns), *table.head(_MOST_ROWS).astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if len(table) > _MOST_ROWS:
        print(f"and {len(table) - _MOST_ROWS:,} more")
