"""A small language for schemas.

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
class Names:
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
        case Names():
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
