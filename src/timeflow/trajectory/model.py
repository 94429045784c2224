"""The one model of cells on a trajectory: ``x | t, lineage ~ N(mean_lineage(t), noise)``.

Tools differ in where a cell's prior time comes from: its paths from the root, or its capture. A path's length
counts noise in any direction as time. A place on a curve counts only the part that points along it (Hastie
and Stuetzle 1989).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from timeflow.numerics.arrays import Floats, Ints, inspected_rows
from timeflow.numerics.threads import in_threads, one_blas_thread
from timeflow.trajectory.bins import ROUNDING
from timeflow.trajectory.curves import GRID_POINTS, tree_curves, without_strays
from timeflow.trajectory.splines import N_SPLINES
from timeflow.trajectory.topology import Topology

_FITTED_CELLS = 50_000
_MARGIN = 0.25  # How far the curves go on before the first cell and after the last, as a share of the span.
_BLOCK = 2_048  # cells, whose table stays in the processor's cache
_NEGLIGIBLE = -60.0  # Smaller log weights would turn into subnormal numbers, which are slow.


class Prior(NamedTuple):
    """Each cell's normal prior of its time, cut off `truncate` standard deviations away, and of its `fates`.

    An infinite `sd` leaves the time open. Fates are cells × lineages, and need not sum to 1.
    A `density`, kinds × bins, with each cell's kind, multiplies the normal.
    """

    time: Floats
    sd: Floats
    fates: Floats
    truncate: float
    density: tuple[Floats, Ints] | None = None


class Places(NamedTuple):
    """Each cell's posterior. `misfit` is its expected squared distance from the curves, in units of noise."""

    time: Floats
    sd: Floats
    fates: Floats
    misfit: Floats
    quantiles: Floats


@dataclass(frozen=True)
class Trajectory:
    """The curves' `mean` in bins of time between `edges`, and the covariance of the `noise`.

    `mean` is fits × bins × lineages × features. Several fits are rival orderings, which count alike.
    `uncertainty` is each mean's expected squared error, in units of the noise.
    """

    topology: Topology
    edges: Floats
    mean: Floats
    noise: Floats  # fits × features × features
    uncertainty: Floats  # fits × bins × lineages

    @classmethod
    def fit(cls, values: Floats, time: Floats, weights: Floats, topology: Topology) -> Self:
        """Fit the curves of ``trends`` to cells with `weights`, cells × lineages. The times must vary."""
        margin = _MARGIN * np.ptp(time)
        edges = np.linspace(time.min() - margin, time.max() + margin, GRID_POINTS + 1)
        middles = (edges[:-1] + edges[1:]) / 2
        if len(time) > _FITTED_CELLS:
            some = np.argsort(time)[:: -(-len(time) // _FITTED_CELLS)]
            values, time, weights = values[some], time[some], weights[some]
        steering, grids = without_strays(time, list(weights.T))
        wanted = {own: middles for own, grid in grids.items() if np.ptp(grid) > edges[1] - edges[0]}
        with one_blas_thread():
            curves = tree_curves(time, values, steering, np.arange(len(time)), topology, wanted)
        # With too few cells for a curve, or all in one bin, a lineage is level and leaves them to the prior.
        levels = weights.T @ values / np.maximum(weights.sum(axis=0), ROUNDING)[:, None]
        mean = np.tile(levels, (GRID_POINTS, 1, 1))
        for lineage, own in curves.items():
            mean[:, lineage] = _continued(own.mean.T)
        some = np.argsort(time)[inspected_rows(len(time))]
        noise = _noise(values[some], np.searchsorted(edges, time[some]) - 1, weights[some], mean)
        return cls(
            topology, edges, mean[None].astype(np.float32), noise[None], np.zeros((1, *mean.shape[:2]))
        )

    @classmethod
    def of_record(cls, entry: Mapping[str, Any]) -> Self:
        """Read what :meth:`record` gave."""
        return cls(
            Topology.of_record(entry), entry["edges"], entry["mean"], entry["noise"], entry["uncertainty"]
        )

    def record(self) -> dict[str, Any]:
        """Lay the model out for ``uns``."""
        arrays = {name: value for name, value in vars(self).items() if name != "topology"}
        return self.topology.record() | arrays

    def retimed(self, clock: Callable[[Floats], Floats]) -> Self:
        """Bring the times onto another scale, by a rising function."""
        return replace(self, topology=self.topology.retimed(clock), edges=clock(self.edges))

    def place(
        self, values: Floats, prior: Prior, precision: Floats | None = None, levels: Sequence[float] = ()
    ) -> Places:
        """Give each cell's posterior over the bins and lineages, with its quantiles at some `levels`.

        A cell's noise is the model's over its `precision`.
        """
        nodes = _Nodes(self)
        precision = np.ones(len(values), np.float32) if precision is None else precision
        # Cells that are alike in their priors need the same few nodes.
        alike = prior.fates.argmax(axis=1) * len(self.edges) + np.searchsorted(self.edges, prior.time)
        order = np.argsort(alike.astype(np.min_scalar_type(alike.max())), kind="stable")
        shapes = (), (), prior.fates.shape[1:], (), (len(levels),)
        places = Places(*(np.empty((len(values), *shape)) for shape in shapes))

        def place_block(rows: Ints) -> None:
            density = prior.density and (prior.density[0], prior.density[1][rows])
            own = Prior(prior.time[rows], prior.sd[rows], prior.fates.take(rows, 0), prior.truncate, density)
            found = nodes.place(values.take(rows, 0), own, precision[rows], levels)
            for table, part in zip(places, found, strict=True):
                table[rows] = part

        with one_blas_thread():
            in_threads(place_block, np.split(order, range(_BLOCK, len(order), _BLOCK)))
        return places


def _noise(values: Floats, bins: Ints, weights: Floats, mean: Floats) -> Floats:
    """Estimate the covariance of the cells about their curves.

    The times were read from these same values, so the residuals lack the noise along a curve. That is taken
    to be as great as the noise in an average direction across it.
    """
    rows, lineages = np.nonzero(weights)
    shares, steps = weights[rows, lineages] / weights.sum(), np.gradient(mean, axis=0)[bins[rows], lineages]
    residuals = values[rows] - mean[bins[rows], lineages]
    across, n_features = (residuals.T * shares) @ residuals, values.shape[1]
    usual = np.trace(across) / max(n_features - 1, 1)
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    tangents = np.divide(steps, lengths, out=np.zeros_like(steps), where=lengths > 0)
    # Each feature adds one cell's worth of a sphere, so that few cells do for many features. With less
    # noise than the step from one bin to the next, cells would gather at the bins' middles.
    sphere = max(np.trace(across) / len(values), float(np.median(lengths)) ** 2 / 2) or 1
    return across + usual * (tangents.T * shares) @ tangents + sphere * np.eye(n_features)


def _continued(curve: Floats) -> Floats:
    """Let a curve, times × features, go on straight past its ends, so that no cell is folded back."""
    known = np.flatnonzero(np.isfinite(curve[:, 0]))
    first, last, steps = known[0], known[-1], np.arange(len(curve))[:, None]
    reach = min(len(curve) // N_SPLINES, last - first)  # about the distance between two knots
    early, late = curve[first + reach] - curve[first], curve[last] - curve[last - reach]
    beyond = np.minimum(steps - first, 0) * early + np.maximum(steps - last, 0) * late
    return curve[steps[:, 0].clip(first, last)] + beyond / max(reach, 1)


class _Nodes:
    """The distinct places of a trajectory, in the order of time. Lineages that have one mean share a node."""

    def __init__(self, trajectory: Trajectory) -> None:
        mean, self.edges = trajectory.mean, trajectory.edges
        same = np.stack(
            [(mean == mean[:, :, [own]]).all(axis=(0, -1)) for own in range(mean.shape[2])], axis=1
        )
        self.bins, lineages = np.nonzero(same.argmax(axis=2) == np.arange(mean.shape[2]))
        clades, self.clade = np.unique(same[self.bins, lineages], axis=0, return_inverse=True)
        self.clades, self.widths = clades.astype(np.float32), np.diff(self.edges)[self.bins]
        self.middles, self.centre = (self.edges[:-1] + self.edges[1:]) / 2, np.median(mean, axis=(0, 1, 2))
        self.times = self.middles[self.bins]
        whitening = np.linalg.inv(np.linalg.cholesky(trajectory.noise)).swapaxes(1, 2)
        self.whitening = whitening.astype(np.float32)
        white = (mean[:, self.bins, lineages] - self.centre) @ whitening
        offsets = (white**2).sum(axis=2) + trajectory.uncertainty[:, self.bins, lineages]
        # A cell's whitened values and a 1, times these, give its log likelihood up to a constant.
        self.coefficients = np.dstack([white, -offsets / 2]).astype(np.float32)

    def place(self, values: Floats, prior: Prior, precision: Floats, levels: Sequence[float]) -> Places:
        """Place one block of cells."""
        shares, reach = prior.fates.astype(np.float32) @ self.clades.T, prior.truncate * prior.sd
        # However narrow a prior is, it allows the bin that it lies in.
        own = np.searchsorted(self.edges[1:-1], prior.time)
        low = np.minimum(np.searchsorted(self.middles, prior.time - reach), own).astype(np.int16)
        high = np.maximum(np.searchsorted(self.middles, prior.time + reach), own + 1).astype(np.int16)
        near = (self.bins >= low.min()) & (self.bins < high.max())
        nodes = np.flatnonzero(near & (shares.max(axis=0)[self.clade] > 0))
        origin, coefficients = self.times[nodes].mean(), self.coefficients[:, nodes]
        times, widths = self.times[nodes] - origin, self.widths[nodes]
        in_clade = np.eye(len(self.clades), dtype=np.float32)[self.clade[nodes]]
        # The log prior is linear in these terms too, so one product gives the log posterior.
        of_nodes = np.column_stack([times, -(times**2) / 2, np.log(widths), in_clade]).astype(np.float32)
        with np.errstate(divide="ignore"):
            terms = [(prior.time - origin) / prior.sd**2, prior.sd**-2.0, np.ones(len(values))]
            of_cells = np.vstack([*terms, np.nan_to_num(np.log(shares.T))], dtype=np.float32)
            if prior.density:
                log_density = np.log(prior.density[0].T[self.bins[nodes]], dtype=np.float32)[
                    :, prior.density[1]
                ]
        bins = self.bins[nodes, None].astype(np.int16)
        ruled_out = (bins < low) | (bins >= high)
        # Bins are uniform inside.
        powers = np.vstack([np.ones_like(times), times, times**2 + widths**2 / 12])

        moments = by_clade = misfit = weights = np.zeros(1)
        for whitening, of_fit in zip(self.whitening, coefficients, strict=True):
            white = whitening.T @ (values - self.centre).astype(np.float32, copy=False).T
            design = np.vstack([white, np.ones_like(white[0])])
            table = np.hstack([of_fit, of_nodes]) @ np.vstack(
                [design * precision, of_cells], dtype=np.float32
            )
            if prior.density:
                table += log_density
            np.copyto(table, -np.inf, where=ruled_out)
            table -= table.max(axis=0)
            np.exp(np.maximum(table, _NEGLIGIBLE, out=table), out=table)
            sums = powers @ table
            moments, by_clade = moments + sums / sums[0], by_clade + in_clade.T @ table / sums[0]
            fit = np.einsum("ij,ij->j", of_fit.T @ table, design) / sums[0]
            misfit = misfit + np.einsum("ij,ij->j", white, white) - 2 * fit
            weights = weights + table / sums[0] if levels else table

        total, first, second = moments
        # Where lineages share a node, the cell tells nothing of which it takes.
        fates = prior.fates * ((by_clade.T / np.where(shares > 0, shares, np.inf)) @ self.clades)
        return Places(
            time=origin + first / total,
            sd=np.sqrt(np.maximum(second / total - (first / total) ** 2, 0)),
            fates=(fates.T / total).T,
            misfit=np.maximum(misfit, 0) / total,
            quantiles=self._quantiles(nodes, weights, levels),
        )

    def _quantiles(self, nodes: Ints, weights: Floats, levels: Sequence[float]) -> Floats:
        if not levels:
            return np.empty((weights.shape[1], 0))
        bins, firsts = np.unique(self.bins[nodes], return_index=True)
        masses = np.add.reduceat(weights, firsts) / weights.sum(axis=0)
        below = masses.cumsum(axis=0) - masses
        found = np.array([(below < level).sum(axis=0) - 1 for level in levels])
        start, mass = (np.take_along_axis(table, found, 0) for table in (below, masses))
        share = (np.array(levels)[:, None] - start) / mass
        return (self.edges[bins[found]] + share.clip(0, 1) * np.diff(self.edges)[bins[found]]).T
