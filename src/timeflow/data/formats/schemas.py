"""What each stored format holds. To change one, raise its version and add a step to `migrations`.

A schema is a plain type, ``[schema]`` for a list, ``{name: schema}`` for fixed entries, or one of the classes
below. Axes with the same name must have the same length throughout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Array:
    """An array of one of NumPy's `kinds`, with these `axes`, parted by spaces. By default any shape."""

    axes: str | None = None
    kinds: str = "f"


@dataclass(frozen=True)
class Labels:
    """A list of text that labels an `axis`."""

    axis: str


@dataclass(frozen=True)
class Each:
    """A mapping from any names to values of one `schema`."""

    schema: Any


@dataclass(frozen=True)
class Optional:
    """An entry that may be missing or null."""

    schema: Any


def conformed(value: Any, schema: Any, where: str, sizes: dict[str, int] | None = None) -> Any:
    """Take from a mapping or an object just what the schema names, or raise an error that names the entry."""
    sizes = {} if sizes is None else sizes
    if isinstance(schema, Optional):
        return None if value is None else conformed(value, schema.schema, where, sizes)
    if value is None:
        raise ValueError(f"{where} is missing")
    match schema:
        case dict():
            get = value.get if isinstance(value, Mapping) else lambda name: getattr(value, name, None)
            return {
                name: conformed(get(name), part, f"{where}.{name}", sizes) for name, part in schema.items()
            }
        case Each() if isinstance(value, Mapping):
            return {name: conformed(v, schema.schema, f"{where}.{name}", sizes) for name, v in value.items()}
        case [part] if isinstance(value, list | tuple | np.ndarray):
            return [conformed(item, part, where, sizes) for item in value]
        case Labels():
            names = conformed(value, [str], where)
            _require_axes([schema.axis], (len(names),), where, sizes)
            return names
        case Array() if isinstance(value, np.ndarray) and value.dtype.kind in schema.kinds:
            if schema.axes is not None:
                _require_axes(schema.axes.split(), value.shape, where, sizes)
            return value
        case type():
            plain = value.item() if isinstance(value, np.generic) else value
            if isinstance(plain, (int, float) if schema is float else schema):
                return plain
    raise ValueError(f"{where} has the wrong type")


def _require_axes(axes: list[str], shape: tuple[int, ...], where: str, sizes: dict[str, int]) -> None:
    if len(axes) != len(shape) or any(sizes.setdefault(a, n) != n for a, n in zip(axes, shape, strict=True)):
        raise ValueError(f"{where} has the shape {shape}, which does not fit its {' × '.join(axes)}")


@dataclass(frozen=True)
class Format:
    """A format's `name`, its present `version`, and the `schema` of that version."""

    name: str
    version: int
    schema: dict[str, Any]


FLOW = {
    "model": str,
    "varying": Array("features", kinds="b"),
    "centre": Array("varying"),
    "spread": Array("varying"),
    "floor": float,
    # "warp.*", "mixing_0.matrix" and "linear_0.*" onwards, in the flow's order, and any "subspace.*".
    "weights": Each(Array(kinds="fb")),
}


CURVE = {"step": Array("checks"), "train": Array("checks"), "held_out": Array("checks")}


_SUMS = {
    "lineages": Labels("branches"),  # All cells, and then each lineage.
    "markers": Labels("markers"),
    "span": [float],
    "cells": Array("samples"),
    "counts": Array("samples branches bins"),
    "squared_weights": Array("samples branches bins"),
    "totals": Array("samples branches bins markers"),
    "scatter": Array("samples branches bins markers"),
}


# What a projection noticed about each sample.
CHECKS = {
    "sample": Labels("samples"),
    "cells": Array("samples", kinds="i"),
    "novel_share": Array("samples"),
    "novel_markers": Labels("samples"),
    "foreign_share": Array("samples"),
    "foreign_markers": Labels("samples"),
    "junk_share": Array("samples"),
    "shift": Array("samples"),
    "shifted_markers": Labels("samples"),
    "lacking_markers": Labels("samples"),
}


REFERENCE = Format(
    "timeflow reference",
    version=3,
    schema={
        "identity": str,
        "n_cells": int,
        "samples": Labels("samples"),
        "panel": {
            "features": Labels("features"),
            "markers": Labels("markers"),
            "use_rep": Optional(str),
            "preprocessing": Optional(dict),  # As PREPROCESSING, with its own version.
        },
        "atlas": {"points": Array("cells features"), "spacing": Array("cells"), "unit": float},
        "landmarks": {
            "time": Array("cells"),
            "sd": Array("cells"),
            "length": Array("cells"),
            "flags": Each(Array("cells", kinds="b")),
            "labels": Each({"names": [str], "codes": Array("cells", kinds="i")}),
            "lineages": Labels("lineages"),
            "fates": Array("cells lineages"),
            "masks": Array("cells lineages", kinds="b"),
            "tree": Optional(
                {
                    "terminals": Each(list),
                    "segments": Each(list),
                    "leads_to": Array("segments lineages", kinds="b"),
                }
            ),
        },
        "healthy": _SUMS,
        "curves": [{"lineage": str, "time": Array("times"), "mean": Array("markers times")}],
        "flow": Optional(FLOW),
    },
)


_OFFSETS = Optional({"key": str, "labels": [str], "offsets": Array()})


COURSE_REFERENCE = Format(
    "timeflow reference of a time course",
    version=2,
    schema={
        "n_cells": int,
        "panel": REFERENCE.schema["panel"],
        "captures": {"key": str, "unit": str, "labels": Labels("captures"), "times": Array("captures")},
        "counts": Optional({"genes": [str], "depth": float}),  # The genes that a cell's depth is summed over.
        "projection": {
            "loadings": Array("features components"),
            "origin": Array("components"),
            "batch": _OFFSETS,
            "condition": _OFFSETS,
        },
        "course": {
            "clock_times": Array("ticks"),
            "clock_readings": Array("ticks"),
            "centres": Array("centres"),
            "sigma": Array("centres"),
            "truncate": float,
            "lattice": Array("points"),
            "strays": Array("centres points"),
            "edges": Array("edges"),
            "axis_sd": Array("edges"),
            "shares": Array("shares"),
            "profiles": Array("members nodes components"),
            "uncertainty": Array("members nodes components"),
            "log_variances": Array("members variances components"),
            "usual_misfit": float,
        },
        "lineages": Labels("lineages"),
        "tree": REFERENCE.schema["landmarks"]["tree"],
    },
)


SUMMARY = Format(
    "timeflow summary",
    version=3,
    schema={
        "source": str,  # The file's name, without its folder.
        "checksum": str,
        "reference": str,
        "settings": {"projection": dict, "reading": dict, "gating": dict},
        "checks": CHECKS,
        "warnings": [str],  # All that were given while the file was read, preprocessed and projected.
        "summary": _SUMS,
        "units": Optional(str),  # JSON: each marker's parameters of the transform and the scaling.
    },
)


# The rest lie in `uns`, each with its "version". anndata.concat drops the entries in which its parts differ.

RECORD = Format(
    "result",
    version=3,
    # Beside these stand the result's own tables, which its tool's docstring lists, and any "doubts".
    schema={
        "tool": str,
        "params": Optional(dict),
        "inputs": {
            "layer": Optional(str),
            "var": Optional([str]),
            "obs": Optional([str]),
            "obsm": Optional([str]),
            "uns": Optional([str]),
        },
        "outputs": Each([str]),  # From "obs", "obsm" and so on to their keys.
        "n_cells": Optional(int),
        "fingerprint": Optional(str),
    },
)


# An AnnData with a row for each sample: this entry, each of the sums in `obsm`, and the checks in `obs`.
SUMMARY_TABLE = Format(
    "table of summaries",
    version=2,
    schema={"lineages": [str], "markers": [str], "reference": str, "aligned": bool, "units": Optional(str)},
)


# Beside "order" stand the parameters of each step and any "doubts", under its name. Repeats are numbered.
PREPROCESSING = Format("record of preprocessing", version=1, schema={"order": [str]})


# Two tables, and a row of each.
FILES = Format(
    "record of files",
    version=3,
    schema={
        "files": {
            "name": str,
            "path": str,  # As it was given. In projected cells and in results, only its name.
            "format": str,
            "events": int,
            "instrument": str,
            "scale": str,
            "evidence": str,
            "reach": float,
            "top": float,
            "compensated": bool,
            "spillover": str,
            "moved": str,  # JSON: the detectors of the channels that this file has elsewhere, by name.
            "workspace": str,  # The one whose matrix is in "spillover", if any.
            "replaced": str,  # The file's own matrix in that case.
            "origin": str,  # A digest of $FIL.
            "clock_rate": float,
        },
        "channels": {
            "detector": str,
            "name": str,
            "kind": str,
            "compensated": bool,
            "evidence": str,
            "scale": str,
            "top": float,
            "cofactor": float,
        },
    },
)
