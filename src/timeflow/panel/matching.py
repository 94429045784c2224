"""Match the marker names that users type to the names in a panel."""

import difflib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from timeflow.numerics.arrays import Ints
from timeflow.panel.channels import spelling_key
from timeflow.panel.markers import marker_key, short_name
from timeflow.progress import logger

MAX_PANEL = 100  # No cytometer measures more markers. Wider data are genes.
_MOST_MISSING = 30
_PANEL_SHOWN = 60


def matching_markers(wanted: str, names: Sequence[str]) -> list[int]:
    """List the positions of the names that match best.

    From best to worst: the same name, the same in another letter case, the same with a dye or with other
    hyphens, and a name that holds ``wanted`` as whole words. So ``CD34`` finds ``148-CD34`` and ``Ly6C``
    finds ``Ly-6C``, but ``CD4`` never finds ``CD45``.
    Genes have no dyes, and ``SOX2-OT`` is not ``SOX2``, so among them only the letter case may differ.
    """
    if exact := [i for i, name in enumerate(names) if name == wanted]:
        return exact
    if folded := [i for i, name in enumerate(names) if name.casefold() == wanted.casefold()]:
        return folded
    words = re.findall(r"[^\W_]+", wanted)
    if not words or len(names) > MAX_PANEL:
        return []
    if same := [i for i, name in enumerate(names) if _is_retyped(name, wanted)]:
        return same
    whole_words = re.compile(r"(?<![^\W_])" + r"[\W_]*".join(words) + r"(?![^\W_])", re.IGNORECASE)
    holding = [i for i, name in enumerate(names) if whole_words.search(name)]
    if len(holding) == 1 and _is_isoform(names[holding[0]], wanted):
        return []
    return holding


def _is_retyped(name: str, wanted: str) -> bool:
    """Tell whether only a dye and separators differ. ``CD4-1``, a second ``CD4``, is not ``CD41``."""
    joins_numbers = re.search(r"\d[\s_-]\d", short_name(name)) and not re.search(r"\d[\W_]\d", wanted)
    return marker_key(name) == spelling_key(wanted) and not joins_numbers


def _is_isoform(name: str, wanted: str) -> bool:
    """Tell whether a space hides another antigen's name, as in ``CD45 RA``."""
    return bool(re.fullmatch(rf"{re.escape(spelling_key(wanted))}(?<=\d)[a-z]{{1,2}}", marker_key(name)))


def find_markers(wanted: str | Iterable[str], panel: Iterable[str]) -> Ints:
    """Find the position of each wanted marker, or raise an error that lists the candidates."""
    names = [str(name) for name in panel]
    exact = _positions(names)
    positions = []
    for marker in [wanted] if isinstance(wanted, str) else map(str, wanted):
        matches = exact.get(marker) or matching_markers(marker, names)
        if not matches:
            raise KeyError(f"There is no marker {marker!r}. {suggest(marker, names)}")
        if len(matches) > 1:
            found = [names[i] for i in matches]
            raise ValueError(f"{marker!r} matches several markers: {found}. Give one full, unique name.")
        positions.append(matches[0])
    return np.array(positions, dtype=np.intp)


def match_panel(wanted: list[str], panel: list[str], *, partial: bool = False) -> list[int]:
    """Find each of the source's markers, though the two panels may add different dyes to its name.

    If the match may be `partial`, a marker that is not there gets −1.
    """
    same, named = _positions(map(spelling_key, panel)), set(wanted)
    spare = [own for own in panel if own not in named]
    columns: list[int] = []
    taken: set[int] = set()
    missing = []
    for name in wanted:
        found = same.get(spelling_key(name), [])
        if len(found) > 1 and name in panel:
            found = [panel.index(name)]
        elif not found:
            longer = [spare[i] for i in matching_markers(name, spare)]
            shorter = [own for own in spare if matching_markers(own, wanted) == [wanted.index(name)]]
            moved = [own for own in spare if marker_key(own) == marker_key(name)]
            found = [panel.index(own) for own in moved or longer or shorter]
            if len(found) == 1:
                logger.warning("Taking %r for the source's %r.", panel[found[0]], name)
        if len(found) > 1 or not taken.isdisjoint(found):
            raise ValueError(f"{name!r} has no clear match among {[panel[i] for i in found]}. Rename them.")
        taken.update(found)
        columns += found or [-1]
        missing += [] if found else [name]
    if missing and not partial:
        shown = missing if len(missing) <= _MOST_MISSING else listed(missing)
        raise KeyError(
            f"The new cells lack the markers {shown}. If their files name them otherwise, or they were set "
            f"aside, read the files with panel=. {suggest(missing[0], panel)}"
        )
    return columns


def _positions(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join some names for a message, and count those for which there is no room."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggest(wanted: str, names: Iterable[object]) -> str:
    """Tell a user who mistyped a name what there is to choose from."""
    choices = [str(name) for name in names]
    if not choices:
        return "There are none to choose from."
    if len(choices) <= _PANEL_SHOWN:
        return f"Choose from {choices}."
    close = difflib.get_close_matches(wanted, choices, n=5)
    return f"The closest are {close}." if close else f"The names begin with {choices[:5]}."
