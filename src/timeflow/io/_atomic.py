"""Write a file so that it appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write to, and move it to `target` if the block finishes."""
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists. Choose another name, or pass overwrite=True.")
    with tempfile.TemporaryDirectory(prefix=".timeflow-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
