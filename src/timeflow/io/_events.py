"""One file's events, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from timeflow.access.files import FileRecord
from timeflow.access.markers import find_markers, matching_markers
from timeflow.cytometry import channels
from timeflow.cytometry.channels import Channel


@dataclass(frozen=True)
class Events:
    """The markers as float32, and every other column as it was stored."""

    record: FileRecord
    markers: list[Channel]
    values: np.ndarray
    others: dict[Channel, np.ndarray | pd.Categorical]
    row_names: list[str] | None = None


def with_labels(panel: list[Channel], labels: Sequence[str]) -> list[Channel]:
    """Mark the columns that the user called labels."""
    return [replace(c, kind=channels.LABEL) if c.name in labels else c for c in panel]


def choose_markers(panel: list[Channel], markers: Sequence[str] | None) -> list[int]:
    """Find the channels that go to ``X``: those asked for, by stain or detector, or else all markers."""
    if markers is None:
        chosen = [i for i, c in enumerate(panel) if c.kind == channels.MARKER]
        if not chosen:
            raise ValueError(
                f"None of its columns {[channel.name for channel in panel][:20]} looks like a marker. "
                "Name them with markers=."
            )
        return chosen
    names = [channel.name for channel in panel]
    detectors = [channel.detector for channel in panel]
    chosen = []
    for marker in markers:
        by_detector = marker in detectors and not matching_markers(marker, names)
        chosen.append(detectors.index(marker) if by_detector else int(find_markers(marker, names)[0]))
    return list(dict.fromkeys(chosen))
