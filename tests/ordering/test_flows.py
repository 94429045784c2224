import numpy as np
import pytest
import torch

from timeflow.ordering.density.flows import Flow, Training

MODELS = ["realnvp", "maf", "nsf", "paper"]


def with_any_weights(model, n_features, spread):
    rng = np.random.default_rng(0)
    flow = Flow(model, n_features, rng)
    spread = spread / 10 if flow.model == "paper" else spread  # Its networks are far wider.
    flow.load({name: w if w.dtype == bool else rng.normal(w, spread) for name, w in flow.weights().items()})
    return flow


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("n_features", [1, 2])
def test_a_flow_with_any_weights_integrates_to_one(model, n_features):
    axis = np.linspace(-25, 25, 100 if model == "paper" else 300)
    grid = np.reshape(np.meshgrid(*[axis] * n_features), (n_features, -1)).T
    mass = np.exp(with_any_weights(model, n_features, 0.03).log_density(grid)).sum()
    assert mass * (axis[1] - axis[0]) ** n_features == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("model", MODELS)
def test_the_log_density_is_that_of_the_maps_jacobian(model):
    flow = with_any_weights(model, 5, 0.05)
    cell, transform = 2 * torch.linspace(-1, 1.5, 5)[None], flow.module().transform
    jacobian = torch.autograd.functional.jacobian(transform, cell).reshape(5, 5)
    expected = torch.distributions.Normal(0, 1).log_prob(transform(cell)).sum() + jacobian.slogdet()[1]
    assert flow.log_density(cell.numpy())[0] == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_the_stored_weights_are_all_that_is_learned(model):
    flow = Flow(model, 5, np.random.default_rng(0))
    assert set(map(id, flow.module.parameters())) <= set(map(id, flow.tensors().values()))


def test_weights_that_do_not_fit_are_refused():
    flow = Flow("realnvp", 4, np.random.default_rng(0))
    for weights in ({}, Flow("realnvp", 3, np.random.default_rng(0)).weights()):
        with pytest.raises(ValueError, match="damaged"):
            flow.load(weights)


def test_the_papers_flow_has_its_size_and_optimiser():
    flow = Flow("paper", 6, np.random.default_rng(0))
    shapes = [weights.shape for name, weights in flow.weights().items() if name.endswith("weight")]
    assert shapes == [(256, 3), (256, 256), (3, 256)] * 20
    training = Training.of(flow, n_cells=5_120, n_features=6, steps=10_000)
    assert isinstance(training.optimizer, torch.optim.Adamax)
    assert (training.schedule.get_last_lr(), training.batch_size, training.patience) == ([1e-3], 512, 150)
