"""Follow a recipe on some files, and complete it with what they turned out to be."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.atomic import checksum_of
from timeflow.cytometry.files.panel_table import plain_panel
from timeflow.cytometry.files.sample_sheet import describe_samples
from timeflow.cytometry.files.sources import H5AD, AnyPath, file_format
from timeflow.numerics.arrays import Mask
from timeflow.progress import logger
from timeflow.recipe._ordering import Ordering
from timeflow.recipe._picked import packed, unpacked
from timeflow.recipe._preparation import form, is_prepared, preprocess, preprocess_genes
from timeflow.recipe._recipe import Recipe, Row

_SIDE_FILES = ("gates", "spillover")
_INHERITED = (
    *("root", "loop", "markers", "use_rep", "method", "checks", "rename", "batch_key", "stage_key", "seed"),
    *("ignore", "capture_key", "condition_key", "control", "sample_key", "genes", "n_genes", "period"),
)
_GUIDES = ("milestones", "terminals", "via", "avoid")

Inputs: TypeAlias = AnyPath | Iterable[AnyPath] | AnnData
Step = Callable[[str], AbstractContextManager[Any]]
"""What announces a stage of the work, by its name."""


def run(
    paths: Inputs,
    recipe: Recipe | AnyPath,
    *,
    sample_sheet: AnyPath | pd.DataFrame | None = None,
) -> AnnData:
    """Read, prepare and order the cells of some files as a recipe says, just as the command line does.

    Parameters
    ----------
    paths
        The files or their folder, as for :func:`read`. The folder of a run stands for its cells. Of an
        AnnData, a copy is ordered.
    recipe
        A :class:`Recipe`, its file, or the folder of the run that wrote it.
    sample_sheet
        A row for each file. The files that the recipe ran on need none, since it has their rows.

    Returns
    -------
    The cells with their pseudotime, lineages and trends, or with DeLorean's results if the recipe has a
    ``capture_key``. On the same files and the same installation, they are the run's results bit for bit.

    Examples
    --------
    >>> marrow = tf.datasets.simulated_marrow(500, n_lineages=1)
    >>> adata = tf.run(marrow, tf.Recipe(root="CD34 high, CD38 low"))
    >>> len(tf.get.lineages(adata))
    1
    """
    analysis = Analysis(paths, recipe if isinstance(recipe, Recipe) else Recipe.load(recipe), sample_sheet)
    analysis.require_start()
    analysis.read()
    analysis.prepare()
    analysis.order()
    return analysis.adata


class Analysis:
    """Some files on their way through a recipe: :meth:`read`, :meth:`prepare` and :meth:`order`."""

    adata: AnnData

    def __init__(
        self,
        paths: Inputs,
        recipe: Recipe,
        sample_sheet: AnyPath | pd.DataFrame | None = None,
        *,
        exclude: Iterable[AnyPath] = (),
    ) -> None:
        self.recipe, self._sheet = recipe, sample_sheet
        named = [sample_sheet, *recipe.given("panel", *_SIDE_FILES).values(), *exclude]
        self.side_files = [Path(path) for path in named if isinstance(path, str | os.PathLike)]
        """The inputs that hold no cells, even if they lie among those that do."""
        self.earlier_run: Path | None = None
        """The folder of the run whose cells these are, if any."""
        self.files: dict[str, Path] = {}
        self._cells = paths if isinstance(paths, AnnData) else None
        if self._cells is None:
            given = [
                Path(p).expanduser() for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)
            ]
            self.earlier_run = _folder_of_run(given)
            cells = [self.earlier_run / keys.RESULT_FILE] if self.earlier_run else given
            self.files = tf.io.list_files(cells, exclude=self.side_files)
        self._learned: dict[str, Any] = {}
        self._inherited: set[str] = set()
        self._inherit()
        for name, path in recipe.given(*_SIDE_FILES).items():
            if not path.is_file():
                raise FileNotFoundError(f"There is no file {str(path)!r}. Say where it is with {name}=.")

    @cached_property
    def _checksums(self) -> dict[str, str]:
        side = {f"{name} file": path for name, path in self.recipe.given(*_SIDE_FILES).items()}
        return {name: checksum_of(path) for name, path in (self.files | side).items()}

    @property
    def _same_files(self) -> bool:
        """Whether the recipe ran on these files, or on none yet. Next month's may well have their names."""
        known = self.recipe.checksums
        return not known or all(known.get(name) == self._checksums[name] for name in self.files)

    def _inherit(self) -> None:
        """Order a run's cells as that run did, unless the recipe says itself where time starts."""
        path = self.earlier_run and self.earlier_run / keys.RECIPE_FILE
        if path and path.is_file() and not (self.recipe.root or self.recipe.capture_key):
            earlier = Recipe.load(path)
            self._inherited = earlier.given(*_GUIDES, "rename").keys() - self.recipe.choices.keys()
            self.recipe = self.recipe.replace(**earlier.given(*_INHERITED, *_GUIDES) | self.recipe.choices)

    def require_start(self) -> None:
        """Refuse a recipe that says neither where a snapshot starts nor when cells were captured."""
        if not (self.recipe.root or self.recipe.capture_key):
            raise ValueError('Name the earliest cells with root=, such as "CD34 high, CD38 low".')

    @property
    def completed(self) -> Recipe:
        """The recipe with the panel, the labels and the lineages' names of these files, and their record."""
        picked = {name: text for name, text in (self.recipe.picked or {}).items() if self.recipe.names(name)}
        record = {"timeflow": tf.__version__, "checksums": self._checksums or None, "picked": picked or None}
        return self.recipe.replace(**record | self._learned)

    def read(self) -> None:
        """Read the files, with their panel and their labels."""
        self._note_changes()
        if self._cells is None:
            self._read_files()
        else:
            self.adata = self._cells.to_memory(copy=True) if self._cells.isbacked else self._cells.copy()
            self.adata.obs_names_make_unique()
            if self._sheet is not None:
                tf.io.add_sample_sheet(self.adata, self._sheet)
        self._names = self.adata.obs_names
        self.mark_picked()

    def picked(self, cells: Mask) -> str:
        """Spell some of the present cells, for the recipe's ``picked``."""
        return packed(self._names, self._names.isin(self.adata.obs_names[cells]))

    def mark_picked(self) -> None:
        """Give each set of cells that was picked, and that a choice names, a column of flags."""
        for name, text in (self.recipe.picked or {}).items():
            if not self.recipe.names(name):
                self.adata.obs.drop(columns=name, errors="ignore", inplace=True)
            elif name in self.adata.obs:
                continue
            elif not self._same_files or (cells := unpacked(self._names, text)) is None:
                raise ValueError(
                    f"The cells of {name} were picked in other files, or their line is damaged. Choose them "
                    "anew in timeflow explore, or describe them by their markers."
                )
            else:
                self.adata.obs[name] = self.adata.obs_names.isin(cells)

    def _read_files(self) -> None:
        recipe = self.recipe
        samples = self._samples()
        sheet = None
        if samples is not None:
            sheet = pd.DataFrame(list(samples.values()), pd.Index(list(samples), name=keys.FILE))
        read = partial(self._read, sheet)
        panel = recipe.panel
        if isinstance(panel, Path):
            panel = _rows(pd.DataFrame(plain_panel(panel)))
        # An inferred panel is inferred again from the same files, unless it has been edited.
        is_inferred = panel is None or (recipe.panel_inferred and self._same_files)
        self.adata = read(None if is_inferred else panel)
        if panel is not None and is_inferred and panel != self._inferred_panel():
            self.adata, is_inferred = read(panel), False
        panel = self._inferred_panel() if is_inferred else panel
        self._learned = {"panel": panel, "panel_inferred": bool(is_inferred and panel), "samples": samples}

    def _note_changes(self) -> None:
        if self.recipe.timeflow not in (None, tf.__version__):
            logger.warning("The recipe is from timeflow %s, whose results may differ.", self.recipe.timeflow)
        known = self.recipe.checksums or {}
        for name, path in self.recipe.given(*_SIDE_FILES).items():
            if self._same_files and known.get(f"{name} file") not in (None, self._checksums[f"{name} file"]):
                logger.warning(
                    "%s is not the file that the recipe ran with, or has changed since.", path.name
                )

    def _samples(self) -> dict[str, Row] | None:
        """Give each file's labels, as plain values that a recipe can hold."""
        if self._sheet is not None:
            table = describe_samples(self._sheet, self.files, self.recipe.decimal)
            return dict(zip(self.files, _rows(table), strict=True))
        known = self.recipe.samples
        if known and self._same_files:
            return {name: known.get(name, {}) for name in self.files}
        columns = {column for row in (known or {}).values() for column in row}
        if needed := sorted(columns & {*self.recipe.columns, *self._in_conditions("label", columns)}):
            raise ValueError(
                f"These are not the files of the recipe, which needs their {' and '.join(needed)}. "
                "Give that in a sample_sheet=."
            )
        if columns:
            logger.warning("These are not the files of the recipe, so they do not get its labels.")
        return None

    def _in_conditions(self, kind: str, within: Iterable[str] = ()) -> list[str]:
        """Name the markers or the columns on which the root has conditions of one `kind`."""
        conditions = tf.io.read_conditions(self.recipe.root or "", list(within))
        return [name for own, name, _ in conditions if own == kind]

    def _read(self, sheet: pd.DataFrame | None, panel: list[Row] | None) -> AnnData:
        recipe, files = self.recipe, list(self.files.values())
        read = partial(
            tf.read,
            files,
            labels=[*self._in_conditions("label"), *recipe.columns],
            sample_sheet=sheet,
            panel=None if panel is None else pd.DataFrame(panel),
            **recipe.given("layer", "scale", "decimal", "data_set"),
        )
        if not recipe.markers or file_format(files[0]) == H5AD:
            return read()
        markers = recipe.markers + self._in_conditions("level", recipe.markers)
        # The other markers come along for their trends, unless the panels differ or some cannot be used.
        with suppress(ValueError, KeyError):
            adata = read()
            if tf.get.names(adata, markers) and np.isfinite(adata.X).all():
                return adata
        return read(markers=markers)

    def _inferred_panel(self) -> list[Row] | None:
        if H5AD in map(file_format, self.files.values()) or form(self.adata) != "panel":
            return None
        return _rows(tf.io.panel_table(self.adata).drop(columns="evidence"))

    def prepare(self, *, only_choose: bool = False) -> None:
        """Choose the cells, and take the steps of preprocessing that they lack, unless `only_choose`."""
        adata, recipe = self.adata, self.recipe
        # FlowJo's counts are those of whole files, and junk is judged against all of a file's events.
        if recipe.gates or recipe.gate_template:
            self._gate()
        if recipe.capture_key or only_choose:
            # A table may hold RNA as well as cytometry, so it is transformed only on request.
            is_raw = recipe.asks_for_transform or any(map(tf.io.is_fcs, self.files.values()))
            preprocess(adata, recipe, prepared=only_choose or not is_raw)
        elif form(adata) in ("counts", "unlogged") or (self.earlier_run and keys.SCANPY_STEPS in adata.uns):
            adata.uns[keys.SCANPY_STEPS] = preprocess_genes(adata, recipe)
        else:
            is_raw = recipe.asks_for_transform or not is_prepared(adata)
            preprocess(adata, recipe, prepared=bool(recipe.use_rep) or not is_raw)

    def _gate(self) -> None:
        recipe = self.recipe
        try:
            tf.pp.gate(self.adata, recipe.gates, template=recipe.gate_template)
        except ValueError:
            known = recipe.checksums or {}
            if (
                self._same_files
                or recipe.gate_template
                or known.get("gates file") != self._checksums["gates file"]
            ):
                raise
            # As from a reference, files that the workspace does not know get the gates of the first file.
            template = next(iter(known))
            self._learned = self._learned | {"gate_template": template}
            tf.pp.gate(self.adata, recipe.gates, template=template)
            logger.warning("The new files get the gates of %s. Check that they fit.", template)

    @property
    def stages(self) -> Ordering:
        """The stages of :meth:`order`, to take them one by one."""
        return Ordering(self.adata, self.recipe, self._same_files)

    def order(self, step: Step = nullcontext) -> None:
        """Order the cells. `step` is given the name of each stage of the work, and is entered for it."""
        self._drop_idle_guides()
        stages, strictly = self.stages, not (self.recipe.checksums or self.earlier_run)
        if self.recipe.capture_key:
            with step("Fitting"):
                stages.course()
                self.rename(strictly=strictly)
            return
        stages.check()
        with step("Ordering the cells"):
            stages.density()
            stages.pseudotime()
        with step("Finding lineages"):
            stages.lineages()
            self.rename(strictly=strictly)
        with step("Fitting marker trends"):
            stages.trends()

    def rename(self, *, strictly: bool = False) -> None:
        """Give the lineages the recipe's names, and note the name of each."""
        self._learned = self._learned | {"rename": self.stages.rename(strictly=strictly)}

    def _drop_idle_guides(self) -> None:
        """Of what a run knew of its lineages, keep what is about those that are left."""
        if self.earlier_run and (lineage := keys.Keys(self.recipe.key).lineage) in self.adata.obs:
            left, names = set(self.adata.obs[lineage].unique()), self.recipe.rename or {}
            guides = {
                kind: {name: cells for name, cells in own.items() if names.get(name, name) in left} or None
                for kind, own in self.recipe.given(*self._inherited).items()
            }
            self.recipe = self.recipe.replace(**guides)


def _folder_of_run(paths: list[Path]) -> Path | None:
    """Know the results of a run by their folder, or by their cells."""
    if len(paths) != 1:
        return None
    folder = paths[0].parent if paths[0].name == keys.RESULT_FILE else paths[0]
    has_results = all((folder / name).is_file() for name in (keys.RESULT_FILE, "cells.csv"))
    return folder if has_results else None


def _rows(table: pd.DataFrame) -> list[Row]:
    """Turn a table into plain rows, without what is missing."""
    rows = table.astype(object).to_dict("records") or [{}] * len(table)
    return [{str(name): own for name, own in row.items() if pd.notna(own) and own != ""} for row in rows]
