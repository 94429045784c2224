"""Run small tensors on one thread.

torch's threads gain nothing on them, and spin as they wait for each other. On a busy machine that
makes a loop of small steps twenty times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch

_lock = Lock()
_usual_counts: list[int] = []  # One for each block that is running, in any thread.


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch's work in the calling thread, and then put its number of threads back."""
    with _lock:
        _usual_counts.append(_usual_counts[0] if _usual_counts else torch.get_num_threads())
        before = torch.get_num_threads()
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            usual = _usual_counts.pop()
            torch.set_num_threads(before if _usual_counts else usual)
