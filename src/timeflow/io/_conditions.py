"""Show how the text of a selection is read."""

from collections.abc import Sequence

from anndata import AnnData

from timeflow.selection import cells
from timeflow.selection.conditions import parse_conditions, read_level, read_limits


def read_conditions(text: str, within: AnnData | Sequence[str] = ()) -> list[tuple[str, str, object]]:
    """Read a text that chooses cells, as ``root=`` and ``keep=`` do.

    Parameters
    ----------
    text
        Conditions between commas.
    within
        The cells, or the names of their markers. They settle what the text leaves open, such as whether a
        hyphen is part of a name. Only cells have gates.

    Returns
    -------
    Each condition's kind, the name of its marker or column, and what it asks for. The kind is ``"level"``,
    ``"threshold"`` or ``"label"``. The list is empty if a part of the text is not understood.

    Examples
    --------
    >>> tf.io.read_conditions("CD34+, CD38 < 500, stage=HSC")
    [('level', 'CD34', 'high'), ('threshold', 'CD38', '< 500'), ('label', 'stage', 'HSC')]
    """
    found = (
        cells.read_conditions(within, text) if isinstance(within, AnnData) else parse_conditions(text, within)
    )
    return [
        ("level" if read_level(wanted) else "threshold" if read_limits(wanted) else "label", name, wanted)
        for name, wanted in found
    ]
