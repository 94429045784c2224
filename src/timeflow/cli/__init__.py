"""The ``timeflow`` command. Its modules import nothing heavy until a command runs."""

from timeflow.cli._explore import explore
from timeflow.cli._main import main

__all__ = ["explore", "main"]
