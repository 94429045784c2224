"""The ordering, alone and after training a flow, beside scanpy's neighbors + diffmap + dpt."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from anndata import AnnData
from everything_inputs import Inputs, Shape
from tasks import ordering_tasks, timed

import timeflow as tf

NEW_PROCESS = """
import resource, time, timeflow as tf
adata = tf.datasets.simulated_marrow({n_cells})
start = time.perf_counter()
tf.tl.pseudotime(adata, adata.uns["root"])
print(f"{{time.perf_counter() - start:.1f}} s in the call,", end=" ")
print(f"peak memory {{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.024e-6:.2f}} GB", end="")
"""


def with_a_flow(adata, root):
    tf.tl.density(adata)
    tf.tl.pseudotime(adata, root)


def beside_dpt(name, adata, repeats):
    import peers

    root = adata.obs_names.get_loc(adata.uns["root"])
    # Enough cells to compile the approximate searches of both.
    warm_up = tf.datasets.simulated_marrow(25_000, adata.n_vars)
    with_a_flow(warm_up, 0)
    peers.dpt(warm_up.X, 0)
    theirs = min(timed(peers.dpt, adata.X, root)[0] for _ in range(repeats))
    print(f"{name}, warm: scanpy {theirs:.3f} s")
    for label, order in (("pseudotime", tf.tl.pseudotime), ("density and pseudotime", with_a_flow)):
        ours = min(timed(order, adata.copy(), root)[0] for _ in range(repeats))
        print(f"  {label}: {ours:.3f} s, {theirs / ours:.1f} times as fast")


def in_new_process(n_cells, **variables):
    program = [sys.executable, "-c", NEW_PROCESS.format(n_cells=n_cells)]
    seconds, report = timed(subprocess.check_output, program, text=True, env=os.environ | variables)
    print(f"{n_cells:,} simulated cells, new process: {seconds:.1f} s with imports and simulation, {report}")


def after_installation():
    with tempfile.TemporaryDirectory() as empty:
        print("With the kernels still to compile:", end=" ")
        in_new_process(25_000, NUMBA_CACHE_DIR=empty)


def real_cells():
    ((_, marrow),) = ordering_tasks(["marrow"])
    root = marrow.obs_names.get_loc(marrow.uns["root"])
    others = np.random.default_rng(0).permutation(np.delete(np.arange(marrow.n_obs), root))
    for n_cells in (500, 3_000, 10_000, 20_000, 100_000):
        cells = marrow[np.r_[root, others[: n_cells - 1]]]
        adata = AnnData(cells.X.copy(), cells.obs[[]], cells.var[[]], uns={"root": marrow.uns["root"]})
        beside_dpt(f"{n_cells:,} cells of marrow", adata, repeats=3)


def command():
    with tempfile.TemporaryDirectory() as folder:
        files, out = Inputs(Shape(1_000_000), Path(folder))["fcs"], Path(folder, "out")
        run = [sys.executable, "-m", "timeflow", "run", files, "--root", "CD34 high, CD38 low", "--out", out]
        seconds = timed(subprocess.check_call, [*run, "--quiet"])[0]
        read, written = (sum(path.stat().st_size for path in own.rglob("*")) / 1e6 for own in (files, out))
    print(f"timeflow run, 1,000,000 events: {seconds:.1f} s, {read:.0f} MB read and {written:.0f} MB written")


CASES = {
    "first": after_installation,
    "small": lambda: in_new_process(5_000),
    "memory": lambda: in_new_process(1_000_000),
    "ten-million": lambda: in_new_process(10_000_000),
    "real": real_cells,
    "million": lambda: beside_dpt("1M × 20 simulated", tf.datasets.simulated_marrow(1_000_000), repeats=1),
    "command": command,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}; by default, all but ten-million")
    for case in parser.parse_args().cases or [case for case in CASES if case != "ten-million"]:
        CASES[case]()
