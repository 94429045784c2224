"""Judge from the values whether intensities are still linear or were transformed."""

from dataclasses import dataclass

import numpy as np

from timeflow.core.arrays import Floats

LINEAR = "linear"
TRANSFORMED = "transformed"
AMBIGUOUS = "ambiguous"

# No arcsinh, logicle or logarithm of a measured intensity gets further from zero than this.
LARGEST_TRANSFORMED = 40.0
# Software exports positions on a plot's axis as whole numbers up to this.
_LARGEST_CHANNEL_NUMBER = 4096


@dataclass(frozen=True)
class Verdict:
    """A scale, and the evidence for it in words."""

    scale: str
    evidence: str


def reach(sample: Floats) -> float:
    """Measure how far from zero the values go, a stray event or two aside."""
    finite = np.abs(sample[np.isfinite(sample).all(axis=1)])
    return float(np.quantile(finite, 0.999, axis=0).max()) if finite.size else 0.0


def looks_like_counts(sample: Floats) -> bool:
    """Tell counts from channel numbers, which are whole too but do not pile up at 0 and 1."""
    piled_up = np.mean(sample <= 1) > 0.3 and np.mean(sample == 1) > 0.002
    return bool(_whole(sample) and sample.max() > 1 and piled_up)


def looks_linear(sample: Floats) -> bool:
    """Tell whether many markers are bright in a few cells and squeezed against the axis in most."""
    low, middle, top = np.quantile(sample, [0.01, 0.5, 0.999], axis=0)
    return bool(np.mean((top > 200) & (middle - low < 0.05 * (top - low))) >= 0.4)


def looks_like_ion_counts(sample: Floats) -> bool:
    """Tell whether values have the many zeros, and no strongly negative values, of mass cytometry."""
    return bool(sample.size and sample.min() >= -1 and np.mean(sample <= 0) > 0.15)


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
    if top > _LARGEST_CHANNEL_NUMBER or mass_cytometry:
        return Verdict(LINEAR, f"the values reach {top:,.0f}")
    if looks_linear(sample):
        return Verdict(LINEAR, f"the values reach {top:,.0f}, and most are near zero")
    if _whole(sample):
        return Verdict(TRANSFORMED, f"the values are channel numbers, whole and spread from 0 to {top:,.0f}")
    return Verdict(AMBIGUOUS, f"the values reach {top:,.0f}, as both dim intensities and channel numbers do")


def _whole(sample: Floats) -> bool:
    return bool(sample.min() >= 0 and (sample == np.round(sample)).all())
