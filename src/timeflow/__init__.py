"""Order cells in time: density-driven and Bayesian pseudotime."""

from importlib import metadata

import lazy_loader

__version__ = metadata.version("sc-timeflow")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
