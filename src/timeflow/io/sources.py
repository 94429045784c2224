"""Find the files to read, and name them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from timeflow.progress import logger

FCS_SUFFIXES = (".fcs", ".lmd")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
H5AD_SUFFIXES = (".h5ad",)
_FORMATS = (FCS_SUFFIXES, TABLE_SUFFIXES[:2], H5AD_SUFFIXES, TABLE_SUFFIXES[2:])

AnyPath = str | os.PathLike[str]


def list_files(paths: AnyPath | Iterable[AnyPath], *, exclude: Iterable[AnyPath] = ()) -> dict[str, Path]:
    """List the files that :func:`read` would read, by the sample name that each would get.

    Parameters
    ----------
    paths
        A file, a folder, or a list of either. A folder gives its FCS and LMD files; if it has none, its
        CSV and TSV files; then h5ad; then TXT. Hidden files and subfolders are left out.
    exclude
        Files to leave out of folders, such as a sample sheet.

    Returns
    -------
    Each file under its name without the suffix. Files that share a name get their folders' names too.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name in ["day 10.fcs", "day 2.fcs"]:
    ...         pathlib.Path(folder, name).touch()
    ...     list(tf.io.list_files(folder))
    ['day 2', 'day 10']
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    excluded = {Path(path).expanduser().resolve() for path in exclude}
    files: list[Path] = []
    for path in (Path(path).expanduser() for path in given):
        if path.is_dir():
            files += _files_in(path, excluded)
        elif not path.exists():
            raise FileNotFoundError(f"There is no file or folder {str(path)!r}.")
        elif any(path.suffix.lower() in suffixes for suffixes in _FORMATS):
            files.append(path)
        else:
            raise ValueError(f"{path.name} is not an FCS, LMD, CSV, TSV or h5ad file. Save it as one.")
    if not files:
        raise ValueError("There are no files to read. Name at least one.")
    if repeated := [path for path, n in Counter(file.resolve() for file in files).items() if n > 1]:
        raise ValueError(f"{repeated[0].name} is given twice. Name each file once.")
    return dict(zip(_sample_names(files), files, strict=True))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put a file's name before the message of an error in reading it."""
    try:
        yield
    except KeyError as error:
        raise KeyError(f"{path.name}: {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _files_in(folder: Path, excluded: set[Path]) -> list[Path]:
    visible = [
        path
        for path in folder.iterdir()
        if not path.is_dir() and not path.name.startswith((".", "~$")) and path.resolve() not in excluded
    ]
    groups = [[path for path in visible if path.suffix.lower() in suffixes] for suffixes in _FORMATS]
    groups = [group for group in groups if group]
    if not groups:
        raise FileNotFoundError(f"The folder {str(folder)!r} has no FCS, LMD, CSV, TSV or h5ad files.")
    if skipped := sorted(path.name for group in groups[1:] for path in group):
        others = f"{len(skipped):,} other(s), such as {skipped[:5]}"
        logger.warning("Reading the %s files in %s, and not %s.", groups[0][0].suffix, folder, others)
    return sorted(groups[0], key=_natural_order)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def _sample_names(files: list[Path]) -> list[str]:
    """Use the stem, and where stems collide, as many folders as tell the files apart, or the suffix."""
    namesakes = defaultdict(list)
    for file in files:
        namesakes[file.stem].append(file)
    names: dict[Path, str] = {}
    for stem, group in namesakes.items():
        folders = [file.absolute().parts[1:-1] for file in group]
        depths = range(1, max(map(len, folders)) + 1)
        choices = [[stem] * len(group)]
        choices += [["_".join([*parts[-depth:], stem]) for parts in folders] for depth in depths]
        choices += [[file.name for file in group], ["_".join(file.absolute().parts[1:]) for file in group]]
        distinct = next((choice for choice in choices if len(set(choice)) == len(group)), choices[-1])
        names |= dict(zip(group, distinct, strict=True))
    if clash := [name for name, n in Counter(names.values()).items() if n > 1]:
        raise ValueError(f"Two files would both be the sample {clash[0]!r}. Rename one.")
    return [names[file] for file in files]
