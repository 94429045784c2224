"""Match the marker names that users type to the names in a panel."""

import difflib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from timeflow.core.arrays import Ints

_PANEL_SHOWN = 60


def matching_markers(wanted: str, names: Sequence[str]) -> list[int]:
    """List the positions of the names that match best.

    From best to worst: the same name, the same in another letter case, and a name that holds
    ``wanted`` as whole words, so that ``CD34`` finds ``148-CD34`` but ``CD4`` never finds ``CD45``.
    """
    if exact := [i for i, name in enumerate(names) if name == wanted]:
        return exact
    if folded := [i for i, name in enumerate(names) if name.casefold() == wanted.casefold()]:
        return folded
    words = re.findall(r"[^\W_]+", wanted)
    if not words:
        return []
    whole_words = re.compile(r"(?<![^\W_])" + r"[\W_]*".join(words) + r"(?![^\W_])", re.IGNORECASE)
    return [i for i, name in enumerate(names) if whole_words.search(name)]


def find_markers(wanted: str | Iterable[str], panel: Iterable[str]) -> Ints:
    """Find the position of each wanted marker, or raise an error that lists the candidates."""
    names = [str(name) for name in panel]
    exact: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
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


def suggest(wanted: str, names: Iterable[object]) -> str:
    """Tell a user who mistyped a name what there is to choose from."""
    choices = [str(name) for name in names]
    if not choices:
        return "There are none to choose from."
    if len(choices) <= _PANEL_SHOWN:
        return f"Choose from {choices}."
    close = difflib.get_close_matches(wanted, choices, n=5)
    return f"The closest are {close}." if close else f"The names begin with {choices[:5]}."
