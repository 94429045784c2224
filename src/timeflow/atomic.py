"""Write files that appear whole or not at all, and never replace an input or a file that is not ours.

We know our results by their records. Each has its own in a hidden folder, so that workers need no lock.
"""

import errno
import hashlib
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MANIFEST = "manifest.json"  # Within a reference or a summary.
_RECORD_VERSION = 1
_CURES = {
    errno.ENOSPC: "Make room on the disk, or choose another one.",
    errno.EDQUOT: "Make room on the disk, or choose another one.",
    errno.EFBIG: "Raise the limit on the size of files (ulimit -f), or choose a disk that takes larger ones.",
}


def lack_of_room(error: BaseException | None) -> str | None:
    """Name the cause and the cure if a write found no room. h5py and numba hide that behind other errors."""
    if error is None:
        return None
    if isinstance(error, OSError) and error.errno in _CURES:
        return f"{os.strerror(error.errno)}. {_CURES[error.errno]}"
    return lack_of_room(error.__context__)


class NoRoomError(OSError):
    """Results could not be written. The message says where, why, and what to do."""


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder for drafts, and remove it. A full disk becomes one message."""
    # On Windows, files would keep the owner-only access that tempfile gives its folders.
    folder = parent / f".timeflow-{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        yield folder
    except Exception as error:
        if problem := lack_of_room(error):
            raise NoRoomError(f"The results could not be written to {parent}: {problem}") from None
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write to, and move it to `target` if the block finishes."""
    if target.is_dir() or not target.parent.is_dir():
        problem = "is a folder" if target.is_dir() else "lies in a folder that does not exist"
        raise OSError(f"{target} {problem}. Name a file in an existing folder.")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists. Choose another name, or pass overwrite=True.")
    with hidden_folder(target.parent) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)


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
        entries = {"version": _RECORD_VERSION, "command": command, "sha256": checksum_of(content)}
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
