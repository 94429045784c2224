"""The real data that benchmarks run on, and a stopwatch."""

import logging
import os
import sys
import time
from pathlib import Path

import anndata

logging.getLogger("timeflow").setLevel(logging.ERROR)

# The 17 studies, in the order of their first authors, were dealt in turn into two halves. These are the
# tasks of the half on which settings were chosen.
TUNING = {
    "marrow", "marrow_b", "marrow_mono", "jurkat_imaging", "endoderm_rna",
    "deng_rna", "embryo_blood_qpcr", "myeloid_rna", "semrau_rna", "mixture_rna",
}  # fmt: skip


def data_folder():
    if "TIMEFLOW_DATA" not in os.environ:
        print("Skipped: this needs real data. Set TIMEFLOW_DATA to its folder.")
        sys.exit()
    return Path(os.environ["TIMEFLOW_DATA"])


def ordering_tasks(names=None, folder="ordering"):
    """Yield the name and AnnData of each task with known stages."""
    for path in sorted((data_folder() / folder).glob("*.h5ad")):
        if not names or path.stem in names:
            yield path.stem, anndata.read_h5ad(path)


def timed(function, *arguments, clock=time.perf_counter, **options):
    """Call a function, and give the seconds that it took and its result."""
    start = clock()
    result = function(*arguments, **options)
    return clock() - start, result
