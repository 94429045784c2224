"""Held-out log likelihood and training time, beside zuko's Real NVP and the paper's configuration."""

import argparse
from unittest import mock

import numpy as np
import torch
from paper_flow import PaperFlow
from tasks import ordering_tasks, timed
from zuko.flows import RealNVP

from timeflow.ordering.density import estimate, torch_flows


def fitted(cells, model="realnvp", times_the_steps=1):
    steps = times_the_steps * estimate.default_steps(len(cells))
    return timed(estimate.fit_density, cells, model, steps, np.random.default_rng(0))


def beside_zuko(seen, unseen):
    """Put zuko's Real NVP of the same size behind the same warp, and train it in the same loop."""

    def couplings(_, n_features, seed):
        torch.manual_seed(seed)
        return RealNVP(n_features, transforms=4, hidden_features=(48, 48), activation=torch.nn.SiLU)

    def tensors(flow):
        return dict(flow.named_parameters())

    with mock.patch.multiple(torch_flows, _autoregressive=couplings, _tensors=tensors):
        fitted(seen[:100], "zuko")
        for factor in (1, 3):
            seconds, (flow, _) = fitted(seen, "zuko", factor)
            yield f"zuko's, {factor} × the steps", seconds, flow.log_density(unseen)


def beside_the_paper(seen, unseen):
    torch.manual_seed(0)
    seconds, paper = timed(PaperFlow(seen.shape[1]).fit, seen)
    yield "the paper's", seconds, paper.score_samples(unseen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["marrow_mono", "hesc_flow"])
    parser.add_argument(
        "--quick", action="store_true", help="leave out the paper's flow, which takes minutes"
    )
    options = parser.parse_args()
    for name, adata in ordering_tasks(options.tasks):
        seen, unseen = np.split(np.random.default_rng(0).permutation(adata.X), [int(0.8 * adata.n_obs)])
        fitted(seen[:100])
        ours, (flow, _) = fitted(seen)
        print(f"{name}: TimeFlow {flow.log_density(unseen).mean():.2f} in {ours:.2f} s")
        for peer in (beside_zuko, beside_the_paper)[: 1 if options.quick else 2]:
            for label, seconds, scores in peer(seen, unseen):
                print(
                    f"  {label}: {scores.mean():.2f} in {seconds:.2f} s, {seconds / ours:.1f} times as long"
                )
