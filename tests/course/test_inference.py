from dataclasses import replace

import dense_gp
import numpy as np
import pytest
from scipy import sparse, stats

import timeflow as tf
from timeflow.course import variational
from timeflow.course.axis import Kernel
from timeflow.course.conditions import interval_and_p, pace
from timeflow.course.directions import either_way
from timeflow.course.learning import plain_start
from timeflow.course.model import Model, NodeSums, design_of
from timeflow.course.moments import CaptureMoments, GroupedGenes
from timeflow.course.placement import Course
from timeflow.course.priors import Priors, VariancePrior
from timeflow.course.times import TimePrior, lattice
from timeflow.trajectory.topology import Segment, Topology

FORK = Topology((Segment((0, 1), 0, 20), Segment((0,), 20, 48, parent=0), Segment((1,), 20, 48, parent=0)))


def model_of(course, tree=None, sigma=6.0, strays=False):
    captures, codes = np.unique(course.obs["hour"], return_inverse=True)
    kernel, prior = (
        Kernel(12.0, tree=tree or Topology()),
        TimePrior(captures, np.full(len(captures), sigma), 3),
    )
    values = course.X - course.X.mean(axis=0)
    shares = np.array([0.3, 0.7] if tree == FORK else [1.0])
    if strays:
        prior = replace(prior, lattice=lattice(captures))
        prior = prior.starting_at(course.obs["true_time"].to_numpy()[::-1], codes, captures > 12)
    variances = VariancePrior.of(CaptureMoments.of(values, codes), captures, kernel)
    return Model.of(design_of(values, "cpu"), codes, Priors(kernel, prior, variances, shares=shares))


def test_the_posterior_matches_an_independent_sampler_of_the_dense_model():
    course = tf.datasets.simulated_time_course(6, 3, hours=[0, 1, 2], length_scale=1.5, noise=0.3, rng=1)
    tf.tl.delorean(course, "hour", sigma_tau=0.5, length_scale=1.5, n_chains=32, n_sweeps=2_000)
    fit = course.uns["delorean"]
    priors = fit["params"]["log_psi_prior"], fit["params"]["log_omega_prior"]
    values, captures = course.X - course.X.mean(axis=0), course.obs["hour"].to_numpy()
    dense = dense_gp.metropolis(values, captures, 0.5, 1.5, *priors, 100, 1_500, np.random.default_rng(0))
    tau, logs = dense[:, :6], dense[:, 6:]
    assert np.abs(tau.mean(axis=0) - captures).max() > 0.15, "the data should move the posterior"

    ours = course.obs[[f"delorean_pseudotime{part}" for part in ("", "_sd", "_lower", "_upper")]].to_numpy().T
    np.testing.assert_allclose(ours[:2], [tau.mean(axis=0), tau.std(axis=0)], atol=0.03)
    np.testing.assert_allclose(ours[2:], np.quantile(tau, [0.05, 0.95], axis=0), atol=0.06)
    np.testing.assert_allclose(np.corrcoef(course.obsm["delorean_draws"]), np.corrcoef(tau.T), atol=0.12)
    our_logs = np.log([fit["chains"]["psi"], fit["chains"]["omega"]]).reshape(6, -1)
    np.testing.assert_allclose(our_logs.mean(axis=1), logs.mean(axis=0), atol=0.1)


@pytest.mark.parametrize("tree", [Topology(), FORK], ids=["line", "fork"])
def test_the_solver_places_cells_as_the_trajectory_does(tree):
    cells = tf.datasets.simulated_time_course(200, 5)
    cells = cells[np.argsort(cells.obs["hour"].to_numpy(), kind="stable")]
    model = model_of(cells, tree, strays=True)
    state, prior = variational.anneal(model).take([0, 0]), model.priors.times
    state.profiles[1] *= 0.8  # a rival fit
    fitted = {name: part.float().numpy() for name, part in state._asdict().items()}
    fitted["uncertainty"] = state.penalty.float().numpy()
    none, shares = np.zeros(0), model.priors.shares
    axis = {"edges": model.edges, "axis_sd": 0 * model.edges}
    course = Course(none, none, **vars(prior), **axis, shares=shares, **fitted, usual_misfit=1)
    summary, fates, novelty = course.place(cells.X - cells.X.mean(axis=0), cells.obs["hour"].to_numpy(), tree)

    np.testing.assert_allclose(novelty**2, model.cells.reweigh(state), rtol=0.01)
    solved = variational.places(model.cells, state)
    np.testing.assert_allclose(summary, solved.summary, atol=0.01 * prior.sigma[0])
    np.testing.assert_allclose(fates, solved.fates, atol=0.005)


@pytest.mark.parametrize("tree", [Topology(), FORK], ids=["line", "fork"])
def test_expected_counts_match_a_table_of_normal_densities(tree):
    model = model_of(tf.datasets.simulated_time_course(200, 5), tree)
    state = variational.anneal(model)
    state = state._replace(uncertainty=0 * state.uncertainty)
    design, profiles = model.cells.design.numpy(), state.profiles[0].numpy()
    table = stats.norm.pdf(design[:, None, :-1], profiles, state.log_variances[0, 1].exp().sqrt()).prod(
        axis=2
    )
    prior = np.kron(model.priors.times.masses(model.edges), model.priors.shares)[model.cells.groups]
    posterior = table * prior / (table * prior).sum(axis=1, keepdims=True)
    for blocks in (model.cells.blocks(1), model.cells.blocks(10_000)):
        totals, divergence = model.cells.expect(state, blocks)
        np.testing.assert_allclose(totals[0], posterior.T @ design, atol=1e-3)
        assert float(divergence) == pytest.approx(stats.entropy(posterior, prior, axis=1).sum(), abs=0.01)
    placed, by_node = variational.places(model.cells, state), posterior.reshape(200, -1, tree.n_lineages)
    np.testing.assert_allclose(placed.summary[:, 0], by_node.sum(axis=2) @ model.times, atol=1e-3)
    np.testing.assert_allclose(placed.fates, by_node.sum(axis=1), atol=1e-4)

    squares = (((design[:, None, :-1] - profiles) ** 2) / state.log_variances[0, 1].exp().numpy()).sum(axis=2)
    np.testing.assert_allclose(model.cells.reweigh(state), (posterior * squares).sum(axis=1), rtol=1e-3)


def test_lineages_share_their_profiles_until_they_part():
    times = np.linspace(0, 48, 25)
    kernel = Kernel(12.0, tree=FORK)
    basis = kernel.basis(times, 1e-6)
    np.testing.assert_allclose(basis @ basis.T, kernel(times, times), atol=0.01)
    between = np.sum(basis[::2] * basis[1::2], axis=1)
    np.testing.assert_allclose(between[times <= 20], 1, atol=0.01)
    assert between[-1] < 0.05


def test_a_stretch_that_runs_backwards_is_turned_round():
    course = tf.datasets.simulated_time_course(150, 20, hours=[0, 12, 24], length_scale=12, noise=0.5)
    model, truth = model_of(course), course.obs["true_time"].to_numpy()
    for start in (np.where(truth > 12, 42 - truth, truth), truth):
        assert np.std(plain_start(model, start, False) - truth) < 2


def test_a_doubted_capture_runs_both_ways_unless_its_neighbours_hold_it():
    joined = tf.datasets.simulated_time_course(
        150, 20, hours=[0, 12, 24], sigma_tau=3, length_scale=12, noise=0.3
    )
    truth, middle = joined.obs["true_time"].to_numpy(), (joined.obs["hour"] == 12).to_numpy()
    island = joined.copy()
    island.X = (
        np.random.default_rng(0).normal(0, 0.3, joined.shape)
        + np.eye(20)[(joined.obs["hour"] // 12).astype(int)] * 4
    )
    island.X[middle, 10] += (truth[middle] - 12) / 2
    for course, share in ((joined, 0), (island, 0.5)):
        model = model_of(course, sigma=3.0)
        state = model.regress(NodeSums.of_cells(model.cells.design, truth[None], np.ones((150, 1))))[0]
        state, groups = variational.improve(model, state)[0], model.cells.groups.numpy()
        state, doubts = either_way(model, state, groups, np.array([0, 0.5, 0]))
        _, _, lower, upper = variational.places(model.cells, state).summary[middle & (abs(truth - 12) > 3)].T
        assert doubts.tolist() == [0, share, 0]
        assert np.mean((lower < 12) & (upper > 12)) == pytest.approx(2 * share, abs=0.15)


def test_batches_are_removed_as_by_least_squares():
    rng = np.random.default_rng(0)
    values, captures, batches = (
        rng.normal(size=(200, 4)),
        rng.integers(3, size=200),
        rng.integers(4, size=200),
    )
    design = np.column_stack([np.eye(3)[captures], np.eye(4)[batches]])
    offsets = np.linalg.lstsq(design, values)[0][3:][batches]
    adjusted = values - offsets + offsets.mean(axis=0)
    genes = GroupedGenes.of(values, captures, batches)
    np.testing.assert_allclose(values - genes.offsets[batches], adjusted, atol=1e-8)
    np.testing.assert_allclose(genes.moments.variances, CaptureMoments.of(adjusted, captures).variances)


@pytest.mark.parametrize(("n_replicates", "followed"), [(1, False), (2, False), (3, True)])
def test_equal_conditions_differ_in_one_of_twenty_studies(n_replicates, followed):
    rng = np.random.default_rng(0)
    is_case, replicate, capture = np.indices((2, n_replicates, 5)).reshape(3, -1)
    line = is_case * n_replicates + replicate
    samples, p_values = line if followed else np.arange(len(line)), []
    for _ in range(600):
        stages = 12 * capture * rng.normal(1, 0.05 * followed, len(line))[line] + rng.normal(
            0, 0.5, len(line)
        )
        p_values.append(
            interval_and_p(pace(stages, 0 * stages, 12.0 * capture, samples, is_case), 0.95)[1][0]
        )
    assert 0.025 < np.mean(np.less(p_values, 0.05)) < 0.075


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_moments_match_numpy_and_rank_genes_as_anova_does(layout):
    rng = np.random.default_rng(0)
    values, codes = rng.poisson(1, (90, 12)).astype(np.float32), rng.integers(3, size=90)
    moments, groups = CaptureMoments.of(layout(values), codes), [values[codes == i] for i in range(3)]
    np.testing.assert_allclose(moments.variances, [group.var(axis=0) for group in groups], rtol=1e-5)
    np.testing.assert_allclose(moments.variance, values.var(axis=0), rtol=1e-5)
    assert set(moments.most_temporal(4)) == set(np.argsort(-stats.f_oneway(*groups).statistic)[:4])
