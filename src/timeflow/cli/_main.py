"""Choose the command, and turn errors into messages."""

import argparse
import io
import re
import sys
from collections.abc import Sequence
from importlib import metadata

from timeflow.cli import _compare, _delorean, _demo, _inspect, _project, _reference, _run
from timeflow.cli._journal import Journal
from timeflow.cli._signals import interruptible

# A command is a module with a docstring, `add_arguments(parser)` and `execute(options, journal)`.
COMMANDS = {
    "run": _run,
    "reference": _reference,
    "project": _project,
    "compare": _compare,
    "delorean": _delorean,
    "inspect": _inspect,
    "demo": _demo,
}

_INTERRUPTED = 130
_FLAGS = {"matrix": "spillover", "rng": "seed", "template": "gate_template", "target": "target_batch"}
_PHRASES = {
    "adata.obs has no": "The cells have no column",
    "check_input=False": "--no-checks",
    "overwrite=True": "--overwrite",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe has no γ for IFNγ.
    parser = _parser()
    options = parser.parse_args(arguments or ["--help"])
    try:
        with interruptible(), Journal([parser.prog, *arguments], options.quiet) as journal:
            COMMANDS[options.command].execute(options, journal)
    except KeyboardInterrupt:
        print("timeflow: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except (ValueError, KeyError, OSError, MemoryError, ImportError) as error:
        if options.debug:
            raise
        print(f"timeflow: error: {explain(error, options)}", file=sys.stderr)
        return 1
    return 0


def explain(error: Exception, options: argparse.Namespace) -> str:
    """Word an error for the command line: ``scale="linear"`` becomes ``--scale linear``."""
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer files, or gate them first."
    message = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)

    def as_flag(argument: re.Match[str]) -> str:
        name = _FLAGS.get(argument[1], argument[1])
        flag = f"--{name.replace('_', '-')} {argument[2] or ''}".rstrip()
        return flag if name in vars(options) else argument[0]

    message = re.sub(r"(?<![\w.])obs\[('[^']*')\]", r"the column \1", message)
    for phrase, wording in _PHRASES.items():
        message = message.replace(phrase, wording)
    return re.sub(r'(?<= )(\w+)=(?:"([^"]*)"|(?=[\s.,]|$))', as_flag, message)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="timeflow",
        description="Order cells in time, from the cytometer's files to a report.",
        epilog="timeflow COMMAND --help lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"timeflow {metadata.version('sc-timeflow')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--quiet", action="store_true", help="show only warnings and errors")
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser
