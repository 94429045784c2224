"""Show how the text of a selection is read."""

from collections.abc import Sequence

from anndata import AnnData

from timeflow.selection import cells
from timeflow.selection.conditions import NOT, Names, parse_conditions, read_level, read_limits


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
    ``"threshold"`` or ``"label"``. What ``not`` or ``!=`` leaves out comes as ``{"not": …}``. The list is
    empty if a part of the text is not understood.

    Examples
    --------
    >>> tf.io.read_conditions("CD34+, CD38 < 500, stage=HSC")
    [('level', 'CD34', 'high'), ('threshold', 'CD38', '< 500'), ('label', 'stage', 'HSC')]
    >>> tf.io.read_conditions("not CD3 high, stage != HSC")
    [('level', 'CD3', {'not': 'high'}), ('label', 'stage', {'not': 'HSC'})]
    """
    if isinstance(within, AnnData):
        found = cells.read_conditions(within, text)
    else:
        found = parse_conditions(text, Names(within))
    return [
        (_kind(wanted), name, {NOT: wanted} if key == NOT else wanted)
        for key, own in found
        for name, wanted in (own if key == NOT else [(key, own)])
    ]


def _kind(wanted: object) -> str:
    return "level" if read_level(wanted) else "threshold" if read_limits(wanted) else "label"
