"""How rough genes look along an ordering of the cells (Reid and Wernisch 2016, section 3.8)."""

import numpy as np

from timeflow.numerics.arrays import Floats


def standardised(values: Floats) -> Floats:
    """Scale cells × genes, all of which vary, to unit variance."""
    centred = values - values.mean(axis=0, dtype=np.float64)
    return (centred / centred.std(axis=0, ddof=1)).astype(np.float32)


def gene_roughness(values: Floats, time: Floats, rng: np.random.Generator) -> Floats:
    """Give the root mean square step of each :func:`standardised` gene between cells next in `time`.

    Ties are put in random order, so that row order cannot pass for an ordering. With the capture
    times as `time`, this is therefore a draw from the null distribution.
    """
    shuffle = rng.permutation(len(time))
    steps = np.diff(values[shuffle[np.argsort(time[shuffle], kind="stable")]], axis=0)
    return np.sqrt(np.einsum("cg,cg->g", steps, steps) / len(steps))


def mean_roughness(values: Floats, times: Floats, rng: np.random.Generator) -> Floats:
    """Average :func:`gene_roughness` over the genes, for each column of `times`."""
    return np.array([gene_roughness(values, time, rng).mean() for time in times.T], dtype=np.float64)
