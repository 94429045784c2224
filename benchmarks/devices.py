"""Time the flows and DeLorean on the processor and on a GPU, on simulated cells."""

import time

import pandas as pd
import torch

import timeflow as tf


def density(n_cells, model, steps=None):
    adata = tf.datasets.simulated_marrow(n_cells)
    return lambda device: tf.tl.density(adata, model=model, steps=steps, device=device, copy=True).obs[
        "timeflow_log_density"
    ]


def delorean(n_cells, n_genes, inference):
    course = tf.datasets.simulated_time_course(n_cells, n_genes)
    return lambda device: tf.tl.delorean(course, "hour", inference=inference, device=device, copy=True).obs[
        "delorean_pseudotime"
    ]


def timed(run, device):
    start = time.perf_counter()
    return run(device), time.perf_counter() - start


def main():
    for warm_up in (density(1_000, "realnvp"), delorean(1_000, 20, "variational")):
        for device in ("cpu", "cuda"):
            warm_up(device)
    cases = {
        "realnvp, 100,000 cells": density(100_000, "realnvp"),
        "realnvp, 1,000,000 cells": density(1_000_000, "realnvp"),
        "maf, 100,000 cells": density(100_000, "maf"),
        "nsf, 100,000 cells": density(100_000, "nsf"),
        "paper, 300 steps, 100,000 cells": density(100_000, "paper", 300),
        "DeLorean's chains, 200 cells × 50 genes": delorean(200, 50, "mcmc"),
        "DeLorean, 100,000 cells × 100 genes": delorean(100_000, 100, "variational"),
        "DeLorean, 1,000,000 cells × 20 genes": delorean(1_000_000, 20, "variational"),
    }
    rows = {}
    for name, run in cases.items():
        (on_cpu, cpu), (on_gpu, gpu) = timed(run, "cpu"), timed(run, "cuda")
        rows[name] = {"cpu (s)": cpu, "cuda (s)": gpu, "correlation": on_cpu.corr(on_gpu)}
    print(torch.cuda.get_device_name())
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
