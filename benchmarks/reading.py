"""Time reading and preprocessing a large simulated FCS file, beside readfcs, FlowIO and FlowUtils.

Run ``python benchmarks/reading.py [events]``.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import flowio
import flowutils
import numpy as np
import pandas as pd
import readfcs

import timeflow as tf

N_MARKERS = 27
REPEATS = 5


def write_simulated(path, n_events):
    rng = np.random.default_rng(0)
    shape = (n_events, N_MARKERS + 3)
    values = rng.normal(0, 80, shape) + (rng.random(shape) < 0.3) * rng.lognormal(9, 0.7, shape)
    dyes = [f"B{500 + 10 * n}-A" for n in range(N_MARKERS)]
    stains = ["FSC-A", "SSC-A", "Time"] + [f"CD{n + 1}" for n in range(N_MARKERS)]
    matrix = np.eye(N_MARKERS) + 0.1 * np.eye(N_MARKERS, k=1)
    keywords = {"spillover": ",".join(map(str, [N_MARKERS, *dyes, *matrix.ravel()]))}
    with path.open("wb") as file:
        flowio.create_fcs(file, values.ravel().tolist(), stains[:3] + dyes, stains, keywords)


def fastest(work, repeats=REPEATS):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
        del result
    return min(seconds)


def in_new_process(*arguments):
    return fastest(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), 3)


def main(n_events):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "simulated.fcs")
        write_simulated(path, n_events)
        adata = tf.read(path)
        transformed = tf.pp.transform(tf.pp.compensate(adata, copy=True), cofactor=150, copy=True)
        seconds = {
            "tf.read": fastest(lambda: tf.read(path)),
            "readfcs.read": fastest(lambda: readfcs.read(path)),
            "FlowIO, to a bare array": fastest(lambda: flowio.FlowData(path).as_array()),
            "tf.read, new process": in_new_process("-c", f"import timeflow as tf; tf.read({str(path)!r})"),
            "readfcs.read, new process": in_new_process("-c", f"import readfcs; readfcs.read({str(path)!r})"),
            "tf.pp.compensate, with a copy": fastest(lambda: tf.pp.compensate(adata, copy=True), 2),
            "tf.pp.scale, with a copy": fastest(lambda: tf.pp.scale(transformed, copy=True), 2),
        }
        adata = tf.pp.compensate(adata, copy=True)
        for method in ("arcsinh", "logicle"):
            seconds[f"tf.pp.transform, {method}, with a copy"] = fastest(
                lambda method=method: tf.pp.transform(adata, method, copy=True), 1
            )
        seconds["FlowUtils' logicle"] = fastest(lambda: flowutils.transforms.logicle(adata.X, None), 1)
        seconds["timeflow --help"] = in_new_process("-m", "timeflow", "--help")
    print(f"{n_events:,} events × {N_MARKERS + 3} channels, in seconds")
    print(pd.Series(seconds).round(3).to_string())
    print(f"tf.read is {seconds['readfcs.read'] / seconds['tf.read']:.1f} times as fast as readfcs")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
