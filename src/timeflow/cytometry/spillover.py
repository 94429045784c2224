"""Spillover matrices: row i holds the share of dye i's signal that each detector sees."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.channels import spelling_key
from timeflow.panel.dyes import split_measure

_WORST_CONDITION = 1e8


@dataclass(frozen=True)
class Spillover:
    """A square matrix with ones on its diagonal, and the detector of each row and column."""

    detectors: tuple[str, ...]
    matrix: Floats

    @classmethod
    def of(cls, detectors: Sequence[str], matrix: Floats) -> Self:
        """Check a matrix of fractions or percentages."""
        matrix = np.asarray(matrix, dtype=np.float64)
        if matrix.shape != (len(detectors),) * 2 or not detectors:
            raise ValueError(f"its shape is {matrix.shape}, but it names {len(detectors)} channels")
        if not np.isfinite(matrix).all():
            raise ValueError("it has missing values")
        if np.allclose(np.diag(matrix), 100):
            matrix = matrix / 100
        if not np.allclose(np.diag(matrix), 1, atol=1e-3):
            raise ValueError("its diagonal is neither all 1 nor all 100, so it may be an inverted matrix")
        if np.linalg.cond(matrix) > _WORST_CONDITION:
            raise ValueError("it cannot be inverted, as happens when two dyes have the same row")
        return cls(tuple(detectors), matrix)

    @classmethod
    def from_keyword(cls, text: str) -> Self | None:
        """Read ``$SPILLOVER``: a count, the detectors, then the rows. None if there is no spillover."""
        detectors, fields = split_keyword(text)
        size = len(detectors)
        # Some cytometers name the detectors and leave out the numbers when no matrix was set.
        if not fields:
            return None
        matrix = np.array(_numbers(fields, size), dtype=np.float64).reshape(size, size)
        spillover = cls.of(detectors, np.where(_crosses_measures(detectors), 0, matrix))
        return None if np.array_equal(spillover.matrix, np.eye(size)) else spillover

    def remove_from(self, measured: Floats) -> Floats:
        """Solve ``measured = true @ matrix`` for cells × detectors."""
        return measured @ np.linalg.inv(self.matrix)


def split_keyword(text: str) -> tuple[list[str], list[str]]:
    """Split ``$SPILLOVER`` into the detectors and the fields that follow them."""
    count, *fields = (field.strip() for field in text.strip(", ").split(","))
    if not (count or "0").isdecimal() or int(count or 0) > len(fields):
        raise ValueError("it does not begin with a count and that many channels")
    return fields[: int(count or 0)], fields[int(count or 0) :]


def as_keyword(detectors: Sequence[str], matrix: Floats) -> str:
    """Write ``$SPILLOVER``."""
    return ",".join(map(str, [len(detectors), *detectors, *matrix.ravel().tolist()]))


def same_spillover(one: str, other: str) -> bool:
    """Tell whether two texts of ``$SPILLOVER`` agree, but for the rounding and spelling of other programs."""
    try:
        first, second = map(Spillover.from_keyword, (one, other))
    except ValueError:
        return False
    if first is None or second is None:
        return first is second
    same_names = list(map(spelling_key, first.detectors)) == list(map(spelling_key, second.detectors))
    return same_names and np.allclose(first.matrix, second.matrix, atol=1e-4)


def with_detector_names(text: str, detectors: Sequence[str]) -> str:
    """Rewrite a ``$SPILLOVER`` that gives its channels by number, counting from 1, so that it names them."""
    by_number = {str(n): name for n, name in enumerate(detectors, 1) if str(n) not in detectors}
    with suppress(KeyError, ValueError):
        numbers, fields = split_keyword(text)
        if numbers:
            return ",".join([str(len(numbers)), *(by_number[number] for number in numbers), *fields])
    return text


def _numbers(fields: list[str], size: int) -> list[str]:
    """Join again what decimal commas split. No whole part has two digits, and no fraction should have one."""
    n_entries = size**2
    if len(fields) == n_entries:
        return fields
    if len(fields) < n_entries or not all(field.lstrip("-").isdecimal() for field in fields):
        raise ValueError(
            f"it has {size + len(fields)} entries, where {size} channels need {size * (size + 1)}"
        )
    if len(fields) == 2 * n_entries:
        return [f"{whole}.{fraction}" for whole, fraction in zip(fields[::2], fields[1::2], strict=True)]
    joined = re.sub(r",(\d\d+)", r".\1", ",".join(fields)).split(",")
    if len(joined) != n_entries:
        raise ValueError("its numbers have decimal commas, which cannot be told from the commas between them")
    return joined


def _crosses_measures(detectors: list[str]) -> Mask:
    """Mark spillover from a pulse's height into areas, or the reverse, where the matrix has both measures.

    The Gallios fills these in, with ones for the same detector, but each measure is compensated by itself.
    """
    pulses = [split_measure(detector)[:2] for detector in detectors]
    listed = set(pulses)
    return np.array(
        [[own != other and (base, other) in listed for _, other in pulses] for base, own in pulses]
    )
