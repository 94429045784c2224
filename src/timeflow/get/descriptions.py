"""The parts of docstrings that tables and plots share."""

import re
from collections.abc import Callable
from textwrap import indent
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_PARTS = {
    "key": """\
key
    The ``key_added`` of that tool.""",
    "density_input": """\
adata
    Cells on which :func:`timeflow.tl.density` or :func:`timeflow.tl.pseudotime` has run.""",
    "lineages_input": """\
adata
    Cells with lineages, from :func:`timeflow.tl.lineages` or a projection.""",
    "course_input": """\
adata
    Cells on which :func:`timeflow.tl.delorean` has run.""",
    "curves_input": """\
adata
    Cells with a pseudotime.
markers
    Markers, genes or numeric ``obs`` columns. By default those of the stored curves, or else all markers.""",
    "curve_settings": """\
pseudotime_key, groupby, lineages, fate_key, layer, use_raw
    As in :func:`timeflow.tl.trends`, whose settings are the defaults if it has run.
    ``groupby=False`` sets aside the groups that it used.""",
    "curves_key": """\
key
    The ``key_added`` of :func:`timeflow.tl.trends`, or else of :func:`timeflow.tl.pseudotime`.""",
    "symbols_in_table": """\
gene_symbols
    The ``var`` column in which to look up genes. It is added to the table.""",
    "gene_symbols": """\
gene_symbols
    The ``var`` column with the names by which genes are looked up and shown.""",
    "use_raw": """\
use_raw
    Take the values from ``raw``. As in scanpy, that is the default for genes if there is one.""",
    "layer": """\
layer
    The layer with the markers' values, instead of ``X``.""",
    "axis_units": """\
units
    ``"instrument"`` labels a marker's axis in the units of its files, with decades as in FlowJo, and keeps
    the transformed spacing. ``"transformed"`` gives the numbers in ``X``, which genes always get.""",
    "plane": """\
basis
    An ``obsm`` entry, with or without its ``X_``. By default UMAP, t-SNE, our map or PCA, whichever is
    stored, or else the first two principal components of the markers.
markers
    Two markers to draw on, instead of `basis`.""",
    "ncols": """\
ncols
    The number of panels in a row.""",
    "save": """\
save
    Write the figure to ``sc.settings.figdir``, as scanpy does: ``True``, or a text such as
    ``"_day2.png"`` that follows ``{name}`` in the file's name.""",
    "ax": """\
ax
    The axes to draw in: one for each panel, row by row.""",
    "show": """\
show
    Show the figure, or return its axes. By default, it is shown unless `ax` is given.

Returns
-------
If the figure is not shown, its axes, or a list of them if there are several.""",
}
_PARTS["output"] = "\n".join(_PARTS[part] for part in ("save", "ax", "show"))
_PLACEHOLDER = re.compile(r"^( *)\{(\w+)\}$", re.MULTILINE)


def described(function: Function) -> Function:
    """Replace each line such as ``{layer}`` in a docstring with that shared part."""
    if function.__doc__:  # python -OO drops them.
        function.__doc__ = _PLACEHOLDER.sub(
            lambda line: indent(_PARTS[line[2]].format(name=function.__name__), line[1]), function.__doc__
        )
    return function
