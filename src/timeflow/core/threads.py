"""Spread compiled work over the cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_threads(work: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Map `work`, which must release the GIL, over `jobs` on ``NUMBA_NUM_THREADS`` threads.

    Unlike numba's own thread pool, this is safe after a fork and when callers are threads themselves.
    """
    jobs = list(jobs)
    if len(jobs) == 1:
        return [work(jobs[0])]
    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as pool:  # type: ignore[attr-defined]
        return list(pool.map(work, jobs))


def over_rows(kernel: Callable[..., None], n_rows: int, *arguments: object, chunk: int = 8_192) -> None:
    """Call ``kernel(start, stop, *arguments)`` for each chunk of rows."""
    in_threads(lambda start: kernel(start, min(start + chunk, n_rows), *arguments), range(0, n_rows, chunk))
