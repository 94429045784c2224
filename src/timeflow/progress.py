"""Progress bars and log lines."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger("timeflow")


def progress_bar(description: str, total: int) -> tqdm:
    """Make a bar that appears after two seconds, in a terminal or a notebook, and leaves no line behind."""
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(desc=description, total=total, delay=2, leave=False, disable=not watched)


@contextmanager
def logged(tool: str) -> Iterator[list[str]]:
    """Log a tool's time, and any remarks that it adds to the yielded list."""
    remarks: list[str] = []
    start = time.perf_counter()
    yield remarks
    logger.info("%s took %.1f s. %s", tool, time.perf_counter() - start, ", ".join(remarks))
