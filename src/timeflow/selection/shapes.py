"""Gates that are drawn on two channels, written as text in the instrument's units.

In ``polygon(CD34 on arcsinh 150: 900 9e4 9e4; FSC-A: 3e4 3e4 8e4)`` each channel lists the corners'
coordinates. The edges are straight on the axis that the text names, so a gate is the same in any file.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from anndata import AnnData

from timeflow.cytometry.gating.markup import polygon
from timeflow.cytometry.units import read_channel
from timeflow.numerics.arrays import Floats, Mask

MAX_CORNERS = 1_000
_AXIS = re.compile(r"\s*(?P<name>.+?)(?: on arcsinh (?P<cofactor>[^\s:]+))?\s*:(?P<corners>[^:]*)")
_EXAMPLE = "polygon(CD34 on arcsinh 150: 900 90000 90000; FSC-A: 30000 30000 80000)"


@dataclass(frozen=True)
class Side:
    """A polygon's `corners` along one channel, whose axis is linear unless it has a `cofactor`."""

    name: str
    corners: Floats
    cofactor: float = 0

    @classmethod
    def read(cls, text: str) -> Self:
        """Read a channel, its axis and the coordinates."""
        if not (found := _AXIS.fullmatch(text)):
            raise ValueError(text)
        return cls(found["name"], np.array(found["corners"].split(), float), float(found["cofactor"] or 0))

    def on_axis(self, values: Floats) -> Floats:
        """Place values that are in the instrument's units."""
        return np.arcsinh(values / self.cofactor) if self.cofactor else values

    def __str__(self) -> str:
        axis = f" on arcsinh {self.cofactor:.3g}" * bool(self.cofactor)
        return f"{self.name}{axis}: {' '.join(map(rounded, self.corners))}"


def rounded(number: float) -> str:
    """Write a coordinate with the digits that a hand can draw."""
    return f"{float(f'{number:.4g}'):.10g}"


def read_polygon(text: str) -> list[Side]:
    """Read what stands between the brackets of ``polygon(…)``."""
    try:
        x, y = map(Side.read, text.split(";"))
    except ValueError:
        raise ValueError(
            f"This polygon is not understood: {text[:200]!r}. Write it as in {_EXAMPLE}"
        ) from None
    numbers = np.r_[x.corners, y.corners, x.cofactor, y.cofactor]
    if not (3 <= len(x.corners) == len(y.corners) <= MAX_CORNERS and np.isfinite(numbers).all()):
        raise ValueError(
            f"A polygon has from 3 to {MAX_CORNERS:,} corners, each with a number for both channels, but "
            f"{x.name} has {len(x.corners)} and {y.name} has {len(y.corners)}. Write it as in {_EXAMPLE}"
        )
    return [x, y]


def in_polygon(adata: AnnData, text: str, layer: str | None) -> Mask:
    """Flag the cells in a polygon."""
    sides = read_polygon(text)
    channels, inside = [read_channel(adata, side.name, layer) for side in sides], np.ones(adata.n_obs, bool)
    # Only the cells in its box need to be taken back to the instrument's units.
    for side, channel in zip(sides, channels, strict=True):
        low, high = channel.stored([side.corners.min(), side.corners.max()])
        inside &= (channel.values >= low) & (channel.values <= high)
    points = [
        side.on_axis(own.measured(own.values[inside])) for side, own in zip(sides, channels, strict=True)
    ]
    inside[inside] = enclosed(points, [side.on_axis(side.corners) for side in sides])
    return inside


def enclosed(points: Sequence[Floats], corners: Sequence[Floats]) -> Mask:
    """Flag the points in a polygon. Both are given as their two coordinates."""
    return polygon(np.column_stack(corners).astype(float))(np.column_stack(points).astype(float))
