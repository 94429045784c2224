"""Tools: they compute results and store them in the AnnData."""

from importlib import import_module
from typing import Any

import lazy_loader

# These build on the tools, one layer up, and users find them here.
_OF_COHORTS = ("compare", "project", "project_files")
_own, _, _own_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted([*_own_names, *_OF_COHORTS])


def __getattr__(name: str) -> Any:
    return getattr(import_module("timeflow.cohort"), name) if name in _OF_COHORTS else _own(name)


def __dir__() -> list[str]:
    return __all__
