"""Write a recipe as TOML that explains itself, and read it back."""

import os
import tomllib
from collections.abc import Iterator
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
import tomlkit

from timeflow.cytometry.files.sources import blaming
from timeflow.cytometry.files.tables import decode
from timeflow.panel.matching import suggest

_Recipe = TypeVar("_Recipe", bound=Any)

VERSION = 1
_MOST_BYTES = 20_000_000
_OPENING = """\
# A recipe of timeflow. To repeat it, on the same files or on new ones:
#     timeflow {command} FILES --recipe recipe.toml --out FOLDER
# Each choice has the name of its option. To make one that is shown as an example, remove its "#".

version = {version}
"""
_ONLY_FOR = {"run": {"ordering", "guides", "report"}, "delorean": {"design", "model"}}


def to_toml(recipe: Any, folder: Path) -> str:
    """Spell out the choices of a recipe that is to lie in `folder`, and give an example of each other one."""
    command, other = ("delorean", "run") if recipe.capture_key else ("run", "delorean")
    sections: dict[str, list[str]] = {}
    for choice in fields(recipe):
        value, about = getattr(recipe, choice.name), choice.metadata
        if isinstance(value, Path):
            value = _relative(value, folder)
        if value != choice.default:
            lines = [f"# {about['meaning']}", *_lines(choice.name, value)]
        elif about["heading"] not in _ONLY_FOR[other] and "example" in about:
            lines = [f"# {choice.name} = {_spelled(about['example'])}  # {about['meaning']}"]
        else:
            continue
        sections.setdefault(about["heading"], []).extend(lines)
    parts = ["\n".join([f"[{heading}]", *lines, ""]) for heading, lines in sections.items()]
    return "\n".join([_OPENING.format(command=command, version=VERSION), *parts])


def _relative(path: Path, folder: Path) -> str:
    """Name a file as seen from the recipe, so that the two can move together."""
    path, folder = path.resolve(), folder.resolve()
    return Path(os.path.relpath(path, folder) if path.anchor == folder.anchor else path).as_posix()


def _lines(name: str, value: Any) -> Iterator[str]:
    """Give each entry of a mapping and each row of a table a line of its own."""
    if isinstance(value, dict) and value:
        yield from (f"{tomlkit.key([name, key]).as_string()} = {_spelled(own)}" for key, own in value.items())
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from [f"{name} = [", *(f"  {_spelled(row)}," for row in value), "]"]
    else:
        yield f"{name} = {_spelled(value)}"


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(key).as_string()} = {_spelled(own)}" for key, own in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return tomlkit.item(value).as_string()


def read_toml(path: Path, recipe: type[_Recipe]) -> _Recipe:
    """Read a file as the dataclass `recipe`."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no recipe {str(path)!r}. Name the recipe.toml of a run.")
    with blaming(path):
        return recipe(**_stated(path, fields(recipe)))


def _stated(path: Path, choices: tuple[Field[Any], ...]) -> dict[str, Any]:
    """Read and check the choices. The headings are only for the reader, so a choice may stand under any."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"It has over {_MOST_BYTES:,} bytes. Name the recipe.toml of a run.")
    try:
        document = tomllib.loads(decode(path.read_bytes()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f'It is not TOML: {error}. Use plain spaces, and straight quotes as in root = "HSC".'
        ) from None
    known, headings = {choice.name: choice for choice in choices}, {c.metadata["heading"] for c in choices}
    stated: dict[str, Any] = {}
    for outer, entry in document.items():
        is_heading = outer.casefold() in headings and isinstance(entry, dict)
        for spelling, value in entry.items() if is_heading else [(outer, entry)]:
            if (name := spelling.casefold().replace("-", "_")) in stated:
                raise ValueError(f"It states {name} twice. Keep one.")
            stated[name] = value
    if (version := stated.pop("version", None)) != VERSION:
        newer = isinstance(version, int) and version > VERSION
        cure = "Upgrade timeflow." if newer else f"A recipe starts with the line: version = {VERSION}"
        raise ValueError(f"Its version is {'missing' if version is None else repr(version)}. {cure}")
    if unknown := [name for name in stated if name not in known]:
        raise ValueError(f"There is no choice {unknown[0]!r}. {suggest(unknown[0], known)}")
    return {name: _checked(known[name], value, path.parent) for name, value in stated.items()}


def _checked(choice: Field[Any], value: Any, folder: Path) -> Any:
    kinds = get_args(choice.type)
    if Path in kinds and isinstance(value, str):
        return folder / Path(value).expanduser()
    try:
        # What is no file's name must be of the other kind, if there is one.
        return msgspec.convert(value, (kinds[1] if len(kinds) > 2 else str) if Path in kinds else choice.type)
    except msgspec.ValidationError as error:
        example = choice.metadata.get("example")
        cure = "Delete it." if example is None else f"Write it as in: {choice.name} = {_spelled(example)}"
        raise ValueError(f"Its {choice.name} is not understood ({error}). {cure}") from None
