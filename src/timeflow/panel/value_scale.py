"""Judge from the values whether intensities are still linear or were transformed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from timeflow.numerics.arrays import Floats, Mask
from timeflow.panel.channels import MARKER, SIGNALS, Channel

LINEAR = "linear"
TRANSFORMED = "transformed"
AMBIGUOUS = "ambiguous"
MIXED = "mixed"  # of a file whose channels differ

# No arcsinh, logicle or logarithm of a measured intensity gets further from zero than this.
LARGEST_TRANSFORMED = 40.0
# Software exports positions on a plot's axis as whole numbers up to this.
LARGEST_CHANNEL_NUMBER = 4096
# A file that is partly transformed has a gap between these: the arcsinh of the brightest signals, and the
# least that a raw channel reaches beside them. Raw channels that are dim fill the gap.
LARGEST_ARCSINH = 12.0
_GAP = (LARGEST_ARCSINH, 100.0)
_FEW_IONS = 5
_FEWEST_EVENTS = 100  # Fewer may all lack a marker by chance.


@dataclass(frozen=True)
class Verdict:
    """A scale, and the evidence for it in words."""

    scale: str
    evidence: str


def reach(sample: Floats) -> float:
    """Measure how far from zero the values go, a stray event or two aside."""
    finite = np.abs(sample[np.isfinite(sample).all(axis=1)].T, order="C")
    finite.sort()  # Several times faster than np.quantile, with NumPy's vectorised sort.
    return float(finite[:, -1 - finite.shape[1] // 1000].max()) if finite.size else 0.0


def looks_like_counts(sample: Floats) -> bool:
    """Tell counts from channel numbers, which are whole too, but neither pile up at 0 and 1 nor trail off."""
    if not _whole(sample) or sample.max() <= 1 or np.mean(sample == 1) <= 0.002:
        return False
    return bool(np.mean(sample <= 1) > 0.3 or sample.max() > 10 * np.quantile(sample, 0.75))


def looks_linear(sample: Floats) -> bool:
    """Tell whether many markers are bright in a few cells and squeezed against the axis in most."""
    low, middle, top = np.quantile(sample, [0.01, 0.5, 0.999], axis=0)
    return bool(np.mean((top > 200) & (middle - low < 0.05 * (top - low))) >= 0.4)


def looks_like_ion_counts(sample: Floats) -> bool:
    """Tell whether the values rest on a floor at zero, as in mass cytometry, and have no noise far below it.

    Many zeros say so. Where the panel is bright and they are fewer, raw values still crowd the first few
    counts, which the noise of a flow cytometer spreads over dozens. Software may add some jitter.
    """
    if not sample.size:
        return False
    zeros, least = np.mean(sample <= 0), sample.min()
    crowded = zeros > 0.01 and np.mean((sample > 0) & (sample <= _FEW_IONS)) > 0.05
    is_raw = least >= -_FEW_IONS and crowded and reach(sample) > LARGEST_TRANSFORMED
    return bool(is_raw or (least >= -1 and zeros > 0.15))


def has_noise_below_zero(sample: Floats) -> bool:
    """Tell dim intensities from positions on a plot's axis, which are as large but never negative."""
    return bool(
        sample.size and reach(sample) > LARGEST_TRANSFORMED and (np.mean(sample < -1, axis=0) > 0.01).any()
    )


def judge_scale(sample: Floats, mass_cytometry: bool) -> Verdict:
    """Judge the markers of some cells."""
    sample = sample[np.isfinite(sample).all(axis=1)]
    if sample.size == 0:
        return Verdict(AMBIGUOUS, "there are no values")
    top = reach(sample)
    if looks_like_counts(sample):
        return Verdict(LINEAR, "the values are counts")
    if top <= LARGEST_TRANSFORMED:
        return Verdict(TRANSFORMED, f"the values reach only {top:.3g}")
    if top > LARGEST_CHANNEL_NUMBER or mass_cytometry:
        if (done := _transformed_among_linear(sample, mass_cytometry)).any():
            return Verdict(MIXED, f"{done.sum()} markers stay below {_GAP[0]:g}, and others reach {top:,.0f}")
        return Verdict(LINEAR, f"the values reach {top:,.0f}")
    if looks_linear(sample):
        return Verdict(LINEAR, f"the values reach {top:,.0f}, and most are near zero")
    if _whole(sample):
        return Verdict(TRANSFORMED, f"the values are channel numbers, whole and spread from 0 to {top:,.0f}")
    return Verdict(AMBIGUOUS, f"the values reach {top:,.0f}, as both dim intensities and channel numbers do")


def with_scales(panel: Sequence[Channel], sample: Floats, scale: str) -> list[Channel]:
    """Give each signal its scale, in a file of this `scale` whose channels are not all alike."""
    signals = [i for i, channel in enumerate(panel) if channel.kind in SIGNALS]
    if scale not in (MIXED, TRANSFORMED):
        return list(panel)
    reaches = {i: reach(sample[:, [i]]) for i in signals}
    if scale == MIXED:
        scales = {i: TRANSFORMED if top <= _GAP[0] else LINEAR for i, top in reaches.items()}
    else:
        # Those who transform the markers often leave the other channels as they were.
        brightest = max((top for i, top in reaches.items() if panel[i].kind == MARKER), default=np.inf)
        scales = {i: LINEAR for i, top in reaches.items() if brightest <= LARGEST_TRANSFORMED < top}
    return [replace(channel, scale=scales.get(i, "")) for i, channel in enumerate(panel)]


def _transformed_among_linear(sample: Floats, mass_cytometry: bool) -> Mask:
    """Find the markers that were transformed in a file whose others are raw."""
    if not (np.mean(np.abs(sample) > _GAP[0], axis=0) <= 0.001).any():
        return np.zeros(sample.shape[1], bool)
    upper, top = np.quantile(np.abs(sample), [0.9, 0.999], axis=0)
    small = (top <= _GAP[0]) & ~(sample == np.round(sample)).all(axis=0)
    plausible = (
        len(sample) >= _FEWEST_EVENTS and small.any() and not ((top > _GAP[0]) & (top < _GAP[1])).any()
    )
    if plausible and (mass_cytometry or looks_like_ion_counts(sample)):
        # A mass cytometer has no noise floor, so an absent marker is as small. Only its tail is longer.
        plausible = 2 * small.sum() > len(small) and np.mean(2 * upper[small] > top[small]) >= 0.5
    return small & plausible


def _whole(sample: Floats) -> bool:
    return bool(sample.min() >= 0 and (sample == np.round(sample)).all())
