"""Tell the files that timeflow wrote from all others, which are never replaced."""

import codecs
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import h5py

from timeflow import keys
from timeflow.formats.archive import MANIFEST
from timeflow.io._fcs_writer import added_channels

_OPENING_BYTES = 65_536  # Enough for the header of any table that we write.
_PAGE_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


def spare_inputs(inputs: Iterable[Path], targets: Iterable[Path]) -> None:
    """Refuse to go on if a file that is to be written is an input, under whichever name or link."""
    read = {_identity(path): path for path in map(Path.expanduser, inputs) if path.exists()}
    for target in targets:
        if target.exists() and (source := read.get(_identity(target))):
            raise FileExistsError(f"The results would replace the input {source}. Choose another folder.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def require_results(paths: Iterable[Path], *, projected: bool = False) -> None:
    """Refuse to go on if one of these files exists and is no result of ours, or of a projection."""
    for path in paths:
        if path.exists() and not _is_result(path, projected):
            raise FileExistsError(
                f"{path} is in the way, and is no result of {'a projection' if projected else 'timeflow'}. "
                "Move it, or choose another folder."
            )


def _is_result(path: Path, projected: bool) -> bool:
    """Go by the content, which stays with a file that is copied, or left by an interrupted run."""
    slots = keys.Keys()
    with suppress(ValueError, OSError, zipfile.BadZipFile), path.open("rb") as file:
        match path.suffix:
            case ".fcs":
                marks = {slots.novelty} if projected else {slots.pseudotime, keys.DeLoreanKeys().pseudotime}
                return not marks.isdisjoint(added_channels(path))
            case ".h5ad":
                marks = {
                    slots.projection,
                    *(
                        ()
                        if projected
                        else (slots.prefix, slots.compare, keys.DELOREAN, keys.Keys(keys.DELOREAN).projection)
                    ),
                }
                with h5py.File(file) as cells:
                    return not marks.isdisjoint(cells.get("uns", ()))
            case ".csv":
                # Spreadsheets write the byte order mark and R the quotes, but neither writes both.
                header = file.readline(_OPENING_BYTES)
                marked = not projected or slots.novelty.encode() in header
                return marked and header.startswith(codecs.BOM_UTF8 + b'"')
            case ".html":
                return _PAGE_MARK in file.read(_OPENING_BYTES)
            case _:
                return MANIFEST in zipfile.ZipFile(file).namelist()
    return False
