"""Write a file so that it appears whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder for drafts, and remove it. A full disk becomes one message."""
    # On Windows, files would keep the owner-only access that tempfile gives its folders.
    folder = parent / f".timeflow-{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        yield folder
    except (OSError, RuntimeError) as error:
        # h5py fails again as it closes the file, and that error hides the first.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, OSError) or cause.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        problem = f"{os.strerror(cause.errno)}. Make room there, or choose another folder."
        raise OSError(f"The results could not be written to {parent}: {problem}") from None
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
