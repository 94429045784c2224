"""DeLorean's time and memory on simulated cells: ``python benchmarks/delorean_speed.py [CELLSxGENES ...]``.

Each size runs in a new process. The first call includes importing torch.
"""

import resource
import subprocess
import sys
import time

import timeflow as tf

SIZES = ["300x40", "100000x25", "100000x100", "400000x100", "250000x20", "1000000x20"]
MOST_CELLS_REPEATED = 1_000_000
PRODUCTS = {"aten::mm", "aten::bmm", "aten::baddbmm_", "aten::addmm_", "aten::addmv_"}


def timed(course):
    start = time.perf_counter()
    tf.tl.delorean(course, "hour")
    return time.perf_counter() - start


def measure(n_cells, n_genes):
    course = tf.datasets.simulated_time_course(n_cells, n_genes)
    first = timed(course)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    line = f"{n_cells:,} × {n_genes}: first call {first:.1f} s, peak memory {peak:.2f} GB"
    if n_cells <= MOST_CELLS_REPEATED:
        warm = timed(course)
        line += f", warm {warm:.1f} s"
        if course.uns["delorean"]["params"]["inference"] == "variational":
            line += f", matrix products {product_seconds(course) / warm:.0%}"
    print(line, flush=True)


def product_seconds(course):
    from torch.profiler import profile

    with profile() as trace:
        timed(course)
    return sum(event.self_cpu_time_total for event in trace.key_averages() if event.key in PRODUCTS) / 1e6


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(*map(int, sys.argv[1].split("x")))
    else:
        for size in sys.argv[1:] or SIZES:
            subprocess.run([sys.executable, __file__, size], check=True)
