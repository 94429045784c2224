"""Refuse values whose distances would follow units or the staining of samples, and name odd stains."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData

from timeflow import keys
from timeflow.batches.odd_stains import find_odd_stains
from timeflow.batches.separation import SPLIT, find_parallel_copies, in_few_markers
from timeflow.batches.step import MAX_MARKERS, read_alignment, rows_of
from timeflow.data.design import read_labels
from timeflow.data.doubts import Doubt
from timeflow.data.values import Features
from timeflow.numerics.arrays import inspected_rows

_DWARFING = 10  # A marker this many times as wide as another has a hundred times its weight in distances.
_WIDEST_TRANSFORMED = 30  # No logarithm or arcsinh of a measurement has a wider range.
_UNCORRELATED = 0.2
_NAMED = 3


def require_comparable(adata: AnnData, markers: Features) -> list[Doubt]:
    """Raise if a few `markers` dwarf the others, or if staining parts the samples. Doubt a lesser shift."""
    _require_like_ranges(markers)
    aligned, groupings = read_alignment(adata), dict(_groupings(adata))
    named = set(aligned.failed if aligned else [])
    odd = list(_odd_stains(markers, groupings, named))
    shifts = [] if aligned else [_require_like_staining(markers, *pair, named) for pair in groupings.items()]
    return [*filter(None, shifts), *odd]


def _require_like_ranges(markers: Features) -> None:
    sample = markers.values[inspected_rows(len(markers.values))]
    ranges = np.ptp(np.quantile(sample, [0.01, 0.99], axis=0), axis=0)
    varying = np.flatnonzero(ranges > 0)
    order = varying[np.argsort(-ranges[varying])]
    widest = ranges[order]
    dwarfing = (widest[:-1] > _DWARFING * widest[1:]) & (widest[:-1] > _WIDEST_TRANSFORMED)
    # Where most markers are wide, the narrow ones are merely dim, and the order does not hang on a few.
    gaps = np.flatnonzero(dwarfing[: len(order) // 2])
    if len(gaps) and not _are_components(sample[:, varying]):
        n_wide = gaps[-1] + 1
        raise ValueError(
            f"The values of {_listed([markers.names[i] for i in order[:n_wide]])} span {widest[0]:,.0f}, and "
            f"those of the other markers at most {widest[n_wide]:.3g}, so the others would not count in the "
            "order. Run tf.pp.scale first, or choose markers with markers=."
        )


def _are_components(values: np.ndarray) -> bool:
    """Tell principal components, whose unequal ranges are meant: they are centred and uncorrelated."""
    centred = np.abs(values.mean(axis=0)) < _UNCORRELATED * values.std(axis=0)
    return bool(centred.all() and np.abs(np.triu(np.corrcoef(values.T), 1)).max() < _UNCORRELATED)


def _groupings(adata: AnnData) -> Iterator[tuple[str, pd.Categorical]]:
    """Yield the columns that say what was stained together, each way of grouping the cells once."""
    seen: list[np.ndarray] = []
    for key in (keys.BATCH, keys.SAMPLE, keys.FILE):
        if key in adata.obs:
            codes = pd.factorize(adata.obs[key])[0]
            if codes.max() > 0 and not any(np.array_equal(codes, other) for other in seen):
                seen.append(codes)
                yield key, read_labels(adata, key)


def _require_like_staining(
    markers: Features, key: str, samples: pd.Categorical, odd: set[str]
) -> Doubt | None:
    copies = find_parallel_copies(markers.values, rows_of(samples))
    if copies is None:
        return None
    first, second = (_listed(list(samples.categories[group])) for group in (copies.first, copies.second))
    shifted = [markers.names[i] for i in np.argsort(-np.abs(copies.shift))[:_NAMED]]
    finding = (
        f"In obs[{key!r}], the cells of {second} are like those of {first}, but shifted, most of all in "
        f"{_listed(shifted)}, as if they were stained differently."
    )
    cure = (
        f"tf.pp.align(adata, batch_key={key!r}) removes such a shift (--batch-key on the command line). "
        "Name the column of batches if there is one, and the conditions to keep in protect=."
    )
    # A stimulus changes a few markers in all cells too.
    if copies.mixing >= SPLIT or (key != keys.BATCH and in_few_markers(copies.shift)):
        is_named = in_few_markers(copies.shift) and shifted[0] in odd
        return None if is_named else Doubt("staining", f"{finding} {cure}")
    raise ValueError(
        f"{finding} The two would become separate lineages, and one could run backwards. {cure} "
        "If the shift is biology, order the samples one by one, or pass check_input=False."
    )


def _odd_stains(markers: Features, groupings: dict[str, pd.Categorical], named: set[str]) -> Iterator[Doubt]:
    """Name the batches, or else the samples, in which a marker is odd, and add it to those `named`."""
    if (
        not groupings
        or len(markers.names) > MAX_MARKERS
        or _are_components(markers.values[inspected_rows(len(markers.values))])
    ):
        return
    for key, samples in groupings.items():
        odd, findings = find_odd_stains(markers.values, rows_of(samples)), []
        ways = {"has lost its signal": odd.failed, "is brighter": odd.shift > 0, "is dimmer": odd.shift < 0}
        for way, flags in ways.items():
            for marker, own in zip(markers.names, flags.T, strict=True):
                if own.any() and marker not in named:
                    findings.append((marker, f"{marker!r} {way} in {_listed(list(samples.categories[own]))}"))
        if findings:
            named |= {marker for marker, _ in findings}
            yield Doubt(
                "odd stain",
                f"Beside like cells of the rest of obs[{key!r}], {'; '.join(text for _, text in findings)}. "
                "Unless a treatment explains that, check the staining, and drop the sample or the marker.",
            )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return ", ".join(map(repr, names[:_NAMED])) + more
