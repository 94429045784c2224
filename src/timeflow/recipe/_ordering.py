"""Order prepared cells as a recipe says: a snapshot with TimeFlow, or a time course with DeLorean."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import pandas as pd
from anndata import AnnData

import timeflow as tf
from timeflow import keys
from timeflow.progress import logger
from timeflow.recipe._preparation import form
from timeflow.recipe._recipe import Recipe
from timeflow.selection.cells import select_subset

Step = Callable[[str], AbstractContextManager[Any]]
"""What announces a stage of the work, by its name."""
_OF_COURSE = (
    *("genes", "n_genes", "sigma_tau", "length_scale", "period", "noise", "inference", "n_lineages"),
    *("batch_key", "condition_key", "control", "sample_key"),
)
_MOST_STAGES = 200


def order_snapshot(adata: AnnData, recipe: Recipe, step: Step, *, same_files: bool = True) -> dict[str, str]:
    """Compute the density, the pseudotime, the lineages and the trends, and for genes what drives them.

    Give the name of each lineage, by the name under which it was found.
    """
    # Mistakes show now, and not after the training.
    cells = partial(named_cells, adata, same_files=same_files)
    root = cells(recipe.root or "")
    milestones = {
        name: [cells(stage, f"The lineage {name!r}:") for stage in stages]
        for name, stages in (recipe.milestones or {}).items()
    }
    guides = _guides(recipe, cells, "terminals", "via", "avoid")
    _check_stages(adata, recipe)
    tf.get.names(adata, [name for name in recipe.plot_markers or [] if name not in adata.obs])
    with step("Ordering the cells"):
        markers = recipe.markers and tf.get.names(adata, recipe.markers)
        shared: dict[str, Any] = {"markers": markers, "use_rep": recipe.use_rep, "rng": recipe.seed}
        tf.tl.density(adata, **shared)
        shared |= recipe.given("loop", "method")
        tf.tl.pseudotime(adata, root, milestones=milestones or None, check_input=recipe.checks, **shared)
    with step("Finding lineages"):
        tf.tl.lineages(adata, **recipe.given("n_lineages", "groups") | guides)
        names = _rename(adata, recipe.rename or {}, strictly=not recipe.checksums)
        tf.tl.embed(adata)
    batch = recipe.batch_key if keys.SCANPY_STEPS in adata.uns else None
    with step("Fitting marker trends"):
        tf.tl.trends(adata, covariates=batch)
    if form(adata) not in (None, "panel"):
        with step("Finding drivers and modules"):
            tools = [partial(tf.tl.drivers, covariates=batch)] if len(names) > 1 else []
            for tool in [*tools, partial(tf.tl.modules)]:
                try:
                    tool(adata)
                except ValueError as error:  # There is nothing to find.
                    logger.warning("%s", error)
    return names


def order_course(adata: AnnData, recipe: Recipe, step: Step, *, same_files: bool) -> None:
    """Fit a time course."""
    assert recipe.capture_key is not None
    with step("Fitting"):
        if recipe.cell_sizes:
            tf.pp.cell_sizes(adata, recipe.capture_key)
        guides = _guides(recipe, partial(named_cells, adata, same_files=same_files), "terminals")
        tf.tl.delorean(adata, recipe.capture_key, rng=recipe.seed, **guides | recipe.given(*_OF_COURSE))


def named_cells(
    adata: AnnData, text: str, what: str = "The root", *, same_files: bool = True
) -> str | list[str]:
    """Check the text of a root or of a lineage's cells, and give it as the tools take it."""
    text, cells = text.strip(), [name.strip() for name in text.split(",")]
    if text in adata.obs_names or all(name in adata.obs_names for name in cells):
        if not same_files:
            raise ValueError(
                f"{what} {text!r} names cells, but these are not the files of the recipe. Describe the cells "
                'by their markers or their gate, as in "CD34 high".'
            )
        return text if text in adata.obs_names else cells
    if text != "auto" and not tf.io.read_conditions(text, adata):
        raise ValueError(
            f'{what} {text!r} is not understood. Give markers ("CD34 high, CD38 < 500" or "CD34+CD38-"), a '
            f'gate, a label ("stage=HSC"), "auto", or the names of cells, like {adata.obs_names[0]!r}.'
        )
    return text


def _guides(recipe: Recipe, cells: Callable[[str, str], Any], *kinds: str) -> dict[str, Any]:
    return {
        kind: {name: cells(text, f"The lineage {name!r}:") for name, text in own.items()} or None
        for kind, own in recipe.given(*kinds).items()
    }


def _rename(adata: AnnData, wanted: dict[str, str], *, strictly: bool) -> dict[str, str]:
    """Rename lineages. In new files one may be found under other markers, or not at all."""
    found = list(tf.get.lineages(adata)["lineage"])
    names: dict[str, str] = {}
    # The names that are still there go first.
    for old, new in sorted(wanted.items(), key=lambda pair: pair[0] not in found):
        heir = old if old in found or strictly else _heir(adata, old, set(wanted) | set(names))
        if old != new and heir is None:
            logger.warning("No lineage of these files is like %r, so none is named %r.", old, new)
        elif old != new and heir is not None:
            names[heir] = new
    if names:
        tf.tl.rename_lineages(adata, names)
    return {name: names.get(name, name) for name in found}


def _heir(adata: AnnData, name: str, taken: set[str]) -> str | None:
    """Find the one lineage whose last cells mostly have the markers that another run's lineage went by."""
    lineage, time = adata.obs[keys.Keys().lineage], adata.obs[keys.PSEUDOTIME]
    is_late = time >= time.groupby(lineage, observed=True).transform("median")
    try:
        alike, _ = select_subset(adata, name, "lineage")
    except (KeyError, ValueError):
        return None
    shares = pd.Series(alike, lineage.index)[is_late].groupby(lineage, observed=True).mean()
    heirs = set(shares.index[shares > 0.5]) & set(tf.get.lineages(adata)["lineage"]) - taken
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
