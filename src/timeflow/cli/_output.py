"""The folder of results: never overwritten unasked, and never half written."""

import argparse
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from timeflow.atomic import hidden_folder
from timeflow.cli._inputs import side_tables
from timeflow.cli._signals import uninterrupted


def add_output(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Add ``--out`` and ``--overwrite``."""
    meaning = "the folder for the results" + (f" (default: {default})" if default else "")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", required=not default, default=default, help=meaning
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results; other files stay")


class OutputFolder:
    """A folder that is to get files with these `names`. Make it before the work, so that it fails early.

    It spares the `inputs`, and the files that the options name.
    """

    def __init__(
        self, options: argparse.Namespace, names: Iterable[str], inputs: Iterable[Path] = ()
    ) -> None:
        self.path: Path = options.out.expanduser()
        self._overwrite: bool = options.overwrite
        self._command: str = options.command
        self._names = list(names)
        self._inputs = [*inputs, *side_tables(options)]
        self._check()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a hidden folder to write the files in, and move them into place if the block finishes."""
        from timeflow.data.outputs import (
            record_of,
            write_record,  # Here, to keep --help quick.
        )

        with hidden_folder(_nearest_existing(self.path)) as hidden:
            draft = hidden / "draft"
            draft.mkdir()
            for name in self._names:
                (draft / name).parent.mkdir(exist_ok=True)
            yield draft
            results = [draft / name for name in self._names]
            records = [record_of(draft, result) for result in results]
            for record, result in zip(records, results, strict=True):
                write_record(record, self._command, result)
            # Another run may have finished in the meantime.
            self._check()
            with uninterrupted():
                self._move_in(draft, [path.relative_to(draft) for path in results + records])

    def _check(self) -> None:
        from timeflow.data.outputs import (
            require_results,
            spare_inputs,  # Here, to keep --help quick.
        )

        targets = [self.path / name for name in self._names]
        spare_inputs(self._inputs, targets)
        for target in targets:
            folder = _nearest_existing(target.parent)
            if not folder.is_dir() or target.is_dir():
                blocked = target if folder.is_dir() else folder
                raise FileExistsError(f"{blocked} is in the way of the results. Choose another --out.")
            if not os.access(folder, os.W_OK):
                raise PermissionError(f"You may not write to {folder}. Choose another --out.")
            require_results(self.path, [target], self._command)
            if target.exists() and not self._overwrite:
                raise FileExistsError(f"{target} exists. Choose another --out, or pass --overwrite.")

    def _move_in(self, draft: Path, names: list[Path]) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(self.path)
            return
        # Earlier results step aside first, and come back if one is locked, as a spreadsheet does on Windows.
        moves = [(self.path / n, draft.parent / f"old-{i}") for i, n in enumerate(names)]
        moves = [move for move in moves if move[0].exists()] + [(draft / n, self.path / n) for n in names]
        for n_done, (source, target) in enumerate(moves):
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
            except OSError:
                for earlier, moved in reversed(moves[:n_done]):
                    moved.replace(earlier)
                raise


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())
