"""The events of one file, as the instrument measured them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.cytometry.channels import Channel
from timeflow.cytometry.junk_channels import JunkChannels, flow_channels, mass_channels

# Background: in ion counts, and as a share of a flow cytometer's range (150 of 18 bits).
_MASS_NOISE = 10.0
_FLOW_NOISE = 150 / 2**18
# At the top of the range, a smaller share of a dye is lost in another detector's background.
_NO_SPILL = 1e-3


@dataclass(frozen=True)
class Acquisition:
    """The markers in one matrix, and those other channels whose values are linear."""

    mass: bool
    markers: list[Channel]
    signals: Floats  # events × markers
    linear: bool  # whether the signals are
    others: Mapping[Channel, Floats]
    top: float  # of a flow cytometer's range
    # The channels that still spill into each other, and by how much, if that is known.
    spilled: tuple[Channel, ...] = ()
    spillover: Floats | None = None
    clipped: bool = False  # whether scaling has piled up the signals' extremes

    def __len__(self) -> int:
        return len(self.signals)

    def __getitem__(self, channel: Channel | None) -> Floats | None:
        return self.columns.get(channel) if channel else None

    @cached_property
    def columns(self) -> dict[Channel, Floats]:
        """Every channel's values."""
        return dict(zip(self.markers, self.signals.T, strict=True)) | dict(self.others)

    @cached_property
    def roles(self) -> JunkChannels:
        """The channel that each check reads."""
        return (mass_channels if self.mass else flow_channels)(list(self.others))

    @property
    def noise(self) -> float:
        """The level of the background in a linear signal."""
        return _MASS_NOISE if self.mass else _FLOW_NOISE * self.top

    @cached_property
    def pulse(self) -> tuple[Floats, Floats] | None:
        """The height and the width of a flow cytometer's scatter pulses."""
        area, height, width = (self[c] for c in (self.roles.area, self.roles.height, self.roles.width))
        with np.errstate(divide="ignore", invalid="ignore"):
            if area is not None and height is not None:
                return height, area / height
            if area is not None and width is not None:
                return area / width, width
        return None if height is None or width is None else (height, width)

    @cached_property
    def viability(self) -> Floats | None:
        """The viability dye, compensated. None if there is none, or if it cannot be compensated."""
        if self.roles.viability not in self.spilled:
            return self[self.roles.viability]
        if self.spillover is None or not self.linear:
            return None
        column = np.linalg.inv(self.spillover)[:, self.spilled.index(self.roles.viability)]
        weights = dict(zip(self.spilled, column.astype(np.float32), strict=True))
        of_markers = self.signals @ np.array([weights.get(c, 0) for c in self.markers], np.float32)
        return sum((self.others[c] * weights[c] for c in self.others if c in weights), of_markers)

    def untouched_by(self, channel: Channel) -> Mask:
        """Tell which other markers see none of this channel's dye."""
        touched = {channel}
        if channel in self.spilled:
            row = (
                np.ones(len(self.spilled))
                if self.spillover is None
                else self.spillover[self.spilled.index(channel)]
            )
            touched |= {other for other, share in zip(self.spilled, row, strict=True) if share > _NO_SPILL}
        return np.array([marker not in touched for marker in self.markers], bool)
