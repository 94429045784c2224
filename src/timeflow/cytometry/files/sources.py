"""Find the files to read, and name them."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from timeflow.cytometry.files.fcs import SIGNATURE
from timeflow.progress import logger

FCS, TABLE, H5AD = "fcs", "csv", "h5ad"  # 10x's files are read as h5ad files are.
_MATRIX = ("matrix.mtx", "matrix.mtx.gz")
_BESIDE_MATRIX = re.compile(r"(barcodes|features|genes)\.tsv(\.gz)?$")
# A folder gives the files of the first of these groups of which it has any.
_SUFFIXES = (
    (FCS, (".fcs", ".lmd")),
    (H5AD, _MATRIX),
    (TABLE, (".csv", ".tsv", ".csv.gz", ".tsv.gz")),
    (H5AD, (".h5ad",)),
    (H5AD, (".h5",)),
    (TABLE, (".txt", ".txt.gz")),
    (TABLE, (".xlsx",)),
)
_FORMATS = "FCS, LMD, CSV, TSV, xlsx, h5ad or 10x"

AnyPath = str | os.PathLike[str]


def list_files(paths: AnyPath | Iterable[AnyPath], *, exclude: Iterable[AnyPath] = ()) -> dict[str, Path]:
    """List the files that :func:`read` would read, by the sample name that each would get.

    Parameters
    ----------
    paths
        A file, a folder, or a list of either. A folder gives its FCS files, whatever their suffix; if it has
        none, its 10x matrices; then CSV and TSV; h5ad; 10x's h5; TXT; xlsx. A warning names the rest.
    exclude
        Files to leave out of folders, such as a sample sheet.

    Returns
    -------
    Each file under its name without the suffix, and a 10x matrix under its prefix or its folder's name.
    Files that share a name, in whatever case, get their folders' names too.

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
        elif file_format(path):
            files.append(path)
        else:
            raise ValueError(f"{path.name} is not an {_FORMATS} file. Save it as one.")
    if not files:
        raise ValueError("There are no files to read. Name at least one.")
    if repeated := [path for path, n in Counter(file.resolve() for file in files).items() if n > 1]:
        raise ValueError(f"{repeated[0].name} is given twice. Name each file once.")
    return dict(zip(_sample_names(files), files, strict=True))


def file_format(path: Path) -> str | None:
    """Tell whether a file is `FCS`, a `TABLE` or `H5AD`."""
    group = _group(path)
    return None if group is None else _SUFFIXES[group][0]


def sample_name(path: Path) -> str:
    """Drop a suffix that names a format. Any other, as in ``data.001``, is part of the name."""
    suffix = next((end for _, ends in _SUFFIXES for end in ends if path.name.lower().endswith(end)), "")
    stem = path.name[: len(path.name) - len(suffix)]
    if suffix in _MATRIX:
        stem = stem.rstrip("_-.") or path.absolute().parent.name
    return composed(stem or path.name)


def matrix_prefix(path: Path) -> str | None:
    """Give what the three files of a 10x matrix begin with. FlowJo's ``.mtx`` files have no barcodes."""
    prefix, is_matrix, packing = path.name.rpartition(_MATRIX[0])
    return prefix if is_matrix and (path.parent / f"{prefix}barcodes.tsv{packing}").is_file() else None


def composed(name: str) -> str:
    """Spell an accented letter as one character. In the names of its files, macOS spells it as two."""
    return unicodedata.normalize("NFC", name)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put a file's name before the message of an error in reading it."""
    try:
        yield
    except KeyError as error:
        raise KeyError(f"{path.name}: {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _group(path: Path) -> int | None:
    """Go by the suffix, or else by the first bytes: older cytometers number their files in the suffix."""
    for group, (_, suffixes) in enumerate(_SUFFIXES):
        if path.name.lower().endswith(suffixes) and (suffixes != _MATRIX or matrix_prefix(path) is not None):
            return group
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return 0 if SIGNATURE.match(file.read(8)) else None
    return None


def _files_in(folder: Path, excluded: set[Path]) -> list[Path]:
    visible = [
        p for p in folder.iterdir() if not p.name.startswith((".", "~$")) and p.resolve() not in excluded
    ]
    groups = {path: None if path.is_dir() else _group(path) for path in sorted(visible, key=_natural_order)}
    first = min((group for group in groups.values() if group is not None), default=None)
    if first is None:
        raise FileNotFoundError(f"The folder {str(folder)!r} has no {_FORMATS} files.")
    if _SUFFIXES[first][1] == _MATRIX:
        groups = {path: group for path, group in groups.items() if not _BESIDE_MATRIX.search(path.name)}
    if skipped := [path.name + "/" * path.is_dir() for path, group in groups.items() if group != first]:
        others = f"{len(skipped):,} other(s), such as {skipped[:5]}"
        logger.warning("Reading the %s files in %s, and not %s.", _SUFFIXES[first][1][0], folder, others)
    return [path for path, group in groups.items() if group == first]


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def _sample_names(files: list[Path]) -> list[str]:
    """Use the stem, and where stems collide, as many folders as tell the files apart, or the suffix."""
    namesakes = defaultdict(list)
    for file in files:
        # Results are named after samples, and the disks of macOS and Windows take "a" for "A".
        namesakes[sample_name(file).casefold()].append(file)
    names: dict[Path, str] = {}
    for group in namesakes.values():
        stems, folders = list(map(sample_name, group)), [file.absolute().parts[1:-1] for file in group]
        choices = [stems]
        for depth in range(1, max(map(len, folders)) + 1):
            choices.append(
                ["_".join([*own[-depth:], stem]) for own, stem in zip(folders, stems, strict=True)]
            )
        choices += [[file.name for file in group], ["_".join(file.absolute().parts[1:]) for file in group]]
        distinct = (
            c for spelled in (str.casefold, str) for c in choices if len(set(map(spelled, c))) == len(c)
        )
        names |= dict(zip(group, next(distinct, choices[-1]), strict=True))
    if clash := [name for name, n in Counter(names.values()).items() if n > 1]:
        raise ValueError(f"Two files would both be the sample {clash[0]!r}. Rename one.")
    return [composed(names[file]) for file in files]
