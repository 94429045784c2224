"""Held-out log likelihood and training time of each flow."""

import argparse

import numpy as np
from tasks import ordering_tasks, timed

from timeflow.ordering.density.estimate import fit_density

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["marrow_mono", "hesc_flow"])
    parser.add_argument(
        "--quick", action="store_true", help="leave out the paper's flow, which takes minutes"
    )
    options = parser.parse_args()
    for name, adata in ordering_tasks(options.tasks):
        seen, unseen = np.split(np.random.default_rng(0).permutation(adata.X), [int(0.8 * adata.n_obs)])
        fit_density(seen[:100])  # This imports torch.
        for model in ["realnvp", "maf", "nsf"] + ([] if options.quick else ["paper"]):
            seconds, (flow, _) = timed(fit_density, seen, model)
            print(f"{name}, {model}: {flow.log_density(unseen).mean():.2f} in {seconds:.2f} s")
