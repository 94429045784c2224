"""Empirical Bayes for the noise, the length scale and the captures' times, and the evidence of a fit."""

from dataclasses import replace

import numpy as np
import torch
from scipy import linalg
from scipy.spatial.distance import cdist
from torch import Tensor

from timeflow.course.model import Model, NodeSums, Regression, State
from timeflow.course.moments import CaptureMoments
from timeflow.course.placement import DEGREES_OF_FREEDOM, robust_precision
from timeflow.course.priors import Priors, centres
from timeflow.course.registration import STEPS_PER_ROUND, Unknowns, register
from timeflow.course.variational import anneal, improve, places
from timeflow.numerics.arrays import EPSILON, TINY, Floats, Ints
from timeflow.numerics.groups import group_means
from timeflow.trajectory.topology import Topology

# Later on, the profiles would begin to follow noise that is not normal, and leave time to the noise.
_NOISE_ROUNDS = 3
_ROUNDS = 5
_MOST_DISPERSION = 1.3
_STRONG, _BY_CELL = 3.0, 0.1


def decisive(n_cells: float) -> float:
    """Give the log Bayes factor that rules a rival out.

    Three nats are strong evidence (Kass and Raftery 1995). Real cells follow no model, and so each favours
    one wrong model over another by a little.
    """
    return _STRONG + _BY_CELL * n_cells


def first_precision(features: Floats, groups: Ints) -> Floats:
    """Weigh down the cells that are far from every capture, before the profiles can bend to reach them."""
    squares, n_features = cdist(features, group_means(features, groups), "sqeuclidean"), features.shape[1]
    nearest = squares.min(axis=1)
    usual = np.median(np.sum(features**2, axis=1)) + TINY
    return robust_precision(n_features * np.maximum(nearest / usual, 1), n_features)


def plain_start(model: Model, start: Floats, is_chosen: bool) -> Floats | None:
    """Give the likeliest times under independent normal noise, if that `is_chosen` or the cells fit it.

    Only then can the likelihood be trusted over the graph, which errs where a course passes near its past.
    """
    starts = zip(model.fit_at(start[None], np.ones((len(start), 1))), anneal(model), strict=True)
    fits, bounds = improve(model, State(*map(torch.cat, starts)))
    best = fits.take([int(bounds[-1].argmax())])
    misfits = model.cells.misfits(best)
    # The variance of χ² is twice its mean.
    if is_chosen or misfits.var() < _MOST_DISPERSION * 2 * misfits.mean():
        return places(model.cells, best).summary[:, 0]
    return None


class Estimate:
    """A fit from the times in `start`, taken far enough for its `evidence` to be compared with another's.

    The features are turned by a `rotation` that makes the noise independent.
    """

    model: Model
    state: State
    evidence: float
    errors: Floats  # of the axis, as in Registration, at the model's edges

    def __init__(
        self, design: Tensor, groups: Ints, priors: Priors, unknowns: Unknowns, start: Floats, fates: Floats
    ) -> None:
        self.fates = fates
        self._design, self._groups, self._unknowns = design.clone(), groups, unknowns
        self._priors = replace(
            priors, times=priors.times.starting_at(start, groups, unknowns.strays), shares=fates.mean(axis=0)
        )
        self._node_sums = NodeSums.of_cells(design, start[None], fates)
        self._edges: Floats | None = None
        values = design[:, :-1].double().cpu().numpy()
        self.rotation, moments = np.eye(values.shape[1]), CaptureMoments.of(values, groups)
        # At first no noise is shared, so that the profiles get the first pick of what varies within captures.
        scatters = values.T @ values, self.rotation * (moments.sizes @ moments.variances).mean()
        for _ in range(_NOISE_ROUNDS):
            if unknowns.noise:
                self._decorrelate(*scatters, priors.rounding * np.ones(values.shape[1]))
            self._fit(None)
            self._register(is_early=True)
            scatters = _scatters(self._design, self._node_sums, self.state)
        self._fit(self.state.log_variances)
        self.evidence = self._evidence()
        # Later fits start with the strays where this one has found them.
        times, prior = places(self.model.cells, self.state).summary[:, 0], self._priors.times
        self.start = np.where((times < prior.lower[groups]) | (times > prior.upper[groups]), times, start)

    @property
    def tree(self) -> Topology:
        """The lineages, and when they part."""
        return self._priors.kernel.tree

    def finish(self) -> None:
        """Fit to the end, with the noise's axes fixed."""
        for round_ in range(_ROUNDS):
            if self._unknowns.length_scale:
                self._try_length_scale(2 ** ((-1) ** round_ / 2))
            self.state, _ = improve(self.model, self.state, STEPS_PER_ROUND)
            before = self.model.edges + self._register(is_early=False)
            self._fit(self.state.log_variances)
        self.errors = np.column_stack([np.interp(self.model.edges, before, own) for own in self.errors.T])
        # Each branch could be warped by itself, and is tied to the clock by its own cells alone.
        forks = np.sort([segment.start for segment in self.tree if segment.parent >= 0])
        n_branches = (
            1 + np.searchsorted(forks, self.model.edges) - np.searchsorted(np.unique(forks), self.model.edges)
        )
        self.errors *= np.sqrt(n_branches)[:, None]
        if (prior := self._priors.times).is_loose:
            # A capture's time may then be that of its leading cells as well as of its middle.
            self.errors = np.column_stack(
                [self.errors, np.interp(self.model.edges, prior.centres, prior.sigma)]
            )

    def _fit(self, start: Tensor | None) -> None:
        self.model = Model.of(self._design, self._groups, self._priors, self._edges)
        self.state, self._log_posterior = self.model.regress(self._node_sums, start)

    def _try_length_scale(self, factor: float) -> None:
        """Go on with a longer or a shorter one if it has more evidence. It is never under the mean gap."""
        before, priors = (self._priors, self.model, self.state, self._log_posterior), self._priors
        scale = max(factor * priors.kernel.length_scale, self._unknowns.gaps.mean())
        if scale != priors.kernel.length_scale:
            self._priors = replace(priors, kernel=replace(priors.kernel, length_scale=scale))
            self._fit(self.state.log_variances)
            if self._log_posterior < before[-1]:
                self._priors, self.model, self.state, self._log_posterior = before

    def _register(self, is_early: bool) -> Floats:
        """Place the cells, and update all priors. Give the shifts of the model's edges."""
        model, state = self.model, self.state
        if self._unknowns.noise:
            model.cells.reweigh(state)
        times, totals = model.node_sums(state)
        prior, shifts, self.errors = register(model, state, self._unknowns, totals if is_early else None)
        self._node_sums = NodeSums(times + times.new_tensor(centres(shifts)), totals)
        kernel = model.priors.kernel
        tree = kernel.tree.retimed(lambda time: time + np.interp(time, model.edges, shifts))
        counts = totals[0, :, -1].view(-1, tree.n_lineages).sum(dim=0).cpu().numpy() + 1
        self._priors = replace(
            self._priors, times=prior, kernel=replace(kernel, tree=tree), shares=counts / counts.sum()
        )
        self._edges = model.edges_for(state, self._priors)
        return shifts

    def _decorrelate(self, signal: Floats, noise: Floats, rounding: Floats) -> None:
        """Turn to the axes along which both the profiles and the noise are independent.

        The noise is shrunk towards being equal in all of the original features, by one cell for each.
        """
        n_cells, back, priors = len(self._design), np.linalg.inv(self.rotation), self._priors
        floor = max(np.trace(back.T @ noise @ back), EPSILON * np.trace(back.T @ signal @ back)) / n_cells
        shrunk = noise + (self.rotation.T * (floor + n_cells * rounding)) @ self.rotation
        turn = linalg.eigh(signal, shrunk / n_cells)[1][:, ::-1]
        self.rotation, totals = self.rotation @ turn, self._node_sums.totals
        padded = totals.new_tensor(linalg.block_diag(turn, 1))
        self._design = self._design @ padded.float()
        self._node_sums = self._node_sums._replace(totals=totals @ padded)
        # Whitened by a covariance of p features from n cells, a new cell has the variance (1 − p/n)⁻².
        hidden = rounding @ self.rotation**2 + (1 - len(turn) / (n_cells + 1)) ** -2 - 1
        values = (self._design[:, :-1] / self._design[:, -1:]).cpu().numpy()
        self._priors = replace(priors.for_values(values, self._groups), rounding=hidden, of_components=True)

    def _evidence(self) -> float:
        """Give the bound on the log likelihood of the features before their rotation, up to a constant."""
        model, precision = self.model, self._design[:, -1].double()
        totals, divergence = model.cells.expect(self.state)
        genes = replace(model.genes, prior_precision=0 * model.genes.prior_precision)
        bound = Regression.of_nodes(genes, model.basis, totals).score(self.state.log_variances).log_posterior
        tails = (DEGREES_OF_FREEDOM + len(self.rotation)) * precision.log() - DEGREES_OF_FREEDOM * precision
        jacobian = len(precision) * np.linalg.slogdet(self.rotation)[1]
        return float(bound.sum() - divergence + tails.sum() / 2) + jacobian


def _scatters(design: Tensor, node_sums: NodeSums, state: State) -> tuple[Floats, Floats]:
    """Split the cells' weighted scatter matrix into that of the profiles and that about them."""
    values, profiles = design[:, :-1].double(), state.profiles[0]
    sums, counts = node_sums.totals[0, :, :-1], node_sums.totals[0, :, -1]
    signal, cross = profiles.T @ (counts[:, None] * profiles), sums.T @ profiles
    noise = values.T @ (values / design[:, -1:]) - cross - cross.T + signal
    return signal.cpu().numpy(), (noise + (counts @ state.uncertainty[0]).diag()).cpu().numpy()
