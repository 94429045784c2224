"""Compile kernels, and spread their work over the cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import call
from threading import Lock
from typing import Any, TypeVar, cast

import numba
from threadpoolctl import ThreadpoolController

from timeflow.progress import progress_bar

Job = TypeVar("Job")
Result = TypeVar("Result")

_compile: Any = partial(numba.njit, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
_lock = Lock()
_limits: list[Any] = []  # One for each block that is running, in any thread. The first knows the usual count.


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that releases the GIL, and cache it if there is a place to write to."""
    try:
        return _compile(function, cache=True)
    except RuntimeError:
        return _compile(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. Python cannot call it. It makes no arrays, so counts no references."""
    return _compile(function, forceinline=True, no_cpython_wrapper=True, _nrt=False)


def in_threads(work: Callable[[Job], Result], jobs: Iterable[Job], task: str | None = None) -> list[Result]:
    """Map `work`, which must release the GIL, over `jobs` on ``numba.get_num_threads()`` threads.

    Unlike numba's own thread pool, this is safe after a fork and when callers are threads themselves.
    A `task` that takes long gets a progress bar of that name.
    """
    jobs, (n_threads, inherit) = list(jobs), _threads()
    if len(jobs) == 1 or n_threads == 1:
        return _gathered(map(work, jobs), task, len(jobs))
    with ThreadPoolExecutor(n_threads, initializer=inherit) as pool:
        return _gathered(pool.map(work, jobs), task, len(jobs))


def side_by_side(one: Callable[[], Job], other: Callable[[], Result]) -> tuple[Job, Result]:
    """Do two unlike things at once."""
    first, second = in_threads(call, (one, other))
    return cast(Job, first), cast(Result, second)


def over_rows(
    work: Callable[..., None], n_rows: int, *arguments: object, chunk: int = 8_192, task: str | None = None
) -> None:
    """Call ``work(start, stop, *arguments)`` for each chunk of rows."""
    starts = range(0, n_rows, chunk)
    in_threads(lambda start: work(start, min(start + chunk, n_rows), *arguments), starts, task)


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


def _threads() -> tuple[int, Callable[[], None] | None]:
    """Give the number of threads, and what hands it on to a new thread."""
    # Asking for the number would start numba's pool. If that has not started, none was set.
    with suppress(ValueError):
        numba.threading_layer()
        return numba.get_num_threads(), partial(numba.set_num_threads, numba.get_num_threads())
    return numba.config.NUMBA_NUM_THREADS, None  # type: ignore[attr-defined]


def _gathered(results: Iterable[Result], task: str | None, total: int) -> list[Result]:
    if task is None:
        return list(results)
    gathered = []
    with progress_bar(task, total) as bar:
        for result in results:
            gathered.append(result)
            bar.update()
    return gathered
