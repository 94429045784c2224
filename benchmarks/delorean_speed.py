"""DeLorean's processor time and memory: ``python benchmarks/delorean_speed.py [CELLSxGENES ...]``.

Each size is simulated, and runs in a new process. The first call includes importing torch.
"""

import resource
import subprocess
import sys
import time

import timeflow as tf

SIZES = ["300x40", "100000x100", "1000000x20"]
MOST_CELLS_REPEATED = 1_000_000


def timed(course):
    start = time.process_time()
    tf.tl.delorean(course, "hour")
    return time.process_time() - start


def measure(n_cells, n_genes):
    course = tf.datasets.simulated_time_course(n_cells, n_genes)
    first = timed(course)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    line = f"{n_cells:,} × {n_genes}: first call {first:.1f} s, peak memory {peak:.2f} GB"
    if n_cells <= MOST_CELLS_REPEATED:
        line += f", warm {timed(course):.1f} s"
    print(line, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(*map(int, sys.argv[1].split("x")))
    else:
        for size in sys.argv[1:] or SIZES:
            subprocess.run([sys.executable, __file__, size], check=True)
