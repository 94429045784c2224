"""The stages in which prepared cells are ordered: a snapshot by TimeFlow, or a time course by DeLorean."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from logging import LogRecord
from typing import Any

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.data.records import OUTDATED
from timeflow.progress import logger
from timeflow.recipe._preparation import form
from timeflow.recipe._recipe import Recipe
from timeflow.selection.cells import select_subset

_OF_COURSE = (
    *("genes", "n_genes", "sigma_tau", "length_scale", "period", "noise", "inference", "n_lineages"),
    *("batch_key", "condition_key", "control", "sample_key"),
)
_MOST_STAGES = 200
_RENEWED = [
    (keys.TIMEFLOW, "pseudotime"),
    *((getattr(keys.Keys(), tool), tool) for tool in ("lineages", "trends", "drivers", "modules")),
]


@contextmanager
def _renewing() -> Iterator[None]:
    """Do not ask for an earlier run's results to be computed again, if the next stages do that."""

    def is_news(record: LogRecord) -> bool:
        return record.msg != OUTDATED or record.args not in _RENEWED

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


@dataclass(frozen=True)
class Ordering:
    """The stages of a `recipe` for some cells, which may not be those of the `same_files` as it ran on."""

    adata: AnnData
    recipe: Recipe
    same_files: bool

    def check(self) -> None:
        """Let mistakes show now, and not after the training."""
        self._cells(self.recipe.root or "")
        self._milestones()
        self._guides("terminals", "via", "avoid")
        _check_stages(self.adata, self.recipe)
        tf.get.names(
            self.adata, [name for name in self.recipe.plot_markers or [] if name not in self.adata.obs]
        )

    @_renewing()
    def density(self) -> None:
        """Train the flow."""
        tf.tl.density(self.adata, **self._space())

    @_renewing()
    def pseudotime(self) -> None:
        """Order a snapshot."""
        recipe = self.recipe
        settings: dict[str, Any] = (
            self._space() | recipe.given("loop", "method") | {"check_input": recipe.checks}
        )
        tf.tl.pseudotime(
            self.adata, self._cells(recipe.root or ""), milestones=self._milestones(), **settings
        )

    def lineages(self) -> None:
        """Split it into lineages."""
        guides = self._guides("terminals", "via", "avoid")
        tf.tl.lineages(self.adata, **self.recipe.given("n_lineages", "groups") | guides)

    def course(self) -> None:
        """Fit a time course."""
        adata, recipe = self.adata, self.recipe
        assert recipe.capture_key is not None
        if recipe.cell_sizes:
            tf.pp.cell_sizes(adata, recipe.capture_key)
        settings = self._guides("terminals") | recipe.given(*_OF_COURSE)
        tf.tl.delorean(adata, recipe.capture_key, rng=recipe.seed, **settings)

    def rename(self, *, strictly: bool) -> dict[str, str] | None:
        """Rename lineages, and give each one's name by that under which it was found.

        Unless that is done `strictly`, one may be found under other markers than before, or not at all.
        """
        adata, wanted, key = self.adata, self.recipe.rename or {}, self.recipe.key
        if keys.Keys(key).lineages not in adata.uns:
            return None
        found = list(tf.get.lineages(adata, key=key)["lineage"])
        names: dict[str, str] = {}
        guided = {name for own in self.recipe.given("milestones", "terminals").values() for name in own}
        # The names that are still there go first.
        for old, new in sorted(wanted.items(), key=lambda pair: pair[0] not in found):
            if old == new or (new in guided and old not in found):
                continue
            heir = old if old in found or strictly else _heir(adata, key, old, {*wanted, *names, *guided})
            if heir is None:
                logger.warning("No lineage is like %r now, so none is named %r.", old, new)
            else:
                names[heir] = new
        if names:
            tf.tl.rename_lineages(adata, names, key=key)
        return {name: names.get(name, name) for name in found}

    def trends(self) -> None:
        """Map the cells of a snapshot and fit their trends, and for genes what drives the lineages."""
        adata = self.adata
        batch = self.recipe.batch_key if keys.SCANPY_STEPS in adata.uns else None
        tf.tl.embed(adata)
        tf.tl.trends(adata, covariates=batch)
        if form(adata) in (None, "panel"):
            return
        tools = [partial(tf.tl.drivers, covariates=batch)] if len(tf.get.lineages(adata)) > 1 else []
        for tool in [*tools, partial(tf.tl.modules)]:
            try:
                tool(adata)
            except ValueError as error:  # There is nothing to find.
                logger.warning("%s", error)

    def _space(self) -> dict[str, Any]:
        markers = self.recipe.markers and tf.get.names(self.adata, self.recipe.markers)
        aligned = keys.ALIGNED_PCA if keys.ALIGNED_PCA in self.adata.obsm and not markers else None
        space = {"markers": markers, "use_rep": self.recipe.use_rep or aligned, "ignore": self.recipe.ignore}
        return space | {"rng": self.recipe.seed}

    def _cells(self, text: str, lineage: str | None = None) -> str | list[str]:
        what = "The root" if lineage is None else f"The lineage {lineage!r}:"
        return named_cells(self.adata, text, what, same_files=self.same_files)

    def _milestones(self) -> dict[str, list[Any]] | None:
        lineages = (self.recipe.milestones or {}).items()
        return {name: [self._cells(stage, name) for stage in stages] for name, stages in lineages} or None

    def _guides(self, *kinds: str) -> dict[str, Any]:
        return {
            kind: {name: self._cells(text, name) for name, text in own.items()} or None
            for kind, own in self.recipe.given(*kinds).items()
        }


def named_cells(
    adata: AnnData, text: str, what: str = "The root", *, same_files: bool = True
) -> str | list[str]:
    """Check the text of a root or of a lineage's cells, and give it as the tools take it."""
    text, cells = text.strip(), [name.strip() for name in text.split(",")]
    is_cell = adata.obs_names.isin([text]).any()  # Looking it up would first hash all the names.
    if is_cell or adata.obs_names.isin(cells).sum() >= len(set(cells)):
        if not same_files:
            raise ValueError(
                f"{what} {text!r} names cells, but these are not the files of the recipe. Describe the cells "
                'by their markers or their gate, as in "CD34 high".'
            )
        return text if is_cell else cells
    if text != "auto" and not tf.io.read_conditions(text, adata):
        raise ValueError(
            f'{what} {text!r} is not understood. Give markers ("CD34 high, CD38 < 500" or "CD34+CD38-"), a '
            f'gate, a label ("stage=HSC"), "auto", or the names of cells, like {adata.obs_names[0]!r}.'
        )
    return text


def _heir(adata: AnnData, key: str, name: str, taken: set[str]) -> str | None:
    """Find the one lineage whose last cells mostly have the markers that another run's lineage went by."""
    lineage, time = adata.obs[keys.Keys(key).lineage], adata.obs[keys.Keys(key).pseudotime]
    is_late = time >= time.groupby(lineage, observed=True).transform("median")
    try:
        alike, _ = select_subset(adata, name, "lineage")
    except (KeyError, ValueError):
        return None
    shares = pd.Series(alike, lineage.index)[is_late].groupby(lineage, observed=True).mean()
    heirs = set(shares.index[shares > 0.5]) & set(tf.get.lineages(adata, key=key)["lineage"]) - taken
    return heirs.pop() if len(heirs) == 1 else None


def _check_stages(adata: AnnData, recipe: Recipe) -> None:
    if (key := recipe.stage_key) is None:
        return
    if key not in adata.obs:
        raise KeyError(f"There is no column {key!r}. Choose from {list(adata.obs)}.")
    labels = sorted(map(str, adata.obs[key].dropna().unique()))
    if len(labels) > _MOST_STAGES:
        raise ValueError(f"{key!r} has {len(labels):,} values. Name a column of stages.")
    if unknown := [stage for stage in recipe.stages or [] if stage not in labels]:
        raise KeyError(f"{key!r} has no stages {unknown}. Choose from {labels[:60]}.")
