"""The ``timeflow`` command. Its modules import nothing heavy until a command runs."""

from timeflow.cli._main import main

__all__ = ["main"]
