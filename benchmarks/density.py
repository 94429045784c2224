"""Held-out log likelihood and training time, beside the paper's configuration."""

import sys

import numpy as np
import torch
from paper_flow import PaperFlow
from tasks import ordering_tasks, timed

from timeflow.core.density.estimate import default_steps, fit_density

if __name__ == "__main__":
    for name, adata in ordering_tasks(sys.argv[1:] or ["marrow_mono", "hesc_flow"]):
        rng = np.random.default_rng(0)
        seen, unseen = np.split(adata.X[rng.permutation(adata.n_obs)], [int(0.8 * adata.n_obs)])
        fit_density(seen, "realnvp", 10, rng)
        ours, (flow, _) = timed(fit_density, seen, "realnvp", default_steps(len(seen)), rng)
        torch.manual_seed(0)
        theirs, paper = timed(PaperFlow(adata.n_vars).fit, seen)
        print(
            f"{name}: TimeFlow {flow.log_density(unseen).mean():.2f} in {ours:.2f} s, "
            f"the paper's {paper.score_samples(unseen).mean():.2f} in {theirs:.0f} s: "
            f"1/{theirs / ours:.0f} of the time"
        )
