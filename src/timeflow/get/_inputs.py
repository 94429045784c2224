"""What was read: the files, the channels and the form of the values."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.data.provenance import RNA, read_panel, steps_done, var_channels
from timeflow.data.slots import entry
from timeflow.data.values import Values, marker_roles
from timeflow.panel.channels import MARKER, PULSE, SCATTER, Channel
from timeflow.panel.instruments import lacks_unmixing, names_mass_cytometry
from timeflow.panel.markers import COPY, STATE, TYPE, short_name
from timeflow.panel.matching import find_markers


def files(adata: AnnData) -> pd.DataFrame:
    """List the files that were read.

    Parameters
    ----------
    adata
        Cells from :func:`timeflow.read`.

    Returns
    -------
    A row for each ``file``, with its number of ``events``, its ``format``, its ``instrument``, the ``scale``
    of its values and the ``evidence`` for that.

    Examples
    --------
    >>> tf.get.files(tf.read("marrow/"))  # doctest: +SKIP
    """
    table, panel = entry(adata.uns, keys.FILES, "uns")["files"], read_panel(adata)
    # A table's instrument is a guess, which takes for granted that it is a cytometer.
    signs = names_mass_cytometry(panel) or any(
        c.kind in (SCATTER, PULSE) or c.detector != c.name for c in panel
    )
    known = table["format"].astype(str).str.startswith("FCS") | signs | (table["instrument"] == RNA)
    table = table.assign(
        file=table["name"], instrument=table["instrument"].astype(str).where(known, "unknown")
    )
    return table[["file", "events", "format", "instrument", "scale", "evidence"]]


def channels(adata: AnnData, markers: Iterable[str] | None = None) -> pd.DataFrame:
    """List each channel with what it was taken for, and what was done to it.

    Parameters
    ----------
    adata
        Cells, before or after their preprocessing.
    markers
        Those that order the cells. By default the markers of type.

    Returns
    -------
    A row for each channel, with its ``name``, ``detector`` and ``kind``, and its ``use``: ``"used"``,
    ``"plotted only"`` or ``"set aside"``. Its ``transform``, its ``scale`` and the ``evidence`` for its kind
    follow, as far as they are recorded.

    Examples
    --------
    >>> tf.get.channels(tf.datasets.simulated_marrow(100, 6), ["cd34"])["use"].tolist()[:2]
    ['used', 'plotted only']
    """
    roles, recorded = marker_roles(adata), keys.FILES in adata.uns
    in_x = var_channels(adata) if recorded else [Channel(name, name, MARKER) for name in adata.var_names]
    chosen = None if markers is None else names(adata, markers)
    kinds = {STATE: "state marker", COPY: "copy of a marker"}
    if lacks_unmixing(in_x):
        kinds = {TYPE: "raw detector, not unmixed"}
    rows = []
    for c, role in zip(in_x, roles, strict=True):
        used = role == TYPE if chosen is None else c.name in chosen
        rows.append(
            (c.name, c.detector, kinds.get(role, c.kind), "used" if used else "plotted only", c.evidence)
        )
    shown = {row[:2] for row in rows}
    aside = [c for c in read_panel(adata) if c.name in adata.obs and (c.name, c.detector) not in shown]
    rows += [(c.name, c.detector, c.kind, "set aside", c.evidence) for c in aside]
    table = pd.DataFrame(rows, columns=["name", "detector", "kind", "use", "evidence"])
    evidence = table.pop("evidence")
    for name, describe in (("transform", _transform_of), ("scale", _range_of)):
        step = steps_done(adata).get(name, {})
        treated = {marker: describe(step, i) for i, marker in enumerate(step.get("markers", []))}
        if treated := treated | dict.fromkeys(step.get("unchanged", []), "none (done already)"):
            table[name] = table["name"].map(treated).fillna("")
    return table.assign(evidence=evidence) if recorded else table


def _transform_of(step: Mapping[str, Any], i: int) -> str:
    parameters = ["cofactor"] if step["method"] == "arcsinh" else "twma"
    return ", ".join([step["method"], *(f"{name} {round(step[name][i], 2):.10g}" for name in parameters)])


def _range_of(step: Mapping[str, Any], i: int) -> str:
    return f"from {step['low'][i]:.4g} to {step['high'][i]:.4g}"


def names(adata: AnnData, markers: Iterable[str]) -> list[str]:
    """Find the markers that some names stand for. An error lists the choices if one stands for none.

    Parameters
    ----------
    adata
        The cells.
    markers
        Names as you would type them, in any letter case and without the dye, or detectors.

    Returns
    -------
    The names in ``var_names``, each once.

    Examples
    --------
    >>> tf.get.names(tf.datasets.simulated_marrow(100), ["cd34", "CD38"])
    ['CD34', 'CD38']
    """
    stains = dict(zip(adata.var.get(keys.CHANNEL, []), adata.var_names, strict=False))
    wanted = [name if name in adata.var_names else stains.get(name, name) for name in markers]
    return list(adata.var_names[find_markers(wanted, adata.var_names)].unique())


def short_names(markers: Iterable[str]) -> list[str]:
    """Drop the dye, metal or filter from the names of markers, as in a table of results.

    Parameters
    ----------
    markers
        The names.

    Examples
    --------
    >>> tf.get.short_names(["148-CD34", "BUV395.CD11b"])
    ['CD34', 'CD11b']
    """
    return list(map(short_name, markers))


def form(adata: AnnData) -> Literal["panel", "counts", "unlogged", "logs"]:
    """Tell what the tools take ``X`` for.

    Parameters
    ----------
    adata
        The cells.

    Returns
    -------
    ``"panel"`` for markers. For genes, ``"counts"`` if they are whole numbers, ``"unlogged"`` if they are
    other amounts on a linear scale, and else ``"logs"``. The tools normalise and log the first two.

    Examples
    --------
    >>> tf.get.form(tf.datasets.simulated_counts(100, 200))
    'counts'
    """
    values = Values.stored(adata)
    if values.form in ("counts", "unlogged"):
        return values.form
    return "logs" if values.are_genes else "panel"
