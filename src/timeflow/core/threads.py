"""Compile kernels, and spread their work over the cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from threading import Lock
from typing import Any, TypeVar

import numba
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Result = TypeVar("Result")

_lock = Lock()
_limits: list[Any] = []  # One for each block that is running, in any thread. The first knows the usual count.


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that releases the GIL, and cache it if there is a place to write to."""
    try:
        return numba.njit(function, cache=True, nogil=True, **options)
    except RuntimeError:
        return numba.njit(function, nogil=True, **options)


inlined = partial(kernel, forceinline=True)


def in_threads(work: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Map `work`, which must release the GIL, over `jobs` on ``numba.get_num_threads()`` threads.

    Unlike numba's own thread pool, this is safe after a fork and when callers are threads themselves.
    """
    jobs, n_threads, inherit = list(jobs), numba.config.NUMBA_NUM_THREADS, None  # type: ignore[attr-defined]
    # Asking for the number would start numba's pool. If that has not started, none was set.
    with suppress(ValueError):
        numba.threading_layer()
        n_threads = numba.get_num_threads()
        inherit = partial(numba.set_num_threads, n_threads)
    if len(jobs) == 1 or n_threads == 1:
        return list(map(work, jobs))
    with ThreadPoolExecutor(n_threads, initializer=inherit) as pool:
        return list(pool.map(work, jobs))


def over_rows(work: Callable[..., None], n_rows: int, *arguments: object, chunk: int = 8_192) -> None:
    """Call ``work(start, stop, *arguments)`` for each chunk of rows."""
    in_threads(lambda start: work(start, min(start + chunk, n_rows), *arguments), range(0, n_rows, chunk))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Multiply matrices in the calling thread. On small ones, BLAS's threads only spin and take our cores."""
    with _lock:
        _limits.append(_limits[0] if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
