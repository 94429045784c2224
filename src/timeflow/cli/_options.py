"""Every option of the command line, each described once."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

ROOT_FORMS = (
    'markers ("CD34 high, CD38 < 500" or "CD34+CD38-"), a gate, a label ("stage=HSC"), "auto", '
    "or the names of cells"
)


class _Names(argparse.Action):
    """Collect names that are parted by spaces or commas, over any number of uses of an option."""

    def __call__(self, _: object, options: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        names = [name.strip() for name in ",".join(values).split(",") if name.strip()]
        setattr(options, self.dest, (getattr(options, self.dest) or []) + names)


class _AllOf(argparse.Action):
    """Join the conditions of an option that is given several times."""

    def __call__(self, _: object, options: argparse.Namespace, text: object, flag: str | None = None) -> None:
        options.keep = f"{options.keep}, {text}" if options.keep else text


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _cofactors(text: str) -> float | dict[str, float]:
    try:
        if "=" not in text:
            return float(text)
        return {
            name.strip(): float(value) for name, value in (term.rsplit("=", 1) for term in text.split(","))
        }
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text!r} is neither a number nor like "CD3=500, CD4=1200"'
        ) from None


def _named(text: str) -> tuple[str, str]:
    """Split ``"B: CD20 high"``. A gate or a signature without a name goes by its own text."""
    name, _, meaning = map(str.strip, text.partition(":"))
    if not name:
        raise argparse.ArgumentTypeError(f'{text!r} has no name before its colon, as "B: CD20 high" has')
    return name, meaning or name


_FLAG = {"action": "store_true"}
_KEY, _NAME, _TABLE = {"metavar": "KEY"}, {"metavar": "NAME"}, {"metavar": "TABLE"}
_COUNT, _TIME = {"type": int, "metavar": "N"}, {"type": float, "metavar": "TIME"}
_NAMES = {"nargs": "+", "action": _Names, "metavar": "NAME"}
_PAIRS = {"nargs": "+", "action": "extend", "type": _named, "metavar": "NAME:CELLS"}

# Each option's kind and help, under the heading that --help gives it.
OPTIONS: dict[str, dict[str, tuple[dict[str, Any], str]]] = {
    "input and output": {
        "inputs": ({"nargs": "+", "metavar": "INPUT"}, "FCS, LMD, CSV, TSV, xlsx or h5ad files, or folders"),
        "results": ({"type": Path, "metavar": "FOLDER"}, "the results of timeflow project or timeflow run"),
        "--reference": (
            {"type": Path, "metavar": "PATH"},
            "place the cells on this .tfref file, or on the results in this folder",
        ),
        "--out": ({"type": Path, "metavar": "DIR", "required": True}, "the folder for the results"),
        "--overwrite": (_FLAG, "replace earlier results; other files stay"),
        "--write-panel": ({"metavar": "CSV"}, "write the channels' roles to a new file, to edit for --panel"),
        "--cells": (_COUNT | {"default": 20_000}, "to simulate (default: %(default)s)"),
        "--max-cells": (_COUNT | {"default": 50_000}, "to keep in the reference (default: %(default)s)"),
    },
    "design": {
        "--sample-sheet": (_TABLE, "a row for each file, whose columns label its cells"),
        "--capture-key": (_KEY, 'the column of capture times, such as 24 or "24h"'),
        "--sample-key": (_KEY, 'the column of specimens, if some have several files (default: "sample")'),
        "--condition-key": (_KEY, "the column of conditions, each of which is compared with the control"),
        "--control": (
            _NAME,
            "the control condition (default: one with a name such as healthy, or the first)",
        ),
    },
    "ordering": {
        "--root": ({}, f"the earliest cells: {ROOT_FORMS}"),
        "--milestones": (_PAIRS, 'stages that a lineage passes in order, as in "B: CD10 high > CD20 high"'),
        "--loop": (_FLAG, "go once round a cycle"),
        "--markers": (_NAMES, "the channels to order the cells by (default: the markers of cell type)"),
        "--use-rep": (_KEY, "an obsm entry of an h5ad file to use, such as X_pca"),
        "--method": ({"choices": ["consensus", "paper"], "default": "consensus"}, "default: %(default)s"),
        "--no-checks": (_FLAG, "go on although samples or markers are unlike"),
        "--stage-key": (_KEY, 'a label to show in the report; "sample" is the file'),
        "--stages": (_NAMES, "those labels from earliest to latest, to score the ordering"),
        "--plot-markers": (_NAMES, "the markers to draw (default: those that change most)"),
    },
    "lineages": {
        "--terminals": (_PAIRS, 'their ends, as in "B: CD20 high"'),
        "--n-lineages": (_COUNT, "default: as many as the data support"),
        "--via": (_PAIRS, "cells that a named lineage must pass"),
        "--avoid": (_PAIRS, "cells that it must not pass"),
        "--groups": (_KEY, "a column of clusters for the tree to join"),
        "--rename": (_PAIRS | {"metavar": "OLD:NEW"}, 'as in "CD19+ CD20+: B cells"'),
    },
    "model": {
        "--genes": (_NAMES, "the genes or markers to fit"),
        "--n-genes": (_COUNT, "else fit those that differ most (default: half)"),
        "--cell-sizes": (_FLAG, "adjust the values for cell size first"),
        "--sigma-tau": (_TIME, "how far cells stray from their capture; times are in the captures' units"),
        "--length-scale": (_TIME, "the time over which profiles change"),
        "--period": (_TIME, "make the profiles repeat"),
        "--noise": ({"choices": ["auto", "shared", "independent"]}, "whether genes share noise"),
        "--inference": ({"choices": ["auto", "mcmc", "variational"]}, "default: auto"),
    },
    "projection": {
        "--align": (
            {"action": argparse.BooleanOptionalAction, "default": True},
            "match each sample's staining to the reference to place its cells, but test what was measured",
        ),
        "--max-novelty": (
            {"type": float, "default": 1.0, "metavar": "X"},
            "cells above it are flagged, and foreign ones get no time (default: 1)",
        ),
        "--scheduler": ({"metavar": "ADDRESS"}, "a Dask scheduler, such as tcp://node1:8786"),
    },
    "tests": {
        "--covariates": (_NAMES, "columns to allow for, such as batch, sex or age"),
        "--pair-key": (_KEY, "the column of donors, in a paired design"),
        "--each-sample": (_FLAG, "score each sample against the controls' range"),
        "--lineages": (_NAMES, "the lineages to test (default: all)"),
        "--alpha": ({"type": float, "default": 0.05}, "the adjusted p-value of a finding (default: 0.05)"),
    },
    "reading": {
        "--panel": (_TABLE, "each channel's marker, role and cofactor; inspect writes one"),
        "--scale": (
            {"choices": ["linear", "transformed"]},
            "what the values are (default: judged for each channel)",
        ),
        "--decimal": ({"choices": [".", ","], "metavar": "MARK"}, "the decimal mark of tables"),
        "--data-set": (_COUNT, "which of an FCS file's data sets, from 0"),
    },
    "columns": {
        "--labels": (_NAMES, "numeric columns that are no markers"),
        "--layer": (_NAME, "the layer of an h5ad file that holds the values (default: X)"),
    },
    "choosing the cells": {
        "--no-cleaning": (_FLAG, "keep debris, doublets, dead cells and the like"),
        "--gates": ({"metavar": "FILE"}, "a FlowJo workspace or a Gating-ML file"),
        "--gate-template": ({"metavar": "SAMPLE"}, "give all files the gates of this sample"),
        "--keep": (
            {"action": _AllOf, "metavar": "CELLS"},
            'a gate, or conditions such as "CD45 > 1000, CD3 low"; cells must meet all',
        ),
    },
    "compensation": {
        "--spillover": ({"metavar": "CSV"}, "a matrix to use instead of each file's own"),
        "--no-compensation": (_FLAG, "ignore the files' matrices"),
    },
    "transform": {
        "--transform": (
            {"choices": ["logicle", "arcsinh"]},
            "default: logicle for flow cytometry, arcsinh for mass cytometry",
        ),
        "--cofactor": ({"type": _cofactors, "metavar": "C"}, 'for arcsinh: a number, or "CD3=500, CD4=1200"'),
    },
    "batches": {
        "--batch-key": (_KEY, "align the staining of the batches in this column"),
        "--anchors": ({"metavar": "LABEL"}, 'the control in every batch, such as "kind=control"'),
        "--protect": (_NAMES, "columns of conditions, whose differences are to stay"),
        "--target-batch": (_NAME, "bring the others to it (default: to their average)"),
    },
    "running": {
        "--seed": ({"type": _seed, "default": 0, "metavar": "N"}, "for all that is random (default: 0)"),
        "--quiet": (_FLAG, "show only warnings and errors"),
        "--debug": (_FLAG, "show the traceback of an error"),
    },
}


def add_options(
    parser: argparse.ArgumentParser, wanted: Collection[str], changes: dict[str, dict[str, Any]]
) -> None:
    """Add the `wanted` options, by their flags or their headings, with `changes` to some settings."""
    for heading, options in OPTIONS.items():
        group: Any = parser.add_argument_group(heading)
        if heading == "compensation" and heading in wanted:
            group = group.add_mutually_exclusive_group()
        for flag, (kind, meaning) in options.items():
            if flag in wanted or heading in wanted:
                group.add_argument(flag, **kind | {"help": meaning} | changes.get(flag, {}))


def flag_of(name: str) -> str:
    """Spell an argument as its option."""
    return f"--{name.replace('_', '-')}"


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Get those of some options that are set, as the arguments of the same names."""
    return {name: value for name in names if (value := vars(options).get(name)) is not None}
