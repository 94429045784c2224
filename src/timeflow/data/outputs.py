"""Write results, and know them again by their records. Inputs and all other files are never replaced.

Each result has a record of its own in a hidden folder, so that workers need no lock to write theirs.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anndata
import h5py

from timeflow.atomic import replacing
from timeflow.data.formats.archive import MANIFEST

_VERSION = 1


def write_h5ad(adata: anndata.AnnData, path: Path) -> None:
    """Write what ``adata.write_h5ad`` does, in such a way that a full disk raises an error.

    HDF5 holds small arrays in its sieve buffer until they are closed, and crashes if that write fails.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)  # As h5py.File sets them.
    adata.strings_to_categoricals()
    with h5py.File(h5py.h5f.create(os.fsencode(path), fapl=access)) as file:
        anndata.io.write_elem(file, "/", adata)
        if adata.raw is None:
            file.pop("raw", None)  # Older readers know no empty element.


def spare_inputs(inputs: Iterable[Path], targets: Iterable[Path]) -> None:
    """Refuse to go on if a file that is to be written is an input, under whichever name or link."""
    read = {_identity(path): path for path in map(Path.expanduser, inputs) if path.exists()}
    for target in targets:
        if target.exists() and (source := read.get(_identity(target))):
            raise FileExistsError(f"The results would replace the input {source}. Choose another folder.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def checksum_of(path: Path) -> str:
    """Compute the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_of(folder: Path, result: Path) -> Path:
    """Name the record of a `result` that lies within `folder`."""
    return folder / ".timeflow" / f"{result.relative_to(folder)}.json"


def write_record(record: Path, command: str, content: Path) -> None:
    """Note that `command` wrote a result with this `content`."""
    record.parent.mkdir(parents=True, exist_ok=True)
    with replacing(record, overwrite=True) as draft:
        entries = {"version": _VERSION, "command": command, "sha256": checksum_of(content)}
        draft.write_text(json.dumps(entries), encoding="utf-8")


@contextmanager
def recording(folder: Path, result: Path, command: str) -> Iterator[Path]:
    """Yield a path to write a `result` to, and move it into place with its record."""
    with replacing(result, overwrite=True) as draft:
        yield draft
        # In this order, a process that is killed leaves no result that its record does not fit.
        result.unlink(missing_ok=True)
        write_record(record_of(folder, result), command, draft)


def require_results(folder: Path, targets: Iterable[Path], command: str) -> None:
    """Refuse to go on if one of these files in `folder` exists, and is not as `command` left it."""
    for target in targets:
        if target.exists() and (objection := _objection(target, record_of(folder, target), command)):
            raise FileExistsError(
                f"{target} is in the way, and {objection}. Move or delete it, or choose another folder."
            )


def _objection(result: Path, record: Path, command: str) -> str | None:
    try:
        entries = json.loads(record.read_bytes())
        author, checksum = entries["command"], entries["sha256"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        unknown = "there is no record that timeflow wrote it (earlier releases kept none)"
        return None if _declares_itself(result) else unknown
    if checksum != checksum_of(result):
        return "has changed since timeflow wrote it"
    return None if author == command else f"is a result of timeflow {author}"


def _declares_itself(path: Path) -> bool:
    """Tell whether this is a reference or a summary, which carry their own record."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return path.suffix in (".tfref", ".tfsum") and MANIFEST in archive.namelist()
    return False
