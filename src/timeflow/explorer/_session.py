"""All that an explorer knows: its recipes, the stages that they have reached, and what is on view.

One thread does the work. It never changes cells that a page may be reading: each stage has an AnnData of
its own, which shares its arrays with the stage before.
"""

import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.explorer._edits import Edit, with_root
from timeflow.explorer._scene import Scene, Selection, View
from timeflow.ordering.paths.results import keeping_graph
from timeflow.progress import logger
from timeflow.recipe import Analysis

Save = Callable[[Analysis, list[str], dict[str, float], bool], str]
"""Writes a finished analysis with its warnings and timings, over earlier results or not, and says where."""
_MISTAKES = (ValueError, KeyError, OSError, MemoryError)


def _draw_map(analysis: Analysis) -> None:
    if not {"X_umap", "X_tsne", keys.Keys().map} & set(analysis.adata.obsm):
        try:
            tf.tl.embed(analysis.adata)
        except ValueError as error:
            logger.warning("There is no map. %s", error)


# Each stage's work, and the choices on which it depends beyond those of the stages before it.
_Stages = dict[str, tuple[Callable[[Analysis], None], tuple[str, ...]]]
_READING, _ORDERING = "Reading", "Ordering the cells"
_PREPARING: _Stages = {
    _READING: (Analysis.read, ()),
    "Preprocessing": (Analysis.prepare, ("keep",)),
    "Drawing the map": (_draw_map, ()),
}
_NAMING: _Stages = {"Naming the lineages": (Analysis.rename, ("rename",))}
_SNAPSHOT: _Stages = {
    "Training the flow": (lambda own: own.stages.density(), ("markers",)),
    _ORDERING: (lambda own: own.stages.pseudotime(), ("root", "milestones", "loop")),
    "Finding lineages": (lambda own: own.stages.lineages(), ("terminals", "via", "avoid", "n_lineages")),
}
_COURSE: _Stages = {"Fitting": (lambda own: own.stages.course(), ("terminals", "n_lineages"))}


@dataclass(frozen=True)
class _Stage:
    """An `analysis` that has come this far with some `choices`."""

    analysis: Analysis
    choices: tuple[Any, ...] = ()
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


class _Warnings(logging.Handler):
    """Gathers what this thread warns of, except the doubts, which the cells keep."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and not hasattr(record, "is_doubt"):
            self.messages.append(record.getMessage())


class Session:
    """Follows the changes of an `analysis`'s recipe. Each page is one of its `listeners`."""

    def __init__(self, analysis: Analysis, save: Save) -> None:
        self.scene: Scene | None = None
        """The last good result."""
        self.events: Scene | None = None
        """All events, with those that cleaning removed, once they have been asked for."""
        self.view = View()
        self.work, self.since, self.news, self.refusal = "", 0.0, "", ""
        self.listeners: set[Callable[[], object]] = set()
        self._start, self._save = _Stage(analysis), save
        self._stages: dict[str, _Stage] = {}
        self._graph: dict[Any, Any] = {}
        self._recipes, self._position = [analysis.recipe], 0
        self._saved: tf.Recipe | None = None
        self._worker = ThreadPoolExecutor(1)

    @property
    def recipe(self) -> tf.Recipe:
        """The present choices."""
        return self._recipes[self._position]

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether leaving would lose something."""
        return self.recipe.choices != (self._saved or self._recipes[0]).choices

    def can_go(self, steps: int) -> bool:
        """Tell whether there are choices that many changes later, or earlier."""
        return 0 <= self._position + steps < len(self._recipes)

    def open(self) -> Future[None]:
        """Read and prepare the cells, and then order them if the recipe says how. Only the first may fail."""
        opened = self._worker.submit(self._show, self._recipes, 0, _PREPARING)
        can_order = self.recipe.root or self.recipe.capture_key
        self._submit(lambda: self._show(self._recipes, 0) if can_order and not opened.exception() else None)
        return opened

    def change(self, edit: Edit, using: Selection | None = None) -> None:
        """Change the recipe, unless the cells refuse the change. That spends the selection it is `using`."""
        self._submit(lambda: self._change(edit, using))

    def go(self, steps: int) -> None:
        """Undo changes, or redo them."""
        self._submit(
            lambda: self._show(self._recipes, self._position + steps) if self.can_go(steps) else None
        )

    def save(self, *, overwrite: bool) -> None:
        """Write the results. What this session has saved may always be replaced."""

        def save() -> None:
            if not (self.recipe.root or self.recipe.capture_key):
                self._change(with_root)
            stage = self._follow(self.recipe)
            if not self.recipe.capture_key:
                stage = self._taken(
                    stage, "Fitting marker trends", lambda own: own.stages.trends(), self.recipe
                )
            with self._working("Saving"):
                replacing = overwrite or self._saved is not None
                self.news = self._save(_fork(stage.analysis), stage.warnings, stage.seconds, replacing)
            self._saved = self.recipe

        self._submit(save)

    def gather_events(self) -> None:
        """Prepare the `events`."""

        def gather() -> None:
            unaligned = dict.fromkeys(("batch_key", "anchors", "protect", "target_batch"))
            recipe = self.recipe.replace(cleaning=False, keep=None, **unaligned)
            stage = self._taken(self._stages[_READING], "Marking the junk", Analysis.prepare, recipe)
            stage = self._taken(stage, "Drawing the map", _draw_map, recipe)
            self.events = Scene(stage.analysis, stage.analysis.adata)

        if self.events is None:
            self._submit(gather)

    def settled(self) -> Scene:
        """Wait for the work that has been asked for, and give its result."""
        if not self._worker._shutdown:
            self._worker.submit(lambda: None).result()
        assert self.scene is not None
        return self.scene

    def close(self) -> None:
        """Let the stage at hand finish, so that nothing is half written, and drop the rest."""
        self.listeners.clear()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def tell(self) -> None:
        """Have the pages show the present state."""
        for listener in list(self.listeners):
            listener()

    def _submit(self, job: Callable[[], None]) -> None:
        def attempt() -> None:
            self.news = self.refusal = ""
            try:
                job()
            except Exception as error:
                self.refusal = str(error.args[0] if isinstance(error, KeyError) else error)
                if not isinstance(error, _MISTAKES):
                    logger.exception("The explorer met an error.")
            self.work = ""
            self.tell()

        self._worker.submit(attempt)

    def _change(self, edit: Edit, using: Selection | None = None) -> None:
        assert self.scene is not None
        recipe, news = edit(self.scene, self.recipe)
        self._show([*self._recipes[: self._position + 1], recipe], self._position + 1, spent=using)
        self.news = news

    def _show(
        self,
        recipes: list[tf.Recipe],
        position: int,
        stages: _Stages | None = None,
        spent: Selection | None = None,
    ) -> None:
        """Go to one of some recipes. Nothing changes before all has worked."""
        stage = self._follow(recipes[position], stages)
        with self._working("Drawing"):
            analysis = copy.copy(stage.analysis)
            analysis.recipe = recipes[position]
            scene = Scene(analysis, self._stages["Preprocessing"].analysis.adata, stage.warnings)
            scene.warm(self.view)
        if self.view.selection is spent:
            self.view.selection = None
        self._recipes, self._position, self.scene = recipes, position, scene

    def _follow(self, recipe: tf.Recipe, stages: _Stages | None = None) -> _Stage:
        """Take the stages whose choices have changed."""
        ordering = _COURSE | _NAMING if recipe.capture_key else _SNAPSHOT | _NAMING if recipe.root else {}
        stage, choices = self._start, tuple[Any, ...]()
        for name, (work, depends_on) in (stages or _PREPARING | ordering).items():
            choices += (recipe.given(*depends_on),)
            if (earlier := self._stages.get(name)) is None or earlier.choices != choices:
                # An ordering from the same root has only to be guided anew.
                if earlier and name == _ORDERING and _same_root(earlier.choices, choices):
                    stage = _Stage(earlier.analysis, choices, stage.warnings, stage.seconds)
                self._stages[name] = self._taken(stage, name, work, recipe, choices)
            stage = self._stages[name]
        return stage

    def _taken(
        self,
        stage: _Stage,
        name: str,
        work: Callable[[Analysis], None],
        recipe: tf.Recipe,
        choices: tuple[Any, ...] = (),
    ) -> _Stage:
        analysis, warnings = _fork(stage.analysis), _Warnings()
        analysis.recipe = recipe
        logger.addHandler(warnings)
        try:
            with self._working(name), keeping_graph(self._graph):
                if name != _READING:
                    analysis.mark_picked()
                work(analysis)
        finally:
            logger.removeHandler(warnings)
        seconds = stage.seconds | {name: time.perf_counter() - self.since}
        return _Stage(analysis, choices, list(dict.fromkeys(stage.warnings + warnings.messages)), seconds)

    @contextmanager
    def _working(self, name: str) -> Iterator[None]:
        self.work, self.since = name, time.perf_counter()
        self.tell()
        yield


def _same_root(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> bool:
    return earlier[:-1] == later[:-1] and earlier[-1]["root"] == later[-1]["root"]


def _fork(analysis: Analysis) -> Analysis:
    """Give the analysis with cells whose slots can be replaced, but that share all arrays."""
    forked = copy.copy(analysis)
    if (cells := vars(analysis).get("adata")) is not None:
        slots = {name: dict(getattr(cells, name)) for name in ("uns", "obsm", "varm", "layers", "obsp")}
        forked.adata = AnnData(cells.X, cells.obs.copy(deep=False), cells.var.copy(), raw=cells.raw, **slots)
    return forked
