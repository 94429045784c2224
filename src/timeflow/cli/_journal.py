"""Tell the user what is going on, remember it for the report, and stop when told to."""

import logging
import os
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import reduce
from io import StringIO
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

from timeflow.cli._wording import reworded
from timeflow.progress import clear_line, logger, progress_bar

_received: list[int] = []  # The signals.


class Journal(logging.Handler):
    """The command, the time that each step took, and the warnings."""

    def __init__(self, arguments: list[str], quiet: bool, options: Container[str] = ()) -> None:
        super().__init__(logging.WARNING)
        typed = [Path(argument.rpartition("=")[2]) for argument in arguments]
        folders = {f for path in typed if path.parent.is_dir() for f in (path.parent, path.absolute().parent)}
        # The longest first, since one may lie in another.
        self._folders = sorted((f"{f}{os.sep}" for f in folders if f.name), key=len, reverse=True)
        self.arguments = arguments
        self.command = shlex.join(map(self.without_folders, arguments))
        self.seconds: dict[str, float] = {}
        self.warnings: list[str] = []
        self.doubts: set[str] = set()
        """Those of the warnings that results and steps keep."""
        self._quiet, self._options = quiet, options
        self._terminal = sys.stderr

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take the log's warnings and Python's. If quiet, hide the progress bars."""
        logger.addHandler(self)
        try:
            with warnings.catch_warnings(), redirect_stderr(StringIO() if self._quiet else sys.stderr):
                warnings.showwarning = lambda message, *_: self.warn(str(message))
                yield
        finally:
            logger.removeHandler(self)

    def without_folders(self, text: str) -> str:
        """Shorten the paths that were typed to their names, for pages that people share."""
        return reduce(lambda rest, folder: rest.replace(folder, ""), self._folders, text)

    def emit(self, record: logging.LogRecord) -> None:
        """Take the package's warnings."""
        self.warn(record.getMessage())
        if hasattr(record, "is_doubt"):
            self.doubts.add(record.getMessage())

    def warn(self, message: str) -> None:
        """Show a warning once, and keep it."""
        if message not in self.warnings:
            self.warnings.append(message)
            clear_line()
            print(f"Warning: {reworded(message, self._options)}", file=self._terminal, flush=True)

    def say(self, message: str) -> None:
        """Show a line of progress."""
        if not self._quiet:
            clear_line()
            print(message, file=self._terminal, flush=True)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Announce a step, and time it."""
        stop_if_interrupted()
        self.say(f"{name} ...")
        start = time.perf_counter()
        with progress_bar(name):
            yield
        self.seconds[name] = time.perf_counter() - start


@contextmanager
def interruptible() -> Iterator[None]:
    """End the block with KeyboardInterrupt after Ctrl-C or SIGTERM, so that drafts are cleared away.

    Python drops an exception that arises in a finaliser, of which h5py runs many, and libraries may turn it
    into another. So the signal is also remembered, for :func:`stop_if_interrupted`.
    """
    usual_hook = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        _received.append(number)
        raise KeyboardInterrupt

    def hide_interruption(dropped: Any) -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            usual_hook(dropped)

    sys.unraisablehook = hide_interruption
    try:
        with _handled_by(interrupt):
            yield
    except Exception:
        stop_if_interrupted()
        raise
    finally:
        sys.unraisablehook = usual_hook
        _received.clear()


def stop_if_interrupted() -> None:
    """Raise again an interruption that was lost on its way."""
    if _received:
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the block to its end, or not at all if an interruption came before it."""
    with _handled_by(signal.SIG_IGN):
        stop_if_interrupted()
        yield


@contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            # A shell has its background jobs ignore Ctrl-C, and no signal reaches another thread.
            if signal.getsignal(number) != signal.SIG_IGN and current_thread() is main_thread():
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
