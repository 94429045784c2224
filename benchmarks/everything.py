"""Time every public function and command on simulated data, beside its peer if it has one.

"new" is a new process's imports and first call, and "warm" its second call, in seconds. Neither includes
loading the input. "GB" is the peak memory up to the end of the first call, input included.
"""

import argparse
import contextlib
import inspect
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from everything_cases import CASES, DOWNLOADS, PEERS
from everything_inputs import SHAPES, Inputs
from tasks import timed

MOST_CELLS_REPEATED = 1_000_000
GIGABYTE = 1e9 if sys.platform == "darwin" else 1e9 / 1024  # in the units of ru_maxrss
ROW = "{:32}{:>8}{:>8}{:>7}  {}"


def call_of(name, peer):
    return PEERS[name][1] if peer else CASES[name]


def measure(name, peer, inputs, launched):
    start_up, call = time.time() - launched, call_of(name, peer)

    def once():
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            given = {"out": Path(out), "shape": inputs.shape}
            return timed(call, *(given.get(n) or inputs[n] for n in inspect.signature(call).parameters))[0]

    new = start_up + once()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GIGABYTE
    return new, once() if inputs.shape.n_cells <= MOST_CELLS_REPEATED else float("nan"), peak


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *arguments).result()


def figures(name, peer, inputs):
    for needed in inspect.signature(call_of(name, peer)).parameters:
        if needed not in ("out", "shape") and not inputs.find(needed):
            in_new_process(inputs.make, needed)
    return in_new_process(measure, name, peer, inputs, time.time())


def row(name, inputs, with_peer):
    if name in DOWNLOADS and "TIMEFLOW_CACHE" not in os.environ:
        return ROW.format(name, "", "", "", "skipped: set TIMEFLOW_CACHE to a folder for public data")
    new, warm, peak = figures(name, False, inputs)
    beside = ""
    if with_peer and name in PEERS and inputs.shape.n_cells <= PEERS[name][2]:
        peer_new, peer_warm, peer_peak = figures(name, True, inputs)
        beside = (
            f"{PEERS[name][0]}: {peer_new / new:.1f} new, {peer_warm / warm:.1f} warm, {peer_peak:.2f} GB"
        )
    return ROW.format(name, f"{new:.2f}", f"{warm:.3f}", f"{peak:.2f}", beside)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[s for s in SHAPES if s != "huge"])
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN", help="such as 'pl.*'")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs here, for the next run")
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.cases)]
    if not names:
        parser.error(f"no case matches. The cases are: {'; '.join(CASES)}")
    os.environ["MPLBACKEND"] = "agg"
    n_failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for label in options.shapes:
            shape = SHAPES[label]
            inputs = Inputs(shape, Path(options.keep or scratch, label))
            print(f"\n{label}: {shape.n_cells:,} cells × {shape.n_features}")
            print(ROW.format("", "new", "warm", "GB", "the peer's time over ours"), flush=True)
            for name in names:
                try:
                    print(row(name, inputs, not options.no_peers), flush=True)
                except Exception as error:
                    n_failed += 1
                    print(ROW.format(name, "", "", "", f"failed: {error!r}"), flush=True)
    return bool(n_failed)


if __name__ == "__main__":
    sys.exit(main())
