"""Tell the user what is going on, and remember it for the report."""

import logging
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import reduce
from io import StringIO
from pathlib import Path
from typing import Self

from timeflow.cli._signals import stop_if_interrupted
from timeflow.progress import clear_line, progress_bar

_LOGGER = logging.getLogger("timeflow")


class Journal(logging.Handler):
    """The command, the time that each step took, and the warnings. Use it in a ``with`` block."""

    def __init__(self, arguments: list[str], quiet: bool) -> None:
        super().__init__(logging.WARNING)
        typed = [Path(argument.rpartition("=")[2]) for argument in arguments]
        folders = {f for path in typed if path.parent.is_dir() for f in (path.parent, path.absolute().parent)}
        # The longest first, since one may lie in another.
        self._folders = sorted((f"{f}{os.sep}" for f in folders if f.name), key=len, reverse=True)
        self.command = shlex.join(map(self.without_folders, arguments))
        self.seconds: dict[str, float] = {}
        self.warnings: list[str] = []
        self._quiet = quiet
        self._terminal = sys.stderr
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        _LOGGER.addHandler(self)
        self._cleanup.callback(_LOGGER.removeHandler, self)
        self._cleanup.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_: self.warn(str(message))
        if self._quiet:
            # This hides the progress bars.
            self._cleanup.enter_context(redirect_stderr(StringIO()))
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def without_folders(self, text: str) -> str:
        """Shorten the paths that were typed to their names, for pages that people share."""
        return reduce(lambda rest, folder: rest.replace(folder, ""), self._folders, text)

    def emit(self, record: logging.LogRecord) -> None:
        """Take the package's warnings."""
        self.warn(record.getMessage())

    def warn(self, message: str) -> None:
        """Show a warning once, and keep it."""
        if message not in self.warnings:
            self.warnings.append(message)
            clear_line()
            print(f"Warning: {message}", file=self._terminal, flush=True)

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
