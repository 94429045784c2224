"""A ZIP file with a JSON manifest and NumPy arrays: versioned, checksummed, and without pickles."""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np

from timeflow.io.atomic import replacing

_MANIFEST, _ARRAY = "manifest.json", "$array"
_MOST_BYTES = 4 * 2**30
# What zipfile, json and NumPy raise for bytes that were changed, and a builder for parts that are missing.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, TokenError, EOFError, OSError, RuntimeError),
    *(ValueError, LookupError, TypeError, AttributeError),
)

Built = TypeVar("Built")


def write_archive(path: Path, kind: str, version: int, content: Mapping[str, Any], overwrite: bool) -> None:
    """Write nested mappings, lists, plain values and arrays. The file appears whole or not at all."""
    with replacing(path, overwrite) as draft, zipfile.ZipFile(draft, "w") as archive:

        def set_aside(value: np.ndarray | np.generic) -> object:
            if isinstance(value, np.generic) or value.dtype.kind not in "biuf":
                return value.tolist()
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {_ARRAY: name}

        manifest = json.dumps({"format": kind, "version": version, "content": content}, default=set_aside)
        # A ZipInfo has a fixed date, so equal content gives equal bytes.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)


def read_archive(path: Path, kind: str, version: int, build: Callable[[dict[str, Any]], Built]) -> Built:
    """Check a file, and `build` an object from its content."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Name the file of a {kind}.")
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise ValueError("it unpacks to more than 4 GB")
            if broken := archive.testzip():
                raise ValueError(f"the checksum of {broken} is wrong")
            text = archive.read(_MANIFEST)
            head = json.loads(text)
            if head["format"] != kind:
                raise ValueError(f"it is a {head['format']}")
            if head["version"] <= version:
                return build(json.loads(text, object_hook=lambda entry: _fetched(entry, archive))["content"])
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged, or no {kind} ({error}). Copy or make it again.") from None
    raise ValueError(
        f"{path} has format version {head['version']}, and this timeflow reads up to {version}. "
        "Upgrade timeflow."
    )


def _fetched(entry: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    if _ARRAY not in entry:
        return entry
    with archive.open(entry[_ARRAY]) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
