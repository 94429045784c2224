"""Word the package's advice for the command line: ``scale="linear"`` becomes ``--scale linear``."""

import re
from collections.abc import Container

from timeflow.cli._options import flag_of

_FLAGS = {
    "matrix": "spillover",
    "rng": "seed",
    "template": "gate_template",
    "target": "target_batch",
    "checks": "cleaning_checks",
}
_PHRASES = {
    r"(?<![\w.])obs\[('[^']*')\]": r"the column \1",
    r"adata\.obs has no": "The cells have no column",
    r"check_input=False": "--no-checks",
    r" \(--batch-key on the command line\)| (to|in) tf\.(tl\.pseudotime|pp\.clean)(?=\.)": "",
    r"Run tf\.pp\.gate first": "Give a workspace with --gates",
    r"(with|use) tf\.pp\.gate( or --keep)?": r"\1 --keep",
    r"Read it again, and run tf\.pp\.compensate with a matrix=[^,]*clean": "Give a matrix with matrix=",
    r"tf\.pl\.qc|tf\.get\.cleaning": "the report's section on cleaning",
    r"tf\.pl\.lineages": "the report's tree",
    r"tf\.pl\.cells": "timeflow explore",
}
_ARGUMENT = r"""(?P<name>\w+)=(?:(?P<quote>["'])(?P<value>.*?)(?P=quote)|True|(?=[\s.,)]|$))"""
_CALL = re.compile(rf"tf\.\w+\.\w+\((?:adata, )?{_ARGUMENT}\)")


def reworded(message: str, options: Container[str]) -> str:
    """Name the command's `options` in place of the arguments and functions that they stand for."""

    def as_flag(argument: re.Match[str]) -> str:
        name, value = _FLAGS.get(argument["name"], argument["name"]), argument["value"] or ""
        typed = f'"{value}"' if " " in value else value
        return f"{flag_of(name)} {typed}".rstrip() if name in options else argument[0]

    for phrase, wording in _PHRASES.items():
        message = re.sub(phrase, wording, message)
    return re.sub(rf"(?<= ){_ARGUMENT}", as_flag, _CALL.sub(as_flag, message))
