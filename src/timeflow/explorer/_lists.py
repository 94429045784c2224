"""The parts of the page that are words: the choices so far, the doubts, and the key to the colours."""

import html
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from bokeh.layouts import row

import timeflow as tf
from timeflow.explorer import _edits as edits
from timeflow.explorer._scene import Scene, Selection
from timeflow.explorer._widgets import WIDE, button, text
from timeflow.pl import views

_LONGEST_CHOICE, _MOST_KEYS = 90, 30
# The doubts name Python's arguments, for which the page has buttons.
_IN_THE_PAGE = {
    r"tf\.tl\.pseudotime\(milestones=\)|milestones=": "Milestone",
    r"tf\.tl\.lineages\(terminals=\)|terminals=": "End",
    r"tf\.pp\.gate": "Keep or Drop",
    r"pass loop=True(?: to tf\.tl\.pseudotime)?": "order as a loop",
    r"markers=": "markers",
    r"Look at tf\.pl\.qc": "Show what cleaning removed",
}
_POLYGON = re.compile(r"polygon\(([^:;]+?)(?: on arcsinh \S+)?:[^;]*; ([^:;]+?)(?: on arcsinh \S+)?:[^)]*\)")
_OF_CYCLES = ("loop", "rival route")


def _choices(recipe: tf.Recipe) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Word each choice that the page can make, with its place in the recipe."""
    plain = {"keep": "Keep: {}", "root": "Root: {}", "loop": "A loop", "n_lineages": "{} lineages"}
    for name, value in recipe.choices.items():
        if name in plain:
            yield plain[name].format(value), (name,)
        elif name == "markers":
            yield f"Markers: {', '.join(value)}", (name,)
        elif name == "rename":
            yield from ((f"{old} is named {new}", (name, old)) for old, new in value.items() if old != new)
        for lineage, cells in value.items() if name in edits.GUIDES else ():
            shown = (recipe.rename or {}).get(lineage, lineage)
            if name == "milestones":
                yield from (
                    (f"{shown}, milestone {i + 1}: {own}", (name, lineage, i)) for i, own in enumerate(cells)
                )
            else:
                yield f"{shown}, {'end' if name == 'terminals' else name}: {cells}", (name, lineage)


def choice_rows(recipe: tf.Recipe, change: Callable[[edits.Edit], None]) -> list[Any]:
    """List the choices, each with a button that takes it back."""
    rows = [
        row(
            text(
                "",
                textwrap.shorten(
                    _POLYGON.sub(r"a polygon on \1 and \2", words), _LONGEST_CHOICE, placeholder=" …"
                ),
            ),
            button("✕", partial(change, edits.taking_back(*place)), grows=False),
            **WIDE,
        )
        for words, place in _choices(recipe)
    ]
    return rows or [text("", "None yet.")]


def doubt_rows(
    scene: Scene, select: Callable[[Selection], None], change: Callable[[edits.Edit], None]
) -> list[Any]:
    """List the doubts, each with its cells and with what would settle it, and then the other warnings."""
    rows: list[Any] = []
    for message, own in scene.doubts.groupby("message", sort=False):
        kind, lineages = own["kind"].iloc[0], [name for name in own["lineage"].unique() if name]
        offers: dict[str, Callable[[], None]] = {}
        if lineages or own["start"].notna().any():
            offers["Show its cells"] = partial(_with_cells, select, scene, message)
            offers["Drop them"] = partial(
                _with_cells, lambda cells: change(edits.keep(cells, drop=True)), scene, message
            )
        if kind in _OF_CYCLES:
            offers["Order as a loop"] = partial(
                change, edits.choosing(loop=True, **dict.fromkeys(edits.GUIDES))
            )
        elif kind == "low support" and len(lineages) == 1:
            offers["Remove lineage"] = partial(change, edits.drop_lineage(lineages[0]))
        title = kind.capitalize() + f": {', '.join(lineages)}" * bool(lineages)
        rows.append(text("", title, styles={"font-weight": "600", "color": "#a04a00"}, margin=(8, 5, 0, 5)))
        if offers:
            rows.append(row([button(label, action) for label, action in offers.items()], **WIDE))
        rows.append(text("", _reworded(str(message))))
    if not rows:
        is_ordered = scene.slots.pseudotime in scene.adata.obs
        rows.append(text("", "There are no doubts. Still check that the lineages make sense." * is_ordered))
    return rows + [text("", _reworded(own), styles={"color": "#666"}) for own in scene.warnings]


def _reworded(message: str) -> str:
    for argument, label in _IN_THE_PAGE.items():
        message = re.sub(argument, label, message)
    return message


def _with_cells(act: Callable[[Selection], None], scene: Scene, message: str) -> None:
    act(scene.doubted(message))


def legend(coloring: views.Coloring | None) -> str:
    """Explain the colours, as HTML."""
    if coloring is None:
        return "The colours show how crowded the cells are in each plot."
    if coloring.scale is None:
        present = np.flatnonzero(np.bincount(coloring.codes + 1)[1:])[:_MOST_KEYS]
        keys = (
            f'<span style="white-space: nowrap"><span style="color: {coloring.colors[code]}">●</span> '
            f"{html.escape(coloring.names[code])}</span>"
            for code in present
        )
        return " &ensp;".join(keys)
    ends = np.array(coloring.scale.get_clim())
    low, high = coloring.channel.measured(ends) if coloring.channel else ends
    bar = f"background: linear-gradient(to right, {', '.join(coloring.colors)}); padding: 0 60px"
    return f'{html.escape(coloring.title)}: &ensp;{low:,.3g} <span style="{bar}"></span> {high:,.3g}'
