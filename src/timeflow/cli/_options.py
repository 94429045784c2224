"""Every option of the command line: the choices of a recipe, and those that are the commands' own."""

import argparse
import re
from collections.abc import Collection, Iterator
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import timeflow as tf

EXPLORED = "timeflow-explored"  # Where an explorer saves, unless it is told otherwise.
# A ">" before a bare number is a threshold, as in "CD10 > 500 > CD20 high".
_NEXT_STAGE = re.compile(r">(?!=|\s*[-+]?[\d.^]+(?:[eE][-+]?\d+|[kKM])?\s*(?:[,>]|$))")


class _Names(argparse.Action):
    """Collect names that are parted by spaces or commas, over any number of uses of an option."""

    def __call__(self, _: object, options: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        names = [name.strip() for name in ",".join(values).split(",") if name.strip()]
        setattr(options, self.dest, (getattr(options, self.dest) or []) + names)


class _AllOf(argparse.Action):
    """Join the conditions of an option that is given several times."""

    def __call__(self, _: object, options: argparse.Namespace, text: object, flag: str | None = None) -> None:
        options.keep = f"{options.keep}, {text}" if options.keep else text


class _ByName(argparse.Action):
    """Collect pairs of a name and its meaning, over any number of uses of an option."""

    def __call__(self, _: object, options: argparse.Namespace, pairs: Any, flag: str | None = None) -> None:
        pairs = [*(getattr(options, self.dest) or {}).items(), *pairs]
        if len(dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise argparse.ArgumentError(self, f"A name occurs twice in {names}. Give each its own.")
        setattr(options, self.dest, dict(pairs))


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _levels(text: str) -> dict[str, float]:
    try:
        return {
            name.strip(): float(value) for name, value in (term.rsplit("=", 1) for term in text.split(","))
        }
    except ValueError:
        raise argparse.ArgumentTypeError(f'{text!r} is not like "CD3=500, CD4=1200"') from None


def _cofactors(text: str) -> float | dict[str, float]:
    try:
        return float(text)
    except ValueError:
        return _levels(text)


def _named(text: str) -> tuple[str, str]:
    """Split ``"B: CD20 high"``. A gate or a signature without a name goes by its own text."""
    name, _, meaning = map(str.strip, text.partition(":"))
    if not name:
        raise argparse.ArgumentTypeError(f'{text!r} has no name before its colon, as "B: CD20 high" has')
    return name, meaning or name


def named_stages(text: str) -> tuple[str, list[str]]:
    """Split ``"B: CD10 high > CD20 high"``. Without a name, the lineage will go by its markers."""
    name, meaning = _named(text)
    return name * (name != meaning), [stage.strip() for stage in _NEXT_STAGE.split(meaning)]


_FLAG, _NAME = {"action": "store_true"}, {"metavar": "NAME"}
_KEY, _COUNT = {"metavar": "KEY"}, {"type": int, "metavar": "N"}
_NAMES = {"nargs": "+", "action": _Names, "metavar": "NAME"}
_PAIRS = {"nargs": "+", "action": _ByName, "type": _named, "metavar": "NAME:CELLS"}
# How each type of choice is typed, and then the choices that have a way of their own.
_TYPED: dict[object, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: _COUNT,
    float: {"type": float, "metavar": "TIME"},
    Path: {"type": Path, "metavar": "FILE"},
    list[str]: _NAMES,
    dict[str, str]: _PAIRS,
    dict[str, list[str]]: _PAIRS | {"type": named_stages},
}
_OWN_WAY: dict[str, dict[str, Any]] = {
    "keep": {"action": _AllOf, "metavar": "CELLS"},
    "cofactor": {"type": _cofactors, "metavar": "C"},
    "cuts": {"type": _levels, "metavar": "CUTS"},
    "rename": {"metavar": "OLD:NEW"},
    "seed": {"type": _seed},
}
_AS_IN = {
    "root": "CD34 high, CD38 < 500",
    "keep": "CD45 > 1000, not CD3 high",
    "cofactor": "CD3=500, CD4=1200",
    "cuts": "FSC-A=30000",
    "anchors": "kind=control",
    "milestones": "B: CD10 high > CD20 high",
    "terminals": "B: CD20 high",
    "rename": "CD19+ CD20+: B cells",
}

Options = dict[str, tuple[dict[str, Any], str]]
# Each option's kind and help, under the heading that --help gives it.
_FILES: Options = {
    "inputs": (
        {"nargs": "+", "metavar": "INPUT"},
        "FCS, LMD, CSV, TSV, xlsx, h5ad or 10x files, their folders, or the folder of a run",
    ),
    "results": ({"type": Path, "metavar": "FOLDER"}, "the results of timeflow project or timeflow run"),
    "--sample-sheet": ({"metavar": "TABLE"}, "a row for each file, whose columns label its cells"),
    "--recipe": (
        {"type": Path, "metavar": "PATH"},
        "repeat the choices in this recipe.toml, except those that other options make",
    ),
    "--reference": (
        {"type": Path, "metavar": "PATH"},
        "place the cells on this .tfref file, or on the results in this folder",
    ),
    "--out": ({"type": Path, "metavar": "DIR", "required": True}, "the folder for the results"),
    "--overwrite": (_FLAG, "replace earlier results; other files stay"),
    "--figures": ({"choices": ["pdf", "svg"]}, "also write the report's figures in this format"),
    "--write-panel": ({"metavar": "CSV"}, "write the channels' roles to a new file, to edit for --panel"),
    "--cells": (_COUNT | {"default": 20_000}, "to simulate (default: %(default)s)"),
    "--max-cells": (_COUNT | {"default": 50_000}, "to keep in the reference (default: %(default)s)"),
}
_LATER: dict[str, Options] = {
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
        "--subject-key": (_KEY, "the column of patients or animals, if some gave several samples"),
        "--trend": (
            {"nargs": "?", "const": True, "choices": ["linear", "log", "rank"]},
            "test for a steady change with a dose or a time, on this scale (default: the more even one)",
        ),
        "--exclude": (_NAMES, "samples to leave out"),
        "--correction": (
            {"choices": ["fwer", "fdr"]},
            "bound the chance of any false finding (the default), or the share of false ones",
        ),
        "--units": (
            {"choices": ["transformed", "instrument"], "default": "transformed"},
            "of the markers in the CSV files (default: %(default)s)",
        ),
        "--each-sample": (_FLAG, "score each sample against the controls' range"),
        "--lineages": (_NAMES, "the lineages to test (default: all)"),
        "--alpha": ({"type": float, "default": 0.05}, "the adjusted p-value of a finding (default: 0.05)"),
    },
    "page": {
        "--port": (_COUNT | {"default": 0}, "the port on this machine (default: any free one)"),
        "--browser": ({"action": argparse.BooleanOptionalAction, "default": True}, "open the page"),
    },
    "running": {
        "--quiet": (_FLAG, "show only warnings and errors"),
        "--debug": (_FLAG, "show the traceback of an error"),
    },
}


def _option(choice: Field[Any]) -> tuple[dict[str, Any], str]:
    """Make an option of a choice. It has no default, so that only what is typed overrules a recipe."""
    is_union = get_origin(choice.type) in (Union, UnionType)
    kind = next(own for own in get_args(choice.type) if own is not NoneType) if is_union else choice.type
    plain = _KEY if choice.name.endswith("_key") else {}
    typed = {"choices": get_args(kind)} if get_origin(kind) is Literal else _TYPED.get(kind, plain)
    example = f', as in "{_AS_IN[choice.name]}"' if choice.name in _AS_IN else ""
    return typed | _OWN_WAY.get(choice.name, {}), choice.metadata["meaning"] + example


def _choices() -> Iterator[Field[Any]]:
    return (choice for choice in fields(tf.Recipe) if choice.metadata["heading"] != "record")


def add_options(
    parser: argparse.ArgumentParser, wanted: Collection[str], changes: dict[str, dict[str, Any]]
) -> None:
    """Add the `wanted` options, by their flags or their headings, with `changes` to some settings."""
    headings = {"input and output": _FILES}
    for choice in _choices():
        headings.setdefault(choice.metadata["heading"], {})[flag_of(choice.name)] = _option(choice)
    for heading, options in (headings | _LATER).items():
        group: Any = parser.add_argument_group(heading)
        if heading == "unmixing" and heading in wanted:
            group = group.add_mutually_exclusive_group()
        for flag, (kind, meaning) in options.items():
            if flag in wanted or heading in wanted:
                group.add_argument(flag, **kind | {"help": meaning} | changes.get(flag, {}))


def recipe_of(options: argparse.Namespace) -> tf.Recipe:
    """Gather the choices: those that were typed, over those of --recipe."""
    recipe = tf.Recipe.load(options.recipe) if vars(options).get("recipe") else tf.Recipe()
    return recipe.replace(**given(options, *(choice.name for choice in _choices())))


def flag_of(name: str) -> str:
    """Spell an argument as its option."""
    return f"--{name.replace('_', '-')}"


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Get those of some options that are set, as the arguments of the same names."""
    return {name: value for name in names if (value := vars(options).get(name)) is not None}
