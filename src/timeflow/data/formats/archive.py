"""A ZIP file with a JSON manifest and NumPy arrays: versioned, checksummed, and without pickles."""

import json
import zipfile
import zlib
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from timeflow.atomic import MANIFEST, replacing
from timeflow.data.formats.migrations import upgraded
from timeflow.data.formats.schemas import Format, conformed

_ARRAY = "$array"
_MOST_BYTES = 4 * 2**30
# We write no compression. Zipping again shrinks measurements a few times, and only small tables further.
_MOST_COMPRESSION, _SMALL_BYTES = 4, 16 * 2**20
# What zipfile, json and NumPy raise for bytes that were changed.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, TokenError, EOFError, OSError, RuntimeError, MemoryError),
    *(ValueError, LookupError, TypeError, AttributeError),
)


def write_archive(path: Path, kind: Format, source: object, overwrite: bool) -> None:
    """Write those attributes of `source` that the format names. The file appears whole or not at all."""
    content = conformed(source, kind.schema, "content")
    with replacing(path, overwrite) as draft, zipfile.ZipFile(draft, "w") as archive:

        def set_aside(value: np.ndarray | np.generic) -> object:
            if isinstance(value, np.generic) or value.dtype.kind not in "biuf":
                return value.tolist()
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {_ARRAY: name}

        manifest = {"format": kind.name, "version": kind.version, "content": content}
        # A ZipInfo has a fixed date, so equal content gives equal bytes.
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest, default=set_aside))


def read_archive(path: Path, kind: Format, *others: Format) -> dict[str, Any]:
    """Check a file of this `kind` or one of some `others`, and give its content in the present version."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Name the file of a {kind.name}.")
    version = 0
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            head = _manifest(archive, path.stat().st_size)
            kind = next((other for other in others if other.name == head["format"]), kind)
            if head["format"] != kind.name:
                raise ValueError(f"it is a {head['format']}")
            version = int(head["version"])
            return conformed(
                upgraded(head.get("content", {}), kind, version, str(path)), kind.schema, "content"
            )
        except _DAMAGE as error:
            if version > kind.version:
                raise
            raise ValueError(
                f"{path} is damaged, or no {kind.name} ({error}). Copy or make it again."
            ) from None


def _manifest(archive: zipfile.ZipFile, file_size: int) -> dict[str, Any]:
    """Read the manifest, with its arrays in their places."""
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > min(_MOST_BYTES, _SMALL_BYTES + _MOST_COMPRESSION * file_size):
        raise ValueError(f"it unpacks to {unpacked / 1e6:,.0f} MB, more than such a file holds")
    if broken := archive.testzip():
        raise ValueError(f"the checksum of {broken} is wrong")

    @cache
    def array(name: str) -> np.ndarray:
        with archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    return json.loads(archive.read(MANIFEST), object_hook=lambda e: array(e[_ARRAY]) if _ARRAY in e else e)
