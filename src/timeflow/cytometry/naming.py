"""Name populations by the markers that they have and others lack."""

import re
from collections.abc import Sequence

import numpy as np

from timeflow.core.arrays import Floats
from timeflow.cytometry.markers import short_name

_SECOND_MARKER = 0.4  # A second marker is named if it stands out by this share of the first.
_COMPONENT = re.compile(
    r"(?:PC|DC|IC|LSI|UMAP|t-?SNE|harmony|comp(?:onent)?|dim|factor)?[\s._-]?\d+", re.IGNORECASE
)


def marker_names(levels: Floats, baseline: Floats, markers: Sequence[str]) -> list[str]:
    """Give each row of `levels` a unique name, such as "CD19+ CD20+", against the others and `baseline`.

    A row with no marker to its name, as among principal components, is numbered.
    """
    is_marker = np.array([not _COMPONENT.fullmatch(marker) for marker in markers], bool)
    names: list[str] = []
    for row, level in enumerate(levels):
        others = np.vstack([np.delete(levels, row, axis=0), baseline])
        # A marker counts most if no other population has it, and somewhat if few do.
        usual = np.median(others, axis=0)
        contrast = 2 * level - others.max(axis=0) - usual
        ranked = np.argsort(-contrast, kind="stable")
        # A marker that all lack has no contrast, but no claim either.
        present = (
            is_marker & (level - usual >= _SECOND_MARKER * (level - usual).max(initial=0)) & (level > usual)
        )
        best = ranked[present[ranked]][:2]
        if len(best) == 2 and contrast[best[1]] < _SECOND_MARKER * contrast[best[0]]:
            best = best[:1]
        name = " ".join(f"{short_name(markers[marker])}+" for marker in best) or f"Lineage {row + 1}"
        repeats = sum(earlier.partition(" #")[0] == name for earlier in names)
        names.append(f"{name} #{repeats + 1}" if repeats else name)
    return names
