"""The folder of results: never overwritten unasked, and never half written."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import keys, report
from timeflow.atomic import hidden_folder, record_of, require_results, spare_inputs, write_record
from timeflow.cli._journal import Journal, uninterrupted
from timeflow.cli._options import flag_of, given
from timeflow.cli._wording import reworded
from timeflow.progress import logger

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

    from timeflow.recipe import Analysis

RESULT, CELLS, COUNTS, REPORT = keys.RESULT_FILE, "cells.csv", "lineage_counts.csv", "report.html"
FCS, FIGURES = "fcs", "figures"


def side_files(options: Namespace) -> list[Path]:
    """List the files that options name. They hold no cells, even if they lie among the inputs."""
    named = given(
        options, "sample_sheet", "recipe", "panel", "spillover", "gates", "reference", "write_panel"
    )
    if "recipe" in named and named["recipe"].is_dir():
        named["recipe"] /= keys.RECIPE_FILE
    return list(map(Path, named.values()))


class OutputFolder:
    """A folder that is to get files with these `names`. Make it before the work, so that it fails early.

    It spares the `inputs`, and the files that the options name.
    """

    def __init__(self, options: Namespace, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        self.path: Path = options.out.expanduser()
        self._options = options
        self._names = list(names)
        self._inputs = [*inputs, *side_files(options)]
        self._check()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a hidden folder to write the files in, and move them into place if the block finishes."""
        with hidden_folder(_nearest_existing(self.path)) as hidden:
            draft = hidden / "draft"
            draft.mkdir()
            for name in self._names:
                (draft / name).parent.mkdir(exist_ok=True)
            yield draft
            files, command = [draft / name for name in self._names], self._options.command
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda file: write_record(record_of(draft, file), command, file), files))
            # Another run may have finished in the meantime.
            self._check()
            with uninterrupted():
                self._move_in(draft)

    def add_page(self, page: report.Page, draft: Path, name: str = REPORT) -> None:
        """Write a page into the draft, and its figures if they are wanted."""
        page.save(draft / name)
        if self._options.figures:
            written = page.save_figures(draft / FIGURES, self._options.figures)
            self._names += [f"{FIGURES}/{path.name}" for path in written]
        if others := self._others(FIGURES, "*"):
            logger.warning("%s holds figures of an earlier run: %s", self.path / FIGURES, ", ".join(others))

    def add_recipe(self, recipe: tf.Recipe, draft: Path) -> None:
        """Write a recipe into the draft."""
        (draft / keys.RECIPE_FILE).write_text(recipe.text(self.path), encoding="utf-8")

    def _others(self, folder: str, pattern: str) -> list[str]:
        """Name the files in a folder of results that will not be replaced."""
        others = set(self.path.glob(f"{folder}/{pattern}")) - {self.path / name for name in self._names}
        return sorted(path.stem for path in others)

    def _check(self) -> None:
        targets = [self.path / name for name in self._names]
        spare_inputs(self._inputs, targets)
        for target in targets:
            folder = _nearest_existing(target.parent)
            if not folder.is_dir() or target.is_dir():
                blocked = target if folder.is_dir() else folder
                raise FileExistsError(f"{blocked} is in the way of the results. Choose another --out.")
            if not os.access(folder, os.W_OK):
                raise PermissionError(f"You may not write to {folder}. Choose another --out.")
            require_results(self.path, [target], self._options.command)
            if target.exists() and not self._options.overwrite:
                raise FileExistsError(f"{target} exists. Choose another --out, or pass --overwrite.")

    def _move_in(self, draft: Path) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(self.path)
            return
        names = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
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


class Results(OutputFolder):
    """The folder for the cells of an `analysis`, with a copy of each FCS file."""

    def __init__(self, options: Namespace, analysis: Analysis, journal: Journal) -> None:
        files, self._data_set = analysis.files, analysis.recipe.data_set
        inputs = [*files.values(), *analysis.side_files]
        if analysis.earlier_run:  # Its copies stand in for the files that it read.
            files = {path.stem: path for path in sorted(analysis.earlier_run.glob(f"{FCS}/*.fcs"))}
            inputs, self._data_set = [*inputs, *files.values()], None
        self._sources = {sample: path for sample, path in files.items() if tf.io.is_fcs(path)}
        self._journal = journal
        copies = [f"{FCS}/{sample}.fcs" for sample in self._sources]
        super().__init__(options, [RESULT, CELLS, COUNTS, *copies, keys.RECIPE_FILE, REPORT], inputs)
        if others := self._others(FCS, "*.fcs"):
            journal.warn(
                f"{len(others)} file(s) in {self.path / FCS} are not from this run, so their times are on "
                f"another scale: {', '.join(others[:20])}"
            )

    def write(self, adata: AnnData, page: report.Page, key: str, recipe: tf.Recipe) -> None:
        """Write all files or none. `key` is the prefix of the results."""
        with self._journal.step("Writing"), self.draft() as draft:
            blocks = [block for section in page.sections for block in section.blocks]
            adata.uns[keys.WARNINGS] = [block["text"] for block in blocks if block["kind"] == "warning"]
            tf.io.write_h5ad(adata, draft / RESULT)
            tf.io.write_table(_cell_table(adata), draft / CELLS)
            tf.io.write_table(tf.get.lineage_counts(adata, key=key), draft / COUNTS)
            if self._sources:
                tf.io.write_fcs(adata, self._sources.values(), draft / FCS, key=key, data_set=self._data_set)
            self.add_recipe(recipe, draft)
            self.add_page(page, draft)
        self._journal.say(f"Done. Open {self.path / REPORT}")


def _cell_table(adata: AnnData) -> pd.DataFrame:
    """Get each cell's labels and results, without the channels that were set aside."""
    table = adata.obs.rename_axis("cell")
    if keys.FILES in adata.uns:
        measured = adata.uns[keys.FILES]["channels"].query("kind != 'label'")["name"]
        table = table.drop(columns=table.select_dtypes("number").columns.intersection(measured))
    if keys.FILE in table:
        pairs = table[[keys.FILE, keys.SAMPLE]].drop_duplicates().astype(str)
        table = table.drop(columns=[keys.FILE] * pairs[keys.FILE].equals(pairs[keys.SAMPLE]))
    for prefix in (keys.TIMEFLOW, keys.DELOREAN):
        for name, column in adata.obsm.get(keys.Keys(prefix).fate_probabilities, {}).items():
            table[f"fate {name}"] = column.to_numpy()
    # Times keep all their digits, which break ties. For the other results, seven make a far smaller file.
    results = table.select_dtypes("float64").filter(regex=f"^({keys.TIMEFLOW}_(?!pseudotime$)|fate )")
    return table.astype(dict.fromkeys(results, "float32"))


def finished_page(
    title: str,
    summary: str,
    sections: list[report.Section],
    options: Namespace,
    journal: Journal,
    recipe: tf.Recipe | None = None,
    **tools: Any,
) -> report.Page:
    """Add the run's warnings to the doubts, and end with its steps, its options and its `tools`' settings."""
    typed = {name: value for name, value in vars(options).items() if value}
    stated = {name: value for name, value in (recipe.choices if recipe else {}).items() if name != "panel"}
    chosen = {
        flag_of(name): journal.without_folders(str(value)) if isinstance(value, str | Path) else value
        for name, value in (stated | typed).items()
        if name not in ("command", "inputs", "results")
    }
    warnings = report.doubt_section(map(journal.without_folders, journal.warnings))
    record = report.record_section(journal.command, journal.seconds, chosen | tools)
    page = report.Page(title, summary, [*sections, warnings, record])
    for block in (block for section in page.sections for block in section.blocks):
        if block["kind"] == "warning":
            block["text"] = reworded(block["text"], vars(options))
    return page
