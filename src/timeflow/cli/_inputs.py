"""The options and steps that all commands share for reading and preprocessing."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import keys
from timeflow.cli._journal import Journal

if TYPE_CHECKING:
    from anndata import AnnData


class Names(argparse.Action):
    """Collect names that are parted by spaces or commas, over any number of uses of an option."""

    def __call__(
        self, parser: Any, options: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        """Add this use's names."""
        names = [name.strip() for value in values for name in value.split(",") if name.strip()]
        setattr(options, self.dest, [*(getattr(options, self.dest) or []), *names])


def add_names(parser: Any, flag: str, meaning: str) -> None:
    """Add an option that takes a list of names."""
    parser.add_argument(flag, nargs="+", action=Names, metavar="NAME", help=meaning)


def add_seed(parser: Any) -> None:
    """Add ``--seed``."""
    parser.add_argument(
        "--seed", type=_seed, default=0, metavar="N", help="for all that is random (default: 0)"
    )


def add_reading(parser: argparse.ArgumentParser, *, labelled: bool = True) -> None:
    """Add the inputs and the options of ``tf.read``, but for the markers. Labels only if `labelled`."""
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="FCS, LMD, CSV, TSV, xlsx or h5ad files, or folders"
    )
    group = parser.add_argument_group("reading")
    if labelled:
        group.add_argument(
            "--sample-sheet", metavar="TABLE", help="a row for each file, whose columns label its cells"
        )
        add_names(group, "--labels", "numeric columns that are no markers")
    group.add_argument(
        "--panel", metavar="TABLE", help="each channel's marker, role and cofactor; inspect writes one"
    )
    group.add_argument(
        "--scale",
        choices=["linear", "transformed"],
        help="what the values are (default: judged for each channel)",
    )
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark of tables")
    group.add_argument("--data-set", type=int, metavar="N", help="which of an FCS file's data sets, from 0")


def input_files(options: argparse.Namespace) -> dict[str, Path]:
    """List the files by sample."""
    return tf.io.list_files(options.inputs, exclude=side_tables(options))


def side_tables(options: argparse.Namespace) -> list[Path]:
    """List the files that options name. They hold no cells, even if they lie among the inputs."""
    names = ("sample_sheet", "panel", "spillover", "gates", "reference", "write_panel")
    return [Path(path) for name in names if (path := vars(options).get(name))]


def read(
    files: Iterable[Path],
    options: argparse.Namespace,
    markers: list[str] | None = None,
    labels: Iterable[str | None] = (),
) -> AnnData:
    """Read files. `labels` are the columns that the command itself needs in ``obs``."""
    files = list(files)
    read_files = partial(
        tf.read,
        files,
        labels=[*(options.labels or []), *filter(None, labels)],
        sample_sheet=options.sample_sheet,
        panel=options.panel,
        scale=options.scale,
        decimal=options.decimal,
        data_set=options.data_set,
    )
    if not markers or files[0].suffix.lower() == ".h5ad":
        return read_files()
    # The other markers come along for their trends, unless the panels differ or some cannot be used.
    with suppress(ValueError, KeyError):
        if _is_usable(adata := read_files(), markers):
            return adata
    return read_files(markers=markers)


def _is_usable(adata: AnnData, markers: list[str]) -> bool:
    # Imported here to keep --help quick.
    import numpy as np

    from timeflow.panel.matching import find_markers

    find_markers(set(markers) - set(adata.var[keys.CHANNEL]), adata.var_names)
    return bool(np.isfinite(adata.X).all())


def load(
    files: dict[str, Path],
    options: argparse.Namespace,
    journal: Journal,
    markers: list[str] | None = None,
    labels: Iterable[str | None] = (),
) -> AnnData:
    """Read files as a step of a run."""
    with journal.step("Reading"):
        adata = read(files.values(), options, markers, labels)
    journal.say(f"  {adata.n_obs:,} cells and {adata.n_vars:,} markers in {len(files):,} file(s)")
    return adata


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)
