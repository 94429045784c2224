"""Progress bars and log lines.

All bars share one line, which the innermost has once it has run for two seconds. A notebook cannot show more.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("timeflow")

_DELAY, _TICK = 2.0, 0.5  # In seconds.
_due: list[tqdm] = []  # The open bars that are past their delay, in any thread.


class _Bar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None and not any(bar is self for bar in _due):
            _due.append(self)
        innermost = max(list(_due), key=lambda bar: bar.start_t, default=self)
        return (msg is not None or innermost is self) and super().display(msg, pos)

    def close(self) -> None:
        _due[:] = [bar for bar in _due if bar is not self]
        super().close()


@contextmanager
def progress_bar(description: str, total: int | None = None) -> Iterator[tqdm]:
    """Show a bar in a terminal or a notebook, and leave no line behind. Without a `total` it is a clock."""
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    layout = {"bar_format": "{desc}: {elapsed}"} if total is None else {"total": total}
    settings = {"delay": _DELAY, "miniters": 0, "position": 0, "leave": False, "disable": not watched}
    with _Bar(desc=description, **layout, **settings) as bar:
        done = Event()

        def tick() -> None:
            while not done.wait(_TICK):
                bar.update(0)

        clock = Thread(target=tick, daemon=True)
        if watched:
            clock.start()
        try:
            yield bar
        finally:
            done.set()
            if watched:
                clock.join()


@contextmanager
def logged(tool: str) -> Iterator[list[str]]:
    """Show a clock while a tool runs. Then log its time, and any remarks that it adds to the yielded list."""
    remarks: list[str] = []
    start = time.perf_counter()
    with progress_bar(f"Running {tool}"):
        yield remarks
    logger.info("%s took %.1f s. %s", tool, time.perf_counter() - start, ", ".join(remarks))


def clear_line(_: object = None) -> bool:
    """Wipe the bar, so that a message starts a line. As a filter of the log, it passes all records."""
    for bar in list(_due):
        bar.clear()
    return True


logger.addFilter(clear_line)
