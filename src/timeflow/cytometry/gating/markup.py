"""The XML that FlowJo's workspaces and Gating-ML have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from timeflow.numerics.arrays import Floats, Mask

MAX_BYTES = 500_000_000
MAX_GATES, MAX_DEPTH = 10_000, 100
SAVE_AGAIN = "Save it again with FlowJo 10, or as Gating-ML 2.0."

_Read = TypeVar("_Read")


def read_xml(path: Path, text: str | None = None) -> Element:
    """Parse a file, or a `text` in its place, and drop the namespaces, whose prefixes differ by program."""
    if text is None and not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if text is None and (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes, and may have {MAX_BYTES:,}. Save fewer samples.")
    # ElementTree's own parser refuses prefixes that are not declared, as in FlowJo's .mtx files.
    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.StartElementHandler = lambda tag, attributes: tree.start(
        tag.rpartition(":")[2], {name.rpartition(":")[2]: value for name, value in attributes.items()}
    )
    parser.EndElementHandler, parser.CharacterDataHandler = tree.end, tree.data
    try:
        parser.Parse(path.read_bytes() if text is None else text, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise ValueError(f"{path.name} cannot be read as XML: {error}. {SAVE_AGAIN}") from None
    return tree.close()


def require_size(n_gates: int, depth: int) -> None:
    """Refuse a tree of gates past the stated limits."""
    if n_gates > MAX_GATES or depth > MAX_DEPTH:
        raise ValueError(
            f"A sample may have {MAX_GATES:,} gates, nested {MAX_DEPTH} deep, and no gate may be its own "
            "ancestor. Save a copy with only the gates that you need."
        )


def or_fault(read: Callable[..., _Read], *arguments: Any) -> _Read | str:
    """Read one gate, or say why it cannot be applied."""
    try:
        with np.errstate(all="raise", under="ignore"):
            return read(*arguments)
    except NotImplementedError as error:
        return str(error)
    except (ArithmeticError, LookupError, ValueError) as error:
        return f"It cannot be read: {str(error).rstrip('.')}. {SAVE_AGAIN}"


def child(element: Element, path: str) -> Element:
    """Find a part that must be there."""
    if (found := element.find(path)) is None:
        raise ValueError(f"its {element.tag} has no {path.replace('*', 'content')}")
    return found


def number(element: Element, name: str) -> float:
    """Read an attribute that must be there."""
    if np.isnan(value := float(element.get(name, "nan"))):
        raise ValueError(f"its {element.tag} has no {name}")
    return value


def optional(element: Element, name: str) -> float | None:
    """Read an attribute that may be left out."""
    return number(element, name) if name in element.attrib else None


def names(element: Element, path: str) -> list[str]:
    """List the names of some parts."""
    return [part.get("name", "") for part in element.iterfind(path)]


def table(element: Element, rows: str, shape: Sequence[int]) -> Floats:
    """Read the values of the parts of some `rows`. The `shape` has −1 where any number will do."""
    values = [
        [number(cell, "value") for cell in row if "value" in cell.attrib] for row in element.iterfind(rows)
    ]
    if not values or shape[0] not in (-1, len(values)) or any(len(row) != shape[1] for row in values):
        raise ValueError(f"its {element.tag} has too few or too many numbers")
    return np.array(values)


def polygon(vertices: Floats) -> Callable[[Floats], Mask]:
    """Give the test for events × 2 places."""
    from flowutils.gating import points_in_polygon

    if len(vertices) < 3 or not np.isfinite(vertices).all():
        raise ValueError("its polygon does not have three corners")
    return partial(points_in_polygon, np.ascontiguousarray(vertices))


def scale(kind: str, parameters: Sequence[float]) -> Callable[[Floats], Floats]:
    """Give one of FlowKit's transforms, as a function of one channel."""
    from flowkit import transforms

    apply = getattr(transforms, f"{kind}Transform")(*parameters).apply
    return lambda values: apply(values[:, None])[:, 0]


def pruned(
    element: Element, keep: Callable[[Element, Element], bool], without: Sequence[str] = ()
) -> Element:
    """Copy the parts to `keep`, as judged with their parent, `without` some attributes."""
    copy = Element(element.tag, {name: value for name, value in element.items() if name not in without})
    copy.extend(pruned(part, keep, without) for part in element if keep(element, part))
    copy.text = None if len(element) else element.text
    return copy
