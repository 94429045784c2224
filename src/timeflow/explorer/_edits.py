"""What each button does to the recipe."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import timeflow as tf
from timeflow import keys
from timeflow.explorer._scene import Scene, Selection
from timeflow.get.ordering import landmarks
from timeflow.selection.cells import needs_values, select_subset

Edit = Callable[[Scene, tf.Recipe], tuple[tf.Recipe, str]]
"""Gives the new recipe, and anything that the user should know of it."""
GUIDES = ("milestones", "terminals", "via", "avoid")
_numbers = itertools.count(1)  # A name is never used twice, also after an undo.


def _spelled(selection: Selection, recipe: tf.Recipe, use: str = "") -> tuple[str, tf.Recipe, str]:
    """Put a selection into words that a run understands before it has any results, or else pick its cells."""
    scene, text, negation = selection.scene, selection.text, "not " * (use == "drop")
    words = f"not ({text})" if negation and "," in text else negation + text
    if selection.cells is None:
        return words, recipe, ""
    # Counts are kept or dropped before they are normalised, so not by the values that are drawn.
    if text and not (use and keys.SCANPY_STEPS in scene.adata.uns and needs_values(scene.adata, text)):
        names = {name for _, name, _ in tf.io.read_conditions(text, scene.adata)}
        if not negation and names and names <= set(scene.prepared.var_names):  # Ordering changes no marker.
            return words, recipe, ""
        with suppress(KeyError, ValueError):
            meant = selection.cells ^ bool(negation)
            if np.array_equal(select_subset(scene.prepared, words, "selection")[0], meant):
                return words, recipe, ""
    taken = {*scene.adata.obs, *(recipe.picked or {})}
    name = next(name for number in _numbers if (name := f"picked_{number}") not in taken)
    picked = (recipe.picked or {}) | {name: scene.analysis.picked(selection.cells)}
    news = (
        f"These {selection.cells.sum():,} cells are kept as a list, {name}, which cannot apply to new files."
    )
    return negation + name, recipe.replace(picked=picked), news


def keep(selection: Selection, *, drop: bool = False) -> Edit:
    """Keep only the selected cells, or only the others."""

    def edit(_: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
        text, recipe, news = _spelled(selection, recipe, "drop" if drop else "keep")
        return recipe.replace(keep=", ".join(filter(None, [recipe.keep, text]))), news

    return edit


def root(selection: Selection) -> Edit:
    """Start at the selected cells."""

    def edit(_: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
        text, recipe, news = _spelled(selection, recipe)
        return recipe.replace(root=text), news

    return edit


def with_root(scene: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
    """See that there is a root. Cells that came ordered have one."""
    if recipe.root or recipe.capture_key:
        return recipe, ""
    if not len(roots := landmarks(scene.adata, keys.TIMEFLOW)[0]):
        raise ValueError("There is no root yet. Select the earliest cells, and press Root.")
    return root(Selection(scene, "", np.isin(np.arange(scene.adata.n_obs), roots)))(scene, recipe)


def _found_as(recipe: tf.Recipe, shown: str) -> str:
    return next((found for found, name in (recipe.rename or {}).items() if name == shown), shown)


def _guided_as(recipe: tf.Recipe, shown: str) -> tuple[tf.Recipe, str]:
    """Give the name under which a lineage has guides. One that has none yet takes that which it shows."""
    if any((found := _found_as(recipe, shown)) in own for own in recipe.given(*GUIDES).values()):
        return recipe, found
    return without(recipe, "rename", _found_as(recipe, shown)), shown


def guide(selection: Selection, lineage: str, *, is_end: bool) -> Edit:
    """Make the selected cells a lineage's next milestone, or its end."""

    def edit(scene: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
        recipe, name = _guided_as(with_root(scene, recipe)[0], lineage)
        text, recipe, news = _spelled(selection, recipe.replace(n_lineages=None))
        if is_end:
            news += " Now there are only the lineages that have an end or milestones."
            return recipe.replace(terminals=(recipe.terminals or {}) | {name: text}), news
        milestones = recipe.milestones or {}
        return recipe.replace(milestones=milestones | {name: [*milestones.get(name, []), text]}), news

    return edit


def rename(lineage: str, name: str) -> Edit:
    """Give a lineage another name."""

    def edit(scene: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
        recipe, _ = with_root(scene, recipe)
        return recipe.replace(rename=(recipe.rename or {}) | {_found_as(recipe, lineage): name}), ""

    return edit


def drop_lineage(lineage: str) -> Edit:
    """Take a branch out of the tree, by naming the ends of all the others. Its cells stay."""

    def edit(scene: Scene, recipe: tf.Recipe) -> tuple[tf.Recipe, str]:
        recipe, _ = with_root(scene, recipe)
        if not (others := [name for name in scene.lineages if name != lineage]):
            raise ValueError("This is the only lineage. To leave out cells, select them and press Drop.")
        found = _found_as(recipe, lineage)
        for choice in (*GUIDES, "rename"):
            recipe = without(recipe, choice, found)
        ends, cells = dict(recipe.terminals or {}), tf.get.lineages(scene.adata, key=recipe.key)
        for name, cell in cells.set_index("lineage")["cell"][others].items():
            recipe, name = _guided_as(recipe, name)
            ends.setdefault(name, (recipe.milestones or {}).get(name, [cell])[-1])
        news = f"The cells of {lineage} stay. The other lineages now have fixed ends."
        return recipe.replace(terminals=ends, n_lineages=None), news

    return edit


def without(
    recipe: tf.Recipe, choice: str, lineage: str | None = None, stage: int | None = None
) -> tf.Recipe:
    """Take back a choice, or that for one lineage, or one of its milestones."""
    if lineage is None:
        return recipe.replace(**{choice: getattr(tf.Recipe(), choice)})
    entries = dict(getattr(recipe, choice) or {})
    if stage is not None:
        entries[lineage] = [text for number, text in enumerate(entries[lineage]) if number != stage]
    if stage is None or not entries[lineage]:
        entries.pop(lineage, None)
    return recipe.replace(**{choice: entries or None})


def taking_back(*place: Any) -> Edit:
    """Apply :func:`without`."""
    return lambda _, recipe: (without(recipe, *place), "")


def choosing(**choices: Any) -> Edit:
    """Make choices that need no cells."""
    return lambda _, recipe: (recipe.replace(**choices), "")
