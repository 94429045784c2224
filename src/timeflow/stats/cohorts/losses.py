"""Test whether cleaning took more from the samples on one side of a comparison."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

from timeflow.data.doubts import Doubt
from timeflow.numerics.arrays import Floats
from timeflow.numerics.groups import group_means
from timeflow.panel.matching import listed
from timeflow.stats.cohorts.contrasts import Contrast
from timeflow.stats.cohorts.least_squares import fit

_NOTABLE = np.log(1.1)  # the ratio of the shares that stay


def unequal_losses(contrasts: Sequence[Contrast], junk: Floats, alpha: float) -> list[Doubt]:
    """Regress the logarithm of the share that stayed on each contrast. `junk` is each sample's share."""
    unequal = []
    for contrast in contrasts:
        layout, design, own = contrast.layout, contrast.layout.design, junk[contrast.rows]
        if not (own < 1).all():
            continue
        stayed = group_means(np.log1p(-own), layout.units, layout.weights)
        line = fit(design, stayed, np.ones_like(stayed))
        if abs(line.effect) * np.ptp(design.tested) < _NOTABLE:
            continue
        # Without replicates, its size alone must tell.
        if design.freedom > 0:
            error = np.linalg.norm(line.residuals) * np.linalg.norm(line.influence) / np.sqrt(design.freedom)
            if error > 0 and 2 * stdtr(design.freedom, -abs(line.effect) / error) * len(contrasts) > alpha:
                continue
        is_case = design.tested[layout.units] > design.tested.mean()
        unequal.append(f"{contrast.name!r} ({own[is_case].mean():.0%} against {own[~is_case].mean():.0%})")
    message = (
        f"The share of the events that cleaning removed differs with the condition, in {listed(unequal)}. If "
        "some types of cell die or break more easily, that alone makes findings. See tf.get.cleaning for why."
    )
    return [Doubt("unequal loss", message)] if unequal else []
