"""Choose the command, and turn errors into messages."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import timeflow as tf
from timeflow.atomic import NoRoomError, lack_of_room
from timeflow.cli import _cohort, _delorean, _explore, _run
from timeflow.cli._journal import Journal, interruptible
from timeflow.cli._options import EXPLORED, add_options
from timeflow.cli._wording import reworded


@dataclass
class Command:
    """A function whose docstring is the help, its `options`, and what it `changes` in their settings."""

    execute: Callable[[argparse.Namespace, Journal], None]
    options: list[str]
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)


_READING = ["inputs", "reading", "--cleaning", "--gates", "--gate-template", "--keep"]
_PREPARING = [
    *_READING,
    "cells",
    "--sample-sheet",
    "--recipe",
    "columns",
    "unmixing",
    "transformation",
    "batches",
]
_WRITING = ["--out", "--overwrite", "--figures"]
_ORDERING = [*_PREPARING, *_WRITING, "ordering", "lineages", "guides", "report", "--seed"]
_COMPARING = [*_WRITING, "--sample-sheet", "--sample-key", "--condition-key", "--control", "--seed"]
COMMANDS = {
    "run": Command(_run.run, _ORDERING),
    "explore": Command(
        _explore.explore_files,
        [*_ORDERING, "design", "model", "page"],
        {
            "--out": {
                "required": False,
                "default": EXPLORED,
                "help": "where Save writes (default: %(default)s)",
            }
        },
    ),
    "reference": Command(_run.reference, [*_ORDERING, "--sample-key", "--max-cells"]),
    "project": Command(
        _cohort.project,
        [*_READING, *_WRITING, "--reference", "projection"],
        {"--reference": {"required": True}},
    ),
    "compare": Command(
        _cohort.compare,
        [*_COMPARING, "results", "--markers", "tests"],
        {
            "--markers": {"help": "the markers to test (default: all)"},
            "--condition-key": {"action": "append", "help": "the column of conditions; two interact"},
            "--control": {"action": "append"},
        },
    ),
    "delorean": Command(
        _delorean.delorean,
        [*_PREPARING, *_COMPARING, "--reference", "--capture-key", "model", "lineages"],
        {"--batch-key": {"help": "the column of batches; with --anchors, their staining is aligned too"}},
    ),
    "inspect": Command(_run.inspect, [*_PREPARING, "--markers", "--write-panel"]),
    "demo": Command(
        _run.demo,
        [*_WRITING, "--cells"],
        {"--out": {"required": False, "default": "timeflow-demo", "help": "default: %(default)s"}},
    ),
}

_INTERRUPTED = 130
_MISTAKES = (ValueError, KeyError, OSError, MemoryError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe has no γ for IFNγ.
    options = _parser().parse_args(arguments or ["--help"])
    journal = Journal(["timeflow", *arguments], options.quiet, vars(options))
    try:
        with interruptible(), journal.listening():
            COMMANDS[options.command].execute(options, journal)
    except KeyboardInterrupt:
        print("timeflow: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if options.debug or not (isinstance(error, _MISTAKES) or lack_of_room(error)):
            raise
        print(f"timeflow: error: {_explain(error, options)}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception, options: argparse.Namespace) -> str:
    """Word an error for the command line."""
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer files, or gate them first."
    if not isinstance(error, NoRoomError) and (problem := lack_of_room(error)):
        return f"A file, such as the cache of compiled code, could not be written: {problem}"
    return reworded(
        str(error.args[0] if isinstance(error, KeyError) and error.args else error), vars(options)
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="timeflow",
        description="Order cells in time, from the cytometer's files to a report.",
        epilog="timeflow COMMAND --help lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"timeflow {tf.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        meaning = command.execute.__doc__ or ""
        own = commands.add_parser(name, help=meaning.partition("\n")[0], description=meaning)
        add_options(own, [*command.options, "--quiet", "--debug"], command.changes)
    return parser
